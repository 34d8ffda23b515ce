//! Reads an object into a value, and writes a value as JSON with sorted fields.

use std::collections::BTreeMap;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Serialize, Serializer, ser};

use super::budget::{Budget, Fault, Outcome};
use super::time;
use super::value::{Held, RepeatedKey, Value};

/// Writing a byte of JSON is slower than copying one.
const WRITTEN_BYTES_PER_STEP: usize = 8;

/// Reads an object without `managedFields` and `resourceVersion`, which change on every write. The items of a built-in
/// kind have `apiVersion` and `kind` in a watch but not in a list, so the caller supplies both fields, and an object
/// costs the same either way.
pub fn read_object<'a>(json: &'a [u8], api_version: &'a str, kind: &'a str, budget: &'a Budget) -> Outcome<Value<'a>> {
    let reader = ValueSeed { budget, location: Location::Object { api_version, kind } };
    let outcome = reader.deserialize(&mut serde_json::Deserializer::from_slice(json));
    budget.check()?;
    outcome.map_err(|error| Fault::new(format_args!("it cannot be decoded: {error}")))
}

/// Returns `None` if the JSON is longer than `limit` bytes.
pub fn write_json(value: &Value, limit: usize, budget: &Budget) -> Outcome<Option<Vec<u8>>> {
    let mut out = LimitedWriter { bytes: Vec::with_capacity(128), limit };
    let outcome = serde_json::to_writer(&mut out, &AsJson(value, budget));
    budget.spend(out.bytes.len() / WRITTEN_BYTES_PER_STEP)?;
    match outcome {
        Ok(()) => Ok(Some(out.bytes)),
        Err(error) if error.is_io() => Ok(None),
        Err(error) => Err(Fault::new(error)),
    }
}

#[derive(Clone, Copy)]
struct ValueSeed<'a> {
    budget: &'a Budget,
    location: Location<'a>,
}

#[derive(Clone, Copy)]
enum Location<'a> {
    Object { api_version: &'a str, kind: &'a str },
    Metadata,
    Elsewhere,
}

fn stop<E: de::Error>(fault: Fault) -> E {
    E::custom(fault.0)
}

impl<'a> DeserializeSeed<'a> for ValueSeed<'a> {
    type Value = Value<'a>;

    fn deserialize<D: de::Deserializer<'a>>(self, input: D) -> Result<Value<'a>, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for ValueSeed<'a> {
    type Value = Value<'a>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value<'a>, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value<'a>, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value<'a>, E> {
        Ok(Value::Int(value))
    }

    /// Whole numbers are CEL's `int`, as in Kubernetes, so that `object.spec.port + 1` works.
    fn visit_u64<E>(self, value: u64) -> Result<Value<'a>, E> {
        Ok(value.try_into().map_or(Value::Double(value as f64), Value::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value<'a>, E> {
        Ok(Value::Double(value))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Value<'a>, E> {
        Ok(Value::Str(text))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value<'a>, E> {
        Value::joined(self.budget, &[text]).map_err(stop)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut input: A) -> Result<Value<'a>, A::Error> {
        let mut items = Held::empty(self.budget).map_err(stop)?;
        while let Some(item) = input.next_element_seed(Self { location: Location::Elsewhere, ..self })? {
            items.push(item).map_err(stop)?;
        }
        Ok(items.into_list())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut input: A) -> Result<Value<'a>, A::Error> {
        let mut fields = Held::empty(self.budget).map_err(stop)?;
        if let Location::Object { api_version, kind } = self.location {
            fields.push((Value::Str("apiVersion"), Value::Str(api_version))).map_err(stop)?;
            fields.push((Value::Str("kind"), Value::Str(kind))).map_err(stop)?;
        }
        while let Some(name) = input.next_key_seed(Self { location: Location::Elsewhere, ..self })? {
            let location = match (self.location, name.text()) {
                (Location::Object { .. }, Some("apiVersion" | "kind"))
                | (Location::Metadata, Some("managedFields" | "resourceVersion")) => {
                    input.next_value::<IgnoredAny>()?;
                    continue;
                }
                (Location::Object { .. }, Some("metadata")) => Location::Metadata,
                _ => Location::Elsewhere,
            };
            let value = input.next_value_seed(Self { location, ..self })?;
            fields.push((name, value)).map_err(stop)?;
        }
        fields.into_map(RepeatedKey::LastWins).map_err(stop)
    }
}

struct AsJson<'v, 'a>(&'v Value<'a>, &'v Budget);

impl Serialize for AsJson<'_, '_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(value, budget) = *self;
        budget.spend(1).map_err(|fault| ser::Error::custom(fault.0))?;
        match value {
            Value::Null => out.serialize_unit(),
            Value::Optional(Some(inner)) => AsJson(inner, budget).serialize(out),
            Value::Optional(None) => Err(ser::Error::custom(
                "an optional with no value cannot be stored; add .orValue(…), or put ? before its key to leave it out",
            )),
            Value::Bool(value) => out.serialize_bool(*value),
            Value::Int(value) => out.serialize_i64(*value),
            Value::UInt(value) => out.serialize_u64(*value),
            Value::Double(value) if value.is_nan() => out.serialize_str("NaN"),
            Value::Double(f64::INFINITY) => out.serialize_str("Infinity"),
            Value::Double(f64::NEG_INFINITY) => out.serialize_str("-Infinity"),
            Value::Double(value) => out.serialize_f64(*value),
            Value::Str(text) => out.serialize_str(text),
            Value::String(text) => out.serialize_str(text),
            Value::Bytes(bytes) => out.serialize_str(&BASE64_STANDARD.encode(&***bytes)),
            Value::List(items) => out.collect_seq(items.iter().map(|item| AsJson(item, budget))),
            // Text sorts after every other type of key, so if the first key is text, all the keys are text.
            Value::Map(entries) if entries.first().is_none_or(|(key, _)| key.text().is_some()) => {
                out.collect_map(entries.iter().map(|(key, value)| (AsJson(key, budget), AsJson(value, budget))))
            }
            Value::Map(entries) => {
                let mut sorted = BTreeMap::new();
                for (key, value) in entries.iter() {
                    sorted.extend(key.key().map(|key| (key.to_string(), AsJson(value, budget))));
                }
                if sorted.len() < entries.len() {
                    return Err(ser::Error::custom(
                        "a map has two keys that are the same as text; make all of them strings",
                    ));
                }
                out.collect_map(sorted)
            }
            Value::Timestamp(time) => out.serialize_str(&time::format_timestamp(time)),
            Value::Duration(nanoseconds) => out.serialize_str(&time::format_duration(*nanoseconds)),
            Value::Type(name) => out.serialize_str(name),
        }
    }
}

struct LimitedWriter {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for LimitedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
