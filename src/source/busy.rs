//! Measures for how long an input has had changes that the engine has not handled yet.
//!
//! ksr reads a watch only as fast as it handles the changes, so a backlog can be in a queue, in a socket or in the API
//! server. Whatever waits there arrived after the input was last idle, and so that moment bounds every change's wait.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

/// The input is busy while any `Busy` of it exists. The feed holds one while it has work, and so does each queued event.
pub type Busy = Rc<Instant>;

#[derive(Default)]
pub struct BusyClock(RefCell<Weak<Instant>>);

impl BusyClock {
    pub fn hold(&self) -> Busy {
        let busy = self.0.borrow().upgrade().unwrap_or_else(|| Rc::new(Instant::now()));
        self.0.replace(Rc::downgrade(&busy));
        busy
    }

    /// Returns `None` while the input is idle.
    pub fn elapsed(&self) -> Option<Duration> {
        self.0.borrow().upgrade().map(|since| since.elapsed())
    }
}
