//! The least that a cold sync asks of the two servers.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use harness::etcd_client::{KeyValue, Txn, TxnOp};

use crate::cluster::Cluster;
use crate::lists;
use crate::outcome::Outcome;
use crate::report::{FLOOR, Figure, medians, show_run};
use crate::target::{Expected, FULL_TRANSACTION, IN_FLIGHT, Target, objects_prefix};
use crate::trial::Trial;
use crate::wait::bounded;

/// The values are those that `synced` wrote.
pub async fn measure(cluster: &Cluster, synced: &Trial, runs: u32) -> Outcome<Vec<Figure>> {
    let values: Vec<_> = synced.target.store.all(&objects_prefix()).await.into_values().collect();
    let mut all = Vec::new();
    for run in 1..=runs {
        let sending = bounded(send_lists(cluster)).await?;
        let taking = bounded(take_values(&values, &synced.expected)).await?;
        let figures = vec![
            Figure::seconds(FLOOR, sending + taking),
            Figure::seconds("Floor, the API server sends the lists", sending),
            Figure::seconds("Floor, etcd takes the values", taking),
        ];
        show_run(run, runs, &figures);
        all.push(figures);
    }
    Ok(medians(&all))
}

async fn send_lists(cluster: &Cluster) -> Outcome<Duration> {
    let (kube, started) = (cluster.api.new_client(), Instant::now());
    try_join_all(cluster.shape.kinds().map(|kind| lists::drain(&kube, kind.path, None, kind.count()))).await?;
    Ok(started.elapsed())
}

async fn take_values(values: &[KeyValue], expected: &Expected) -> Outcome<Duration> {
    let target = Target::empty().await;
    let write = async |batch: &[KeyValue]| {
        let puts: Vec<_> = batch.iter().map(|kv| TxnOp::put(kv.key(), kv.value(), None)).collect();
        target.store.0.kv_client().txn(Txn::new().and_then(puts)).await.map(drop).map_err(|error| error.to_string())
    };
    let started = Instant::now();
    stream::iter(values.chunks(FULL_TRANSACTION)).map(write).buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    let taken = started.elapsed();
    target.verify(expected).await?;
    Ok(taken)
}
