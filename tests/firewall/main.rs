//! Tests the `firewall` reflector, its client and its commands.

mod addresses;
mod agents;
mod broken_inputs;
mod commands;
mod support;
mod tenants;
