//! The client with which an agent reads the `v1` schema. It delivers several kinds as one consistent state, and then
//! batches of changes.
//!
//! ```no_run
//! use ksr::client::Client;
//! use ksr::v1::{Pod, Service};
//!
//! # async fn agent() -> Result<(), ksr::client::Error> {
//! let client = Client::dial("127.0.0.1:2379", "")?;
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
mod addresses;
mod applied;
mod backends;
mod batch;
mod error;
mod firewall;
mod follower;
mod log;
mod metrics;
mod resource;
mod scope;
mod session;
mod snapshot;
mod staleness;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::path::{Path, PathBuf};

pub(crate) use addresses::decode_address;
#[cfg(test)]
pub(crate) use addresses::tests::Player;
pub use addresses::{Addresses, Lookup, Owner};
pub use backends::{Backend, Backends, BackendsSnapshot, Frontend, FrontendKind, HealthCheck, Refusal};
pub use batch::{Batch, Change, Undecodable};
pub use error::Error;
pub use firewall::{Direction, Explanation, Firewall, FirewallChanges, Rule, Tier};
#[cfg(feature = "reflector")]
pub(crate) use firewall::{allowed_ports, steps};
pub(crate) use follower::{Edit, MemoryStore};
pub use ipnet::IpNet;
use log::Log;
pub use metrics::Metrics;
pub use resource::{Namespaced, Resource};
pub(crate) use scope::Scope;
pub(crate) use session::{Session, Source};
pub use snapshot::Snapshot;
pub use staleness::{Stale, Staleness};
pub use state::State;
pub use view::{View, ViewBuilder};
pub use watch::{Event, Watch};

use crate::etcd::{Etcd, Member, Password};
use crate::keyspace::{ClusterPrefix, DEFAULT_CLUSTER, DEFAULT_ROOT, PODS_BY_NODE, is_dns_name};
use crate::messages::v1;

/// A client says which etcd and which cluster to read. Each view and each watch opens its own connection.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) source: Source,
}

impl Client {
    /// Returns a client with all that an agent in production needs. It does not wait for etcd.
    ///
    /// `address` is an endpoint, or several with commas between them. `secret` is the folder of the agents' Secret, with
    /// `ca.crt`, `tls.crt` and `tls.key`, which are read again for each connection. With an empty `address`, the Secret's
    /// file `endpoint` gives it. With an empty `secret`, the client has no certificate.
    ///
    /// The client's views log when they become stale or current, through `tracing` if the program has a subscriber, and
    /// otherwise to standard error.
    pub fn dial(address: &str, secret: impl AsRef<Path>) -> Result<Self, Error> {
        let secret = Some(secret.as_ref()).filter(|folder| !folder.as_os_str().is_empty());
        let address = match secret.filter(|_| address.trim().is_empty()) {
            Some(folder) => crate::tls::read("endpoint", &folder.join("endpoint")).map_err(Error)?,
            None => address.into(),
        };
        let address = String::from_utf8_lossy(&address);
        let mut client = Self::new(address.split(',').filter(|endpoint| !endpoint.trim().is_empty()))?;
        client.source.log = Log::Everything;
        match secret {
            Some(folder) => client
                .with_ca_file(folder.join("ca.crt"))?
                .with_identity(folder.join("tls.crt"), folder.join("tls.key")),
            None => Ok(client),
        }
    }

    /// Each endpoint is `host:port`, with or without `http://` or `https://`.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let endpoints = endpoints.into_iter().map(|text| text.as_ref().parse()).collect::<Result<Vec<_>, _>>();
        let etcd = Etcd::new(endpoints.map_err(Error)?);
        if etcd.endpoints.is_empty() {
            return Err(Error("give at least one etcd endpoint".to_owned()));
        }
        Ok(Self::of(etcd))
    }

    pub(crate) fn of(etcd: Etcd) -> Self {
        let cluster_prefix = ClusterPrefix::v1(DEFAULT_ROOT, DEFAULT_CLUSTER).expect("the defaults are valid");
        Self { source: Source { log: Log::Warnings, ..Source::new(etcd, cluster_prefix) } }
    }

    /// Sets the reflector's `--root` and `--cluster`. The defaults are `/ksr` and `default`.
    pub fn with_cluster(mut self, root: &str, cluster: &str) -> Result<Self, Error> {
        self.source.cluster_prefix = ClusterPrefix::v1(root, cluster).map_err(Error)?;
        Ok(self)
    }

    /// Logs in as an etcd user.
    pub fn with_user(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.source.etcd.login = Some((user.into(), Password::Given(password.into())));
        self
    }

    /// Uses TLS, and trusts the certificate authority in this PEM file.
    pub fn with_ca_file(mut self, file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.source.etcd.tls.ca = Some(file.into());
        self.source.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Uses TLS with a client certificate. The PEM files are read again for each connection.
    pub fn with_identity(mut self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.source.etcd.tls.identity = Some((cert_file.into(), key_file.into()));
        self.source.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Returns a builder for a view of several kinds.
    pub fn view(&self) -> ViewBuilder {
        ViewBuilder::new(self.source.clone())
    }

    /// Returns the sorted names of the clusters that etcd has under this client's root. The etcd role must cover them
    /// all. Unlike a view, this method tries only once.
    pub async fn clusters(&self) -> Result<Vec<String>, Error> {
        let parent = self.source.cluster_prefix.siblings();
        let mut names = match &self.source.memory {
            Some(memory) => Vec::from_iter(memory.folders(parent)),
            None => async { self.source.etcd.connect(parent).await?.folders(parent, usize::MAX).await }
                .await
                .map_err(|error| Error(format!("cannot list the clusters under {parent}: {error}")))?,
        };
        names.retain(|name| is_dns_name(name));
        names.sort();
        Ok(names)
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
            self.source.cluster_prefix.objects(folder).len() + if folder == PODS_BY_NODE { start.len() } else { 0 };
        let mut scope = Scope::under(&self.source.cluster_prefix, folder, start);
        if folder == PODS_BY_NODE {
            scope = scope.of_node(start.trim_end_matches('/'));
        }
        Watch::new(Session::start(self.source.clone(), vec![scope]), prefix_len)
    }
}
