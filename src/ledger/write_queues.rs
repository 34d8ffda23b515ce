//! Holds the keys that are ready to be written, in one queue for each namespace, and takes from the queues in turn.
//!
//! So a namespace that causes a million writes delays another namespace's write by one turn, and not by a million.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::sync::LazyLock;

use foldhash::HashMap;
use foldhash::quality::FixedState;

/// A queue gives this many keys in a row. Keys of one namespace are neighbours in etcd, which writes those faster.
const KEYS_PER_TURN: usize = 16;

/// This is a slot's place among the ledger's slots. It has only 32 bits to save memory, because a cold sync puts every
/// key in the backlog.
pub type SlotIndex = u32;

/// Names a queue. An object without a namespace has a queue of its own, and keys that no object has caused share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
    number: u32,
    ticket: u64,
}

#[derive(Default)]
pub struct WriteQueues {
    slots: BTreeMap<Position, SlotIndex>,
    /// The front queue has the turn, and a new queue joins at the back. Some of these queues may have become empty.
    turns: VecDeque<QueueId>,
    /// Each queue in `turns` has a number, which follows the order of arrival. So a cold sync reads `slots`, and the
    /// ledger's slots, mostly from front to back, which is faster.
    numbers: HashMap<QueueId, u32>,
    last_number: u32,
    taken_in_turn: usize,
    /// This remembers the position with the lowest ticket, because finding it takes a search in every queue.
    oldest: Cell<Option<Position>>,
}

impl WriteQueues {
    pub fn insert(&mut self, queue: QueueId, ticket: u64, slot: SlotIndex) {
        let number = *self.numbers.entry(queue).or_insert_with(|| {
            self.turns.push_back(queue);
            self.last_number = self.last_number.wrapping_add(1);
            self.last_number
        });
        let position = Position { number, ticket };
        self.slots.insert(position, slot);
        if self.oldest.get().is_some_and(|oldest| ticket < oldest.ticket) {
            self.oldest.set(Some(position));
        }
    }

    pub fn remove(&mut self, queue: QueueId, ticket: u64) {
        let position = Position { number: self.numbers[&queue], ticket };
        self.slots.remove(&position);
        self.oldest.get_mut().take_if(|oldest| *oldest == position);
        // While nothing can be written, no turn comes, and queues that have become empty would pile up.
        if self.turns.len() > 2 * self.slots.len() {
            self.drop_empty_queues();
        }
    }

    fn drop_empty_queues(&mut self) {
        self.end_turn();
        let turns = std::mem::take(&mut self.turns);
        self.turns = turns.into_iter().filter(|queue| self.first_in(*queue).is_some()).collect();
        self.numbers = self.turns.iter().map(|queue| (*queue, self.numbers[queue])).collect();
    }

    pub fn slots(&self) -> impl ExactSizeIterator<Item = SlotIndex> {
        self.slots.values().copied()
    }

    /// Returns the slot whose turn it is, after it has dropped the empty queues at the front. The slot stays queued.
    pub fn peek(&mut self) -> Option<usize> {
        loop {
            let queue = *self.turns.front()?;
            if let Some(slot) = self.first_in(queue) {
                return Some(slot as usize);
            }
            self.turns.pop_front();
            self.numbers.remove(&queue);
            self.taken_in_turn = 0;
        }
    }

    /// Records that the slot which [`Self::peek`] returned is being taken.
    pub fn note_taken(&mut self) {
        self.taken_in_turn += 1;
        if self.taken_in_turn == KEYS_PER_TURN {
            self.end_turn();
        }
    }

    pub fn end_turn(&mut self) {
        if std::mem::take(&mut self.taken_in_turn) > 0 {
            self.turns.rotate_left(1);
        }
    }

    /// Returns the lowest ticket in any queue.
    pub fn oldest_ticket(&self) -> Option<u64> {
        if self.oldest.get().is_none() {
            let first_from = |number| self.first_from(number).map(|(position, _)| position);
            let firsts = std::iter::successors(first_from(0), |first| first_from(first.number.checked_add(1)?));
            self.oldest.set(firsts.min_by_key(|first| first.ticket));
        }
        self.oldest.get().map(|oldest| oldest.ticket)
    }

    fn first_in(&self, queue: QueueId) -> Option<SlotIndex> {
        let number = self.numbers[&queue];
        self.first_from(number).filter(|(first, _)| first.number == number).map(|(_, slot)| slot)
    }

    fn first_from(&self, number: u32) -> Option<(Position, SlotIndex)> {
        self.slots.range(Position { number, ticket: 0 }..).next().map(|(position, slot)| (*position, *slot))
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
                queues.insert(queue, ticket, 0);
                expected.insert(ticket, queue);
            }
            if random.bool() {
                assert_eq!(queues.oldest_ticket(), expected.keys().next().copied());
            }
        }
    }

    #[test]
    fn queues_take_turns_in_order_of_arrival_and_a_long_queue_goes_to_the_back() {
        let names = [["long"; 20].as_slice(), &["second", "third", "second"]].concat();
        let mut queues = WriteQueues::default();
        for (ticket, name) in names.iter().enumerate() {
            queues.insert(QueueId::of(name), ticket as u64, ticket as SlotIndex);
        }
        let mut taken = Vec::new();
        while let Some(slot) = queues.peek() {
            queues.note_taken();
            queues.remove(QueueId::of(names[slot]), slot as u64);
            taken.push(slot);
        }
        assert_eq!(taken, Vec::from_iter((0..16).chain([20, 22, 21]).chain(16..20)));
    }

    #[test]
    fn queues_that_come_and_go_leave_nothing_behind_while_no_key_is_taken() {
        let mut queues = WriteQueues::default();
        queues.insert(QueueId::of("stuck"), 0, 7);
        for ticket in 1..100 {
            let queue = QueueId::of(&ticket.to_string());
            queues.insert(queue, ticket, 8);
            queues.remove(queue, ticket);
            assert!(queues.turns.len() <= 2 && queues.numbers.len() <= 2);
        }
        assert_eq!(queues.peek(), Some(7));
    }
}
