//! The few fields of Kubernetes' objects that ksr reads, generated from `proto/slim/`.

#![allow(dead_code, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/slim.rs"));
#[cfg(test)]
include!(concat!(env!("OUT_DIR"), "/slim.serde.rs"));
