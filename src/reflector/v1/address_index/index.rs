//! Keeps the objects that show each address, and decides which of them has it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;

use foldhash::HashMap;

use super::holder::Holder;
use crate::config::Encoding;
use crate::keyspace::{Key, object_id};
use crate::messages::v1::Address;
use crate::messages::v1::address::Kind;
use crate::reflector::index::{Changes, NoKey};
use crate::reflector::join::{Handler, Join};
use crate::reflector::v1::address_owners::AddressOwners;
use crate::source::slim;

const MAX_CLAIMANTS: usize = 8;

/// This is a kind with `namespace/name`, or `name`.
type ObjectId = (Kind, Rc<str>);

/// `None` sorts first, and is used only as the lower bound of a search.
type Claims = BTreeSet<(IpAddr, Option<ObjectId>)>;

pub struct AddressIndex {
    encoding: Encoding,
    labels: Vec<String>,
    holders: HashMap<ObjectId, Holder>,
    pods: AddressOwners,
    /// These are the cluster IPs and the nodes' addresses.
    assigned: Claims,
    external: Claims,
    pods_by_node: HashMap<String, BTreeSet<Rc<str>>>,
    zones: HashMap<String, String>,
}

impl AddressIndex {
    pub fn new(encoding: Encoding, labels: Vec<String>) -> Self {
        Self {
            encoding,
            labels,
            holders: HashMap::default(),
            pods: AddressOwners::default(),
            assigned: Claims::new(),
            external: Claims::new(),
            pods_by_node: HashMap::default(),
            zones: HashMap::default(),
        }
    }

    fn set(&mut self, kind: Kind, id: &Rc<str>, new: Option<Holder>, changes: &mut Changes) {
        // `ksr explain` shows this only for an object that turns out to have no key.
        changes.no_key =
            Some(NoKey::Rule("it shows no address of its own, or is not known to have it; see `ksr whois`"));
        let object = (kind, id.clone());
        if self.holders.get(&object) == new.as_ref() {
            return;
        }
        let old_zone = self.zones.get(&**id).cloned();
        let mut changed = BTreeSet::new();
        if let Some(old) = self.holders.remove(&object) {
            changed.extend(old.all_addresses());
            self.withdraw(&object, &old);
        }
        if let Some(new) = new {
            changed.extend(new.all_addresses());
            self.claim(&object, &new);
            self.holders.insert(object, new);
        }
        if self.zones.get(&**id) != old_zone.as_ref() {
            for pod in self.pods_by_node.get(&**id).into_iter().flatten() {
                changed.extend(self.holders[&(Kind::Pod, pod.clone())].all_addresses());
            }
        }
        for address in changed {
            let value = self.value(address).and_then(|value| self.encoding.encode(&value).ok());
            changes.values.push((key(address), value.map(Into::into)));
        }
    }

    fn claim(&mut self, object @ (kind, id): &ObjectId, holder: &Holder) {
        let Address { node, zone, .. } = holder.facts();
        if let Some(evidence) = holder.evidence {
            self.pods.insert(id, &holder.addresses, evidence);
            self.pods_by_node.entry(node).or_default().insert(id.clone());
            return;
        }
        self.assigned.extend(holder.addresses.iter().map(|address| (*address, Some(object.clone()))));
        self.external.extend(holder.external.iter().map(|address| (*address, Some(object.clone()))));
        if *kind == Kind::Node {
            self.zones.insert(node, zone);
        }
    }

    fn withdraw(&mut self, object @ (kind, id): &ObjectId, holder: &Holder) {
        let node = holder.facts().node;
        if let Some(evidence) = holder.evidence {
            self.pods.remove(id, &holder.addresses, evidence);
            if self.pods_by_node.get_mut(&node).is_some_and(|pods| pods.remove(id) && pods.is_empty()) {
                self.pods_by_node.remove(&node);
            }
            return;
        }
        for address in holder.all_addresses() {
            self.assigned.remove(&(address, Some(object.clone())));
            self.external.remove(&(address, Some(object.clone())));
        }
        if *kind == Kind::Node {
            self.zones.remove(&node);
        }
    }

    fn value(&self, address: IpAddr) -> Option<Address> {
        let pods = match self.pods.owner(address) {
            Some(owner) => vec![owner],
            None => self.pods.claims(address).map(|(_, pod)| pod).take(MAX_CLAIMANTS).collect(),
        };
        let mut objects = claimants(&self.assigned, address);
        objects.extend(pods.into_iter().map(|pod| (Kind::Pod, pod.clone())));
        // Anyone can give a service another object's address as an external IP, so that counts only if nothing else does.
        let external = objects.is_empty();
        if external {
            objects = claimants(&self.external, address);
        }
        objects.truncate(MAX_CLAIMANTS);
        match &objects[..] {
            [] => None,
            [only] => {
                let facts = self.holders[only].facts();
                Some(Address { zone: self.zones.get(&facts.node).cloned().unwrap_or_default(), external, ..facts })
            }
            several => Some(self.contested(several)),
        }
    }

    fn contested(&self, objects: &[ObjectId]) -> Address {
        let mut times = Vec::from_iter(objects.iter().map(|object| self.holders[object].facts().since_unix));
        times.sort_unstable();
        let mut claimants = Vec::from_iter(objects.iter().map(|(kind, id)| format!("{}/{id}", kind.short_name())));
        claimants.sort();
        // The address cannot have been contested before the second of them had it.
        Address { kind: Kind::Contested.into(), since_unix: times[1], claimants, ..Address::default() }
    }

    fn keys(&self, kind: Kind, id: &str) -> Vec<Key> {
        let is_own = |value: Address| value.kind() == kind && object_id(&value.namespace, &value.name) == id;
        let addresses = self.holders.get(&(kind, id.into())).into_iter().flat_map(Holder::all_addresses);
        addresses.filter(|address| self.value(*address).is_some_and(is_own)).map(key).collect()
    }
}

fn claimants(claims: &Claims, address: IpAddr) -> Vec<ObjectId> {
    let on_address = claims.range((address, None)..).take_while(|(claimed, _)| *claimed == address);
    on_address.filter_map(|(_, object)| object.clone()).take(MAX_CLAIMANTS).collect()
}

fn key(address: IpAddr) -> Key {
    address.to_string().as_bytes().into()
}

impl Join for AddressIndex {}

impl Handler<slim::Pod> for AddressIndex {
    fn apply(&mut self, id: &Rc<str>, pod: &slim::Pod, changes: &mut Changes) {
        self.set(Kind::Pod, id, Holder::of_pod(pod, &self.labels), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set(Kind::Pod, id, None, changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.keys(Kind::Pod, id)
    }
}

impl Handler<slim::Service> for AddressIndex {
    fn apply(&mut self, id: &Rc<str>, service: &slim::Service, changes: &mut Changes) {
        let holder = Holder::of_service(service, &self.labels, &mut changes.lost);
        self.set(Kind::Service, id, Some(holder), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set(Kind::Service, id, None, changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.keys(Kind::Service, id)
    }
}

impl Handler<slim::Node> for AddressIndex {
    fn apply(&mut self, id: &Rc<str>, node: &slim::Node, changes: &mut Changes) {
        self.set(Kind::Node, id, Some(Holder::of_node(node, &self.labels)), changes);
    }

    fn delete(&mut self, id: &Rc<str>, changes: &mut Changes) {
        self.set(Kind::Node, id, None, changes);
    }

    fn keys_of(&self, id: &str) -> Vec<Key> {
        self.keys(Kind::Node, id)
    }
}
