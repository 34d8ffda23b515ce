//! Turns YAML into JSON as kubectl does.
//!
//! kubectl's parser descends from libyaml, so this module uses a port of libyaml. kubectl then interprets plain
//! scalars, keys and merges by YAML 1.1, with some rules from Go. No library that parses straight to values has those
//! rules, so this module builds the values from the parser's events.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libyaml_safer::{EventData, Parser, ScalarStyle};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 127;
/// This limit bounds the memory that aliases of aliases can take.
const MAX_ALIASED_BYTES: usize = 64 << 20;
/// Each value counts as this many bytes toward `MAX_ALIASED_BYTES`, in addition to its text.
const BYTES_PER_VALUE: usize = 64;
const TRUE: [&str; 11] = ["y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"];
const FALSE: [&str; 11] = ["n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"];
const NULL: [&str; 5] = ["", "~", "null", "Null", "NULL"];
/// A scalar with any other tag is text.
const TYPED_TAGS: [&str; 4] = ["bool", "float", "int", "null"];

struct Reader<'a> {
    parser: Parser<&'a [u8]>,
    anchors: HashMap<String, Value>,
    aliased_bytes: usize,
    line: u64,
}

pub fn parse(text: &str) -> Result<Vec<Value>> {
    // Concatenated files can each start with a byte-order mark, and the parser needs a final newline.
    let text = text.replace("\n\u{feff}", "\n").replace("\r\n", "\n") + if text.ends_with('\n') { "" } else { "\n" };
    let mut reader = Reader { parser: Parser::new(), anchors: HashMap::new(), aliased_bytes: 0, line: 0 };
    reader.parser.set_input(text.as_bytes());
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            EventData::StreamEnd => return Ok(documents),
            EventData::StreamStart { .. } | EventData::DocumentStart { .. } | EventData::DocumentEnd { .. } => {}
            event => documents.push(reader.value(event, 0)?),
        }
    }
}

impl Reader<'_> {
    fn next(&mut self) -> Result<EventData> {
        // The parser panics if a comma directly follows a tag.
        let Ok(parsed) = catch_unwind(AssertUnwindSafe(|| self.parser.parse())) else {
            bail!("it cannot be read after line {}; put a value after each tag", self.line);
        };
        let event = parsed.map_err(|error| {
            let line = error.problem_mark().map_or(self.line, |mark| mark.line + 1);
            let problem = error.problem();
            anyhow!("it is not valid YAML or JSON: {problem} at line {line}; fix that line or the one before it")
        })?;
        self.line = event.start_mark.line + 1;
        Ok(event.data)
    }

    /// Reads the rest of the value that `event` starts.
    fn value(&mut self, event: EventData, depth: usize) -> Result<Value> {
        let line = self.line;
        ensure!(depth <= MAX_DEPTH, "line {line}: it nests more than {MAX_DEPTH} levels, the limit; make it flatter");
        let (anchor, value) = match event {
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let is_typed = match tag {
                    Some(tag) => tag.strip_prefix("tag:yaml.org,2002:").is_some_and(|name| TYPED_TAGS.contains(&name)),
                    None => style == ScalarStyle::Plain,
                };
                (anchor, if is_typed { plain_scalar(value) } else { Value::String(value) })
            }
            EventData::SequenceStart { anchor, .. } => (anchor, self.list(depth)?.into()),
            EventData::MappingStart { anchor, .. } => (anchor, self.map(depth)?.into()),
            EventData::Alias { anchor } => {
                let value = self.anchors.get(&anchor).cloned();
                let value =
                    value.with_context(|| format!("line {line}: *{anchor} has no &{anchor} before it; add one"))?;
                self.count_copy(&value, depth)?;
                (None, value)
            }
            _ => bail!("line {line}: a value is missing; add one"),
        };
        if let Some(anchor) = anchor {
            self.count_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                EventData::SequenceEnd => return Ok(items),
                event => items.push(self.value(event, depth + 1)?),
            }
        }
    }

    /// Reads the rest of a map. If a key is repeated, the last value wins, whether it is written out or merged in.
    fn map(&mut self, depth: usize) -> Result<Map<String, Value>> {
        let mut fields = Map::new();
        loop {
            let event = self.next()?;
            if event == EventData::MappingEnd {
                return Ok(fields);
            }
            let line = self.line;
            let is_merge =
                matches!(&event, EventData::Scalar { value, style: ScalarStyle::Plain, .. } if value == "<<");
            let key = self.value(event, depth + 1)?;
            let event = self.next()?;
            match (key, self.value(event, depth + 1)?) {
                (_, merged) if is_merge => {
                    // When a list of maps is merged, the first map that has a key wins.
                    for map in if let Value::Array(maps) = merged { maps } else { vec![merged] }.into_iter().rev() {
                        let Value::Object(map) = map else { bail!("line {line}: `<<` merges only maps; give it one") };
                        fields.extend(map);
                    }
                }
                (Value::String(key), value) => _ = fields.insert(key, value),
                (key @ (Value::Bool(_) | Value::Number(_)), value) => _ = fields.insert(key.to_string(), value),
                _ => bail!("line {line}: a key is not text; put it in quotes, or render the template first"),
            }
        }
    }

    fn count_copy(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.aliased_bytes += BYTES_PER_VALUE + value.as_str().map_or(0, str::len);
        ensure!(
            self.aliased_bytes <= MAX_ALIASED_BYTES && depth <= MAX_DEPTH,
            "line {}: its aliases repeat more than {} MiB or nest too deeply; write them out, or split the file",
            self.line,
            MAX_ALIASED_BYTES >> 20
        );
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.count_copy(item, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(name, field)| {
                self.aliased_bytes += name.len();
                self.count_copy(field, depth + 1)
            }),
            _ => Ok(()),
        }
    }
}

fn plain_scalar(text: String) -> Value {
    match text.as_str() {
        word if TRUE.contains(&word) => Value::Bool(true),
        word if FALSE.contains(&word) => Value::Bool(false),
        word if NULL.contains(&word) => Value::Null,
        word => number(word).unwrap_or(Value::String(text)),
    }
}

/// Returns `None` if the text is not a number, or is too large for a float, such as the commit hash `1234e567`.
fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let text = text.replace('_', "");
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let integer =
        i64::from_str_radix(&format!("{sign}{digits}"), radix).ok().filter(|_| !digits.starts_with(['+', '-']));
    let float = || text.parse().ok().filter(|float: &f64| float.is_finite()).map(whole_as_integer);
    integer.map(Value::from).or_else(float)
}

/// Converts a whole number to an integer, because kubectl sends `80.0` as `80`.
pub fn whole_as_integer(float: f64) -> Value {
    if float.fract() == 0.0 && float.abs() < i64::MAX as f64 { (float as i64).into() } else { float.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_gives_values_or_an_error() {
        const FILE: &str = "%YAML 1.1\n---\na: &x [1, -, 0x1f, \"b\\u00e9\\\n c\", 'd''e', !!str 2, !t%20 é]\n? k\n: >-\n  f\n\n  g\n\
                            l:\n  - <<: {m: *x}\n    n: |2+\n       o\n# p\n...\n";
        assert_eq!(parse(FILE).unwrap()[0]["l"][0]["m"][2], 31);
        let mut random = fastrand::Rng::with_seed(1);
        let letters = Vec::from_iter(FILE.chars().chain("\t\r\u{85}\u{2028}".chars()));
        let mut errors = 0;
        for _ in 0..5000 {
            let mut damaged = Vec::from_iter(FILE.chars().take(random.usize(1..200)));
            for _ in 0..random.usize(..4) {
                let place = random.usize(..damaged.len());
                damaged[place] = *random.choice(&letters).unwrap();
            }
            errors += usize::from(parse(&String::from_iter(damaged)).is_err());
        }
        assert!((1000..4900).contains(&errors), "{errors}");
    }

    #[test]
    fn aliases_of_aliases_meet_a_limit() {
        let level = |number: usize| format!("a{number}: &a{number} [{}]\n", format!("*a{}, ", number - 1).repeat(9));
        let file = "a0: &a0 x\n".to_owned() + &String::from_iter((1..30).map(level));
        assert!(parse(&file).unwrap_err().to_string().contains("its aliases repeat more than 64 MiB"));
    }
}
