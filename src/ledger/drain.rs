//! Hands out the ledger's differences as batches of writes, and records the result of each write.

use std::time::Duration;

use super::slot::{Cause, Change, Fingerprint, KeyEvent, Slot, SlotState, Stage};
use super::wanted::Ledger;
use crate::keyspace::{Key, Value};

pub struct Difference<'a> {
    pub key: &'a [u8],
    pub change: Change,
    /// The key was only ever found in etcd.
    pub is_stray: bool,
    /// The ledger is included for decisions that depend on other keys.
    pub ledger: &'a Ledger,
}

/// States what to do about a difference. Any decision other than `Write` stays in force until the key changes or is
/// reconsidered.
#[derive(Clone, Copy, PartialEq)]
pub enum Decision {
    Write,
    /// The key will be written, but another key must be written first.
    Block,
    /// The value that the key should have is not known yet.
    Hold,
    /// The stored value stays as it is.
    Keep,
}

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub writes: usize,
    /// A write that is larger than this limit goes in a batch of its own.
    pub bytes: usize,
}

#[derive(Debug)]
pub struct Write {
    pub key: Key,
    /// `None` deletes the key.
    pub value: Option<Value>,
    pub change: Change,
    /// This is the time at which the key began to wait for a write.
    pub since: Duration,
    /// This is false for the delete of a stray key, which was only ever found in etcd.
    pub was_wanted: bool,
    fingerprint: Option<Fingerprint>,
}

impl Write {
    pub fn bytes(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, |value| value.len())
    }
}

impl Ledger {
    /// Calls `decide` for each unreviewed difference. No key is written before it has been reviewed.
    pub fn review(&mut self, mut decide: impl FnMut(&Difference) -> Decision) {
        while self.is_read()
            && let Some(index) = self.first_in(Stage::Unreviewed)
        {
            let (key, slot) = self.at(index);
            let key = key.clone();
            let SlotState::Waiting(_, cause) = slot.state else { unreachable!("an unreviewed key is waiting") };
            let is_stray = slot.queue.is_none();
            let decision = decide(&Difference { key: &key, change: slot.change(), is_stray, ledger: self });
            if cause == Cause::Drift && decision != Decision::Keep {
                self.drift.count += 1;
                self.drift.latest = Some(key.clone());
                self.drift.touched_held_key |= decision == Decision::Hold;
                self.disputes.record_overwrite(&key, self.now);
            }
            let stage = match decision {
                Decision::Write if self.disputes.is_backing_off(&key) => Stage::BackingOff,
                Decision::Write => Stage::Queued,
                Decision::Block => Stage::Blocked,
                Decision::Hold => Stage::Held,
                Decision::Keep => Stage::Kept,
            };
            self.transition_at(index, KeyEvent::Reviewed(stage));
        }
    }

    /// Marks every key in `stage` for another review.
    pub fn reconsider(&mut self, stage: Stage) {
        // A key in one of these stages would stay there, so the loop would never end.
        assert!(!matches!(stage, Stage::Unreviewed | Stage::Writing));
        while let Some(index) = self.first_in(stage) {
            self.transition_at(index, KeyEvent::Reconsidered);
        }
    }

    fn first_in(&self, stage: Stage) -> Option<usize> {
        self.backlog.slots(stage).next()
    }

    /// Marks one key for another review, if it is in one of `stages`.
    pub fn reconsider_key(&mut self, key: &[u8], stages: &[Stage]) {
        if let Some((index, _, slot)) = self.slots.get_full(key)
            && slot.state.stage().is_some_and(|stage| stages.contains(&stage))
        {
            self.transition_at(index, KeyEvent::Reconsidered);
        }
    }

    /// Returns whether [`Self::take`] would return every queued key.
    pub fn fits(&self, limits: BatchLimits) -> bool {
        let size = |(key, slot): (&Key, &Slot)| key.len() + slot.wanted().map_or(0, <[u8]>::len);
        let bytes = || self.backlog.slots(Stage::Queued).map(|index| size(self.at(index))).sum::<usize>();
        let count = self.count(Stage::Queued);
        count <= 1 || (count <= limits.writes && bytes() <= limits.bytes)
    }

    /// Returns the next batch of writes, with the oldest of each queue first. A key is not handed out again until its
    /// write has a result.
    pub fn take(&mut self, limits: BatchLimits) -> Vec<Write> {
        let mut writes = Vec::new();
        let mut bytes = 0;
        while writes.len() < limits.writes
            && let Some(index) = self.backlog.queued.peek()
        {
            let (key, slot) = self.at(index);
            let key = key.clone();
            let (value, fingerprint) = slot.wanted.clone().unzip();
            let since = Duration::from_nanos(slot.ticket).max(self.waits_from);
            let write =
                Write { key, value, change: slot.change(), since, was_wanted: slot.queue.is_some(), fingerprint };
            bytes += write.bytes();
            if bytes > limits.bytes && !writes.is_empty() {
                break;
            }
            self.backlog.queued.note_taken();
            self.transition_at(index, KeyEvent::Taken);
            writes.push(write);
        }
        // A queue whose values are large must not have several batches in a row.
        self.backlog.queued.end_turn();
        writes
    }

    /// Records that etcd committed the writes at `revision`.
    pub fn committed(&mut self, writes: &[Write], revision: i64) {
        for write in writes {
            let Some((index, _, slot)) = self.slots.get_full_mut(&write.key) else { continue };
            let SlotState::Writing { next_cause, .. } = slot.state else { continue };
            if revision > slot.revision {
                slot.stored = write.fingerprint;
                slot.revision = revision;
                slot.awaits_own_write = true;
            }
            let differs = slot.differs();
            let overwritten = slot.stored != write.fingerprint;
            self.transition_at(index, KeyEvent::Committed);
            if differs {
                write.value.iter().for_each(|value| self.note_stored_value(&write.key, value.clone()));
                self.transition(&write.key, KeyEvent::Changed(if overwritten { Cause::Drift } else { next_cause }));
            }
        }
    }

    /// Records that etcd rejected the writes. They will be reviewed and handed out again.
    pub fn rejected(&mut self, writes: &[Write], cause: Cause) {
        writes.iter().for_each(|write| self.transition(&write.key, KeyEvent::Rejected(cause)));
    }

    /// Records that the value is too large for etcd. The key is not tried again until it changes.
    pub fn too_large(&mut self, write: &Write) {
        let is_still_wanted = self.wanted(&write.key) == write.value.as_deref();
        self.transition(
            &write.key,
            if is_still_wanted { KeyEvent::FoundTooLarge } else { KeyEvent::Rejected(Cause::Change) },
        );
    }
}
