//! Defines what the engine asks of each kind of ownership.

use super::key_claims::Holder;
use crate::engine::gate::Gate;
use crate::engine::ids::Folder;
use crate::etcd::Condition;
use crate::keyspace::Key;
use crate::ledger::{Ledger, Write};

/// Each method that takes `objects` is given the ledger of the reflector's own keys. The defaults are right for a
/// reflector that has no owner records.
pub trait Ownership {
    /// Decides for each new difference, in the keys and in the records, whether it may be written.
    fn review(&mut self, objects: &mut Ledger, gate: &mut Gate);

    /// Returns the ledger of the owner records.
    fn records(&self) -> Option<&Ledger> {
        None
    }

    fn records_mut(&mut self) -> Option<&mut Ledger> {
        None
    }

    /// This is called when the wanted or the stored value of a key or a record has changed, or a write has been answered.
    fn key_changed(&mut self, _objects: &mut Ledger, _folder: Folder, _name: &[u8]) {}

    /// This is called when one of the reflector's folders has been read to the end.
    fn read_finished(&mut self, _objects: &mut Ledger) {}

    /// Returns what must be true in etcd for these writes to take effect.
    fn conditions(&self, _folder: Folder, _writes: &[Write]) -> Vec<Condition> {
        Vec::new()
    }

    /// Returns the most writes that one transaction may hold.
    fn max_writes(&self) -> usize {
        usize::MAX
    }

    /// Returns the name of the record that must vanish with the leader's lease.
    fn leased_record(&self) -> Option<Vec<u8>> {
        None
    }

    /// Returns whether a change can consist of records alone, so that their transactions record progress too.
    fn records_carry_progress(&self) -> bool {
        false
    }

    /// Returns who has a key that this reflector wants and may not write.
    fn holder(&self, _objects: &Ledger, _key: &[u8]) -> Option<Holder<'_>> {
        None
    }

    /// Returns the keys that may have such a holder.
    fn yielded_keys(&self) -> Vec<&Key> {
        Vec::new()
    }
}
