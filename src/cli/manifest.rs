//! Plays the API server's part for the objects in a file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::naming::is_plural_of;
use crate::config::read_documents;
use crate::keyspace::object_id;
use crate::selector::{self, LabelSelector};
use crate::source::{Item, Json, Selection, Target, Version};

/// One object of a file.
pub struct Manifest {
    object: Value,
    api_version: String,
    pub kind: String,
    pub name: String,
}

/// The objects of every document, and of every list among them.
pub fn read(path: &Path) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for (index, document) in read_documents(path)?.into_iter().enumerate() {
        add(document, &Value::Null, &mut manifests).with_context(|| format!("document {}", index + 1))?;
    }
    Ok(manifests)
}

/// The items of a list such as a PodList need not repeat its version and kind.
fn add(mut object: Value, list: &Value, manifests: &mut Vec<Manifest>) -> Result<()> {
    if object.is_null() {
        return Ok(());
    }
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let kind = text(&object["kind"]).or_else(|| text(&list["kind"].as_str()?.strip_suffix("List")?.into()));
    let (Some(kind), Some(api_version)) = (kind, text(&object["apiVersion"]).or_else(|| text(&list["apiVersion"])))
    else {
        bail!("it is not a Kubernetes object; give it `apiVersion` and `kind`");
    };
    if let Some(items) = object.get_mut("items").filter(|_| kind.ends_with("List")).map(Value::take) {
        let items = if let Value::Array(items) = items { items } else { Vec::new() };
        for (index, item) in items.into_iter().enumerate() {
            add(item, &object, manifests).with_context(|| format!("items[{index}]"))?;
        }
        return Ok(());
    }
    let name = text(&object["metadata"]["name"])
        .with_context(|| format!("the {kind} has no name; give it `metadata.name`"))?;
    manifests.push(Manifest { object, api_version, kind, name });
    Ok(())
}

impl Manifest {
    pub fn is_of(&self, target: &Target) -> bool {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        group == target.group() && is_plural_of(target.plural(), &self.kind.to_lowercase())
    }

    pub fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap_or_default()
    }

    pub fn set_namespace(&mut self, namespace: &str) {
        self.object["metadata"]["namespace"] = namespace.into();
    }

    pub fn id(&self) -> String {
        object_id(self.namespace(), &self.name)
    }

    pub fn is_in(&self, Selection { target, scope, is_first }: &Selection) -> Result<bool> {
        let is_in_namespace = match if target.is_namespaces() { &self.name } else { self.namespace() } {
            "" => *is_first,
            name => {
                scope.namespace.as_ref().is_none_or(|included| included == name)
                    && !scope.excluded_namespaces.iter().any(|excluded| excluded == name)
            }
        };
        if !self.is_of(target) || !is_in_namespace {
            return Ok(false);
        }
        let labels: LabelSelector = scope.label_selector.parse().map_err(|why| anyhow!("label-selector: {why}"))?;
        let has_fields = selector::fields_match(&scope.field_selector, &self.object)
            .map_err(|why| anyhow!("field-selector: {why}"))?;
        Ok(has_fields && labels.matches(&selector::labels(&self.object["metadata"]["labels"])))
    }

    pub fn item(&self, target: &Target) -> Item {
        let object = match target {
            Target::BuiltIn(kind) => (kind.from_json)(without_nulls(self.object.clone()).to_string().as_bytes())
                .map_err(|error| error.to_string()),
            Target::Named { .. } => {
                let (api_version, kind) = (self.api_version.clone(), self.kind.clone());
                Ok(Box::new(Json { bytes: self.object.to_string().into(), api_version, kind }) as _)
            }
        };
        let created =
            self.object["metadata"]["creationTimestamp"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
        Item {
            namespace: self.namespace().to_owned(),
            name: self.name.clone(),
            // One that has not been created yet is the youngest.
            created: created.map_or(i64::MAX, |time| crate::text::unix_millis(time) / 1000),
            version: Version::Number(0),
            object: object.into(),
        }
    }
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
