//! The keys that differ, by stage and oldest first. Every count of the ledger comes from here.

use std::collections::BTreeMap;
use std::time::Duration;

use super::slot::{Slot, Stage, State};
use crate::keyspace::Key;

/// A ticket is the time in nanoseconds at which a key began to wait, raised if need be to be unique.
#[derive(Default)]
pub struct Backlog {
    stages: [BTreeMap<u64, Key>; Stage::COUNT],
    gaps: usize,
    last_ticket: u64,
}

impl Backlog {
    /// The one place where a slot's state changes.
    pub fn set_state(&mut self, key: &Key, slot: &mut Slot, state: State, now: Duration) {
        let old = std::mem::replace(&mut slot.state, state);
        self.gaps = self.gaps + usize::from(state.is_missed_update()) - usize::from(old.is_missed_update());
        if old.stage() == state.stage() {
            return;
        }
        if let Some(stage) = old.stage() {
            self.stages[stage as usize].remove(&slot.ticket);
        }
        if let Some(stage) = state.stage() {
            // A key keeps its place while it is pending, so one that changes often is not starved.
            if !old.stage().is_some_and(|old| Stage::PENDING.contains(&old)) {
                self.last_ticket = (self.last_ticket + 1).max(now.as_nanos() as u64);
                slot.ticket = self.last_ticket;
            }
            self.stages[stage as usize].insert(slot.ticket, key.clone());
        }
    }

    pub fn count(&self, stage: Stage) -> usize {
        self.stages[stage as usize].len()
    }

    pub fn gaps(&self) -> usize {
        self.gaps
    }

    pub fn keys(&self, stage: Stage) -> impl Iterator<Item = &Key> {
        self.stages[stage as usize].values()
    }

    /// The key that has waited longest, and since when.
    pub fn oldest(&self, stage: Stage) -> Option<(Key, Duration)> {
        let (ticket, key) = self.stages[stage as usize].first_key_value()?;
        Some((key.clone(), Duration::from_nanos(*ticket)))
    }
}
