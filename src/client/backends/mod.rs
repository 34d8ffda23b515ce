//! Keeps one node's front ends and back ends up to date as services and endpoint slices change.

mod frontend;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub use frontend::{Backend, Frontend, FrontendKind, HealthCheck, Refusal};
use imbl::OrdMap;
use rules::LocalNode;

use super::batch::{Batch, Change};
use crate::keyspace::{object_id, split_id};
use crate::labels;
use crate::messages::v1::{EndpointSlice, Node, Service};

/// `Backends` holds every front end of every service, with the back ends that kube-proxy would use on one node.
///
/// It does no I/O. Pass it every batch of a view that was started with
/// [`ViewBuilder::backends`](super::ViewBuilder::backends).
#[derive(Debug)]
pub struct Backends {
    local_node: Option<LocalNode>,
    services: HashMap<String, Arc<Service>>,
    /// The slices are indexed by their service, and then by their own name.
    slices: HashMap<String, BTreeMap<String, Arc<EndpointSlice>>>,
    frontends: BackendsSnapshot,
}

/// This holds the front ends of a [`Backends`] for other threads. It never changes, and is cheap to take and to clone.
#[derive(Clone, Debug, Default)]
pub struct BackendsSnapshot(OrdMap<Arc<str>, Arc<[Arc<Frontend>]>>);

impl BackendsSnapshot {
    /// Returns all front ends, sorted by service.
    pub fn frontends(&self) -> impl Iterator<Item = &Arc<Frontend>> {
        self.0.values().flat_map(|frontends| frontends.iter())
    }

    /// Returns the front ends of the service `namespace/name`.
    pub fn of_service(&self, service: &str) -> &[Arc<Frontend>] {
        self.0.get(service).map_or(&[], Arc::as_ref)
    }
}

impl Backends {
    pub fn new(node: &str) -> Self {
        Self { local_node: Some(LocalNode { node: node.to_owned(), zone: String::new() }), ..Self::without_node() }
    }

    /// Returns back ends for a client outside the cluster, to which topology hints and the traffic policy `Local` do not
    /// apply. The view needs only services and endpoint slices.
    pub fn without_node() -> Self {
        Self { local_node: None, services: HashMap::new(), slices: HashMap::new(), frontends: Default::default() }
    }

    /// Returns the front ends that the batch changes, with the removals first. The key of each change names the
    /// service. Only the services that the batch touches are computed again.
    pub fn apply(&mut self, batch: &Batch) -> Vec<Change<Frontend>> {
        let mut touched = BTreeSet::new();
        for Change { key, new, .. } in batch.changes::<Service>() {
            match new {
                Some(service) => self.services.insert(key.clone(), service.clone()),
                None => self.services.remove(key),
            };
            touched.insert(key.clone());
        }
        for change in batch.changes::<EndpointSlice>() {
            self.move_slice(change, &mut touched);
        }
        if let Some(local_node) = &mut self.local_node
            && let Some(change) = batch.changes::<Node>().iter().find(|change| change.key == local_node.node)
        {
            let zone = change.new.as_ref().and_then(|node| node.metadata.as_ref()?.labels.get(labels::ZONE).cloned());
            if std::mem::replace(&mut local_node.zone, zone.unwrap_or_default()) != local_node.zone {
                touched.extend(self.services.keys().cloned());
            }
        }
        let mut changes = Vec::new();
        touched.into_iter().for_each(|service| self.recompute(service, &mut changes));
        changes.sort_by_key(|change| change.new.is_some());
        changes
    }

    /// Returns all front ends, sorted by service.
    pub fn frontends(&self) -> impl Iterator<Item = &Arc<Frontend>> {
        self.frontends.frontends()
    }

    /// Returns the front ends of the service `namespace/name`.
    pub fn of_service(&self, service: &str) -> &[Arc<Frontend>] {
        self.frontends.of_service(service)
    }

    pub fn snapshot(&self) -> BackendsSnapshot {
        self.frontends.clone()
    }

    /// Updates the index of slices. A changed slice may belong to another service than before.
    fn move_slice(&mut self, change: &Change<EndpointSlice>, touched: &mut BTreeSet<String>) {
        let service = |slice: &EndpointSlice| object_id(split_id(&change.key).0, &slice.service);
        if let Some(service) = change.old.as_deref().map(service) {
            let slices = self.slices.entry(service.clone()).or_default();
            slices.remove(&change.key);
            if slices.is_empty() {
                self.slices.remove(&service);
            }
            touched.insert(service);
        }
        if let Some(slice) = &change.new {
            self.slices.entry(service(slice)).or_default().insert(change.key.clone(), slice.clone());
            touched.insert(service(slice));
        }
    }

    fn recompute(&mut self, id: String, changes: &mut Vec<Change<Frontend>>) {
        let slices: Vec<_> = self.slices.get(&id).into_iter().flatten().map(|(_, slice)| slice.as_ref()).collect();
        let now =
            self.services.get(&id).map(|service| rules::frontends(&id, service, &slices, self.local_node.as_ref()));
        let now: Vec<_> = now.into_iter().flatten().map(Arc::new).collect();
        let before = self.frontends.0.remove(id.as_str()).unwrap_or_default();
        let mut before = BTreeMap::from_iter(before.iter().map(|frontend| (frontend.identity(), frontend.clone())));
        for new in &now {
            let old = before.remove(&new.identity());
            if old.as_ref() != Some(new) {
                changes.push(Change { key: id.clone(), old, new: Some(new.clone()) });
            }
        }
        changes.extend(before.into_values().map(|old| Change { key: id.clone(), old: Some(old), new: None }));
        if !now.is_empty() {
            self.frontends.0.insert(id.into(), now.into());
        }
    }
}
