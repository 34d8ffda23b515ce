//! What a reflector is.

use std::any::Any;

use serde_json::Value;

use crate::keyspace::{Home, Layout};
use crate::ledger::{Canonical, Entry};
use crate::source::{Scope, Target};

pub struct Reflector {
    /// Such as `v1/pods`.
    pub name: String,
    pub target: Target,
    /// One watch for each.
    pub scopes: Vec<Scope>,
    /// Every key under it is this reflector's.
    pub prefix: String,
    pub layout: Layout,
    pub home: Home,
    pub family: Family,
    pub convert: Convert,
    /// A kind that a release lacked must be off, because the roles that people have do not grant it.
    pub is_on_by_default: bool,
    pub canonical: Option<Canonical>,
    /// Decodes a stored value for people.
    pub show: fn(&[u8]) -> Result<Value, String>,
    pub columns: Columns,
}

pub type Convert = Box<dyn Fn(&dyn Any) -> Result<Converted, String>>;

/// The headings of `ksr get`, each with a path into the shown value; a path steps through lists.
pub type Columns = &'static [(&'static str, &'static str)];

pub enum Family {
    Contiv {
        /// Its `reflectorType` in `/stats`.
        stats_name: &'static str,
        /// Its field in `status/gauges`.
        gauge_field: &'static str,
        cleans_up_nodes: bool,
    },
    V1,
    Custom {
        adopt: bool,
    },
}

#[derive(Debug, Default)]
pub struct Converted {
    pub entries: Vec<Entry>,
    /// What the schema could not say.
    pub lost: Vec<&'static str>,
}

impl Reflector {
    pub fn on_by_default(self) -> Self {
        Self { is_on_by_default: true, ..self }
    }

    /// The name without its schema.
    pub fn short_name(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |(_, name)| name)
    }

    /// Where its sync markers are, if its schema has them.
    pub fn status_prefix(&self) -> Option<String> {
        let resource = match self.family {
            Family::Contiv { .. } => return None,
            Family::V1 => self.short_name(),
            Family::Custom { .. } => &self.name,
        };
        Some(self.home.status(resource))
    }

    /// Where it is recorded which object gives which key, if the keys do not say.
    pub fn owners_prefix(&self) -> Option<String> {
        (self.layout == Layout::Free).then(|| self.home.owners(&self.name))
    }

    pub fn progress_prefix(&self) -> String {
        self.home.progress(&self.name)
    }
}

/// The homes that the reflectors have between them.
pub fn homes<'a>(reflectors: impl IntoIterator<Item = &'a Reflector>) -> Vec<Home> {
    let homes: std::collections::BTreeSet<_> = reflectors.into_iter().map(|reflector| reflector.home.clone()).collect();
    homes.into_iter().collect()
}
