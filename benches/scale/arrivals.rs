//! A plain watcher beside the reflector, which notes when the API server sends each change.

use std::collections::HashMap;
use std::time::Instant;

use tokio::task::JoinHandle;

use crate::api::get;
use crate::body::Body;
use crate::cluster::Cluster;
use crate::outcome::Outcome;
use crate::serial::serial_in;

/// The task gives when each of the next `count` changes came, by its serial number.
pub async fn watch(cluster: &Cluster, count: usize) -> Outcome<JoinHandle<Outcome<HashMap<u64, Instant>>>> {
    let (kube, revision) = (cluster.api.new_client(), cluster.api.storage.store().await.revision().await);
    let path = format!("/api/v1/pods?watch=1&resourceVersion={revision}");
    let mut body = Body::new(get(&kube, &path).await?);
    Ok(tokio::spawn(async move {
        let mut times = HashMap::new();
        while times.len() < count {
            let Ok(length) = body.frame_length().await else {
                // The API server has cut it off. It repeats what it has sent, and the first time counts.
                body = Body::new(get(&kube, &path).await?);
                continue;
            };
            let serial = serial_in(&body.take(length).await?).ok_or("the plain watcher got an event with no pod")?;
            times.entry(serial).or_insert_with(Instant::now);
        }
        Ok(times)
    }))
}
