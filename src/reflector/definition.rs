//! What a reflector is: the resources that it reads, an index, and the keys that it owns.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::index::Index;
use crate::keyspace::{Canonical, Home, Layout};
use crate::source::{Scope, Target};

pub struct Reflector {
    /// Such as `v1/pods`.
    pub name: String,
    /// At least one. The commands know the reflector by the first.
    pub resources: Vec<Resource>,
    pub new_index: Box<dyn Fn() -> Box<dyn Index>>,

    /// Every key under it is this reflector's.
    pub prefix: String,
    pub layout: Layout,
    pub canonical: Option<Canonical>,
    pub home: Home,
    /// Where its markers are, if its schema has them.
    pub markers: Option<String>,
    /// Where it records which object gives which key, if the keys do not say.
    pub owners: Option<String>,
    pub prefix_kind: PrefixKind,
    /// Its keys are the names of nodes, whose agents' keys go with them.
    pub cleans_up_nodes: bool,

    /// A kind that a release lacked must be off, because the roles that people have do not grant it.
    pub is_on_by_default: bool,
    /// Its `reflectorType` in `/stats`, and its field in `status/gauges`.
    pub contiv_stats: Option<(&'static str, &'static str)>,
    /// Decodes a stored value for people.
    pub show: fn(&[u8]) -> Result<serde_json::Value, String>,
    pub columns: Columns,
}

pub struct Resource {
    pub target: Target,
    /// Each is an input: one list and one watch.
    pub scopes: Vec<Scope>,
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
pub type Columns = &'static [(&'static str, &'static str)];

impl Resource {
    /// The whole cluster's objects.
    pub fn all(target: Target) -> Self {
        Self { target, scopes: vec![Scope::default()] }
    }
}

impl Reflector {
    pub fn on_by_default(self) -> Self {
        Self { is_on_by_default: true, ..self }
    }

    /// The name without its schema.
    pub fn short_name(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(_, name)| name)
    }

    pub fn target(&self) -> &Target {
        &self.resources[0].target
    }

    /// Resource versions compare only within one resource, so each has a folder of its own.
    pub fn progress_prefix(&self, resource: usize) -> String {
        match resource {
            0 => self.home.progress(&self.name),
            _ => self.home.progress(&format!("{}/{}", self.name, self.resources[resource].target)),
        }
    }
}

/// The homes that the reflectors have between them.
pub fn homes(reflectors: &[Rc<Reflector>]) -> Vec<Home> {
    let homes: BTreeSet<_> = reflectors.iter().map(|reflector| reflector.home.clone()).collect();
    homes.into_iter().collect()
}
