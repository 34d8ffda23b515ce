//! Measures what one more firewall agent costs, on ksr and on informers.

use std::process::{Command, ExitCode};

use harness::{Process, Relay};
use ksr::client::Client;

use super::agents::{Agents, Language};
use super::churn_run::ChurnRun;
use super::informers::Informers;
use super::site::{Route, Site};
use crate::cluster::Cluster;
use crate::informer::{self, FIREWALL_KINDS, Listing};
use crate::objects::node_name;
use crate::outcome::{Outcome, text};
use crate::report::{Figure, KSR, Report, Runs, median};
use crate::step::Step;
use crate::trial::Program;
use crate::wait::until_ready;

const SAMPLED_NODES: usize = 50;
/// This many agents are enough for their cost to stand out from the servers' own.
const MOST_AGENTS: usize = 500;
const INFORMERS: usize = 25;
const BYTES: &str = "One agent, received until ready";
const MEMORY: &str = "One agent, peak memory";

/// Runs one agent, which prints `ready` when it is current and keeps following.
pub async fn be_agent(endpoint: &str, node: &str) -> ExitCode {
    let mut view = Client::new([endpoint]).unwrap().view().firewall(node).start().unwrap();
    loop {
        if view.next().await.staleness().is_none() {
            println!("ready");
        }
    }
}

pub async fn compare_one(cluster: &Cluster, ksr: &Program, runs: u32, report: &mut Report) {
    eprintln!("{KSR}: {}", Step::Agent);
    match Site::start(cluster, ksr, Route::Direct).await {
        Ok(site) => {
            report.record(KSR, Step::Agent, start_on_ksr(cluster, &site).await);
            report.record(KSR, Step::Agent, follow_on_ksr(cluster, ksr, &site, runs).await);
        }
        Err(why) => report.record(KSR, Step::Agent, Err(why)),
    }
    let mut starts = Runs::default();
    for _ in 0..runs {
        for listing in [Listing::Streamed, Listing::Whole, Listing::Gzipped] {
            let relay = Relay::to(cluster.api.port).await;
            let process = informer::spawn(cluster, relay.port, listing, FIREWALL_KINDS, "");
            // Informers cost the same on every node, so no nodes are sampled.
            starts.add(listing.column(), start(&relay, &process).await.map(|start| summary(&[start])));
        }
    }
    starts.record(Step::Agent, report);
    report.record(Listing::Streamed.column(), Step::Agent, follow_on_informers(cluster, runs).await);
}

struct Start {
    bytes: usize,
    peak_mib: f64,
}

fn summary(starts: &[Start]) -> Vec<Figure> {
    let spread = |label, unit, values: Vec<f64>| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        let most = values.iter().copied().fold(0.0, f64::max);
        let all = [("median", median(values)), ("mean", mean), ("most", most)];
        all.map(|(which, value)| Figure::number(format!("{label}, the {which}"), value, unit))
    };
    let received = spread(BYTES, " KiB", starts.iter().map(|start| start.bytes as f64 / 1024.0).collect());
    [received, spread(MEMORY, " MiB", starts.iter().map(|start| start.peak_mib).collect())].concat()
}

async fn start(relay: &Relay, process: &Process) -> Outcome<Start> {
    until_ready(process).await?;
    Ok(Start { bytes: relay.reply_bytes(), peak_mib: process.peak_mib() })
}

/// Samples many nodes, because a node costs more if one of its pods admits the whole cluster.
async fn start_on_ksr(cluster: &Cluster, site: &Site) -> Outcome<Vec<Figure>> {
    let nodes = cluster.shape.nodes;
    let mut starts = Vec::new();
    for node in cluster.shape.sample_nodes(nodes.min(SAMPLED_NODES)) {
        let relay = Relay::to(site.target.etcd.port).await;
        let mut command = Command::new(std::env::current_exe().map_err(text)?);
        let process = Process::spawn(command.args(["--be-agent", &relay.endpoint(), &node_name(node)]));
        starts.push(start(&relay, &process).await?);
    }
    Ok(summary(&starts))
}

async fn follow_on_ksr(cluster: &Cluster, ksr: &Program, site: &Site, runs: u32) -> Outcome<Vec<Figure>> {
    let count = cluster.shape.nodes.min(MOST_AGENTS);
    let servers = site.processes();
    let alone = micros_per_change(cluster, &servers, runs).await;
    let agents = Agents::start(ksr, Language::Rust, site.endpoint(), None, cluster.shape.sample_nodes(count)).await?;
    let contents = agents.fleet.each(|agent| agent.contents.clone());
    let with_agents = micros_per_change(cluster, &servers, runs).await;
    // Agents that had stopped following would look cheap.
    ChurnRun::run(cluster, &agents.nodes, 0, &[]).await.waits(&agents.take_seen(&contents)?)?;
    Ok(cost_of_following(alone, with_agents, count))
}

async fn follow_on_informers(cluster: &Cluster, runs: u32) -> Outcome<Vec<Figure>> {
    let alone = micros_per_change(cluster, &[], runs).await;
    let nodes = cluster.shape.sample_nodes(INFORMERS);
    let informers = Informers::start(cluster, &nodes).await?;
    let with_agents = micros_per_change(cluster, &[], runs).await;
    ChurnRun::run(cluster, &nodes, 0, &[]).await.waits(&informers.seen())?;
    Ok(cost_of_following(alone, with_agents, INFORMERS))
}

/// Returns the median of the runs. Pods come and go on all nodes, so that an agent gets its share of changes and no
/// more.
async fn micros_per_change(cluster: &Cluster, servers: &[&Process], runs: u32) -> f64 {
    let nodes = Vec::from_iter(0..cluster.shape.nodes);
    let mut all = Vec::new();
    for run in 1..=runs {
        all.push(ChurnRun::run(cluster, &nodes, run, servers).await.micros_per_change());
    }
    median(all)
}

fn cost_of_following(alone: f64, with_agents: f64, agents: usize) -> Vec<Figure> {
    vec![
        Figure::number("No agent, server CPU for a pod change", alone, " µs"),
        Figure::number("One agent more, server CPU for a pod change", (with_agents - alone) / agents as f64, " µs"),
    ]
}
