//! The slots of one prefix, and the wanted side of each.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::backlog::Backlog;
use super::disputes::Disputes;
use super::slot::{Cause, Change, Fingerprint, Slot, Stage, State, Step};
use crate::keyspace::{Canonical, Key, Value};

#[derive(Default)]
pub struct Ledger {
    pub(super) canonical: Option<Canonical>,
    /// Dense, where a plain hash table can be half empty and each of its places has room for a slot.
    pub(super) slots: IndexMap<Key, Slot, RandomState>,
    /// The keys of `slots` in order, for a ledger that is searched by prefix.
    ordered: Option<BTreeSet<Key>>,
    /// For a ledger that answers [`Self::stored_value`]: the last value that each differing key was known to hold.
    stored_values: Option<HashMap<Key, Value>>,
    pub(super) backlog: Backlog,
    pub(super) knowledge: Knowledge,
    pub(super) disputes: Disputes,
    pub(super) drift: Drift,
    pub(super) now: Duration,
    /// No wait counts from before this.
    pub(super) waits_from: Duration,
}

/// How much is known of the stored side. A read is as of its revision.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Knowledge {
    /// Good enough to count the backlog, but not to write.
    #[default]
    Guessed,
    FirstRead(i64),
    Read,
    ReadAgain(i64),
}

/// What others have changed.
#[derive(Default)]
pub struct Drift {
    pub count: u64,
    pub latest: Option<Key>,
    /// One of the keys was held, so the damage could not be repaired.
    pub touched_held_key: bool,
}

impl Ledger {
    pub fn new(canonical: Option<Canonical>) -> Self {
        Self { canonical, ..Self::default() }
    }

    /// One that answers [`Self::keys_under`].
    pub fn ordered() -> Self {
        Self { ordered: Some(BTreeSet::new()), ..Self::default() }
    }

    /// Makes it answer [`Self::stored_value`].
    pub fn keeping_stored_values(self) -> Self {
        Self { stored_values: Some(HashMap::default()), ..self }
    }

    /// Sets the time, from any fixed start, and retries the disputed keys whose wait is over.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        for key in self.disputes.due(now) {
            self.step(&key, Step::Reconsidered);
        }
    }

    /// Says what a key should hold. `None` is nothing.
    pub fn want(&mut self, key: &Key, value: Option<Value>, cause: Cause) {
        if self.slots.get(key).and_then(Slot::wanted) == value.as_deref() {
            return;
        }
        let (key, slot) = self.slot(key, || key.clone());
        let old = std::mem::replace(&mut slot.wanted, value.map(|value| (value.clone(), Fingerprint::of(&value))));
        slot.was_wanted = true;
        if let Some((old, fingerprint)) = old
            && slot.stored == Some(fingerprint)
        {
            self.note_stored_value(&key, old);
        }
        // A dispute slows repairs, and not the cluster's own changes.
        self.disputes.end_wait(&key);
        self.step(&key, Step::Changed(cause));
    }

    /// `None` for a key that is right.
    pub fn stage(&self, key: &[u8]) -> Option<Stage> {
        self.slots.get(key)?.state.stage()
    }

    /// `None` for a key that is right.
    pub fn change(&self, key: &[u8]) -> Option<Change> {
        self.slots.get(key).filter(|slot| slot.differs()).map(Slot::change)
    }

    pub fn wanted(&self, key: &[u8]) -> Option<&[u8]> {
        self.slots.get(key)?.wanted()
    }

    /// What etcd holds for a key that differs. It is not known if the key was read before anything was wanted for it.
    pub fn stored_value(&self, key: &[u8]) -> Option<&[u8]> {
        let value = self.stored_values.as_ref()?.get(key)?;
        (self.slots.get(key)?.stored == Some(Fingerprint::of(value))).then_some(value)
    }

    pub(super) fn note_stored_value(&mut self, key: &Key, value: impl Into<Value>) {
        if let Some(stored_values) = &mut self.stored_values {
            stored_values.insert(key.clone(), value.into());
        }
    }

    /// In no order.
    pub fn all_wanted(&self) -> impl Iterator<Item = (&Key, &[u8])> {
        self.slots.iter().filter_map(|(key, slot)| Some((key, slot.wanted()?)))
    }

    pub fn is_pending(&self, key: &[u8]) -> bool {
        self.stage(key).is_some_and(|stage| Stage::PENDING.contains(&stage))
    }

    pub fn keys(&self, stage: Stage) -> impl Iterator<Item = &Key> {
        self.backlog.keys(stage)
    }

    /// The keys that are wanted or stored, and start with `prefix`.
    pub fn keys_under(&self, prefix: String) -> impl Iterator<Item = &Key> {
        let from = (Bound::Included(prefix.as_bytes()), Bound::Unbounded);
        let keys = self.ordered.as_ref().map(|keys| keys.range::<[u8], _>(from));
        keys.into_iter().flatten().take_while(move |key| key.starts_with(prefix.as_bytes()))
    }

    pub fn count(&self, stage: Stage) -> usize {
        self.backlog.count(stage)
    }

    pub fn pending(&self) -> usize {
        Stage::PENDING.iter().map(|stage| self.count(*stage)).sum()
    }

    /// The store is known to have missed something.
    pub fn has_missed_updates(&self) -> bool {
        self.backlog.gaps() > 0
    }

    /// Every difference has been judged, and only the latest changes are unwritten.
    pub fn is_settled(&self) -> bool {
        self.is_read() && !self.has_missed_updates() && self.count(Stage::Unreviewed) + self.count(Stage::Held) == 0
    }

    /// Writes are under way, or soon will be.
    pub fn is_busy(&self) -> bool {
        self.is_read() && self.pending() > self.count(Stage::BackingOff)
    }

    pub fn is_read(&self) -> bool {
        matches!(self.knowledge, Knowledge::Read | Knowledge::ReadAgain(_))
    }

    /// How long the oldest key that is not yet being written has waited.
    pub fn lag(&self) -> Duration {
        self.longest_wait(&[Stage::Unreviewed, Stage::Blocked, Stage::Queued])
    }

    /// How long the oldest change that has not landed has waited.
    pub fn unwritten_for(&self) -> Duration {
        self.longest_wait(&Stage::PENDING)
    }

    fn longest_wait(&self, stages: &[Stage]) -> Duration {
        let oldest = stages.iter().filter_map(|stage| self.backlog.oldest(*stage));
        let since = oldest.map(|(_, since)| since.max(self.waits_from)).min();
        since.map_or(Duration::ZERO, |since| self.now.saturating_sub(since))
    }

    /// Starts the waits anew, so that a standby's time does not count as lag once it leads.
    pub fn restart_waits(&mut self) {
        self.waits_from = self.now;
    }

    pub fn drift(&self) -> &Drift {
        &self.drift
    }

    /// Every key that others have changed has been judged and put right.
    pub fn drift_repaired(&mut self) {
        self.drift.touched_held_key = false;
    }

    /// The keys that another writer keeps changing back.
    pub fn disputed(&self) -> impl Iterator<Item = &Key> {
        self.disputes.keys()
    }

    #[cfg(test)]
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Finds or makes a slot, and gives the copy of its key that the ledger holds.
    pub(super) fn slot(&mut self, key: &[u8], new_key: impl FnOnce() -> Key) -> (Key, &mut Slot) {
        let index = self.slots.get_index_of(key).unwrap_or_else(|| {
            let key = new_key();
            self.ordered.iter_mut().for_each(|keys| _ = keys.insert(key.clone()));
            self.slots.insert_full(key, Slot::default()).0
        });
        let (key, slot) = self.slots.get_index_mut(index).expect("it has just been found or made");
        (key.clone(), slot)
    }

    pub(super) fn step(&mut self, key: &Key, step: Step) {
        let Some(slot) = self.slots.get_mut(key) else { return };
        let state = slot.state.after(step, slot.differs());
        self.backlog.set_state(key, slot, state, self.now);
        if let (Some(stored_values), State::Synced) = (&mut self.stored_values, state) {
            stored_values.remove(key);
        }
        // A read under way may still show a key that was deleted since it began.
        let is_reading = matches!(self.knowledge, Knowledge::FirstRead(_) | Knowledge::ReadAgain(_));
        if slot.is_unused() && slot.stored.is_none() && !is_reading {
            self.slots.swap_remove(key);
            self.ordered.iter_mut().for_each(|keys| _ = keys.remove(key));
        }
    }
}
