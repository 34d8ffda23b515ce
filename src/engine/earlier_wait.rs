//! Remembers how long changes waited before they reached the ledger, for as long as their keys may be unwritten.
//!
//! The ledger times a key only from its arrival there, and a reader needs to know the whole wait.

use std::time::Duration;

#[derive(Default)]
pub struct EarlierWait {
    longest: Duration,
    /// This is the time of the tick after that wait was seen. A change that reached the ledger later has been timed again.
    next_tick: Option<Duration>,
}

impl EarlierWait {
    /// `before_ledger` is the longest wait of the changes that have not reached the ledger yet.
    pub fn tick(&mut self, now: Duration, before_ledger: Duration, in_ledger: Duration) {
        self.next_tick.get_or_insert(now);
        if before_ledger >= self.of_pending_keys(now, in_ledger) {
            *self = Self { longest: before_ledger, next_tick: None };
        }
    }

    /// `in_ledger` is the time for which the oldest unwritten key has been in the ledger.
    pub fn of_pending_keys(&self, now: Duration, in_ledger: Duration) -> Duration {
        let may_be_pending = !in_ledger.is_zero() && self.next_tick.is_none_or(|tick| now <= tick + in_ledger);
        if may_be_pending { self.longest } else { Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_until_the_keys_that_may_have_had_it_are_written() {
        let millis = Duration::from_millis;
        let mut wait = EarlierWait::default();
        wait.tick(millis(1000), millis(900), millis(0));
        wait.tick(millis(1250), millis(0), millis(200));
        assert_eq!(wait.of_pending_keys(millis(1500), millis(450)), millis(900));
        assert_eq!(wait.of_pending_keys(millis(1500), millis(100)), millis(0));
        assert_eq!(wait.of_pending_keys(millis(1200), millis(0)), millis(0));
    }
}
