//! The message types, generated from `proto/`.

/// The messages of the `v1` schema.
#[allow(clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/ksr.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/ksr.v1.serde.rs"));
}

/// The messages of the `contiv` schema. They are stored as JSON: read them with `serde_json`.
#[allow(clippy::all)]
pub mod contiv {
    include!(concat!(env!("OUT_DIR"), "/contiv.rs"));
    include!(concat!(env!("OUT_DIR"), "/contiv.serde.rs"));
}

/// Decodes a `v1` value in either encoding. No protobuf message starts with `{`, which would open a group.
pub fn decode<M: prost::Message + Default + serde::de::DeserializeOwned>(value: &[u8]) -> Result<M, String> {
    match value.first() {
        Some(b'{') => serde_json::from_slice(value).map_err(|error| error.to_string()),
        _ => M::decode(value).map_err(|error| error.to_string()),
    }
}
