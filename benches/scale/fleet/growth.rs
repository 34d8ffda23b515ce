//! Measures fleets of several sizes on one cluster, which has a node for each agent of the largest fleet.

use std::time::Instant;

use super::agents::Agents;
use super::churn_run::ChurnRun;
use super::faults::{self, Fault};
use super::informers::Informers;
use super::site::{Route, Site};
use crate::cluster::Cluster;
use crate::informer::Listing;
use crate::objects::Shape;
use crate::outcome::Outcome;
use crate::report::{Figure, KSR, Report, repeat};
use crate::step::Step;
use crate::trial::Program;

const PROXY_COLUMN: &str = "ksr, proxy";

pub struct Plan {
    pub sizes: Vec<usize>,
    pub routes: Vec<Route>,
    pub informers: usize,
    pub runs: u32,
}

pub async fn grow(shape: Shape, ksr: &Program, plan: &Plan, report: &mut Report) {
    let nodes = plan.sizes.iter().copied().fold(shape.nodes.max(plan.informers), usize::max);
    let cluster = Cluster::start(Shape { nodes, ..shape }, false).await;
    for &route in &plan.routes {
        let column = if route == Route::Direct { KSR } else { PROXY_COLUMN };
        for &size in &plan.sizes {
            eprintln!("{column}: {size} agents");
            let mut record = |outcome| report.record(column, Step::Fleet, outcome);
            if let Err(why) = on_ksr(&cluster, ksr, route, size, plan.runs, |figures| record(Ok(figures))).await {
                record(Err(why));
            }
        }
    }
    if plan.informers > 0 {
        let column = Listing::Streamed.column();
        eprintln!("{column}: {} agents", plan.informers);
        report.record(column, Step::Fleet, on_informers(&cluster, plan.informers, plan.runs).await);
    }
    println!("\nThe fleet: {}", cluster.description);
}

async fn on_ksr(
    cluster: &Cluster,
    ksr: &Program,
    route: Route,
    size: usize,
    runs: u32,
    mut record: impl FnMut(Vec<Figure>),
) -> Outcome<()> {
    let mut site = Site::start(cluster, ksr, route).await?;
    let label = format!("{size} agents");
    let started = Instant::now();
    let agents = Agents::start(&site.endpoint(), cluster.shape.sample_nodes(size)).await?;
    record(vec![Figure::seconds(format!("{label}, until all are ready"), started.elapsed())]);
    let mut pods = vec![0; cluster.shape.nodes];
    (0..cluster.shape.pods).for_each(|pod| pods[cluster.shape.node_of(pod)] += 1);
    agents.until("have their node's pods", |at, agent| agent.contents.pods == pods[agents.nodes[at]]).await?;
    let contents = agents.each(|agent| agent.contents.clone());
    let peers = agents.each(|agent| agent.contents.peers());
    let wide = peers.iter().filter(|peers| **peers >= cluster.shape.pods).count();
    if size == cluster.shape.nodes && wide == 0 {
        return Err("no agent holds every pod as a peer, though a policy admits the whole cluster".to_owned());
    }
    record(vec![
        Figure::count(format!("{label}, those that hold every pod as a peer"), wide),
        Figure::count(format!("{label}, peers that they hold in all"), peers.iter().sum()),
    ]);

    let churn_run = async |run| {
        let churn_run = ChurnRun::run(cluster, &agents.nodes, run, &site.processes()).await;
        agents.until("hold what they held before", |at, agent| agent.contents == contents[at]).await?;
        churn_run.figures(&label, &agents.take_seen())
    };
    record(repeat(runs, churn_run).await?);
    record(peaks(&format!("{label}, peak memory"), &site));
    for fault in Fault::ALL {
        record(faults::measure(fault, &label, cluster, ksr, &mut site, &agents).await?);
    }
    record(peaks(&format!("{label}, peak memory through a wipe"), &site));
    Ok(())
}

fn peaks(label: &str, site: &Site) -> Vec<Figure> {
    let mut figures = vec![Figure::mib(format!("{label}: etcd"), site.target.etcd.process().peak_mib())];
    figures
        .extend(site.proxy.as_ref().map(|proxy| Figure::mib(format!("{label}: the proxy"), proxy.process.peak_mib())));
    figures
}

async fn on_informers(cluster: &Cluster, size: usize, runs: u32) -> Outcome<Vec<Figure>> {
    let started = Instant::now();
    let label = format!("{size} agents");
    let nodes = cluster.shape.sample_nodes(size);
    let informers = Informers::start(cluster, &nodes).await?;
    let ready = Figure::seconds(format!("{label}, until all are ready"), started.elapsed());
    let churn_run = async |run| ChurnRun::run(cluster, &nodes, run, &[]).await.figures(&label, &informers.seen());
    Ok([vec![ready], repeat(runs, churn_run).await?].concat())
}
