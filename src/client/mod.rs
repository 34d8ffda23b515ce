//! The agent's side of the `v1` schema: a typed, consistent snapshot, and then changes.
//!
//! ```no_run
//! use ksr::client::{Client, Event};
//!
//! # async fn agent() -> Result<(), ksr::client::Error> {
//! let client = Client::new(["127.0.0.1:2379"])?;
//! let mut services = client.watch::<ksr::v1::Service>();
//! loop {
//!     match services.next().await {
//!         Event::Snapshot(all) => println!("starting with {} services", all.len()),
//!         Event::Put { key, object } => println!("{key} is at {:?}", object.cluster_ips),
//!         Event::Delete { key, .. } => println!("{key} is gone"),
//!         other => println!("{other:?}"),
//!     }
//! }
//! # }
//! ```

pub(crate) mod follow;
mod resource;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use follow::Stale;
use follow::{Follower, Update};
pub use resource::{Namespaced, Resource};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::etcd::{Etcd, Password};
use crate::keyspace::{DEFAULT_CLUSTER, DEFAULT_ROOT, Home, PODS_BY_NODE};
use crate::messages::{decode, v1};

/// A setting that cannot work. Trouble with etcd is not an error: it comes as [`Event::Stale`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Where the keys are. It connects only when something is watched, once for each watch.
#[derive(Clone, Debug)]
pub struct Client {
    etcd: Etcd,
    home: Home,
}

impl Client {
    /// Each endpoint is `host:port`, with or without `http://` or `https://`.
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let endpoints = endpoints.into_iter().map(|text| text.as_ref().parse()).collect::<Result<Vec<_>, _>>();
        let etcd = Etcd::new(endpoints.map_err(Error)?);
        if etcd.endpoints.is_empty() {
            return Err(Error("give at least one etcd endpoint".to_owned()));
        }
        Ok(Self { etcd, home: Home::v1(DEFAULT_ROOT, DEFAULT_CLUSTER).map_err(Error)? })
    }

    /// The reflector's `--root` and `--cluster`, if they are not `/ksr` and `default`.
    pub fn with_cluster(mut self, root: &str, cluster: &str) -> Result<Self, Error> {
        self.home = Home::v1(root, cluster).map_err(Error)?;
        Ok(self)
    }

    /// Logs in as an etcd user.
    pub fn with_user(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.etcd.login = Some((user.into(), Password::Given(password.into())));
        self
    }

    /// Uses TLS, and trusts the authority in this PEM file.
    pub fn with_ca_file(mut self, file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.etcd.tls.ca = Some(file.into());
        self.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Uses TLS with a client certificate. The PEM files are read again for each connection.
    pub fn with_identity(mut self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Result<Self, Error> {
        self.etcd.tls.identity = Some((cert_file.into(), key_file.into()));
        self.etcd.check_tls().map_err(Error).map(|()| self)
    }

    /// Watches every object of a kind. Like the other two, it must be called within a tokio runtime.
    pub fn watch<R: Resource>(&self) -> Watch<R> {
        self.follow(R::PLURAL, None)
    }

    /// Watches the objects of a kind in one namespace.
    pub fn watch_namespace<R: Namespaced>(&self, namespace: &str) -> Watch<R> {
        self.follow(R::PLURAL, Some(namespace))
    }

    /// Watches the pods of one node. The reflector must have `pods-by-node` turned on.
    pub fn watch_node(&self, node: &str) -> Watch<v1::Pod> {
        self.follow(PODS_BY_NODE, Some(node))
    }

    fn follow<R: Resource>(&self, resource: &str, folder: Option<&str>) -> Watch<R> {
        let all = self.home.objects(resource);
        let prefix = folder.map_or_else(|| all.clone(), |folder| format!("{all}{folder}/"));
        // Keys are `namespace/name` however they were chosen.
        let hidden = if resource == PODS_BY_NODE { prefix.len() } else { all.len() };
        let (follower, updates) = Follower::new(self.etcd.clone(), prefix, Some(self.home.status(resource)));
        Watch {
            task: tokio::spawn(follower.run()),
            updates,
            hidden,
            objects: None,
            undecodable: Vec::new(),
            fresh: false,
        }
    }
}

/// What a [`Watch`] tells. A key is `namespace/name`, or `name` for a kind without namespaces.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<R> {
    /// All the objects at one moment. It comes once, before any change, and only from a complete store.
    Snapshot(BTreeMap<String, Arc<R>>),
    /// An object is new or has changed.
    Put { key: String, object: Arc<R> },
    /// An object is gone from the cluster, perhaps since a time when etcd could not be reached.
    Delete { key: String, last: Arc<R> },
    /// The objects are complete, and a live reflector is following the cluster.
    Fresh,
    /// The objects are the last that were known. Keep using them: [`Event::Fresh`] follows the repair.
    Stale(Stale),
    /// A value could not be decoded. The object stays as it was.
    Undecodable { key: String, reason: String },
}

/// A stream of events that never ends, and the objects that they add up to. Dropping it stops it.
#[derive(Debug)]
pub struct Watch<R> {
    task: JoinHandle<()>,
    updates: mpsc::Receiver<Update>,
    hidden: usize,
    objects: Option<BTreeMap<String, Arc<R>>>,
    undecodable: Vec<Event<R>>,
    fresh: bool,
}

impl<R: Resource> Watch<R> {
    /// Waits for the next event. Safe to cancel, so it can be a branch of `tokio::select!`.
    pub async fn next(&mut self) -> Event<R> {
        loop {
            if let Some(event) = self.undecodable.pop() {
                return event;
            }
            let Some(update) = self.updates.recv().await else {
                // The task ends only with its runtime.
                if std::mem::take(&mut self.fresh) {
                    return Event::Stale(Stale::Disconnected("the runtime has stopped".to_owned()));
                }
                return std::future::pending().await;
            };
            if let Some(event) = self.apply(update) {
                return event;
            }
        }
    }

    /// The objects as of the last event. `None` until the snapshot, which is not the same as none.
    pub fn objects(&self) -> Option<&BTreeMap<String, Arc<R>>> {
        self.objects.as_ref()
    }

    /// Whether the last of [`Event::Fresh`] and [`Event::Stale`] was `Fresh`.
    pub fn is_fresh(&self) -> bool {
        self.fresh
    }

    fn apply(&mut self, update: Update) -> Option<Event<R>> {
        match update {
            Update::Snapshot(all) => {
                let objects: BTreeMap<_, _> =
                    all.into_iter().filter_map(|(key, value)| self.decode(&key, &value)).collect();
                self.objects = Some(objects.clone());
                Some(Event::Snapshot(objects))
            }
            Update::Put(key, value) => {
                let (key, object) = self.decode(&key, &value)?;
                // A change of encoding rewrites every value and changes no object.
                let before = self.objects.as_mut()?.insert(key.clone(), object.clone());
                (before.as_ref() != Some(&object)).then_some(Event::Put { key, object })
            }
            Update::Delete(key) => {
                let key = self.key(&key);
                Some(Event::Delete { last: self.objects.as_mut()?.remove(&key)?, key })
            }
            Update::Staleness(stale) => {
                self.fresh = stale.is_none();
                Some(stale.map_or(Event::Fresh, Event::Stale))
            }
        }
    }

    fn key(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key.get(self.hidden..).unwrap_or(key)).into_owned()
    }

    fn decode(&mut self, key: &[u8], value: &[u8]) -> Option<(String, Arc<R>)> {
        let key = self.key(key);
        // Junk often parses as a message with nothing in it.
        let named =
            |object: &R| object.metadata().is_some_and(|metadata| key.rsplit('/').next() == Some(&metadata.name));
        let reason = match decode(value) {
            Ok(object) if named(&object) => return Some((key, Arc::new(object))),
            Ok(_) => "it is not the object that its key names".to_owned(),
            Err(reason) => reason,
        };
        self.undecodable.push(Event::Undecodable { key, reason });
        None
    }
}

impl<R> Drop for Watch<R> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
