//! One reflector at work: its ledger, its markers, and the state that follows from them.

use std::collections::HashSet;
use std::time::Duration;

use super::Journal;
use super::markers::{Completeness, Markers, Verdict};
use super::owners::Owners;
use crate::config::Encoding;
use crate::ledger::{Key, Ledger, Note, Owner};
use crate::reflector::{Family, Reflector};
use crate::source::{Event, Failure, Item};
use crate::status::{Counters, State};

pub struct Reflection {
    pub reflector: Reflector,
    pub ledger: Ledger,
    pub(super) markers: Option<Markers>,
    pub owners: Option<Owners>,
    pub(super) counters: Counters,
    /// Why etcd refuses to read or write its keys.
    pub(super) store_error: Option<String>,
    pub(super) skipped_objects: usize,
    watches: Vec<Watch>,
    ownership: Ownership,
    was_served: bool,
    was_behind: bool,
    /// What has been logged already.
    told_failure: Option<String>,
    told_clashes: HashSet<Key>,
}

#[derive(Clone, PartialEq)]
enum Watch {
    Listing,
    Following,
    Failed(Failure),
    NotServed,
}

#[derive(Clone, Copy, PartialEq)]
enum Ownership {
    Unknown,
    Ours,
    /// The prefix holds this many keys that ksr has never owned.
    Foreign(usize),
}

impl Reflection {
    pub fn new(reflector: Reflector, encoding: Encoding) -> Self {
        Self {
            ledger: Ledger::new(reflector.scopes.len(), reflector.layout.keys_can_clash(), reflector.canonical),
            markers: reflector.status_prefix().map(|prefix| Markers::new(prefix, encoding)),
            owners: reflector.owners_prefix().map(|prefix| Owners::new(prefix, reflector.scopes.len())),
            counters: Counters::default(),
            store_error: None,
            skipped_objects: 0,
            watches: vec![Watch::Listing; reflector.scopes.len()],
            ownership: if let Family::Custom { adopt: false } = reflector.family {
                Ownership::Unknown
            } else {
                Ownership::Ours
            },
            was_served: false,
            was_behind: false,
            told_failure: None,
            told_clashes: HashSet::new(),
            reflector,
        }
    }

    pub(super) fn take_in(&mut self, part: usize, event: &Event, journal: &mut Journal) {
        match event {
            Event::Listing => {
                self.ledger.list_requested(part);
                if self.watches[part] == Watch::Following {
                    self.watches[part] = Watch::Listing;
                }
            }
            Event::Init(version) => {
                tracing::debug!(reflector = self.reflector.name, version, "listing");
                (self.watches[part], self.was_served) = (Watch::Listing, true);
                self.list_started(part, *version);
            }
            Event::Apply(item) => {
                self.ledger.reached(part, item.version, true);
                self.apply(part, item, journal);
            }
            Event::Delete(item) => {
                self.ledger.reached(part, item.version, true);
                self.ledger.remove(&item.id());
                self.owners.iter_mut().for_each(|owners| owners.removed(&item.id()));
            }
            Event::InitDone => self.list_finished(part),
            Event::Bookmark(version) => self.ledger.reached(part, *version, false),
            Event::Following => self.watches[part] = Watch::Following,
            Event::Failed(failure) if failure.code() == Some(410) => self.watches[part] = Watch::Listing,
            Event::Failed(failure) => {
                self.counters.source_errors += 1;
                self.watches[part] = Watch::Failed(failure.clone());
                self.tell_failure(journal);
            }
            Event::NotServed => self.not_served(part),
        }
    }

    fn list_started(&mut self, part: usize, version: u64) {
        self.ledger.list_started(part, version);
        self.owners.iter_mut().for_each(|owners| owners.ledger.list_started(part, version));
    }

    fn list_finished(&mut self, part: usize) {
        self.ledger.list_finished(part);
        self.owners.iter_mut().for_each(|owners| owners.list_finished(part));
    }

    fn apply(&mut self, part: usize, item: &Item, journal: &mut Journal) {
        let owner = Owner { created: item.created, id: item.id().into() };
        let converted = match &item.object {
            Ok(object) => (self.reflector.convert)(object.as_ref()),
            Err(why) => Err(format!("it cannot be decoded: {why}")),
        };
        match converted {
            Ok(converted) => {
                self.owners.iter_mut().for_each(|owners| owners.converted(part, &owner, &converted.entries));
                self.ledger.apply(part, &owner, converted.entries);
                let lost = converted.lost.join("; ");
                if self.ledger.set_note(&owner.id, (!lost.is_empty()).then(|| Note::Lossy(lost.clone()))) {
                    let (reflector, object) = (&self.reflector.name, &*owner.id);
                    tracing::warn!(reflector, object, lost, "the contiv schema cannot say all of an object; v1 can");
                }
            }
            Err(why) => {
                self.counters.convert_errors += 1;
                self.owners.iter_mut().for_each(|owners| owners.failed(part, &owner));
                self.ledger.keep(part, &owner, self.reflector.layout.key(&item.namespace, &item.name));
                if self.ledger.set_note(&owner.id, Some(Note::Failed(why.clone()))) {
                    journal.not_stored(&self.reflector.name, &owner.id, &why);
                }
            }
        }
    }

    fn not_served(&mut self, part: usize) {
        if std::mem::replace(&mut self.watches[part], Watch::NotServed) != Watch::NotServed && part == 0 {
            let (reflector, resource) = (&self.reflector.name, self.reflector.target.to_string());
            tracing::info!(reflector, resource, "waiting for the cluster to serve a resource");
        }
        // A resource that was removed has no objects. One that was never there may be misspelt.
        if self.was_served || self.markers.as_ref().is_some_and(|markers| markers.records_resource(&self.reflector)) {
            self.ledger.list_requested(part);
            self.list_started(part, 0);
            self.list_finished(part);
        }
    }

    pub(super) fn advance(&mut self, now: Duration) {
        self.ledgers().for_each(|ledger| ledger.advance(now));
    }

    pub(super) fn forget_store(&mut self) {
        self.store_error = None;
        self.ledgers().for_each(Ledger::forget_store);
    }

    fn ledgers(&mut self) -> impl Iterator<Item = &mut Ledger> {
        let markers = self.markers.as_mut().map(|markers| &mut markers.ledger);
        [&mut self.ledger].into_iter().chain(markers).chain(self.owners.as_mut().map(|owners| &mut owners.ledger))
    }

    pub(super) fn is_busy(&self) -> bool {
        let recording = self.owners.as_ref().is_some_and(|owners| owners.ledger.is_busy());
        (self.ledger.is_busy() || recording) && self.ownership == Ownership::Ours
    }

    /// The work that is too costly to do for every event.
    pub(super) fn review(&mut self, journal: &mut Journal) {
        self.count_skipped();
        self.settle_ownership();
        self.tell_failure(journal);
        if let (drift, Some(key)) = self.ledger.drift()
            && drift > self.counters.drift
        {
            journal.drifted(&self.reflector.name, drift - self.counters.drift, &self.full_key(key));
            self.counters.drift = drift;
        }
        let told = std::mem::take(&mut self.told_clashes);
        for (key, owners) in self.ledger.clashes() {
            if !told.contains(key) {
                journal.conflict(&self.reflector.name, &self.describe_clash(key, &owners));
            }
            self.told_clashes.insert(key.clone());
        }
    }

    fn count_skipped(&mut self) {
        let failed = self.ledger.notes().filter(|(_, note)| matches!(note, Note::Failed(_)));
        self.skipped_objects = failed.count() + self.ledger.refusals().count();
    }

    pub(super) fn settle_ownership(&mut self) {
        let Some(markers) = self.markers.as_ref().filter(|_| self.ownership != Ownership::Ours) else { return };
        if self.ledger.is_read() && markers.ledger.is_read() {
            self.ownership = match self.ledger.stored_keys().count() {
                keys if keys > 0 && !markers.records_prefix(&self.reflector) => Ownership::Foreign(keys),
                _ => Ownership::Ours,
            };
        }
    }

    /// A watch that is a moment behind gets one tick to catch up by itself.
    pub(super) fn parts_to_relist(&mut self) -> Vec<usize> {
        let behind = self.ledger.is_read() && self.ledger.is_behind() && !self.ledger.is_listing();
        let was_behind = std::mem::replace(&mut self.was_behind, behind);
        self.ledger.parts_behind().filter(|_| behind && was_behind).collect()
    }

    pub(super) fn update_markers(&mut self, leader: &str, term_began: i64) {
        let whole = self.ledger.is_whole() && self.ownership == Ownership::Ours;
        if whole && self.markers.as_ref().is_some_and(|markers| !markers.says_whole()) {
            self.count_skipped();
        }
        let verdict = Verdict {
            completeness: match () {
                () if whole => Completeness::Whole { skipped_objects: self.skipped_objects },
                () if self.ledger.has_gaps() => Completeness::Partial,
                () => Completeness::Unknown,
            },
            live_since: (whole && self.is_following()).then_some(term_began),
            owns_prefix: self.ownership == Ownership::Ours,
            was_served: self.was_served,
        };
        if let Some(markers) = &mut self.markers {
            markers.update(verdict, &self.reflector, leader);
        }
    }

    /// Readers learn that the keys are partial before any is mended, and ownership is recorded before it is used.
    pub(super) fn may_write_objects(&self) -> bool {
        let Some(markers) = &self.markers else { return true };
        let owned = !matches!(self.reflector.family, Family::Custom { .. }) || markers.records_prefix(&self.reflector);
        let held_up = self.ledger.is_behind() || self.owners.as_ref().is_some_and(Owners::holds_up_sweep);
        owned && !held_up && markers.ledger.is_read() && !(self.ledger.has_gaps() && markers.ledger.is_busy())
    }

    fn is_following(&self) -> bool {
        self.watches.iter().all(|watch| *watch == Watch::Following)
    }

    pub fn source_failure(&self) -> Option<&Failure> {
        self.watches.iter().find_map(|watch| if let Watch::Failed(failure) = watch { Some(failure) } else { None })
    }

    pub fn is_waiting(&self) -> bool {
        self.watches.contains(&Watch::NotServed)
    }

    pub(super) fn has_heard_from_cluster(&self) -> bool {
        self.was_served || self.watches.iter().any(|watch| *watch != Watch::Listing)
    }

    pub(super) fn state(&self, leading: bool) -> State {
        let marked =
            self.markers.as_ref().is_none_or(|markers| markers.ledger.is_read() && markers.ledger.pending() == 0)
                && self.owners.as_ref().is_none_or(|owners| owners.ledger.is_whole());
        match () {
            () if self.failure().is_some() => State::Failed,
            () if self.is_waiting() => State::Waiting,
            () if !self.is_following() => State::Listing,
            () if !leading => State::Listed,
            () if self.ledger.is_whole() && self.ownership == Ownership::Ours && marked => State::Synced,
            () => State::Syncing,
        }
    }

    pub(super) fn reason(&self) -> Option<String> {
        let waiting =
            || format!("the cluster does not serve {}; it starts when that is installed", self.reflector.target);
        self.failure().or_else(|| self.is_waiting().then(waiting))
    }

    fn failure(&self) -> Option<String> {
        let foreign = || match self.ownership {
            Ownership::Foreign(keys) => Some(format!(
                "{} already holds {keys} keys that ksr has never owned; choose another prefix, \
                 or set `adopt: true` to let ksr overwrite and delete them",
                self.reflector.prefix
            )),
            _ => None,
        };
        let disputed = || {
            self.ledger.disputed().next().map(|_| {
                format!(
                    "another writer keeps changing keys under {}, so ksr is backing off; stop it",
                    self.reflector.prefix
                )
            })
        };
        self.source_failure()
            .map(ToString::to_string)
            .or_else(|| self.store_error.clone())
            .or_else(foreign)
            .or_else(disputed)
    }

    fn tell_failure(&mut self, journal: &mut Journal) {
        match self.failure() {
            Some(reason) if self.told_failure.as_ref() != Some(&reason) => {
                journal.failed(&self.reflector.name, &reason);
                self.told_failure = Some(reason);
            }
            None if self.is_following() && self.told_failure.take().is_some() => {
                tracing::info!(reflector = self.reflector.name, "recovered");
            }
            _ => {}
        }
    }

    pub fn full_key(&self, key: &[u8]) -> String {
        format!("{}{}", self.reflector.prefix, String::from_utf8_lossy(key))
    }

    pub(super) fn describe_clash(&self, key: &[u8], owners: &[&crate::ledger::ObjectId]) -> String {
        let names: Vec<&str> = owners.iter().take(5).map(|id| &***id).collect();
        format!("{} is given by {}; the first, which is the oldest, has it", self.full_key(key), names.join(" and "))
    }
}
