//! What a reflector is: the resources that it reads, an index, and the keys that it owns.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::index::Index;
use super::shaper::Shaper;
use crate::config::OnError;
use crate::keyspace::{Canonical, ClusterPrefix, Layout, owner_record, split_owner_record};
use crate::sharing::Sharer;
use crate::source::{Scope, Target};

pub struct Reflector {
    /// Such as `v1/pods`.
    pub name: String,
    /// At least one. The commands know the reflector by the first.
    pub resources: Vec<Resource>,
    pub new_index: Box<dyn Fn() -> Box<dyn Index>>,

    /// Every key under it is this reflector's, unless it has a `sharer`.
    pub prefix: String,
    pub layout: Layout,
    pub canonical: Option<Canonical>,
    pub cluster_prefix: ClusterPrefix,
    /// Where its markers are, if its schema has them.
    pub markers: Option<String>,
    /// Where it records which object gives which key, if the keys do not say.
    pub owners: Option<String>,
    /// Set if it shares its prefix. Then `owners` has the records of all who do.
    pub sharer: Option<Sharer>,
    pub prefix_kind: PrefixKind,
    pub on_error: OnError,
    /// Its keys are the names of nodes, whose agents' keys go with them.
    pub cleans_up_nodes: bool,

    /// A kind that a release lacked must be off, because the roles that people have do not grant it.
    pub is_on_by_default: bool,
    /// Its `reflectorType` in `/stats`, and its field in `status/gauges`.
    pub contiv_stats: Option<(&'static str, &'static str)>,
    /// Decodes a stored value for people.
    pub show: fn(&[u8]) -> Result<serde_json::Value, String>,
    pub columns: Columns,
    /// `-o wide` adds these. `-l` and `--node` look in the columns LABELS and NODE.
    pub wide_columns: Columns,
}

pub struct Resource {
    pub target: Target,
    /// Each is an input: one list and one watch.
    pub scopes: Vec<Scope>,
    pub shaper: Option<Arc<Shaper>>,
}

/// What gives a reflector the right to its prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum PrefixKind {
    /// The prefix is part of a schema.
    BuiltIn,
    /// The operator chose it, so it must be claimed in etcd.
    Custom { adopt: bool },
}

/// The headings of `ksr get`, each with a path into the shown value; a path steps through lists.
/// The step `?ready` keeps what is ready, and `!ready` what is not.
pub type Columns = &'static [(&'static str, &'static str)];

impl Resource {
    /// The whole cluster's objects.
    pub fn all(target: Target) -> Self {
        Self { target, scopes: vec![Scope::default()], shaper: None }
    }
}

impl Reflector {
    pub fn on_by_default(self) -> Self {
        Self { is_on_by_default: true, ..self }
    }

    pub fn with_wide_columns(self, wide_columns: Columns) -> Self {
        Self { wide_columns, ..self }
    }

    /// What its instance asks for in the election. Those that share a prefix lead side by side.
    pub fn elected_prefix(&self) -> String {
        self.sharer.as_ref().map_or_else(|| self.prefix.clone(), Sharer::elected_prefix)
    }

    /// The name of its record that the object `id` gives `key`. With no `id`, how all such names start.
    pub fn owner_record(&self, key: &[u8], id: &str) -> String {
        owner_record(&String::from_utf8_lossy(key), &[self.signature(), id].concat())
    }

    /// The key and the object, if the record is its own.
    pub fn split_owner_record<'a>(&self, record: &'a str) -> Option<(&'a str, &'a str)> {
        let (key, owner) = split_owner_record(record)?;
        Some((key, owner.strip_prefix(self.signature())?))
    }

    fn signature(&self) -> &str {
        self.sharer.as_ref().map_or("", |sharer| &sharer.signature)
    }

    /// The name without its schema.
    pub fn short_name(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(_, name)| name)
    }

    /// What [`ClusterPrefix::status`] calls it, if it has markers.
    pub fn status_folder(&self) -> Option<&str> {
        self.markers.as_ref().map(|_| self.name.strip_prefix("v1/").unwrap_or(&self.name))
    }

    /// Its keys are made from several resources, so none belongs to one object.
    pub fn is_join(&self) -> bool {
        self.resources.len() > 1
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.resources.iter().map(|resource| &resource.target)
    }

    pub fn target(&self) -> &Target {
        &self.resources[0].target
    }

    /// Resource versions compare only within one resource, so each has a folder of its own.
    pub fn progress_prefix(&self, resource: usize) -> String {
        match resource {
            0 => self.cluster_prefix.progress(&self.name),
            _ => self.cluster_prefix.progress(&format!("{}/{}", self.name, self.resources[resource].target)),
        }
    }
}

/// The cluster prefixes that the reflectors have between them.
pub fn cluster_prefixes(reflectors: &[Rc<Reflector>]) -> Vec<ClusterPrefix> {
    let cluster_prefixes: BTreeSet<_> = reflectors.iter().map(|reflector| reflector.cluster_prefix.clone()).collect();
    cluster_prefixes.into_iter().collect()
}
