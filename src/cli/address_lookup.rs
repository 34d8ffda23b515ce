//! Whether an address that no pod has is a service's or a node's, for `ksr reach`.

use std::net::IpAddr;
use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::ports::Ports;
use super::survey::Survey;
use crate::client::Resource;
use crate::config::{Schema, Settings};
use crate::etcd::{Connection, Error};
use crate::keyspace::marker::COMPLETE;
use crate::keyspace::object_id;
use crate::leader::Guard;
use crate::messages::decode;
use crate::messages::v1::firewall_entry::PortRange;
use crate::messages::v1::{Node, Service};
use crate::reflector::every_built_in;

pub struct Lookup<'a> {
    pub settings: &'a Settings,
    pub connection: &'a Connection,
}

/// A service that takes traffic for an address, and sends it on to its back ends.
pub struct Forwarding {
    /// `namespace/name`.
    pub service: String,
    pub ports: Ports,
}

impl Lookup<'_> {
    /// The names of the nodes that have the address.
    pub async fn nodes_at(&self, address: IpAddr) -> Result<Vec<String>> {
        let mut nodes = self.objects::<Node>().await?;
        nodes.retain(|node| node.ip_addrs().any(|each| each == address));
        Ok(nodes.into_iter().filter_map(|node| Some(node.metadata?.name)).collect())
    }

    /// Node ports count if `is_node`.
    pub async fn services_at(&self, address: IpAddr, is_node: bool) -> Result<Vec<Forwarding>> {
        let mut found = Vec::new();
        for service in self.objects::<Service>().await? {
            let balancers = service.load_balancer_ingress.iter().filter_map(|ingress| ingress.ip.parse().ok());
            let is_external = service.external_ip_addrs().chain(balancers).any(|each| each == address);
            let mut ranges = Vec::new();
            for port in &service.ports {
                let numbers = [is_external.then_some(port.port), is_node.then_some(port.node_port)];
                for number in numbers.into_iter().flatten().filter(|number| *number != 0) {
                    ranges.push(PortRange { protocol: port.protocol, first: number, last: number });
                }
            }
            // Nothing but the service answers at a cluster IP, on any port.
            let is_cluster_ip = service.cluster_ip_addrs().any(|each| each == address);
            let ports = if is_cluster_ip { Ports::of(None) } else { Ports::from(&ranges[..]) };
            if let Some(metadata) = service.metadata.filter(|_| !ports.is_empty()) {
                found.push(Forwarding { service: object_id(&metadata.namespace, &metadata.name), ports });
            }
        }
        Ok(found)
    }

    /// From etcd if ksr reflects the kind. The firewall often runs alone, and then only the API server knows.
    async fn objects<R: Resource>(&self) -> Result<Vec<R>> {
        let home = &self.settings.home;
        match self.connection.get(home.status(R::PLURAL) + COMPLETE).await {
            Ok(Some(_)) => {
                let (keys, _) = self.connection.read_all(&home.objects(R::PLURAL)).await?;
                Ok(keys.iter().filter_map(|kv| decode(kv.value()).ok()).collect())
            }
            Ok(None) | Err(Error::Denied) => {
                let why = || format!("etcd shows no {}, and the API server gives none", R::PLURAL);
                self.list_in_cluster().await.with_context(why)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn list_in_cluster<R: Resource>(&self) -> Result<Vec<R>> {
        let all = every_built_in(Schema::V1, self.settings).into_iter();
        let reflectors: Vec<_> = all.filter(|reflector| reflector.short_name() == R::PLURAL).map(Rc::new).collect();
        let survey = Survey::new(self.settings, &reflectors).await?;
        let guard =
            Guard { homes: vec![self.settings.home.clone()], identity: survey.identity.clone(), accepted: None };
        if guard.objection(&guard.read(self.connection).await?).is_some() {
            bail!("the kubeconfig may be for another cluster");
        }
        let reflections = survey.finish();
        let values = reflections.all.iter().flat_map(|reflection| reflection.objects.all_wanted());
        Ok(values.filter_map(|(_, value)| decode(value).ok()).collect())
    }
}
