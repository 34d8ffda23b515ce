//! The soak test runs two replicas and a three-member etcd under random faults and steady churn on every kind. An observer on etcd checks each
//! change as it happens, and at the end the store is compared with the cluster. Neither check uses ksr's code. Agents
//! watch as well, directly and through etcd's gRPC proxy.

mod churn;
mod etcd_path;
mod faults;
mod firewall;
mod kinds;
mod observer;
mod views;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use faults::{Fault, Rig};
use firewall::FirewallAgent;
use harness::GrpcProxy;
use views::Agent;

#[derive(Parser)]
#[command(name = "scripts/soak", bin_name = "scripts/soak")]
struct Options {
    /// Decides the changes and the order of the faults
    #[arg(long, default_value = "1")]
    seed: u64,
    /// How long to keep injecting faults
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Allocators round up, and buffers grow once to their working size.
const MEMORY_GROWTH_ALLOWED: f64 = 1.15;
/// The last fault may have been a wipe. An agent behind the proxy needs a poll to notice that, and then two
/// heartbeats.
const AGENTS_TIMEOUT: Duration = Duration::from_secs(90);

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut rig = Rig::start().await;
    let proxy = GrpcProxy::to(&rig.world.etcd).await;
    let routes =
        [("the direct view", rig.endpoints_for_agents()), ("the view behind the proxy", vec![proxy.endpoint()])];
    let agents = routes.each_ref().map(|(name, endpoints)| Agent::start(name, endpoints, rig.observer.deletes()));
    let firewalls = routes.each_ref().map(|(_, endpoints)| FirewallAgent::start(endpoints));
    let guarded_churn = firewall::start(rig.world.api.new_client(), random.fork()).await;
    let churn = churn::Churn::start(rig.world.api.new_client(), random.fork(), rig.observer.deletes());

    let started = Instant::now();
    let mut deck = Vec::new();
    let mut recoveries = BTreeMap::<Fault, Vec<Duration>>::new();
    let mut memory = Vec::new();
    while started.elapsed() < options.duration {
        if deck.is_empty() {
            deck = Fault::ALL.to_vec();
            random.shuffle(&mut deck);
        }
        let fault = deck.pop().unwrap();
        let took = rig.inject(fault, &mut random).await;
        recoveries.entry(fault).or_default().push(took);
        memory.push(rig.survivor.resident_mib());
        eprintln!("{:5} s  {:44} {:6.2} s", started.elapsed().as_secs(), fault.describe().0, took.as_secs_f64());
    }

    guarded_churn.abort();
    let changes = churn.stop().await;
    rig.settle().await;
    let (wanted, mut violations) = kinds::compare(&rig.world).await;
    let keys = wanted.len();
    let settled = Instant::now();
    let allowed = firewall::allowed_by_the_cluster(&rig.world.kube).await;
    let are_equal = || {
        agents.iter().all(|each| each.is_equal_to(&wanted)) && firewalls.iter().all(|each| each.is_equal_to(&allowed))
    };
    while !are_equal() && settled.elapsed() < AGENTS_TIMEOUT {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    violations.extend(agents.iter().flat_map(|agent| agent.finish(&wanted)));
    violations.extend(firewalls.iter().flat_map(|agent| agent.finish(&allowed)));
    let (observed, seen) = rig.observer.finish();
    violations.extend(seen);
    println!("\nseed {}, {} s, {} faults, {changes} changes", options.seed, started.elapsed().as_secs(), memory.len());
    let on_time = report_recoveries(recoveries);
    let flat = report_memory(&memory);
    println!("{observed} events observed, {keys} keys compared, {} violations", violations.len());
    violations.iter().take(20).for_each(|violation| println!("  {violation}"));
    if violations.is_empty() && on_time && flat { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn report_recoveries(recoveries: BTreeMap<Fault, Vec<Duration>>) -> bool {
    println!("\n{:44} {:>5} {:>8} {:>8} {:>8}", "fault", "count", "median", "worst", "target");
    let mut all_on_time = true;
    for (fault, mut times) in recoveries {
        times.sort();
        let (name, target) = fault.describe();
        let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64());
        let on_time = target.is_none_or(|target| worst <= f64::from(target));
        let target = target.map_or("-".to_owned(), |target| format!("{target} s"));
        println!(
            "{name:44} {:5} {median:6.2} s {worst:6.2} s {target:>8}{}",
            times.len(),
            if on_time { "" } else { "  MISSED" }
        );
        all_on_time &= on_time;
    }
    all_on_time
}

/// The first quarter, in which the cluster fills, is left out of the verdict.
fn report_memory(samples: &[f64]) -> bool {
    let peaks: Vec<_> =
        samples.chunks(samples.len().div_ceil(4).max(1)).map(|part| part.iter().copied().fold(0.0, f64::max)).collect();
    let flat = peaks.iter().skip(2).all(|peak| *peak <= peaks[1] * MEMORY_GROWTH_ALLOWED);
    println!(
        "\nMiB of the instance that is never killed, by quarter: {peaks:.1?}{}",
        if flat { "" } else { "  GROWING" }
    );
    flat
}
