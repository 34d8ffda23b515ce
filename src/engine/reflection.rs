//! One reflector at work: its objects go through its index into its ledgers, and the gate and the
//! markers follow from how its inputs stand.

use std::rc::Rc;
use std::time::Duration;

use super::dependencies::{Dependencies, Overview};
use super::gate::{Awaited, Gate};
use super::journal::Journal;
use super::markers::{Facts, Finding, Markers, Signature};
use super::problems::{Heard, Problems};
use crate::config::Encoding;
use crate::keyspace::{Key, Value, owner_record, split_owner_record};
use crate::leader::Ownership;
use crate::ledger::{Cause, Ledger, Stage, Write};
use crate::reflector::{Changes, Giver, Index, ObjectName, PrefixKind, Reflector};
use crate::source::{Input, Item};
use crate::status::Counters;

/// Paces the reviews of held keys, which are many while a thousand namespaces are listed in turn.
const HELD_KEYS_PER_TICK: usize = 10_000;

/// One of a reflector's places in etcd.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folder {
    Markers,
    Owners,
    Objects,
}

pub struct Reflection {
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

    pub(super) dependencies: Dependencies,
    pub(super) overview: Overview,
    /// An input has changed since the overview was made.
    is_overview_old: bool,
    /// An input has been listed or has caught up since the held keys were reviewed, this many ticks ago.
    may_release_held: Option<usize>,
    /// An object has ceased to fail since the kept keys were reviewed.
    may_release_kept: bool,
    awaited: Awaited,
    /// Its resource has been served, to this process or, by the record in etcd, to an earlier one.
    was_ever_served: bool,
    /// Reused for each event.
    changes: Changes,
}

impl Reflection {
    pub(super) fn new(reflector: Rc<Reflector>, dependencies: Dependencies, encoding: Encoding) -> Self {
        Self {
            objects: Ledger::new(reflector.canonical),
            owners: reflector.owners.as_ref().map(|_| Ledger::ordered()),
            markers: reflector.markers.as_ref().map(|_| Markers::new(encoding)),
            index: (reflector.new_index)(),
            problems: Problems::default(),
            counters: Counters::default(),
            ownership: ownership_at_start(&reflector),
            store_errors: Default::default(),
            dependencies,
            overview: Overview::default(),
            is_overview_old: true,
            may_release_held: None,
            may_release_kept: false,
            awaited: Awaited::default(),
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

    pub(super) fn apply(&mut self, name: ObjectName, item: &Item, heard: Heard, cause: Cause, journal: &mut Journal) {
        let giver = Giver { created: item.created, name };
        let outcome = match &item.object {
            Ok(object) => self.index.apply(&giver, object.as_ref(), &mut self.changes),
            Err(why) => Err(format!("it cannot be decoded: {why}")),
        };
        match outcome {
            Ok(()) => self.take_changes(&giver.name, cause, journal),
            Err(why) => {
                self.counters.convert_errors += 1;
                if self.problems.failed(&giver, item.version, heard, &why) {
                    journal.not_stored(&self.reflector.name, &giver.name.id, &why);
                }
                if self.problems.has_unknown_past(&giver.name) {
                    self.index.lose_track(&giver, &mut self.changes);
                    self.want_changes(&giver.name, cause);
                }
            }
        }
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
        let Changes { values, given, released, .. } = &mut self.changes;
        for (key, value) in values.drain(..) {
            self.objects.want(&key, value, cause);
        }
        let records =
            given.drain(..).map(|key| (key, Some(Value::default()))).chain(released.drain(..).map(|key| (key, None)));
        for (key, value) in records {
            let Some(owners) = &mut self.owners else { continue };
            let record: Key = owner_record(&String::from_utf8_lossy(&key), &name.id).as_bytes().into();
            owners.want(&record, value, cause);
        }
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

    /// The writes have landed, so the keys that waited for them may follow.
    pub(super) fn unblock(&mut self, folder: Folder, writes: &[Write]) {
        let Some(owners) = &mut self.owners else { return };
        for write in writes {
            let written = String::from_utf8_lossy(&write.key);
            match (folder, split_owner_record(&written)) {
                (Folder::Owners, Some((key, _))) => self.objects.unblock(key.as_bytes()),
                (Folder::Objects, _) if owners.count(Stage::Blocked) > 0 => {
                    let records: Vec<_> = owners.keys_under(owner_record(&written, "").as_bytes()).cloned().collect();
                    records.iter().for_each(|record| owners.unblock(record));
                }
                _ => {}
            }
        }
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
        self.reconsider(Stage::Blocked);
        self.markers.iter_mut().for_each(Markers::tick);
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
        if std::mem::take(&mut self.is_overview_old) {
            self.overview = self.dependencies.overview(inputs, self.was_ever_served);
            if self.overview.all_current && self.may_release_held.take().is_some() {
                self.reconsider(Stage::Held);
            }
            self.release_kept();
        }
        if !self.is_read() {
            return;
        }
        let mut gate = Gate {
            reflector: &self.reflector,
            index: self.index.as_ref(),
            problems: &self.problems,
            inputs,
            dependencies: &self.dependencies,
            overview: self.overview,
            was_ever_served: self.was_ever_served,
            awaited: &mut self.awaited,
        };
        self.objects.review(|difference| gate.key(difference, self.owners.as_ref()));
        if let Some(owners) = &mut self.owners {
            owners.review(|difference| gate.owner_record(difference, &self.objects));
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
            self.objects.drift_mended();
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
        } else if self.objects.has_gaps() {
            Finding::Gaps
        } else if any_listing || !self.is_read() {
            Finding::Looking
        } else {
            Finding::Stuck
        }
    }

    pub(super) fn may_write(&self, folder: Folder) -> bool {
        let is_ours = matches!(self.ownership, Ownership::Ours(_));
        match &self.markers {
            // Readers learn that the keys are partial before any is mended.
            Some(Markers { ledger, .. }) if folder == Folder::Objects => {
                is_ours && ledger.is_read() && !(self.objects.has_gaps() && ledger.is_busy())
            }
            _ => is_ours,
        }
    }

    pub(super) fn forget_store(&mut self) {
        self.store_errors = Default::default();
        self.ownership = ownership_at_start(&self.reflector);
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
        self.problems.failing().len() + self.objects.count(Stage::TooLarge)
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

fn ownership_at_start(reflector: &Reflector) -> Ownership {
    match reflector.prefix_kind {
        PrefixKind::BuiltIn => Ownership::Ours(None),
        PrefixKind::Custom { .. } => Ownership::Unknown,
    }
}
