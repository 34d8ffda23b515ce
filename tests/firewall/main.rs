//! Tests the `firewall` reflector, its client and its commands.

mod addresses;
mod agents;
mod atomic;
mod broken_inputs;
mod cluster_policies;
mod commands;
mod dry_runs;
mod support;
mod tenants;
