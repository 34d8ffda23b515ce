//! One reflector at work: its objects go through its index into its ledgers, and the gate and the
//! markers follow from how its inputs stand.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::dependencies::{Dependencies, Overview};
use super::gate::{Awaited, Gate};
use super::journal::Journal;
use super::markers::{Facts, Finding, Markers, Signature};
use super::problems::{Problems, SeenIn};
use super::restriction::Restriction;
use crate::config::{Encoding, OnError};
use crate::keyspace::{Key, Value, split_owner_record};
use crate::leader::Ownership;
use crate::ledger::{Cause, Ledger, Stage};
use crate::reflector::{Changes, Index, ObjectName, PrefixKind, Reflector, SourceObject};
use crate::source::{Input, Item};
use crate::status::Counters;

/// Paces the reviews of held keys, which are many while a thousand namespaces are listed in turn.
const HELD_KEYS_PER_TICK: usize = 10_000;

/// More than this many wait for the writes that they are blocked by, and not for a tick.
const BLOCKED_KEYS_PER_TICK: usize = 2000;

/// Readers are told when a change has waited this long, and again when none has waited for the shorter time.
/// The gap keeps a store at the limit from sending every reader a message on every tick.
const BEHIND_AFTER: Duration = Duration::from_secs(1);
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(500);

/// One of a reflector's places in etcd.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folder {
    Markers,
    Owners,
    Objects,
}

pub struct Reconciler {
    pub reflector: Rc<Reflector>,
    pub objects: Ledger,
    pub(super) owners: Option<Ledger>,
    pub(super) markers: Option<Markers>,
    pub(super) index: Box<dyn Index>,
    pub(super) problems: Problems,
    pub(super) counters: Counters,
    pub(super) ownership: Ownership,
    /// Why etcd refuses to read or write each folder.
    pub(super) store_errors: [Option<String>; 3],
    pub(super) is_behind: bool,

    pub(super) dependencies: Dependencies,
    pub(super) overview: Overview,
    /// An input has changed since the overview was made.
    is_overview_old: bool,
    /// An input has been listed or has caught up since the held keys were reviewed, this many ticks ago.
    may_release_held: Option<usize>,
    /// An object has ceased to fail since the kept keys were reviewed.
    may_release_kept: bool,
    awaited: Awaited,
    /// The keys of a shared prefix that were wanted and left to somebody else. Some may be so no longer.
    pub(super) yielded: BTreeSet<Key>,
    /// The keys of a shared prefix that must be judged again, with their bids.
    touched: BTreeSet<Key>,
    /// The values of a join that etcd found too large. They are tried again in the next term.
    pub(super) set_aside: BTreeMap<Key, Value>,
    restriction: Restriction,
    /// The watches of a join are back, and its waiting keys need a list of each input that was broken.
    pub(super) awaits_lists: bool,
    /// Its resource has been served, to this process or, by the record in etcd, to an earlier one.
    was_ever_served: bool,
    /// Reused for each event.
    changes: Changes,
}

impl Reconciler {
    pub(super) fn new(reflector: Rc<Reflector>, dependencies: Dependencies, encoding: Encoding) -> Self {
        let objects = Ledger::new(reflector.canonical);
        Self {
            objects: if reflector.is_join() { objects.keeping_stored_values() } else { objects },
            owners: reflector.owners.as_ref().map(|_| Ledger::ordered()),
            markers: reflector.markers.as_ref().map(|_| Markers::new(encoding)),
            index: (reflector.new_index)(),
            problems: Problems::default(),
            counters: Counters::default(),
            ownership: ownership_at_start(&reflector),
            store_errors: Default::default(),
            is_behind: false,
            dependencies,
            overview: Overview::default(),
            is_overview_old: true,
            may_release_held: None,
            may_release_kept: false,
            awaited: Awaited::default(),
            yielded: BTreeSet::new(),
            touched: BTreeSet::new(),
            set_aside: BTreeMap::new(),
            restriction: Restriction::default(),
            awaits_lists: false,
            was_ever_served: false,
            changes: Changes::default(),
            reflector,
        }
    }

    /// Each folder that it has, with its prefix, in the order in which they are written.
    pub fn folders(&self) -> impl Iterator<Item = (Folder, &str)> {
        let Reflector { markers, owners, prefix, .. } = &*self.reflector;
        let all =
            [(Folder::Markers, markers.as_ref()), (Folder::Owners, owners.as_ref()), (Folder::Objects, Some(prefix))];
        all.into_iter().filter_map(|(folder, prefix)| Some((folder, prefix?.as_str())))
    }

    pub(super) fn ledger(&mut self, folder: Folder) -> &mut Ledger {
        match (folder, &mut self.markers, &mut self.owners) {
            (Folder::Markers, Some(markers), _) => &mut markers.ledger,
            (Folder::Owners, _, Some(owners)) => owners,
            _ => &mut self.objects,
        }
    }

    pub(super) fn ledgers(&mut self) -> impl Iterator<Item = &mut Ledger> {
        let markers = self.markers.as_mut().map(|markers| &mut markers.ledger);
        [&mut self.objects].into_iter().chain(&mut self.owners).chain(markers)
    }

    pub(super) fn apply(&mut self, name: ObjectName, item: &Item, heard: SeenIn, cause: Cause, journal: &mut Journal) {
        let source_object = SourceObject { created: item.created, name };
        let outcome = match item.object.get() {
            Ok(object) => self.index.apply(&source_object, object, &mut self.changes),
            Err(why) => Err(format!("it cannot be decoded: {why}")),
        };
        match outcome {
            Ok(()) => self.take_changes(&source_object.name, cause, journal),
            Err(why) if self.reflector.on_error == OnError::Delete => {
                self.drop_keys(&source_object, &why, cause, journal)
            }
            Err(why) => {
                self.counters.convert_errors += 1;
                if self.problems.failed(&source_object, item.version.number(), heard, &why) {
                    journal.not_stored(&self.reflector, &source_object.name.id, &why);
                }
                if self.problems.has_unknown_past(&source_object.name) || self.reflector.is_join() {
                    self.index.lose_track(&source_object, &mut self.changes);
                    self.want_changes(&source_object.name, cause);
                }
            }
        }
    }

    /// etcd will not take the value that is wanted for this key.
    pub(super) fn found_too_large(&mut self, key: &[u8], journal: &mut Journal) {
        let (object, why) = self.describe_too_large(key);
        if self.reflector.on_error == OnError::Delete && self.objects.stage(key) == Some(Stage::TooLarge) {
            let source_object = SourceObject { created: 0, name: ObjectName { resource: 0, id: object.into() } };
            return self.drop_keys(&source_object, &why, Cause::Change, journal);
        }
        journal.not_stored(&self.reflector, &object, &why);
        // An old value does not fit the other keys of a join. In the firewall it could leave a pod open.
        if self.reflector.is_join() && self.objects.stage(key) == Some(Stage::TooLarge) && self.objects.is_stored(key) {
            let whole = self.restriction.take_postponed(key).or_else(|| self.objects.wanted(key).map(Value::from));
            self.set_aside.extend(whole.map(|value| (key.into(), value)));
            self.objects.want(&key.into(), None, Cause::Change);
        }
    }

    /// For a join, the keys that are about one object, with what they should hold.
    pub fn values_of(&self, name: &ObjectName) -> Vec<(Key, Value)> {
        let with_value = |key: Key| Some((key.clone(), self.objects.wanted(&key)?.into()));
        self.index.keys_of(name).into_iter().filter_map(with_value).collect()
    }

    fn drop_keys(&mut self, source_object: &SourceObject, why: &str, cause: Cause, journal: &mut Journal) {
        self.counters.convert_errors += 1;
        // It keeps nothing, so it does not matter what was missed of its past.
        if self.problems.failed(source_object, 0, SeenIn::Watch, why) {
            journal.not_stored(&self.reflector, &source_object.name.id, why);
        }
        self.index.delete(&source_object.name, &mut self.changes);
        self.want_changes(&source_object.name, cause);
    }

    pub(super) fn delete(&mut self, name: &ObjectName, cause: Cause, journal: &mut Journal) {
        self.index.delete(name, &mut self.changes);
        self.take_changes(name, cause, journal);
    }

    /// After an object has been converted, or has gone.
    fn take_changes(&mut self, name: &ObjectName, cause: Cause, journal: &mut Journal) {
        self.want_changes(name, cause);
        let lost = std::mem::take(&mut self.changes.lost).join("; ");
        if self.problems.lost(name, &lost) {
            journal.lossy(&self.reflector.name, &name.id, &lost);
        }
        self.may_release_kept |= self.problems.cease_failing(name);
    }

    fn want_changes(&mut self, name: &ObjectName, cause: Cause) {
        let mut changes = std::mem::take(&mut self.changes);
        let given = changes.given.drain(..).map(|key| (key, Some(Value::default())));
        for (key, value) in given.chain(changes.released.drain(..).map(|key| (key, None))) {
            let Some(owners) = &mut self.owners else { continue };
            owners.want(&self.reflector.owner_record(&key, &name.id).as_bytes().into(), value, cause);
        }
        for (key, value) in changes.values.drain(..) {
            self.set_aside.remove(&key);
            self.restriction.take_postponed(&key);
            self.objects.want(&key, value, cause);
            self.touch(Folder::Objects, &key);
        }
        self.changes = changes;
    }

    pub(super) fn input_changed(&mut self) {
        self.is_overview_old = true;
    }

    /// An input has been listed, or has caught up, or has fallen behind.
    pub(super) fn input_readiness_changed(&mut self) {
        self.is_overview_old = true;
        self.may_release_held.get_or_insert(0);
    }

    /// Called when a read of its markers has finished.
    pub(super) fn recall_resource(&mut self) {
        if self.markers.as_ref().is_some_and(|markers| markers.records_resource(&self.reflector)) {
            self.was_ever_served = true;
            self.input_readiness_changed();
        }
    }

    /// A write has landed, so the keys that waited for it may follow.
    pub(super) fn unblock(&mut self, folder: Folder, written: &[u8]) {
        let waiting = if folder == Folder::Owners { Some(&self.objects) } else { self.owners.as_ref() };
        if self.reflector.sharer.is_none() && waiting.is_some_and(|ledger| ledger.count(Stage::Blocked) > 0) {
            self.reconsider_with_records(key_of(folder, written), &[Stage::Blocked]);
        }
    }

    /// In a shared prefix, any news of a key or of a bid for it can change the decision on both.
    pub(super) fn touch(&mut self, folder: Folder, name: &[u8]) {
        if self.reflector.sharer.is_some() && self.is_read() {
            self.touched.insert(key_of(folder, name).into());
        }
    }

    /// A read tells of no key that has vanished, so none of those was touched.
    pub(super) fn touch_all(&mut self) {
        if self.reflector.sharer.is_some() {
            self.reconsider(Stage::Kept);
        }
    }

    fn reconsider_with_records(&mut self, key: &[u8], stages: &[Stage]) {
        let Some(owners) = &mut self.owners else { return };
        self.objects.reconsider_key(key, stages);
        let records: Vec<_> = owners.keys_under(self.reflector.owner_record(key, "")).cloned().collect();
        records.iter().for_each(|record| owners.reconsider_key(record, stages));
    }

    /// The work that is too costly to do for every event. Gives the inputs that have held up a key.
    pub(super) fn tick(&mut self) -> Vec<usize> {
        self.may_release_held.iter_mut().for_each(|ticks| *ticks += 1);
        let held = self.objects.count(Stage::Held);
        if self.may_release_held.take_if(|ticks| *ticks * HELD_KEYS_PER_TICK >= held).is_some() {
            self.reconsider(Stage::Held);
        }
        self.release_kept();
        // What a key waits for can also come right with no write.
        let count = |stage| self.objects.count(stage) + self.owners.as_ref().map_or(0, |owners| owners.count(stage));
        if count(Stage::Blocked) <= BLOCKED_KEYS_PER_TICK || count(Stage::Queued) + count(Stage::Writing) == 0 {
            self.reconsider(Stage::Blocked);
        }
        self.yielded.retain(|key| self.objects.wanted(key).is_some() && self.objects.change(key).is_some());
        self.markers.iter_mut().for_each(Markers::tick);
        let limit = if self.is_behind { CAUGHT_UP_WITHIN } else { BEHIND_AFTER };
        self.is_behind = self.objects.is_read() && self.objects.unwritten_for() > limit;
        match std::mem::take(&mut self.awaited) {
            Awaited { all: true, .. } => self.dependencies.all().collect(),
            Awaited { some, .. } => some.into_iter().collect(),
        }
    }

    pub(super) fn advance(&mut self, now: Duration) {
        self.ledgers().for_each(|ledger| ledger.advance(now));
    }

    /// Brings the overview up to date, and has each new difference judged.
    pub(super) fn review(&mut self, inputs: &[Input]) {
        for key in std::mem::take(&mut self.touched) {
            self.reconsider_with_records(&key, &[Stage::Held, Stage::Kept, Stage::Blocked, Stage::Queued]);
        }
        if std::mem::take(&mut self.is_overview_old) {
            let was_following = self.overview.all_following;
            self.overview = self.dependencies.overview(inputs, self.was_ever_served);
            // A key that was computed during a break must not be written before the missed changes have arrived.
            self.awaits_lists = self.reflector.is_join()
                && self.overview.all_following
                && self.overview.any_replaying
                && !was_following
                && self.has_waiting_keys();
            self.overview.all_following &= !self.awaits_lists;
            if self.reflector.is_join() && self.overview.all_following != was_following {
                self.following_changed();
            }
            if self.overview.all_current && self.may_release_held.take().is_some() {
                self.reconsider(Stage::Held);
            }
            self.release_kept();
        }
        if !self.is_read() {
            return;
        }
        if let (Some(sharer), Some(owners)) = (&self.reflector.sharer, &mut self.owners) {
            let Overview { all_listed, first_failed, .. } = self.overview;
            let knows_every_value = all_listed && first_failed.is_none() && !self.problems.keeps_any_keys();
            owners.want(&sharer.presence().into(), knows_every_value.then(Value::default), Cause::Change);
        }
        if self.reflector.is_join() && !self.overview.all_following {
            self.restriction.restrict(&mut self.objects, self.index.as_ref());
        }
        let mut gate = Gate {
            reflector: &self.reflector,
            index: self.index.as_ref(),
            problems: &self.problems,
            restriction: &self.restriction,
            inputs,
            dependencies: &self.dependencies,
            overview: self.overview,
            was_ever_served: self.was_ever_served,
            awaited: &mut self.awaited,
            yielded: &mut self.yielded,
        };
        self.objects.review(|difference| gate.key(difference, self.owners.as_ref()));
        if let Some(owners) = &mut self.owners {
            owners.review(|difference| gate.owner_record(difference, &self.objects));
        }
    }

    fn has_waiting_keys(&self) -> bool {
        let waiting = self.objects.count(Stage::Held) + self.objects.count(Stage::Unreviewed);
        self.objects.is_read() && (waiting > 0 || !self.restriction.is_empty())
    }

    /// An input of a join has broken, or all are back.
    fn following_changed(&mut self) {
        if self.overview.all_following {
            self.restriction.lift(&mut self.objects);
            self.may_release_held.get_or_insert(0);
        } else {
            // Queued values may have been computed after the input broke, and before that was known.
            self.reconsider(Stage::Queued);
        }
    }

    pub(super) fn update_markers(&mut self, signature: &Signature) {
        let facts = Facts {
            finding: self.finding(),
            is_following: self.overview.all_following,
            was_served: self.overview.any_served,
            skipped_objects: self.skipped_objects(),
        };
        if facts.finding == Finding::Whole {
            self.objects.drift_repaired();
        }
        if let (Some(markers), Ownership::Ours(_)) = (&mut self.markers, &self.ownership) {
            markers.update(&facts, &self.reflector, signature);
        }
    }

    pub(super) fn finding(&self) -> Finding {
        let Overview { all_listed, any_recovering, any_listing, .. } = self.overview;
        if self.is_read() && self.objects.is_settled() && all_listed && !any_recovering {
            Finding::Whole
        } else if self.objects.drift().touched_held_key {
            Finding::Damage
        } else if self.objects.has_missed_updates() {
            Finding::MissedUpdates
        } else if any_listing || !self.is_read() {
            Finding::Looking
        } else {
            Finding::Stuck
        }
    }

    pub(super) fn may_write(&self, folder: Folder) -> bool {
        let is_ours = matches!(self.ownership, Ownership::Ours(_));
        match &self.markers {
            // Readers learn that the keys are partial before any is repaired.
            Some(Markers { ledger, .. }) if folder == Folder::Objects => {
                is_ours && ledger.is_read() && !(self.objects.has_missed_updates() && ledger.is_busy())
            }
            _ => is_ours,
        }
    }

    pub(super) fn forget_store(&mut self) {
        (self.store_errors, self.is_behind) = Default::default();
        self.ownership = ownership_at_start(&self.reflector);
        for (key, value) in std::mem::take(&mut self.set_aside) {
            self.objects.want(&key, Some(value), Cause::Change);
        }
        self.restriction.lift(&mut self.objects);
        self.objects.forget_store();
        self.owners.iter_mut().for_each(Ledger::forget_store);
        self.markers.iter_mut().for_each(Markers::forget_store);
    }

    /// It has keys to write, and may write them.
    pub(super) fn is_busy(&self) -> bool {
        let has_work = self.objects.is_busy() || self.owners.as_ref().is_some_and(Ledger::is_busy);
        has_work && matches!(self.ownership, Ownership::Ours(_))
    }

    pub(super) fn skipped_objects(&self) -> usize {
        self.problems.failing().len() + self.objects.count(Stage::TooLarge) + self.set_aside.len()
    }

    fn is_read(&self) -> bool {
        self.objects.is_read() && self.owners.as_ref().is_none_or(Ledger::is_read)
    }

    fn release_kept(&mut self) {
        if std::mem::take(&mut self.may_release_kept) {
            self.reconsider(Stage::Kept);
        }
    }

    fn reconsider(&mut self, stage: Stage) {
        self.objects.reconsider(stage);
        self.owners.iter_mut().for_each(|owners| owners.reconsider(stage));
    }
}

/// The key that an owner record is for, or the key itself. Empty for anything else.
fn key_of(folder: Folder, name: &[u8]) -> &[u8] {
    match folder {
        Folder::Objects => name,
        Folder::Owners => str::from_utf8(name).ok().and_then(split_owner_record).map_or(b"", |(key, _)| key.as_bytes()),
        Folder::Markers => b"",
    }
}

fn ownership_at_start(reflector: &Reflector) -> Ownership {
    match reflector.prefix_kind {
        PrefixKind::BuiltIn => Ownership::Ours(None),
        PrefixKind::Custom { .. } => Ownership::Unknown,
    }
}
