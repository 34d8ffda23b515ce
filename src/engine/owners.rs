//! Records in etcd which object gives which key, for a reflector whose keys do not say. Without that,
//! a new process could not keep the last good keys of an object that it cannot convert.

use std::collections::HashMap;

use crate::keyspace::{owner_record, split_owner_record};
use crate::ledger::{Entry, Ledger, ObjectId, Owner};

pub struct Owners {
    pub ledger: Ledger,
    pub prefix: String,
    /// Objects that have failed ever since this process first saw them.
    unknown: HashMap<ObjectId, Owner>,
}

impl Owners {
    pub fn new(prefix: String, parts: usize) -> Self {
        Self { ledger: Ledger::new(parts, false, None), prefix, unknown: HashMap::new() }
    }

    pub fn converted(&mut self, part: usize, owner: &Owner, entries: &[Entry]) {
        self.unknown.remove(&owner.id);
        let record = |(key, _): &Entry| (owner_record(key, &owner.id), Some(Vec::new()));
        self.ledger.apply(part, owner, entries.iter().map(record).collect());
    }

    pub fn failed(&mut self, part: usize, owner: &Owner) {
        if !self.ledger.has_object(&owner.id) {
            self.unknown.insert(owner.id.clone(), owner.clone());
        }
        self.ledger.keep(part, owner, None);
    }

    pub fn removed(&mut self, id: &str) {
        self.unknown.remove(id);
        self.ledger.remove(id);
    }

    pub fn list_finished(&mut self, part: usize) {
        self.ledger.list_finished(part);
        self.unknown.retain(|id, _| self.ledger.has_object(id));
    }

    /// Keys that look stale may belong to a failing object.
    pub fn holds_up_sweep(&self) -> bool {
        !self.unknown.is_empty() && self.ledger.is_listed()
    }

    /// Gives the failing objects their recorded keys back, in `objects`, once both sides are known.
    pub fn restore(&mut self, objects: &mut Ledger) {
        if !self.holds_up_sweep() || !self.ledger.is_read() {
            return;
        }
        let unknown = std::mem::take(&mut self.unknown);
        let recorded = self.ledger.stored_keys().filter_map(|record| {
            let record = str::from_utf8(record).ok()?;
            let (key, id) = split_owner_record(record)?;
            Some((unknown.get(id)?, key.to_owned(), record.to_owned()))
        });
        for (owner, key, record) in recorded.collect::<Vec<_>>() {
            objects.shield(owner, &key);
            self.ledger.shield(owner, &record);
        }
    }
}
