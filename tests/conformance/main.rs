//! These tests compare ksr with the real data plane. They change the network, so `scripts/conformance` runs them in a
//! network namespace of their own.

mod backends;
mod firewall;
mod host;
mod kube_proxy;
mod network;
mod services;

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
