//! A store in memory, with which an agent's tests get real views and need no server.
//!
//! ```
//! use ksr::testing::Store;
//! use ksr::v1::{Metadata, Service};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), ksr::client::Error> {
//! let store = Store::new();
//! let mut view = store.client().view().all::<Service>().start()?;
//! let metadata = Metadata { namespace: "shop".into(), name: "web".into(), ..Metadata::default() };
//! store.put(&Service { metadata: Some(metadata), ..Service::default() });
//! assert_eq!(view.next().await.changes::<Service>()[0].key, "shop/web");
//! # Ok(())
//! # }
//! ```

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;
use serde_json::Value;

use crate::client::{Client, Edit, Error, MemoryStore, Resource, Stale};
use crate::etcd::Etcd;
use crate::keyspace::{ClusterPrefix, Layout, PODS_BY_NODE, object_id};
use crate::messages::{decode, v1};

/// A store stands in for etcd and ksr. Clones share their keys.
///
/// A write has reached every view when it returns, so the view's next batch has it. A write that changes nothing in a
/// view causes no batch. The store computes nothing, so load a firewall's keys with [`Store::load_preview`]. Its views
/// neither read nor write their state files.
#[derive(Clone, Debug)]
pub struct Store {
    memory: MemoryStore,
    client: Client,
    /// This has the keys that each cluster's last preview wrote.
    loaded: Arc<Mutex<BTreeMap<ClusterPrefix, Vec<String>>>>,
}

#[derive(Deserialize)]
struct Preview {
    items: Vec<PreviewItem>,
}

#[derive(Deserialize)]
struct PreviewItem {
    reflector: String,
    key: String,
    value: Value,
}

impl Default for Store {
    fn default() -> Self {
        Self::new()
    }
}

impl Store {
    /// Returns an empty store, which is complete and current.
    pub fn new() -> Self {
        let memory = MemoryStore::default();
        let mut client = Client::of(Etcd::new(Vec::new()));
        client.source.memory = Some(memory.clone());
        Self { memory, client, loaded: Arc::default() }
    }

    /// Returns the same store, for the objects and the staleness of another cluster.
    pub fn with_cluster(&self, root: &str, cluster: &str) -> Result<Self, Error> {
        Ok(Self { client: self.client().with_cluster(root, cluster)?, ..self.clone() })
    }

    /// Returns a client to pass to the code under test, in place of one from [`Client::dial`].
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Adds or replaces an object. A pod with a node is also among that node's pods.
    ///
    /// # Panics
    ///
    /// Panics if the object lacks its name, or the namespace that its kind needs.
    pub fn put<R: Resource>(&self, object: &R) {
        let mut edits = self.deletes(object);
        let keys = [Some(self.key(object)), (object as &dyn Any).downcast_ref().and_then(|pod| self.key_by_node(pod))];
        edits.extend(keys.into_iter().flatten().map(|key| (key.into_bytes(), Some(object.encode_to_vec()))));
        self.memory.write(edits);
    }

    /// Deletes the object of this namespace and name, if there is one. It panics as `put` does.
    pub fn delete<R: Resource>(&self, object: &R) {
        self.memory.write(self.deletes(object));
    }

    /// Writes a whole key, such as one of a custom reflector. `None` deletes the key.
    pub fn set_key(&self, key: &str, value: Option<&[u8]>) {
        self.memory.write(vec![(key.into(), value.map(Vec::from))]);
    }

    /// Writes the keys that `ksr preview --schema v1 -o json` has printed. In the same batch, it deletes the other keys
    /// of the preview that was loaded before.
    pub fn load_preview(&self, json: impl AsRef<[u8]>) -> Result<(), Error> {
        let json = json.as_ref().strip_prefix(b"\xef\xbb\xbf").unwrap_or(json.as_ref());
        let Preview { items } = serde_json::from_slice(json)
            .map_err(|error| Error(format!("this is not the output of `ksr preview -o json`: {error}")))?;
        let is_contiv = |item: &PreviewItem| item.reflector.starts_with("contiv/");
        if !items.is_empty() && items.iter().all(is_contiv) {
            return Err(Error("the preview has only the contiv schema; run it with --schema v1".to_owned()));
        }
        let prefix = self.cluster_prefix().path();
        if let Some(item) = items.iter().find(|item| item.reflector.starts_with("v1/") && !item.key.starts_with(prefix))
        {
            return Err(Error(format!(
                "the key {:?} is not under {prefix}; give the store the preview's cluster",
                item.key
            )));
        }
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = loaded.entry(self.cluster_prefix().clone()).or_default();
        let mut edits = Vec::from_iter(loaded.drain(..).map(|key| (key.into_bytes(), None)));
        for PreviewItem { key, value, .. } in items {
            // A preview shows a custom value that is not a JSON object or array as a string.
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            loaded.push(key.clone());
            edits.push((key.into_bytes(), Some(value.into_bytes())));
        }
        self.memory.write(edits);
        Ok(())
    }

    /// Makes this cluster's views stale. Until [`Store::make_current`], they get no changes, and a new view has no state.
    pub fn make_stale(&self, reason: Stale) {
        self.memory.set_stale(self.cluster_prefix(), Some(reason));
    }

    /// Makes the views current again. Each gets all that it has missed in one batch.
    pub fn make_current(&self) {
        self.memory.set_stale(self.cluster_prefix(), None);
    }

    fn cluster_prefix(&self) -> &ClusterPrefix {
        &self.client.source.cluster_prefix
    }

    fn deletes<R: Resource>(&self, object: &R) -> Vec<Edit> {
        let key = self.key(object);
        let old_pod = self.memory.get(&key).filter(|_| R::PLURAL == v1::Pod::PLURAL);
        let old_key_by_node = old_pod.and_then(|value| self.key_by_node(&decode(&value).ok()?));
        [Some(key), old_key_by_node].into_iter().flatten().map(|key| (key.into_bytes(), None)).collect()
    }

    fn key<R: Resource>(&self, object: &R) -> String {
        let v1::Metadata { namespace, name, .. } = object.metadata().cloned().unwrap_or_default();
        assert!(!name.is_empty(), "one of the {} has no name; set its metadata", R::PLURAL);
        let advice = if R::IS_NAMESPACED { "set" } else { "remove" };
        assert!(namespace.is_empty() != R::IS_NAMESPACED, "{} {name:?}: {advice} its namespace", R::PLURAL);
        self.cluster_prefix().objects(R::PLURAL) + &object_id(&namespace, &name)
    }

    fn key_by_node(&self, pod: &v1::Pod) -> Option<String> {
        let v1::Metadata { namespace, name, .. } = pod.metadata.as_ref().filter(|_| !pod.node.is_empty())?;
        Some(self.cluster_prefix().objects(PODS_BY_NODE) + &Layout::key_by_node(&pod.node, namespace, name))
    }
}
