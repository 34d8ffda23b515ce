//! Both sides of every reflector: routes what is heard of the cluster and of etcd to the ledgers.
//! `ksr diff` uses this alone, and the engine adds the lead and the writes.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use super::dependencies::Dependencies;
use super::inputs::{Inputs, Reader};
use super::journal::Journal;
use super::problems::Heard;
use super::reflection::{Folder, Reflection};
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
    pub reflection: usize,
    pub folder: Folder,
}

pub struct Reflections {
    pub all: Vec<Reflection>,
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

impl Reflections {
    pub fn new(reflectors: &[Rc<Reflector>], encoding: Encoding) -> Self {
        let inputs = Inputs::new(reflectors);
        let reflection = |(index, reflector): (usize, &Rc<Reflector>)| {
            Reflection::new(reflector.clone(), Dependencies::new(&inputs, index, reflector), encoding)
        };
        Self {
            all: reflectors.iter().enumerate().map(reflection).collect(),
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
        let shaper = |reader: &Reader| self.all[reader.reflection].reflector.resources[reader.resource].shaper.clone();
        let shapers: Vec<_> = self.inputs.readers[input].iter().filter_map(shaper).collect();
        (!shapers.is_empty()).then(|| converter(shapers))
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs.states
    }

    /// Every folder of every reflector, with its prefix.
    pub fn folders(&self) -> Vec<(FolderId, String)> {
        let mut folders = Vec::new();
        for (reflection, each) in self.all.iter().enumerate() {
            folders.extend(each.folders().map(|(folder, prefix)| (FolderId { reflection, folder }, prefix.to_owned())));
        }
        folders
    }

    pub(super) fn advance(&mut self, now: Duration) {
        if std::mem::replace(&mut self.now, now) != now {
            self.all.iter_mut().for_each(|reflection| reflection.advance(now));
        }
    }

    pub fn hear(&mut self, number: usize, event: &Event) {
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
            let reflection = &mut self.all[reader.reflection];
            let name = |id: &Rc<str>| ObjectName { resource: reader.resource, id: id.clone() };
            match (&effect, event) {
                (Effect::Apply(id), Event::InitApply(item)) => {
                    reflection.apply(name(id), item, Heard::InList, cause, &mut self.journal)
                }
                (Effect::Apply(id), Event::Apply(item)) => {
                    reflection.apply(name(id), item, Heard::InWatch, cause, &mut self.journal)
                }
                (Effect::Delete(ids), _) => {
                    ids.iter().for_each(|id| reflection.delete(&name(id), cause, &mut self.journal))
                }
                _ => {}
            }
            if has_readiness_changed {
                reflection.input_readiness_changed();
            } else if has_changed {
                reflection.input_changed();
            }
            let (reflector, selection) = (&reflection.reflector.name, &self.inputs.selections[number]);
            match event {
                Event::Init(version) => tracing::debug!(reflector, version, "listing"),
                Event::Failed(failure) if !failure.is_expiry() => reflection.counters.source_errors += 1,
                Event::NotServed if selection.is_first && !was_not_served => {
                    let resource = selection.target.to_string();
                    tracing::info!(reflector, resource, "waiting for the cluster to serve a resource");
                }
                _ => {}
            }
        }
    }

    pub fn observe(&mut self, id: FolderId, observation: &Observation) {
        let reflection = &mut self.all[id.reflection];
        match observation {
            Observation::ReadStarted(revision) => reflection.ledger(id.folder).read_started(*revision),
            Observation::Keys(keys) => {
                for seen in keys {
                    reflection.ledger(id.folder).observe(&seen.key, seen.value.as_deref(), seen.revision);
                    reflection.touch(id.folder, &seen.key);
                }
            }
            Observation::ReadFinished => {
                reflection.ledger(id.folder).read_finished();
                reflection.touch_all();
                reflection.store_errors[id.folder as usize] = None;
                match id.folder {
                    Folder::Objects => reflection.counters.resyncs += 1,
                    Folder::Markers => reflection.recall_resource(),
                    Folder::Owners => {}
                }
            }
        }
    }

    /// Has each new difference judged.
    pub fn review(&mut self) {
        for reflection in &mut self.all {
            reflection.review(&self.inputs.states);
            if reflection.awaits_lists {
                let broken =
                    reflection.dependencies.all().filter(|input| self.inputs.states[*input].want_list_after_break());
                self.relists.extend(broken);
            }
        }
    }

    /// On taking the lead. `recorded` gives the highest version that was written under a progress prefix.
    pub(super) fn inherit(&mut self, recorded: impl Fn(&str) -> u64) {
        let mut versions = vec![0; self.inputs.states.len()];
        for reflection in &mut self.all {
            for resource in 0..reflection.reflector.resources.len() {
                let version = recorded(&reflection.reflector.progress_prefix(resource));
                for number in reflection.dependencies.of_resource(resource) {
                    versions[*number] = version.max(versions[*number]);
                }
            }
            reflection.input_readiness_changed();
        }
        self.inputs.states.iter_mut().zip(versions).for_each(|(input, version)| input.inherit(version));
    }

    pub(super) fn tick(&mut self, is_leading: bool) {
        for (input, readers) in self.inputs.states.iter_mut().zip(&self.inputs.readers) {
            if input.tick(self.now) {
                readers.iter().for_each(|reader| self.all[reader.reflection].input_changed());
            }
        }
        // An input that holds up a key gets one tick to catch up by itself. One that is behind and
        // holds up nothing is left alone, or each new term would list every quiet namespace.
        let mut due = std::mem::replace(&mut self.awaited, self.all.iter_mut().flat_map(Reflection::tick).collect());
        let inputs = &mut self.inputs.states;
        due.extend((0..inputs.len()).filter(|number| inputs[*number].inherited_unknown_version()));
        self.relists.extend(due.into_iter().filter(|number| is_leading && inputs[*number].want_fresh_list()));
        self.tell_drift_and_conflicts();
    }

    /// Logs each reflector's failure when it is new, and its end.
    pub(super) fn tell_failures(&mut self) {
        for (reflection, told) in self.all.iter().zip(&mut self.told) {
            match reflection.failure(&self.inputs.states) {
                Some(reason) if told.failure.as_ref() != Some(&reason) => {
                    self.journal.failed(&reflection.reflector.name, &reason);
                    told.failure = Some(reason);
                }
                None if reflection.overview.all_following && told.failure.take().is_some() => {
                    tracing::info!(reflector = reflection.reflector.name, "recovered");
                }
                _ => {}
            }
        }
    }

    fn tell_drift_and_conflicts(&mut self) {
        for (reflection, told) in self.all.iter_mut().zip(&mut self.told) {
            let (name, drift) = (&reflection.reflector.name, reflection.objects.drift());
            if let Some(key) = drift.latest.as_ref().filter(|_| drift.count > reflection.counters.drift) {
                self.journal.drifted(name, drift.count - reflection.counters.drift, &reflection.full_key(key));
                reflection.counters.drift = drift.count;
            }
            let conflicts = reflection.conflicts();
            for key in conflicts.iter().filter(|key| !told.conflicts.contains(*key)).take(CONFLICTS_TOLD_PER_TICK) {
                self.journal.conflict(name, &reflection.describe_conflict(key).1);
            }
            told.conflicts = conflicts.into_iter().collect();
        }
    }
}
