//! Reads files and folders of YAML or JSON as kubectl does.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytes;
use serde_json::Value;

use super::yaml;
use crate::config::{read_at_most, unreadable};

const MAX_FILE_MIB: u64 = 256;
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

/// Returns `path` if it is a file. For a folder, returns the YAML and JSON files directly in it, sorted by name.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in path.read_dir().map_err(unreadable)? {
        let file = entry.map_err(unreadable)?.path();
        let is_known = file.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known));
        if is_known && !file.is_dir() {
            files.push(file);
        }
    }
    ensure!(!files.is_empty(), "the folder has no .json, .yaml or .yml file; name the file, or the folder that has it");
    files.sort();
    Ok(files)
}

/// Parses the documents of one file. The path `-` means standard input.
pub fn read_documents(path: &Path) -> Result<Vec<Value>> {
    let text =
        if path == Path::new("-") { decode(io::stdin()) } else { decode(File::open(path).map_err(unreadable)?) }?;
    // JSON is tried first, because JSON documents may follow each other without a separator, which YAML does not allow.
    let Ok(mut documents) = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<_>, _>>() else {
        return yaml::parse(&text);
    };
    documents.iter_mut().for_each(make_whole_numbers_integers);
    Ok(documents)
}

/// Reads text that is UTF-8, or UTF-16 with a byte-order mark.
fn decode(file: impl Read) -> Result<String> {
    let bytes = read_at_most(DecodeReaderBytes::new(file), MAX_FILE_MIB)?;
    // A byte that is not UTF-8, as in a comment saved by an old editor, becomes U+FFFD. kubectl does the same.
    let text = Some(String::from_utf8_lossy(&bytes)).filter(|text| !text.contains('\0'));
    Ok(text.context("it is not text; save it as UTF-8")?.trim_start_matches('\u{feff}').to_owned())
}

fn make_whole_numbers_integers(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(make_whole_numbers_integers),
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) if number.is_f64() => {
            *value = yaml::whole_as_integer(number.as_f64().unwrap_or_default())
        }
        _ => {}
    }
}
