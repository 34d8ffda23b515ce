//! Describes the resources that ksr can watch, and builds their URLs.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};

use prost::{DecodeError, Message, Name};
use serde::de::DeserializeOwned;

use super::event::Object;
use super::{repair, slim};

/// Describes a kind that ksr has a slim type for.
#[derive(Debug)]
pub struct BuiltIn {
    pub group: &'static str,
    pub plural: &'static str,
    /// kubectl also accepts these names for the resource.
    pub aliases: &'static [&'static str],
    pub namespaced: bool,
    /// An optional resource is not served by older clusters.
    pub optional: bool,
    pub(super) decode: fn(&[u8]) -> Result<Object, DecodeError>,
    /// Decodes an object that comes from a file. The JSON must have no nulls.
    pub from_json: fn(&[u8]) -> serde_json::Result<Object>,
}

impl BuiltIn {
    pub const fn namespaced<S: Slim>(group: &'static str, plural: &'static str, aliases: &'static [&str]) -> Self {
        let decode = |bytes: &[u8]| Ok(Box::new(repair::decode::<S>(bytes)?) as _);
        let from_json = |bytes: &[u8]| Ok(Box::new(serde_json::from_slice::<S>(bytes)?) as _);
        Self { group, plural, aliases, namespaced: true, optional: false, decode, from_json }
    }

    pub const fn cluster_scoped<S: Slim>(group: &'static str, plural: &'static str, aliases: &'static [&str]) -> Self {
        Self { namespaced: false, ..Self::namespaced::<S>(group, plural, aliases) }
    }

    pub const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }
}

impl PartialEq for BuiltIn {
    fn eq(&self, other: &Self) -> bool {
        self.plural == other.plural
    }
}

impl Eq for BuiltIn {}

impl Hash for BuiltIn {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.plural.hash(state);
    }
}

pub trait Slim: Any + Message + Name + Default + DeserializeOwned {
    const RESOURCE: &'static BuiltIn;

    fn metadata(&self) -> Option<&slim::Metadata>;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    BuiltIn(&'static BuiltIn),
    /// The resource is found through discovery, at `version` or else at the group's preferred version.
    Named {
        group: String,
        plural: String,
        version: Option<String>,
    },
}

impl Target {
    pub fn group(&self) -> &str {
        match self {
            Self::BuiltIn(kind) => kind.group,
            Self::Named { group, .. } => group,
        }
    }

    pub fn is_namespaces(&self) -> bool {
        (self.group(), self.plural()) == ("", "namespaces")
    }

    pub(super) fn api_version(&self, version: &str) -> String {
        match self.group() {
            "" => version.to_owned(),
            group => format!("{group}/{version}"),
        }
    }

    pub fn plural(&self) -> &str {
        match self {
            Self::BuiltIn(kind) => kind.plural,
            Self::Named { plural, .. } => plural,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.group() {
            "" => write!(out, "{}", self.plural()),
            group => write!(out, "{}.{group}", self.plural()),
        }
    }
}

/// Selects the objects that one watch asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    /// `None` selects all namespaces.
    pub namespace: Option<String>,
    pub excluded_namespaces: Vec<String>,
    pub label_selector: String,
    pub field_selector: String,
}

/// Describes a resource as the cluster serves it.
#[derive(Clone, Debug, PartialEq)]
pub struct Served {
    pub target: Target,
    /// The API version is `v1` or `<group>/<version>`.
    pub api_version: String,
    pub kind: String,
    pub namespaced: bool,
}

impl Served {
    fn path(&self, scope: &Scope) -> String {
        let base = version_path(&self.api_version);
        match &scope.namespace {
            Some(namespace) if self.namespaced => format!("{base}/namespaces/{namespace}/{}", self.target.plural()),
            _ => format!("{base}/{}", self.target.plural()),
        }
    }

    /// Returns whether the namespace settings apply to this resource. They also apply to Namespace objects, which they
    /// select by name.
    pub fn follows_namespaces(&self) -> bool {
        self.namespaced || self.target.is_namespaces()
    }

    pub fn url(&self, scope: &Scope, parameters: &[(&str, &str)]) -> String {
        let mut fields = vec![scope.field_selector.clone()];
        if self.follows_namespaces() {
            let field = if self.namespaced { "metadata.namespace" } else { "metadata.name" };
            fields.extend(scope.excluded_namespaces.iter().map(|name| format!("{field}!={name}")));
            fields.extend(scope.namespace.iter().filter(|_| !self.namespaced).map(|name| format!("{field}={name}")));
        }
        fields.retain(|field| !field.is_empty());
        let fields = fields.join(",");
        let selectors = [("labelSelector", scope.label_selector.as_str()), ("fieldSelector", &fields)];
        let given = parameters.iter().chain(&selectors).filter(|(_, value)| !value.is_empty());
        format!("{}?{}", self.path(scope), form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
    }
}

pub(super) fn version_path(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}
