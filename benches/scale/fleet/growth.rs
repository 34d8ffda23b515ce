//! Measures fleets of several sizes on one cluster, which has a node for each agent of the largest fleet.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::agents::{Agents, Language};
use super::churn_run::ChurnRun;
use super::faults::{self, Fault};
use super::informers::Informers;
use super::site::{Route, Site};
use crate::cluster::Cluster;
use crate::informer::Listing;
use crate::objects::Shape;
use crate::outcome::Outcome;
use crate::report::{Figure, Report, repeat};
use crate::step::Step;
use crate::trial::Program;

/// An idle period is long enough to include several of each agent's periodic requests.
pub const IDLE: Duration = Duration::from_secs(30);

pub struct Plan {
    pub sizes: Vec<usize>,
    pub routes: Vec<Route>,
    pub languages: Vec<Language>,
    pub etcd_cores: Option<f64>,
    pub informers: usize,
    pub runs: u32,
}

/// This is one column of the report.
struct Setup<'a> {
    ksr: &'a Program,
    route: Route,
    language: Language,
}

impl Setup<'_> {
    fn column(&self) -> String {
        let language = if self.language == Language::Go { ", Go" } else { "" };
        format!("{}{language}{}", self.ksr.name, if self.route == Route::Proxy { ", proxy" } else { "" })
    }
}

pub async fn grow(shape: Shape, programs: &[&Program], plan: &Plan, report: &mut Report) {
    let nodes = plan.sizes.iter().copied().fold(shape.nodes.max(plan.informers), usize::max);
    let cluster = Cluster::start(Shape { nodes, ..shape }, false).await;
    let mut setups = Vec::new();
    for &route in &plan.routes {
        for &language in &plan.languages {
            setups.extend(programs.iter().map(|&ksr| Setup { ksr, route, language }));
        }
    }
    for setup in &setups {
        for &size in &plan.sizes {
            eprintln!("{}: {size} agents", setup.column());
            let mut record = |outcome| report.record(&setup.column(), Step::Fleet, outcome);
            if let Err(why) = on_ksr(&cluster, setup, size, plan, |figures| record(Ok(figures))).await {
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
    &Setup { ksr, route, language }: &Setup<'_>,
    size: usize,
    plan: &Plan,
    mut record: impl FnMut(Vec<Figure>),
) -> Outcome<()> {
    let mut site = Site::start(cluster, ksr, route).await?;
    site.target.etcd.limit_cpu(plan.etcd_cores);
    let label = format!("{size} agents");
    let started = Instant::now();
    let agents = Agents::start(ksr, language, site.endpoint(), None, cluster.shape.sample_nodes(size)).await?;
    record(vec![Figure::seconds(format!("{label}, until all are ready"), started.elapsed())]);
    let mut pods = vec![0; cluster.shape.nodes];
    (0..cluster.shape.pods).for_each(|pod| pods[cluster.shape.node_of(pod)] += 1);
    agents.until("have their node's pods", |at, agent| agent.contents.pods.len() == pods[agents.nodes[at]]).await?;
    let contents = agents.contents();
    let peers = agents.fleet.each(|agent| agent.contents.sets.values().sum::<usize>());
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
        churn_run.figures(&label, &agents.take_seen(&contents)?)
    };
    // An etcd that is short of CPU can pause for a pod's whole life, and then no agent sees that pod.
    if plan.etcd_cores.is_none() {
        record(repeat(plan.runs, churn_run).await?);
    }
    let before = site.target.etcd.process().cpu();
    sleep(IDLE).await;
    let share = (site.target.etcd.process().cpu() - before).div_duration_f64(IDLE);
    record(vec![Figure::number(format!("{label}, CPU of etcd when idle"), 100.0 * share, "% of a core")]);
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
