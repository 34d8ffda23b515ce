//! Agents on the client library, each watching the pods of its own node.

use std::time::Instant;

use futures_util::future::{join_all, try_join_all};
use harness::V1;
use ksr::client::{Client, Event, Watch};
use ksr::v1::Pod;

use crate::cluster::Cluster;
use crate::outcome::Outcome;
use crate::report::Figure;
use crate::serial::{SERIAL_LABEL, serial_text};
use crate::target::{Expected, spread};
use crate::trial::{Program, Trial};

const MOST_AGENTS: usize = 500;
const CONFIG: &str = "schemas: [v1]\nresources: {pods-by-node: true}\n";

/// One pod changes on every agent's node.
pub async fn fan_out(cluster: &Cluster, ksr: &Program) -> Outcome<Vec<Figure>> {
    let (trial, _) = Trial::sync(cluster, ksr, Some(CONFIG), expected(cluster)).await?;
    let (changes, count) = (&cluster.changes, cluster.shape.nodes().min(MOST_AGENTS));
    let client = Client::new([trial.target.etcd.endpoint()]).map_err(|error| error.to_string())?;
    let started = Instant::now();
    let connecting = (0..count).map(|pod| fresh(client.watch_node(&changes.place(pod).node)));
    let watches = trial.run(async { Ok(join_all(connecting).await) }).await?;
    let connected = started.elapsed();
    trial.rest().await?;

    let agents = try_join_all(watches.into_iter().map(|watch| tokio::spawn(next_change(watch))));
    let started = Instant::now();
    let made = trial.run(changes.burst(count)).await?;
    let received = trial.run(async { agents.await.map_err(|error| error.to_string()) }).await?;
    let (mut written, mut last) = (started, started);
    for (change, (serial, at, _)) in made.iter().zip(&received) {
        if serial.as_ref() != Some(&serial_text(change.serial)) {
            return Err(format!("an agent got {serial:?} in place of change {}", change.serial));
        }
        (written, last) = (written.max(change.written), last.max(*at));
    }
    Ok(vec![
        Figure::seconds(format!("{count} agents, until all have a snapshot"), connected),
        Figure::millis(format!("{count} agents, first change to last agent"), last - started),
        Figure::millis(format!("{count} agents, last change to last agent"), last - written),
    ])
}

fn expected(cluster: &Cluster) -> Expected {
    let (shape, prefix) = (cluster.shape, format!("{V1}pods-by-node/"));
    let key = |pod| {
        let place = shape.place(pod);
        format!("{prefix}{}/{}/{}", place.node, place.namespace, place.name)
    };
    Expected { samples: spread(shape.pods).map(key).collect(), counts: vec![(prefix, shape.pods)] }
}

async fn fresh(mut watch: Watch<Pod>) -> Watch<Pod> {
    while watch.objects().is_none() || !watch.is_fresh() {
        watch.next().await;
    }
    watch
}

/// Gives the watch back, because closing it would take time from the agents that still wait.
async fn next_change(mut watch: Watch<Pod>) -> (Option<String>, Instant, Watch<Pod>) {
    loop {
        if let Event::Put { object, .. } = watch.next().await {
            let serial = object.metadata.as_ref().and_then(|metadata| metadata.labels.get(SERIAL_LABEL).cloned());
            return (serial, Instant::now(), watch);
        }
    }
}
