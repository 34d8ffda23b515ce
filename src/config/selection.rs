//! Defines the settings that choose which objects to reflect.

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess};

use crate::keyspace::is_dns_name;
use crate::source::Scope;

#[derive(Default, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[serde(expecting = "`include:` or `exclude:`, with a list of namespaces")]
pub struct Namespaces {
    /// An empty list includes all namespaces.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl<'de> Deserialize<'de> for Namespaces {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // This calls the derived function, which `remote = "Self"` makes an inherent one.
        let Self { mut include, exclude } = Self::deserialize(input)?;
        if let Some(bad) = include.iter().chain(&exclude).find(|name| !is_dns_name(name)) {
            let why = format!("{bad:?} is not a namespace's name; list each in full, without patterns");
            return Err(de::Error::custom(why));
        }
        if !include.is_empty() && !exclude.is_empty() {
            return Err(de::Error::custom("give include or exclude, not both"));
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
            return vec![scope(None)];
        }
        self.include.iter().cloned().map(Some).map(scope).collect()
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
