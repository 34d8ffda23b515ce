//! This is the ownership of a reflector that has its prefix to itself, and keeps no owner records.

use super::interface::Ownership;
use crate::engine::gate::Gate;
use crate::ledger::Ledger;

pub struct Exclusive;

impl Ownership for Exclusive {
    /// The layout finds a key's objects in the key itself. It finds none in a derived key.
    fn review(&mut self, objects: &mut Ledger, gate: &mut Gate) {
        let layout = gate.reflector.storage.layout;
        objects.review(|difference| {
            gate.decide_key(difference, || layout.object_ids(&String::from_utf8_lossy(difference.key)))
        });
    }
}
