//! Keeps the keys that differ, grouped by stage and ordered oldest first. The ledger's counts of such keys come from
//! here.

use std::collections::BTreeMap;
use std::time::Duration;

use super::slot::{Slot, SlotState, Stage};
use super::write_queues::{SlotIndex, WriteQueues};

/// Each stage maps tickets to slots. A ticket is the time in nanoseconds at which a key began to wait, increased if
/// necessary to make it unique.
#[derive(Default)]
pub struct Backlog {
    stages: [BTreeMap<u64, SlotIndex>; Stage::COUNT],
    /// The slots of [`Stage::Queued`] are here, and not in `stages`.
    pub queued: WriteQueues,
    missed_updates: usize,
    last_ticket: u64,
}

impl Backlog {
    /// Changes a slot's state. No other code may do so, because the backlog has to match the slots.
    pub fn set_state(&mut self, index: usize, slot: &mut Slot, state: SlotState, now: Duration) {
        let old = std::mem::replace(&mut slot.state, state);
        self.missed_updates =
            self.missed_updates + usize::from(state.is_missed_update()) - usize::from(old.is_missed_update());
        if old.stage() == state.stage() {
            return;
        }
        match old.stage() {
            Some(Stage::Queued) => self.queued.remove(slot.write_queue(), slot.ticket),
            Some(stage) => _ = self.stages[stage as usize].remove(&slot.ticket),
            None => {}
        }
        // A key keeps its place while it is pending, so one that changes often is not starved.
        if state.stage().is_some() && !old.stage().is_some_and(|old| Stage::PENDING.contains(&old)) {
            self.last_ticket = (self.last_ticket + 1).max(now.as_nanos() as u64);
            slot.ticket = self.last_ticket;
        }
        self.insert(index, slot);
    }

    /// Adds a slot under its stage, or replaces its index there. The ledger must call this whenever it moves a slot.
    pub fn insert(&mut self, index: usize, slot: &Slot) {
        match slot.state.stage() {
            Some(Stage::Queued) => self.queued.insert(slot.write_queue(), slot.ticket, index as SlotIndex),
            Some(stage) => _ = self.stages[stage as usize].insert(slot.ticket, index as SlotIndex),
            None => {}
        }
    }

    pub fn count(&self, stage: Stage) -> usize {
        if stage == Stage::Queued { self.queued.slots().len() } else { self.stages[stage as usize].len() }
    }

    pub fn missed_updates(&self) -> usize {
        self.missed_updates
    }

    /// Returns the indexes of the slots in `stage`. They come oldest first, except in [`Stage::Queued`].
    pub fn slots(&self, stage: Stage) -> impl Iterator<Item = usize> {
        let queued = (stage == Stage::Queued).then(|| self.queued.slots());
        self.stages[stage as usize].values().copied().chain(queued.into_iter().flatten()).map(|index| index as usize)
    }

    /// Returns the time at which the oldest key in `stage` began to wait.
    pub fn oldest(&self, stage: Stage) -> Option<Duration> {
        let ticket = match stage {
            Stage::Queued => self.queued.oldest_ticket()?,
            _ => *self.stages[stage as usize].first_key_value()?.0,
        };
        Some(Duration::from_nanos(ticket))
    }
}
