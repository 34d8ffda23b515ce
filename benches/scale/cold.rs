//! Measures cold syncs of every program, of the informers, and of the servers alone. They run alternately, so that a
//! drift in the machine's speed affects them all alike.

use std::time::{Duration, Instant};

use harness::Process;

use crate::cluster::Cluster;
use crate::informer::{self, ALL_KINDS, Listing};
use crate::options::Options;
use crate::outcome::Outcome;
use crate::report::{COLD_SYNC, Figure, Report, Runs, SERVERS};
use crate::step::Step;
use crate::target::{Expected, objects_prefix};
use crate::trial::{Cost, Program, Trial};
use crate::wait::until_ready;
use crate::{firewall, floor};

pub async fn measure(cluster: &Cluster, options: &Options, report: &mut Report) {
    let mut runs = Runs::default();
    let mut values = Vec::new();
    for _ in 0..options.runs {
        for program in options.programs() {
            let outcome = sync(cluster, &program).await;
            if let (Ok((trial, _)), true) = (&outcome, values.is_empty()) {
                values = trial.target.store.all(&objects_prefix()).await.into_values().collect();
            }
            runs.add(&program.name, outcome.map(|(_, figures)| figures));
        }
        runs.add("ksr, firewall", sync_firewall(cluster, &options.programs()[0]).await);
        runs.add(SERVERS, floor::measure(cluster, &values).await);
        for listing in [Listing::Streamed, Listing::Whole] {
            runs.add(listing.column(), fill_caches(cluster, listing).await);
        }
    }
    runs.record(Step::Cold, report);
}

async fn sync(cluster: &Cluster, program: &Program) -> Outcome<(Trial, Vec<Figure>)> {
    let (trial, cost) = Trial::sync(cluster, program, None, Expected::contiv(cluster.shape)).await?;
    trial.rest().await?;
    let figures = cost.figures(COLD_SYNC, &trial.process);
    Ok((trial, figures))
}

async fn sync_firewall(cluster: &Cluster, ksr: &Program) -> Outcome<Vec<Figure>> {
    let api_server_before = cluster.api.process().cpu();
    let (process, _target, wall) = firewall::sync(ksr, &cluster.api, &["firewall"]).await?;
    Ok(figures(cluster, &process, wall, api_server_before))
}

async fn fill_caches(cluster: &Cluster, listing: Listing) -> Outcome<Vec<Figure>> {
    let started = Instant::now();
    let api_server_before = cluster.api.process().cpu();
    let process = informer::spawn(cluster, cluster.api.port, listing, ALL_KINDS, "");
    until_ready(&process).await?;
    Ok(figures(cluster, &process, started.elapsed(), api_server_before))
}

fn figures(cluster: &Cluster, process: &Process, wall: Duration, api_server_before: Duration) -> Vec<Figure> {
    let api_server_cpu = cluster.api.process().cpu() - api_server_before;
    Cost { wall, own_cpu: process.cpu(), api_server_cpu, etcd_cpu: None }.figures(COLD_SYNC, process)
}
