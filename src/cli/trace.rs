//! Traces one object from the API server through one reflector to its keys, for `ksr explain`.

use std::rc::Rc;

use anyhow::Result;
use serde::Serialize;

use super::survey::Survey;
use crate::config::Settings;
use crate::keyspace::{Key, Value, object_id};
use crate::reflector::{Changes, ErrorPolicy, KeyOrigin, NoKey, ObjectName, PrefixKind, Reflector, SourceObject};
use crate::source::{Api, Failure, Item, Scope, Served, list_once, resolve};
use crate::status::Excess;

/// A `Reason` says why an object has no key.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Off,
    NotServed,
    Namespace,
    NotInCluster,
    Selector,
    Filter,
    NoEntries,
    Error,
    OverLimit,
}

pub struct Trace {
    /// The ID is `namespace/name`, or `name` for an object without a namespace.
    pub id: String,
    /// If the object has no key, the error holds the reason and a description of it.
    pub keys: Result<Vec<(Key, Value)>, (Reason, String)>,
    pub excess: Option<Excess>,
}

pub async fn trace(
    settings: &Settings,
    api: &Api,
    reflector: &Rc<Reflector>,
    resource: usize,
    namespace: &str,
    name: &str,
) -> Result<Trace> {
    let served = match resolve(api, &reflector.reads.resources[resource].target).await {
        Err(failure @ Failure::NotServed(_)) => {
            let keys = Err((Reason::NotServed, failure.to_string()));
            return Ok(Trace { id: object_id(namespace, name), keys, excess: None });
        }
        outcome => outcome?,
    };
    let namespace = if served.namespaced { namespace } else { "" };
    let item = find(api, &served, &reflector.reads.resources[resource].scopes, namespace, name).await?;
    let id = object_id(namespace, name);
    let name = ObjectName { resource, id: id.as_str().into() };
    let is_derived = matches!(reflector.storage.origin, KeyOrigin::Derived);
    let is_custom = reflector.storage.prefix_kind != PrefixKind::BuiltIn;
    if (is_derived || is_custom) && item.as_ref().is_ok_and(|item| item.object.get().is_ok()) {
        // A join's keys, and whether an object fits the limits, depend on the other objects, so all must be listed.
        let router = Survey::new(settings, std::slice::from_ref(reflector)).await?.finish();
        let keys = router.reconcilers[0].values_of(&name);
        let excess = router.reconcilers[0].over_limit.get(served.target.plural(), &id);
        if !keys.is_empty() {
            return Ok(Trace { id, keys: Ok(keys), excess });
        } else if let Some(found) = excess {
            return Ok(Trace { id, keys: Err((Reason::OverLimit, format!("it is over a limit: {found}"))), excess });
        }
    }
    Ok(Trace { id, keys: item.and_then(|item| convert(settings, reflector, name, &item)), excess: None })
}

/// Fetches the object, or returns why the reflector does not see it. The API server evaluates each selector, as it does
/// for `ksr run`, and only the `list` permission is needed.
async fn find(
    api: &Api,
    served: &Served,
    scopes: &[Scope],
    namespace: &str,
    name: &str,
) -> Result<Result<Item, (Reason, String)>> {
    let Scope { excluded_namespaces, label_selector, field_selector, .. } = &scopes[0];
    let place = if served.target.is_namespaces() { name } else { namespace }.to_owned();
    if excluded_namespaces.contains(&place) {
        return Ok(Err((Reason::Namespace, format!("the namespace {place} is in `namespaces.exclude`"))));
    }
    if served.follows_namespaces()
        && !scopes.iter().any(|scope| scope.namespace.as_ref().is_none_or(|included| *included == place))
    {
        return Ok(Err((Reason::Namespace, format!("the namespace {place} is not in `namespaces.include`"))));
    }
    let escaped = name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
    let namespace = Some(namespace.to_owned()).filter(|namespace| !namespace.is_empty());
    let by_name = Scope { namespace, field_selector: format!("metadata.name={escaped}"), ..Scope::default() };
    let look = async |scope: &Scope| {
        list_once(api, served, scope).await.map(|items| items.into_iter().find(|item| item.name == name))
    };
    let Some(item) = look(&by_name).await? else {
        let place = by_name.namespace.map(|namespace| format!(" in the namespace {namespace}")).unwrap_or_default();
        return Ok(Err((Reason::NotInCluster, format!("it is not in the cluster{place}"))));
    };
    let with_labels = Scope { label_selector: label_selector.clone(), ..by_name.clone() };
    let with_fields =
        Scope { field_selector: format!("{},{field_selector}", by_name.field_selector), ..by_name.clone() };
    for (setting, selector, scope) in
        [("label-selector", label_selector, with_labels), ("field-selector", field_selector, with_fields)]
    {
        if !selector.is_empty() && look(&scope).await?.is_none() {
            return Ok(Err((Reason::Selector, format!("it does not match the {setting} `{selector}`"))));
        }
    }
    Ok(Ok(item))
}

fn convert(
    settings: &Settings,
    reflector: &Reflector,
    name: ObjectName,
    item: &Item,
) -> Result<Vec<(Key, Value)>, (Reason, String)> {
    let source_object = SourceObject { created: item.created, name };
    let mut changes = Changes::default();
    let outcome = match item.object.get() {
        Ok(object) => (reflector.new_index)().apply(&source_object, object, &mut changes),
        Err(why) => Err(format!("it cannot be decoded: {why}")),
    };
    match (outcome, changes.no_key) {
        (Err(why), _) if reflector.storage.on_error == ErrorPolicy::KeepKeys => {
            Err((Reason::Error, format!("{why} (any last good keys stay)")))
        }
        (Err(why), _) => Err((Reason::Error, why)),
        (_, Some(NoKey::Filter)) => {
            let entry = settings.custom.iter().find(|entry| entry.name == reflector.short_name());
            let filter: Vec<_> =
                entry.iter().flat_map(|entry| &entry.filter).flat_map(|filter| filter.lines()).map(str::trim).collect();
            Err((Reason::Filter, format!("the filter `{}` is false for it", filter.join(" "))))
        }
        (_, Some(NoKey::NoEntries)) => Err((Reason::NoEntries, "`entries` gives no key for it".to_owned())),
        (_, Some(NoKey::Rule(rule))) => Err((Reason::NoEntries, rule.to_owned())),
        (_, None) => Ok(changes.values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()),
    }
}
