//! Holds a reflector's changes, in order, until the ledger can take them.

use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::keyspace::{Key, Value};
use crate::ledger::{BatchLimits, Cause, Ledger, QueueId};

/// The queue keeps memory for this many more keys, so that ordinary changes need no allocation.
const SPARE_KEYS: usize = 128;

/// This is the new value of one key.
pub struct Wanted {
    pub value: Option<Value>,
    pub queue: QueueId,
    pub cause: Cause,
    pub since: Duration,
}

/// Each key is in the queue once, so the queue cannot outgrow the ledger.
#[derive(Default)]
pub struct ChangeQueue {
    keys: IndexMap<Key, Wanted, RandomState>,
    /// If the ledger takes any of these numbers of keys from the front, it holds a consistent state. They are sorted.
    boundaries: Vec<usize>,
    /// No key behind this many has missed an update.
    missed_until: usize,
}

impl ChangeQueue {
    pub fn push(&mut self, key: Key, wanted: Wanted) {
        let is_missed = wanted.cause != Cause::Change;
        match self.keys.get_full_mut(&key) {
            Some((_, _, earlier)) if earlier.value == wanted.value => {}
            // The earlier value is lost, so the two changes and all between them become one.
            Some((position, _, earlier)) => {
                *earlier = Wanted { cause: earlier.cause.max(wanted.cause), since: earlier.since, ..wanted };
                self.boundaries.truncate(self.boundaries.partition_point(|boundary| *boundary <= position));
            }
            None => _ = self.keys.insert(key, wanted),
        }
        if is_missed {
            self.missed_until = self.keys.len();
        }
    }

    /// Records that the ledger and the queue together hold a consistent state.
    pub fn end_change(&mut self) {
        if self.boundaries.last() != Some(&self.keys.len()) {
            self.boundaries.push(self.keys.len());
        }
    }

    /// Returns whether the ledger holds a consistent state without the queue.
    pub fn starts_at_boundary(&self) -> bool {
        self.boundaries.first() == Some(&0)
    }

    /// Removes every key, and forgets the boundaries.
    pub fn take_all(&mut self) -> Vec<(Key, Wanted)> {
        std::mem::take(self).keys.into_iter().collect()
    }

    /// The ledger has taken a value that did not go through the queue.
    pub fn forget_boundaries(&mut self) {
        self.boundaries.clear();
    }

    /// Removes as many whole changes as fit into one transaction, or the first change if that alone does not fit. If no
    /// whole change alters the ledger, this also removes the unfinished one behind them.
    pub fn take_changes(&mut self, ledger: &Ledger, limits: BatchLimits) -> Vec<(Key, Wanted)> {
        let mut writes = ledger.pending();
        let mut bytes = 0;
        let mut taken = 0;
        let mut has_writes = false;
        for boundary in &self.boundaries {
            for (key, Wanted { value, .. }) in &self.keys[taken..*boundary] {
                if ledger.wanted(key) != value.as_deref() {
                    writes += 1;
                    bytes += key.len() + value.as_ref().map_or(0, |value| value.len());
                }
            }
            if has_writes && (writes > limits.writes || bytes > limits.bytes) {
                break;
            }
            taken = *boundary;
            has_writes = writes > 0;
        }
        if !has_writes {
            taken = self.keys.len();
        }
        self.boundaries = self.boundaries.iter().filter_map(|boundary| boundary.checked_sub(taken)).collect();
        self.missed_until = self.missed_until.saturating_sub(taken);
        let keys = self.keys.drain(..taken).collect();
        self.keys.shrink_to(2 * self.keys.len() + SPARE_KEYS);
        keys
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn has_missed_updates(&self) -> bool {
        self.missed_until > 0
    }

    pub fn oldest(&self) -> Option<Duration> {
        self.keys.first().map(|(_, wanted)| wanted.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word of `changes` is one change, and each of its letters is a key. Returns the keys of each transaction.
    fn transactions(changes: &str) -> Vec<String> {
        let mut queue = ChangeQueue::default();
        for (number, change) in changes.split(' ').enumerate() {
            for key in change.bytes() {
                let value = Some([number as u8].into());
                let wanted = Wanted { value, queue: QueueId::default(), cause: Cause::Change, since: Duration::ZERO };
                queue.push([key].into(), wanted);
            }
            queue.end_change();
        }
        let mut all = Vec::new();
        while queue.len() > 0 {
            let keys = queue.take_changes(&Ledger::default(), BatchLimits { writes: 3, bytes: 100 });
            assert!(queue.starts_at_boundary());
            all.push(keys.iter().map(|(key, _)| key[0] as char).collect());
        }
        all
    }

    #[test]
    fn changes_share_a_transaction_and_are_never_split() {
        assert_eq!(transactions("a bc de f ghij k"), ["abc", "def", "ghij", "k"]);
    }

    #[test]
    fn two_changes_to_one_key_become_one_with_all_between_them() {
        assert_eq!(transactions("abc de fg dh i"), ["abc", "defgh", "i"]);
    }
}
