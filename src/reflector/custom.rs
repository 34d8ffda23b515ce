//! Reflectors that the configuration defines: any resource, as JSON or as CEL expressions shape it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use cel::objects::Key;
use cel::{Context, Env, ExecutionError, Program, extensions};
use serde_json::Value;

use super::definition::{PrefixKind, Reflector, Resource};
use super::fields::{downcast, to_json};
use super::per_object::{Converted, Entry, per_object};
use crate::config::{CustomEntry, Settings};
use crate::keyspace::{Layout, REGISTRY, contiv, is_dns_name, overlap, v1_folder};
use crate::source::Target;

const MAX_KEYS_PER_OBJECT: usize = 256;
const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 1 << 20;

/// `others` are the reflectors chosen so far.
pub fn reflector(entry: &CustomEntry, settings: &Settings, others: &[Reflector]) -> Result<Reflector> {
    let name = format!("custom/{}", entry.name);
    ensure!(is_dns_name(&entry.name), "name: use lower-case letters, digits, '-' and '.'");
    ensure!(others.iter().all(|other| other.name != name), "name: an earlier entry has it; choose another");
    check_prefix(&entry.prefix, settings, others).map_err(|why| anyhow!("prefix: {:?} {why}", entry.prefix))?;
    let shaper = Shaper::new(entry)?;
    let layout = if entry.entries.is_some() { Layout::Free } else { Layout::Plain };
    let namespaces = entry.namespaces.as_ref().unwrap_or(&settings.namespaces);
    let scopes = namespaces.scopes(&entry.label_selector, &entry.field_selector);
    Ok(Reflector {
        resources: vec![Resource { target: target(entry)?, scopes }],
        new_index: per_object(layout, move |object| {
            Ok(Converted { entries: shaper.entries(downcast(object)?)?, lost: Vec::new() })
        }),
        prefix: entry.prefix.clone(),
        layout,
        home: settings.home.clone(),
        markers: Some(settings.home.status(&name)),
        owners: (layout == Layout::Free).then(|| settings.home.owners(&name)),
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

pub fn check_prefix(prefix: &str, settings: &Settings, others: &[Reflector]) -> Result<(), String> {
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
        contiv::HOME.into(),
        contiv::GAUGES.into(),
    ]);
    let taken = others.iter().map(|other| (other.prefix.clone(), other.name.as_str()));
    match taken.chain(built_in.map(|taken| (taken, "ksr"))).find(|(taken, _)| overlap(taken, prefix)) {
        Some((taken, owner)) => Err(format!("overlaps {taken:?}, which belongs to {owner}; choose another")),
        None => Ok(()),
    }
}

/// etcd takes any bytes, but readers that treat keys as paths could be led out of the prefix.
fn check_key(key: &str) -> Result<(), String> {
    if key.len() > MAX_KEY_BYTES {
        Err(format!("is longer than {MAX_KEY_BYTES} bytes"))
    } else if key.split('/').any(|part| matches!(part, "" | "." | "..")) {
        Err("has a part that is empty, \".\" or \"..\"".to_owned())
    } else if key.contains(char::is_control) {
        Err("has a control character".to_owned())
    } else {
        Ok(())
    }
}

struct Shaper {
    env: Arc<Env>,
    filter: Option<Program>,
    entries: Option<Program>,
    /// CEL's errors can quote the object.
    hides_errors: bool,
}

impl Shaper {
    fn new(entry: &CustomEntry) -> Result<Self> {
        let mut env = Env::stdlib().with_optional_support(true);
        for extension in [extensions::strings, extensions::lists, extensions::math, extensions::encoders] {
            env.add_extension(extension)?;
        }
        let compile = |field, source: &Option<String>| {
            let Some(source) = source else { return Ok(None) };
            match env.compile(source) {
                Ok(program) => Ok(Some(program)),
                Err(errors) => match errors.errors.first() {
                    Some(error) => {
                        bail!("{field}: line {}, column {}: {}; mend the CEL", error.pos.0, error.pos.1, error.msg)
                    }
                    None => bail!("{field}: it is not CEL"),
                },
            }
        };
        let (filter, entries) = (compile("filter", &entry.filter)?, compile("entries", &entry.entries)?);
        Ok(Self { env: Arc::new(env), filter, entries, hides_errors: is_secrets(entry) })
    }

    fn entries(&self, object: &Value) -> Result<Vec<Entry>, String> {
        // The interpreter runs on text that anyone who can create an object chooses.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.evaluate(object)));
        let outcome = outcome.unwrap_or_else(|_| Err("the CEL interpreter failed on it".to_owned()));
        outcome.map_err(|why| {
            if self.hides_errors { "it cannot be converted; why is hidden for a Secret".into() } else { why }
        })
    }

    fn evaluate(&self, object: &Value) -> Result<Vec<Entry>, String> {
        let mut context = Context::with_env(self.env.clone());
        if self.filter.is_some() || self.entries.is_some() {
            context.add_variable_from_value("object", to_cel(object));
        }
        let run = |field, program: &Program| program.execute(&context).map_err(|error| describe(field, &error));
        match self.filter.as_ref().map(|filter| run("filter", filter)).transpose()? {
            None | Some(cel::Value::Bool(true)) => {}
            Some(cel::Value::Bool(false)) => return Ok(Vec::new()),
            Some(other) => return Err(format!("filter gave a {}, not true or false", other.type_of())),
        }
        let Some(entries) = &self.entries else {
            let text = |field| object["metadata"][field].as_str().unwrap_or_default();
            return Ok(vec![entry(
                &Layout::Plain.key(text("namespace"), text("name")).unwrap_or_default(),
                to_json(object)?,
            )?]);
        };
        let maps = match run("entries", entries)? {
            cel::Value::List(maps) => maps.to_vec(),
            map => vec![map],
        };
        let mut all = std::collections::BTreeMap::new();
        for map in &maps {
            let cel::Value::Map(map) = map else { return Err(format!("entries gave a {}, not a map", map.type_of())) };
            for (key, value) in map.map.iter() {
                let Key::String(key) = key else { return Err("entries gave a key that is not a string".to_owned()) };
                all.insert(key.as_str(), value);
            }
        }
        if all.len() > MAX_KEYS_PER_OBJECT {
            return Err(format!("entries gave {} keys, and the limit is {MAX_KEYS_PER_OBJECT}", all.len()));
        }
        all.into_iter().map(|(key, value)| entry(key, to_bytes(value)?)).collect()
    }
}

fn entry(key: &str, value: Vec<u8>) -> Result<Entry, String> {
    check_key(key).map_err(|why| format!("the key {:?} {why}", shorten(key)))?;
    if value.len() > MAX_VALUE_BYTES {
        return Err(format!("the value of {key:?} has {} bytes, and the limit is {MAX_VALUE_BYTES}", value.len()));
    }
    Ok((key.to_owned(), value))
}

fn describe(field: &str, error: &ExecutionError) -> String {
    format!("{field}: {}", shorten(&error.to_string()))
}

fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

/// Whole numbers become CEL's `int`, as in Kubernetes, so that `object.spec.port + 1` works.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(value) => (*value).into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Into::into),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => cel::Value::List(Arc::new(items.iter().map(to_cel).collect())),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| (Key::from(name.clone()), to_cel(value)));
            cel::Value::Map(cel::objects::Map { map: Arc::new(fields.collect()) })
        }
    }
}

fn to_bytes(value: &cel::Value) -> Result<Vec<u8>, String> {
    if let cel::Value::String(text) = value {
        return Ok(text.as_bytes().to_vec());
    }
    let mut json = value.json().map_err(|_| format!("entries gave a {} that has no JSON form", value.type_of()))?;
    // CEL's maps have no order, and the same object must give the same bytes.
    json.sort_all_objects();
    to_json(&json)
}
