//! Puts the engine's state into words: the snapshot for the admin port, and the reports kept in etcd.

use serde_json::{Map, Value};
use tokio::time::Instant;

use super::{Engine, Reflection};
use crate::keyspace::{Home, contiv};
use crate::ledger::Note;
use crate::reflector::Family;
use crate::source::Failure;
use crate::status::{Link, Problem, ProblemKind, ReflectorStatus, Report, State, Status, Summary};

/// Of each sort, for each reflector.
const PROBLEMS_SHOWN: usize = 20;
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn too_large(bytes: usize) -> String {
    format!("its {bytes} bytes are more than etcd takes in one request; raise etcd's --max-request-bytes")
}

impl Engine<'_> {
    pub(super) fn states(&self) -> impl Iterator<Item = State> {
        self.reflections.iter().map(|reflection| reflection.state(self.term.is_some()))
    }

    pub(super) fn publish(&mut self) {
        let states: Vec<_> = self.states().collect();
        let all_synced =
            |states: &[State]| states.contains(&State::Synced) && states.iter().all(|state| state.is_ready());
        if all_synced(&states) && self.term.as_mut().is_some_and(|term| !std::mem::replace(&mut term.has_synced, true))
        {
            let objects: usize = self.reflections.iter().map(|reflection| reflection.ledger.object_count()).sum();
            tracing::info!(objects, "synced");
        }
        self.published_states = states;
        self.controls.status.send_replace((self.status(), Instant::now()));
    }

    fn status(&self) -> Status {
        let reflectors: Vec<_> = self.reflections.iter().map(|reflection| self.reflector_status(reflection)).collect();
        let etcd =
            (!self.etcd.connected).then(|| format!("etcd: {}", self.etcd.error.as_deref().unwrap_or("connecting")));
        let unready = reflectors.iter().map(|status| &status.summary).filter(|summary| !summary.state.is_ready());
        let unready = unready.map(|Summary { name, state, reason, .. }| match reason {
            Some(reason) => format!("{name}: {}: {reason}", state.name()),
            None => format!("{name}: {}", state.name()),
        });
        let not_ready: Vec<_> = etcd.into_iter().chain(unready).collect();
        let rival = self.rival.as_ref().filter(|_| self.etcd.connected).map(|rival| rival.name.clone());
        Status {
            version: VERSION,
            identity: self.identity.clone(),
            started_unix_ms: self.started.1,
            is_leader: self.term.is_some(),
            leader: self.term.as_ref().map(|_| self.identity.clone()).or(rival),
            etcd: self.etcd.clone(),
            api_server: self.api_server(),
            ready: not_ready.is_empty(),
            not_ready,
            reflectors,
            recent_errors: self.journal.errors.iter().cloned().collect(),
            recent_drift: self.journal.drift.iter().cloned().collect(),
        }
    }

    pub(super) fn api_server(&self) -> Link {
        let mut failures = self.reflections.iter().filter_map(Reflection::source_failure);
        let error =
            failures.find(|failure| matches!(failure, Failure::Unreachable { .. }) || failure.code() == Some(401));
        let connected = error.is_none() && self.reflections.iter().any(Reflection::has_heard_from_cluster);
        Link { connected, address: self.api.address(), error: error.map(ToString::to_string) }
    }

    fn summary(&self, reflection: &Reflection) -> Summary {
        // A standby has no backlog of its own.
        let ledger = Some(&reflection.ledger).filter(|_| self.rival.is_none());
        Summary {
            name: reflection.reflector.name.clone(),
            state: reflection.state(self.term.is_some()),
            reason: reflection.reason(),
            objects: reflection.ledger.object_count(),
            not_stored: reflection.skipped_objects,
            pending_keys: ledger.map_or(0, |ledger| ledger.pending()),
            lag_seconds: ledger.map_or(0.0, |ledger| ledger.lag().as_millis() as f64 / 1000.0),
        }
    }

    fn reflector_status(&self, reflection: &Reflection) -> ReflectorStatus {
        let ledger = &reflection.ledger;
        let lossy = || {
            ledger.notes().filter_map(|(id, note)| if let Note::Lossy(lost) = note { Some((id, lost)) } else { None })
        };
        let problem = |kind, object: &str, reason| Problem { kind, object: object.to_owned(), reason };
        let mut problems = Vec::new();
        problems.extend(
            reflection.not_stored().take(PROBLEMS_SHOWN).map(|(id, why)| problem(ProblemKind::NotStored, id, why)),
        );
        problems.extend(ledger.clashes().take(PROBLEMS_SHOWN).map(|(key, owners)| {
            problem(ProblemKind::Conflict, owners.last().map_or("", |id| id), reflection.describe_clash(key, &owners))
        }));
        problems.extend(lossy().take(PROBLEMS_SHOWN).map(|(id, lost)| problem(ProblemKind::Lossy, id, lost.clone())));
        ReflectorStatus {
            summary: self.summary(reflection),
            prefix: reflection.reflector.prefix.clone(),
            contiv_stats_name: match reflection.reflector.family {
                Family::Contiv { stats_name, .. } => Some(stats_name),
                _ => None,
            },
            counters: reflection.counters,
            lossy_objects: lossy().count(),
            key_conflicts: ledger.clashes().count(),
            disputed_keys: ledger.disputed().count(),
            problems,
        }
    }

    /// The keys that describe this leader, for `ksr status` and for Contiv-VPP's tools.
    pub(super) fn reports(&self) -> Vec<(String, Vec<u8>)> {
        let homes = crate::reflector::homes(self.reflections.iter().map(|reflection| &reflection.reflector));
        let mut reports = Vec::new();
        for home in homes {
            let at_home = self.reflections.iter().filter(|reflection| reflection.reflector.home == home);
            let reflectors = at_home.map(|reflection| self.summary(reflection)).collect();
            let report = Report { identity: self.identity.clone(), version: VERSION.to_owned(), reflectors };
            reports.push((home.reports(), serde_json::to_vec(&report).unwrap_or_default()));
            if home == Home::contiv() {
                reports.push((contiv::GAUGES.to_owned(), Value::Object(self.gauges()).to_string().into()));
            }
        }
        reports
    }

    /// `contiv.Stats` in proto3 JSON: 64-bit numbers as strings, and zeros left out.
    fn gauges(&self) -> Map<String, Value> {
        let gauge = |reflection: &Reflection| {
            let Family::Contiv { gauge_field, .. } = reflection.reflector.family else { return None };
            let counters = reflection.counters.as_contiv().into_iter().filter(|(.., value)| *value > 0);
            Some((gauge_field.to_owned(), counters.map(|(_, field, value)| (field, value.to_string())).collect()))
        };
        self.reflections.iter().filter_map(gauge).collect()
    }
}

impl Reflection {
    /// The objects that could not be stored, and why.
    pub fn not_stored(&self) -> impl Iterator<Item = (&str, String)> {
        let failed = |(id, note): (_, &Note)| if let Note::Failed(why) = note { Some((id, why.clone())) } else { None };
        let refused = self.ledger.refusals().map(|(id, bytes)| (id, too_large(bytes)));
        self.ledger.notes().filter_map(failed).chain(refused).map(|(id, why)| (&**id, why))
    }
}
