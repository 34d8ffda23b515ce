//! Keeps changing a database's policy and the labels of its peers. No agent may ever admit traffic that no state of the
//! cluster allows, and each agent must end with what the last state allows.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use harness::Kube;
use harness::objects::{namespace, object_path, pod, policy, with};
use harness::reqwest::Method;
use ksr::client::{Client, Direction};
use ksr::v1::Protocol;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::kinds::GUARDED;

/// The first pod is the database, and the second is never a client.
const PODS: u8 = 8;
const PORTS: [u16; 3] = [22, 5432, 5433];
const PAUSE: Duration = Duration::from_millis(200);

/// A flow is a pod's number and a port of the database.
type Flow = (u8, u16);

fn address(number: u8) -> IpAddr {
    [10, 1, 0, 1 + number].into()
}

fn guarded(number: u8) -> Value {
    pod(GUARDED, &format!("p{number}"))
}

fn role(name: &str) -> Value {
    json!({"metadata": {"labels": {"role": name}}})
}

/// Each pod selector selects the database, but belongs to a different set.
fn spec(random: &mut fastrand::Rng) -> Value {
    let selector = json!({"matchExpressions": [{"key": "role", "operator": "In", "values": ["db", format!("x{}", random.u8(..3))]}]});
    let from = json!([{"podSelector": {"matchLabels": {"role": random.choice(["web", "batch"])}}}]);
    json!({"spec": {"podSelector": selector, "ingress": [{"from": from, "ports": [{"port": random.choice(&PORTS[1..])}]}]}})
}

/// Creates the objects, and keeps changing them until the task is aborted.
pub async fn start(kube: Kube, mut random: fastrand::Rng) -> JoinHandle<()> {
    kube.create(&namespace(GUARDED)).await;
    kube.create(&with(policy(GUARDED, "db"), spec(&mut random))).await;
    for number in 0..PODS {
        let placed = json!({"spec": {"nodeName": GUARDED}, "status": {"podIP": address(number)}});
        kube.create(&with(with(guarded(number), placed), role(if number == 0 { "db" } else { "other" }))).await;
    }
    tokio::spawn(async move {
        loop {
            let (object, patch) = match random.u8(1..PODS) {
                1 => (policy(GUARDED, "db"), spec(&mut random)),
                number => (guarded(number), role(random.choice(["web", "batch", "other"]).unwrap())),
            };
            // The request fails while the API server is down.
            let _ = kube.send(Method::PATCH, &object_path(&object), Some(&patch)).await;
            tokio::time::sleep(PAUSE).await;
        }
    })
}

pub async fn allowed_by_the_cluster(kube: &Kube) -> Vec<Flow> {
    let rule = kube.get(&object_path(&policy(GUARDED, "db"))).await["spec"]["ingress"][0].clone();
    let mut flows = Vec::new();
    for number in 1..PODS {
        if kube.get(&object_path(&guarded(number))).await["metadata"]["labels"]
            == rule["from"][0]["podSelector"]["matchLabels"]
        {
            flows.push((number, rule["ports"][0]["port"].as_u64().unwrap() as u16));
        }
    }
    flows
}

pub struct FirewallAgent(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    /// This is `None` unless the view is current.
    allowed: Option<Vec<Flow>>,
    states: usize,
    violations: Vec<String>,
}

impl FirewallAgent {
    pub fn start(endpoints: &[String]) -> Self {
        let mut view = Client::new(endpoints).unwrap().view().firewall(GUARDED).start().unwrap();
        let seen = Arc::<Mutex<Seen>>::default();
        let database = format!("{GUARDED}/p0");
        let agent = Self(seen.clone());
        tokio::spawn(async move {
            let mut was_known = false;
            loop {
                view.next().await;
                let (Some(state), seen) = (view.state(), &mut *seen.lock().unwrap()) else { continue };
                let allows = |(from, port): &Flow| {
                    state.firewall().allows(&database, Direction::Ingress, address(*from), Protocol::Tcp, *port)
                };
                let allowed: Vec<_> =
                    (1..PODS).flat_map(|from| PORTS.map(|port| (from, port))).filter(allows).collect();
                let is_known = state.firewall().pod(&database).is_some();
                if allowed.iter().any(|(from, port)| *from == 1 || *port == PORTS[0]) || (was_known && !is_known) {
                    seen.violations
                        .push(format!("the firewall is open, or has lost the pod, at revision {}", state.revision()));
                }
                (seen.allowed, was_known) = (state.staleness().is_none().then_some(allowed), is_known);
                seen.states += 1;
            }
        });
        agent
    }

    pub fn is_equal_to(&self, allowed: &[Flow]) -> bool {
        self.0.lock().unwrap().allowed.as_deref() == Some(allowed)
    }

    /// Prints what the agent saw, and returns the violations.
    pub fn finish(&self, allowed: &[Flow]) -> Vec<String> {
        let unequal = (!self.is_equal_to(allowed)).then(|| "a firewall does not equal the cluster".to_owned());
        let seen = self.0.lock().unwrap();
        println!("a firewall agent: {} states", seen.states);
        seen.violations.iter().cloned().chain(unequal).collect()
    }
}
