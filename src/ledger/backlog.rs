//! Keeps the keys that differ, grouped by stage and ordered oldest first. The ledger's counts of such keys come from
//! here.

use std::collections::BTreeMap;
use std::time::Duration;

use super::slot::{Slot, SlotState, Stage};
use super::write_queues::WriteQueues;
use crate::keyspace::Key;

/// Each stage maps tickets to keys. A ticket is the time in nanoseconds at which a key began to wait, increased if
/// necessary to make it unique.
#[derive(Default)]
pub struct Backlog {
    stages: [BTreeMap<u64, Key>; Stage::COUNT],
    /// The keys of [`Stage::Queued`] are here, and not in `stages`.
    pub queued: WriteQueues,
    missed_updates: usize,
    last_ticket: u64,
}

impl Backlog {
    /// Changes a slot's state. No other code may do so, because the backlog has to match the slots.
    pub fn set_state(&mut self, key: &Key, slot: &mut Slot, state: SlotState, now: Duration) {
        let old = std::mem::replace(&mut slot.state, state);
        self.missed_updates =
            self.missed_updates + usize::from(state.is_missed_update()) - usize::from(old.is_missed_update());
        if old.stage() == state.stage() {
            return;
        }
        match old.stage() {
            Some(Stage::Queued) => self.queued.remove(slot.queue.unwrap_or_default(), slot.ticket),
            Some(stage) => _ = self.stages[stage as usize].remove(&slot.ticket),
            None => {}
        }
        if let Some(stage) = state.stage() {
            // A key keeps its place while it is pending, so one that changes often is not starved.
            if !old.stage().is_some_and(|old| Stage::PENDING.contains(&old)) {
                self.last_ticket = (self.last_ticket + 1).max(now.as_nanos() as u64);
                slot.ticket = self.last_ticket;
            }
            match stage {
                Stage::Queued => self.queued.insert(slot.queue.unwrap_or_default(), slot.ticket, key.clone()),
                _ => _ = self.stages[stage as usize].insert(slot.ticket, key.clone()),
            }
        }
    }

    pub fn count(&self, stage: Stage) -> usize {
        if stage == Stage::Queued { self.queued.keys().len() } else { self.stages[stage as usize].len() }
    }

    pub fn missed_updates(&self) -> usize {
        self.missed_updates
    }

    pub fn keys(&self, stage: Stage) -> impl Iterator<Item = &Key> {
        let queued = (stage == Stage::Queued).then(|| self.queued.keys());
        self.stages[stage as usize].values().chain(queued.into_iter().flatten())
    }

    /// Returns the key that has waited longest in `stage`, and the time at which it began to wait.
    pub fn oldest(&self, stage: Stage) -> Option<(Key, Duration)> {
        let (ticket, key) = match stage {
            Stage::Queued => self.queued.oldest()?,
            _ => self.stages[stage as usize].first_key_value().map(|(ticket, key)| (*ticket, key))?,
        };
        Some((key.clone(), Duration::from_nanos(ticket)))
    }
}
