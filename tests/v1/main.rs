//! Tests the `v1` schema, its markers, and its readers.

mod backends;
mod client;
mod client_faults;
mod cluster_kinds;
mod endpoints;
mod examples;
mod freshness;
mod go_client;
mod heartbeats;
mod histories;
mod key_space;
mod many_sets;
mod markers;
mod members;
mod other_stores;
mod pods;
mod policies;
mod reader_cost;
mod samples;
mod services;
mod support;
mod view;
