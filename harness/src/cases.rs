//! Reads the cases that the Rust and Go clients' tests share. `tests/data/clients/README.md` describes them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::{V1, repository};

pub fn read(file: &str) -> Vec<Value> {
    let text = std::fs::read(repository().join("tests/data/clients").join(file)).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&text).unwrap();
    assert!(!cases.is_empty());
    cases
}

/// Returns an empty slice if the list is absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn sorted_texts(list: &Value) -> Vec<String> {
    let mut texts: Vec<_> = items(list).iter().map(|text| text.as_str().unwrap().to_owned()).collect();
    texts.sort();
    texts
}

/// Returns the full keys that a step writes, with their values. The value is `None` for a delete.
pub fn writes(step: &Value) -> Vec<(String, Option<Vec<u8>>)> {
    let bytes = |value: &Value| match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone().into_bytes()),
        _ => Some(match value["base64"].as_str() {
            Some(encoded) => BASE64_STANDARD.decode(encoded).unwrap(),
            None => value.to_string().into_bytes(),
        }),
    };
    step["write"].as_object().unwrap().iter().map(|(key, value)| (format!("{V1}{key}"), bytes(value))).collect()
}
