//! Takes ksr, and any program with contiv-ksr's command line, through the same steps on a large
//! cluster, and compares them with what the two servers need by themselves.

mod agents;
mod api;
mod changes;
mod cluster;
mod custom;
mod firewall;
mod floor;
mod hostile;
mod kinds;
mod landings;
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
mod trial;
mod wait;
mod widgets;

use std::process::ExitCode;

use clap::Parser;

use crate::cluster::Cluster;
use crate::objects::Shape;
use crate::options::Options;
use crate::report::{Report, SERVERS};
use crate::step::Step;
use crate::trial::{Program, Trial};

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    let (shape, programs) = (Shape { pods: options.pods as usize }, options.programs());
    let mut report = Report::new(programs.iter().map(|program| program.name.clone()).collect());
    if !options.steps_for(&programs[0]).is_empty() {
        let cluster = Cluster::start(shape, options.wants(Step::Custom)).await;
        for program in &programs {
            measure(&cluster, program, &options, &mut report).await;
        }
        println!("\n{}", cluster.description);
    }
    if options.wants(Step::Firewall) {
        let outcome = firewall::measure(&programs[0], options.runs(&programs[0])).await;
        report.record(&programs[0].name, Step::Firewall, outcome);
    }
    println!("\n{}", report.table());
    if report.only_peers_failed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn measure(cluster: &Cluster, program: &Program, options: &Options, report: &mut Report) {
    // Steps share one synced process, until one fails and leaves it in an unknown state.
    let mut synced: Option<Trial> = None;
    let mut can_sync = true;
    for step in options.steps_for(program) {
        let column = if matches!(step, Step::Floor | Step::Lists) { SERVERS } else { &program.name };
        eprintln!("{column}: {step}");
        let runs = options.runs(program);
        if step >= Step::Lists {
            synced = None;
        }
        let outcome = async {
            match step {
                Step::Cold => {
                    let (trial, figures) =
                        steps::cold_sync(cluster, program, runs).await.inspect_err(|_| can_sync = false)?;
                    synced = Some(trial);
                    return Ok(figures);
                }
                Step::Lists => return lists::compare(cluster, runs).await,
                Step::Custom => return custom::cold_sync(cluster, program, runs).await,
                Step::Hostile => return hostile::measure(cluster, program).await,
                Step::Agents => return agents::fan_out(cluster, program).await,
                _ if !can_sync => return Err("it has no cold sync to start from".to_owned()),
                _ => {}
            }
            let mut trial = match synced.take() {
                Some(trial) => trial,
                None => steps::cold_sync(cluster, program, 1).await.inspect_err(|_| can_sync = false)?.0,
            };
            let figures = match step {
                Step::Floor => floor::measure(cluster, &trial, runs).await,
                Step::Memory => steps::memory(&trial).await,
                Step::Relist => steps::relist(cluster, &trial).await,
                Step::Idle => steps::idle_latency(cluster, &trial).await,
                Step::Loaded => steps::loaded_latency(cluster, &trial).await,
                Step::Burst => steps::burst(cluster, &trial).await,
                Step::Restart => steps::restart(cluster, program, &mut trial).await,
                Step::Refill => steps::refill(&mut trial).await,
                Step::Cold | Step::Lists | Step::Custom | Step::Hostile | Step::Agents | Step::Firewall => {
                    unreachable!()
                }
            }?;
            trial.verify().await?;
            synced = Some(trial);
            Ok(figures)
        };
        report.record(column, step, outcome.await);
    }
}
