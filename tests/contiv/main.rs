//! Tests ksr as a drop-in replacement for contiv-ksr, against real servers.

mod admin_security;
mod counters;
mod election;
mod lifecycle;
mod limits;
mod node_cleanup;
mod probes;
mod stock_pod;
mod whole_cluster;

use harness::{CONTIV, Launch, Tenant};

const KSR: &str = env!("CARGO_BIN_EXE_ksr");
const SFC: &str = "sfc-controller/v2/status/network-pod-to-node-map/";

fn key(rest: &str) -> String {
    format!("{CONTIV}{rest}")
}

/// Returns the key of an object in the tenant's namespace. The key is under `k8s/<folder>/`.
fn key_in(tenant: &Tenant, folder: &str, name: &str) -> String {
    key(&format!("k8s/{folder}/{name}/namespace/{}", tenant.namespace))
}

/// Returns a command line with none of ksr's own settings, so the test must name etcd and the admin port in
/// contiv-ksr's way.
fn without_own_settings(tenant: &Tenant) -> Launch {
    Launch::new(KSR).env("KUBECONFIG", tenant.api.kubeconfig())
}
