//! Holds the state of one running reflector, and works out which of its keys must be written.
//!
//! An object goes through the reflector's index, which turns it into keys. The ledger compares those with etcd, and
//! each difference is reviewed: `gate.rs` checks the inputs, and `ownership/` checks the owner records.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::atomic::AtomicWrites;
use super::change_queue::Wanted;
use super::dependencies::{Dependencies, Overview};
use super::earlier_wait::EarlierWait;
use super::gate::Gate;
use super::ids::{Folder, InputId};
use super::inputs::Inputs;
use super::journal::Journal;
use super::markers::{Completeness, Facts, LeaderInfo, Markers};
use super::over_limit::OverLimit;
use super::ownership::{self, Ownership};
use super::problems::{NO_SKIPPED_STATE, Problems, SeenIn};
use super::restriction::Restriction;
use crate::config::Encoding;
use crate::etcd::Observation;
use crate::keyspace::{Key, Value};
use crate::leader::PrefixAccess;
use crate::ledger::{Cause, Ledger, QueueId, Stage};
use crate::reflector::{
    Changes, ErrorPolicy, Flush, Index, KeyOrigin, ObjectName, PrefixKind, Reflector, SourceObject,
};
use crate::source::Item;
use crate::status::Counters;

/// This paces the reviews of held keys, which are many while a thousand namespaces are listed one after another.
const HELD_KEYS_PER_TICK: usize = 10_000;

/// If more keys than this are blocked, they wait for the writes that block them, and are not reviewed on each tick.
const BLOCKED_KEYS_PER_TICK: usize = 2000;

/// Readers are told that the store is behind when a change has waited this long.
const BEHIND_AFTER: Duration = Duration::from_secs(1);
/// The store has caught up when no change has waited this long. This time is shorter, so that a store at the limit
/// does not send every reader a message on every tick.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(500);

/// An input is listed again at most this often for objects that the index has forgotten, since a tenant can cause that.
const RELIST_PERIOD: Duration = Duration::from_secs(30);

pub struct Reconciler {
    pub reflector: Rc<Reflector>,
    pub objects: Ledger,
    pub over_limit: OverLimit,
    pub(super) index: Box<dyn Index>,
    pub(super) ownership: Box<dyn Ownership>,
    pub(super) markers: Option<Markers>,
    pub(super) dependencies: Dependencies,
    pub(super) restriction: Restriction,
    /// Only a reflector that fails closed uses this.
    pub(super) atomic: AtomicWrites,
    pub(super) problems: Problems,
    pub(super) counters: Counters,
    pub(super) store: StoreState,
    earlier_wait: EarlierWait,
    /// The inputs have changes on their way to the engine, which have waited for up to this long.
    pub(super) input_backlog: Duration,
    /// The index has left work for later steps, the oldest of it at this time.
    pub(super) unfinished_since: Option<Duration>,
    /// A list showed a missed update at this time, and the index has not finished the work that it had by then.
    pub(super) missed_at: Option<Duration>,
    next_relist: Duration,
    now: Duration,
    due: PendingWork,
    /// This buffer is reused for each event.
    changes: Changes,
}

/// What the current term has found out about etcd.
#[derive(Default)]
pub struct StoreState {
    pub access: PrefixAccess,
    /// For each [`Folder`], these say why etcd refuses to read it, and to write it.
    pub read_errors: [Option<String>; 3],
    pub write_errors: [Option<String>; 3],
    pub is_behind: bool,
    /// etcd found these derived values too large. They are tried again in the next term.
    pub too_large: BTreeMap<Key, Value>,
}

/// The work that is too costly to do for every event, and is waiting for the next review or tick.
#[derive(Default)]
struct PendingWork {
    /// An input has changed since the overview was made.
    overview: bool,
    /// An input was listed or caught up this many ticks ago, and the held keys have not been reviewed since.
    held_keys: Option<usize>,
    /// An object has ceased to fail since the kept keys were reviewed.
    kept_keys: bool,
    /// A tick has come since the index last checked all its limits.
    limits: bool,
}

impl StoreState {
    fn new(reflector: &Reflector) -> Self {
        match reflector.storage.prefix_kind {
            PrefixKind::BuiltIn => Self { access: PrefixAccess::Granted(None), ..Self::default() },
            PrefixKind::Custom { .. } => Self::default(),
        }
    }

    pub fn has_access(&self) -> bool {
        matches!(self.access, PrefixAccess::Granted(_))
    }
}

impl Reconciler {
    pub(super) fn new(reflector: Rc<Reflector>, dependencies: Dependencies, encoding: Encoding) -> Self {
        let storage = &reflector.storage;
        let mut objects = Ledger::new(storage.canonical);
        if storage.on_error == ErrorPolicy::FailClosed {
            objects = objects.keeping_stored_values();
        }
        Self {
            objects,
            over_limit: OverLimit::default(),
            index: (reflector.new_index)(),
            ownership: ownership::of(&reflector),
            markers: storage.markers.as_ref().map(|_| Markers::new(encoding)),
            dependencies,
            restriction: Restriction::default(),
            atomic: AtomicWrites::default(),
            problems: Problems::default(),
            counters: Counters::default(),
            store: StoreState::new(&reflector),
            earlier_wait: EarlierWait::default(),
            input_backlog: Duration::ZERO,
            unfinished_since: None,
            missed_at: None,
            next_relist: Duration::ZERO,
            now: Duration::ZERO,
            due: PendingWork { overview: true, ..PendingWork::default() },
            changes: Changes::default(),
            reflector,
        }
    }

    /// Returns each folder that the reflector has, with its prefix, in the order in which they are written.
    pub fn folders(&self) -> impl Iterator<Item = (Folder, &str)> {
        let storage = &self.reflector.storage;
        let markers = storage.markers.as_deref().map(|prefix| (Folder::Markers, prefix));
        let records = storage.records().map(|prefix| (Folder::Owners, prefix));
        markers.into_iter().chain(records).chain([(Folder::Objects, storage.prefix.as_str())])
    }

    pub(super) fn ledger(&mut self, folder: Folder) -> &mut Ledger {
        match (folder, &mut self.markers, self.ownership.records_mut()) {
            (Folder::Markers, Some(markers), _) => &mut markers.ledger,
            (Folder::Owners, _, Some(records)) => records,
            _ => &mut self.objects,
        }
    }

    /// Takes in an object that is new or has changed.
    pub(super) fn apply(
        &mut self,
        name: ObjectName,
        item: &Item,
        seen_in: SeenIn,
        cause: Cause,
        journal: &mut Journal,
    ) {
        let source = SourceObject { created: item.created, name };
        let outcome = match item.object.get() {
            Ok(object) => self.index.apply(&source, object, &mut self.changes),
            Err(why) => Err(format!("it cannot be decoded: {why}")),
        };
        match outcome {
            Ok(()) => self.converted(&source.name, cause),
            Err(why) => self.failed(&source, seen_in, &why, cause, journal),
        }
    }

    pub(super) fn delete(&mut self, name: &ObjectName, cause: Cause) {
        self.index.delete(name, &mut self.changes);
        self.converted(name, cause);
    }

    /// This runs after the index has taken in an object or its deletion.
    fn converted(&mut self, name: &ObjectName, cause: Cause) {
        self.want_changes(&name.id, cause);
        let lost = std::mem::take(&mut self.changes.lost).join("; ");
        if self.problems.lost(name, &lost) {
            let reflector = &self.reflector.name;
            tracing::warn!(reflector, object = &*name.id, lost, "the schema cannot say all of an object");
        }
        self.due.kept_keys |= self.problems.cease_failing(name);
    }

    /// Applies the reflector's error policy to an object that cannot be converted or stored.
    fn failed(&mut self, source: &SourceObject, seen_in: SeenIn, why: &str, cause: Cause, journal: &mut Journal) {
        let policy = self.reflector.storage.on_error;
        self.counters.convert_errors += 1;
        // If no keys are kept, it does not matter whether a list has skipped a good state of the object.
        let seen_in = if policy == ErrorPolicy::DeleteKeys { NO_SKIPPED_STATE } else { seen_in };
        if self.problems.failed(source, seen_in, why) {
            journal.not_stored(&self.reflector, &source.name.id, why);
        }
        let had_no_keys = self.over_limit.get("", &source.name.id).is_some();
        match policy {
            ErrorPolicy::DeleteKeys => self.index.delete(&source.name, &mut self.changes),
            // The index still has the object's last good keys.
            ErrorPolicy::KeepKeys if !had_no_keys && !self.problems.has_unknown_past(&source.name) => return,
            ErrorPolicy::KeepKeys | ErrorPolicy::FailClosed => {
                self.index.mark_unreadable(&source.name, &mut self.changes)
            }
        }
        self.want_changes(&source.name.id, cause);
    }

    /// Lets the index do its postponed work, and passes the results on to the ledgers.
    pub(super) fn flush_index(&mut self, flush: Flush) {
        // If a list has shown a missed update, the postponed work may stem from it, so its keys count as missed too. They
        // must not move the time of that update forward.
        let missed_at = self.missed_at;
        for (id, changes) in self.index.flush(flush, self.now, self.room()) {
            self.changes = changes;
            self.want_changes(&id, if missed_at.is_some() { Cause::Missed } else { Cause::Change });
        }
        let was_unfinished_since = std::mem::replace(&mut self.unfinished_since, self.index.unfinished_since());
        let is_unfinished = |time: &Duration| self.unfinished_since.is_some_and(|since| since <= *time);
        self.missed_at = missed_at.filter(|time| flush == Flush::WhileListing || is_unfinished(time));
        // The deletes that were held back for that work may now go ahead.
        if was_unfinished_since.is_some() {
            self.due.held_keys.get_or_insert(0);
            self.due.overview |= self.unfinished_since.is_none() && self.objects.count(Stage::Held) > 0;
        }
    }

    /// Passes what the index has put into `self.changes` on to the ledgers. `id` names the object or the namespace that
    /// caused the changes.
    fn want_changes(&mut self, id: &str, cause: Cause) {
        if cause == Cause::Missed {
            self.missed_at = Some(self.now);
        }
        self.changes.verdicts.drain(..).for_each(|verdict| self.over_limit.record(verdict));
        let queue = QueueId::of(id.split_once('/').map_or(id, |(namespace, _)| namespace));
        let acquired = self.changes.acquired.drain(..).map(|key| (key, Some(Value::default())));
        for (key, value) in acquired.chain(self.changes.released.drain(..).map(|key| (key, None))) {
            let Some(records) = self.ownership.records_mut() else { continue };
            records.want_in(queue, &self.reflector.storage.owner_record(&key, id).as_bytes().into(), value, cause);
        }
        let is_queueing = self.atomic.is_queueing(self.input_state());
        let mut values = std::mem::take(&mut self.changes.values);
        for (key, value) in values.drain(..) {
            let wanted = Wanted { value, queue, cause, since: self.now };
            if is_queueing {
                self.atomic.queue.push(key, wanted);
            } else {
                self.atomic.queue.forget_boundaries();
                self.want(&key, wanted);
            }
        }
        self.changes.values = values;
    }

    pub(super) fn want(&mut self, key: &Key, wanted: Wanted) {
        self.store.too_large.remove(key);
        self.restriction.take_postponed(key);
        self.objects.want_in(wanted.queue, key, wanted.value, wanted.cause);
        self.ownership.key_changed(&mut self.objects, Folder::Objects, key);
    }

    /// Takes in what a read or a watch of etcd has shown of one folder.
    pub(super) fn observe(&mut self, folder: Folder, observation: &Observation) {
        match observation {
            Observation::ReadStarted(revision) => self.ledger(folder).read_started(*revision),
            Observation::Keys(keys) => {
                for seen in keys {
                    self.ledger(folder).observe(&seen.key, seen.value.as_deref(), seen.revision);
                    self.ownership.key_changed(&mut self.objects, folder, &seen.key);
                }
            }
            Observation::ReadFinished => {
                self.ledger(folder).read_finished();
                self.ownership.read_finished(&mut self.objects);
                self.store.read_errors[folder as usize] = None;
                self.counters.resyncs += u64::from(folder == Folder::Objects);
                let records_resource = |markers: &Markers| markers.records_resource(&self.reflector);
                if folder == Folder::Markers && self.markers.as_ref().is_some_and(records_resource) {
                    self.dependencies.was_ever_served = true;
                    self.input_readiness_changed();
                }
            }
        }
    }

    /// etcd has refused the value that is wanted for this key, because of its size.
    pub(super) fn found_too_large(&mut self, key: &[u8], journal: &mut Journal) {
        let (object, why) = self.describe_too_large(key);
        let storage = &self.reflector.storage;
        let is_derived = matches!(storage.origin, KeyOrigin::Derived);
        let is_still_wanted = self.objects.stage(key) == Some(Stage::TooLarge);
        if is_still_wanted && !is_derived && storage.on_error == ErrorPolicy::DeleteKeys {
            let source = SourceObject { created: 0, name: ObjectName { resource: 0, id: object.into() } };
            return self.failed(&source, NO_SKIPPED_STATE, &why, Cause::Change, journal);
        }
        journal.not_stored(&self.reflector, &object, &why);
        // The old value is deleted, because it does not fit the other derived keys. It could leave a pod open.
        // A missing cluster-wide policy could too. It gets an empty value, which readers take for a denial of everything.
        let may_deny = self.index.may_deny(key);
        if is_still_wanted && is_derived && (may_deny || self.objects.is_stored(key)) {
            let whole = self.restriction.take_postponed(key).or_else(|| self.objects.wanted(key).map(Value::from));
            self.store.too_large.extend(whole.map(|value| (key.into(), value)));
            self.objects.want(&key.into(), may_deny.then(Value::default), Cause::Change);
        }
    }

    /// Returns the derived keys that are about one object, with the values that they should hold.
    pub fn values_of(&self, name: &ObjectName) -> Vec<(Key, Value)> {
        let with_value = |key: Key| Some((key.clone(), self.objects.wanted(&key)?.into()));
        self.index.keys_of(name).into_iter().filter_map(with_value).collect()
    }

    pub(super) fn input_changed(&mut self) {
        self.due.overview = true;
    }

    /// An input has been listed, has caught up with etcd, or has fallen behind it.
    pub(super) fn input_readiness_changed(&mut self) {
        self.due.overview = true;
        self.due.held_keys.get_or_insert(0);
    }

    /// Does the periodic work. Returns the inputs that have held back a key since the last tick.
    pub(super) fn tick(&mut self) -> Vec<InputId> {
        self.due.held_keys.iter_mut().for_each(|ticks| *ticks += 1);
        let held = self.objects.count(Stage::Held);
        if self.due.held_keys.take_if(|ticks| *ticks * HELD_KEYS_PER_TICK >= held).is_some() {
            self.reconsider(Stage::Held);
        }
        self.release_kept_keys();
        // What a blocked key waits for can also come right without a write.
        let count = |stage| self.ledgers().map(|ledger| ledger.count(stage)).sum::<usize>();
        if count(Stage::Blocked) <= BLOCKED_KEYS_PER_TICK || count(Stage::Queued) + count(Stage::Writing) == 0 {
            self.reconsider(Stage::Blocked);
        }
        self.markers.iter_mut().for_each(Markers::tick);
        self.due.limits = true;
        // A refused write no longer matters if the cluster has changed back, so that nothing is left to write.
        for folder in [Folder::Markers, Folder::Owners, Folder::Objects] {
            if self.ledger(folder).pending() == 0 {
                self.store.write_errors[folder as usize] = None;
            }
        }
        self.earlier_wait.tick(self.now, self.wait_before_ledger(), self.objects.unwritten_for());
        let limit = if self.store.is_behind { CAUGHT_UP_WITHIN } else { BEHIND_AFTER };
        self.store.is_behind = self.objects.is_read() && self.lag() > limit;
        self.dependencies.take_awaited()
    }

    /// Returns the longest that a change may have waited so far: on its input, in the index and in the ledger.
    pub(super) fn lag(&self) -> Duration {
        let in_ledger = self.objects.unwritten_for();
        self.wait_before_ledger().max(self.earlier_wait.of_pending_keys(self.now, in_ledger)) + in_ledger
    }

    fn wait_before_ledger(&self) -> Duration {
        let oldest = self.unfinished_since.into_iter().chain(self.atomic.queue.oldest()).min();
        let in_index = oldest.map_or(Duration::ZERO, |since| self.now.saturating_sub(since));
        if self.dependencies.overview.all_listed { self.input_backlog + in_index } else { Duration::ZERO }
    }

    /// Returns the inputs that have objects which the index has forgotten and needs again.
    pub(super) fn inputs_to_list_again(&mut self) -> BTreeSet<InputId> {
        if self.now < self.next_relist {
            return BTreeSet::new();
        }
        let inputs =
            BTreeSet::from_iter(self.index.forgotten_objects().iter().filter_map(|id| self.dependencies.input_of(id)));
        if !inputs.is_empty() {
            self.next_relist = self.now + RELIST_PERIOD;
        }
        inputs
    }

    pub(super) fn advance(&mut self, now: Duration) {
        self.now = now;
        self.ledgers_mut().for_each(|ledger| ledger.advance(now));
        self.markers.iter_mut().for_each(|markers| markers.ledger.advance(now));
    }

    /// Decides for each new difference whether it may be written.
    pub(super) fn review(&mut self, inputs: &Inputs) {
        let flush = if std::mem::take(&mut self.due.limits) || self.due.overview {
            Flush::Everything
        } else if self.dependencies.overview.all_listed {
            Flush::AfterEvents
        } else {
            Flush::WhileListing
        };
        self.flush_index(flush);
        let fails_closed = self.fails_closed();
        if std::mem::take(&mut self.due.overview) {
            let mut overview = self.dependencies.summarise(inputs);
            if fails_closed {
                overview.all_following = self.restriction.update(&overview, &mut self.objects, self.atomic.queue.len());
                if overview.all_following && !self.dependencies.overview.all_following {
                    self.due.held_keys.get_or_insert(0);
                }
            }
            self.dependencies.overview = overview;
            if overview.all_current && self.due.held_keys.take().is_some() {
                self.reconsider(Stage::Held);
            }
            self.release_kept_keys();
        }
        if self.is_read() {
            self.review_differences(inputs);
        }
        self.plan_marker();
    }

    fn review_differences(&mut self, inputs: &Inputs) {
        if self.fails_closed() {
            self.release_changes();
            self.restriction.restrict(&mut self.objects, self.index.as_ref());
        }
        let mut gate = Gate {
            reflector: &self.reflector,
            index: self.index.as_ref(),
            problems: &self.problems,
            restriction: &self.restriction,
            inputs,
            dependencies: &mut self.dependencies,
        };
        self.ownership.review(&mut self.objects, &mut gate);
    }

    pub(super) fn fails_closed(&self) -> bool {
        self.reflector.storage.on_error == ErrorPolicy::FailClosed
    }

    /// Returns whether an input has changed since the overview was made.
    pub(super) fn is_overview_due(&self) -> bool {
        self.due.overview
    }

    pub(super) fn update_markers(&mut self, leader: &LeaderInfo) {
        let facts = Facts {
            completeness: self.completeness(),
            is_following: self.dependencies.overview.all_following,
            was_served: self.dependencies.overview.any_served,
            skipped_objects: self.skipped_objects(),
            is_updating: self.atomic.wants_marker,
        };
        if facts.completeness == Completeness::Complete {
            self.objects.drift_repaired();
        }
        if let Some(markers) = self.markers.as_mut().filter(|_| self.store.has_access()) {
            markers.update(&facts, &self.reflector, leader);
        }
    }

    pub(super) fn completeness(&self) -> Completeness {
        let Overview { all_listed, any_recovering, any_listing, .. } = self.dependencies.overview;
        let may_have_missed = self.missed_at.is_some() || self.atomic.queue.has_missed_updates();
        if self.is_read() && self.objects.is_settled() && all_listed && !any_recovering && !may_have_missed {
            Completeness::Complete
        } else if self.objects.drift().touched_held_key {
            Completeness::Damaged
        } else if self.objects.has_missed_updates() {
            Completeness::MissedUpdates
        } else if any_listing || !self.is_read() || may_have_missed {
            Completeness::Checking
        } else {
            Completeness::Stuck
        }
    }

    pub(super) fn may_write(&self, folder: Folder) -> bool {
        // Readers must learn that the keys are incomplete before any missed update is repaired.
        let waits_for_markers = |Markers { ledger, .. }: &Markers| {
            !ledger.is_read()
                || (self.objects.has_missed_updates() && ledger.is_busy())
                || (self.fails_closed() && !self.atomic.may_write(&self.objects, ledger, self.input_state()))
        };
        self.store.has_access() && !(folder == Folder::Objects && self.markers.as_ref().is_some_and(waits_for_markers))
    }

    /// The term has ended, so nothing that was known about etcd still holds.
    pub(super) fn forget_store(&mut self) {
        for (key, value) in std::mem::replace(&mut self.store, StoreState::new(&self.reflector)).too_large {
            self.objects.want(&key, Some(value), Cause::Change);
        }
        self.restriction.want_whole_values(&mut self.objects);
        self.atomic.forget_store().into_iter().for_each(|(key, wanted)| self.want(&key, wanted));
        self.ledgers_mut().for_each(Ledger::forget_store);
        self.markers.iter_mut().for_each(Markers::forget_store);
    }

    /// Returns whether the reflector has keys to write, and may write them.
    pub(super) fn is_busy(&self) -> bool {
        let has_work = self.ledgers().any(Ledger::is_busy) || self.unfinished_since.is_some() || self.atomic.is_busy();
        has_work && self.store.has_access()
    }

    pub(super) fn skipped_objects(&self) -> usize {
        // A policy that is over a limit has a key. Also, each change of this number makes every agent read again.
        let refused =
            if matches!(self.reflector.storage.origin, KeyOrigin::Derived) { 0 } else { self.over_limit.count() };
        refused + self.problems.failing().len() + self.objects.count(Stage::TooLarge) + self.store.too_large.len()
    }

    /// Returns the ledgers of the keys and of their owner records.
    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        [&self.objects].into_iter().chain(self.ownership.records())
    }

    fn ledgers_mut(&mut self) -> impl Iterator<Item = &mut Ledger> {
        [&mut self.objects].into_iter().chain(self.ownership.records_mut())
    }

    pub(super) fn is_read(&self) -> bool {
        self.ledgers().all(Ledger::is_read)
    }

    fn release_kept_keys(&mut self) {
        if std::mem::take(&mut self.due.kept_keys) {
            self.reconsider(Stage::Kept);
        }
    }

    fn reconsider(&mut self, stage: Stage) {
        self.ledgers_mut().for_each(|ledger| ledger.reconsider(stage));
    }
}
