//! A snapshot is a view's state that other threads can read while the view goes on.

use std::any::type_name;
use std::sync::Arc;
use std::time::SystemTime;

use super::addresses::Addresses;
use super::firewall::Firewall;
use super::resource::Resource;
use super::staleness::Staleness;
use super::table::{SharedValues, TableSnapshot};

/// A snapshot is a state that never changes. [`State::snapshot`](super::State::snapshot) takes one.
///
/// It shares whatever has not changed with the view and with other snapshots, so it is cheap to take and to clone. Like
/// those of a state, its methods panic if they are asked for something that the view was not started with.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) tables: Arc<[TableSnapshot]>,
    pub(super) revision: i64,
    pub(super) staleness: Option<Staleness>,
    pub(super) current_until: Option<SystemTime>,
}

impl Snapshot {
    /// Returns the objects of a kind, sorted by their keys.
    pub fn objects<R: Resource>(&self) -> impl Iterator<Item = (&str, &Arc<R>)> {
        self.values().iter().map(|(key, object)| (&**key, object))
    }

    /// Returns the object `namespace/name`, or `name` for a kind without namespaces.
    pub fn get<R: Resource>(&self, key: &str) -> Option<&Arc<R>> {
        self.values().get(key)
    }

    /// Returns the values under the custom prefixes, sorted by their whole keys.
    pub fn custom(&self) -> impl Iterator<Item = (&str, &Arc<Vec<u8>>)> {
        self.values().iter().map(|(key, value)| (&**key, value))
    }

    /// Returns the value of a key under a custom prefix.
    pub fn get_custom(&self, key: &str) -> Option<&Arc<Vec<u8>>> {
        self.values().get(key)
    }

    /// Returns the node's firewall, whose [`allows_packet`](Firewall::allows_packet) never allocates.
    pub fn firewall(&self) -> &Firewall {
        self.table().expect("this view was not started with a firewall")
    }

    /// Returns the owners of all addresses.
    pub fn addresses(&self) -> &Addresses {
        self.table().expect("this view was not started with the addresses")
    }

    /// Returns the etcd revision of the state.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Returns why the state was stale when the snapshot was taken.
    pub fn staleness(&self) -> Option<&Staleness> {
        self.staleness.as_ref()
    }

    /// Returns the state's [`current_until`](super::State::current_until) when the snapshot was taken.
    pub fn current_until(&self) -> Option<SystemTime> {
        self.current_until
    }

    fn values<T: 'static>(&self) -> &SharedValues<T> {
        self.table().unwrap_or_else(|| panic!("this view was not started with {}", type_name::<T>()))
    }

    fn table<T: 'static>(&self) -> Option<&T> {
        self.tables.iter().find_map(|table| table.downcast_ref())
    }
}
