//! Runs a plain watcher beside the reflector, which records when the API server sends each change.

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
    /// The key is the change's serial number.
    pub times: HashMap<u64, Instant>,
    /// This counts how often the API server ended the watch. Each time, some changes arrive late, which makes a
    /// reflector's lag look too short.
    pub cuts: usize,
}

/// The task ends when `count` changes have come.
pub async fn watch(cluster: &Cluster, count: usize) -> Outcome<JoinHandle<Outcome<Arrivals>>> {
    let kube = cluster.api.new_client();
    let start = cluster.api.storage.store().await.revision().await as usize;
    // Each change has its own revision, so the watch misses nothing if it resumes one revision later for each change
    // that it has seen.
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
