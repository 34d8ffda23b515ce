//! Maintains a reflector's markers, the keys under `status/` that tell readers whether its keys are complete and live.
//!
//! The markers have a small ledger of their own, so they are written, deleted and repaired like any other keys.

use crate::config::Encoding;
use crate::keyspace::Value;
use crate::keyspace::marker::{CLAIM, COMPLETE, LIVE, RESOURCE, SHARED_CLAIM, UPDATING};
use crate::ledger::{Cause, Decision, Ledger, Stage};
use crate::messages::v1::{Complete, Live};
use crate::reflector::{PrefixKind, Reflector};

/// What a reflector knows, at one moment, about whether etcd has all its keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Completeness {
    /// Every input is listed, and the store lacks nothing but the latest changes.
    Complete,
    /// The store has missed updates, and they are being repaired.
    MissedUpdates,
    /// Another writer has changed keys that cannot be repaired yet.
    Damaged,
    /// A list or a read has yet to show whether the store has missed something.
    Checking,
    /// Nothing is known to be wrong, and the inputs that might say more are stuck.
    Stuck,
}

/// This state decides whether the marker `complete` is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum CompleteState {
    /// The marker stays as an earlier leader left it.
    #[default]
    Inherited,
    Complete,
    /// The keys were complete, and will be again when the missed updates are repaired.
    Repairing,
    /// The keys are not complete until every input has been listed.
    Incomplete,
}

impl CompleteState {
    fn after(self, completeness: Completeness, is_marked_complete: bool) -> Self {
        match (self, completeness) {
            (_, Completeness::Complete) => Self::Complete,
            (_, Completeness::Damaged) => Self::Incomplete,
            (Self::Complete | Self::Repairing, Completeness::MissedUpdates) => Self::Repairing,
            (Self::Inherited, Completeness::MissedUpdates) if is_marked_complete => Self::Repairing,
            (_, Completeness::MissedUpdates) => Self::Incomplete,
            // Otherwise one namespace that cannot be listed would make agents hold back the deletes of all others.
            (Self::Repairing, Completeness::Stuck) => Self::Complete,
            (state, Completeness::Checking | Completeness::Stuck) => state,
        }
    }
}

/// The part of a reflector's state that its markers report.
pub struct Facts {
    pub completeness: Completeness,
    pub is_following: bool,
    pub was_served: bool,
    pub skipped_objects: usize,
    pub is_updating: bool,
}

/// The marker `live` names the leader with these fields.
pub struct LeaderInfo {
    pub name: String,
    pub since_unix_ms: i64,
}

/// What should happen to one marker.
#[derive(Clone, Copy, Default, PartialEq)]
enum Plan<T> {
    #[default]
    Leave,
    Delete,
    Put(T),
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Plans {
    /// This marker holds the number of skipped objects.
    complete: Plan<usize>,
    live: Plan<()>,
    resource: Plan<()>,
    is_updating: bool,
}

#[derive(Default)]
pub struct Markers {
    pub ledger: Ledger,
    encoding: Encoding,
    state: CompleteState,
    plans: Plans,
    /// Each rewrite of `complete` makes agents read everything again, so its count is updated only after a tick.
    may_recount: bool,
}

impl Markers {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, ..Self::default() }
    }

    pub fn forget_store(&mut self) {
        self.ledger.forget_store();
        self.state = CompleteState::default();
        self.plans = Plans::default();
    }

    pub fn tick(&mut self) {
        self.may_recount = true;
    }

    pub fn update(&mut self, facts: &Facts, reflector: &Reflector, leader: &LeaderInfo) {
        if !self.ledger.is_read() {
            return;
        }
        self.state = self.state.after(facts.completeness, self.ledger.is_stored(COMPLETE.as_bytes()));
        let may_recount = std::mem::take(&mut self.may_recount);
        let plans = Plans {
            complete: match (self.state, self.plans.complete) {
                (CompleteState::Inherited, _) => Plan::Leave,
                (CompleteState::Repairing | CompleteState::Incomplete, _) => Plan::Delete,
                (CompleteState::Complete, counted @ Plan::Put(_)) if !may_recount => counted,
                (CompleteState::Complete, _) => Plan::Put(facts.skipped_objects),
            },
            live: match facts.completeness {
                _ if !facts.is_following => Plan::Delete,
                Completeness::Complete => Plan::Put(()),
                Completeness::MissedUpdates | Completeness::Damaged => Plan::Delete,
                // All inputs are being watched, so a held key will be released soon, and the marker need not change.
                Completeness::Checking | Completeness::Stuck => self.plans.live,
            },
            resource: if facts.was_served && reflector.storage.prefix_kind != PrefixKind::BuiltIn {
                Plan::Put(())
            } else {
                Plan::Leave
            },
            is_updating: facts.is_updating,
        };
        if std::mem::replace(&mut self.plans, plans) != plans {
            self.want(reflector, leader);
        }
        self.ledger.review(|difference| match str::from_utf8(difference.key) {
            Ok(COMPLETE) if plans.complete == Plan::Leave => Decision::Keep,
            Ok(LIVE) if plans.live == Plan::Leave => Decision::Keep,
            Ok(RESOURCE) if plans.resource == Plan::Leave => Decision::Keep,
            // The claim is in this folder too, but `leader/claim.rs` writes it.
            Ok(CLAIM | SHARED_CLAIM) => Decision::Keep,
            _ => Decision::Write,
        });
    }

    /// Returns whether etcd has the markers that it should have, apart from `updating`, which comes and goes.
    pub fn are_written(&self) -> bool {
        let ledger = &self.ledger;
        let is_updating = ledger.is_pending(UPDATING.as_bytes());
        ledger.is_read() && ledger.pending() <= ledger.count(Stage::BackingOff) + usize::from(is_updating)
    }

    /// Returns whether etcd records that the cluster has served the reflector's resource before.
    pub fn records_resource(&self, reflector: &Reflector) -> bool {
        reflector.storage.prefix_kind != PrefixKind::BuiltIn
            && self.ledger.holds(RESOURCE, reflector.target().to_string().as_bytes())
    }

    fn want(&mut self, reflector: &Reflector, leader: &LeaderInfo) {
        let complete = match self.plans.complete {
            Plan::Put(skipped) => {
                let marker = Complete { prefix: reflector.storage.prefix.clone(), skipped_objects: skipped as u32 };
                self.encoding.encode(&marker).ok()
            }
            Plan::Leave | Plan::Delete => None,
        };
        let live = Live { leader: leader.name.clone(), since_unix_ms: leader.since_unix_ms };
        let live = self.encoding.encode(&live).ok().filter(|_| self.plans.live == Plan::Put(()));
        let resource = (self.plans.resource == Plan::Put(())).then(|| reflector.target().to_string().into_bytes());
        // This comes first, so that readers never find `complete` beside half of a change, and without this marker.
        self.ledger.want(&UPDATING.as_bytes().into(), self.plans.is_updating.then(Value::default), Cause::Change);
        // The writes may land in separate transactions, so `live` is put after `complete`, and deleted before it.
        let order = if live.is_some() {
            [(RESOURCE, resource), (COMPLETE, complete), (LIVE, live)]
        } else {
            [(RESOURCE, resource), (LIVE, live), (COMPLETE, complete)]
        };
        for (key, value) in order {
            self.ledger.want(&key.as_bytes().into(), value.map(Into::into), Cause::Change);
        }
        self.ledger.reconsider(Stage::Kept);
    }
}
