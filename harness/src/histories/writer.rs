//! Models how ksr writes one kind, with its markers and its heartbeat.

use std::collections::BTreeMap;

use serde_json::json;

use super::store::{Store, Write};
use crate::V1;

/// Each history starts at this time, which is where Go's fake clock starts.
const START_UNIX_MS: i64 = 946_684_800_000;

/// Each key has its values over time, each with the time at which it began.
pub type Cluster = BTreeMap<String, Vec<(i64, Option<String>)>>;

pub struct Writer {
    pub store: usize,
    pub lease: i64,
    /// Changes wait this long before they are written.
    pub lag: i64,
    pub ttl: i64,
    pub clock_offset: i64,
    pub sends_heartbeats: bool,
    phase: Phase,
    term: i64,
    stored_until: i64,
    last_heartbeat: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Stopped,
    /// The writer holds its lease, and leaves the store as it is until this time.
    Checking(i64),
    /// The writer cannot check the keys, because it follows only a part of the cluster.
    Stuck,
    Repairing,
    Synced,
}

impl Writer {
    pub fn new(store: usize, ttl: i64, clock_offset: i64, sends_heartbeats: bool) -> Self {
        let phase = Phase::Checking(0);
        Self {
            store,
            lease: 0,
            lag: 0,
            phase,
            ttl,
            clock_offset,
            sends_heartbeats,
            term: 0,
            stored_until: 0,
            last_heartbeat: None,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.phase == Phase::Synced
    }

    pub fn stop(&mut self) {
        self.phase = Phase::Stopped;
    }

    pub fn lose_namespace(&mut self) {
        self.phase = Phase::Stuck;
    }

    pub fn start(&mut self, checks_until: i64, keeps_lease: bool) {
        self.phase = Phase::Checking(checks_until);
        self.lease = if keeps_lease { self.lease } else { 0 };
    }

    pub fn step(&mut self, now: i64, cluster: &Cluster, store: &mut Store) {
        if self.phase == Phase::Stopped {
            return;
        }
        if !store.has_lease(self.lease) {
            // A term ends with its lease.
            if self.phase == Phase::Synced {
                self.phase = Phase::Checking(now);
            }
            self.lease = now * 1000 + self.store as i64;
            store.renew(now, self.lease, self.ttl * 1000);
        } else if now % (self.ttl * 200).min(5000) == 0 {
            store.renew(now, self.lease, self.ttl * 1000);
        }
        self.stored_until = self.stored_until.max(now - self.lag);
        let mut missing = Vec::new();
        for (key, versions) in cluster {
            let value = &versions.iter().rfind(|(at, _)| *at <= self.stored_until).unwrap().1;
            missing.extend((store.get(key) != value.as_ref()).then(|| (key.clone(), value.clone(), 0)));
        }
        let complete = format!("{V1}status/pods/complete");
        let live = format!("{V1}status/pods/live");
        match self.phase {
            Phase::Checking(until) if now >= until => {
                self.phase = Phase::Repairing;
                self.term = now;
                self.last_heartbeat = None;
                if !missing.is_empty() {
                    store.commit(now, [(live, None, 0), (complete, None, 0)]);
                }
            }
            Phase::Stopped | Phase::Checking(_) => {}
            Phase::Stuck => {
                store.commit(now, [(live, None, 0)]);
                if self.sends_heartbeats && now % 2000 == 0 {
                    // The spaces make the value differ from the last one.
                    let value = format!("{{{}}}", " ".repeat((now / 2000 % 2) as usize));
                    store.commit(now, [(format!("{V1}status/heartbeat/pods"), Some(value), self.lease)]);
                }
            }
            Phase::Repairing if missing.is_empty() => {
                self.phase = Phase::Synced;
                store.commit(now, [(complete, Some("{}".to_owned()), 0)]);
                store.commit(now, [self.marker(live, "sinceUnixMs", self.term)]);
            }
            Phase::Repairing => store.commit(now, missing.pop()),
            Phase::Synced => {
                store.commit(now, missing);
                self.vouch(now, store);
            }
        }
    }

    fn vouch(&mut self, now: i64, store: &mut Store) {
        let behind = format!("{V1}status/behind/pods");
        if now - self.stored_until <= 1000 {
            store.commit(now, [(behind, None, 0)]);
        } else if store.get(&behind).is_none() {
            store.commit(now, [self.marker(behind, "sinceUnixMs", self.stored_until)]);
        }
        let is_due = self.last_heartbeat.is_none_or(|last| now >= last + 2000);
        if self.sends_heartbeats && is_due && self.stored_until >= self.last_heartbeat.unwrap_or(self.term) {
            self.last_heartbeat = Some(now);
            let key = format!("{V1}status/heartbeat/pods");
            store.commit(now, [self.marker(key, "currentUntilUnixMs", self.stored_until)]);
        }
    }

    fn marker(&self, key: String, field: &str, time: i64) -> Write {
        let value = json!({field: START_UNIX_MS + self.clock_offset + time, "leader": self.lease.to_string()});
        let value = if key.ends_with("live") { value } else { json!({field: value[field]}) };
        (key, Some(value.to_string()), self.lease)
    }
}
