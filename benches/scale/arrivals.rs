//! A plain watcher beside the reflector, which notes when the API server sends each change.

use std::collections::HashMap;
use std::time::Instant;

use tokio::task::JoinHandle;

use crate::api::get;
use crate::body::Body;
use crate::cluster::Cluster;
use crate::outcome::Outcome;
use crate::serial::serial_in;

#[derive(Default)]
pub struct Arrivals {
    /// By serial number.
    pub times: HashMap<u64, Instant>,
    /// How often the API server ended this watch. Each makes some times late, and so a reflector's lag too short.
    pub cuts: usize,
}

/// The task ends when `count` changes have come.
pub async fn watch(cluster: &Cluster, count: usize) -> Outcome<JoinHandle<Outcome<Arrivals>>> {
    let (kube, start) = (cluster.api.new_client(), cluster.api.storage.store().await.revision().await as usize);
    // Each change has a revision of its own, so a watch that skips as many revisions as it has changes misses none.
    let path = move |seen: usize| format!("/api/v1/pods?watch=1&resourceVersion={}", start + seen);
    let mut body = Body::new(get(&kube, &path(0)).await?);
    Ok(tokio::spawn(async move {
        let mut arrivals = Arrivals::default();
        while arrivals.times.len() < count {
            let Ok(length) = body.frame_length().await else {
                arrivals.cuts += 1;
                body = Body::new(get(&kube, &path(arrivals.times.len())).await?);
                continue;
            };
            let serial = serial_in(&body.take(length).await?).ok_or("the plain watcher got an event with no pod")?;
            arrivals.times.entry(serial).or_insert_with(Instant::now);
        }
        Ok(arrivals)
    }))
}
