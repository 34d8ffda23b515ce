//! Creates and deletes pods on the agents' nodes, by writing straight to the API server's storage.

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use harness::Store;
use harness::objects::{id, with};
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use crate::cluster::Cluster;
use crate::objects::{CREATED, Shape, address, node_name, uid};
use crate::pod::pod;

/// Each pod has a creation, a binding and two steps of deletion. Five pods a second therefore make the 20 spec changes
/// a second that Kubernetes' own scalability limits allow.
const BETWEEN_LIVES: Duration = Duration::from_millis(200);
const LONGEST_STEP_MS: u64 = 600;
pub const CHANGES_PER_LIFE: usize = 7;
/// The name of each short-lived pod starts with this.
pub const PASSING: &str = "passing-";

/// A stage says how far a pod has come, as far as its node's agent can tell.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Placed,
    Addressed,
    Gone,
}

/// This records a change that was made, or that an agent saw.
#[derive(Clone)]
pub struct Moment {
    pub pod: String,
    pub stage: Stage,
    pub time: SystemTime,
}

/// Starts short-lived pods on these nodes until `is_over`, and waits until each is deleted. The same `seed` chooses the
/// same services. Returns the number of pods, and the changes that a node's agent must see.
pub async fn run(cluster: &Cluster, nodes: &[usize], seed: u64, is_over: &Cell<bool>) -> (usize, Vec<Moment>) {
    let storage = cluster.api.storage.store().await;
    let started = Instant::now();
    let mut under_way = FuturesUnordered::new();
    let mut lives = 0;
    let mut made = Vec::new();
    while !is_over.get() {
        tokio::select! {
            () = sleep_until((started + BETWEEN_LIVES * lives as u32).into()) => {
                let random = fastrand::Rng::with_seed((seed << 32) + lives as u64);
                under_way.push(life(&storage, cluster.shape, nodes, lives, random));
                lives += 1;
            }
            Some(moments) = under_way.next() => made.extend(moments),
        }
    }
    made.extend(under_way.concat().await);
    (lives, made)
}

async fn life(storage: &Store, shape: Shape, nodes: &[usize], number: usize, mut random: fastrand::Rng) -> Vec<Moment> {
    let sibling = random.usize(..shape.pods);
    let node = node_name(nodes[random.u32(..) as usize % nodes.len()]);
    let ip = address([10, 64, 0, 1], number);
    let unique = fastrand::u32(..) as usize;
    let names = json!({"metadata": {"name": format!("{PASSING}{unique:08x}"), "uid": uid("passing", unique)}});
    let ready = with(with(pod(shape, sibling), names), json!({"spec": {"nodeName": node}}));
    let ready = with(ready, json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}}));
    let starting = with(ready.clone(), json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    let mut bound = ready.clone();
    bound["status"] = json!({"phase": "Pending"});
    let unscheduled = with(bound.clone(), json!({"spec": {"nodeName": ""}}));
    let terminating = |pod: &Value| with(pod.clone(), json!({"metadata": {"deletionTimestamp": CREATED}}));
    let steps: [_; CHANGES_PER_LIFE] = [
        (Some(unscheduled), None),
        (Some(bound), Some(Stage::Placed)),
        (Some(starting.clone()), Some(Stage::Addressed)),
        (Some(ready.clone()), None),
        (Some(terminating(&ready)), None),
        (Some(terminating(&starting)), None),
        (None, Some(Stage::Gone)),
    ];
    let name = id(&ready);
    let mut made = Vec::new();
    let key = format!("/registry/pods/{name}");
    for (object, stage) in steps {
        sleep(Duration::from_millis(random.u64(LONGEST_STEP_MS / 3..LONGEST_STEP_MS))).await;
        let value = object.map(|object| object.to_string());
        made.extend(stage.map(|stage| Moment { pod: name.clone(), stage, time: SystemTime::now() }));
        match value {
            Some(value) => storage.put(&key, value).await,
            None => storage.delete(&key).await,
        }
    }
    made
}
