//! Runs client-go's informers from `benches/informer/` as a process, for comparison.

use std::process::Command;

use harness::{Process, tool};

use crate::cluster::Cluster;

/// The `contiv` schema reflects these kinds.
pub const ALL_KINDS: &str = "namespaces,nodes,services,endpoints,networkpolicies,pods";
/// An agent needs these kinds to evaluate policies itself.
pub const FIREWALL_KINDS: &str = "namespaces,networkpolicies,pods";

/// This says how the caches are filled. Each way is the best at something.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    /// A streaming list takes the least memory.
    Streamed,
    /// One list takes the least CPU.
    Whole,
    /// One list in gzip takes the fewest bytes.
    Gzipped,
}

impl Listing {
    pub fn column(self) -> &'static str {
        match self {
            Self::Streamed => "informers",
            Self::Whole => "informers, one list",
            Self::Gzipped => "informers, gzip",
        }
    }
}

/// `port` is the API server's or a relay's. If `node` is set, the process prints each change to a pod on that node.
pub fn spawn(cluster: &Cluster, port: u16, listing: Listing, kinds: &str, node: &str) -> Process {
    Process::spawn(command(cluster, port, listing, kinds).args(["-node", node]))
}

pub fn command(cluster: &Cluster, port: u16, listing: Listing, kinds: &str) -> Command {
    let kubeconfig = cluster.api.kubeconfig_for(serde_json::json!({"token": cluster.api.admin.token}), port);
    let mut command = Command::new(tool("informer"));
    command.env_clear().env("KUBE_FEATURE_WatchListClient", (listing == Listing::Streamed).to_string());
    command.args(["-resources", kinds, &format!("-compress={}", listing == Listing::Gzipped)]);
    command.arg("-kubeconfig").arg(kubeconfig);
    command
}
