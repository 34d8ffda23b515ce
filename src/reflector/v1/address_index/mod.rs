//! Says who has each address of a pod, a service or a node. `docs/addresses.md` describes the keys.

mod holder;
mod index;
#[cfg(test)]
mod tests;

use index::AddressIndex;

use super::define::join;
use crate::config::Settings;
use crate::keyspace::ADDRESSES;
use crate::messages::v1::Address;
use crate::reflector::definition::{Columns, Coverage, Reflector};
use crate::reflector::join::JoinBuilder;
use crate::source::slim;

const COLUMNS: Columns =
    &[("KIND", "kind"), ("NAMESPACE", "namespace"), ("NAME", "name"), ("WORKLOAD", "workloadName"), ("NODE", "node")];
const WIDE_COLUMNS: Columns = &[("ZONE", "zone"), ("CLAIMANTS", "claimants"), ("LABELS", "labels")];

pub fn reflector(settings: &Settings) -> Reflector {
    let kinds = JoinBuilder::new().with::<slim::Pod>().with::<slim::Service>().with::<slim::Node>();
    let (encoding, labels) = (settings.encoding, settings.address_labels.clone());
    let new_join = move || AddressIndex::new(encoding, labels.clone());
    let mut reflector = join::<Address, _>(settings, ADDRESSES, kinds, new_join, COLUMNS);
    // If a pod were hidden, its address could be put down to a pod that no longer has it.
    reflector.reads.coverage = Coverage::EveryObject;
    reflector.with_wide_columns(WIDE_COLUMNS)
}
