//! Interprets the keys under `status/`, with which each reflector says how far its keys can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::client::scope::Scope;
use crate::client::staleness::{Stale, Staleness};
use crate::etcd::{KeyRange, Record};
use crate::keyspace::marker::{COMPLETE, LIVE, UPDATING};
use crate::keyspace::overlap;
use crate::messages::{decode, v1};

/// A writer is a reflector whose keys are followed.
pub struct Writer {
    pub status: String,
    behind: String,
    heartbeat: String,
    /// The reflector writes these scopes.
    pub scopes: Vec<Scope>,
}

/// This says which markers the etcd role covers. A role that was made for an earlier release covers fewer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Status,
    Behind,
    Heartbeat,
}

/// These are the markers of all writers, as etcd had them at one time.
#[derive(Clone, Default)]
pub struct Markers(BTreeMap<Vec<u8>, Record>);

impl Writer {
    pub fn all(scopes: &[Scope]) -> Vec<Self> {
        let mut writers = BTreeMap::new();
        for scope in scopes {
            for name @ (cluster_prefix, folder) in &scope.writers {
                let writer = writers.entry(name).or_insert_with(|| Self {
                    status: cluster_prefix.status(folder),
                    behind: cluster_prefix.behind(folder),
                    heartbeat: cluster_prefix.heartbeat(folder),
                    scopes: Vec::new(),
                });
                writer.scopes.push(scope.clone());
            }
        }
        writers.into_values().collect()
    }

    pub fn key_ranges(writers: &[Self], access: Access) -> BTreeSet<KeyRange> {
        let mut key_ranges = BTreeSet::new();
        for writer in writers {
            key_ranges.insert(KeyRange::Prefix(writer.status.clone()));
            key_ranges.extend((access >= Access::Behind).then(|| KeyRange::Key(writer.behind.clone())));
            key_ranges.extend((access >= Access::Heartbeat).then(|| KeyRange::Key(writer.heartbeat.clone())));
        }
        key_ranges
    }

    pub fn stale(&self, reason: Stale) -> Staleness {
        Staleness { prefix: Some(self.scopes[0].key_range.start().to_owned()), ..reason.now() }
    }
}

impl Markers {
    pub fn apply(&mut self, records: impl IntoIterator<Item = Record>) {
        self.0.extend(records.into_iter().map(|record| (record.key.clone(), record)));
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.values()
    }

    /// Returns whether the writer's keys are complete. Only then does a missing key mean a deleted object.
    pub fn is_complete(&self, writer: &Writer) -> bool {
        let value = self.0.get([&writer.status, COMPLETE].concat().as_bytes()).and_then(|record| record.value.as_ref());
        value.map(|value| decode::<v1::Complete>(value).unwrap_or_default()).is_some_and(|complete| {
            writer.scopes.iter().all(|scope| overlap(scope.key_range.start(), &complete.prefix))
        })
    }

    /// Returns whether the keys may be shown, which those of an atomic scope may not in the middle of a change or a repair.
    pub fn are_consistent(&self, writers: &[Writer]) -> bool {
        writers.iter().filter(|writer| writer.scopes.iter().any(|scope| scope.is_atomic)).all(|writer| {
            let updating = self.0.get([&writer.status, UPDATING].concat().as_bytes());
            self.is_complete(writer) && updating.is_none_or(|record| record.value.is_none())
        })
    }

    pub fn live(&self, writer: &Writer) -> Option<(v1::Live, &Record)> {
        self.leased(&[&writer.status, LIVE].concat())
    }

    /// Returns the heartbeat's revision, and the time that it vouches for.
    pub fn heartbeat(&self, writer: &Writer) -> Option<(i64, Option<SystemTime>)> {
        let (heartbeat, record) = self.leased::<v1::Heartbeat>(&writer.heartbeat)?;
        Some((record.revision, time_of(heartbeat.current_until_unix_ms)))
    }

    /// Returns whether both sets of markers show the same terms of the same writers.
    pub fn agree(&self, other: &Self, writers: &[Writer]) -> bool {
        writers
            .iter()
            .all(|each| self.is_complete(each) == other.is_complete(each) && self.live(each) == other.live(each))
    }

    /// Returns the most serious reason for staleness that the markers show.
    pub fn staleness(&self, writers: &[Writer]) -> Option<Staleness> {
        if let Some(writer) = writers.iter().find(|writer| !self.is_complete(writer)) {
            return Some(writer.stale(Stale::Incomplete));
        }
        if let Some(writer) = writers.iter().find(|writer| self.live(writer).is_none()) {
            return Some(writer.stale(Stale::NoReflector));
        }
        writers.iter().find_map(|writer| {
            let (behind, _) = self.leased::<v1::Behind>(&writer.behind)?;
            let mut staleness = writer.stale(Stale::Behind);
            staleness.since = time_of(behind.since_unix_ms).map_or(staleness.since, |time| time.min(staleness.since));
            Some(staleness)
        })
    }

    /// Decodes a marker, or takes it for empty if that fails. One without a lease is a copy that would never expire, so it is ignored.
    fn leased<M: prost::Message + Default + serde::de::DeserializeOwned>(&self, key: &str) -> Option<(M, &Record)> {
        let record = self.0.get(key.as_bytes()).filter(|record| record.lease != 0)?;
        Some((decode(record.value.as_ref()?).unwrap_or_default(), record))
    }
}

pub fn time_of(unix_ms: i64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(unix_ms.try_into().ok().filter(|millis| *millis > 0)?))
}
