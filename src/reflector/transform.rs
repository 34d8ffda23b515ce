//! Runs a custom entry's CEL expressions on one object, and enforces the size limits on their result.

use std::any::Any;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::fields::downcast;
use super::index::NoKey;
use super::per_object::Converted;
use super::size_limits::Cost;
use crate::config::CustomEntry;
use crate::expression::{Budget, Fault, Program, Size, Value, read_object, write_json};
use crate::keyspace::{self, Layout};
use crate::source::{Converter, Json};

const MAX_KEYS: usize = 20_000;
const MAX_KEY_BYTES: usize = 1024;
/// This limit is below etcd's default limit on a request, and above the size of a full ConfigMap in base64.
const MAX_VALUE_BYTES: usize = 1500 << 10;
const MAX_RESULT_BYTES: usize = 8 << 20;
/// A result may be at most this many times as large as its object, plus [`FREE_BYTES`]. Results stay in memory and in
/// etcd, so a small object must not produce a large result.
const MAX_GROWTH: usize = 100;
const FREE_BYTES: usize = 64 << 10;
/// Each key of a result counts as this many bytes in addition to its text.
const BYTES_PER_KEY: usize = 256;
/// Each field or list item of the object counts as this many bytes in addition to its text.
const BYTES_PER_FIELD: usize = 16;

/// Toward the entry's limits, each key counts as this many bytes in addition to its text. That is the memory that the
/// index, the ledger and the owner record take for it.
const MEMORY_PER_KEY: usize = 512;
/// A result counts toward its namespace's limit only by what it has beyond these bytes, plus twice its object's size.
const USUAL_RESULT_BYTES: usize = 2048;

/// Holds the compiled `filter` and `entries` expressions of one custom entry.
pub struct Transform {
    name: String,
    cluster: String,
    filter: Option<Program>,
    entries: Option<Program>,
    /// This is true for Secrets, because CEL's error messages can quote the object.
    hides_errors: bool,
}

/// Holds one object's result from each transform that reads the object's input.
struct Shaped(Vec<(Arc<Transform>, Result<Converted, String>)>);

/// Returns a converter that runs the transforms on each object before the engine receives it.
pub fn converter(transforms: Vec<Arc<Transform>>) -> Converter {
    Arc::new(move |json| {
        let results: Vec<_> = transforms.iter().map(|transform| (transform.clone(), transform.shape(json))).collect();
        let entries = results.iter().flat_map(|(_, result)| result).flat_map(|converted| &converted.entries);
        let bytes = entries.map(|(key, value)| BYTES_PER_KEY + key.len() + value.len()).sum();
        (Box::new(Shaped(results)), bytes)
    })
}

impl Transform {
    pub fn new(entry: &CustomEntry, cluster: &str, hides_errors: bool) -> Result<Self> {
        let compile = |field, source: &Option<String>| {
            let program = source.as_ref().map(|source| Program::compile(source, &["object", "cluster"]));
            program.transpose().map_err(|why| anyhow!("{field}: {why}"))
        };
        let filter = compile("filter", &entry.filter)?;
        let entries = compile("entries", &entry.entries)?;
        Ok(Self { name: entry.name.clone(), cluster: cluster.to_owned(), filter, entries, hides_errors })
    }

    /// An entry that has expressions gets inputs of its own, so that no other entry's changes wait for them. This returns
    /// the name that sets those inputs apart.
    pub fn input_owner(&self) -> Option<String> {
        (self.filter.is_some() || self.entries.is_some()).then(|| self.name.clone())
    }

    /// Returns this transform's result for an object. If the object has not been through [`converter`], the result is
    /// computed here.
    pub fn result<'a>(&self, object: &'a dyn Any) -> Result<Cow<'a, Converted>, String> {
        let mut results = object.downcast_ref().into_iter().flat_map(|Shaped(results)| results);
        match results.find(|(transform, _)| transform.name == self.name) {
            Some((_, result)) => result.as_ref().map(Cow::Borrowed).map_err(String::clone),
            None => self.shape(downcast(object)?).map(Cow::Owned),
        }
    }

    fn shape(&self, json: &Json) -> Result<Converted, String> {
        // Panics are caught, because the CEL library runs on text that is chosen by anyone who can create an object.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.evaluate(json, &Budget::default())));
        match outcome.unwrap_or_else(|_| Err(Fault::new("a CEL function failed on it"))) {
            Err(_) if self.hides_errors => Err("it cannot be converted; why is hidden for a Secret".to_owned()),
            outcome => outcome.map_err(|Fault(why)| why),
        }
    }

    fn evaluate(&self, json: &Json, budget: &Budget) -> Result<Converted, Fault> {
        let object = read_object(&json.bytes, &json.api_version, &json.kind, budget)?;
        let variables = [object.clone(), Value::Str(&self.cluster)];
        let in_field = |field| move |Fault(why)| Fault(format!("{field}: {why}"));
        let verdict = self.filter.as_ref().map(|filter| filter.run(&variables, budget));
        match verdict.transpose().map_err(in_field("filter"))? {
            None | Some(Value::Bool(true)) => {}
            Some(Value::Bool(false)) => return Ok(Converted { no_key: Some(NoKey::Filter), ..Converted::default() }),
            Some(other) => return Err(Fault(format!("filter gave a {}, not true or false", other.type_name()))),
        }
        let Some(entries) = &self.entries else {
            let metadata = object.get(&Value::Str("metadata"), budget)?.unwrap_or(&Value::Null);
            let text = |field| Ok(metadata.get(&Value::Str(field), budget)?.and_then(Value::text).unwrap_or_default());
            let key = Layout::Plain.key(text("namespace")?, text("name")?).unwrap_or_default();
            return encode(BTreeMap::from([(&*key, &object)]), &object, budget);
        };
        let result = entries.run(&variables, budget).map_err(in_field("entries"))?;
        encode(merge(&result, budget)?, &object, budget)
    }
}

/// Collects the entries of `result`, which is a map or a list of maps. If two maps have the same key, the later map
/// wins.
fn merge<'v, 'a>(result: &'v Value<'a>, budget: &Budget) -> Result<BTreeMap<&'v str, &'v Value<'a>>, Fault> {
    let mut all = BTreeMap::new();
    for map in if let Value::List(maps) = result { maps } else { std::slice::from_ref(result) } {
        let Value::Map(map) = map else { return Err(Fault(format!("entries gave a {}, not a map", map.type_name()))) };
        for (key, value) in map.iter() {
            let key = key.text().ok_or_else(|| Fault::new("entries gave a key that is not a string"))?;
            budget.spend(10 + key.len() / 4)?;
            check_key(key).map_err(|why| bad_key(key, &why))?;
            all.insert(key, value);
            if all.len() > MAX_KEYS {
                return Err(Fault(format!("entries gave too many keys; the limit is {MAX_KEYS}")));
            }
        }
    }
    Ok(all)
}

fn encode(entries: BTreeMap<&str, &Value>, object: &Value, budget: &Budget) -> Result<Converted, Fault> {
    let mut converted = Converted { no_key: entries.is_empty().then_some(NoKey::NoEntries), ..Converted::default() };
    let mut values = HashSet::<keyspace::Value>::new();
    let mut total = 0;
    for (key, value) in entries {
        check_key(key).map_err(|why| bad_key(key, &why))?;
        let bytes: Option<keyspace::Value> = match value.printed() {
            Some(text) => (text.len() <= MAX_VALUE_BYTES).then(|| text.as_bytes().into()),
            None => write_json(value, MAX_VALUE_BYTES, budget)?.map(Into::into),
        };
        let bytes = bytes
            .ok_or_else(|| Fault(format!("the value of {key:?} is too large; the limit is {MAX_VALUE_BYTES} bytes")))?;
        total += key.len() + bytes.len();
        if total > MAX_RESULT_BYTES {
            return Err(Fault(format!(
                "its keys and values are too large together; the limit is {} MiB",
                MAX_RESULT_BYTES >> 20
            )));
        }
        // Equal values share their memory.
        let bytes = values.get(&bytes).cloned().unwrap_or(bytes);
        values.insert(bytes.clone());
        converted.entries.push((key.to_owned(), bytes));
    }
    let kept = total + BYTES_PER_KEY * converted.entries.len();
    let memory = total + MEMORY_PER_KEY * converted.entries.len();
    let mut object_bytes = 0;
    if memory > USUAL_RESULT_BYTES {
        // The object is measured by its contents, because the length of its JSON differs between a list and a watch.
        let mut size = Size::default();
        object.measure(&mut size, &Budget::default())?;
        object_bytes = size.bytes + BYTES_PER_FIELD * size.values;
    }
    if kept > FREE_BYTES + MAX_GROWTH * object_bytes {
        return Err(Fault(format!(
            "its keys and values are too large for it; the limit is {MAX_GROWTH} times its own size"
        )));
    }
    let growth = memory.saturating_sub(USUAL_RESULT_BYTES + 2 * object_bytes);
    // The limits on one object keep both numbers far below 4 GiB.
    converted.size = Cost { in_namespace: growth as u32, in_total: memory as u32 };
    Ok(converted)
}

fn bad_key(key: &str, why: &str) -> Fault {
    Fault(format!("the key {:?} {why}", &key[..key.floor_char_boundary(200)]))
}

/// Checks that a key is a safe relative path. etcd accepts any bytes, but a reader that treats keys as paths could be
/// led out of the prefix.
pub fn check_key(key: &str) -> Result<(), String> {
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
