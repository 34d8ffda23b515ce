//! Runs agents that each watch the API server, with one process for each node.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::try_join_all;
use harness::Process;

use super::churn::{Moment, Stage};
use crate::cluster::Cluster;
use crate::informer::{self, FIREWALL_KINDS, Listing};
use crate::objects::node_name;
use crate::outcome::Outcome;
use crate::wait::until_ready;

pub struct Informers(Vec<Process>);

impl Informers {
    /// Starts all agents at once, and waits until each has filled its caches.
    pub async fn start(cluster: &Cluster, nodes: &[usize]) -> Outcome<Self> {
        let spawn =
            |node| informer::spawn(cluster, cluster.api.port, Listing::Streamed, FIREWALL_KINDS, &node_name(node));
        let processes: Vec<_> = nodes.iter().copied().map(spawn).collect();
        try_join_all(processes.iter().map(until_ready)).await?;
        Ok(Self(processes))
    }

    pub fn seen(&self) -> Vec<Moment> {
        self.0.iter().flat_map(|process| process.log().lines().filter_map(moment).collect::<Vec<_>>()).collect()
    }
}

fn moment(line: &str) -> Option<Moment> {
    let [nanoseconds, pod, stage] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let stage = match stage {
        "placed" => Stage::Placed,
        "addressed" => Stage::Addressed,
        "gone" => Stage::Gone,
        _ => return None,
    };
    Some(Moment { pod: pod.to_owned(), stage, time: UNIX_EPOCH + Duration::from_nanos(nanoseconds.parse().ok()?) })
}
