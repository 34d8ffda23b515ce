//! Pods that come and go on the agents' nodes, written straight to the API server's storage.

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

/// With a creation, a binding and two steps of deletion each, five lives a second are the 20 changes
/// of specs a second that Kubernetes' own scalability limits allow.
const BETWEEN_LIVES: Duration = Duration::from_millis(200);
const LONGEST_STEP_MS: u64 = 600;
pub const CHANGES_PER_LIFE: usize = 7;
/// It starts the name of each pod that comes and goes.
pub const PASSING: &str = "passing-";

/// How far a pod has come, as the agent of its node can tell.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Placed,
    Addressed,
    Gone,
}

/// A change that was made, or that an agent saw.
#[derive(Clone)]
pub struct Moment {
    pub pod: String,
    pub stage: Stage,
    pub time: SystemTime,
}

/// Starts lives on these nodes until `is_over`, and lets each end. The same `seed` gives the
/// same services. Gives the number of lives, and the changes that a node's agent must see.
pub async fn run(cluster: &Cluster, nodes: &[usize], seed: u64, is_over: &Cell<bool>) -> (usize, Vec<Moment>) {
    let (storage, started) = (cluster.api.storage.store().await, Instant::now());
    let (mut under_way, mut lives, mut made) = (FuturesUnordered::new(), 0, Vec::new());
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
    let (sibling, node) = (random.usize(..shape.pods), node_name(nodes[random.u32(..) as usize % nodes.len()]));
    let (ip, unique) = (address([10, 64, 0, 1], number), fastrand::u32(..) as usize);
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
    let (name, mut made) = (id(&ready), Vec::new());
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
