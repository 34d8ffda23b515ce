//! Keeps a join from allowing more while one of its inputs is broken.
//!
//! A value that is computed from an old input can allow what the cluster forbids. Holding every write would keep
//! revocations from agents too. So a changed key gets the part of its change that takes access away, and the rest
//! waits here.

use std::collections::BTreeMap;

use crate::keyspace::{Key, Value};
use crate::ledger::{Cause, Change, Ledger, Stage};
use crate::reflector::Index;

#[derive(Default)]
pub struct Restriction {
    /// The whole value of each key for which the ledger wants a restricted one.
    postponed: BTreeMap<Key, Value>,
}

impl Restriction {
    /// Restricts each update that is yet to be reviewed, if its stored value is known.
    pub fn restrict(&mut self, ledger: &mut Ledger, index: &dyn Index) {
        let updates = ledger.keys(Stage::Unreviewed).filter(|key| ledger.change(key) == Some(Change::Update));
        for key in Vec::from_iter(updates.cloned()) {
            let Some(whole) = self.take_postponed(&key).or_else(|| ledger.wanted(&key).map(Value::from)) else {
                continue;
            };
            match ledger.stored_value(&key).and_then(|stored| index.restrict(stored, &whole)) {
                Some(restricted) => {
                    ledger.want(&key, Some(restricted), Cause::Change);
                    self.postponed.insert(key, whole);
                }
                None => ledger.want(&key, Some(whole), Cause::Change),
            }
        }
    }

    /// Whether what the ledger wants for the key allows no more than what etcd holds.
    pub fn is_restricted(&self, key: &[u8]) -> bool {
        self.postponed.contains_key(key)
    }

    /// The caller is about to want another value for the key. Gives the whole value, if one was postponed.
    pub fn take_postponed(&mut self, key: &[u8]) -> Option<Value> {
        self.postponed.remove(key)
    }

    pub fn is_empty(&self) -> bool {
        self.postponed.is_empty()
    }

    /// Has the ledger want the whole values again.
    pub fn lift(&mut self, ledger: &mut Ledger) {
        for (key, whole) in std::mem::take(&mut self.postponed) {
            ledger.want(&key, Some(whole), Cause::Missed);
        }
    }
}
