//! One object from a file, and what the API server would do with it.

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::defaults;
use super::validation::{self, without_nulls};
use crate::cli::naming::is_plural_of;
use crate::keyspace::{object_id, split_id};
use crate::selector::{self, LabelSelector};
use crate::source::{Item, Json, Selection, Target, Version};

/// A `Manifest` is one object from a file.
pub struct Manifest {
    pub(super) object: Value,
    pub api_version: String,
    pub kind: String,
    /// The origin names the file, the document and any list item that the object came from, for error messages.
    pub origin: String,
}

pub(super) fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

impl Manifest {
    /// Returns an object that has only a name.
    pub fn named(api_version: &str, kind: &str, id: &str) -> Self {
        let (namespace, name) = split_id(id);
        let object = json!({"metadata": {"namespace": namespace, "name": name}});
        Self { object, api_version: api_version.to_owned(), kind: kind.to_owned(), origin: String::new() }
    }

    pub fn is_core(&self, kind: &str) -> bool {
        self.kind == kind && self.api_version == "v1"
    }

    /// Fails unless the object has a `name` or a `generateName`. `number` replaces the random suffix of a generated
    /// name.
    pub fn ensure_name(&mut self, number: usize) -> Result<()> {
        let metadata = &self.object["metadata"];
        if text(&metadata["name"]).is_none() {
            let Some(start) = text(&metadata["generateName"]) else {
                bail!("{}: the {} has no name; give it `metadata.name`, as text", self.origin, self.kind);
            };
            self.object["metadata"]["name"] = format!("{start}{number:05}").into();
        }
        Ok(())
    }

    /// Validates the object and fills in its defaults, as the API server does on a create. Returns any warnings.
    /// If `is_strict` is false, what the API server would refuse is only a warning.
    pub fn admit(&mut self, is_strict: bool) -> Result<Vec<String>> {
        let metadata = &self.object["metadata"];
        // An object that was exported from an API server is trusted, because that server may be newer than ksr and know
        // more fields. A network policy is the exception: it is often exported and then edited, and an unknown field in
        // it changes which pods it selects.
        let is_from_server = text(&metadata["uid"]).is_some() && text(&metadata["resourceVersion"]).is_some();
        let is_trusted = is_from_server && !self.kind.ends_with("NetworkPolicy");
        let place = format!("{}: {} {}", self.origin, self.kind, self.name());
        let mut object = self.object.clone();
        defaults::before_validation(&self.kind, &mut object);
        let validated = validation::validate(&self.api_version, &self.kind, &mut object)
            .map_err(|why| anyhow!("{place}: {why}"))?;
        let Some(violations) = validated else { return Ok(Vec::new()) };
        if let Some(first) = violations.first().filter(|_| is_strict && !is_trusted) {
            bail!("{place}: {first}. If your API server takes it, pass --validate=false");
        }
        self.object = if is_from_server { object } else { without_nulls(object) };
        defaults::fill_in(&self.kind, &mut self.object);
        Ok(violations.iter().map(|violation| format!("warning: {place}: {violation}")).collect())
    }

    pub fn is_of(&self, target: &Target) -> bool {
        validation::group(&self.api_version) == target.group()
            && is_plural_of(target.plural(), &self.kind.to_lowercase())
    }

    pub(super) fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.object["metadata"]["namespace"].as_str().unwrap_or_default()
    }

    pub fn set_namespace(&mut self, namespace: &str) {
        self.object["metadata"]["namespace"] = namespace.into();
    }

    /// Removes the namespace, as the API server does for a cluster-scoped kind.
    pub fn clear_namespace(&mut self) {
        if let Some(metadata) = self.object["metadata"].as_object_mut() {
            metadata.remove("namespace");
        }
    }

    pub fn id(&self) -> String {
        object_id(self.namespace(), self.name())
    }

    pub fn is_in(&self, Selection { target, scope, is_first, .. }: &Selection) -> Result<bool> {
        let is_in_namespace = match if target.is_namespaces() { self.name() } else { self.namespace() } {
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
                let api_version = self.api_version.clone();
                let kind = self.kind.clone();
                Ok(Box::new(Json { bytes: self.object.to_string().into(), api_version, kind }) as _)
            }
        };
        let created =
            self.object["metadata"]["creationTimestamp"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
        Item {
            namespace: self.namespace().to_owned(),
            name: self.name().to_owned(),
            // An object that has not been created yet counts as the newest.
            created: created.map_or(i64::MAX, |time| crate::text::unix_millis(time) / 1000),
            version: Version::Number(0),
            object: object.into(),
        }
    }
}
