//! Routes each event from the cluster, and each observation of etcd, to the reconcilers that it concerns.
//!
//! `ksr diff` and `ksr preview` use the router alone. The engine adds the leadership and the writes.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use super::dependencies::Dependencies;
use super::ids::{FolderId, InputId, ReflectorId};
use super::inputs::{Inputs, Subscriber};
use super::journal::Journal;
use super::problems::SeenIn;
use super::reconciler::Reconciler;
use crate::config::Encoding;
use crate::etcd::Observation;
use crate::keyspace::Key;
use crate::ledger::{BatchLimits, Cause};
use crate::reflector::{ObjectName, Reflector, converter};
use crate::source::{Converter, Effect, Event, Input, Phase};

/// There can be thousands of conflicts, or of objects over a limit. The metrics count them all, and the log takes this many.
const PROBLEMS_LOGGED_PER_TICK: usize = 10;

pub struct Router {
    /// There is one for each reflector, and the list is indexed by [`ReflectorId`].
    pub reconcilers: Vec<Reconciler>,
    pub inputs: Inputs,
    /// These inputs must be listed again. The caller drains the list.
    pub relists: Vec<InputId>,
    pub(super) journal: Journal,
    /// These inputs held back a key before the last tick.
    awaited: Vec<InputId>,
    logged: Vec<Logged>,
    pub(super) now: Duration,
}

/// What has been logged already about one reflector.
#[derive(Default)]
struct Logged {
    failure: Option<String>,
    conflicts: HashSet<Key>,
}

impl Router {
    pub fn new(reflectors: &[Rc<Reflector>], encoding: Encoding) -> Self {
        let inputs = Inputs::new(reflectors);
        let reconciler = |(number, reflector): (usize, &Rc<Reflector>)| {
            Reconciler::new(reflector.clone(), Dependencies::new(&inputs, ReflectorId(number), reflector), encoding)
        };
        Self {
            reconcilers: reflectors.iter().enumerate().map(reconciler).collect(),
            inputs,
            relists: Vec::new(),
            journal: Journal::default(),
            awaited: Vec::new(),
            logged: reflectors.iter().map(|_| Logged::default()).collect(),
            now: Duration::ZERO,
        }
    }

    /// Returns the expressions that must run on an input's objects, on another thread, before the router gets them.
    pub fn converter(&self, input: InputId) -> Option<Converter> {
        let transform = |each: &Subscriber| {
            self.reconcilers[each.reflector].reflector.reads.resources[each.resource].transform.clone()
        };
        let transforms: Vec<_> = self.inputs.subscribers[input].iter().filter_map(transform).collect();
        (!transforms.is_empty()).then(|| converter(transforms))
    }

    /// Returns every folder of every reflector, with its prefix.
    pub fn folders(&self) -> Vec<(FolderId, String)> {
        let mut folders = Vec::new();
        for (number, reconciler) in self.reconcilers.iter().enumerate() {
            let reflector = ReflectorId(number);
            folders.extend(
                reconciler.folders().map(|(folder, prefix)| (FolderId { reflector, folder }, prefix.to_owned())),
            );
        }
        folders
    }

    pub(super) fn advance(&mut self, now: Duration) {
        if std::mem::replace(&mut self.now, now) != now {
            self.reconcilers.iter_mut().for_each(|reconciler| reconciler.advance(now));
        }
    }

    /// Takes in an event from the cluster, for every reflector that reads the input.
    pub fn receive(&mut self, id: InputId, event: &Event) {
        let input = &mut self.inputs.states[id];
        let readiness = |input: &Input| (input.is_listed(), input.was_served(), input.is_behind());
        let readiness_before = readiness(input);
        let was_not_served = *input.phase() == Phase::NotServed;
        let is_from_watch = matches!(event, Event::Apply(_) | Event::Delete(_) | Event::Bookmark(_));
        // A list that replaces a healthy watch finds only ordinary changes. Any other list finds missed updates.
        let cause = if is_from_watch || input.is_following() { Cause::Change } else { Cause::Missed };
        let was_following = input.is_following();
        let effect = input.step(event, self.now);
        let has_broken = was_following && !input.is_following();
        let has_phase_changed = !(is_from_watch || matches!(event, Event::InitApply(_)));
        let has_readiness_changed = readiness(input) != readiness_before;
        if matches!(event, Event::InitDone) && input.needs_another_list() {
            self.relists.push(id);
        }

        for subscriber in &self.inputs.subscribers[id] {
            let reconciler = &mut self.reconcilers[subscriber.reflector];
            if has_broken {
                reconciler.end_open_change(&self.inputs);
            }
            let name = |id: &Rc<str>| ObjectName { resource: subscriber.resource, id: id.clone() };
            match (&effect, event) {
                (Effect::Apply(id), Event::InitApply(item) | Event::Apply(item)) => {
                    let seen_in = if is_from_watch { SeenIn::Watch } else { SeenIn::List }(item.version.number());
                    reconciler.apply(name(id), item, seen_in, cause, &mut self.journal)
                }
                (Effect::Delete(ids), _) => ids.iter().for_each(|id| reconciler.delete(&name(id), cause)),
                _ => {}
            }
            if has_readiness_changed {
                reconciler.input_readiness_changed();
            } else if has_phase_changed {
                reconciler.input_changed();
            }
            reconciler.end_change();
            let reflector = &reconciler.reflector.name;
            let selection = &self.inputs.selections[id];
            match event {
                Event::Init(version) => tracing::debug!(reflector, version, "listing"),
                Event::Failed(failure) if !failure.is_expiry() => reconciler.counters.source_errors += 1,
                Event::NotServed if selection.is_first && !was_not_served => {
                    let resource = selection.target.to_string();
                    tracing::info!(reflector, resource, "waiting for the cluster to serve a resource");
                }
                _ => {}
            }
        }
    }

    pub fn observe(&mut self, id: FolderId, observation: &Observation) {
        self.reconcilers[id.reflector].observe(id.folder, observation);
    }

    /// Decides for each new difference whether it may be written.
    pub fn review(&mut self) {
        for reconciler in &mut self.reconcilers {
            reconciler.review(&self.inputs);
            if reconciler.restriction.awaits_lists() {
                self.relists
                    .extend(reconciler.dependencies.all().filter(|id| self.inputs.states[*id].want_list_after_break()));
            }
        }
    }

    /// Sets the limits of a transaction, which are `None` unless this instance leads.
    pub(super) fn set_limits(&mut self, limits: Option<BatchLimits>) {
        self.reconcilers.iter_mut().for_each(|reconciler| reconciler.set_limits(limits));
    }

    pub(super) fn has_unfinished_work(&self) -> bool {
        self.reconcilers.iter().any(|reconciler| reconciler.unfinished_since.is_some() && reconciler.room() > 0)
    }

    /// Does all the work that the engine would spread over later steps.
    pub fn finish_work(&mut self) {
        self.reconcilers.iter_mut().for_each(Reconciler::input_readiness_changed);
        self.review();
        while self.has_unfinished_work() {
            self.review();
        }
    }

    pub(super) fn set_backlogs(&mut self, backlogs: &[(InputId, Duration)]) {
        self.reconcilers.iter_mut().for_each(|reconciler| reconciler.input_backlog = Duration::ZERO);
        for (input, waited) in backlogs {
            for subscriber in &self.inputs.subscribers[*input] {
                let backlog = &mut self.reconcilers[subscriber.reflector].input_backlog;
                *backlog = (*backlog).max(*waited);
            }
        }
    }

    /// Tells each input how far earlier leaders got, when this instance takes the lead. `recorded` returns the highest
    /// resource version that is recorded under a progress prefix.
    pub(super) fn inherit(&mut self, recorded: impl Fn(&str) -> u64) {
        let mut versions = vec![0; self.inputs.states.len()];
        for reconciler in &mut self.reconcilers {
            for (resource, inputs) in reconciler.dependencies.by_resource.iter().enumerate() {
                let version = recorded(&reconciler.reflector.progress_prefix(resource));
                inputs.iter().for_each(|id| versions[*id] = version.max(versions[*id]));
            }
            reconciler.input_readiness_changed();
        }
        self.inputs.states.iter_mut().zip(versions).for_each(|(input, version)| input.inherit(version));
    }

    pub(super) fn tick(&mut self, is_leading: bool) {
        for id in self.inputs.ids() {
            if self.inputs.states[id].tick(self.now) {
                for subscriber in &self.inputs.subscribers[id] {
                    self.reconcilers[subscriber.reflector].end_open_change(&self.inputs);
                    self.reconcilers[subscriber.reflector].input_changed();
                }
            }
        }
        // An input that holds back a key gets one tick to catch up by itself, and is then listed again. An input that
        // is behind and holds back nothing is left alone, or each new term would list every quiet namespace.
        let awaited = self.reconcilers.iter_mut().flat_map(Reconciler::tick).collect();
        let mut due = std::mem::replace(&mut self.awaited, awaited);
        due.extend(self.inputs.ids().filter(|id| self.inputs.states[*id].inherited_unknown_version()));
        self.relists.extend(due.into_iter().filter(|id| is_leading && self.inputs.states[*id].want_fresh_list()));
        for reconciler in &mut self.reconcilers {
            self.relists.extend(reconciler.inputs_to_list_again());
            // Until the first lists have ended, an object may only seem to be over a limit.
            if reconciler.is_listed() {
                for (object, excess) in reconciler.over_limit.take_unlogged(PROBLEMS_LOGGED_PER_TICK) {
                    self.journal.over_limit(&reconciler.reflector.name, &object, excess);
                }
            }
        }
        self.log_drift_and_conflicts();
    }

    /// Logs each reflector's failure when it is new, and logs its recovery.
    pub(super) fn log_failures(&mut self) {
        for (reconciler, logged) in self.reconcilers.iter().zip(&mut self.logged) {
            match reconciler.failure(&self.inputs) {
                Some(reason) if logged.failure.as_ref() != Some(&reason) => {
                    self.journal.failed(&reconciler.reflector.name, &reason);
                    logged.failure = Some(reason);
                }
                None if reconciler.dependencies.overview.all_following && logged.failure.take().is_some() => {
                    tracing::info!(reflector = reconciler.reflector.name, "recovered");
                }
                _ => {}
            }
        }
    }

    fn log_drift_and_conflicts(&mut self) {
        for (reconciler, logged) in self.reconcilers.iter_mut().zip(&mut self.logged) {
            let name = &reconciler.reflector.name;
            let drift = reconciler.objects.drift();
            if let Some(key) = drift.latest.as_ref().filter(|_| drift.count > reconciler.counters.drift) {
                self.journal.drifted(name, drift.count - reconciler.counters.drift, &reconciler.full_key(key));
                reconciler.counters.drift = drift.count;
            }
            let conflicts = reconciler.conflicts();
            for key in conflicts.iter().filter(|key| !logged.conflicts.contains(*key)).take(PROBLEMS_LOGGED_PER_TICK) {
                self.journal.conflict(name, &reconciler.describe_conflict(key).1);
            }
            logged.conflicts = conflicts.into_iter().collect();
        }
    }
}
