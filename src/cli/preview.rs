//! `ksr preview` prints the keys and values that the settings produce, for the objects in a file or in the cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::answer::Answer;
use super::manifest::{self, Manifest, fill_in_namespaces};
use super::naming;
use super::output::{self, Output, Table};
use super::survey::Survey;
use crate::config::Settings;
use crate::engine::Router;
use crate::reflector::Reflector;

#[derive(Args)]
pub struct Request {
    /// Only these, such as pods, svc, v1/pods, or a custom reflector's name [default: all]
    #[arg(value_name = "RESOURCE")]
    only: Vec<String>,
    /// Take the objects from this YAML or JSON file, or folder of them, and use no server; - is standard input
    #[arg(short, long = "filename", alias = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The namespace for objects in a file that have none; '' for a kind that has no namespaces [default: default]
    #[arg(short, long, requires = "files")]
    namespace: Option<String>,
    /// With false, what the API server would refuse in a file is only a warning
    #[arg(long, requires = "files", default_value_t = true, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    validate: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct PreviewItem {
    reflector: String,
    key: String,
    value: Value,
}

#[derive(Serialize)]
struct PreviewProblem {
    reflector: String,
    /// The kind is `not_stored`, `over_limit` or `conflict`.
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
    let mut items = Vec::new();
    let mut problems = Vec::new();
    for reconciler in &router.reconcilers {
        let Reflector { name, display, .. } = &*reconciler.reflector;
        for (key, value) in reconciler.objects.all_wanted() {
            let value = (display.show)(value).map_err(anyhow::Error::msg)?;
            items.push(PreviewItem { reflector: name.clone(), key: reconciler.full_key(key), value });
        }
        let problem = |kind, (object, reason)| PreviewProblem { reflector: name.clone(), kind, object, reason };
        problems.extend(
            reconciler.over_limit.all().map(|(object, excess)| problem("over_limit", (object, excess.to_string()))),
        );
        problems.extend(reconciler.not_stored().map(|found| problem("not_stored", found)));
        problems
            .extend(reconciler.conflicts().iter().map(|key| problem("conflict", reconciler.describe_conflict(key))));
        if reconciler.is_waiting() {
            output::note(&format!("{name}: the cluster does not serve {}", reconciler.reflector.target()));
        }
    }
    items.sort_by(|a, b| (&a.key, &a.reflector).cmp(&(&b.key, &b.reflector)));
    // If several reflectors produce the same key, the reflector whose name sorts first wins.
    items.dedup_by(|loser, winner| {
        if loser.key == winner.key && loser.value != winner.value {
            let reflector = loser.reflector.clone();
            let object = loser.key.clone();
            let reason = format!("it is also given by {}, whose name sorts first", winner.reflector);
            problems.push(PreviewProblem { reflector, kind: "conflict", object, reason });
        }
        loser.key == winner.key
    });
    let answer = problems.iter().all(|problem| problem.kind == "conflict").into();
    if request.output.is_json() {
        output::json(&json!({"items": items, "problems": problems}))?;
        return Ok(answer);
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match items[..] {
        [] => output::note("No object gives a key."),
        _ => Table::default()
            .print(&["KEY", "VALUE"], items.iter().map(|item| vec![item.key.clone(), text(&item.value)]))?,
    }
    for PreviewProblem { reflector, object, reason, .. } in problems {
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
    for manifest in &mut manifests {
        let is_selected =
            |manifest: &Manifest| router.inputs.selections.iter().any(|each| manifest.is_in(each).unwrap_or(true));
        match manifest.admit(request.validate) {
            Ok(warnings) => notes.extend(warnings),
            Err(error) if is_selected(manifest) => return Err(error),
            // An object that no reflector reads does not stop the others.
            Err(_) => {}
        }
    }
    let is_selected = manifest::list(&mut router, &manifests).with_context(|| settings.origin())?;
    for (manifest, _) in manifests.iter().zip(is_selected).filter(|(_, is_selected)| !is_selected) {
        notes.insert(format!("{} {} is left out by `namespaces` or a selector.", manifest.kind, manifest.id()));
    }
    notes.iter().for_each(|note| output::note(note));
    Ok(router)
}
