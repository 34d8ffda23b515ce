//! Reflectors that the configuration defines: any resource, as JSON or as CEL expressions shape it.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::definition::{PrefixKind, Reflector, Resource};
use super::per_object::{Keys, per_object};
use super::shaper::{Shaper, check_key};
use crate::config::{CustomEntry, Settings};
use crate::keyspace::{Layout, REGISTRY, contiv, is_dns_name, overlap, v1_folder};
use crate::sharing::Sharer;
use crate::source::Target;

/// `others` are the reflectors chosen so far.
pub fn reflector(entry: &CustomEntry, settings: &Settings, others: &[Reflector]) -> Result<Reflector> {
    let name = format!("custom/{}", entry.name);
    ensure!(is_dns_name(&entry.name), "name: use lower-case letters, digits, '-' and '.'");
    ensure!(others.iter().all(|other| other.name != name), "name: an earlier entry has it; choose another");
    let is_partner = |other: &&Reflector| entry.shared && other.sharer.is_some() && other.prefix == entry.prefix;
    check_prefix(&entry.prefix, settings, others.iter().filter(|other| !is_partner(other)))
        .map_err(|why| anyhow!("prefix: {:?} {why}", entry.prefix))?;
    let shaper = Arc::new(Shaper::new(entry, settings.cluster_prefix.cluster(), is_secrets(entry))?);
    let layout = if entry.entries.is_some() { Layout::Free } else { Layout::Plain };
    let namespaces = entry.namespaces.as_ref().unwrap_or(&settings.namespaces);
    let scopes = namespaces.scopes(&entry.label_selector, &entry.field_selector);
    let sharer = entry.shared.then(|| Sharer::new(&settings.cluster_prefix, &entry.name, &entry.prefix));
    let owners = match &sharer {
        Some(sharer) => Some(sharer.folder.clone()),
        None => (layout == Layout::Free).then(|| settings.cluster_prefix.owners(&name)),
    };
    Ok(Reflector {
        resources: vec![Resource { target: target(entry)?, scopes, shaper: Some(shaper.clone()) }],
        new_index: per_object(if owners.is_some() { Keys::ByContents } else { layout.into() }, move |object| {
            shaper.result(object)
        }),
        prefix: entry.prefix.clone(),
        layout,
        cluster_prefix: settings.cluster_prefix.clone(),
        markers: Some(settings.cluster_prefix.status(&name)),
        owners,
        sharer,
        on_error: entry.on_error,
        prefix_kind: PrefixKind::Custom { adopt: entry.adopt },
        name,
        cleans_up_nodes: false,
        contiv_stats: None,
        is_on_by_default: true,
        canonical: None,
        show: |value| {
            let structured =
                serde_json::from_slice(value).ok().filter(|json: &Value| json.is_object() || json.is_array());
            Ok(structured.unwrap_or_else(|| String::from_utf8_lossy(value).into()))
        },
        columns: &[("VALUE", "")],
        wide_columns: if layout == Layout::Plain {
            &[("NODE", "spec.nodeName"), ("LABELS", "metadata.labels")]
        } else {
            &[]
        },
    })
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
    let built_in = super::contiv::reflectors().into_iter().map(|reflector| reflector.prefix).chain([
        v1_folder(&settings.root),
        contiv::CLUSTER_PREFIX.into(),
        contiv::GAUGES.into(),
    ]);
    let taken = others.into_iter().map(|other| (other.prefix.clone(), other.name.as_str()));
    match taken.chain(built_in.map(|taken| (taken, "ksr"))).find(|(taken, _)| overlap(taken, prefix)) {
        Some((taken, owner)) if taken == prefix && owner.starts_with("custom/") => {
            Err(format!("belongs to {owner}; choose another, or set `shared: true` on both"))
        }
        Some((taken, owner)) => Err(format!("overlaps {taken:?}, which belongs to {owner}; choose another")),
        None => Ok(()),
    }
}
