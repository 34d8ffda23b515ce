//! `ksr diff`: fills the ledgers as `ksr run` would, and prints the difference instead of writing it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::answer::Answer;
use super::output::{self, Output, Progress, Table};
use crate::config::Settings;
use crate::engine::{Feeds, Folder, Reflection, Reflections};
use crate::etcd::{self, Connection, Observation};
use crate::ledger::Stage;
use crate::reflector::Reflector;
use crate::source::{Api, Identity, Source};

/// Changes that are on their way to etcd are no difference, so one is looked at again after this long.
const SETTLE: Duration = Duration::from_secs(1);
const UNDECODABLE: &str = "undecodable: ";

#[derive(Serialize)]
struct Difference {
    /// `missing`, `stale` or `differs`.
    kind: &'static str,
    reflector: String,
    key: String,
    fields: Vec<Field>,
}

#[derive(Serialize)]
struct Field {
    path: String,
    cluster: Value,
    store: Value,
}

struct Sides {
    feeds: Feeds,
    reflections: Reflections,
    connection: Connection,
    progress: Progress,
}

pub async fn diff(settings: &Settings, reflectors: &[Rc<Reflector>], output: Output) -> Result<Answer> {
    let reflections = Reflections::new(reflectors, settings.encoding);
    let inputs = reflections.selections().len();
    let api = Rc::new(Api::new(settings.kubernetes.clone(), inputs).await?);
    let connection = settings.etcd.connect(&reflectors[0].prefix).await?;
    let identity = Identity::read(&api).await?;
    let feeds = Feeds::start(&Source::new(api, identity, inputs), reflections.selections());
    let mut sides = Sides { feeds, reflections, connection, progress: Progress::new() };
    sides.follow(|reflection| reflection.is_listed() || reflection.is_waiting()).await?;
    let (mut keys, mut revision) = sides.compare().await?;
    if !keys.is_empty() {
        timeout(SETTLE, sides.follow(|_| false)).await.unwrap_or(Ok(()))?;
        let again = sides.compare().await?;
        (keys, revision) = (&keys & &again.0, again.1);
    }
    let differences = sides.describe(&keys, revision).await?;
    let Sides { reflections, progress, .. } = sides;
    drop(progress);

    let mut unchecked = Vec::new();
    for reflection in &reflections.all {
        let name = &reflection.reflector.name;
        unchecked
            .extend(reflection.not_stored().map(|(object, why)| format!("{name}: {object} is not compared: {why}")));
        unchecked
            .extend(reflection.is_waiting().then(|| format!("{name} is not compared: its resource is not served")));
    }
    if output.is_json() {
        output::json(&json!({"equal": differences.is_empty(), "differences": differences, "not_compared": unchecked}))?;
    } else {
        unchecked.iter().for_each(|line| output::note(line));
        print(&differences, reflections.all.iter().map(|reflection| reflection.objects.stored_count()).sum())?;
    }
    Ok(differences.is_empty().into())
}

impl Sides {
    /// Takes in the cluster's events until every reflector is `done`.
    async fn follow(&mut self, done: impl Fn(&Reflection) -> bool) -> Result<()> {
        while !self.reflections.all.iter().all(&done) {
            self.feeds.wait().await;
            self.feeds.drain().for_each(|(input, event)| self.reflections.hear(input, &event));
            self.reflections.relists.drain(..).for_each(|input| self.feeds.relist(input));
            self.reflections.review();
            let (all, inputs) = (&self.reflections.all, self.reflections.inputs());
            for reflection in all {
                if let Some(failure) = reflection.source_failure(inputs) {
                    bail!("{}: {failure}", reflection.reflector.name);
                }
            }
            let objects = || all.iter().map(|reflection| reflection.object_count(inputs)).sum::<usize>();
            self.progress.show(|| format!("reading the cluster: {} objects", objects()));
        }
        Ok(())
    }

    /// Reads etcd. Gives each differing key with its reflector's index, and the revision.
    async fn compare(&mut self) -> Result<(BTreeSet<(usize, Vec<u8>)>, i64)> {
        let (mut revision, mut read) = (0, 0);
        for (id, prefix) in self.reflections.folders().into_iter().filter(|(id, _)| id.folder != Folder::Markers) {
            let mut observe = async |observation| {
                if let Observation::Keys(keys) = &observation {
                    read += keys.len();
                    self.progress.show(|| format!("reading etcd: {read} keys"));
                }
                self.reflections.observe(id, &observation);
            };
            revision = etcd::read(&self.connection, &prefix, revision, &mut observe).await?;
        }
        self.reflections.review();
        let mut keys = BTreeSet::new();
        for (index, reflection) in self.reflections.all.iter().enumerate() {
            let pending = Stage::PENDING.into_iter().flat_map(|stage| reflection.objects.keys(stage));
            keys.extend(pending.map(|key| (index, key.to_vec())));
        }
        Ok((keys, revision))
    }

    async fn describe(&mut self, keys: &BTreeSet<(usize, Vec<u8>)>, revision: i64) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for (index, key) in keys {
            let reflection = &self.reflections.all[*index];
            let Reflector { name, prefix, show, .. } = &*reflection.reflector;
            self.progress.show(|| format!("comparing: {} of {} keys", differences.len(), keys.len()));
            let mut fields = Vec::new();
            let kind = match reflection.objects.wanted(key) {
                None => "stale",
                Some(_) if !reflection.objects.is_stored(key) => "missing",
                Some(wanted) => {
                    let stored = self.connection.get_at([prefix.as_bytes(), key].concat(), revision).await?;
                    let decoded = |value| show(value).unwrap_or_else(|why| format!("{UNDECODABLE}{why}").into());
                    differing_fields(
                        "",
                        &decoded(wanted),
                        &decoded(stored.as_ref().map_or(&[], |kv| kv.value())),
                        &mut fields,
                    );
                    "differs"
                }
            };
            differences.push(Difference { kind, reflector: name.clone(), key: reflection.full_key(key), fields });
        }
        differences.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(differences)
    }
}

fn differing_fields(path: &str, cluster: &Value, store: &Value, fields: &mut Vec<Field>) {
    match (cluster, store) {
        _ if cluster == store => {}
        (Value::Object(ours), Value::Object(theirs)) => {
            for name in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                differing_fields(&path, &cluster[name], &store[name], fields);
            }
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                differing_fields(&format!("{path}[{index}]"), ours, theirs, fields);
            }
        }
        _ => fields.push(Field { path: path.to_owned(), cluster: cluster.clone(), store: store.clone() }),
    }
}

fn print(differences: &[Difference], stored: usize) -> Result<()> {
    if differences.is_empty() {
        return Ok(output::line(&format!("etcd equals the cluster: {stored} keys."))?);
    }
    let brief = |value: &Value| match value.to_string() {
        _ if value.is_null() => "nothing".to_owned(),
        text if text.len() > 60 => format!("{}…", &text[..text.floor_char_boundary(59)]),
        text => text,
    };
    let field = |Field { path, cluster, store }: &Field| {
        if path.is_empty() && cluster.is_object() && store.as_str().is_some_and(|text| text.starts_with(UNDECODABLE)) {
            return "the stored value cannot be decoded".to_owned();
        }
        format!("{}: {} should be {}", if path.is_empty() { "the value" } else { path }, brief(store), brief(cluster))
    };
    let row = |difference: &Difference| {
        let fields: Vec<_> = difference.fields.iter().map(field).collect();
        let detail = if difference.kind == "differs" && fields.is_empty() {
            "only the encoding".to_owned()
        } else {
            fields.join("; ")
        };
        vec![difference.kind.to_owned(), difference.key.clone(), detail]
    };
    Table::default().print(&["STATE", "KEY", "FIELDS"], differences.iter().map(row))?;
    let count = |kind| differences.iter().filter(|difference| difference.kind == kind).count();
    Ok(output::print(&format!(
        "\n{} missing, {} stale, {} differing.\n",
        count("missing"),
        count("stale"),
        count("differs")
    ))?)
}
