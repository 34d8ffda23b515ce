//! Takes ksr, and any program with contiv-ksr's command line, through the same steps on a large
//! cluster, and compares them with client-go's informers and with what the two servers need by themselves.

mod addresses;
mod api;
mod arrivals;
mod body;
mod changes;
mod cluster;
mod cluster_policies;
mod cold;
mod commits;
mod custom;
mod firewall;
mod fleet;
mod floor;
mod hostile;
mod informer;
mod kinds;
mod lists;
mod objects;
mod options;
mod outcome;
mod pod;
mod report;
mod serial;
mod step;
mod steps;
mod target;
mod tenant_inputs;
mod tenants;
mod trial;
mod verdict_inputs;
mod verdicts;
mod wait;
mod widgets;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::{Builder, Runtime};

use crate::cluster::Cluster;
use crate::objects::Shape;
use crate::options::Options;
use crate::outcome::Outcome;
use crate::report::{Figure, Report, SERVERS, repeat};
use crate::step::Step;
use crate::target::Expected;
use crate::trial::{Program, Trial};

fn main() -> ExitCode {
    let options = Options::parse();
    if let [endpoint, node] = &options.be_agent[..] {
        return Builder::new_current_thread().enable_all().build().unwrap().block_on(fleet::be_agent(endpoint, node));
    }
    let report = Runtime::new().unwrap().block_on(measure_all(&options));
    println!("\n{}", report.table());
    let is_other_program = |column: &String| options.programs()[1..].iter().any(|other| other.name == *column);
    if report.failed_columns().all(is_other_program) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn measure_all(options: &Options) -> Report {
    let shape = Shape::new(options.pods as usize);
    let programs = options.programs();
    let mut report = Report::default();
    let ksr = &programs[0];
    let wants_cluster = [Step::Cold, Step::Agent, Step::Addresses].into_iter().any(|step| options.wants(step));
    if wants_cluster || !options.steps_for(ksr).is_empty() {
        let cluster = Cluster::start(shape, options.wants(Step::Custom)).await;
        if options.wants(Step::Cold) {
            cold::measure(&cluster, options, &mut report).await;
        }
        for program in &programs {
            let mut synced = None;
            for step in options.steps_for(program) {
                let column = if step == Step::Lists { SERVERS } else { &program.name };
                eprintln!("{column}: {step}");
                report.record(column, step, measure(step, &cluster, program, options.runs, &mut synced).await);
            }
        }
        if options.wants(Step::Agent) {
            fleet::compare_one(&cluster, ksr, options.runs, &mut report).await;
        }
        if options.wants(Step::Addresses) {
            addresses::measure(&cluster, ksr, options.runs, &mut report).await;
        }
        println!("\n{}", cluster.description);
    }
    let plan = fleet::Plan {
        sizes: options.agents.iter().map(|size| size.get()).collect(),
        routes: options.routes.clone(),
        languages: options.clients.clone(),
        etcd_cores: options.etcd_cores,
        informers: options.informers,
        runs: options.runs,
    };
    if options.wants(Step::Fleet) {
        let builds = Vec::from_iter(programs.iter().filter(|program| !program.is_peer));
        fleet::grow(shape, &builds, &plan, &mut report).await;
    }
    if options.wants(Step::Replicas) {
        fleet::lose_a_replica(shape, ksr, &plan, &mut report).await;
    }
    if options.wants(Step::Firewall) {
        firewall::measure(programs, options.runs, &mut report).await;
    }
    if options.wants(Step::Verdicts) {
        verdicts::measure(&options.programs()[0], &mut report).await;
    }
    report
}

/// The steps share one synced process, until a step fails and leaves the process in an unknown state.
async fn measure(
    step: Step,
    cluster: &Cluster,
    program: &Program,
    runs: u32,
    synced: &mut Option<Trial>,
) -> Outcome<Vec<Figure>> {
    let earlier = synced.take().filter(|_| step < Step::Lists);
    let mut trial = match (step, earlier) {
        (Step::Lists, _) => return lists::compare(cluster, runs).await,
        (Step::Custom, _) => return custom::cold_sync(cluster, program, runs).await,
        (Step::Tenants, _) => return tenants::measure(cluster, program).await,
        (Step::ClusterPolicies, _) => return cluster_policies::measure(cluster, program, runs).await,
        (Step::Hostile, _) => return repeat(runs, async |_| hostile::measure(cluster, program).await).await,
        (_, Some(trial)) => trial,
        (_, None) => Trial::sync(cluster, program, None, Expected::contiv(cluster.shape)).await?.0,
    };
    let figures = match step {
        Step::Relist => steps::relist(cluster, &trial).await,
        Step::Idle => steps::one_at_a_time(cluster, &trial).await,
        Step::Loaded => steps::loaded_latency(cluster, &trial).await,
        Step::Burst => steps::burst(cluster, &trial).await,
        Step::Restart => steps::restart(cluster, program, &mut trial).await,
        Step::Refill => steps::refill(&mut trial).await,
        other => unreachable!("{other} needs no synced process"),
    }?;
    trial.verify().await?;
    *synced = Some(trial);
    Ok(figures)
}
