//! Implements the steps that measure a reflector of the `contiv` schema.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use harness::reqwest::Method;
use tokio::time::{sleep, sleep_until};

use crate::arrivals;
use crate::changes::Change;
use crate::cluster::Cluster;
use crate::commits::Commits;
use crate::outcome::{Outcome, text};
use crate::report::Figure;
use crate::trial::{Program, Trial};

/// Lets the reflector finish with one change before the next is made.
const IDLE_PAUSE: Duration = Duration::from_millis(1);
const LOADED_CHANGES: usize = 2_500;
const CHANGES_PER_SECOND: u32 = 500;
const GRACE_PERIOD: Duration = Duration::from_secs(30);

pub async fn relist(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let ksr = &trial.process;
    let commits = trial.rest().await?;
    // The API server's metrics prove that the pods were sent again. Each pod is a little smaller in a list.
    let most_of_a_list = 0.9 * (cluster.shape.pods * cluster.changes.pod_bytes()) as f64;
    let relisted = async {
        let before = cluster.bytes_of_pods_listed().await?;
        let (code, body) = ksr.request(Method::POST, "/debug/resync").await;
        if code != 202 {
            return Err(format!("/debug/resync answered {code}: {body}"));
        }
        loop {
            trial.settled(&commits).await;
            let is_sent = cluster.bytes_of_pods_listed().await? - before >= most_of_a_list;
            if is_sent && ksr.reflector("contiv/pods").await["state"] == "synced" {
                return Ok(());
            }
        }
    };
    trial.run(relisted).await?;
    Ok(vec![Figure::mib("Memory, peak through a relist", ksr.peak_mib())])
}

pub async fn one_at_a_time(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let commits = trial.rest().await?;
    let count = cluster.changes.available();
    let cpu_before = trial.process.cpu();
    let one_by_one = async {
        let mut changes = Vec::new();
        for pod in 0..count {
            let change = cluster.changes.make(pod).await?;
            commits.of(&change).await?;
            changes.push(change);
            sleep(IDLE_PAUSE).await;
        }
        percentiles("Change to key, idle", &changes, &commits).await
    };
    let mut figures = trial.run(one_by_one).await?;
    figures
        .push(Figure::seconds(format!("{count} changes one at a time, its own CPU"), trial.process.cpu() - cpu_before));
    Ok(figures)
}

pub async fn loaded_latency(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let commits = trial.rest().await?;
    let count = LOADED_CHANGES.min(cluster.changes.available());
    let started = Instant::now();
    // Changes follow a fixed schedule, so that a slow write does not lighten the load.
    let due = async |pod: usize| {
        sleep_until((started + Duration::from_secs(pod as u64) / CHANGES_PER_SECOND).into()).await;
        cluster.changes.make(pod).await
    };
    let paced = async {
        let changes: Vec<_> = stream::iter(0..count).map(due).buffer_unordered(count).try_collect().await?;
        percentiles(&format!("Change to key, at {CHANGES_PER_SECOND} a second"), &changes, &commits).await
    };
    trial.run(paced).await
}

async fn percentiles(label: &str, changes: &[Change], commits: &Commits) -> Outcome<Vec<Figure>> {
    let mut times = Vec::new();
    for change in changes {
        times.push(commits.of(change).await? - change.sent);
    }
    Ok(Figure::percentiles(label, times))
}

/// A change's lag counts from when a plain watcher got it, so a slow API server is left out.
pub async fn burst(cluster: &Cluster, trial: &Trial) -> Outcome<Vec<Figure>> {
    let commits = trial.rest().await?;
    let count = cluster.changes.available();
    let cut_before = cluster.watches_cut().await?;
    let arrivals = arrivals::watch(cluster, count).await?;
    let cpu_before = trial.process.cpu();
    let all_landed = async {
        let changes = cluster.changes.burst(count).await?;
        let arrivals = arrivals.await.map_err(text)??;
        let mut lags = Vec::new();
        for change in changes {
            let arrived = arrivals.times.get(&change.serial).ok_or("the plain watcher missed a change")?;
            lags.push(commits.of(&change).await?.saturating_duration_since(*arrived));
        }
        Ok((lags, arrivals.cuts))
    };
    let (lags, plain_cuts) = trial.run(all_landed).await?;
    let mut figures = Figure::percentiles(&format!("Burst of {count}, lag"), lags);
    figures.push(Figure::seconds(format!("Burst of {count}, its own CPU"), trial.process.cpu() - cpu_before));
    let cut = cluster.watches_cut().await? - cut_before;
    figures.push(Figure::count(format!("Burst of {count}, watches that the API server cut"), cut as usize));
    figures.push(Figure::count(format!("Burst of {count}, of those the plain watcher's"), plain_cuts));
    Ok(figures)
}

pub async fn restart(cluster: &Cluster, program: &Program, trial: &mut Trial) -> Outcome<Vec<Figure>> {
    let commits = trial.rest().await?;
    // The harness panics at the end of the grace period, and a slow peer must not end the run.
    let stop = tokio::time::timeout(GRACE_PERIOD - Duration::from_secs(1), trial.process.terminate());
    stop.await.map_err(|_| "it did not stop on SIGTERM")?;
    // The change is to the last pod of the list, so the whole list must be read to find it.
    let change = cluster.changes.make(0).await?;
    let started = Instant::now();
    trial.process = program.spawn(cluster, &trial.target, None);
    let caught_up = async {
        commits.of(&change).await?;
        Ok(trial.settled(&commits).await)
    };
    let settled = trial.run(caught_up).await?;
    Ok(vec![
        Figure::seconds("Restart on a full store", settled - started),
        Figure::count("Restart, needless writes", commits.writes()? - 1),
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
