//! Hands out the difference as batches of writes, and takes back what became of them.

use std::time::Duration;

use super::book::Ledger;
use super::slot::{Cause, Change, Fingerprint, Stage, State, Step};
use crate::keyspace::{Key, Value};

pub struct Difference<'a> {
    pub key: &'a [u8],
    pub change: Change,
    /// For a decision that depends on other keys.
    pub ledger: &'a Ledger,
}

/// What to do about a difference. Any but `Write` stands until the key changes or is reconsidered.
#[derive(Clone, Copy, PartialEq)]
pub enum Decision {
    Write,
    /// Write it, after another key.
    Block,
    /// It is not known yet what it should hold.
    Hold,
    /// Leave what is stored.
    Keep,
}

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub writes: usize,
    /// A larger value goes in a batch of its own.
    pub bytes: usize,
}

#[derive(Debug)]
pub struct Write {
    pub key: Key,
    /// `None` deletes.
    pub value: Option<Value>,
    pub change: Change,
    /// When the key came to need writing.
    pub since: Duration,
    /// False for the delete of a key that was only ever found in etcd.
    pub was_wanted: bool,
    fingerprint: Option<Fingerprint>,
}

impl Write {
    pub fn bytes(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, |value| value.len())
    }
}

impl Ledger {
    /// Asks `judge` about each new difference. Nothing is written without that.
    pub fn review(&mut self, mut judge: impl FnMut(&Difference) -> Decision) {
        while self.is_read()
            && let Some((key, _)) = self.backlog.oldest(Stage::Unreviewed)
        {
            let slot = &self.slots[&key];
            let State::Waiting(_, cause) = slot.state else { unreachable!("an unreviewed key is waiting") };
            let decision = judge(&Difference { key: &key, change: slot.change(), ledger: self });
            if cause == Cause::Drift && decision != Decision::Keep {
                self.drift.count += 1;
                self.drift.latest = Some(key.clone());
                self.drift.touched_held_key |= decision == Decision::Hold;
                self.disputes.strike(&key, self.now);
            }
            let stage = match decision {
                Decision::Write if self.disputes.is_waiting(&key) => Stage::BackingOff,
                Decision::Write => Stage::Queued,
                Decision::Block => Stage::Blocked,
                Decision::Hold => Stage::Held,
                Decision::Keep => Stage::Kept,
            };
            self.step(&key, Step::Reviewed(stage));
        }
    }

    /// Has the keys of a stage reviewed again.
    pub fn reconsider(&mut self, stage: Stage) {
        while let Some((key, _)) = self.backlog.oldest(stage) {
            self.step(&key, Step::Reconsidered);
        }
    }

    /// Has one key reviewed again, if it is at one of these stages.
    pub fn reconsider_key(&mut self, key: &[u8], stages: &[Stage]) {
        if let Some((key, slot)) = self.slots.get_key_value(key)
            && slot.state.stage().is_some_and(|stage| stages.contains(&stage))
        {
            self.step(&key.clone(), Step::Reconsidered);
        }
    }

    /// The next writes, oldest first. No key is handed out again until its write is answered.
    pub fn take(&mut self, limits: BatchLimits) -> Vec<Write> {
        let (mut writes, mut bytes) = (Vec::new(), 0);
        while writes.len() < limits.writes
            && let Some((key, since)) = self.backlog.oldest(Stage::Queued)
        {
            let slot = &self.slots[&key];
            let (value, fingerprint) = slot.wanted.clone().unzip();
            let since = since.max(self.waits_from);
            let write = Write { key, value, change: slot.change(), since, was_wanted: slot.was_wanted, fingerprint };
            bytes += write.bytes();
            if bytes > limits.bytes && !writes.is_empty() {
                break;
            }
            self.step(&write.key, Step::Taken);
            writes.push(write);
        }
        writes
    }

    /// The writes landed at `revision`.
    pub fn committed(&mut self, writes: &[Write], revision: i64) {
        for write in writes {
            let Some(slot) = self.slots.get_mut(&write.key) else { continue };
            let State::Writing { next_cause, .. } = slot.state else { continue };
            if revision > slot.revision {
                (slot.stored, slot.revision, slot.awaits_echo) = (write.fingerprint, revision, true);
            }
            let (differs, overwritten) = (slot.differs(), slot.stored != write.fingerprint);
            self.step(&write.key, Step::Landed);
            if differs {
                write.value.iter().for_each(|value| self.note_stored_value(&write.key, value.clone()));
                self.step(&write.key, Step::Changed(if overwritten { Cause::Drift } else { next_cause }));
            }
        }
    }

    /// etcd has said no. The writes will be handed out again.
    pub fn rejected(&mut self, writes: &[Write], cause: Cause) {
        writes.iter().for_each(|write| self.step(&write.key, Step::Rejected(cause)));
    }

    /// etcd will never take this value. It is not tried again until it changes.
    pub fn too_large(&mut self, write: &Write) {
        let is_still_wanted = self.wanted(&write.key) == write.value.as_deref();
        self.step(&write.key, if is_still_wanted { Step::FoundTooLarge } else { Step::Rejected(Cause::Change) });
    }
}
