//! Holds the message types, which are generated from `proto/`.

/// This module holds the messages of the `v1` schema.
#[allow(clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/ksr.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/ksr.v1.serde.rs"));
}

/// This module holds the messages of the `contiv` schema. They are stored as JSON, so read them with `serde_json`.
#[allow(clippy::all)]
pub mod contiv {
    include!(concat!(env!("OUT_DIR"), "/contiv.rs"));
    include!(concat!(env!("OUT_DIR"), "/contiv.serde.rs"));
}

/// This module holds the messages of a client's saved state.
pub mod saved {
    include!(concat!(env!("OUT_DIR"), "/ksr.saved.rs"));
}

/// Decodes a `v1` value in either encoding. A value that starts with `{` is JSON, because in protobuf that byte would
/// open a group, which these messages never have.
pub fn decode<M: prost::Message + Default + serde::de::DeserializeOwned>(value: &[u8]) -> Result<M, String> {
    match value.first() {
        Some(b'{') => serde_json::from_slice(value).map_err(|error| error.to_string()),
        _ => M::decode(value).map_err(|error| error.to_string()),
    }
}
