//! The state of a view, and how an update changes it.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::addresses::Addresses;
use super::batch::{Batch, Undecodable};
use super::firewall::Firewall;
use super::follower::Update;
use super::resource::Resource;
use super::snapshot::Snapshot;
use super::staleness::Staleness;
use super::table::{AnyTable, ValueTable};

/// A state is everything that a view holds, as etcd had it at one revision.
///
/// One revision is not one moment in Kubernetes. Each kind reaches etcd independently, so an endpoint slice may name a
/// pod that is not here yet.
#[derive(Debug, Default)]
pub struct State {
    pub(super) tables: Vec<Box<dyn AnyTable>>,
    pub(super) revision: Option<i64>,
    staleness: Option<Staleness>,
    current_until: Option<SystemTime>,
    /// These values came in pages before the first state, and are reported with it.
    undecodable: Vec<Undecodable>,
}

impl State {
    /// Returns the objects of a kind, by `namespace/name`, or by `name` for a kind without namespaces.
    ///
    /// # Panics
    ///
    /// Panics if the view was not started with that kind, because an empty map would suggest that no such objects
    /// exist.
    pub fn objects<R: Resource>(&self) -> &BTreeMap<String, Arc<R>> {
        self.values()
    }

    /// Returns the values under the custom prefixes, by their whole keys.
    ///
    /// # Panics
    ///
    /// Panics if the view was started without a custom prefix.
    pub fn custom(&self) -> &BTreeMap<String, Arc<Vec<u8>>> {
        self.values()
    }

    /// Returns the node's pods and their rules.
    ///
    /// # Panics
    ///
    /// Panics if the view was not started with a firewall.
    pub fn firewall(&self) -> &Firewall {
        self.table().expect("this view was not started with a firewall")
    }

    /// Returns the owners of all addresses.
    ///
    /// # Panics
    ///
    /// Panics if the view was not started with the addresses.
    pub fn addresses(&self) -> &Addresses {
        self.table().expect("this view was not started with the addresses")
    }

    /// Returns the etcd revision of this state. The revision decreases only when the view moves to another store.
    pub fn revision(&self) -> i64 {
        self.revision.unwrap_or(0)
    }

    /// Returns why the state is stale, or `None` if it is current.
    pub fn staleness(&self) -> Option<&Staleness> {
        self.staleness.as_ref()
    }

    /// Returns a time, on ksr's clock, such that this state has every change that ksr had received by then. The time
    /// advances while you wait in [`View::next`](super::View::next), even if no batch comes. It is `None` until the
    /// view has read a heartbeat.
    pub fn current_until(&self) -> Option<SystemTime> {
        self.current_until
    }

    /// Returns this state in a form that other threads can keep. The first snapshot indexes the whole state, and the
    /// view then keeps that index up to date.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            tables: self.tables.iter().map(|table| table.snapshot()).collect(),
            revision: self.revision(),
            staleness: self.staleness.clone(),
            current_until: self.current_until,
        }
    }

    fn values<T: 'static>(&self) -> &BTreeMap<String, Arc<T>> {
        &self
            .table::<ValueTable<T>>()
            .unwrap_or_else(|| panic!("this view was not started with {}", type_name::<T>()))
            .values
    }

    pub(super) fn table<T: 'static>(&self) -> Option<&T> {
        self.tables.iter().find_map(|table| (table.as_ref() as &dyn Any).downcast_ref())
    }

    /// Applies an update and returns its batch, or `None` if an agent would see no difference.
    pub(super) fn apply(&mut self, update: Update) -> Option<Batch> {
        // A first read that has failed starts again, and may then find another value or none.
        self.undecodable.retain(|value| !update.delta.contains(value.key.as_bytes()));
        let mut batch = Batch {
            is_first_state: self.revision.is_none() && update.revision.is_some(),
            staleness: update.staleness.clone(),
            span: update.span,
            changes: Vec::new(),
            undecodable: std::mem::take(&mut self.undecodable),
            receipt: None,
        };
        let mut edits = update.delta.into_edits().collect();
        self.tables.iter_mut().for_each(|table| table.apply(&mut edits, &mut batch));
        // The agent hears nothing of a page, because the read may still fail.
        if update.revision.is_none() {
            batch.changes.clear();
            self.undecodable = std::mem::take(&mut batch.undecodable);
        }
        let is_same = batch.changes.is_empty() && batch.undecodable.is_empty() && self.staleness == update.staleness;
        self.revision = update.revision;
        self.staleness = update.staleness;
        self.current_until = update.current_until;
        (batch.is_first_state || !is_same).then_some(batch)
    }
}
