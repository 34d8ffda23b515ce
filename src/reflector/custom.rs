//! Builds the custom reflectors that the configuration defines. A custom reflector stores any resource, either as JSON
//! or in the form that its CEL expressions produce. With `dns-domain`, it stores DNS records.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::definition::{Columns, Display, ErrorPolicy, KeyOrigin, PrefixKind, Reads, Reflector, Resource, Storage};
use super::dns;
use super::index::NewIndex;
use super::limited_index::limited_index;
use super::per_object::{Keys, per_object};
use super::transform::{Transform, check_key};
use crate::config::{CustomEntry, Namespaces, OnError, Settings};
use crate::keyspace::{Layout, REGISTRY, contiv, is_dns_name, overlap, v1_folder};
use crate::sharing::Sharer;
use crate::source::Target;

/// Builds the reflector for `entry`. Its name and prefix must not conflict with `others`, the reflectors chosen so far.
pub fn reflector(entry: &CustomEntry, settings: &Settings, others: &[Reflector]) -> Result<Reflector> {
    let name = format!("custom/{}", entry.name);
    ensure!(is_dns_name(&entry.name), "name: use lower-case letters, digits, '-' and '.'");
    ensure!(others.iter().all(|other| other.name != name), "name: an earlier entry has it; choose another");
    let shares_prefix =
        |other: &&Reflector| entry.shared && other.storage.sharer().is_some() && other.storage.prefix == entry.prefix;
    check_prefix(&entry.prefix, settings, others.iter().filter(|other| !shares_prefix(other)))
        .map_err(|why| anyhow!("prefix: {:?} {why}", entry.prefix))?;
    let layout = if entry.entries.is_some() || entry.dns_domain.is_some() { Layout::Free } else { Layout::Plain };
    let namespaces = entry.namespaces.as_ref().unwrap_or(&settings.namespaces);
    let cluster_prefix = &settings.cluster_prefix;
    let (origin, keys) = match layout {
        _ if entry.shared => {
            (KeyOrigin::Shared(Sharer::new(cluster_prefix, &entry.name, &entry.prefix)), Keys::ByContents)
        }
        Layout::Free => (KeyOrigin::Recorded(cluster_prefix.owners(&name)), Keys::ByContents),
        _ => (KeyOrigin::ByName, layout.into()),
    };
    let (resources, new_index) = match &entry.dns_domain {
        Some(domain) => dns::define(entry, domain, cluster_prefix.cluster(), namespaces)?,
        None => define_transform(entry, keys, cluster_prefix.cluster(), namespaces)?,
    };
    let storage = Storage {
        origin,
        prefix_kind: PrefixKind::Custom { adopt: entry.adopt },
        on_error: if entry.on_error == OnError::Keep { ErrorPolicy::KeepKeys } else { ErrorPolicy::DeleteKeys },
        ..Storage::new(entry.prefix.clone(), layout, cluster_prefix.clone(), Some(cluster_prefix.status(&name)))
    };
    let wide_columns: Columns =
        if layout == Layout::Plain { &[("NODE", "spec.nodeName"), ("LABELS", "metadata.labels")] } else { &[] };
    let display = Display { show, columns: &[("VALUE", "")], wide_columns, shows_its_resource: true };
    Ok(Reflector { name, new_index, reads: Reads::new(resources), storage, display })
}

fn define_transform(
    entry: &CustomEntry,
    keys: Keys,
    cluster: &str,
    namespaces: &Namespaces,
) -> Result<(Vec<Resource>, NewIndex)> {
    let transform = Arc::new(Transform::new(entry, cluster, is_secrets(entry))?);
    let scopes = namespaces.scopes(&entry.label_selector, &entry.field_selector);
    let resource = Resource { scopes, transform: Some(transform.clone()), ..Resource::all(target(entry)?) };
    let converter = transform.clone();
    let inner = per_object(keys, move |object| converter.result(object).map(Cow::into_owned));
    let new_index = limited_index(entry, inner, move |object| {
        let converted = transform.result(object)?;
        Ok((!converted.entries.is_empty()).then_some(converted.size))
    });
    Ok((vec![resource], new_index))
}

fn show(value: &[u8]) -> Result<Value, String> {
    let structured = serde_json::from_slice(value).ok().filter(|json: &Value| json.is_object() || json.is_array());
    Ok(structured.unwrap_or_else(|| String::from_utf8_lossy(value).into()))
}

fn target(entry: &CustomEntry) -> Result<Target> {
    ensure!(
        is_dns_name(&entry.resource),
        "resource: write its plural name and group in lower case, as in widgets.example.com"
    );
    ensure!(entry.version.as_deref().is_none_or(is_dns_name), "version: write it alone, as in v1beta1");
    ensure!(
        !is_secrets(entry) || entry.allow_secrets,
        "resource: whoever can read etcd would see these Secrets; set `allow-secrets: true` if that is meant"
    );
    let (plural, group) = entry.resource.split_once('.').unwrap_or((&entry.resource, ""));
    Ok(Target::Named { group: group.to_owned(), plural: plural.to_owned(), version: entry.version.clone() })
}

fn is_secrets(entry: &CustomEntry) -> bool {
    entry.resource == "secrets"
}

pub fn check_prefix<'a>(
    prefix: &str,
    settings: &Settings,
    others: impl IntoIterator<Item = &'a Reflector>,
) -> Result<(), String> {
    if prefix.trim_matches('/').is_empty() {
        return Err("would own everything in etcd; name a folder, such as \"/widgets/\"".to_owned());
    }
    if prefix.trim_start_matches('/').split('/').next() == Some(REGISTRY.trim_matches('/')) {
        return Err("is where an API server keeps its own data; choose another".to_owned());
    }
    let Some(folder) = prefix.strip_suffix('/') else {
        return Err(format!("would also own look-alikes such as \"{prefix}2\"; end it with '/'"));
    };
    check_key(folder.strip_prefix('/').unwrap_or(folder))?;
    let built_in = super::contiv::reflectors().into_iter().map(|reflector| reflector.storage.prefix).chain([
        v1_folder(&settings.root),
        contiv::CLUSTER_PREFIX.into(),
        contiv::GAUGES.into(),
    ]);
    let taken = others.into_iter().map(|other| (other.storage.prefix.clone(), other.name.as_str()));
    match taken.chain(built_in.map(|taken| (taken, "ksr"))).find(|(taken, _)| overlap(taken, prefix)) {
        Some((taken, owner)) if taken == prefix && owner.starts_with("custom/") => {
            Err(format!("belongs to {owner}; choose another, or set `shared: true` on both"))
        }
        Some((taken, owner)) => Err(format!("overlaps {taken:?}, which belongs to {owner}; choose another")),
        None => Ok(()),
    }
}
