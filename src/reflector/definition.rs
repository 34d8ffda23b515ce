//! Defines what a reflector is: what it reads, how it makes keys, where it stores them, and how they are shown.
//!
//! A [`Reflector`] is only a description. The engine's `Reconciler` holds the state of one that is running.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::hooks::Hooks;
use super::index::NewIndex;
use super::transform::Transform;
use crate::keyspace::{Canonical, ClusterPrefix, Layout, owner_record, split_owner_record};
use crate::sharing::Sharer;
use crate::source::{Scope, Target};

pub struct Reflector {
    /// The name starts with the schema, as in `v1/pods`.
    pub name: String,
    pub new_index: NewIndex,
    pub reads: Reads,
    pub storage: Storage,
    pub display: Display,
}

/// Describes what a reflector reads from the cluster.
pub struct Reads {
    /// There is at least one resource. The commands identify the reflector by its first resource.
    pub resources: Vec<Resource>,
    pub coverage: Coverage,
    /// A reflector that an earlier release lacked must be off by default, because existing roles do not grant its
    /// resources.
    pub is_on_by_default: bool,
}

pub struct Resource {
    pub target: Target,
    /// Each scope becomes one input, which is one list and one watch.
    pub scopes: Vec<Scope>,
    pub transform: Option<Arc<Transform>>,
    /// An optional resource that the cluster does not serve counts as empty. The reflector waits for a required
    /// resource until it is served.
    pub is_optional: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// The settings may leave out namespaces and objects.
    Selected,
    /// The keys would be wrong if an object were hidden, so ksr refuses settings that hide one.
    EveryObject,
}

/// Describes where and how a reflector keeps its keys in etcd.
pub struct Storage {
    /// Every key under the prefix belongs to this reflector, unless its keys are [`KeyOrigin::Shared`].
    pub prefix: String,
    pub prefix_kind: PrefixKind,
    pub layout: Layout,
    pub origin: KeyOrigin,
    pub on_error: ErrorPolicy,
    pub canonical: Option<Canonical>,
    pub cluster_prefix: ClusterPrefix,
    /// This is the prefix of the reflector's markers, if its schema has markers.
    pub markers: Option<String>,
    pub hooks: Hooks,
}

/// States why a reflector has the right to its prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum PrefixKind {
    /// The prefix is part of a schema.
    BuiltIn,
    /// The operator chose the prefix, so the reflector must claim it in etcd.
    Custom { adopt: bool },
}

/// States how the engine finds the objects that a stored key comes from.
pub enum KeyOrigin {
    /// The key has its object's namespace and name in it.
    ByName,
    /// Owner records under this prefix say which object produces which key.
    Recorded(String),
    /// The keys have owner records, and other reflectors write under the same prefix.
    Shared(Sharer),
    /// A key is computed from many objects, so it depends on every input.
    Derived,
}

/// States what happens to the keys when an object cannot be converted or stored.
#[derive(Clone, Copy, PartialEq)]
pub enum ErrorPolicy {
    /// The object keeps its last good keys.
    KeepKeys,
    /// The object counts as deleted.
    DeleteKeys,
    /// The keys grant access, so the index decides what is safe without the object. While an input is broken, only
    /// writes that take access away are made.
    FailClosed,
}

/// Describes how the commands show a reflector's keys.
pub struct Display {
    /// This function decodes a stored value for display.
    pub show: fn(&[u8]) -> Result<serde_json::Value, String>,
    pub columns: Columns,
    /// `-o wide` adds these columns. `-l` and `--node` look in the columns LABELS and NODE.
    pub wide_columns: Columns,
    /// If this is true, `ksr get` and `ksr watch` select the reflector by its resource's name as well as by its own
    /// name.
    pub shows_its_resource: bool,
}

/// Lists the column headings of `ksr get`, each with a path into the shown value. A path descends into every item of a
/// list. The step `?ready` keeps the items that are ready, and `!ready` keeps the others.
pub type Columns = &'static [(&'static str, &'static str)];

impl Resource {
    /// Describes a required resource whose objects are read from the whole cluster.
    pub fn all(target: Target) -> Self {
        Self { target, scopes: vec![Scope::default()], transform: None, is_optional: false }
    }
}

impl Reads {
    pub fn new(resources: Vec<Resource>) -> Self {
        Self { resources, coverage: Coverage::Selected, is_on_by_default: false }
    }
}

impl Storage {
    /// Describes the usual storage: a built-in prefix, with keys that are named for their objects.
    pub fn new(prefix: String, layout: Layout, cluster_prefix: ClusterPrefix, markers: Option<String>) -> Self {
        Self {
            prefix,
            prefix_kind: PrefixKind::BuiltIn,
            layout,
            origin: KeyOrigin::ByName,
            on_error: ErrorPolicy::KeepKeys,
            canonical: None,
            cluster_prefix,
            markers,
            hooks: Hooks::default(),
        }
    }

    /// Returns the prefix of the owner records, if there are any. All reflectors that share a prefix also share the
    /// prefix of their records.
    pub fn records(&self) -> Option<&str> {
        match &self.origin {
            KeyOrigin::Recorded(prefix) | KeyOrigin::Shared(Sharer { folder: prefix, .. }) => Some(prefix),
            KeyOrigin::ByName | KeyOrigin::Derived => None,
        }
    }

    pub fn sharer(&self) -> Option<&Sharer> {
        if let KeyOrigin::Shared(sharer) = &self.origin { Some(sharer) } else { None }
    }

    /// Returns the prefix that the instance asks for in the election. Reflectors that share a prefix ask for different
    /// ones, so that they can lead at the same time.
    pub fn elected_prefix(&self) -> String {
        self.sharer().map_or_else(|| self.prefix.clone(), Sharer::elected_prefix)
    }

    /// Returns the name of the record that the object `id` produces `key`. With an empty `id`, it returns the
    /// prefix of all this reflector's records for the key.
    pub fn owner_record(&self, key: &[u8], id: &str) -> String {
        owner_record(&String::from_utf8_lossy(key), &[self.signature(), id].concat())
    }

    /// Returns the key and the object's id, unless the record belongs to another sharer.
    pub fn split_owner_record<'a>(&self, record: &'a str) -> Option<(&'a str, &'a str)> {
        let (key, owner) = split_owner_record(record)?;
        Some((key, owner.strip_prefix(self.signature())?))
    }

    fn signature(&self) -> &str {
        self.sharer().map_or("", |sharer| &sharer.signature)
    }
}

impl Reflector {
    pub fn on_by_default(mut self) -> Self {
        self.reads.is_on_by_default = true;
        self
    }

    pub fn with_wide_columns(mut self, wide_columns: Columns) -> Self {
        self.display.wide_columns = wide_columns;
        self
    }

    /// Returns the name without its schema.
    pub fn short_name(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(_, name)| name)
    }

    /// Returns the name that [`ClusterPrefix::status`] takes for this reflector, if it has markers.
    pub fn status_folder(&self) -> Option<&str> {
        self.storage.markers.as_ref().map(|_| self.name.strip_prefix("v1/").unwrap_or(&self.name))
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.reads.resources.iter().map(|resource| &resource.target)
    }

    pub fn target(&self) -> &Target {
        &self.reads.resources[0].target
    }

    /// Returns the prefix under which the leader records the resource versions that it has written from. Resource
    /// versions compare only within one resource, so each resource has a prefix of its own.
    pub fn progress_prefix(&self, resource: usize) -> String {
        let folder = match resource {
            0 => self.name.clone(),
            _ => format!("{}/{}", self.name, self.reads.resources[resource].target),
        };
        self.storage.cluster_prefix.progress(&folder)
    }
}

/// Returns each cluster prefix that the reflectors use, once.
pub fn cluster_prefixes(reflectors: &[Rc<Reflector>]) -> Vec<ClusterPrefix> {
    Vec::from_iter(BTreeSet::from_iter(reflectors.iter().map(|reflector| reflector.storage.cluster_prefix.clone())))
}
