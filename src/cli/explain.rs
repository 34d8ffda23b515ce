//! `ksr explain`: for each reflector, the keys of one object and whether etcd has them, or why it has none.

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
    /// Set if the object gives no key.
    reason: Option<Reason>,
    detail: String,
    keys: Vec<KeyState>,
}

#[derive(Serialize)]
struct KeyState {
    key: String,
    state: State,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Stored,
    Differs,
    Missing,
    Conflict,
    /// etcd has it, and the object no longer gives it.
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
        (off, advice) = (naming::matching(settings, &known, &resource), "add its schema to `schemas`");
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
        let (reason, detail) = (Some(Reason::Off), format!("the reflector is off; {advice}"));
        explanations.push(Explanation { reflector: reflector.name.clone(), reason, detail, keys: Vec::new() });
    }
    let mut keys = explanations.iter().flat_map(|explanation| &explanation.keys);
    let has_key = keys.any(|key| matches!(key.state, State::Stored | State::Differs));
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
    let (given, reason, detail) = match trace.keys {
        Ok(given) => (given, None, String::new()),
        Err((reason, detail)) => (Vec::new(), Some(reason), detail),
    };
    let full_key = |key: &[u8]| format!("{}{}", reflector.storage.prefix, String::from_utf8_lossy(key));
    let mut keys = Vec::new();
    for (key, value) in &given {
        let is_it = |stored: &[u8]| {
            stored == &**value || reflector.storage.canonical.and_then(|read| read(stored)).as_deref() == Some(value)
        };
        let state = match connection.get(full_key(key)).await? {
            Some(stored) if is_it(stored.value()) => State::Stored,
            Some(_) => State::Differs,
            None => State::Missing,
        };
        keys.push(KeyState { key: full_key(key), state, detail: String::new() });
    }
    if keys.iter().any(|key| key.state != State::Stored) {
        find_causes(settings, connection, reflector, &given, &mut keys).await?;
    }
    let given: HashSet<&[u8]> = given.iter().map(|(key, _)| &**key).collect();
    for key in earlier_keys(connection, reflector, &trace.id).await? {
        if !given.contains(key.as_bytes()) && connection.get(full_key(key.as_bytes())).await?.is_some() {
            keys.push(KeyState { key: full_key(key.as_bytes()), state: State::LeftOver, detail: String::new() });
        }
    }
    Ok(Explanation { reflector: reflector.name.clone(), reason, detail, keys })
}

/// Says of each key that is not right whether somebody else has it, or else how the leader stands.
async fn find_causes(
    settings: &Settings,
    connection: &Connection,
    reflector: &Rc<Reflector>,
    given: &[(Key, Value)],
    keys: &mut [KeyState],
) -> Result<()> {
    let mut everything = None;
    let can_conflict = match reflector.storage.origin {
        KeyOrigin::ByName => reflector.storage.layout.keys_can_clash(),
        KeyOrigin::Recorded(_) | KeyOrigin::Shared(_) => true,
        KeyOrigin::Derived => false,
    };
    if can_conflict {
        let mut survey = Survey::new(settings, std::slice::from_ref(reflector)).await?;
        survey.read_store(connection).await?;
        everything = survey.finish().reconcilers.pop();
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
    for ((key, value), found) in given.iter().zip(keys).filter(|(_, found)| found.state != State::Stored) {
        match everything.as_ref().and_then(|reconciler| reconciler.overruled(key, value)) {
            Some(why) => (found.state, found.detail) = (State::Conflict, why),
            None => found.detail = leader.clone(),
        }
    }
    Ok(())
}

/// The keys that its name or the owner records lead to.
async fn earlier_keys(connection: &Connection, reflector: &Reflector, id: &str) -> Result<Vec<String>> {
    let Some(folder) = reflector.storage.records() else {
        let (namespace, name) = split_id(id);
        return Ok(Vec::from_iter(reflector.storage.layout.key(namespace, name)));
    };
    let (mut pages, mut keys) = (connection.pages(folder, 0), Vec::new());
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
        for KeyState { key, state, detail } in &self.keys {
            rows.push(match state {
                State::Stored => ("stored", key.clone()),
                State::Differs => ("differs", format!("{key} has another value; {detail}")),
                State::Missing => ("missing", format!("{key} is not in etcd; {detail}")),
                State::Conflict => ("conflict", detail.clone()),
                State::LeftOver => ("left over", format!("{key} is still in etcd")),
            });
        }
        rows.into_iter().map(|(state, detail)| vec![self.reflector.clone(), state.to_owned(), detail]).collect()
    }
}
