//! Turns one object into zero or more keys and values. There is no I/O here, and the same object
//! always gives the same bytes.
//!
//! ```text
//! Settings ──▶ registry.rs ──▶ Reflector: a resource, a prefix, and a function from contiv/, v1/ or custom.rs
//! ```

mod contiv;
mod custom;
mod registry;
mod v1;

use std::any::Any;

pub use custom::check_prefix as check_custom_prefix;
pub use registry::{contiv_prefixes, every_built_in, reflectors};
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

fn downcast<T: Any>(object: &dyn Any) -> Result<&T, String> {
    object.downcast_ref().ok_or_else(|| "the watch gave an object of another kind".to_owned())
}

/// A part of an object that is absent reads as an empty one.
fn part<T: Clone + Default>(part: &Option<T>) -> std::borrow::Cow<'_, T> {
    part.as_ref().map_or_else(Default::default, std::borrow::Cow::Borrowed)
}

fn to_json(value: &impl serde::Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::with_capacity(1000);
    serde_json::to_writer(&mut bytes, value).map_err(|error| error.to_string())?;
    Ok(bytes)
}

fn annotations<P: AsRef<str>>(
    metadata: &crate::source::slim::Metadata,
    prefixes: &[P],
) -> std::collections::BTreeMap<String, String> {
    let allowed = |key: &str| prefixes.iter().any(|prefix| key.starts_with(prefix.as_ref()));
    metadata
        .annotations
        .iter()
        .filter(|(key, _)| allowed(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// What Kubernetes takes when a service with ClientIP affinity names no timeout.
const DEFAULT_AFFINITY_SECONDS: i32 = 10800;

fn affinity_seconds(spec: &crate::source::slim::service::Spec) -> u32 {
    let given = spec.session_affinity_config.and_then(|config| config.client_ip?.timeout_seconds);
    if spec.session_affinity == "ClientIP" { given.unwrap_or(DEFAULT_AFFINITY_SECONDS) as u32 } else { 0 }
}

impl crate::source::slim::IntOrString {
    fn name(&self) -> Option<&String> {
        (self.r#type == 1).then_some(&self.str_val)
    }
}
