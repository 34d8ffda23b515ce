//! Lays out DNS records as keys and values that CoreDNS's etcd plugin reads.
//!
//! The plugin answers a name with every key below the name's path. These are the keys of the service `db`:
//!
//! ```text
//! db                            empty, because a question for a CNAME reads only this key
//! db/-                          sorts first, and so decides which group of keys answers for `db`
//! db/east-10-96-0-7             an address; each cluster has keys of its own, so a name answers for all clusters
//! db/east-10-96-0-7_80          the same with a port, for SRV
//! db/_tcp/_http/80              SRV for a named port
//! db/db-0/east-10-1-0-5         an endpoint's address, and the same with each port
//! db/_tcp/_http/8080-db-0       SRV for a named port of an endpoint, if the service is headless
//! ```

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::keyspace::is_dns_name;
use crate::reflector::fields::part;
use crate::reflector::produced_keys::Entry;
use crate::reflector::v1::cluster_ips;
use crate::source::slim;

const TTL: u32 = 5;
/// The plugin makes no SRV record from a key with this port.
const NO_PORT: i32 = -1;
/// The plugin leaves out the keys whose group differs from that of the first key under a name.
const SERVICE_GROUP: &str = "service";
const OWN_NAME_GROUP: &str = "own-name";

pub struct Zone {
    pub domain: String,
    pub cluster: String,
}

pub struct Service {
    /// This is `<name>.<namespace>`.
    name: String,
    pub kind: ServiceKind,
    pub cluster_ips: Vec<IpAddr>,
    external_name: String,
    ports: Vec<Port>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ServiceKind {
    ClusterIp,
    Headless,
    ExternalName,
}

pub struct Port {
    number: i32,
    /// This is `_tcp/_http` for a named port.
    folder: Option<String>,
}

/// This says which names answer with a key.
#[derive(Clone, Copy)]
enum Answers {
    /// The key `db/db-0/…` answers only for `db-0.db`.
    OwnName,
    /// It also answers for `db`.
    ServiceToo,
}

impl Service {
    pub fn new(service: &slim::Service) -> Self {
        let metadata = part(&service.metadata);
        let spec = part(&service.spec);
        let kind = match (&*spec.r#type, &*spec.cluster_ip) {
            ("ExternalName", _) => ServiceKind::ExternalName,
            (_, "None") => ServiceKind::Headless,
            _ => ServiceKind::ClusterIp,
        };
        Self {
            name: format!("{}.{}", metadata.name, metadata.namespace),
            kind,
            cluster_ips: cluster_ips(&spec),
            external_name: spec.external_name.clone(),
            ports: spec.ports.iter().map(|port| Port::new(&port.name, &port.protocol, port.port)).collect(),
        }
    }

    pub fn most_keys(&self) -> usize {
        most_keys(self.cluster_ips.len(), &self.ports)
    }
}

impl Port {
    pub fn new(name: &str, protocol: &str, number: i32) -> Self {
        let protocol = if protocol.is_empty() { "tcp".to_owned() } else { protocol.to_lowercase() };
        Self { number, folder: (is_label(name) && is_label(&protocol)).then(|| format!("_{protocol}/_{name}")) }
    }
}

impl Zone {
    /// Returns the full name for `<service>.<namespace>`, or for a name below that.
    pub fn full_name(&self, name: &str) -> String {
        format!("{name}.svc.{}", self.domain)
    }

    pub fn service_records(&self, service: &Service) -> Vec<Entry> {
        let name = self.full_name(&service.name);
        if service.kind == ServiceKind::ExternalName {
            let target = &service.external_name;
            let is_name = !target.is_empty() && target.parse::<IpAddr>().is_err();
            return Vec::from_iter(is_name.then(|| entry(path(&name), host(target, NO_PORT, Answers::ServiceToo))));
        }
        if service.cluster_ips.is_empty() {
            return Vec::new();
        }
        let mut entries = Vec::from(shared_records(&name));
        for address in &service.cluster_ips {
            entries.extend(self.address_records(&name, *address, &service.ports, Answers::ServiceToo));
            entries.push(pointer(*address, &name));
        }
        entries.extend(port_records(&name, &service.ports, "", &name));
        if service.name == "kubernetes.default" {
            entries.push(entry(path(&format!("dns-version.{}", self.domain)), json!({"text": "1.1.0"})));
        }
        without_repeats(entries)
    }

    /// `service` is `<name>.<namespace>`. Each endpoint is an address with the label that names it.
    pub fn endpoint_records(
        &self,
        service: &str,
        kind: ServiceKind,
        endpoints: impl Iterator<Item = (IpAddr, String)>,
        ports: &[Port],
    ) -> Vec<Entry> {
        let answers = match kind {
            ServiceKind::ExternalName => return Vec::new(),
            ServiceKind::ClusterIp => Answers::OwnName,
            ServiceKind::Headless => Answers::ServiceToo,
        };
        let service = self.full_name(service);
        let mut entries = Vec::from(shared_records(&service));
        for (address, label) in endpoints {
            let name = format!("{label}.{service}");
            entries.extend(self.address_records(&name, address, ports, answers));
            if kind == ServiceKind::Headless {
                entries.extend(port_records(&service, ports, &format!("-{label}"), &name));
            }
        }
        without_repeats(entries)
    }

    fn address_records(&self, name: &str, address: IpAddr, ports: &[Port], answers: Answers) -> Vec<Entry> {
        let key = format!("{}/{}-{}", path(name), self.cluster, dashed(address));
        let address = address.to_string();
        let mut entries = vec![entry(key.clone(), host(&address, NO_PORT, answers))];
        for Port { number, .. } in ports {
            // An SRV record's target is the key's own name, from which this removes the key's last part.
            let mut value = host(&address, *number, answers);
            value["targetstrip"] = self.cluster.split('.').count().into();
            entries.push(entry(format!("{key}_{number}"), value));
        }
        entries
    }
}

/// Returns how many keys these addresses can have, with their PTR records.
pub fn most_keys(addresses: usize, ports: &[Port]) -> usize {
    let named = ports.iter().filter(|port| port.folder.is_some()).count();
    2 + addresses * (2 + ports.len() + named)
}

/// Returns the label of an endpoint that has no host name. A label cannot start or end with a hyphen.
pub fn address_label(address: IpAddr) -> String {
    let dashed = dashed(address);
    let zero_if = |is_needed| if is_needed { "0" } else { "" };
    [zero_if(dashed.starts_with('-')), &dashed, zero_if(dashed.ends_with('-'))].concat()
}

pub fn pointer(address: IpAddr, name: &str) -> Entry {
    entry(pointer_key(address), json!({"host": name, "ttl": TTL}))
}

pub fn pointer_key(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => format!("arpa/in-addr/{}", address.to_string().replace('.', "/")),
        IpAddr::V6(address) => {
            let digits = format!("{:032x}", address.to_bits());
            "arpa/ip6".chars().chain(digits.chars().flat_map(|digit| ['/', digit])).collect()
        }
    }
}

pub fn is_label(text: &str) -> bool {
    is_dns_name(text) && text.len() <= 63 && !text.contains('.')
}

/// Whatever puts keys under a service also gives these two. The second names the service itself, which the plugin takes
/// for a loop and leaves out of its answers.
fn shared_records(service: &str) -> [Entry; 2] {
    let first = json!({"group": SERVICE_GROUP, "host": service, "port": NO_PORT});
    [entry(path(service), json!({})), entry(path(service) + "/-", first)]
}

fn port_records(service: &str, ports: &[Port], suffix: &str, target: &str) -> Vec<Entry> {
    let record = |Port { number, folder }: &Port| {
        let key = format!("{}/{}/{number}{suffix}", path(service), folder.as_ref()?);
        Some(entry(key, host(target, *number, Answers::OwnName)))
    };
    ports.iter().filter_map(record).collect()
}

fn host(host: &str, port: i32, answers: Answers) -> Value {
    match answers {
        Answers::OwnName => json!({"group": OWN_NAME_GROUP, "host": host, "port": port, "ttl": TTL}),
        Answers::ServiceToo => json!({"host": host, "port": port, "ttl": TTL}),
    }
}

fn entry(key: String, value: Value) -> Entry {
    (key, value.to_string().as_bytes().into())
}

/// A port's number can repeat for another protocol, and a slice can list an address twice.
fn without_repeats(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_unstable();
    entries.dedup();
    entries
}

fn path(name: &str) -> String {
    Vec::from_iter(name.rsplit('.')).join("/")
}

fn dashed(address: IpAddr) -> String {
    address.to_string().replace(['.', ':'], "-")
}
