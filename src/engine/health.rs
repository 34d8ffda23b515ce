//! Describes one reflector's state and problems, for the status, the log and `ksr diff`.

use super::inputs::Inputs;
use super::markers::{Completeness, Markers};
use super::ownership::Holder;
use super::reconciler::Reconciler;
use crate::keyspace::Key;
use crate::leader::PrefixAccess;
use crate::ledger::Stage;
use crate::source::{Failure, Phase};
use crate::status::{Coverage, State};

impl Reconciler {
    pub(super) fn state(&self, is_leading: bool) -> State {
        let is_synced = self.completeness() == Completeness::Complete
            && self.store.has_access()
            && self.markers.as_ref().is_none_or(Markers::are_written)
            && self.ownership.records().is_none_or(|records| !records.has_missed_updates());
        match () {
            () if self.dependencies.overview.first_failed.is_some() || self.store_failure().is_some() => State::Failed,
            () if self.is_waiting() => State::Waiting,
            () if !self.dependencies.overview.all_following => State::Listing,
            () if !is_leading => State::Listed,
            () if is_synced => State::Synced,
            () => State::Syncing,
        }
    }

    pub(super) fn coverage(&self) -> Coverage {
        let overview = &self.dependencies.overview;
        match self.completeness() {
            _ if !self.store.has_access() => Coverage::None,
            Completeness::Complete if overview.all_following => Coverage::Whole,
            Completeness::Complete | Completeness::Damaged | Completeness::Stuck if overview.any_following => {
                Coverage::Part
            }
            _ => Coverage::None,
        }
    }

    /// Returns whether the reflector is waiting for its resource to be installed in the cluster.
    pub fn is_waiting(&self) -> bool {
        self.dependencies.overview.any_not_served
    }

    pub fn is_listed(&self) -> bool {
        self.dependencies.overview.all_listed
    }

    pub fn source_failure<'a>(&self, inputs: &'a Inputs) -> Option<&'a Failure> {
        match inputs.states[self.dependencies.overview.first_failed?].phase() {
            Phase::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    pub(super) fn failure(&self, inputs: &Inputs) -> Option<String> {
        self.source_failure(inputs).map(ToString::to_string).or_else(|| self.store_failure())
    }

    pub(super) fn reason(&self, inputs: &Inputs) -> Option<String> {
        let waiting =
            || format!("the cluster does not serve {}; it starts when that is installed", self.reflector.target());
        self.failure(inputs).or_else(|| self.is_waiting().then(waiting))
    }

    fn store_failure(&self) -> Option<String> {
        if let Some(error) = self.store.read_errors.iter().chain(&self.store.write_errors).flatten().next() {
            return Some(error.clone());
        }
        if let PrefixAccess::Refused(why) = &self.store.access {
            return Some(why.clone());
        }
        let prefix = &self.reflector.storage.prefix;
        self.objects.disputed().next()?;
        Some(format!("another writer keeps changing keys under {prefix}, so ksr is backing off; stop it"))
    }

    pub fn object_count(&self, inputs: &Inputs) -> usize {
        self.dependencies.all().map(|id| inputs.states[id].object_count()).sum()
    }

    /// Returns the objects that could not be stored, each with the reason.
    pub fn not_stored(&self) -> impl Iterator<Item = (String, String)> {
        let failing = self.problems.failing().map(|(id, why)| (id.to_owned(), why.to_owned()));
        let too_large = self.objects.keys(Stage::TooLarge).chain(self.store.too_large.keys());
        failing.chain(too_large.map(|key| self.describe_too_large(key)))
    }

    /// Returns the objects that the schema cannot say all of, each with what is lost.
    pub fn lossy(&self) -> impl Iterator<Item = (String, String)> {
        self.problems.lossy().map(|(object, lost)| (object.to_owned(), lost.to_owned()))
    }

    /// Returns the object that produces the key, and a message that says how to fix the problem.
    pub(super) fn describe_too_large(&self, key: &[u8]) -> (String, String) {
        let by_index = self.index.source_objects(key).next().map(|source| source.name.id.to_string());
        let by_layout = || self.reflector.storage.layout.object_ids(&String::from_utf8_lossy(key)).pop();
        let bytes =
            self.objects.wanted(key).or(self.store.too_large.get(key).map(|value| &**value)).map_or(0, <[u8]>::len);
        (
            by_index.or_else(by_layout).unwrap_or_else(|| self.full_key(key)),
            format!("its {bytes} bytes are more than etcd takes in one request; raise etcd's --max-request-bytes"),
        )
    }

    /// Returns the keys that an object produces and cannot have, because another object or writer has them.
    pub fn conflicts(&self) -> Vec<Key> {
        let mut keys = self.index.conflicts();
        let yielded = self.ownership.yielded_keys();
        if !yielded.is_empty() {
            keys.extend(yielded.into_iter().filter(|key| self.holder(key).is_some()).cloned());
            keys.sort();
            keys.dedup();
        }
        keys
    }

    /// Returns the keys that this reflector wants and may not write, and that no other sharer has written either.
    pub fn unserved_keys(&self) -> impl Iterator<Item = &Key> {
        self.ownership.yielded_keys().into_iter().filter(|key| match self.holder(key) {
            Some(Holder::Rival(_)) => !self.objects.is_stored(key),
            Some(Holder::Outsider) => true,
            None => false,
        })
    }

    /// If an object produces this value for the key, and loses the key to another, this returns the explanation.
    pub fn overruled(&self, key: &[u8], value: &[u8]) -> Option<String> {
        let is_overruled = self.objects.wanted(key) != Some(value) && self.index.source_objects(key).nth(1).is_some();
        (is_overruled || self.holder(key).is_some()).then(|| self.describe_conflict(key).1)
    }

    fn holder(&self, key: &[u8]) -> Option<Holder<'_>> {
        self.ownership.holder(&self.objects, key)
    }

    /// For a key that several objects or writers want, returns the object that loses and an explanation.
    pub fn describe_conflict(&self, key: &[u8]) -> (String, String) {
        let source_objects = || self.index.source_objects(key);
        if let (Some(holder), Some(source)) = (self.holder(key), source_objects().next()) {
            let why = match holder {
                Holder::Rival(rival) => format!("is also given by {}, whose name sorts first", rival.describe()),
                Holder::Outsider => "was put there by another writer; delete it, or set `adopt: true`".to_owned(),
            };
            return (source.name.id.to_string(), format!("{} {why}", self.full_key(key)));
        }
        let names: Vec<&str> = source_objects().take(5).map(|source| &*source.name.id).collect();
        let names = names.join(" and ");
        let loser = source_objects().next_back().map(|source| source.name.id.to_string()).unwrap_or_default();
        (loser, format!("{} is given by {names}; the first, which is the oldest, has it", self.full_key(key)))
    }

    pub fn full_key(&self, key: &[u8]) -> String {
        format!("{}{}", self.reflector.storage.prefix, String::from_utf8_lossy(key))
    }
}
