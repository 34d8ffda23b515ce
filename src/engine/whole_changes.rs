//! Connects a reconciler to `atomic.rs`: it says where a change ends, and how far the inputs can be trusted.

use super::atomic::InputState;
use super::dependencies::Overview;
use super::inputs::Inputs;
use super::reconciler::Reconciler;
use crate::ledger::{BatchLimits, Stage};
use crate::reflector::Flush;

impl Reconciler {
    pub(super) fn input_state(&self) -> InputState {
        let Overview { any_listing, all_current, .. } = self.dependencies.overview;
        if !self.restriction.is_lifted() {
            InputState::Broken
        } else if any_listing || !all_current || self.is_overview_due() {
            InputState::CatchingUp
        } else {
            InputState::Following
        }
    }

    pub(super) fn set_limits(&mut self, limits: Option<BatchLimits>) {
        let is_read = self.is_read() && self.markers.as_ref().is_some_and(|markers| markers.ledger.is_read());
        self.atomic.limits = limits.filter(|_| self.fails_closed() && is_read);
    }

    /// Returns how many keys the index's postponed work may add now. Work that a list has caused is not paced, because
    /// the keys are not complete without it.
    pub(super) fn room(&self) -> usize {
        match self.missed_at {
            Some(_) => usize::MAX,
            None => self.atomic.room(&self.objects, self.input_state(), self.index.is_consistent()),
        }
    }

    /// Notes that readers may see the keys as they are now, if those are the result for one state of the inputs.
    pub(super) fn end_change(&mut self) {
        if self.atomic.limits.is_some() && self.input_state() == InputState::Following && self.index.is_consistent() {
            self.atomic.queue.end_change();
        }
    }

    pub(super) fn release_changes(&mut self) {
        self.end_change();
        let input_state = self.input_state();
        let Some(markers) = &self.markers else { return };
        for (key, wanted) in self.atomic.release(&mut self.objects, &markers.ledger, input_state) {
            self.want(&key, wanted);
        }
        self.end_change();
    }

    pub(super) fn plan_marker(&mut self) {
        let Some(markers) = self.markers.as_ref().filter(|_| self.fails_closed()) else { return };
        let is_whole = self.objects.count(Stage::Held) == 0 && !self.restriction.has_postponed_values();
        self.atomic.plan(&self.objects, &markers.ledger, self.input_state(), is_whole);
        // The marker waits for an input that is older than etcd, just as a key would.
        self.dependencies.awaits_all |= self.atomic.wants_marker && !self.dependencies.overview.all_current;
    }

    /// An input has just broken, and the overview does not show that yet. No change can end during the break, so one that
    /// is being written ends now. Otherwise readers would get no revocation until the input is back.
    pub(super) fn end_open_change(&mut self, inputs: &Inputs) {
        if self.atomic.has_open_change() && self.atomic.limits.is_some() && self.input_state() == InputState::Following
        {
            self.flush_index(Flush::UntilConsistent);
            self.review(inputs);
        }
    }
}
