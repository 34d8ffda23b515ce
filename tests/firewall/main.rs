//! The `firewall` reflector, its client and its commands.

mod agents;
mod commands;
mod support;
