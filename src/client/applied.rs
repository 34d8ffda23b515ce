//! Tracks the time up to which an agent has applied its view.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

#[derive(Clone, Debug, Default)]
pub struct Applied(Arc<Mutex<Progress>>);

#[derive(Debug, Default)]
struct Progress {
    /// The states that the agent must apply are numbered from 1.
    delivered: u64,
    applied: u64,
    /// The last state that was delivered is current until this time.
    current_until: Option<SystemTime>,
    applied_until: Option<SystemTime>,
}

/// A receipt says which state a batch led to.
#[derive(Debug)]
pub struct Receipt {
    applied: Applied,
    number: u64,
    current_until: Option<SystemTime>,
}

impl Applied {
    /// Records an update. One that changes nothing needs no work, so it advances the time of an agent that has applied
    /// everything else.
    pub fn deliver(&self, has_changes: bool, current_until: Option<SystemTime>) -> Receipt {
        let mut progress = self.lock();
        progress.delivered += u64::from(has_changes);
        progress.current_until = current_until;
        progress.catch_up();
        Receipt { applied: self.clone(), number: progress.delivered, current_until }
    }

    pub fn until(&self) -> Option<SystemTime> {
        self.lock().applied_until
    }

    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress {
    fn catch_up(&mut self) {
        if self.applied == self.delivered {
            self.applied_until = self.current_until;
        }
    }
}

impl Receipt {
    pub fn mark_applied(&self) {
        let mut progress = self.applied.lock();
        if self.number > progress.applied {
            progress.applied = self.number;
            progress.applied_until = self.current_until;
            progress.catch_up();
        }
    }
}
