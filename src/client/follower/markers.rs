//! Tracks the `complete`, `live` and `behind` markers of each reflector whose keys are followed.

use std::collections::BTreeMap;

use super::mirror::{KeyChange, Mirror, StoreReplaced};
use crate::client::scope::{Scope, WriterName};
use crate::client::staleness::Stale;
use crate::etcd::{KeyRange, Record};
use crate::keyspace::marker::{COMPLETE, LIVE};
use crate::keyspace::overlap;
use crate::messages::{decode, v1};

pub struct WatchedMarkers {
    pub mirror: Mirror,
    writers: BTreeMap<WriterName, Writer>,
    can_read_lag: bool,
}

/// This is what the markers say about one reflector.
#[derive(Default)]
pub struct Writer {
    /// The reader expects this reflector to write the key ranges that start at these keys.
    starts: Vec<String>,
    pub is_complete: bool,
    /// The live reflector's term began at this time, in Unix milliseconds.
    pub live: Option<i64>,
    /// The reflector's oldest unwritten change arrived at this time, in Unix milliseconds.
    behind: Option<i64>,
    /// This is the latest term that was seen in a trusted store.
    known_term: i64,
    /// The watch has delivered a put of `complete` or `live` since a read last found those markers changed.
    was_seen_writing: bool,
}

impl Writer {
    /// Returns whether a running reflector wrote the markers, so that they cannot come from a restored backup.
    pub fn is_active(&self) -> bool {
        // A new leader's clock may be behind the previous leader's clock, so comparing terms is not enough.
        self.is_complete && (self.was_seen_writing || self.live.is_some_and(|term| term > self.known_term))
    }
}

/// This is a reason for staleness. The outbox turns it into a `Staleness` by settling the start time.
pub struct StaleReport {
    pub reason: Stale,
    pub prefix: Option<String>,
    pub since_unix_ms: Option<i64>,
}

impl From<Stale> for StaleReport {
    fn from(reason: Stale) -> Self {
        Self { reason, prefix: None, since_unix_ms: None }
    }
}

/// This says how a read or a watch response changed the `complete` and `live` markers.
#[derive(Default)]
pub struct MarkerChanges {
    pub any: bool,
    pub became_complete: bool,
}

impl WatchedMarkers {
    pub fn new(scopes: &[Scope]) -> Self {
        let mut markers = Self { mirror: Mirror::default(), writers: BTreeMap::new(), can_read_lag: false };
        for scope in scopes {
            for name in &scope.writers {
                markers.writers.entry(name.clone()).or_default().starts.push(scope.key_range.start().to_owned());
            }
        }
        markers.set_can_read_lag(false);
        markers
    }

    pub fn can_read_lag(&self) -> bool {
        self.can_read_lag
    }

    /// Records whether the etcd role covers the `behind` markers. The markers must be loaded again afterwards.
    pub fn set_can_read_lag(&mut self, can_read_lag: bool) {
        let mut key_ranges = Vec::new();
        for (cluster_prefix, name) in self.writers.keys() {
            key_ranges.push(KeyRange::Prefix(cluster_prefix.status(name)));
            key_ranges.extend(can_read_lag.then(|| KeyRange::Prefix(cluster_prefix.behind(""))));
        }
        self.mirror = Mirror::new(key_ranges);
        self.can_read_lag = can_read_lag;
        for writer in self.writers.values_mut() {
            *writer = Writer {
                starts: std::mem::take(&mut writer.starts),
                known_term: writer.known_term,
                ..Writer::default()
            };
        }
    }

    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.writers.values()
    }

    pub fn load(&mut self, records: Vec<Record>, revision: i64) -> MarkerChanges {
        let mut applied = Vec::new();
        self.mirror.load(records, revision, |record, effect| applied.push((record, effect)));
        let mut changes = MarkerChanges::default();
        for (record, effect) in applied {
            if let Some(writer) = self.note(&record, effect, &mut changes).filter(|_| effect != KeyChange::None) {
                writer.was_seen_writing = false;
            }
        }
        changes
    }

    pub fn apply(&mut self, records: Vec<Record>) -> Result<MarkerChanges, StoreReplaced> {
        let (mut applied, mut changes) = (Vec::new(), MarkerChanges::default());
        let outcome = self.mirror.apply(records, |record, effect| applied.push((record, effect)));
        for (record, effect) in applied {
            if let Some(writer) = self.note(&record, effect, &mut changes) {
                writer.was_seen_writing |= record.value.is_some();
            }
        }
        outcome.map(|()| changes)
    }

    /// Remembers the current terms. Call this method only when the store is known not to have been replaced.
    pub fn trust_terms(&mut self) {
        for writer in self.writers.values_mut() {
            writer.known_term = writer.known_term.max(writer.live.unwrap_or(0));
        }
    }

    /// Forgets which reflectors were seen writing, because the store may have been replaced since.
    pub fn forget_writes(&mut self) {
        self.writers.values_mut().for_each(|writer| writer.was_seen_writing = false);
    }

    /// Returns whether all the scope's reflectors have `complete`. Only then does a missing key mean a deleted object.
    pub fn are_complete(&self, scope: &Scope) -> bool {
        scope.writers.iter().all(|name| self.writers[name].is_complete)
    }

    /// Returns the most serious reason for staleness that the markers show.
    pub fn staleness(&self, scopes: &[Scope]) -> Option<StaleReport> {
        self.find(scopes, Stale::Incomplete, |writer| !writer.is_complete)
            .or_else(|| self.find(scopes, Stale::NoReflector, |writer| writer.live.is_none()))
            .or_else(|| self.find(scopes, Stale::Behind, |writer| writer.behind.is_some()))
    }

    /// Reports `reason` for the first scope that has a writer for which `applies` holds.
    pub fn find(&self, scopes: &[Scope], reason: Stale, applies: impl Fn(&Writer) -> bool) -> Option<StaleReport> {
        let mut all =
            scopes.iter().flat_map(|scope| scope.writers.iter().map(move |name| (scope, &self.writers[name])));
        let (scope, writer) = all.find(|(_, writer)| applies(writer))?;
        Some(StaleReport { reason, prefix: Some(scope.key_range.start().to_owned()), since_unix_ms: writer.behind })
    }

    /// Applies a marker's record to its writer. Returns the writer if the marker is `complete` or `live`.
    fn note(&mut self, record: &Record, effect: KeyChange, changes: &mut MarkerChanges) -> Option<&mut Writer> {
        let key = str::from_utf8(&record.key).ok()?;
        // A `live` or `behind` marker without a lease is a copy that would never expire, so it is ignored.
        let leased = record.value.as_deref().filter(|_| record.has_lease);
        if let Some((_, writer)) =
            self.writers.iter_mut().find(|((cluster_prefix, name), _)| cluster_prefix.behind(name) == key)
        {
            let behind = leased.and_then(|value| decode::<v1::Behind>(value).ok());
            writer.behind = behind.map(|behind| behind.since_unix_ms);
            return None;
        }
        let mut writers = self.writers.iter_mut();
        let (marker, writer) = writers.find_map(|((cluster_prefix, name), writer)| {
            Some((key.strip_prefix(&cluster_prefix.status(name))?, writer))
        })?;
        match marker {
            COMPLETE => {
                let prefix =
                    record.value.as_ref().map(|value| decode::<v1::Complete>(value).unwrap_or_default().prefix);
                let is_complete =
                    prefix.is_some_and(|prefix| writer.starts.iter().all(|start| overlap(start, &prefix)));
                changes.became_complete |= is_complete && !writer.is_complete;
                writer.is_complete = is_complete;
            }
            LIVE => {
                writer.live = leased.and_then(|value| decode::<v1::Live>(value).ok()).map(|live| live.since_unix_ms)
            }
            _ => return None,
        }
        changes.any |= effect != KeyChange::None;
        Some(writer)
    }
}
