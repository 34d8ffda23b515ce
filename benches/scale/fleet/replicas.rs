//! Measures a fleet on two replicas that each have an etcd of their own, with TLS, and kills one of them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use harness::{Certificates, Etcd, Ksr, Launch, free_port};
use tokio::time::sleep;

use super::agents::{Agents, Language};
use super::churn;
use super::churn_run::ChurnRun;
use super::faults::recovery;
use super::growth::{IDLE, Plan};
use crate::cluster::Cluster;
use crate::objects::Shape;
use crate::outcome::Outcome;
use crate::report::{Figure, Report, repeat};
use crate::step::Step;
use crate::trial::Program;
use crate::wait::while_running;

/// These are the settings that the chart gives a replica.
const ETCD_FLAGS: [&str; 2] = ["--auto-compaction-retention=5m", "--snapshot-count=5000"];
const SETTINGS: &str = "etcd: {lease: 10s, operation-timeout: 10s, reclaim-space: true}\n";
/// The agents have reported the last change of the churn after this long.
const SETTLE: Duration = Duration::from_secs(5);

struct Replica {
    ksr: Ksr,
    etcd: Etcd,
}

impl Replica {
    async fn start(cluster: &Cluster, ksr: &Program, certificates: &Certificates, port: u16) -> Outcome<Self> {
        let etcd = Etcd::with_socket(&ETCD_FLAGS).await;
        let launch = Launch::new(&ksr.path).config(&(certificates.gateway_settings(port) + SETTINGS));
        let launch = launch.env("KSR_KUBECONFIG", cluster.api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", etcd.socket());
        let ksr = launch.args(&["--schema", "v1", "--resources", "firewall"]).spawn();
        let ready = async {
            while ksr.get("/readyz/gateway").await.0 != 200 {
                sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        };
        while_running(&ksr, ready).await?;
        Ok(Self { ksr, etcd })
    }

    fn peaks(&self, label: &str) -> Vec<Figure> {
        vec![
            Figure::mib(format!("{label}: ksr"), self.ksr.peak_mib()),
            Figure::mib(format!("{label}: etcd"), self.etcd.process().peak_mib()),
        ]
    }
}

pub async fn lose_a_replica(shape: Shape, ksr: &Program, plan: &Plan, report: &mut Report) {
    let size = plan.sizes.iter().copied().fold(2, usize::max);
    let cluster = Cluster::start(Shape { nodes: size.max(shape.nodes), ..shape }, false).await;
    for &language in &plan.languages {
        let column = format!("{}{}", ksr.name, if language == Language::Go { ", Go" } else { "" });
        eprintln!("{column}: {size} agents on two replicas");
        let mut record = |outcome| report.record(&column, Step::Replicas, outcome);
        if let Err(why) = measure(&cluster, ksr, language, size, plan.runs, |figures| record(Ok(figures))).await {
            record(Err(why));
        }
    }
    println!("\nThe replicas: {}", cluster.description);
}

/// This is what is left running after the kill.
struct Survivors {
    replica: Replica,
    halves: Vec<Agents>,
    _certificates: Certificates,
}

/// Starts half the agents on each replica, and kills the first replica.
async fn start_and_kill(
    cluster: &Cluster,
    ksr: &Program,
    language: Language,
    size: usize,
) -> Outcome<(Vec<Figure>, Survivors)> {
    let certificates = Certificates::issue();
    let ports = [free_port(), free_port()];
    let endpoints = ports.map(|port| format!("127.0.0.1:{port}"));
    let mut figures = Vec::new();
    let mut halves = Vec::new();
    let mut replicas = Vec::new();
    // The first half of the fleet knows both replicas, as through a Service, but starts while only the first one runs. So
    // the kill strikes exactly that half, and no load balancer takes CPU from the two cores.
    for (half, name) in ["first", "second"].into_iter().enumerate() {
        let replica = Replica::start(cluster, ksr, &certificates, ports[half]).await?;
        let nodes = Vec::from_iter(cluster.shape.sample_nodes(size).into_iter().skip(half).step_by(2));
        let label = format!("{} agents start on the {name} replica", nodes.len());
        figures.extend(replica.peaks(&format!("Before {label}, peak memory")));
        let started = Instant::now();
        let is_over = Cell::new(false);
        let start = async {
            let agents =
                Agents::start(ksr, language, endpoints[half..].join(","), Some(certificates.folder()), nodes.clone())
                    .await;
            is_over.set(true);
            agents.map(|agents| (agents, started.elapsed()))
        };
        // A recovery is measured under churn, so the start that it is compared with is too.
        let (agents, took) = tokio::join!(start, churn::run(cluster, &nodes, 0, &is_over)).0?;
        sleep(SETTLE).await;
        halves.push(agents);
        figures.push(Figure::seconds(&label, took));
        figures.extend(replica.peaks(&format!("{label}, peak memory")));
        replicas.push(replica);
    }
    let replica = replicas.remove(1);
    let moving = &halves[0];
    let contents = moving.contents();
    let statuses = moving.fleet.each(|agent| agent.statuses.len());
    let started = Instant::now();
    drop(replicas);
    // As at the start, the time ends when every agent is current.
    let is_over = Cell::new(false);
    let recover = async {
        let outcome =
            moving.until("have recovered", |at, agent| agent.statuses.len() > statuses[at] && agent.is_current()).await;
        is_over.set(true);
        outcome.map(|()| started.elapsed())
    };
    let took = tokio::join!(recover, churn::run(cluster, &moving.nodes, 0, &is_over)).0?;
    moving
        .until("hold what they held before", |at, agent| agent.is_current() && agent.contents == contents[at])
        .await?;
    moving.take_seen(&contents)?;
    figures.push(Figure::seconds("The first replica is killed, until its agents have recovered", took));
    Ok((figures, Survivors { replica, halves, _certificates: certificates }))
}

async fn measure(
    cluster: &Cluster,
    ksr: &Program,
    language: Language,
    size: usize,
    runs: u32,
    mut record: impl FnMut(Vec<Figure>),
) -> Outcome<()> {
    let mut survivors = None;
    let kill_run = async |_| {
        // The agents of the run before must stop first.
        survivors = None;
        let (figures, left) = start_and_kill(cluster, ksr, language, size).await?;
        survivors = Some(left);
        Ok(figures)
    };
    record(repeat(runs, kill_run).await?);
    let Survivors { replica: survivor, halves, .. } = survivors.as_mut().ok_or("--runs must be at least 1")?;

    let label = format!("{size} agents on one replica");
    let nodes = cluster.shape.sample_nodes(size);
    let contents = Vec::from_iter(halves.iter().map(Agents::contents));
    let churn_run = async |run| {
        let churn_run = ChurnRun::run(cluster, &nodes, run, &[survivor.etcd.process(), &survivor.ksr]).await;
        let mut seen = Vec::new();
        for (agents, contents) in halves.iter().zip(&contents) {
            agents.until("hold what they held before", |at, agent| agent.contents == contents[at]).await?;
            seen.extend(agents.take_seen(contents)?);
        }
        churn_run.figures(&label, &seen)
    };
    record(repeat(runs, churn_run).await?);
    let cpu = || survivor.etcd.process().cpu() + survivor.ksr.cpu();
    let before = cpu();
    sleep(IDLE).await;
    let share = 100.0 * (cpu() - before).div_duration_f64(IDLE);
    record(vec![Figure::number(format!("{label}, CPU of ksr and etcd when idle"), share, "% of a core")]);
    record(survivor.peaks(&format!("{label}, peak memory")));

    let wipe = async {
        survivor.etcd.wipe();
        survivor.etcd.start().await;
    };
    let took = recovery(cluster, halves, "the wipe", wipe).await?;
    record(vec![Figure::seconds(format!("{label}, a wipe: until all have recovered"), took)]);
    record(survivor.peaks(&format!("{label}, peak memory through a wipe")));
    Ok(())
}
