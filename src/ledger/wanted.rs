//! Defines the [`Ledger`], which has one slot for each key, and records the value that each key should have.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::backlog::Backlog;
use super::disputes::Disputes;
use super::slot::{Cause, Change, Fingerprint, KeyEvent, Slot, SlotState, Stage};
use super::write_queues::QueueId;
use crate::keyspace::{Canonical, Key, Value};

#[derive(Default)]
pub struct Ledger {
    pub(super) canonical: Option<Canonical>,
    /// An `IndexMap` stores the slots densely. A plain hash table can be half empty, and each empty bucket would take
    /// as much memory as a slot.
    pub(super) slots: IndexMap<Key, Slot, RandomState>,
    /// A ledger that is searched by prefix also keeps the keys of `slots` here, in order.
    ordered: Option<BTreeSet<Key>>,
    /// A ledger that supports [`Self::stored_value`] keeps the last known stored value of each differing key here.
    stored_values: Option<HashMap<Key, Value>>,
    pub(super) backlog: Backlog,
    pub(super) read_state: ReadState,
    pub(super) disputes: Disputes,
    pub(super) drift: Drift,
    pub(super) now: Duration,
    /// Waiting times are measured from this time at the earliest.
    pub(super) waits_from: Duration,
}

/// States how much is known about etcd's contents. A read in progress carries the revision that it reads at.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ReadState {
    /// etcd has not been read in this term. What is known is good enough to count the backlog, but not to write.
    #[default]
    Unread,
    FirstRead(i64),
    Read,
    ReadAgain(i64),
}

/// Summarises the changes that other writers have made to the keys.
#[derive(Default)]
pub struct Drift {
    pub count: u64,
    pub latest: Option<Key>,
    /// This is true if a changed key was in [`Stage::Held`], so that it could not be repaired.
    pub touched_held_key: bool,
}

impl Ledger {
    pub fn new(canonical: Option<Canonical>) -> Self {
        Self { canonical, ..Self::default() }
    }

    /// Returns a ledger that supports [`Self::keys_under`].
    pub fn ordered() -> Self {
        Self { ordered: Some(BTreeSet::new()), ..Self::default() }
    }

    /// Makes the ledger support [`Self::stored_value`].
    pub fn keeping_stored_values(self) -> Self {
        Self { stored_values: Some(HashMap::default()), ..self }
    }

    /// Sets the time, which counts from any fixed start, and retries the disputed keys whose back-off has ended.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        for key in self.disputes.due(now) {
            self.transition(&key, KeyEvent::Reconsidered);
        }
    }

    /// Sets the value that a key should have. `None` means that the key should not exist.
    pub fn want(&mut self, key: &Key, value: Option<Value>, cause: Cause) {
        self.want_in(self.slots.get(key).map(Slot::write_queue).unwrap_or_default(), key, value, cause);
    }

    /// Sets the value that a key should have, and the queue in which the key waits to be written.
    pub fn want_in(&mut self, queue: QueueId, key: &Key, value: Option<Value>, cause: Cause) {
        let index = match self.slots.get_index_of(key) {
            Some(index) if self.slots[index].wanted() == value.as_deref() => return,
            None if value.is_none() => return,
            Some(index) => index,
            None => self.add_slot(key.clone()),
        };
        // The key must leave its old queue before it gets another. A queued key differs, so its slot is not dropped.
        if self.slots[index].state.stage() == Some(Stage::Queued) {
            self.transition_at(index, KeyEvent::Reconsidered);
        }
        let slot = &mut self.slots[index];
        slot.queue = Some(queue);
        let old = std::mem::replace(&mut slot.wanted, value.map(|value| (value.clone(), Fingerprint::of(&value))));
        if let Some((old, fingerprint)) = old
            && slot.stored == Some(fingerprint)
        {
            self.note_stored_value(key, old);
        }
        // The back-off of a disputed key delays only repairs. A change from the cluster is written at once.
        self.disputes.end_back_off(key);
        self.transition_at(index, KeyEvent::Changed(cause));
    }

    /// Returns `None` for a key that is in sync.
    pub fn stage(&self, key: &[u8]) -> Option<Stage> {
        self.slots.get(key)?.state.stage()
    }

    /// Returns `None` for a key that is in sync.
    pub fn change(&self, key: &[u8]) -> Option<Change> {
        self.slots.get(key).filter(|slot| slot.differs()).map(Slot::change)
    }

    pub fn wanted(&self, key: &[u8]) -> Option<&[u8]> {
        self.slots.get(key)?.wanted()
    }

    /// Returns the value that etcd holds for a key that differs. The value is unknown if the key was read before it had
    /// a wanted value.
    pub fn stored_value(&self, key: &[u8]) -> Option<&[u8]> {
        let value = self.stored_values.as_ref()?.get(key)?;
        (self.slots.get(key)?.stored == Some(Fingerprint::of(value))).then_some(value)
    }

    pub(super) fn note_stored_value(&mut self, key: &Key, value: impl Into<Value>) {
        if let Some(stored_values) = &mut self.stored_values {
            stored_values.insert(key.clone(), value.into());
        }
    }

    /// Returns every key that has a wanted value, with that value, in no particular order.
    pub fn all_wanted(&self) -> impl Iterator<Item = (&Key, &[u8])> {
        self.slots.iter().filter_map(|(key, slot)| Some((key, slot.wanted()?)))
    }

    pub fn is_pending(&self, key: &[u8]) -> bool {
        self.stage(key).is_some_and(|stage| Stage::PENDING.contains(&stage))
    }

    pub fn keys(&self, stage: Stage) -> impl Iterator<Item = &Key> {
        self.backlog.slots(stage).map(|index| self.at(index).0)
    }

    pub fn unreviewed_updates(&self) -> impl Iterator<Item = &Key> {
        let slots = self.backlog.slots(Stage::Unreviewed).map(|index| self.at(index));
        slots.filter(|(_, slot)| slot.change() == Change::Update).map(|(key, _)| key)
    }

    /// Returns the wanted or stored keys that start with `prefix`.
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

    /// Returns true if etcd is known to have missed an update that has not been written yet.
    pub fn has_missed_updates(&self) -> bool {
        self.backlog.missed_updates() > 0
    }

    /// Returns true if etcd has been read, every difference has been reviewed, no key is held, and no missed update is
    /// still unwritten.
    pub fn is_settled(&self) -> bool {
        self.is_read() && !self.has_missed_updates() && self.count(Stage::Unreviewed) + self.count(Stage::Held) == 0
    }

    /// Returns true if writes are in flight, or soon will be.
    pub fn is_busy(&self) -> bool {
        self.is_read() && self.pending() > self.count(Stage::BackingOff)
    }

    pub fn is_read(&self) -> bool {
        matches!(self.read_state, ReadState::Read | ReadState::ReadAgain(_))
    }

    /// Returns how long the oldest pending change has waited to be committed.
    pub fn unwritten_for(&self) -> Duration {
        let oldest = Stage::PENDING.iter().filter_map(|stage| self.backlog.oldest(*stage));
        let since = oldest.map(|since| since.max(self.waits_from)).min();
        since.map_or(Duration::ZERO, |since| self.now.saturating_sub(since))
    }

    /// Restarts the waiting times, so that time spent as a standby does not count as lag once this instance leads.
    pub fn restart_waits(&mut self) {
        self.waits_from = self.now;
    }

    pub fn drift(&self) -> &Drift {
        &self.drift
    }

    /// Records that every key that other writers changed has been reviewed and repaired.
    pub fn drift_repaired(&mut self) {
        self.drift.touched_held_key = false;
    }

    /// Returns the keys that another writer keeps changing back.
    pub fn disputed(&self) -> impl Iterator<Item = &Key> {
        self.disputes.keys()
    }

    #[cfg(test)]
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn at(&self, index: usize) -> (&Key, &Slot) {
        self.slots.get_index(index).expect("an index is used only while its slot stays in place")
    }

    /// Returns the index of the new slot.
    pub(super) fn add_slot(&mut self, key: Key) -> usize {
        self.ordered.iter_mut().for_each(|keys| _ = keys.insert(key.clone()));
        self.slots.insert_full(key, Slot::default()).0
    }

    /// Moves a key to its next state, and drops its slot if the slot is no longer needed.
    pub(super) fn transition(&mut self, key: &[u8], event: KeyEvent) {
        if let Some(index) = self.slots.get_index_of(key) {
            self.transition_at(index, event);
        }
    }

    /// Does the same as [`Self::transition`] without a second search. Dropping a slot changes the indexes of others.
    pub(super) fn transition_at(&mut self, index: usize, event: KeyEvent) {
        let (key, slot) = self.slots.get_index_mut(index).expect("the caller has just found it");
        let state = slot.state.after(event, slot.differs());
        self.backlog.set_state(index, slot, state, self.now);
        if let (Some(stored_values), SlotState::Synced) = (&mut self.stored_values, state) {
            stored_values.remove(key);
        }
        // A read in progress may still return a key that was deleted after the read began. The slot has to stay,
        // because its revision shows that such a result is out of date.
        let is_reading = matches!(self.read_state, ReadState::FirstRead(_) | ReadState::ReadAgain(_));
        if slot.is_unused() && slot.stored.is_none() && !is_reading {
            self.ordered.iter_mut().for_each(|keys| _ = keys.remove(key));
            self.slots.swap_remove_index(index);
            if let Some((_, moved)) = self.slots.get_index(index) {
                self.backlog.insert(index, moved);
            }
        }
    }
}
