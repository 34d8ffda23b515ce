//! Knows what each key of one prefix should hold and what etcd is known to hold, and hands out the
//! difference. It has no I/O, clock or locks: the caller says what happened, and when.
//!
//! ```text
//! wanted.rs ──▶ slots ◀── stored.rs
//!                 └──▶ drain.rs ──▶ writes
//! ```

mod disputes;
mod drain;
#[cfg(test)]
mod model;
mod slot;
mod stored;
#[cfg(test)]
mod tests;
mod wanted;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use disputes::Disputes;
pub use drain::{BatchLimits, Change, Write};
use foldhash::HashMap;
use slot::Slot;
pub use stored::Canonical;
use stored::Knowledge;
pub use wanted::{Entry, Note, Owner};
use wanted::{Object, Part};

/// A key, relative to the ledger's prefix. Bytes, because a stray key need not be text.
pub type Key = Rc<[u8]>;
/// `namespace/name`, or `name`.
pub type ObjectId = Rc<str>;

#[derive(Default)]
pub struct Ledger {
    /// Two objects can give the same key, so a key's value is not known until all are listed.
    keys_can_clash: bool,
    canonical: Option<Canonical>,
    now: Duration,

    parts: Vec<Part>,
    objects: HashMap<ObjectId, Object>,
    notes: BTreeMap<ObjectId, Note>,
    clashes: BTreeSet<Key>,
    /// The highest resource version that anything wanted comes from.
    newest_version: u64,
    /// The highest resource version that any leader has written from.
    inherited_version: u64,

    knowledge: Knowledge,
    /// The revision of the read under way.
    reading: Option<i64>,
    slots: HashMap<Key, Slot>,
    refused: BTreeSet<Key>,
    disputes: Disputes,

    queue: VecDeque<(Key, Duration)>,
    wrong: usize,
    in_flight: usize,
    owed: usize,
    drift: u64,
    last_drift: Option<Key>,
}

/// Why a key is being looked at again.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// An ordinary change, which leaves the stored picture whole, though a moment old.
    Change,
    /// A list, a read or a failure showed that the store has missed something.
    Gap,
    /// Someone else wrote to the key.
    Drift,
}

impl Ledger {
    /// `parts` is the number of separate watches that feed it.
    pub fn new(parts: usize, keys_can_clash: bool, canonical: Option<Canonical>) -> Self {
        Self { parts: vec![Part::default(); parts], keys_can_clash, canonical, ..Self::default() }
    }

    /// Sets the time, from any fixed start, and retries the disputed keys whose wait is over.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        for key in self.disputes.due(now) {
            self.reassess(&key, Cause::Gap);
        }
    }

    /// Every object has been listed, and the store has missed nothing but the latest changes.
    pub fn is_whole(&self) -> bool {
        self.can_write() && self.is_listed() && !self.is_listing() && self.owed == 0
    }

    /// The store is known to have missed something.
    pub fn has_gaps(&self) -> bool {
        self.can_write() && self.owed > 0
    }

    /// Writes are under way, or ready to be taken.
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || (self.can_write() && self.wrong > 0 && !self.queue.is_empty())
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    pub fn pending(&self) -> usize {
        self.wrong
    }

    /// At most this many keys can be taken now.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How long the oldest queued key has waited.
    pub fn lag(&self) -> Duration {
        let oldest = self.queue.iter().find(|(key, _)| self.slots.get(key).is_some_and(|slot| slot.wrong));
        oldest.map_or(Duration::ZERO, |(_, since)| self.now.saturating_sub(*since))
    }

    /// How many foreign changes have been found, and the key of the latest.
    pub fn drift(&self) -> (u64, Option<&Key>) {
        (self.drift, self.last_drift.as_ref())
    }

    /// The keys that another writer keeps changing back.
    pub fn disputed(&self) -> impl Iterator<Item = &Key> {
        self.disputes.keys()
    }

    fn can_write(&self) -> bool {
        self.is_read() && !self.is_behind()
    }

    /// Brings a key's flags, the counts and the queue in line with its two sides.
    fn reassess(&mut self, key: &Key, cause: Cause) {
        let listed = self.is_listed();
        let Some(slot) = self.slots.get_mut(key) else { return };
        let was_wrong = slot.wrong;
        slot.wrong = slot.needs_write(listed, self.keys_can_clash);
        self.wrong = self.wrong + usize::from(slot.wrong) - usize::from(was_wrong);

        let owed = slot.wrong && (slot.owed || cause != Cause::Change);
        self.owed = self.owed + usize::from(owed) - usize::from(slot.owed);
        slot.owed = owed;

        let mut wait = false;
        if cause == Cause::Drift && slot.wrong {
            if !was_wrong {
                self.drift += 1;
                self.last_drift = Some(key.clone());
                self.disputes.strike(key, self.now);
            }
            wait = self.disputes.is_waiting(key);
        }
        if slot.wrong && !wait && !slot.queued && !slot.in_flight {
            slot.queued = true;
            self.queue.push_back((key.clone(), self.now));
        }
        if slot.is_spent(self.reading.is_some()) {
            self.slots.remove(key);
        }
        self.prune_queue();
    }

    fn reassess_where(&mut self, cause: Cause, mut pick: impl FnMut(&mut Slot) -> bool) {
        let keys: Vec<Key> = self.slots.iter_mut().filter_map(|(key, slot)| pick(slot).then(|| key.clone())).collect();
        for key in keys {
            self.reassess(&key, cause);
        }
    }

    /// While nothing drains, objects that come and go would otherwise pile up in the queue.
    fn prune_queue(&mut self) {
        if self.queue.len() <= 2 * self.wrong + 64 {
            return;
        }
        let (slots, reading) = (&mut self.slots, self.reading.is_some());
        self.queue.retain(|(key, _)| {
            let Some(slot) = slots.get_mut(key) else { return false };
            slot.queued = slot.wrong;
            let keep = slot.queued;
            if slot.is_spent(reading) {
                slots.remove(key);
            }
            keep
        });
    }
}
