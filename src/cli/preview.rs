//! `ksr preview`: the keys and values that the settings give, for a file's objects or the cluster's.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::answer::Answer;
use super::manifest::{self, Manifest, OnObjection};
use super::naming;
use super::output::{self, Output, Table};
use super::survey::Survey;
use crate::config::{Schema, Settings};
use crate::engine::Router;
use crate::reflector::{Reflector, every_built_in};
use crate::source::{Event, Target};

#[derive(Args)]
pub struct Request {
    /// Only these, such as pods, svc, v1/pods, or a custom reflector's name [default: all]
    #[arg(value_name = "RESOURCE")]
    only: Vec<String>,
    /// Take the objects from this YAML or JSON file, or folder of them, and use no server; - is standard input
    #[arg(short, long = "filename", alias = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// For the objects in a file that name none; '' for a kind that has no namespaces [default: default]
    #[arg(short, long, requires = "files")]
    namespace: Option<String>,
    /// With false, what the API server would refuse in a file is only a warning
    #[arg(long, requires = "files", default_value_t = true, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    validate: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Entry {
    reflector: String,
    key: String,
    value: Value,
}

#[derive(Serialize)]
struct Problem {
    reflector: String,
    /// `not_stored` or `conflict`.
    kind: &'static str,
    object: String,
    reason: String,
}

pub async fn preview(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let reflectors = naming::choose(settings, reflectors, &request.only)?;
    let router = match request.files[..] {
        [] => Survey::new(settings, &reflectors).await?.finish(),
        _ => reflect_files(settings, &reflectors, &request)?,
    };
    let (mut entries, mut problems) = (Vec::new(), Vec::new());
    for reconciler in &router.reconcilers {
        let Reflector { name, display, .. } = &*reconciler.reflector;
        for (key, value) in reconciler.objects.all_wanted() {
            let value = (display.show)(value).map_err(anyhow::Error::msg)?;
            entries.push(Entry { reflector: name.clone(), key: reconciler.full_key(key), value });
        }
        let problem = |kind, (object, reason)| Problem { reflector: name.clone(), kind, object, reason };
        problems.extend(reconciler.not_stored().map(|found| problem("not_stored", found)));
        problems
            .extend(reconciler.conflicts().iter().map(|key| problem("conflict", reconciler.describe_conflict(key))));
        if reconciler.is_waiting() {
            output::note(&format!("{name}: the cluster does not serve {}", reconciler.reflector.target()));
        }
    }
    entries.sort_by(|a, b| (&a.key, &a.reflector).cmp(&(&b.key, &b.reflector)));
    // Of the entries that share a key, the first by name has it.
    entries.dedup_by(|loser, winner| {
        if loser.key == winner.key && loser.value != winner.value {
            let (reflector, object) = (loser.reflector.clone(), loser.key.clone());
            let reason = format!("it is also given by {}, whose name sorts first", winner.reflector);
            problems.push(Problem { reflector, kind: "conflict", object, reason });
        }
        loser.key == winner.key
    });
    let answer = problems.iter().all(|problem| problem.kind == "conflict").into();
    if request.output.is_json() {
        output::json(&json!({"items": entries, "problems": problems}))?;
        return Ok(answer);
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match entries[..] {
        [] => output::note("No object gives a key."),
        _ => Table::default()
            .print(&["KEY", "VALUE"], entries.iter().map(|entry| vec![entry.key.clone(), text(&entry.value)]))?,
    }
    for Problem { reflector, object, reason, .. } in problems {
        output::note(&format!("{reflector}: {object}: {reason}"));
    }
    Ok(answer)
}

fn reflect_files(settings: &Settings, reflectors: &[Rc<Reflector>], request: &Request) -> Result<Router> {
    let mut manifests = Vec::new();
    for path in &request.files {
        manifests.extend(manifest::read(path)?);
    }
    let mut notes = BTreeSet::new();
    manifests.retain(|manifest| {
        let is_read = reflectors.iter().flat_map(|reflector| reflector.targets()).any(|target| manifest.is_of(target));
        notes.extend((!is_read).then(|| format!("No reflector of these settings reads the kind {}.", manifest.kind)));
        is_read
    });
    for (index, manifest) in manifests.iter_mut().enumerate() {
        manifest.ensure_name(index + 1)?;
    }
    notes.extend(fill_in_namespaces(settings, &mut manifests, request.namespace.as_deref()));

    let mut router = Router::new(reflectors, settings.encoding);
    let on_objection = if request.validate { OnObjection::Fail } else { OnObjection::Warn };
    for manifest in &mut manifests {
        let is_selected =
            |manifest: &Manifest| router.inputs.selections.iter().any(|each| manifest.is_in(each).unwrap_or(true));
        match manifest.admit(on_objection) {
            Ok(warnings) => notes.extend(warnings),
            Err(error) if is_selected(manifest) => return Err(error),
            // An object that no reflector reads does not stop the others.
            Err(_) => {}
        }
    }
    let mut is_selected = vec![false; manifests.len()];
    for (input, selection) in router.inputs.ids().zip(&router.inputs.selections.clone()) {
        router.receive(input, &Event::Init(0));
        for (manifest, is_selected) in manifests.iter().zip(&mut is_selected) {
            if manifest.is_in(selection).with_context(|| settings.origin())? {
                router.receive(input, &Event::InitApply(manifest.item(&selection.target)));
                *is_selected = true;
            }
        }
        router.receive(input, &Event::InitDone);
    }
    for (manifest, _) in manifests.iter().zip(is_selected).filter(|(_, is_selected)| !is_selected) {
        notes.insert(format!("{} {} is left out by `namespaces` or a selector.", manifest.kind, manifest.id()));
    }
    notes.iter().for_each(|note| output::note(note));
    Ok(router)
}

/// Gives a note if that was a guess: with no server, only the built-in kinds are known to have namespaces or not.
fn fill_in_namespaces(settings: &Settings, manifests: &mut [Manifest], given: Option<&str>) -> Option<String> {
    let (built_in, mut note) = (every_built_in(Schema::V1, settings), None);
    for manifest in manifests {
        match built_in.iter().map(Reflector::target).find(|target| manifest.is_of(target)) {
            Some(Target::BuiltIn(kind)) if !kind.namespaced => {
                manifest.clear_namespace();
                continue;
            }
            _ if !manifest.namespace().is_empty() || given == Some("") => continue,
            None if given.is_none() => {
                note = Some(format!(
                    "Taking a {} to be in the namespace default. If the kind has none, pass -n ''.",
                    manifest.kind
                ));
            }
            _ => {}
        }
        manifest.set_namespace(given.unwrap_or("default"));
    }
    note
}
