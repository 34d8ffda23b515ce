//! Hands out the difference as batches of writes, and takes back what became of them.

use std::time::Duration;

use super::slot::Fingerprint;
use super::{Cause, Key, Ledger, ObjectId};

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub writes: usize,
    /// A larger value goes in a batch of its own.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Add,
    Update,
    Delete,
}

#[derive(Debug)]
pub struct Write {
    pub key: Key,
    /// `None` deletes. The caller may take it.
    pub value: Option<Vec<u8>>,
    pub change: Change,
    /// When the key came to need writing.
    pub since: Duration,
    /// A delete for an object that was seen to go, rather than of a key that was found stale.
    pub released: bool,
    fingerprint: Option<Fingerprint>,
    owed: bool,
}

impl Ledger {
    /// The next writes, oldest first. No key is handed out again until its write is answered.
    pub fn take(&mut self, limits: BatchLimits) -> Vec<Write> {
        let (mut writes, mut bytes) = (Vec::new(), 0);
        while self.can_write() && writes.len() < limits.writes {
            let Some((key, since)) = self.queue.pop_front() else { break };
            let Some(slot) = self.slots.get_mut(&key) else { continue };
            if !slot.wrong {
                slot.queued = false;
                self.reassess(&key, Cause::Change);
                continue;
            }
            bytes += key.len() + slot.wanted().map_or(0, <[u8]>::len);
            if bytes > limits.bytes && !writes.is_empty() {
                self.queue.push_front((key, since));
                break;
            }
            (slot.queued, slot.in_flight) = (false, true);
            self.in_flight += 1;
            let owed = std::mem::take(&mut slot.owed);
            let value = slot.wanted();
            let change = match (value, slot.stored) {
                (None, _) => Change::Delete,
                (Some(_), None) => Change::Add,
                (Some(_), Some(_)) => Change::Update,
            };
            let (fingerprint, value) = (slot.wanted_fingerprint(), value.map(<[u8]>::to_vec));
            writes.push(Write { key, value, change, since, released: slot.released, fingerprint, owed });
        }
        if self.queue.is_empty() {
            self.queue.shrink_to(1024);
        }
        writes
    }

    /// The writes landed at `revision`.
    pub fn committed(&mut self, writes: &[Write], revision: i64) {
        for write in writes {
            self.answered(write);
            let Some(slot) = self.slots.get_mut(&write.key) else { continue };
            if revision > slot.revision {
                (slot.stored, slot.revision, slot.awaits_echo) = (write.fingerprint, revision, true);
            }
            let overwritten = slot.stored != write.fingerprint;
            if overwritten {
                // It was right for a moment, so this counts as drift.
                self.wrong -= usize::from(std::mem::take(&mut slot.wrong));
            }
            self.reassess(&write.key, if overwritten { Cause::Drift } else { Cause::Change });
        }
    }

    /// etcd answered with a refusal, so the writes cannot land later.
    pub fn rejected(&mut self, writes: &[Write]) {
        for write in writes.iter().rev() {
            self.answered(write);
            if let Some(slot) = self.slots.get_mut(&write.key) {
                slot.queued = true;
                self.queue.push_front((write.key.clone(), write.since));
            }
            self.reassess(&write.key, Cause::Gap);
        }
    }

    /// etcd will never take this value. It is not tried again until it changes.
    pub fn refused(&mut self, write: &Write) {
        self.answered(write);
        if let Some(slot) = self.slots.get_mut(&write.key)
            && slot.wanted_fingerprint().is_some_and(|wanted| Some(wanted) == write.fingerprint)
        {
            slot.refused = true;
            self.refused.insert(write.key.clone());
        }
        self.reassess(&write.key, Cause::Change);
    }

    /// The objects with a value that etcd refused, and its size.
    pub fn refusals(&self) -> impl Iterator<Item = (&ObjectId, usize)> {
        self.refused.iter().filter_map(|key| Some((self.owners(key).next()?, self.slots.get(key)?.wanted()?.len())))
    }

    /// Every key that needs a write, with the value that it should have.
    pub fn differences(&self) -> impl Iterator<Item = (&Key, Option<&[u8]>)> {
        self.slots.iter().filter(|(_, slot)| slot.wrong).map(|(key, slot)| (key, slot.wanted()))
    }

    fn answered(&mut self, write: &Write) {
        self.in_flight -= 1;
        self.owed -= usize::from(write.owed);
        if let Some(slot) = self.slots.get_mut(&write.key) {
            slot.in_flight = false;
        }
    }
}
