//! Reads a YAML file, with errors that name the field and never quote a secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::spelling::suggestion;

const MAX_SETTINGS_MIB: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Booleans {
    TrueAndFalse,
    /// YAML 1.1 also reads `yes`, `no`, `on` and `off` as booleans, as Go's parser does.
    Yaml11,
}

pub fn read<T: DeserializeOwned>(path: &Path, booleans: Booleans) -> Result<T> {
    text(path).and_then(|text| parse(&text, booleans)).with_context(|| path.display().to_string())
}

fn text(path: &Path) -> Result<String> {
    let bytes = read_at_most(File::open(path).map_err(unreadable)?, MAX_SETTINGS_MIB)?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Reads a file to its end, and fails if it holds more than `mib` MiB.
pub fn read_at_most(file: impl Read, mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take((mib << 20) + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    ensure!(bytes.len() as u64 <= mib << 20, "it is larger than {mib} MiB, the limit; check that it is the right file");
    Ok(bytes)
}

pub fn unreadable(error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot read it: {error}; check the path and its permissions")
}

fn parse<T: DeserializeOwned>(text: &str, booleans: Booleans) -> Result<T> {
    let strict = booleans == Booleans::TrueAndFalse;
    // If the parser kept comments, it would refuse a file with more than 32 of them in a row.
    let options = serde_saphyr::options! { with_snippet: false, emit_comments: false, strict_booleans: strict };
    let mut value: Value = serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| anyhow!("it is not valid YAML: {error}; fix that line or the one before it"))?;
    if value.is_null() {
        value = Value::Object(Default::default());
    }
    ensure!(value.is_object(), "it must be lines of `field: value`");
    check_mistakes("", &value)?;
    drop_empty_fields(&mut value);
    loop {
        let error = match serde_path_to_error::deserialize(&value) {
            Ok(settings) => return Ok(settings),
            Err(error) => error,
        };
        let message = error.inner().to_string();
        // Each iteration repairs one value for good, so the loop ends.
        if value_at(&mut value, error.path()).and_then(|value| repair(value, &message)).is_none() {
            match error.path().to_string().as_str() {
                "." => bail!("{}", explain(&message)),
                field => bail!("{field}: {}", explain(&message)),
            }
        }
    }
}

/// Returns the value at the path that an error names.
pub fn value_at<'a>(value: &'a mut Value, path: &serde_path_to_error::Path) -> Option<&'a mut Value> {
    path.iter().try_fold(value, |value, segment| match segment {
        Segment::Seq { index } => value.get_mut(index),
        Segment::Map { key } => value.get_mut(key),
        _ => None,
    })
}

/// Removes the quotes from a number or a boolean, or puts an enum's value in lower case. Returns `None` if neither
/// repair applies.
fn repair(value: &mut Value, message: &str) -> Option<()> {
    let plain = value.as_str()?.trim().to_lowercase();
    let repaired = match message {
        _ if message.starts_with("unknown variant") => Value::String(plain),
        _ if message.starts_with("invalid type") => {
            plain.parse().ok().filter(|it: &Value| it.is_number() || it.is_boolean())?
        }
        _ => return None,
    };
    (repaired != *value).then(|| *value = repaired)
}

/// Rejects valid YAML that would be silently ignored, or that would make a later error quote a secret.
fn check_mistakes(path: &str, value: &Value) -> Result<()> {
    let place = if path.is_empty() { String::new() } else { format!("{}: ", &path[1..]) };
    match value {
        Value::Object(fields) => fields.iter().try_for_each(|(name, value)| {
            ensure!(!name.contains(':'), "{place}a field runs into its value; put a space after the colon");
            check_mistakes(&format!("{path}.{name}"), value)
        }),
        Value::Array(items) => items.iter().try_for_each(|item| check_mistakes(path, item)),
        Value::String(text) if path.ends_with("-file") && text.contains("-----BEGIN") => {
            bail!("{place}it holds PEM text; save that in a file, and give the file's path")
        }
        // Without this field, the entry would replace its DNS records with whole objects.
        _ if path.ends_with(".dns-domain") && (value.is_null() || value == "") => {
            bail!("{place}it is empty; give the cluster's domain, such as cluster.local")
        }
        _ => Ok(()),
    }
}

/// Removes null fields and empty strings, so that a section whose lines are all commented out counts as absent.
fn drop_empty_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // Two empty fields are kept: an empty prefix gets a clearer error than a missing prefix, and a password can
            // be empty.
            let is_blank = |name: &str, value: &Value| value == "" && !["prefix", "password"].contains(&name);
            fields.retain(|name, value| !value.is_null() && !is_blank(name, value));
            fields.values_mut().for_each(drop_empty_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_empty_fields),
        _ => {}
    }
}

fn explain(message: &str) -> String {
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match quoted.as_slice() {
        [name, known @ ..] if message.starts_with("unknown field") => {
            format!("unknown field; {}", suggestion(name, known))
        }
        [name, known @ ..] if message.starts_with("unknown variant") => {
            format!("unknown value {name:?}; {}", suggestion(name, known))
        }
        // The message leaves out the value that was found, because it may be a password in the wrong place.
        _ => match message.rsplit_once(", expected ") {
            Some((_, expected)) => format!("write {}", in_plain_words(expected)),
            None => message.to_owned(),
        },
    }
}

fn in_plain_words(expected: &str) -> &str {
    match expected {
        "a sequence" => "a list, such as [a, b]",
        "a boolean" => "true or false",
        "a string" | "path string" => "text, in quotes if it looks like a number",
        "u16" | "u32" | "u64" => "a whole number that is not negative",
        "f64" => "a number",
        _ if expected == "a map" || expected.starts_with("struct ") => "indented lines of `field: value`",
        _ => expected,
    }
}

/// A period is a duration that is written with its unit, such as `30s`.
#[derive(Clone, Copy, Debug)]
pub struct Period(pub Duration);

impl Period {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
}

impl std::str::FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text.trim()) {
            Ok(period) if (Duration::from_millis(1)..=Self::LONGEST).contains(&period) => Ok(Self(period)),
            _ => Err(format!(
                "{text:?} is not a duration from 1ms to a year; write a number and a unit, such as 30s or 5m"
            )),
        }
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(input)?;
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse).map_err(D::Error::custom)
    }
}
