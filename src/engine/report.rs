//! Makes the snapshot of the engine that the admin port serves.

use super::machine::{Engine, Role};
use super::reconciler::Reconciler;
use crate::source::Phase;
use crate::status::{Freshness, Link, Problem, ProblemKind, ReflectorStatus, State, Status, Summary};

/// For each reflector, the status shows this many problems of each kind.
const PROBLEMS_SHOWN: usize = 20;
/// Of the objects that are over a limit, the status shows this many for each namespace.
const OVER_LIMIT_PER_NAMESPACE: usize = 3;
const BEHIND: &str = "the store is behind: changes come faster than ksr, etcd or etcd.writes-per-second takes them";

/// The facts in a snapshot that the engine does not know itself.
pub struct ProcessInfo {
    pub started_unix_ms: i64,
    pub api_server: String,
    /// This lists all configured etcd members. It is shown while no member is in use.
    pub etcd: String,
}

impl Engine {
    pub fn states(&self) -> impl Iterator<Item = State> {
        self.router.reconcilers.iter().map(|reconciler| self.state(reconciler))
    }

    pub fn status(&self, process: ProcessInfo) -> Status {
        let reflectors: Vec<_> = self.router.reconcilers.iter().map(|each| self.reflector_status(each)).collect();
        let address = self.endpoint.clone().unwrap_or(process.etcd);
        let etcd = match &self.role {
            Role::Disconnected(error) => Link { connected: false, address, error: error.clone() },
            _ => Link { connected: true, address, error: None },
        };
        let mut not_ready = Vec::new();
        if !etcd.connected {
            not_ready.push(format!("etcd: {}", etcd.error.as_deref().unwrap_or("connecting")));
        }
        for Summary { name, state, reason, .. } in reflectors.iter().map(|status| &status.summary) {
            match reason {
                _ if state.is_ready() => {}
                Some(reason) => not_ready.push(format!("{name}: {}: {reason}", state.name())),
                None => not_ready.push(format!("{name}: {}", state.name())),
            }
        }
        let journal = &self.router.journal;
        Status {
            version: env!("CARGO_PKG_VERSION"),
            identity: self.options.instance.clone(),
            started_unix_ms: process.started_unix_ms,
            is_leader: self.is_leading(),
            leader: match self.role {
                Role::Leader(_) => Some(self.options.instance.clone()),
                Role::Standby => self.other_leader.as_ref().map(|leader| leader.name.clone()),
                Role::Disconnected(_) | Role::Barred(_) => None,
            },
            etcd,
            api_server: self.api_server(process.api_server),
            ready: not_ready.is_empty(),
            not_ready,
            reflectors,
            recent_errors: journal.errors.iter().cloned().collect(),
            recent_drift: journal.drift.iter().cloned().collect(),
        }
    }

    fn state(&self, reconciler: &Reconciler) -> State {
        match self.role {
            Role::Barred(_) => State::Failed,
            _ => reconciler.state(self.is_leading()),
        }
    }

    fn api_server(&self, address: String) -> Link {
        let inputs = &self.router.inputs.states;
        let error = inputs.iter().find_map(|input| match input.phase() {
            Phase::Failed(failure) if failure.is_outage() => Some(failure.to_string()),
            _ => None,
        });
        let has_answered = inputs.iter().any(|input| input.was_served() || *input.phase() != Phase::Listing);
        Link { connected: has_answered && error.is_none(), address, error }
    }

    fn summary(&self, reconciler: &Reconciler) -> Summary {
        let inputs = &self.router.inputs;
        let barred = if let Role::Barred(reason) = &self.role { Some(reason.clone()) } else { None };
        let outage = reconciler.source_failure(inputs).filter(|failure| failure.is_outage());
        // A standby writes nothing, so it reports no backlog.
        let ledger = Some(&reconciler.objects).filter(|_| self.other_leader.is_none() && barred.is_none());
        let behind = reconciler.store.is_behind.then(|| BEHIND.to_owned());
        let refused = reconciler.over_limit.count();
        let over_limit = (refused > 0).then(|| format!("objects over a limit: {refused}; `ksr diff` names them"));
        Summary {
            name: reconciler.reflector.name.clone(),
            state: self.state(reconciler),
            reason: outage
                .map(ToString::to_string)
                .or(barred)
                .or_else(|| reconciler.reason(inputs))
                .or(behind)
                .or(over_limit),
            behind: reconciler.store.is_behind,
            objects: reconciler.object_count(inputs),
            not_stored: reconciler.skipped_objects(),
            pending_keys: ledger.map_or(0, |ledger| ledger.pending() + reconciler.atomic.queue.len()),
            lag_seconds: ledger.map_or(0.0, |_| reconciler.lag().as_millis() as f64 / 1000.0),
        }
    }

    fn reflector_status(&self, reconciler: &Reconciler) -> ReflectorStatus {
        let storage = &reconciler.reflector.storage;
        let conflicts = reconciler.conflicts();
        let mut problems = Vec::new();
        for (object, excess) in reconciler.over_limit.sample(OVER_LIMIT_PER_NAMESPACE).take(PROBLEMS_SHOWN) {
            problems.push(Problem {
                kind: ProblemKind::OverLimit,
                object,
                reason: excess.to_string(),
                excess: Some(excess),
            });
        }
        for (object, reason) in reconciler.not_stored().take(PROBLEMS_SHOWN) {
            problems.push(Problem { kind: ProblemKind::NotStored, object, reason, excess: None });
        }
        for (object, reason) in conflicts.iter().take(PROBLEMS_SHOWN).map(|key| reconciler.describe_conflict(key)) {
            problems.push(Problem { kind: ProblemKind::Conflict, object, reason, excess: None });
        }
        for (object, reason) in reconciler.lossy().take(PROBLEMS_SHOWN) {
            problems.push(Problem { kind: ProblemKind::Lossy, object, reason, excess: None });
        }
        let freshness = reconciler.reflector.status_folder().map(|folder| Freshness {
            folder: folder.to_owned(),
            lag: reconciler.lag(),
            coverage: reconciler.coverage(),
        });
        ReflectorStatus {
            summary: self.summary(reconciler),
            prefix: storage.prefix.clone(),
            freshness,
            cluster_prefix: storage.cluster_prefix.clone(),
            counters: reconciler.counters,
            lossy_objects: reconciler.problems.lossy().len(),
            key_conflicts: conflicts.len(),
            disputed_keys: reconciler.objects.disputed().count(),
            objects_over_limit: reconciler.over_limit.count(),
            problems,
        }
    }
}
