//! Measures the least time that a cold sync can take. The API server must send the lists, and the cores must do the
//! work of both servers.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use harness::etcd_client::{KeyValue, Txn, TxnOp};

use crate::cluster::{Cluster, cores};
use crate::lists;
use crate::outcome::{Outcome, text};
use crate::report::{COLD_SYNC, Figure};
use crate::target::{Expected, FULL_TRANSACTION, IN_FLIGHT, Target};
use crate::trial::servers_cpu;
use crate::wait::bounded;

/// `values` are the values that a reflector wrote.
pub async fn measure(cluster: &Cluster, values: &[KeyValue]) -> Outcome<Vec<Figure>> {
    let (sending, api_server_cpu) = bounded(send_lists(cluster)).await?;
    let etcd_cpu = bounded(take_values(values, &Expected::contiv(cluster.shape))).await?;
    let wall = sending.max((api_server_cpu + etcd_cpu) / cores());
    let mut figures = vec![Figure::seconds(COLD_SYNC, wall)];
    figures.extend(servers_cpu(COLD_SYNC, api_server_cpu, Some(etcd_cpu)));
    figures.push(Figure::seconds("Cold sync, the API server just sends the lists", sending));
    Ok(figures)
}

/// Returns the elapsed time and the API server's CPU time.
async fn send_lists(cluster: &Cluster) -> Outcome<(Duration, Duration)> {
    let kube = cluster.api.new_client();
    let started = Instant::now();
    let before = cluster.api.process().cpu();
    try_join_all(cluster.shape.kinds().map(|kind| lists::drain(&kube, kind.path, None, kind.count()))).await?;
    Ok((started.elapsed(), cluster.api.process().cpu() - before))
}

/// Returns etcd's CPU time.
async fn take_values(values: &[KeyValue], expected: &Expected) -> Outcome<Duration> {
    let target = Target::empty().await;
    let write = async |batch: &[KeyValue]| {
        let puts: Vec<_> = batch.iter().map(|kv| TxnOp::put(kv.key(), kv.value(), None)).collect();
        target.store.0.kv_client().txn(Txn::new().and_then(puts)).await.map(drop).map_err(text)
    };
    let before = target.etcd.process().cpu();
    stream::iter(values.chunks(FULL_TRANSACTION)).map(write).buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    let cpu = target.etcd.process().cpu() - before;
    target.verify(expected).await?;
    Ok(cpu)
}
