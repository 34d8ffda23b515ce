//! Joins endpoint slices with their services, since a service's type decides which names its endpoints have.

use std::any::Any;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;

use super::pointers::{Claim, Pointers, Rank};
use super::records::{Port, Service, ServiceKind, Zone, address_label, is_label, most_keys, pointer_key};
use crate::keyspace::{Key, object_id, split_id};
use crate::labels;
use crate::reflector::fields::{downcast, part};
use crate::reflector::index::{Changes, Flush, Flushed, Index, NoKey, ObjectName, SourceObject, SourceObjects};
use crate::reflector::produced_keys::{Entry, ProducedKeys};
use crate::reflector::v1::parse_address;
use crate::source::slim;

/// This is the position of the slices among the entry's resources. The services come next.
const SLICES: usize = 0;

pub struct Slice {
    /// The service is named as `namespace/name`.
    service: Rc<str>,
    /// These are the ready addresses, with their host names.
    endpoints: Vec<(IpAddr, Option<Box<str>>)>,
    ports: Vec<Port>,
}

pub struct Endpoints {
    zone: Rc<Zone>,
    slices: HashMap<Rc<str>, (SourceObject, Slice)>,
    slices_by_service: HashMap<Rc<str>, BTreeSet<Rc<str>>>,
    services: HashMap<Rc<str>, (ServiceKind, Vec<IpAddr>)>,
    changed_slices: BTreeSet<Rc<str>>,
    /// This has all records but the pointers. Several slices can give the same one.
    records: ProducedKeys,
    pointers: Pointers,
}

impl Slice {
    /// Returns `None` if the slice gives no record, whatever its service is.
    pub fn new(slice: &slim::EndpointSlice) -> Option<Self> {
        let metadata = slice.metadata.as_ref().filter(|_| slice.address_type != "FQDN")?;
        let service = metadata.labels.get(labels::SERVICE_NAME).filter(|name| is_label(name))?;
        let mut endpoints = Vec::new();
        for endpoint in slice.endpoints.iter().filter(|endpoint| part(&endpoint.conditions).ready != Some(false)) {
            let hostname = is_label(&endpoint.hostname).then(|| Box::from(&*endpoint.hostname));
            endpoints
                .extend(endpoint.addresses.iter().filter_map(|text| Some((parse_address(text)?, hostname.clone()))));
        }
        let ports = slice.ports.iter().filter_map(|port| Some(Port::new(&port.name, &port.protocol, port.port?)));
        let service = object_id(&metadata.namespace, service).into();
        (!endpoints.is_empty()).then(|| Self { service, endpoints, ports: ports.collect() })
    }

    pub fn most_keys(&self) -> usize {
        most_keys(self.endpoints.len(), &self.ports)
    }

    fn service_name(&self) -> String {
        let (namespace, name) = split_id(&self.service);
        format!("{name}.{namespace}")
    }

    fn labels(&self) -> impl Iterator<Item = (IpAddr, String)> {
        let label = |address, hostname: Option<&str>| hostname.map_or_else(|| address_label(address), str::to_owned);
        self.endpoints.iter().map(move |(address, hostname)| (*address, label(*address, hostname.as_deref())))
    }
}

impl Endpoints {
    pub fn new(zone: Rc<Zone>) -> Self {
        Self {
            zone,
            slices: HashMap::default(),
            slices_by_service: HashMap::default(),
            services: HashMap::default(),
            changed_slices: BTreeSet::new(),
            records: ProducedKeys::default(),
            pointers: Pointers::default(),
        }
    }

    fn set_slice(&mut self, id: &Rc<str>, new: Option<(SourceObject, Slice)>) {
        self.edit_claims(id, Pointers::remove);
        if let Some((_, old)) = self.slices.remove(id) {
            let siblings = self.slices_by_service.entry(old.service.clone()).or_default();
            siblings.remove(id);
            if siblings.is_empty() {
                self.slices_by_service.remove(&old.service);
            }
        }
        if let Some((source, slice)) = new {
            self.slices_by_service.entry(slice.service.clone()).or_default().insert(id.clone());
            self.slices.insert(id.clone(), (source, slice));
        }
        self.edit_claims(id, Pointers::insert);
        self.changed_slices.insert(id.clone());
    }

    fn set_service(&mut self, name: &ObjectName, new: Option<Service>) {
        let new = new.map(|service| (service.kind, service.cluster_ips));
        if self.services.get(&name.id) == new.as_ref() {
            return;
        }
        let slices = self.slices_of(&name.id);
        let source = SourceObject { created: 0, name: name.clone() };
        let claim = Claim { rank: Rank::ClusterIp, source, name: Box::default() };
        slices.iter().for_each(|id| self.edit_claims(id, Pointers::remove));
        for address in self.services.remove(&name.id).into_iter().flat_map(|(_, addresses)| addresses) {
            self.pointers.remove(address, claim.clone());
        }
        if let Some((kind, addresses)) = new {
            addresses.iter().for_each(|address| self.pointers.insert(*address, claim.clone()));
            self.services.insert(name.id.clone(), (kind, addresses));
        }
        slices.iter().for_each(|id| self.edit_claims(id, Pointers::insert));
        self.changed_slices.extend(slices);
    }

    fn edit_claims(&mut self, id: &str, edit: fn(&mut Pointers, IpAddr, Claim)) {
        let Some((source, slice)) = self.slices.get(id) else { return };
        let kind = self.services.get(&slice.service).map(|(kind, _)| *kind);
        let service = slice.service_name();
        for ((address, label), (_, hostname)) in slice.labels().zip(&slice.endpoints) {
            let rank = match (kind, hostname) {
                (None | Some(ServiceKind::ExternalName), _) => Rank::NoService,
                (_, Some(_)) => Rank::Hostname,
                (_, None) => Rank::NoHostname,
            };
            let claim = Claim { rank, source: source.clone(), name: format!("{label}.{service}").into() };
            edit(&mut self.pointers, address, claim);
        }
    }

    fn slices_of(&self, service: &str) -> Vec<Rc<str>> {
        self.slices_by_service.get(service).into_iter().flatten().cloned().collect()
    }

    fn records_of(&self, slice: &Slice) -> Vec<Entry> {
        let Some((kind, _)) = self.services.get(&slice.service) else { return Vec::new() };
        self.zone.endpoint_records(&slice.service_name(), *kind, slice.labels(), &slice.ports)
    }
}

impl Index for Endpoints {
    fn apply(&mut self, source: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        match source.name.resource {
            SLICES => {
                self.set_slice(&source.name.id, Slice::new(downcast(object)?).map(|slice| (source.clone(), slice)))
            }
            _ => self.set_service(&source.name, Some(Service::new(downcast(object)?))),
        }
        // `ksr explain` shows this only for an object that turns out to have no key.
        changes.no_key = Some(NoKey::Rule("it has no ready endpoint that belongs to a service"));
        Ok(())
    }

    fn delete(&mut self, name: &ObjectName, _: &mut Changes) {
        match name.resource {
            SLICES => self.set_slice(&name.id, None),
            _ => self.set_service(name, None),
        }
    }

    fn flush(&mut self, _: Flush, _: Duration, _: usize) -> Flushed {
        let mut flushed = self.pointers.flush(&self.zone);
        for id in std::mem::take(&mut self.changed_slices) {
            let mut changes = Changes::default();
            match self.slices.get(&id) {
                Some((source, slice)) => self.records.set(source, self.records_of(slice), &mut changes),
                None => self.records.delete(&ObjectName { resource: SLICES, id: id.clone() }, &mut changes),
            }
            flushed.push((id, changes));
        }
        flushed
    }

    fn source_objects(&self, key: &[u8]) -> SourceObjects<'_> {
        Box::new(self.pointers.winner(key).into_iter().chain(self.records.source_objects(key)))
    }

    fn keys_of(&self, name: &ObjectName) -> Vec<Key> {
        let ids = if name.resource == SLICES { vec![name.id.clone()] } else { self.slices_of(&name.id) };
        let mut keys = BTreeSet::new();
        for (source, slice) in ids.iter().filter_map(|id| self.slices.get(id)) {
            keys.extend(self.records_of(slice).into_iter().map(|(key, _)| key));
            let pointers = slice.endpoints.iter().map(|(address, _)| pointer_key(*address));
            keys.extend(pointers.filter(|key| self.pointers.winner(key.as_bytes()) == Some(source)));
        }
        keys.iter().map(|key| key.as_bytes().into()).collect()
    }

    fn conflicts(&self) -> Vec<Key> {
        self.records.conflicts()
    }
}
