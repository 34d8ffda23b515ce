//! Measures the recovery from a hand-over, a restart of etcd and a wipe, each under churn.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use harness::Agent;
use harness::objects::{self, with};
use serde_json::{Value, json};

use super::agents::{Agents, PROBE_POD};
use super::churn;
use super::site::{Site, start_standby};
use crate::cluster::Cluster;
use crate::objects::node_name;
use crate::outcome::Outcome;
use crate::report::Figure;
use crate::trial::Program;

const WRITERS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The leader gets SIGTERM.
    HandOver,
    /// etcd is killed, and started again.
    Restart,
    /// etcd is killed, and started again without its data.
    Wipe,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::HandOver, Self::Restart, Self::Wipe];

    fn name(self) -> &'static str {
        match self {
            Self::HandOver => "a hand-over",
            Self::Restart => "a restart of etcd",
            Self::Wipe => "a wipe",
        }
    }

    async fn strike(self, site: &mut Site) {
        match self {
            Self::HandOver => {
                site.leader.terminate().await;
                return;
            }
            Self::Restart => site.target.etcd.stop(),
            Self::Wipe => site.target.etcd.wipe(),
        }
        site.target.etcd.start().await;
    }
}

pub async fn measure(
    fault: Fault,
    label: &str,
    cluster: &Cluster,
    ksr: &Program,
    site: &mut Site,
    agents: &Agents,
) -> Outcome<Vec<Figure>> {
    let leases = site.leases().await?;
    if leases.len() != 2 {
        return Err(format!("before {}, the leader and its standby had {} leases", fault.name(), leases.len()));
    }
    let reads = agents.fleet.each(|agent| agent.full_reads);
    let took = recovery(cluster, std::slice::from_ref(agents), fault.name(), fault.strike(site)).await?;

    let label = format!("{label}, {}", fault.name());
    let mut figures = vec![Figure::seconds(format!("{label}: until all have recovered"), took)];
    if fault != Fault::Wipe {
        let reads_now = agents.fleet.each(|agent| agent.full_reads);
        let reread = reads_now.iter().zip(reads).filter(|(now, before)| *now > before).count();
        // A leader that stops gives up its lease.
        let should_stay = leases.len() - usize::from(fault == Fault::HandOver);
        let lost = should_stay.saturating_sub(site.leases().await?.intersection(&leases).count());
        figures.push(Figure::count(format!("{label}: Rust agents that read again"), reread));
        figures.push(Figure::count(format!("{label}: leases that ksr lost"), lost));
    }
    if fault == Fault::HandOver {
        site.leader = std::mem::replace(&mut site.standby, start_standby(cluster, ksr, &site.target).await?);
    }
    Ok(figures)
}

/// Returns the time from the start of a fault until every agent is current, and has a pod that was made after it.
pub async fn recovery(
    cluster: &Cluster,
    fleets: &[Agents],
    fault: &str,
    strike: impl Future<Output = ()>,
) -> Outcome<Duration> {
    let storage = cluster.api.storage.store().await;
    let contents = Vec::from_iter(fleets.iter().map(Agents::contents));
    let nodes = Vec::from_iter(fleets.iter().flat_map(|agents| agents.nodes.iter().copied()));
    let started = Instant::now();
    let is_over = Cell::new(false);
    let recover = async {
        strike.await;
        on_each_node(&nodes, async |node| storage.put(&probe_pod_key(node), probe_pod(node).to_string()).await).await;
        let has_probe_pod = |agent: &Agent| agent.contents.pods.keys().any(|pod| pod.contains(PROBE_POD));
        let waits = fleets
            .iter()
            .map(|agents| agents.until("have recovered", |_, agent| agent.is_current() && has_probe_pod(agent)));
        let outcome = try_join_all(waits).await;
        is_over.set(true);
        outcome.map(|_| started.elapsed())
    };
    let took = tokio::join!(recover, churn::run(cluster, &nodes, 0, &is_over)).0?;
    on_each_node(&nodes, async |node| storage.delete(&probe_pod_key(node)).await).await;
    for (agents, contents) in fleets.iter().zip(&contents) {
        let is_as_before = |at: usize, agent: &Agent| agent.is_current() && agent.contents == contents[at];
        agents.until("hold what they held before", is_as_before).await?;
        agents.take_seen(contents).map_err(|why| format!("through {fault}, {why}"))?;
    }
    Ok(took)
}

/// Writes one object in each revision, as an API server does. A watch that resumes within a revision would skip the
/// rest of that revision.
async fn on_each_node(nodes: &[usize], write: impl AsyncFn(usize)) {
    stream::iter(nodes).for_each_concurrent(WRITERS, |node| write(*node)).await;
}

fn probe_pod_key(node: usize) -> String {
    format!("/registry/pods/default/{PROBE_POD}{node}")
}

/// The probe pod has no address, so it is in no set, and only its own node's agent receives it.
fn probe_pod(node: usize) -> Value {
    with(objects::pod("default", &format!("{PROBE_POD}{node}")), json!({"spec": {"nodeName": node_name(node)}}))
}
