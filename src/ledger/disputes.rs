//! Slows the repair of keys that another writer keeps changing back, so that two never spin.

use std::collections::HashMap;
use std::time::Duration;

use crate::keyspace::Key;

/// Repairs of one key, each soon after the last, that are made at once.
const FREE_REPAIRS: u32 = 4;
/// A key left alone for this long starts afresh.
const PEACE: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const CHECK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Disputes {
    keys: HashMap<Key, Dispute>,
    next_check: Duration,
}

#[derive(Default)]
struct Dispute {
    strikes: u32,
    repair_at: Duration,
    waiting: bool,
}

impl Disputes {
    pub fn strike(&mut self, key: &Key, now: Duration) {
        let dispute = self.keys.entry(key.clone()).or_default();
        dispute.strikes = dispute.strikes.saturating_add(1);
        dispute.waiting = dispute.strikes > FREE_REPAIRS;
        dispute.repair_at = now;
        if dispute.waiting {
            let doublings = (dispute.strikes - FREE_REPAIRS - 1).min(5);
            dispute.repair_at += Duration::from_secs(1 << doublings).min(LONGEST_WAIT);
        }
    }

    pub fn end_wait(&mut self, key: &Key) {
        self.keys.get_mut(key).into_iter().for_each(|dispute| dispute.waiting = false);
    }

    pub fn is_waiting(&self, key: &Key) -> bool {
        self.keys.get(key).is_some_and(|dispute| dispute.waiting)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter().filter(|(_, dispute)| dispute.strikes > FREE_REPAIRS).map(|(key, _)| key)
    }

    /// The keys whose wait has just ended.
    pub fn due(&mut self, now: Duration) -> Vec<Key> {
        let mut due = Vec::new();
        if now < self.next_check {
            return due;
        }
        self.next_check = now + CHECK_EVERY;
        self.keys.retain(|key, dispute| {
            if dispute.repair_at <= now && std::mem::take(&mut dispute.waiting) {
                due.push(key.clone());
            }
            // The other writer may be waiting too.
            let time_limit = if dispute.strikes > FREE_REPAIRS { LONGEST_WAIT + PEACE } else { PEACE };
            now < dispute.repair_at + time_limit
        });
        if self.keys.is_empty() {
            self.keys.shrink_to_fit();
        }
        due
    }
}
