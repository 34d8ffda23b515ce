//! `ksr explain` shows, for each reflector, the keys of one object and whether etcd has them, or why the object has no
//! key.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Table};
use super::survey::Survey;
use super::trace::{Reason, Trace, trace};
use super::{naming, status};
use crate::config::{Schema, Settings};
use crate::etcd::Connection;
use crate::keyspace::{Key, Value, is_dns_name, split_id};
use crate::reflector::{KeyOrigin, Reflector, every_built_in};
use crate::source::Api;
use crate::status::Excess;

#[derive(Args)]
pub struct Request {
    /// Such as pods, svc, pod/web-0, or a custom reflector's name
    resource: String,
    /// The object's name
    name: Option<String>,
    /// The namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Explanation {
    reflector: String,
    /// The reason is set if the object produces no key.
    reason: Option<Reason>,
    detail: String,
    keys: Vec<ExplainedKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    over_limit: Option<Excess>,
    #[serde(skip)]
    is_cluster_wide: bool,
}

#[derive(Serialize)]
struct ExplainedKey {
    key: String,
    state: KeyState,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum KeyState {
    Stored,
    Differs,
    Missing,
    Conflict,
    /// etcd has the key, but the object no longer produces it.
    LeftOver,
}

pub async fn explain(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let Request { namespace, output, .. } = &request;
    ensure!(is_dns_name(namespace), "-n: {namespace:?} is not a namespace's name");
    let built_in = |schemas: &[Schema]| {
        schemas.iter().flat_map(|schema| every_built_in(*schema, settings)).map(Rc::new).collect::<Vec<_>>()
    };
    let known = [reflectors, &built_in(&[Schema::V1, Schema::Contiv])].concat();
    let (resource, name) = naming::split_name(&known, &request.resource, request.name.as_deref())?;
    let name = name.with_context(|| format!("give the object's name too: `ksr explain {resource} NAME`"))?;

    let on = naming::matching(settings, reflectors, &resource);
    let mut off = naming::matching(settings, &built_in(&settings.schemas), &resource);
    off.retain(|off| on.iter().all(|on| on.name != off.name));
    let mut advice = "turn it on under `resources`";
    if on.is_empty() && off.is_empty() {
        off = naming::matching(settings, &known, &resource);
        advice = "add its schema to `schemas`";
        ensure!(!off.is_empty(), naming::unknown(reflectors, &resource));
    }

    let mut explanations = Vec::new();
    if let Some(first) = on.first() {
        let api = Api::new(settings.kubernetes.clone(), on.len()).await?;
        let connection = settings.etcd.connect(&first.storage.prefix).await?;
        for reflector in &on {
            let resource = naming::resource_meant(settings, reflector, &resource).unwrap_or(0);
            let trace = trace(settings, &api, reflector, resource, namespace, &name).await;
            let trace = trace.with_context(|| reflector.name.clone())?;
            explanations.push(compare(settings, &connection, reflector, trace).await?);
        }
    }
    for reflector in off {
        let reason = Some(Reason::Off);
        let detail = format!("the reflector is off; {advice}");
        let reflector = reflector.name.clone();
        explanations.push(Explanation {
            reflector,
            reason,
            detail,
            keys: Vec::new(),
            over_limit: None,
            is_cluster_wide: false,
        });
    }
    let mut keys = explanations.iter().flat_map(|explanation| &explanation.keys);
    let has_key = keys.any(|key| matches!(key.state, KeyState::Stored | KeyState::Differs));
    if output.is_json() {
        output::json(&json!({"has_key": has_key, "reflectors": explanations}))?;
    } else {
        Table::default().print(&["REFLECTOR", "STATE", "DETAIL"], explanations.iter().flat_map(Explanation::rows))?;
    }
    Ok(has_key.into())
}

async fn compare(
    settings: &Settings,
    connection: &Connection,
    reflector: &Rc<Reflector>,
    trace: Trace,
) -> Result<Explanation> {
    let (wanted, reason, detail) = match trace.keys {
        Ok(wanted) => (wanted, None, String::new()),
        Err((reason, detail)) => (Vec::new(), Some(reason), detail),
    };
    let full_key = |key: &[u8]| format!("{}{}", reflector.storage.prefix, String::from_utf8_lossy(key));
    let mut keys = Vec::new();
    for (key, value) in &wanted {
        let is_wanted_value = |stored: &[u8]| {
            stored == &**value || reflector.storage.canonical.and_then(|read| read(stored)).as_deref() == Some(value)
        };
        let state = match connection.get(full_key(key)).await? {
            Some(stored) if is_wanted_value(stored.value()) => KeyState::Stored,
            Some(_) => KeyState::Differs,
            None => KeyState::Missing,
        };
        keys.push(ExplainedKey { key: full_key(key), state, detail: String::new() });
    }
    if keys.iter().any(|key| key.state != KeyState::Stored) {
        find_causes(settings, connection, reflector, &wanted, &mut keys).await?;
    }
    let wanted: HashSet<&[u8]> = wanted.iter().map(|(key, _)| &**key).collect();
    for key in earlier_keys(connection, reflector, &trace.id).await? {
        if !wanted.contains(key.as_bytes()) && connection.get(full_key(key.as_bytes())).await?.is_some() {
            keys.push(ExplainedKey { key: full_key(key.as_bytes()), state: KeyState::LeftOver, detail: String::new() });
        }
    }
    let is_cluster_wide = !trace.id.contains('/');
    Ok(Explanation {
        reflector: reflector.name.clone(),
        reason,
        detail,
        keys,
        over_limit: trace.excess,
        is_cluster_wide,
    })
}

/// Fills in the cause for each key that is missing or differs. The cause is a conflict with another owner of the key if
/// there is one, and otherwise the status that the leader reports.
async fn find_causes(
    settings: &Settings,
    connection: &Connection,
    reflector: &Rc<Reflector>,
    wanted: &[(Key, Value)],
    keys: &mut [ExplainedKey],
) -> Result<()> {
    let mut surveyed = None;
    let can_conflict = match reflector.storage.origin {
        KeyOrigin::ByName => reflector.storage.layout.keys_can_clash(),
        KeyOrigin::Recorded(_) | KeyOrigin::Shared(_) => true,
        KeyOrigin::Derived => false,
    };
    if can_conflict {
        let mut survey = Survey::new(settings, std::slice::from_ref(reflector)).await?;
        survey.read_store(connection).await?;
        surveyed = survey.finish().reconcilers.pop();
    }
    let reports = status::reported(connection, &reflector.storage.cluster_prefix).await?;
    let leader = match reports.into_iter().find(|summary| summary.name == reflector.name) {
        None => "no leader reports on this reflector; is ksr running with these settings?".to_owned(),
        Some(summary) => format!(
            "the leader says: {}",
            summary.reason.unwrap_or(format!(
                "{}, {} keys pending, {} objects not stored",
                summary.state.name(),
                summary.pending_keys,
                summary.not_stored
            ))
        ),
    };
    for ((key, value), found) in wanted.iter().zip(keys).filter(|(_, found)| found.state != KeyState::Stored) {
        match surveyed.as_ref().and_then(|reconciler| reconciler.overruled(key, value)) {
            Some(why) => {
                found.state = KeyState::Conflict;
                found.detail = why;
            }
            None => found.detail = leader.clone(),
        }
    }
    Ok(())
}

/// Returns the keys that the object may have produced earlier. They come from the owner records if the reflector keeps
/// any, and otherwise from the object's name.
async fn earlier_keys(connection: &Connection, reflector: &Reflector, id: &str) -> Result<Vec<String>> {
    let Some(folder) = reflector.storage.records() else {
        let (namespace, name) = split_id(id);
        return Ok(Vec::from_iter(reflector.storage.layout.key(namespace, name)));
    };
    let mut pages = connection.pages(folder, 0);
    let mut keys = Vec::new();
    while let Some(page) = pages.next().await? {
        let records =
            page.iter().filter_map(|kv| reflector.storage.split_owner_record(&kv.key_str().ok()?[folder.len()..]));
        keys.extend(records.filter(|(_, object)| *object == id).map(|(key, _)| key.to_owned()));
    }
    Ok(keys)
}

impl Explanation {
    fn rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::from_iter(self.reason.map(|_| ("no key", self.detail.clone())));
        let refused = self.over_limit.filter(|_| self.reason.is_none());
        let effect = if self.is_cluster_wide { "a rule fails closed" } else { "it allows nothing" };
        rows.extend(refused.map(|excess| ("over a limit", format!("{effect}: {excess}"))));
        for ExplainedKey { key, state, detail } in &self.keys {
            rows.push(match state {
                KeyState::Stored => ("stored", key.clone()),
                KeyState::Differs => ("differs", format!("{key} has another value; {detail}")),
                KeyState::Missing => ("missing", format!("{key} is not in etcd; {detail}")),
                KeyState::Conflict => ("conflict", detail.clone()),
                KeyState::LeftOver => ("left over", format!("{key} is still in etcd")),
            });
        }
        rows.into_iter().map(|(state, detail)| vec![self.reflector.clone(), state.to_owned(), detail]).collect()
    }
}
