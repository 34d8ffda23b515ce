//! This is the ownership of a reflector whose keys do not name their objects. It records which object produces which.
//!
//! A record is written before its key and deleted after it. So a later leader never finds a key without its record,
//! and can tell which keys to keep for an object that fails to convert.

use std::rc::Rc;

use super::interface::Ownership;
use crate::engine::gate::Gate;
use crate::engine::ids::Folder;
use crate::keyspace::split_owner_record;
use crate::ledger::{Change, Decision, Difference, Ledger, Stage};
use crate::reflector::Reflector;

pub struct Recorded {
    pub reflector: Rc<Reflector>,
    pub records: Ledger,
}

impl Recorded {
    pub fn new(reflector: Rc<Reflector>) -> Self {
        Self { reflector, records: Ledger::ordered() }
    }

    pub fn decide_key(&self, difference: &Difference, gate: &mut Gate) -> Decision {
        let storage = &self.reflector.storage;
        let recorded_ids = || {
            let prefix = storage.owner_record(difference.key, "");
            let length = prefix.len();
            self.records.keys_under(prefix).map(|record| String::from_utf8_lossy(&record[length..]).into()).collect()
        };
        let decision = gate.decide_key(difference, recorded_ids);
        let winner = gate.index.source_objects(difference.key).next();
        let record = winner.map(|winner| storage.owner_record(difference.key, &winner.name.id));
        match decision {
            Decision::Write if record.is_some_and(|record| self.records.is_pending(record.as_bytes())) => {
                Decision::Block
            }
            decision => decision,
        }
    }

    /// Has a key and its records reviewed again, if they are at one of these stages.
    pub fn reconsider(&mut self, objects: &mut Ledger, key: &[u8], stages: &[Stage]) {
        objects.reconsider_key(key, stages);
        let records: Vec<_> = self.records.keys_under(self.reflector.storage.owner_record(key, "")).cloned().collect();
        records.iter().for_each(|record| self.records.reconsider_key(record, stages));
    }
}

impl Ownership for Recorded {
    fn review(&mut self, objects: &mut Ledger, gate: &mut Gate) {
        objects.review(|difference| self.decide_key(difference, gate));
        self.records.review(|difference| {
            let record = String::from_utf8_lossy(difference.key);
            let Some((key, id)) = split_owner_record(&record) else { return Decision::Write };
            let key = key.as_bytes();
            match gate.decide_record(id, difference.change) {
                // Unless another object produces the key, the record waits for the key's delete.
                Decision::Write if difference.change == Change::Delete && objects.wanted(key).is_none() => {
                    match objects.stage(key) {
                        Some(Stage::Held) => Decision::Hold,
                        _ if objects.is_pending(key) => Decision::Block,
                        _ => Decision::Write,
                    }
                }
                decision => decision,
            }
        });
    }

    fn records(&self) -> Option<&Ledger> {
        Some(&self.records)
    }

    fn records_mut(&mut self) -> Option<&mut Ledger> {
        Some(&mut self.records)
    }

    /// The change may be the write that a blocked key or record was waiting for.
    fn key_changed(&mut self, objects: &mut Ledger, folder: Folder, name: &[u8]) {
        let waiting = if folder == Folder::Owners { &*objects } else { &self.records };
        if waiting.count(Stage::Blocked) > 0 {
            self.reconsider(objects, key_of(folder, name), &[Stage::Blocked]);
        }
    }
}

/// Returns the key that an owner record is for, or the key itself. For any other name, the result is empty.
pub fn key_of(folder: Folder, name: &[u8]) -> &[u8] {
    match folder {
        Folder::Objects => name,
        Folder::Owners => str::from_utf8(name).ok().and_then(split_owner_record).map_or(b"", |(key, _)| key.as_bytes()),
        Folder::Markers => b"",
    }
}
