//! Measures a run of steady churn: how long a change takes to reach its node, and what it costs the servers.

use std::cell::Cell;
use std::time::{Duration, Instant};

use harness::Process;
use tokio::time::sleep;

use super::churn::{self, CHANGES_PER_LIFE, Moment};
use crate::cluster::Cluster;
use crate::outcome::Outcome;
use crate::report::Figure;

/// A run is long enough to include the agents' periodic upkeep.
const DURATION: Duration = Duration::from_secs(20);
/// The last change has this long to arrive.
const GRACE: Duration = Duration::from_secs(1);

pub struct ChurnRun {
    made: Vec<Moment>,
    changes: usize,
    lasted: Duration,
    /// This is the CPU time of the API server and of the processes in `servers`.
    cpu: Duration,
    /// This is the CPU time of the first of the `servers`, which is etcd.
    etcd_cpu: Option<Duration>,
}

impl ChurnRun {
    /// The pods come and go on these nodes.
    pub async fn run(cluster: &Cluster, nodes: &[usize], seed: u32, servers: &[&Process]) -> Self {
        let cpu = || servers.iter().map(|server| server.cpu()).sum::<Duration>() + cluster.api.process().cpu();
        let before = cpu();
        let etcd_before = servers.first().map(|etcd| (etcd, etcd.cpu()));
        let started = Instant::now();
        let is_over = Cell::new(false);
        let end = async {
            sleep(DURATION).await;
            is_over.set(true);
        };
        let ((lives, made), ()) = tokio::join!(churn::run(cluster, nodes, seed.into(), &is_over), end);
        sleep(GRACE).await;
        let changes = lives * CHANGES_PER_LIFE;
        let etcd_cpu = etcd_before.map(|(etcd, before)| etcd.cpu() - before);
        Self { made, changes, lasted: started.elapsed(), cpu: cpu() - before, etcd_cpu }
    }

    pub fn micros_per_change(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.changes as f64
    }

    /// Returns how long each change took to reach its node, or an error if a change never arrived.
    pub fn waits(&self, seen: &[Moment]) -> Outcome<Vec<Duration>> {
        let mut waits = Vec::new();
        for made in &self.made {
            let sightings = seen.iter().filter(|seen| seen.pod == made.pod && seen.stage >= made.stage);
            let first = sightings.map(|seen| seen.time).min();
            let first = first.ok_or_else(|| format!("a change to {} never reached its node", made.pod))?;
            waits.push(first.duration_since(made.time).unwrap_or_default());
        }
        Ok(waits)
    }

    pub fn figures(&self, label: &str, seen: &[Moment]) -> Outcome<Vec<Figure>> {
        let mut figures = Figure::percentiles(&format!("{label}, change to its node"), self.waits(seen)?);
        let seconds = self.lasted.as_secs_f64();
        figures.push(Figure::number(format!("{label}, pod changes"), self.changes as f64 / seconds, " a second"));
        let share = |of: &str, cpu: Duration| {
            Figure::number(format!("{label}, CPU of {of}"), 100.0 * cpu.as_secs_f64() / seconds, "% of a core")
        };
        figures.push(share("all servers", self.cpu));
        figures.extend(self.etcd_cpu.map(|cpu| share("etcd", cpu)));
        Ok(figures)
    }
}
