//! Selects keys with kubectl-style arguments and formats their values, for `ksr get` and `ksr watch`.

use std::rc::Rc;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::columns::{self, LABELS, NODE};
use super::naming;
use crate::config::Settings;
use crate::keyspace::Layout;
use crate::reflector::{Columns, Reflector};
use crate::selector::LabelSelector;
use crate::source::Target;

#[derive(Args)]
pub struct Query {
    /// Such as pods, svc, pod/web-0, or a custom reflector's name
    resource: String,
    /// One object's name; for a reflector with `entries`, the start of a key
    pub name: Option<String>,
    /// The namespace
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Look in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only objects with these labels, such as app=web
    #[arg(short = 'l', long)]
    selector: Option<LabelSelector>,
    /// Only what is on this node
    #[arg(long)]
    node: Option<String>,
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    pub output: ItemFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ItemFormat {
    Table,
    Wide,
    Json,
    Yaml,
    Name,
}

pub struct QueryView {
    pub reflector: Rc<Reflector>,
    pub query: Query,
}

pub struct DecodedItem {
    pub key: String,
    pub namespace: String,
    pub name: String,
    /// The value is `None` if the key was deleted.
    pub value: Option<Result<Value, String>>,
}

impl QueryView {
    pub fn new(settings: &Settings, reflectors: &[Rc<Reflector>], mut query: Query) -> Result<Self> {
        (query.resource, query.name) = naming::split_name(reflectors, &query.resource, query.name.as_deref())?;
        let reflector = naming::one(settings, reflectors, &query.resource)?;
        let filters = [(query.selector.is_some(), "-l", LABELS), (query.node.is_some(), "--node", NODE)];
        let view = Self { reflector, query };
        for (is_given, flag, heading) in filters {
            if is_given && view.path_of(heading).is_none() {
                bail!("{flag}: the values of {} have no {}; leave it out", view.reflector.name, heading.to_lowercase());
            }
        }
        Ok(view)
    }

    fn path_of(&self, heading: &str) -> Option<&'static str> {
        let mut all = self.reflector.display.columns.iter().chain(self.reflector.display.wide_columns);
        all.find(|(other, _)| *other == heading).map(|(_, path)| *path)
    }

    fn columns(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let wide: Columns =
            if self.query.output == ItemFormat::Wide { self.reflector.display.wide_columns } else { &[] };
        self.reflector.display.columns.iter().chain(wide).copied()
    }

    fn is_selected(&self, value: &Result<Value, String>) -> bool {
        let value = value.as_ref().unwrap_or(&Value::Null);
        let path = |heading| self.path_of(heading).unwrap_or_default();
        let Query { selector, node, .. } = &self.query;
        selector.as_ref().is_none_or(|selector| selector.matches(&columns::labels(value, path(LABELS))))
            && node.as_ref().is_none_or(|node| columns::find(value, path(NODE)).iter().any(|found| *found == node))
    }

    /// Returns the item's name as `-o name` prints it.
    pub fn name(&self, item: &DecodedItem) -> String {
        format!("{}/{}", self.reflector.short_name(), item.name)
    }

    /// Returns whether the keys contain a namespace. They do not if an expression computes them, or if the kind is
    /// cluster-scoped.
    fn has_namespaces(&self) -> bool {
        let is_cluster_scoped = matches!(self.reflector.target(), Target::BuiltIn(kind) if !kind.namespaced);
        self.reflector.storage.layout != Layout::Free && !is_cluster_scoped
    }

    fn shows_namespaces(&self) -> bool {
        self.query.all_namespaces && self.has_namespaces()
    }

    /// Returns the prefix to read, narrowed to one namespace if the query and the key layout allow that.
    pub fn prefix(&self) -> String {
        let one_namespace =
            matches!(self.reflector.target(), Target::BuiltIn(kind) if kind.namespaced) && !self.query.all_namespaces;
        match self.reflector.storage.layout {
            Layout::Plain if one_namespace => format!("{}{}/", self.reflector.storage.prefix, self.query.namespace),
            _ => self.reflector.storage.prefix.clone(),
        }
    }

    /// Decodes a key and its value. Returns `None` if the query does not select the key.
    pub fn item(&self, key: &[u8], value: Option<&[u8]>) -> Option<DecodedItem> {
        let key = String::from_utf8_lossy(key);
        let layout = self.reflector.storage.layout;
        let (namespace, name) = layout.split(key.strip_prefix(&self.reflector.storage.prefix)?);
        let is_named = |asked: &String| if layout == Layout::Free { name.starts_with(asked) } else { name == asked };
        let in_namespace = namespace.is_empty() || self.query.all_namespaces || namespace == self.query.namespace;
        if !in_namespace || !self.query.name.as_ref().is_none_or(is_named) {
            return None;
        }
        let value = value.map(self.reflector.display.show);
        let is_selected = value.as_ref().is_none_or(|value| self.is_selected(value));
        is_selected.then(|| DecodedItem { key: key.to_string(), namespace: namespace.into(), name: name.into(), value })
    }

    pub fn nothing_found(&self, all_keys: i64) -> String {
        let prefix = &self.reflector.storage.prefix;
        match all_keys {
            0 => format!("There are no keys under {prefix}. Are --schema and --cluster those of the reflector?"),
            keys if self.query.all_namespaces || !self.has_namespaces() => format!("None of the {keys} keys matches."),
            keys => format!("None of the {keys} keys matches in namespace {}; -A looks in all.", self.query.namespace),
        }
    }

    pub fn headings(&self) -> Vec<&'static str> {
        let name = if self.reflector.storage.layout == Layout::Free { "KEY" } else { "NAME" };
        let names = self.shows_namespaces().then_some("NAMESPACE").into_iter().chain([name]);
        names.chain(self.columns().map(|(heading, _)| heading)).collect()
    }

    /// Shortens a cell, unless the output is wide.
    pub fn fit(&self, cell: String) -> String {
        if self.query.output == ItemFormat::Wide { cell } else { columns::shorten(cell, columns::WIDTH) }
    }

    pub fn row(&self, item: &DecodedItem) -> Vec<String> {
        let mut row: Vec<_> = self.shows_namespaces().then(|| item.namespace.clone()).into_iter().collect();
        row.push(item.name.clone());
        match &item.value {
            Some(Ok(value)) => row.extend(self.columns().map(|column| self.fit(columns::cell(value, column)))),
            Some(Err(why)) => row.push(format!("undecodable: {why}")),
            None => {}
        }
        row
    }
}

impl DecodedItem {
    pub fn to_json(&self) -> Value {
        let mut json = json!({"key": self.key, "namespace": self.namespace, "name": self.name});
        match &self.value {
            Some(Ok(value)) => json["value"] = value.clone(),
            Some(Err(why)) => json["error"] = why.as_str().into(),
            None => {}
        }
        json
    }
}
