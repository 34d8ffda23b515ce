//! Holds the keys that are ready to be written, in one queue for each namespace, and takes from the queues in turn.
//!
//! So a namespace that causes a million writes delays another namespace's write by one turn, and not by a million.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::quality::FixedState;

use crate::keyspace::Key;

/// A queue gives this many keys in a row. Keys of one namespace are neighbours in etcd, which writes those faster.
const KEYS_PER_TURN: usize = 16;

/// Names a queue. An object without a namespace has a queue of its own, and keys that no object has caused share one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(u32);

impl QueueId {
    /// The hash has a random seed, so nobody can choose a name that shares another's queue. Tests must be repeatable.
    pub fn of(namespace: &str) -> Self {
        static SEED: LazyLock<u64> = LazyLock::new(|| if cfg!(test) { 0 } else { fastrand::u64(..) });
        Self(FixedState::with_seed(*SEED).hash_one(namespace) as u32)
    }
}

#[derive(Default)]
pub struct WriteQueues {
    /// Within a queue, the keys are ordered by their tickets.
    pub keys: BTreeMap<(QueueId, u64), Key>,
    /// It is the turn of this queue, or of the next one that has keys.
    current: QueueId,
    taken_in_turn: usize,
}

impl WriteQueues {
    /// Returns the ticket and the key whose turn it is. The key stays in its queue.
    pub fn peek(&self) -> Option<(u64, &Key)> {
        self.first_from(self.current).or(self.first_from(QueueId(0))).map(|((_, ticket), key)| (*ticket, key))
    }

    /// Records that a key has been taken from this queue.
    pub fn note_taken(&mut self, queue: QueueId) {
        self.taken_in_turn = if queue == self.current { self.taken_in_turn + 1 } else { 1 };
        self.current = queue;
        if self.taken_in_turn == KEYS_PER_TURN {
            self.end_turn();
        }
    }

    pub fn end_turn(&mut self) {
        if std::mem::take(&mut self.taken_in_turn) > 0 {
            self.current = QueueId(self.current.0.wrapping_add(1));
        }
    }

    /// Returns the lowest ticket in any queue, with its key.
    pub fn oldest(&self) -> Option<(&u64, &Key)> {
        let next_queue = |((queue, _), _): &(&(QueueId, u64), _)| self.first_from(QueueId(queue.0.checked_add(1)?));
        let firsts = std::iter::successors(self.keys.first_key_value(), next_queue);
        firsts.map(|((_, ticket), key)| (ticket, key)).min_by_key(|(ticket, _)| **ticket)
    }

    fn first_from(&self, queue: QueueId) -> Option<(&(QueueId, u64), &Key)> {
        self.keys.range((queue, 0)..).next()
    }
}
