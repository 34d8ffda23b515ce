//! Turns one object into zero or more keys and values. There is no I/O here, and the same object
//! always gives the same bytes.
//!
//! ```text
//! Settings ──▶ registry.rs ──▶ Reflector: a resource, a prefix, and a function from contiv/, v1/ or custom.rs
//! ```

#[cfg(test)]
mod chart;
mod contiv;
mod custom;
mod definition;
mod fields;
mod registry;
mod v1;

pub use custom::check_prefix as check_custom_prefix;
pub use definition::{Family, Reflector, homes};
pub use registry::{every_built_in, reflectors};
