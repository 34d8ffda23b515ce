//! Both sides of every reflector: routes what is heard of the cluster and of etcd to the ledgers.
//! `ksr diff` uses this alone, and the engine adds the lead and the writes.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use super::dependencies::Dependencies;
use super::inputs::{Inputs, Reader};
use super::journal::Journal;
use super::problems::SeenIn;
use super::reconciler::{Folder, Reconciler};
use crate::config::Encoding;
use crate::etcd::Observation;
use crate::keyspace::Key;
use crate::ledger::Cause;
use crate::reflector::{ObjectName, Reflector, converter};
use crate::source::{Converter, Effect, Event, Input, Phase, Selection};

/// Two objects can clash on thousands of keys. The metric counts them all.
const CONFLICTS_TOLD_PER_TICK: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FolderId {
    pub reconciler: usize,
    pub folder: Folder,
}

pub struct Router {
    pub all: Vec<Reconciler>,
    pub(super) inputs: Inputs,
    pub(super) journal: Journal,
    /// The inputs that must list again. The caller drains it.
    pub relists: Vec<usize>,
    /// Those that held up a key before the last tick.
    awaited: Vec<usize>,
    /// What has been logged already, for each reflector.
    told: Vec<Told>,
    now: Duration,
}

#[derive(Default)]
struct Told {
    failure: Option<String>,
    conflicts: HashSet<Key>,
}

impl Router {
    pub fn new(reflectors: &[Rc<Reflector>], encoding: Encoding) -> Self {
        let inputs = Inputs::new(reflectors);
        let reconciler = |(index, reflector): (usize, &Rc<Reflector>)| {
            Reconciler::new(reflector.clone(), Dependencies::new(&inputs, index, reflector), encoding)
        };
        Self {
            all: reflectors.iter().enumerate().map(reconciler).collect(),
            inputs,
            journal: Journal::default(),
            relists: Vec::new(),
            awaited: Vec::new(),
            told: reflectors.iter().map(|_| Told::default()).collect(),
            now: Duration::ZERO,
        }
    }

    pub fn selections(&self) -> &[Selection] {
        &self.inputs.selections
    }

    /// What must be done to the objects of an input before they are heard.
    pub fn converter(&self, input: usize) -> Option<Converter> {
        let shaper = |reader: &Reader| self.all[reader.reconciler].reflector.resources[reader.resource].shaper.clone();
        let shapers: Vec<_> = self.inputs.readers[input].iter().filter_map(shaper).collect();
        (!shapers.is_empty()).then(|| converter(shapers))
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs.states
    }

    /// Every folder of every reflector, with its prefix.
    pub fn folders(&self) -> Vec<(FolderId, String)> {
        let mut folders = Vec::new();
        for (reconciler, each) in self.all.iter().enumerate() {
            folders.extend(each.folders().map(|(folder, prefix)| (FolderId { reconciler, folder }, prefix.to_owned())));
        }
        folders
    }

    pub(super) fn advance(&mut self, now: Duration) {
        if std::mem::replace(&mut self.now, now) != now {
            self.all.iter_mut().for_each(|reconciler| reconciler.advance(now));
        }
    }

    pub fn receive(&mut self, number: usize, event: &Event) {
        let input = &mut self.inputs.states[number];
        let readiness = |input: &Input| (input.is_listed(), input.was_served(), input.is_behind());
        let (readiness_before, was_not_served) = (readiness(input), *input.phase() == Phase::NotServed);
        let is_from_watch = matches!(event, Event::Apply(_) | Event::Delete(_) | Event::Bookmark(_));
        // A list that is made while changes still count as arriving finds only ordinary ones.
        let cause = if is_from_watch || input.is_following() { Cause::Change } else { Cause::Missed };
        let effect = input.step(event, self.now);
        let has_changed = !(is_from_watch || matches!(event, Event::InitApply(_)));
        let has_readiness_changed = readiness(input) != readiness_before;
        if matches!(event, Event::InitDone) && input.needs_another_list() {
            self.relists.push(number);
        }

        for reader in &self.inputs.readers[number] {
            let reconciler = &mut self.all[reader.reconciler];
            let name = |id: &Rc<str>| ObjectName { resource: reader.resource, id: id.clone() };
            match (&effect, event) {
                (Effect::Apply(id), Event::InitApply(item)) => {
                    reconciler.apply(name(id), item, SeenIn::List, cause, &mut self.journal)
                }
                (Effect::Apply(id), Event::Apply(item)) => {
                    reconciler.apply(name(id), item, SeenIn::Watch, cause, &mut self.journal)
                }
                (Effect::Delete(ids), _) => {
                    ids.iter().for_each(|id| reconciler.delete(&name(id), cause, &mut self.journal))
                }
                _ => {}
            }
            if has_readiness_changed {
                reconciler.input_readiness_changed();
            } else if has_changed {
                reconciler.input_changed();
            }
            let (reflector, selection) = (&reconciler.reflector.name, &self.inputs.selections[number]);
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
        let reconciler = &mut self.all[id.reconciler];
        match observation {
            Observation::ReadStarted(revision) => reconciler.ledger(id.folder).read_started(*revision),
            Observation::Keys(keys) => {
                for seen in keys {
                    reconciler.ledger(id.folder).observe(&seen.key, seen.value.as_deref(), seen.revision);
                    reconciler.touch(id.folder, &seen.key);
                }
            }
            Observation::ReadFinished => {
                reconciler.ledger(id.folder).read_finished();
                reconciler.touch_all();
                reconciler.store_errors[id.folder as usize] = None;
                match id.folder {
                    Folder::Objects => reconciler.counters.resyncs += 1,
                    Folder::Markers => reconciler.recall_resource(),
                    Folder::Owners => {}
                }
            }
        }
    }

    /// Has each new difference judged.
    pub fn review(&mut self) {
        for reconciler in &mut self.all {
            reconciler.review(&self.inputs.states);
            if reconciler.awaits_lists {
                let broken =
                    reconciler.dependencies.all().filter(|input| self.inputs.states[*input].want_list_after_break());
                self.relists.extend(broken);
            }
        }
    }

    /// On taking the lead. `recorded` gives the highest version that was written under a progress prefix.
    pub(super) fn inherit(&mut self, recorded: impl Fn(&str) -> u64) {
        let mut versions = vec![0; self.inputs.states.len()];
        for reconciler in &mut self.all {
            for resource in 0..reconciler.reflector.resources.len() {
                let version = recorded(&reconciler.reflector.progress_prefix(resource));
                for number in reconciler.dependencies.of_resource(resource) {
                    versions[*number] = version.max(versions[*number]);
                }
            }
            reconciler.input_readiness_changed();
        }
        self.inputs.states.iter_mut().zip(versions).for_each(|(input, version)| input.inherit(version));
    }

    pub(super) fn tick(&mut self, is_leading: bool) {
        for (input, readers) in self.inputs.states.iter_mut().zip(&self.inputs.readers) {
            if input.tick(self.now) {
                readers.iter().for_each(|reader| self.all[reader.reconciler].input_changed());
            }
        }
        // An input that holds up a key gets one tick to catch up by itself. One that is behind and
        // holds up nothing is left alone, or each new term would list every quiet namespace.
        let mut due = std::mem::replace(&mut self.awaited, self.all.iter_mut().flat_map(Reconciler::tick).collect());
        let inputs = &mut self.inputs.states;
        due.extend((0..inputs.len()).filter(|number| inputs[*number].inherited_unknown_version()));
        self.relists.extend(due.into_iter().filter(|number| is_leading && inputs[*number].want_fresh_list()));
        self.notify_drift_and_conflicts();
    }

    /// Logs each reflector's failure when it is new, and its end.
    pub(super) fn notify_failures(&mut self) {
        for (reconciler, told) in self.all.iter().zip(&mut self.told) {
            match reconciler.failure(&self.inputs.states) {
                Some(reason) if told.failure.as_ref() != Some(&reason) => {
                    self.journal.failed(&reconciler.reflector.name, &reason);
                    told.failure = Some(reason);
                }
                None if reconciler.overview.all_following && told.failure.take().is_some() => {
                    tracing::info!(reflector = reconciler.reflector.name, "recovered");
                }
                _ => {}
            }
        }
    }

    fn notify_drift_and_conflicts(&mut self) {
        for (reconciler, told) in self.all.iter_mut().zip(&mut self.told) {
            let (name, drift) = (&reconciler.reflector.name, reconciler.objects.drift());
            if let Some(key) = drift.latest.as_ref().filter(|_| drift.count > reconciler.counters.drift) {
                self.journal.drifted(name, drift.count - reconciler.counters.drift, &reconciler.full_key(key));
                reconciler.counters.drift = drift.count;
            }
            let conflicts = reconciler.conflicts();
            for key in conflicts.iter().filter(|key| !told.conflicts.contains(*key)).take(CONFLICTS_TOLD_PER_TICK) {
                self.journal.conflict(name, &reconciler.describe_conflict(key).1);
            }
            told.conflicts = conflicts.into_iter().collect();
        }
    }
}
