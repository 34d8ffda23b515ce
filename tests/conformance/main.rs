//! These tests compare ksr with the real data plane, and run the chart's pods on it. They change the network and
//! `/etc/hosts`, so `scripts/conformance` runs them in namespaces of their own.

mod backends;
mod cluster;
mod container;
mod firewall;
mod host;
mod installs;
mod kube_proxy;
mod kubelet;
mod network;
mod services;

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
