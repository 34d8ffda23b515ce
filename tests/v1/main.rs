//! The `v1` schema, its markers, and its readers.

mod client;
mod client_faults;
mod cluster_kinds;
mod endpoints;
mod examples;
mod key_space;
mod markers;
mod pods;
mod policies;
mod samples;
mod services;
mod support;
