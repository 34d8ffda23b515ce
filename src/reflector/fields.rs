//! Reads the parts of an object that every schema needs.

use std::any::Any;
use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::source::slim;

pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T, String> {
    object.downcast_ref().ok_or_else(|| "the watch returned an object of another kind".to_owned())
}

/// Returns an optional part of an object, or an empty default if the part is absent.
pub fn part<T: Clone + Default>(part: &Option<T>) -> Cow<'_, T> {
    part.as_ref().map_or_else(Default::default, Cow::Borrowed)
}

pub fn to_json(value: &impl serde::Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::with_capacity(1000);
    serde_json::to_writer(&mut bytes, value).map_err(|error| error.to_string())?;
    Ok(bytes)
}

pub fn annotations<P: AsRef<str>>(metadata: &slim::Metadata, prefixes: &[P]) -> BTreeMap<String, String> {
    let allowed = |key: &str| prefixes.iter().any(|prefix| key.starts_with(prefix.as_ref()));
    metadata
        .annotations
        .iter()
        .filter(|(key, _)| allowed(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// Kubernetes uses this timeout when a service with ClientIP affinity does not set one.
const DEFAULT_AFFINITY_SECONDS: i32 = 10800;

pub fn affinity_seconds(spec: &slim::service::Spec) -> u32 {
    let given = spec.session_affinity_config.and_then(|config| config.client_ip?.timeout_seconds);
    if spec.session_affinity == "ClientIP" { given.unwrap_or(DEFAULT_AFFINITY_SECONDS) as u32 } else { 0 }
}

impl slim::IntOrString {
    pub fn name(&self) -> Option<&String> {
        (self.r#type == 1).then_some(&self.str_val)
    }
}
