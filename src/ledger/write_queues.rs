//! Holds the keys that are ready to be written, in one queue for each namespace, and takes from the queues in turn.
//!
//! So a namespace that causes a million writes delays another namespace's write by one turn, and not by a million.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::sync::LazyLock;

use foldhash::quality::FixedState;

use crate::keyspace::Key;

/// A queue gives this many keys in a row. Keys of one namespace are neighbours in etcd, which writes those faster.
const KEYS_PER_TURN: usize = 16;

/// Names a queue. An object without a namespace has a queue of its own, and keys that no object has caused share one.
#[derive(Clone, Copy)]
pub struct QueueId(NonZeroU32);

impl QueueId {
    /// The hash has a random seed, so nobody can choose a name that shares another's queue. Tests must be repeatable.
    pub fn of(namespace: &str) -> Self {
        static SEED: LazyLock<u64> = LazyLock::new(|| if cfg!(test) { 0 } else { fastrand::u64(..) });
        NonZeroU32::new(FixedState::with_seed(*SEED).hash_one(namespace) as u32).map(Self).unwrap_or_default()
    }
}

impl Default for QueueId {
    fn default() -> Self {
        Self(NonZeroU32::MIN)
    }
}

/// The keys are ordered by their queue's number, and then by their ticket. The struct is packed, because a cold
/// sync queues every key at once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(4))]
struct Position {
    queue: u32,
    ticket: u64,
}

#[derive(Default)]
pub struct WriteQueues {
    keys: BTreeMap<Position, Key>,
    /// It is the turn of the queue with this number, or of the next one that has keys.
    current: u32,
    taken_in_turn: usize,
    /// This remembers the position with the lowest ticket, because finding it takes a search in every queue.
    oldest: Cell<Option<Position>>,
}

impl WriteQueues {
    pub fn insert(&mut self, queue: QueueId, ticket: u64, key: Key) {
        let position = Position { queue: queue.0.get(), ticket };
        self.keys.insert(position, key);
        if self.oldest.get().is_some_and(|oldest| ticket < oldest.ticket) {
            self.oldest.set(Some(position));
        }
    }

    pub fn remove(&mut self, queue: QueueId, ticket: u64) {
        let position = Position { queue: queue.0.get(), ticket };
        self.keys.remove(&position);
        self.oldest.get_mut().take_if(|oldest| *oldest == position);
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.keys.values()
    }

    /// Returns the ticket and the key whose turn it is. The key stays in its queue.
    pub fn peek(&self) -> Option<(u64, &Key)> {
        let first = self.first_from(self.current).or_else(|| self.keys.first_key_value());
        first.map(|(position, key)| (position.ticket, key))
    }

    /// Records that a key has been taken from this queue.
    pub fn note_taken(&mut self, queue: QueueId) {
        self.taken_in_turn = if queue.0.get() == self.current { self.taken_in_turn + 1 } else { 1 };
        self.current = queue.0.get();
        if self.taken_in_turn == KEYS_PER_TURN {
            self.end_turn();
        }
    }

    pub fn end_turn(&mut self) {
        if std::mem::take(&mut self.taken_in_turn) > 0 {
            self.current = self.current.wrapping_add(1);
        }
    }

    /// Returns the lowest ticket in any queue, with its key.
    pub fn oldest(&self) -> Option<(u64, &Key)> {
        if self.oldest.get().is_none() {
            let first_from = |queue| self.first_from(queue).map(|(position, _)| *position);
            let firsts = std::iter::successors(first_from(0), |first| first_from(first.queue.checked_add(1)?));
            self.oldest.set(firsts.min_by_key(|first| first.ticket));
        }
        self.oldest.get().map(|oldest| (oldest.ticket, &self.keys[&oldest]))
    }

    fn first_from(&self, queue: u32) -> Option<(&Position, &Key)> {
        self.keys.range(Position { queue, ticket: 0 }..).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_key_has_the_lowest_ticket_after_any_insert_or_removal() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut queues = WriteQueues::default();
        let mut expected = BTreeMap::new();
        for _ in 0..2000 {
            let ticket = random.u64(..12);
            if let Some(queue) = expected.remove(&ticket) {
                queues.remove(queue, ticket);
            } else {
                let queue = QueueId::of(&random.u8(..4).to_string());
                queues.insert(queue, ticket, Key::default());
                expected.insert(ticket, queue);
            }
            if random.bool() {
                assert_eq!(queues.oldest().map(|(ticket, _)| ticket), expected.keys().next().copied());
            }
        }
    }
}
