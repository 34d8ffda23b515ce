//! `ksr get` and `ksr watch`: decoded values from etcd, asked for as with kubectl.

use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::answer::Answer;
use super::output::{self, Output, Progress, Table};
use crate::client::follow::{Follower, Update};
use crate::config::Settings;
use crate::keyspace::Layout;
use crate::reflector::Reflector;
use crate::source::Target;
use crate::spelling::suggestion;

#[derive(Args)]
pub struct Query {
    /// Such as pods, svc, pod/web-0, or a custom reflector's name
    resource: String,
    /// One object's name; for a reflector with `entries`, the start of a key
    name: Option<String>,
    /// The namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Look in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: Output,
}

struct View {
    reflector: Rc<Reflector>,
    query: Query,
}

struct Item {
    key: String,
    namespace: String,
    name: String,
    /// `None` once deleted.
    value: Option<Result<Value, String>>,
}

pub async fn get(settings: &Settings, reflectors: &[Rc<Reflector>], query: Query) -> Result<Answer> {
    let view = View::new(reflectors, query)?;
    let connection = settings.etcd.connect(&view.reflector.prefix).await?;
    let (mut pages, mut items, mut progress) = (connection.pages(&view.prefix(), 0), Vec::new(), Progress::new());
    while let Some(page) = pages.next().await? {
        items.extend(page.iter().filter_map(|kv| view.item(kv.key(), Some(kv.value()))));
        progress.show(|| format!("reading etcd: {} keys", items.len()));
    }
    drop(progress);
    items.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    if view.query.output.is_json() {
        output::json(&json!({"items": items.iter().map(Item::to_json).collect::<Vec<_>>()}))?;
    } else if items.is_empty() {
        output::note(&view.nothing_found(connection.count(&view.reflector.prefix).await?));
    } else {
        Table::default().print(&view.headings(), items.iter().map(|item| view.row(item)))?;
    }
    Ok((view.query.name.is_none() || !items.is_empty()).into())
}

pub async fn watch(settings: &Settings, reflectors: &[Rc<Reflector>], query: Query) -> Result<Answer> {
    let view = View::new(reflectors, query)?;
    // A wrong address should be an error, not a wait.
    settings.etcd.connect(&view.reflector.prefix).await?;
    let (follower, mut updates) = Follower::new(settings.etcd.clone(), view.prefix(), view.reflector.markers.clone());
    tokio::spawn(follower.run());
    let (mut table, mut was_stale) = (Table::default(), false);
    while output::has_reader()
        && let Some(update) = updates.recv().await
    {
        let (mut headings, mut event) = (Vec::new(), "PUT");
        let items: Vec<_> = match update {
            Update::Snapshot(all) => {
                (headings, event) = ([vec!["EVENT"], view.headings()].concat(), "EXISTS");
                all.iter().filter_map(|(key, value)| view.item(key, Some(value))).collect()
            }
            Update::Put(key, value) => view.item(&key, Some(&value)).into_iter().collect(),
            Update::Delete(key) => {
                event = "DELETE";
                view.item(&key, None).into_iter().collect()
            }
            Update::Staleness(stale) => {
                if std::mem::replace(&mut was_stale, stale.is_some()) || was_stale {
                    output::note(
                        &stale.map_or("up to date again".to_owned(), |why| format!("may be out of date: {why}")),
                    );
                }
                continue;
            }
        };
        if view.query.output.is_json() {
            for mut line in items.iter().map(Item::to_json) {
                line["event"] = event.to_lowercase().into();
                output::json_line(&line)?;
            }
        } else {
            table.print(&headings, items.iter().map(|item| [vec![event.to_owned()], view.row(item)].concat()))?;
        }
    }
    Err(anyhow!("the watch has stopped"))
}

impl View {
    fn new(reflectors: &[Rc<Reflector>], mut query: Query) -> Result<Self> {
        let is_full_name = reflectors.iter().any(|reflector| reflector.name == query.resource);
        if let Some((resource, name)) = query.resource.clone().split_once('/').filter(|_| !is_full_name) {
            ensure!(query.name.is_none(), "give the name once: `{resource}/{name}` or `{resource} {name}`");
            (query.resource, query.name) = (resource.to_owned(), Some(name.to_owned()));
        }
        let asked = query.resource.to_lowercase();
        let answers_to = |reflector: &Rc<Reflector>| {
            let alias = |aliases: &[&str]| aliases.contains(&asked.as_str()) || reflector.target().to_string() == asked;
            let by_alias = matches!(reflector.target(), Target::BuiltIn(kind) if kind.plural == reflector.short_name() && alias(kind.aliases));
            by_alias || reflector.short_name() == asked || reflector.name == asked
        };
        // Where both schemas are written, v1 comes later and wins.
        let by_resource = || reflectors.iter().position(|reflector| reflector.target().to_string() == asked);
        let Some(index) = reflectors.iter().rposition(answers_to).or_else(by_resource) else {
            let mut known: Vec<_> = reflectors.iter().map(|reflector| reflector.short_name()).collect();
            known.sort_unstable();
            known.dedup();
            return Err(anyhow!("no reflector of these settings is called {asked:?}; {}", suggestion(&asked, &known)));
        };
        Ok(Self { reflector: reflectors[index].clone(), query })
    }

    /// The keys of an expression, and of objects without a namespace, say nothing of one.
    fn has_namespaces(&self) -> bool {
        let is_cluster_scoped = matches!(self.reflector.target(), Target::BuiltIn(kind) if !kind.namespaced);
        self.reflector.layout != Layout::Free && !is_cluster_scoped
    }

    fn shows_namespaces(&self) -> bool {
        self.query.all_namespaces && self.has_namespaces()
    }

    /// As little of the key space as holds the answer.
    fn prefix(&self) -> String {
        let one_namespace =
            matches!(self.reflector.target(), Target::BuiltIn(kind) if kind.namespaced) && !self.query.all_namespaces;
        match self.reflector.layout {
            Layout::Plain if one_namespace => format!("{}{}/", self.reflector.prefix, self.query.namespace),
            _ => self.reflector.prefix.clone(),
        }
    }

    fn item(&self, key: &[u8], value: Option<&[u8]>) -> Option<Item> {
        let key = String::from_utf8_lossy(key).into_owned();
        let (namespace, name) = self.reflector.layout.split(key.strip_prefix(&self.reflector.prefix)?);
        let is_named = |asked: &String| {
            if self.reflector.layout == Layout::Free { name.starts_with(asked) } else { name == asked }
        };
        let in_namespace = namespace.is_empty() || self.query.all_namespaces || namespace == self.query.namespace;
        (in_namespace && self.query.name.as_ref().is_none_or(is_named)).then(|| Item {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            value: value.map(self.reflector.show),
            key: key.clone(),
        })
    }

    fn nothing_found(&self, all_keys: i64) -> String {
        match all_keys {
            0 => format!(
                "There are no keys under {}. Are --schema and --cluster those of the reflector?",
                self.reflector.prefix
            ),
            keys if self.query.all_namespaces || !self.has_namespaces() => format!("None of the {keys} keys matches."),
            keys => format!("None of the {keys} keys matches in namespace {}; -A looks in all.", self.query.namespace),
        }
    }

    fn headings(&self) -> Vec<&'static str> {
        let name = if self.reflector.layout == Layout::Free { "KEY" } else { "NAME" };
        let names = self.shows_namespaces().then_some("NAMESPACE").into_iter().chain([name]);
        names.chain(self.reflector.columns.iter().map(|(heading, _)| *heading)).collect()
    }

    fn row(&self, item: &Item) -> Vec<String> {
        let mut row: Vec<_> = self.shows_namespaces().then(|| item.namespace.clone()).into_iter().collect();
        row.push(item.name.clone());
        match &item.value {
            Some(Ok(value)) => row.extend(self.reflector.columns.iter().map(|(_, path)| cell(value, path))),
            Some(Err(why)) => row.push(format!("undecodable: {why}")),
            None => {}
        }
        row
    }
}

impl Item {
    fn to_json(&self) -> Value {
        let mut json = json!({"key": self.key, "namespace": self.namespace, "name": self.name});
        match &self.value {
            Some(Ok(value)) => json["value"] = value.clone(),
            Some(Err(why)) => json["error"] = why.as_str().into(),
            None => {}
        }
        json
    }
}

fn cell(value: &Value, path: &str) -> String {
    const WIDTH: usize = 70;
    let mut found = vec![value];
    for step in path.split_terminator('.') {
        found = found.into_iter().flat_map(|value| items(&value[step])).collect();
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), |text| without_enum_prefix(text, path));
    match found.into_iter().filter(|value| !value.is_null()).map(text).collect::<Vec<_>>().join(",") {
        // proto3 JSON leaves out a flag that is false.
        text if text.is_empty() && path == "ready" => "false".to_owned(),
        text if text.is_empty() => "-".to_owned(),
        text if text.len() > WIDTH => format!("{}…", &text[..text.floor_char_boundary(WIDTH - 1)]),
        text => text,
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Under the heading PHASE, RUNNING reads better than PHASE_RUNNING.
fn without_enum_prefix(text: &str, path: &str) -> String {
    let prefixes = ["PHASE_", "TYPE_"].into_iter().filter(|_| !path.is_empty());
    prefixes.filter_map(|prefix| text.strip_prefix(prefix)).next().unwrap_or(text).to_owned()
}
