//! Finds out, for `ksr reach`, whether an address that no pod has belongs to a service or to a node.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::timeout;

use crate::cli::dry_run::DryRun;
use crate::cli::stored_addresses::StoredAddresses;
use crate::cli::survey::Survey;
use crate::client::Resource;
use crate::config::{Schema, Settings};
use crate::etcd::{Connection, Error, unless_denied};
use crate::keyspace::marker::COMPLETE;
use crate::keyspace::object_id;
use crate::leader::IdentityGuard;
use crate::messages::decode;
use crate::messages::v1::address::Kind;
use crate::messages::v1::firewall_entry::PortRange;
use crate::messages::v1::{Node, Service};
use crate::ports::Ports;
use crate::reflector::every_built_in;

const CLUSTER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Lookup<'a> {
    pub settings: &'a Settings,
    pub objects: Objects<'a>,
    /// Where this gives the answer, the services and the nodes need not be read.
    pub index: Option<StoredAddresses<'a>>,
}

/// This says where the services and the nodes come from.
#[derive(Clone, Copy)]
pub enum Objects<'a> {
    Store(&'a Connection),
    DryRun(&'a DryRun),
}

/// A `Forwarding` is a service that accepts traffic at an address and forwards it to its back ends.
pub struct Forwarding {
    /// The service is named as `namespace/name`.
    pub service: String,
    pub ports: Ports,
}

impl Lookup<'_> {
    /// Returns the names of the nodes that have the address.
    pub async fn nodes_at(&self, address: IpAddr) -> Result<Vec<String>> {
        if let Some(index) = &self.index {
            match index.get(address).await? {
                Some(owner) if owner.kind() == Kind::Node => return Ok(vec![owner.name]),
                Some(owner) if owner.kind() == Kind::Contested => {}
                _ => return Ok(Vec::new()),
            }
        }
        let nodes = self.find(|node: &Node| node.ip_addrs().any(|each| each == address)).await?;
        Ok(nodes.into_iter().filter_map(|node| Some(node.metadata?.name)).collect())
    }

    /// Returns the services that accept traffic at the address. Node ports are included if `is_node` is true.
    pub async fn services_at(&self, address: IpAddr, is_node: bool) -> Result<Vec<Forwarding>> {
        // The index settles only cluster IPs, because it has no ports, and not every external address.
        if let Some(index) = &self.index
            && let Some(owner) =
                index.get(address).await?.filter(|owner| owner.kind() == Kind::Service && !owner.external)
        {
            return Ok(vec![Forwarding { service: object_id(&owner.namespace, &owner.name), ports: Ports::all() }]);
        }
        let ports = |service: &Service| forwarded_ports(service, address, is_node);
        let mut found = Vec::new();
        for service in self.find(|service| !ports(service).is_empty()).await? {
            let id = service.metadata.as_ref().map(|metadata| object_id(&metadata.namespace, &metadata.name));
            found.push(Forwarding { service: id.unwrap_or_default(), ports: ports(&service) });
        }
        Ok(found)
    }

    /// Returns the matching objects from etcd. If etcd has none, this asks the API server, because ksr may reflect only
    /// some objects of the kind, or none.
    async fn find<R: Resource>(&self, is_wanted: impl Fn(&R) -> bool) -> Result<Vec<R>> {
        let connection = match self.objects {
            Objects::Store(connection) => connection,
            Objects::DryRun(dry_run) => {
                return Ok(dry_run.objects(self.settings).await?.into_iter().filter(is_wanted).collect());
            }
        };
        let stored = unless_denied(self.read_store::<R>(connection).await)?;
        let is_reflected = stored.is_some();
        let found: Vec<_> = stored.into_iter().flatten().filter(&is_wanted).collect();
        if !found.is_empty() {
            return Ok(found);
        }
        match timeout(CLUSTER_TIMEOUT, self.list_in_cluster(connection))
            .await
            .unwrap_or_else(|_| bail!("it did not answer"))
        {
            Ok(listed) => Ok(listed.into_iter().filter(is_wanted).collect()),
            Err(_) if is_reflected => Ok(Vec::new()),
            Err(error) => Err(error.context(format!("etcd shows no {}, and the API server gives none", R::PLURAL))),
        }
    }

    /// Returns `None` if the kind is not reflected.
    async fn read_store<R: Resource>(&self, connection: &Connection) -> Result<Option<Vec<R>>, Error> {
        let cluster_prefix = &self.settings.cluster_prefix;
        if connection.get(cluster_prefix.status(R::PLURAL) + COMPLETE).await?.is_none() {
            return Ok(None);
        }
        let (keys, _) = connection.read_all(&cluster_prefix.objects(R::PLURAL)).await?;
        Ok(Some(keys.iter().filter_map(|kv| decode(kv.value()).ok()).collect()))
    }

    async fn list_in_cluster<R: Resource>(&self, connection: &Connection) -> Result<Vec<R>> {
        let all = every_built_in(Schema::V1, self.settings).into_iter();
        let reflectors: Vec<_> = all.filter(|reflector| reflector.short_name() == R::PLURAL).map(Rc::new).collect();
        let survey = Survey::new(self.settings, &reflectors).await?;
        let guard = IdentityGuard {
            cluster_prefixes: vec![self.settings.cluster_prefix.clone()],
            identity: survey.identity.clone(),
            accepted: None,
        };
        let records = guard.read(connection).await?;
        ensure!(guard.refusal(&records).is_none(), "the kubeconfig may be for another cluster");
        let router = survey.finish();
        let values = router.reconcilers.iter().flat_map(|reconciler| reconciler.objects.all_wanted());
        Ok(values.filter_map(|(_, value)| decode(value).ok()).collect())
    }
}

fn forwarded_ports(service: &Service, address: IpAddr, is_node: bool) -> Ports {
    // Nothing but the service answers at a cluster IP, on any port.
    if service.cluster_ip_addrs().any(|each| each == address) {
        return Ports::all();
    }
    let balancers = service.load_balancer_ingress.iter().filter_map(|ingress| ingress.ip.parse().ok());
    let is_external = service.external_ip_addrs().chain(balancers).any(|each| each == address);
    let mut ranges = Vec::new();
    for port in &service.ports {
        let numbers = [is_external.then_some(port.port), is_node.then_some(port.node_port)];
        for number in numbers.into_iter().flatten().filter(|number| *number != 0) {
            ranges.push(PortRange { protocol: port.protocol, first: number, last: number });
        }
    }
    Ports::from(&ranges[..])
}
