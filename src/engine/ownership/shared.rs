//! This is the ownership of a reflector that shares its prefix.
//!
//! Its owner records are claims on keys, as `sharing.rs` explains.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::interface::Ownership;
use super::key_claims::{Holder, KeyClaims};
use super::recorded::{Recorded, key_of};
use crate::engine::gate::Gate;
use crate::engine::ids::Folder;
use crate::etcd::Condition;
use crate::keyspace::{Key, Value};
use crate::ledger::{Cause, Change, Decision, Difference, Ledger, Stage, Write};
use crate::reflector::{PrefixKind, Reflector};
use crate::sharing::Sharer;

/// etcd limits a transaction's comparisons as it limits its operations, and each write here has up to two.
const MAX_WRITES: usize = 60;

pub struct Shared {
    recorded: Recorded,
    sharer: Sharer,
    adopts: bool,
    /// This reflector wants these keys, and found at their last review that somebody else has them.
    yielded: BTreeSet<Key>,
    /// These keys, or claims on them, have changed since the last review.
    changed: BTreeSet<Key>,
}

impl Shared {
    pub fn new(reflector: Rc<Reflector>, sharer: Sharer) -> Self {
        let adopts = reflector.storage.prefix_kind == PrefixKind::Custom { adopt: true };
        Self { recorded: Recorded::new(reflector), sharer, adopts, yielded: BTreeSet::new(), changed: BTreeSet::new() }
    }

    fn claims(&self) -> KeyClaims<'_> {
        KeyClaims { sharer: &self.sharer, adopts: self.adopts, records: &self.recorded.records }
    }

    fn decide_key(&mut self, difference: &Difference, gate: &mut Gate) -> Decision {
        let Ok(key) = str::from_utf8(difference.key) else { return Decision::Keep };
        let claims = self.claims();
        let is_delete = difference.change == Change::Delete;
        if is_delete && !claims.has_own(key) {
            return Decision::Keep;
        }
        if claims.holder(key, difference.change).is_some() {
            self.yielded.extend((!is_delete).then(|| difference.key.into()));
            return Decision::Keep;
        }
        match self.recorded.decide_key(difference, gate) {
            // The successor overwrites the key, so that no reader finds it missing.
            Decision::Write if is_delete && claims.successor(key).is_some() => Decision::Keep,
            Decision::Write if !claims.has_own(key) => Decision::Block,
            decision => decision,
        }
    }

    fn review_records(&mut self, objects: &Ledger, gate: &mut Gate) {
        let Recorded { reflector, records } = &mut self.recorded;
        records.review(|difference| {
            let record = String::from_utf8_lossy(difference.key);
            let Some((key, id)) = reflector.storage.split_owner_record(&record) else {
                // Apart from its own claims, a sharer writes only the record of its presence.
                return if self.sharer.presence() == difference.key { Decision::Write } else { Decision::Keep };
            };
            let claims = KeyClaims { sharer: &self.sharer, adopts: self.adopts, records: difference.ledger };
            let holder = || claims.holder(key, objects.change(key.as_bytes())?);
            match gate.decide_record(id, difference.change) {
                Decision::Write if difference.change == Change::Delete => {
                    claims.withdrawal(key, difference.key, objects)
                }
                Decision::Write if matches!(holder(), Some(Holder::Outsider)) => Decision::Keep,
                decision => decision,
            }
        });
    }
}

impl Ownership for Shared {
    fn review(&mut self, objects: &mut Ledger, gate: &mut Gate) {
        for key in std::mem::take(&mut self.changed) {
            self.yielded.remove(&key);
            self.recorded.reconsider(objects, &key, &[Stage::Held, Stage::Kept, Stage::Blocked, Stage::Queued]);
        }
        // Other sharers leave a key to this one only while it is present, so it must be able to write any of its keys.
        let presence = gate.knows_every_value().then(Value::default);
        self.recorded.records.want(&self.sharer.presence().into(), presence, Cause::Change);
        objects.review(|difference| self.decide_key(difference, gate));
        self.review_records(objects, gate);
    }

    fn records(&self) -> Option<&Ledger> {
        self.recorded.records()
    }

    fn records_mut(&mut self) -> Option<&mut Ledger> {
        self.recorded.records_mut()
    }

    /// Any change to a key, or to a claim on it, can change the decision on both.
    fn key_changed(&mut self, objects: &mut Ledger, folder: Folder, name: &[u8]) {
        if objects.is_read() && self.recorded.records.is_read() {
            self.changed.insert(key_of(folder, name).into());
        }
    }

    /// A read omits deleted keys, so all kept keys are checked again.
    fn read_finished(&mut self, objects: &mut Ledger) {
        self.yielded.clear();
        objects.reconsider(Stage::Kept);
        self.recorded.records.reconsider(Stage::Kept);
    }

    fn conditions(&self, folder: Folder, writes: &[Write]) -> Vec<Condition> {
        let mut conditions = Vec::new();
        for write in writes {
            let name = String::from_utf8_lossy(&write.key);
            match (folder, self.recorded.reflector.storage.split_owner_record(&name), write.change) {
                (Folder::Objects, ..) => conditions.extend(self.claims().conditions_of_write(&name)),
                (Folder::Owners, Some((key, _)), Change::Delete) => {
                    conditions.extend(self.claims().conditions_of_withdrawal(key, &write.key))
                }
                _ => {}
            }
        }
        conditions
    }

    fn max_writes(&self) -> usize {
        MAX_WRITES
    }

    fn leased_record(&self) -> Option<Vec<u8>> {
        Some(self.sharer.presence())
    }

    /// When a successor takes a key over, this reflector only withdraws its claim.
    fn records_carry_progress(&self) -> bool {
        true
    }

    fn holder(&self, objects: &Ledger, key: &[u8]) -> Option<Holder<'_>> {
        let change = objects.wanted(key).and(objects.change(key))?;
        self.claims().holder(str::from_utf8(key).ok()?, change)
    }

    fn yielded_keys(&self) -> Vec<&Key> {
        self.yielded.iter().collect()
    }
}
