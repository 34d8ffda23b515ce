//! Records all that happens to one etcd in a history.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// A write is a key, its value or `None` for a delete, and its lease or 0.
pub type Write = (String, Option<String>, i64);

#[derive(Clone, Default)]
pub struct Store {
    /// These two lists pair a time with a revision.
    revisions: Vec<(i64, i64)>,
    compactions: Vec<(i64, i64)>,
    /// Each version has its revision, its value and its lease.
    keys: BTreeMap<String, Vec<(i64, Option<String>, i64)>>,
    /// Each renewal has its time, its lease, and the time at which the lease then ends.
    renewals: Vec<(i64, i64, i64)>,
    /// Each lease that exists has its latest renewal's time and end.
    leases: BTreeMap<i64, (i64, i64)>,
}

impl Store {
    pub fn to_json(&self) -> Value {
        json!({"revisions": self.revisions, "compactions": self.compactions, "keys": self.keys, "renewals": self.renewals})
    }

    pub fn get(&self, key: &str) -> Option<&String> {
        self.keys.get(key)?.last()?.1.as_ref()
    }

    pub fn commit(&mut self, now: i64, writes: impl IntoIterator<Item = Write>) {
        let changes = Vec::from_iter(writes.into_iter().filter(|(key, value, _)| self.get(key) != value.as_ref()));
        if !changes.is_empty() {
            self.pad(now, 1);
        }
        for (key, value, lease) in changes {
            let revision = self.revision();
            self.keys.entry(key).or_default().push((revision, value, lease));
        }
    }

    /// Adds revisions that other clients have written.
    pub fn pad(&mut self, now: i64, revisions: i64) {
        self.revisions.push((now, self.revision() + revisions));
    }

    pub fn compact(&mut self, now: i64) {
        self.compactions.push((now, self.revision()));
    }

    pub fn delete_all(&mut self, now: i64) {
        self.commit(now, Vec::from_iter(self.keys.keys().map(|key| (key.clone(), None, 0))));
    }

    pub fn has_lease(&self, lease: i64) -> bool {
        self.leases.contains_key(&lease)
    }

    pub fn renew(&mut self, now: i64, lease: i64, ttl_ms: i64) {
        self.leases.insert(lease, (now, now + ttl_ms));
        self.renewals.push((now, lease, now + ttl_ms));
    }

    /// An etcd that starts gives each lease its whole time again.
    pub fn extend_leases(&mut self, now: i64) {
        self.leases.clone().into_iter().for_each(|(lease, (renewed, end))| self.renew(now, lease, end - renewed));
    }

    pub fn expire_leases(&mut self, now: i64) {
        while let Some((&lease, _)) = self.leases.iter().find(|(_, (_, end))| *end <= now) {
            self.revoke(now, lease);
        }
    }

    pub fn revoke(&mut self, now: i64, lease: i64) {
        self.leases.remove(&lease);
        let attached = self.keys.iter().filter(|(_, versions)| lease != 0 && versions.last().unwrap().2 == lease);
        self.commit(now, Vec::from_iter(attached.map(|(key, _)| (key.clone(), None, 0))));
    }

    fn revision(&self) -> i64 {
        self.revisions.last().map_or(1, |(_, revision)| *revision)
    }
}
