//! The client with which an agent reads the `v1` schema. It delivers several kinds as one consistent state, and then
//! batches of changes.
//!
//! ```no_run
//! use ksr::client::Client;
//! use ksr::v1::{Pod, Service};
//!
//! # async fn agent() -> Result<(), ksr::client::Error> {
//! let client = Client::new(["127.0.0.1:2379"])?;
//! let mut view = client.view().all::<Service>().in_namespace::<Pod>("shop").start()?;
//! loop {
//!     let batch = view.next().await;
//!     for change in batch.changes::<Service>() {
//!         println!("{} is now {:?}", change.key, change.new);
//!     }
//! }
//! # }
//! ```

mod accessors;
mod backends;
mod batch;
mod error;
mod firewall;
mod follower;
mod resource;
mod scope;
mod session;
mod staleness;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::path::PathBuf;

pub use backends::{Backends, Frontend, FrontendKind, HealthCheck};
pub use batch::{Batch, Change, Undecodable};
pub use error::Error;
pub use firewall::{Direction, Explanation, Firewall, FirewallChanges, Rule, Tier};
#[cfg(feature = "reflector")]
pub(crate) use firewall::{allowed_ports, steps};
pub use ipnet::IpNet;
pub use resource::{Namespaced, Resource};
pub(crate) use scope::Scope;
pub(crate) use session::Session;
pub use staleness::{Stale, Staleness};
pub use state::State;
pub use view::{View, ViewBuilder};
pub use watch::{Event, Watch};

use crate::etcd::{Etcd, Password};
use crate::keyspace::{ClusterPrefix, DEFAULT_CLUSTER, DEFAULT_ROOT, PODS_BY_NODE};
use crate::messages::v1;

/// A client says which etcd and which cluster to read. Each view and each watch opens its own connection.
#[derive(Clone, Debug)]
pub struct Client {
    etcd: Etcd,
    cluster_prefix: ClusterPrefix,
}

impl Client {
    /// Each endpoint is `host:port`, with or without `http://` or `https://`.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let endpoints = endpoints.into_iter().map(|text| text.as_ref().parse()).collect::<Result<Vec<_>, _>>();
        let etcd = Etcd::new(endpoints.map_err(Error)?);
        if etcd.endpoints.is_empty() {
            return Err(Error("give at least one etcd endpoint".to_owned()));
        }
        Ok(Self { etcd, cluster_prefix: ClusterPrefix::v1(DEFAULT_ROOT, DEFAULT_CLUSTER).map_err(Error)? })
    }

    /// Sets the reflector's `--root` and `--cluster`. The defaults are `/ksr` and `default`.
    pub fn with_cluster(mut self, root: &str, cluster: &str) -> Result<Self, Error> {
        self.cluster_prefix = ClusterPrefix::v1(root, cluster).map_err(Error)?;
        Ok(self)
    }

    /// Logs in as an etcd user.
    pub fn with_user(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.etcd.login = Some((user.into(), Password::Given(password.into())));
        self
    }

    /// Uses TLS, and trusts the certificate authority in this PEM file.
    pub fn with_ca_file(mut self, file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.etcd.tls.ca = Some(file.into());
        self.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Uses TLS with a client certificate. The PEM files are read again for each connection.
    pub fn with_identity(mut self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.etcd.tls.identity = Some((cert_file.into(), key_file.into()));
        self.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Returns a builder for a view of several kinds.
    pub fn view(&self) -> ViewBuilder {
        ViewBuilder::new(self.etcd.clone(), self.cluster_prefix.clone())
    }

    /// Watches every object of a kind. Like `watch_namespace` and `watch_node`, this method must be called within a
    /// tokio runtime.
    pub fn watch<R: Resource>(&self) -> Watch<R> {
        self.follow(R::PLURAL, "")
    }

    /// Watches the objects of a kind in one namespace.
    pub fn watch_namespace<R: Namespaced>(&self, namespace: &str) -> Watch<R> {
        self.follow(R::PLURAL, &format!("{namespace}/"))
    }

    /// Watches the pods of one node. The reflector must have `pods-by-node` turned on.
    pub fn watch_node(&self, node: &str) -> Watch<v1::Pod> {
        self.follow(PODS_BY_NODE, &format!("{node}/"))
    }

    fn follow<R: Resource>(&self, folder: &str, start: &str) -> Watch<R> {
        // An event's key never includes the node, so a watch on one node strips the node's name too.
        let prefix_len =
            self.cluster_prefix.objects(folder).len() + if folder == PODS_BY_NODE { start.len() } else { 0 };
        let scope = Scope::under(&self.cluster_prefix, folder, start);
        Watch::new(Session::start(self.etcd.clone(), self.cluster_prefix.clone(), vec![scope]), prefix_len)
    }
}
