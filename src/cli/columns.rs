//! Extracts the table cells of `ksr get` and `ksr watch` from a decoded value.

use serde_json::Value;

use crate::selector;

/// The flags `-l` and `--node` filter on the columns with these headings.
pub const LABELS: &str = "LABELS";
pub const NODE: &str = "NODE";
pub const WIDTH: usize = 70;

/// Returns the values at a column's path. [`crate::reflector::Columns`] describes the syntax of a path.
pub fn find<'a>(value: &'a Value, path: &str) -> Vec<&'a Value> {
    let mut found = vec![value];
    for step in path.split_terminator('.') {
        match step.split_at_checked(1) {
            Some(("?", flag)) => found.retain(|value| value[flag] == true),
            Some(("!", flag)) => found.retain(|value| value[flag] != true),
            _ => found = found.into_iter().flat_map(|value| items(&value[step])).collect(),
        }
    }
    found.retain(|value| !value.is_null());
    found
}

pub fn labels<'a>(value: &'a Value, path: &str) -> std::collections::BTreeMap<&'a str, &'a str> {
    selector::labels(path.split('.').fold(value, |value, name| &value[name]))
}

pub fn cell(value: &Value, (heading, path): (&str, &str)) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), |text| without_enum_prefix(text, path));
    let parts: Vec<_> = match heading {
        LABELS => labels(value, path).iter().map(|(key, value)| format!("{key}={value}")).collect(),
        _ => find(value, path).into_iter().map(text).collect(),
    };
    match parts.join(",") {
        // proto3 JSON leaves out a flag that is false.
        text if text.is_empty() && path == "ready" => "false".to_owned(),
        text if text.is_empty() => "-".to_owned(),
        text => text,
    }
}

pub fn shorten(text: String, width: usize) -> String {
    if text.len() > width { format!("{}…", &text[..text.floor_char_boundary(width - 1)]) } else { text }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Under the heading PHASE, RUNNING reads better than PHASE_RUNNING.
fn without_enum_prefix(text: &str, path: &str) -> String {
    let prefixes = ["PHASE_", "TYPE_", "ACTION_"].into_iter().filter(|_| !path.is_empty());
    prefixes.filter_map(|prefix| text.strip_prefix(prefix)).next().unwrap_or(text).to_owned()
}
