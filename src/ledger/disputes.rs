//! Backs off the repair of keys that another writer keeps changing back, so that ksr and that writer do not overwrite
//! each other in a tight loop.

use std::collections::HashMap;
use std::time::Duration;

use crate::keyspace::Key;

/// A key is repaired this many times in quick succession before the back-off starts.
const IMMEDIATE_REPAIRS: u32 = 4;
/// A key's count of overwrites is reset when no other writer has changed the key for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
const MAX_BACK_OFF: Duration = Duration::from_secs(30);
const CHECK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Disputes {
    keys: HashMap<Key, Dispute>,
    next_check: Duration,
}

#[derive(Default)]
struct Dispute {
    overwrites: u32,
    repair_at: Duration,
    is_backing_off: bool,
}

impl Disputes {
    /// Records that another writer has changed the key, and starts a back-off if that has happened too often.
    pub fn record_overwrite(&mut self, key: &Key, now: Duration) {
        let dispute = self.keys.entry(key.clone()).or_default();
        dispute.overwrites = dispute.overwrites.saturating_add(1);
        dispute.is_backing_off = dispute.overwrites > IMMEDIATE_REPAIRS;
        dispute.repair_at = now;
        if dispute.is_backing_off {
            let doublings = (dispute.overwrites - IMMEDIATE_REPAIRS - 1).min(5);
            dispute.repair_at += Duration::from_secs(1 << doublings).min(MAX_BACK_OFF);
        }
    }

    pub fn end_back_off(&mut self, key: &Key) {
        self.keys.get_mut(key).into_iter().for_each(|dispute| dispute.is_backing_off = false);
    }

    pub fn is_backing_off(&self, key: &Key) -> bool {
        self.keys.get(key).is_some_and(|dispute| dispute.is_backing_off)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter().filter(|(_, dispute)| dispute.overwrites > IMMEDIATE_REPAIRS).map(|(key, _)| key)
    }

    /// Returns the keys whose back-off has just ended, and forgets the disputes that are over.
    pub fn due(&mut self, now: Duration) -> Vec<Key> {
        let mut due = Vec::new();
        if now < self.next_check {
            return due;
        }
        self.next_check = now + CHECK_EVERY;
        self.keys.retain(|key, dispute| {
            if dispute.repair_at <= now && std::mem::take(&mut dispute.is_backing_off) {
                due.push(key.clone());
            }
            // A disputed key is remembered for longer, because the other writer may be backing off too.
            let time_limit =
                if dispute.overwrites > IMMEDIATE_REPAIRS { MAX_BACK_OFF + QUIET_PERIOD } else { QUIET_PERIOD };
            now < dispute.repair_at + time_limit
        });
        if self.keys.is_empty() {
            self.keys.shrink_to_fit();
        }
        due
    }
}
