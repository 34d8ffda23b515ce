//! Turns objects into keys and values. The conversion does no I/O, and the same objects always produce the same bytes.
//!
//! ```text
//! Settings ──▶ registry.rs ──▶ Reflector (resources, a prefix, and an index from contiv/, v1/, custom.rs or dns/)
//! ```

#[cfg(test)]
mod chart;
pub mod cluster_policy;
mod contiv;
mod custom;
mod definition;
mod dns;
mod fields;
mod hooks;
mod index;
mod join;
mod limited_index;
mod per_object;
mod produced_keys;
mod produced_values;
mod registry;
mod size_limits;
mod transform;
mod v1;

pub use contiv::stats as contiv_stats;
pub use custom::check_prefix as check_custom_prefix;
pub use definition::{Columns, ErrorPolicy, KeyOrigin, PrefixKind, Reflector, Storage, cluster_prefixes};
pub use hooks::{BeforeDelete, DeletedKey, StatusReport};
pub use index::{Changes, Flush, Index, NoKey, ObjectName, SourceObject, Verdict};
pub use registry::{every_built_in, reflectors};
pub use transform::converter;
#[cfg(test)]
pub use {
    definition::{Display, Reads, Resource},
    index::Flushed,
    per_object::Converted,
    per_object::Keys,
    per_object::per_object,
    v1::firewall::model as firewall_model,
};
