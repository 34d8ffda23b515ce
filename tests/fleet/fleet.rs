//! Runs a firewall agent for each node, each on its own connection, and prints a line of JSON for each batch.
//!
//!     fleet ENDPOINT,... NODE...
//!
//! `ETCD_LOGIN` can hold `user:password`, and `ETCD_TLS` the folder of the agents' Secret.
//! `go/internal/fleet` is the same program in Go, and `harness/src/fleet.rs`
//! reads the lines. The program is also built against released clients, so it uses nothing that they lack.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use ksr::client::{Client, Stale, View};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut client = Client::new(arguments.next().ok_or("usage: fleet ENDPOINT,... NODE...")?.split(','))?;
    if let Some((user, password)) = std::env::var("ETCD_LOGIN").unwrap_or_default().split_once(':') {
        client = client.with_user(user, password);
    }
    if let Some(secret) = std::env::var_os("ETCD_TLS").map(PathBuf::from) {
        client = client
            .with_ca_file(secret.join("ca.crt"))?
            .with_identity(secret.join("tls.crt"), secret.join("tls.key"))?;
    }
    let nodes = Vec::from_iter(arguments.enumerate());
    // A released client's tokio has no runtime for several threads, so each core gets a runtime of its own.
    let cores = std::thread::available_parallelism()?.get();
    for core in 0..cores {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let context = runtime.enter();
        for (agent, node) in nodes.iter().skip(core).step_by(cores) {
            tokio::spawn(report(*agent, client.view().firewall(node).start()?));
        }
        drop(context);
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    }
    loop {
        std::thread::park();
    }
}

async fn report(agent: usize, mut view: View) {
    loop {
        let batch = view.next().await;
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let status = match batch.staleness().map(|staleness| &staleness.reason) {
            None => "current",
            Some(Stale::Disconnected(_)) => "disconnected",
            Some(Stale::NoReflector) => "no reflector",
            Some(Stale::Behind) => "behind",
            Some(_) => "incomplete",
        };
        let mut pods = BTreeMap::new();
        let mut sets = BTreeMap::new();
        if let (Some(state), Some(changes)) = (view.state(), batch.firewall_changes()) {
            let firewall = state.firewall();
            pods.extend(changes.pods.iter().map(|name| (name, firewall.pod(name).map(|pod| pod.ips.len()))));
            // The size hint is exact, and counting a set of the whole cluster would be the largest cost here.
            sets.extend(changes.sets.iter().map(|set| (set, firewall.members(set).size_hint().0)));
        }
        let reads = view.full_reads();
        let line =
            json!({"agent": agent, "micros": micros, "status": status, "reads": reads, "pods": pods, "sets": sets});
        println!("{line}");
    }
}
