//! Finds the fields in which two decoded values differ.

use std::collections::BTreeSet;

use serde_json::Value;

/// Returns the path and both values of each field that differs. An empty path means the value as a whole.
pub fn differing<'a>(one: &'a Value, other: &'a Value) -> Vec<(String, &'a Value, &'a Value)> {
    let mut fields = Vec::new();
    collect("", one, other, &mut fields);
    fields
}

fn collect<'a>(path: &str, one: &'a Value, other: &'a Value, fields: &mut Vec<(String, &'a Value, &'a Value)>) {
    match (one, other) {
        _ if one == other => {}
        (Value::Object(ours), Value::Object(theirs)) => {
            for name in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                collect(&path, &one[name], &other[name], fields);
            }
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                collect(&format!("{path}[{index}]"), ours, theirs, fields);
            }
        }
        _ => fields.push((path.to_owned(), one, other)),
    }
}
