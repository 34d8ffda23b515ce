//! Writes a reflector's keys so that readers see only consistent states, each of which is its result for one state of
//! its inputs.
//!
//! A change that fits into one transaction is written in one. A larger one is written between the put and the delete of
//! the marker `updating`, and readers keep their last state meanwhile. Later changes wait in a queue in both cases.

use super::change_queue::{ChangeQueue, Wanted};
use crate::keyspace::Key;
use crate::keyspace::marker::UPDATING;
use crate::ledger::{BatchLimits, Ledger, Stage};

/// A queue that would fill this many transactions is written as one change, since several of them can then be in flight.
const LONGEST_QUEUE: usize = 32;
/// While a large change is being written, the index works this many transactions ahead of etcd.
const LOOK_AHEAD: usize = 8;

#[derive(Default)]
pub struct AtomicWrites {
    pub queue: ChangeQueue,
    /// These are the limits of a transaction. They are `None` unless this instance leads and has read the store.
    pub limits: Option<BatchLimits>,
    pub wants_marker: bool,
    /// The ledger holds a consistent state that readers do not have yet, so it must take no further change.
    is_frozen: bool,
    /// The ledger may have queued keys that were reviewed before an input was known to be broken.
    has_unrestricted_keys: bool,
}

/// This says how far the inputs can be trusted.
#[derive(Clone, Copy, PartialEq)]
pub enum InputState {
    Following,
    /// An input is in the middle of a list, or is older than etcd.
    CatchingUp,
    /// An input is broken. Every write then only takes access away, so the writes are safe in any order.
    Broken,
}

impl AtomicWrites {
    /// Returns whether new values must go through the queue.
    pub fn is_queueing(&self, inputs: InputState) -> bool {
        self.is_frozen || self.queue.len() > 0 || (self.limits.is_some() && inputs != InputState::Broken)
    }

    /// Returns how many keys the index may add from the work that it has postponed. Everything in the queue and in the
    /// ledger delays the next revocation, so the index gets only as far ahead as keeps etcd busy.
    pub fn room(&self, objects: &Ledger, inputs: InputState, is_index_consistent: bool) -> usize {
        match self.limits.filter(|_| self.is_queueing(inputs)) {
            None => usize::MAX,
            Some(limits) if is_index_consistent => limits.writes.saturating_sub(self.queue.len()),
            Some(limits) => (LOOK_AHEAD * limits.writes).saturating_sub(self.queue.len() + objects.pending()),
        }
    }

    /// Returns the values that the ledger must take now.
    pub fn release(&mut self, objects: &mut Ledger, markers: &Ledger, inputs: InputState) -> Vec<(Key, Wanted)> {
        self.is_frozen &= objects.is_busy() || may_have_marker(markers);
        // A frozen state is written to its end even if an input breaks, since readers get no revocation until then.
        if self.is_frozen {
            return Vec::new();
        }
        let is_broken = inputs == InputState::Broken;
        if std::mem::replace(&mut self.has_unrestricted_keys, !is_broken) && is_broken {
            objects.reconsider(Stage::Queued);
        }
        match self.limits.filter(|_| inputs == InputState::Following) {
            None => self.queue.take_all(),
            Some(limits) if self.queue.len() <= LONGEST_QUEUE * limits.writes => {
                self.queue.take_changes(objects, limits)
            }
            Some(_) => self.queue.take_changes(objects, BatchLimits { writes: usize::MAX, bytes: usize::MAX }),
        }
    }

    /// Returns whether a part of a change may be stored, and the ledger does not have the rest of it yet.
    pub fn has_open_change(&self) -> bool {
        self.wants_marker && !self.is_frozen
    }

    /// Decides on the marker once the ledger has been reviewed. `is_whole` is false if a part of a change is held back.
    pub fn plan(&mut self, objects: &Ledger, markers: &Ledger, inputs: InputState, is_whole: bool) {
        let is_consistent = self.limits.is_some() && self.queue.starts_at_boundary() && is_whole;
        self.is_frozen = is_consistent && (objects.is_busy() || may_have_marker(markers));
        let is_too_large = self.limits.is_some_and(|limits| !objects.fits(limits));
        let needs_marker = is_too_large && (inputs != InputState::Broken || self.is_frozen);
        // A marker that an earlier term has left stays too, because that term may have written half of a change.
        let has_marker = self.wants_marker || markers.is_stored(UPDATING.as_bytes());
        self.wants_marker = (has_marker || needs_marker) && (objects.is_busy() || !is_consistent);
    }

    pub fn may_write(&self, objects: &Ledger, markers: &Ledger, inputs: InputState) -> bool {
        if self.wants_marker {
            markers.is_stored(UPDATING.as_bytes()) && markers.stage(UPDATING.as_bytes()).is_none()
        } else if self.is_frozen {
            objects.count(Stage::Writing) == 0
        } else {
            inputs == InputState::Broken
        }
    }

    pub fn is_busy(&self) -> bool {
        self.is_frozen || self.queue.len() > 0
    }

    /// Ends the term, and returns the values that the ledger must take.
    pub fn forget_store(&mut self) -> Vec<(Key, Wanted)> {
        std::mem::take(self).queue.take_all()
    }
}

fn may_have_marker(markers: &Ledger) -> bool {
    markers.is_stored(UPDATING.as_bytes()) || markers.stage(UPDATING.as_bytes()).is_some()
}
