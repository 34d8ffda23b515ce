//! Holds the slim types, which have only the fields of Kubernetes objects that ksr reads. They are generated from
//! `proto/slim/`.

#![allow(dead_code, clippy::all)]

use serde::{Deserialize, Deserializer, Serialize, Serializer};

include!(concat!(env!("OUT_DIR"), "/slim.rs"));
include!(concat!(env!("OUT_DIR"), "/slim.serde.rs"));

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let time =
            chrono::DateTime::parse_from_rfc3339(&String::deserialize(input)?).map_err(serde::de::Error::custom)?;
        Ok(Self { seconds: time.timestamp() })
    }
}

impl<'de> Deserialize<'de> for IntOrString {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(match serde_json::Value::deserialize(input)? {
            serde_json::Value::String(str_val) => Self { r#type: 1, str_val, int_val: 0 },
            number => Self { int_val: i32::deserialize(number).map_err(serde::de::Error::custom)?, ..Self::default() },
        })
    }
}

// The generated code requires `Serialize` as well as `Deserialize`.
impl Serialize for Time {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_i64(self.seconds)
    }
}

impl Serialize for IntOrString {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.r#type == 1 { out.serialize_str(&self.str_val) } else { out.serialize_i32(self.int_val) }
    }
}
