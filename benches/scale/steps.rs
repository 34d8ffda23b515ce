//! What a reflector of the `contiv` schema is put through.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use harness::reqwest::Method;
use tokio::time::{sleep, sleep_until};

use crate::changes::Change;
use crate::cluster::Cluster;
use crate::landings::Landings;
use crate::outcome::Outcome;
use crate::report::{COLD_SYNC, Figure, medians, show_run};
use crate::target::Expected;
use crate::trial::{Program, Trial};

const IDLE_CHANGES: usize = 1_000;
const IDLE_PAUSE: Duration = Duration::from_millis(10);
const LOADED_CHANGES: usize = 2_500;
const CHANGES_PER_SECOND: u32 = 500;
const GRACE_PERIOD: Duration = Duration::from_secs(30);

/// Also gives the last run, still going.
pub async fn cold_sync(cluster: &Cluster, program: &Program, runs: u32) -> Outcome<(Trial, Vec<Figure>)> {
    let (mut all, mut run) = (Vec::new(), 0);
    loop {
        run += 1;
        let (trial, cost) = Trial::sync(cluster, program, None, Expected::contiv(cluster.shape)).await?;
        let figures = cost.figures(COLD_SYNC);
        show_run(run, runs, &figures);
        all.push(figures);
        if run == runs {
            return Ok((trial, medians(&all)));
        }
    }
}

pub async fn memory(trial: &Trial) -> Outcome<Vec<Figure>> {
    trial.rest().await?;
    Ok(vec![
        Figure::mib("Memory, peak", trial.process.peak_mib()),
        Figure::mib("Memory, steady", trial.process.resident_mib()),
    ])
}

pub async fn relist(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let (ksr, landings) = (&trial.process, trial.rest().await?);
    // The API server is the witness that the pods were sent again. In a list each is a little smaller.
    let most_of_a_list = 0.9 * (cluster.shape.pods * cluster.changes.pod_bytes()) as f64;
    let relisted = async {
        let before = cluster.bytes_of_pods_listed().await?;
        let (code, body) = ksr.request(Method::POST, "/debug/resync").await;
        if code != 202 {
            return Err(format!("/debug/resync answered {code}: {body}"));
        }
        loop {
            trial.settled(&landings).await;
            let is_sent = cluster.bytes_of_pods_listed().await? - before >= most_of_a_list;
            if is_sent && ksr.reflector("contiv/pods").await["state"] == "synced" {
                return Ok(());
            }
        }
    };
    trial.run(relisted).await?;
    Ok(vec![Figure::mib("Memory, peak through a relist", ksr.peak_mib())])
}

pub async fn idle_latency(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let landings = trial.rest().await?;
    let one_by_one = async {
        let mut changes = Vec::new();
        for pod in 0..IDLE_CHANGES.min(cluster.changes.available()) {
            let change = cluster.changes.make(pod).await?;
            landings.of(&change).await?;
            changes.push(change);
            sleep(IDLE_PAUSE).await;
        }
        percentiles("Change to key, idle", &changes, &landings).await
    };
    trial.run(one_by_one).await
}

pub async fn loaded_latency(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let landings = trial.rest().await?;
    let (count, started) = (LOADED_CHANGES.min(cluster.changes.available()), Instant::now());
    // On a fixed schedule, so that a slow write does not lighten the load.
    let due = async |pod: usize| {
        sleep_until((started + Duration::from_secs(pod as u64) / CHANGES_PER_SECOND).into()).await;
        cluster.changes.make(pod).await
    };
    let paced = async {
        let changes: Vec<_> = stream::iter(0..count).map(due).buffer_unordered(count).try_collect().await?;
        percentiles(&format!("Change to key, at {CHANGES_PER_SECOND} a second"), &changes, &landings).await
    };
    trial.run(paced).await
}

async fn percentiles(label: &str, changes: &[Change], landings: &Landings) -> Outcome<Vec<Figure>> {
    let mut times = Vec::new();
    for change in changes {
        times.push(landings.of(change).await? - change.sent);
    }
    times.sort_unstable();
    let figure =
        |rank: usize| Figure::millis(format!("{label}, p{rank}"), times[(times.len() * rank).div_ceil(100) - 1]);
    Ok([50, 99].map(figure).into())
}

pub async fn burst(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let landings = trial.rest().await?;
    let (count, cpu_before, started) = (cluster.changes.available(), trial.process.cpu(), Instant::now());
    let all_landed = async {
        let (mut written, mut landed) = (started, started);
        for change in cluster.changes.burst(count).await? {
            written = written.max(change.written);
            landed = landed.max(landings.of(&change).await?);
        }
        Ok((written, landed))
    };
    let (written, landed) = trial.run(all_landed).await?;
    Ok(vec![
        Figure::seconds(format!("Burst of {count}, CPU of the reflector"), trial.process.cpu() - cpu_before),
        Figure::millis(format!("Burst of {count}, lag at its end"), landed - written),
        Figure::seconds(format!("Burst of {count}, first change to last key"), landed - started),
    ])
}

pub async fn restart(cluster: &Cluster, program: &Program, trial: &mut Trial) -> Outcome<Vec<Figure>> {
    let landings = trial.rest().await?;
    // The harness panics at the end of the grace period, and a slow peer must not end the run.
    let stop = tokio::time::timeout(GRACE_PERIOD - Duration::from_secs(1), trial.process.terminate());
    stop.await.map_err(|_| "it did not stop on SIGTERM")?;
    // The last pod of the list, so the whole list must be read to find it.
    let change = cluster.changes.make(0).await?;
    let started = Instant::now();
    trial.process = program.spawn(cluster, &trial.target, None);
    let caught_up = async {
        landings.of(&change).await?;
        Ok(trial.settled(&landings).await)
    };
    let settled = trial.run(caught_up).await?;
    Ok(vec![
        Figure::seconds("Restart on a full store", settled - started),
        Figure::count("Restart, needless writes", landings.writes()? - 1),
    ])
}

pub async fn refill(trial: &mut Trial) -> Outcome<Vec<Figure>> {
    trial.rest().await?;
    trial.target.etcd.wipe();
    // A lone member waits out an election timeout before it serves, which would count as refill time.
    trial.target.etcd.flags = vec!["--heartbeat-interval=10".to_owned(), "--election-timeout=50".to_owned()];
    let started = Instant::now();
    trial.target.etcd.start().await;
    trial.target.store = trial.target.etcd.store().await;
    trial.run(trial.target.filled(&trial.expected)).await?;
    Ok(vec![Figure::seconds("Refill after a wipe", started.elapsed())])
}
