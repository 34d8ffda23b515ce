//! Defines the settings that choose which objects to reflect.

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess};

use crate::keyspace::is_dns_name;
use crate::source::Scope;

#[derive(Default, Deserialize)]
#[serde(try_from = "UncheckedNamespaces")]
pub struct Namespaces {
    /// An empty list includes all namespaces.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "`include:` or `exclude:`, with a list of namespaces")]
struct UncheckedNamespaces {
    include: Vec<String>,
    exclude: Vec<String>,
}

impl TryFrom<UncheckedNamespaces> for Namespaces {
    type Error = String;

    fn try_from(UncheckedNamespaces { mut include, exclude }: UncheckedNamespaces) -> Result<Self, String> {
        if let Some(bad) = include.iter().chain(&exclude).find(|name| !is_dns_name(name)) {
            return Err(format!("{bad:?} is not a namespace's name; list each in full, without patterns"));
        }
        if !include.is_empty() && !exclude.is_empty() {
            return Err("give include or exclude, not both".to_owned());
        }
        include.sort();
        include.dedup();
        Ok(Self { include, exclude })
    }
}

impl Namespaces {
    /// Returns one scope for each included namespace, so that a Role in each namespace is enough. With no `include`
    /// list, it returns one scope for the whole cluster.
    pub fn scopes(&self, label_selector: &str, field_selector: &str) -> Vec<Scope> {
        let scope = |namespace| Scope {
            namespace,
            excluded_namespaces: self.exclude.clone(),
            label_selector: label_selector.to_owned(),
            field_selector: field_selector.to_owned(),
        };
        if self.include.is_empty() {
            vec![scope(None)]
        } else {
            self.include.iter().cloned().map(Some).map(scope).collect()
        }
    }
}

/// The file gives a choice as `true`, as `false`, or as a map of selectors.
#[derive(Clone, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ResourceChoice {
    #[serde(skip)]
    pub enabled: bool,
    pub label_selector: String,
    pub field_selector: String,
}

impl ResourceChoice {
    pub fn has_selector(&self) -> bool {
        !self.label_selector.is_empty() || !self.field_selector.is_empty()
    }
}

impl Default for ResourceChoice {
    fn default() -> Self {
        Self { enabled: true, label_selector: String::new(), field_selector: String::new() }
    }
}

impl<'de> Deserialize<'de> for ResourceChoice {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = ResourceChoice;

            fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.write_str("true, false, or `label-selector:` and `field-selector:`")
            }

            fn visit_bool<E>(self, enabled: bool) -> Result<ResourceChoice, E> {
                Ok(ResourceChoice { enabled, ..ResourceChoice::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<ResourceChoice, A::Error> {
                ResourceChoice::deserialize(de::value::MapAccessDeserializer::new(fields))
            }
        }
        input.deserialize_any(Visitor)
    }
}
