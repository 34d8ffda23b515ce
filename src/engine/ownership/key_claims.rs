//! Answers who has a key in a shared prefix, by applying the rule in `sharing.rs` to the ledger of the owner records.

use crate::etcd::Condition;
use crate::keyspace::{Key, owner_record};
use crate::ledger::{Change, Decision, Ledger, Stage};
use crate::sharing::{Rival, Sharer};

pub struct KeyClaims<'a> {
    pub sharer: &'a Sharer,
    pub adopts: bool,
    pub records: &'a Ledger,
}

/// The other party that has a key which this reflector wants.
pub enum Holder<'a> {
    Rival(Rival<'a>),
    /// No sharer has claimed the key, so it belongs to a writer that is not ksr.
    Outsider,
}

impl<'a> KeyClaims<'a> {
    /// Returns who has a key that this reflector wants to make this change to, or `None` if it may be written.
    pub fn holder(&self, key: &str, change: Change) -> Option<Holder<'a>> {
        match self.rival(key) {
            Some(rival) => rival.outranks.then_some(Holder::Rival(rival)),
            None => (change == Change::Update && !self.adopts && !self.has_own(key)).then_some(Holder::Outsider),
        }
    }

    pub fn has_own(&self, key: &str) -> bool {
        self.own(key).next().is_some()
    }

    /// Returns the other sharer that has the key, or will have it when this reflector withdraws its claim.
    pub fn successor(&self, key: &str) -> Option<Rival<'a>> {
        self.rival(key).filter(|rival| rival.is_successor(|record| self.records.is_stored(record)))
    }

    /// Decides whether one of this reflector's claims on the key may be deleted now.
    pub fn withdrawal(&self, key: &str, record: &[u8], objects: &Ledger) -> Decision {
        match objects.stage(key.as_bytes()) {
            _ if self.lasting_own(key, record).is_some() => Decision::Write,
            _ if self.rival(key).is_some_and(|rival| rival.outranks) => Decision::Write,
            Some(Stage::Held) => Decision::Hold,
            // Another object of this reflector produces the key, and that object's claim is not stored yet.
            _ if objects.wanted(key.as_bytes()).is_some() && objects.is_stored(key.as_bytes()) => Decision::Block,
            _ if !objects.is_stored(key.as_bytes()) || self.successor(key).is_some() => Decision::Write,
            _ => Decision::Block,
        }
    }

    pub fn conditions_of_write(&self, key: &str) -> Vec<Condition> {
        let own = self.lasting_own(key, b"").or_else(|| self.own(key).next());
        // If this reflector has no claim, the condition fails, and the key is reviewed again.
        let own = own.map_or_else(|| self.sharer.own_claims(key).into_bytes(), |record| record.to_vec());
        vec![self.sharer.is_not_outranked(key), self.sharer.has_record(&own)]
    }

    /// These conditions ensure that a stored key is never left without a claim.
    pub fn conditions_of_withdrawal(&self, key: &str, record: &[u8]) -> Vec<Condition> {
        match (self.lasting_own(key, record), self.successor(key)) {
            (Some(own), _) => vec![self.sharer.has_record(own)],
            (None, Some(successor)) => self.sharer.has_successor(successor),
            (None, None) => vec![Condition::Absent([&self.sharer.prefix, key].concat().into())],
        }
    }

    fn rival(&self, key: &str) -> Option<Rival<'a>> {
        self.sharer.rival(key, self.stored(owner_record(key, "")).map(|record| &**record))
    }

    fn own(&self, key: &str) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.stored(self.sharer.own_claims(key))
    }

    /// Returns a claim of this reflector, other than `except`, that is not about to be deleted.
    fn lasting_own(&self, key: &str, except: &[u8]) -> Option<&'a Key> {
        self.own(key).find(|record| ***record != *except && !self.records.is_pending(record))
    }

    fn stored(&self, start: String) -> impl Iterator<Item = &'a Key> + use<'a> {
        let records = self.records;
        records.keys_under(start).filter(|record| records.is_stored(record))
    }
}
