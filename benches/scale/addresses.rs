//! Measures an agent that knows who has every address, on ksr and on informers.

use std::hint::black_box;
use std::net::IpAddr;
use std::process::Command;
use std::time::{Instant, SystemTime};

use harness::objects::{pod, with};
use harness::{Process, V1};
use ksr::client::{Client, Lookup};
use serde_json::json;

use crate::cluster::Cluster;
use crate::firewall::sync_with;
use crate::informer::{self, Listing};
use crate::objects::{cluster_ip, node_address};
use crate::outcome::{Outcome, text};
use crate::report::{Figure, KSR, Report, median, repeat};
use crate::step::Step;
use crate::target::{Target, spread};
use crate::trial::Program;
use crate::wait::{bounded, until_printed, until_ready};

const LOOKUPS: usize = 100_000;
const PASSES: usize = 21;

pub async fn measure(cluster: &Cluster, ksr: &Program, runs: u32, report: &mut Report) {
    eprintln!("{KSR}: {}", Step::Addresses);
    let shape = cluster.shape;
    let pods = spread(shape.pods).map(|pod| shape.place(pod).ip);
    let samples = Vec::from_iter(pods.chain([cluster_ip(0), node_address(0)])).join(" ");
    let mut answers = Vec::new();
    let on_informers = repeat(runs, async |_| {
        let mut command = informer::command(cluster, cluster.api.port, Listing::Streamed, "pods,services,nodes");
        start(command.args(["-whois", &samples]), &mut answers).await
    });
    report.record(Listing::Streamed.column(), Step::Addresses, on_informers.await);
    let on_ksr = async {
        let (process, mut target, took) = sync_with(ksr, &cluster.api, &["addresses"], "").await?;
        let mut agent = Command::new(ksr.path.with_file_name("examples/address-agent"));
        agent.arg(target.etcd.endpoint()).args(samples.split(' '));
        let mut figures = repeat(runs, async |_| start(&mut agent, &mut answers).await).await?;
        figures.extend([
            Figure::number("Addresses, a lookup", time_lookups(cluster, &target).await?, " ns"),
            Figure::count("Addresses, keys", target.store.count(&format!("{V1}addresses/")).await),
            Figure::seconds("Addresses, cold sync", took),
            Figure::mib("Addresses, peak memory of ksr", process.peak_mib()),
            count_writes(cluster, &target).await?,
            peak_through_a_wipe(&mut agent, &mut target).await?,
        ]);
        Ok(figures)
    };
    report.record(KSR, Step::Addresses, on_ksr.await);
}

/// Every agent must give the `answers` of the first.
async fn start(command: &mut Command, answers: &mut Vec<String>) -> Outcome<Vec<Figure>> {
    let process = Process::spawn(command);
    until_ready(&process).await?;
    let own = Vec::from_iter(process.log().lines().filter(|line| line.starts_with("owner ")).map(str::to_owned));
    if own.is_empty() || !(answers.is_empty() || *answers == own) {
        return Err(format!("it answers {own:?}, and the first agent {answers:?}"));
    }
    *answers = own;
    Ok(vec![
        Figure::mib("Addresses, peak memory of an agent", process.peak_mib()),
        Figure::mib("Addresses, memory of an agent when ready", process.resident_mib()),
    ])
}

/// After a wipe, the agent reads all keys again while it keeps its last state.
async fn peak_through_a_wipe(agent: &mut Command, target: &mut Target) -> Outcome<Figure> {
    let process = Process::spawn(agent);
    until_ready(&process).await?;
    target.etcd.wipe();
    target.etcd.start().await;
    until_printed(&process, "read again").await?;
    Ok(Figure::mib("Addresses, peak memory of an agent through a wipe", process.peak_mib()))
}

/// Returns the mean time to find a random pod and read its name, in the median pass.
async fn time_lookups(cluster: &Cluster, target: &Target) -> Outcome<f64> {
    let mut view = Client::new([target.etcd.endpoint()]).map_err(text)?.view().addresses().start().map_err(text)?;
    while bounded(async { Ok(view.next().await) }).await?.staleness().is_some() {}
    let snapshot = view.state().ok_or("the view has no state")?.snapshot();
    let mut random = fastrand::Rng::with_seed(1);
    let address = |_| cluster.shape.place(random.usize(..cluster.shape.pods)).ip.parse().unwrap();
    let addresses: Vec<IpAddr> = (0..LOOKUPS).map(address).collect();
    let now = SystemTime::now();
    let mut nanos = Vec::new();
    for _ in 0..PASSES {
        let started = Instant::now();
        for address in black_box(&addresses) {
            match snapshot.addresses().lookup(*address, now) {
                Lookup::Owner(owner) => black_box(owner.name().bytes().next()),
                other => return Err(format!("{address} gives {other:?}")),
            };
        }
        nanos.push(started.elapsed().as_secs_f64() * 1e9 / LOOKUPS as f64);
    }
    Ok(median(nanos))
}

/// Changes a label that the keys do not have. A pod that is created afterwards shows when ksr has seen those changes.
async fn count_writes(cluster: &Cluster, target: &Target) -> Outcome<Figure> {
    let prefix = format!("{V1}addresses/");
    let before = target.store.revisions(&prefix).await;
    let changes = cluster.changes.burst(cluster.changes.available()).await?.len();
    let last = with(pod("default", "last"), json!({"status": {"podIP": "192.0.2.1"}}));
    cluster.api.admin.create(&last).await;
    target.store.wait_for(&format!("{prefix}192.0.2.1")).await;
    let after = target.store.revisions(&prefix).await;
    cluster.api.admin.delete(&last).await;
    let written = before.iter().filter(|(key, revision)| after.get(*key) != Some(revision)).count();
    Ok(Figure::count(format!("Addresses, keys written after {changes} changes to other fields"), written))
}
