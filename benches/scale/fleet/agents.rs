//! Agents on ksr's client, as one task and one connection for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use ksr::client::{Batch, Client, Direction, Firewall, View};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::churn::{Moment, PASSING, Stage};
use crate::objects::node_name;
use crate::outcome::{Outcome, text};
use crate::wait::bounded;

const POLL: Duration = Duration::from_millis(50);
/// The pod that is made on every node, to find out that every agent still follows.
pub const ROLL_CALL: &str = "roll-call-";

/// What one agent has.
#[derive(Default)]
pub struct Agent {
    pub is_current: bool,
    pub has_roll_call: bool,
    /// How often it has read all its keys.
    pub full_reads: u64,
    /// How often it has lost a pod of its own that was never deleted, or had fewer peers than before any churn.
    pub wrong_deletes: usize,
    /// Its pods, and the size of each set of peers that they name.
    pub contents: Contents,
    /// The size of each set before any churn, which only adds to it.
    first_sets: Option<BTreeMap<String, usize>>,
    seen: Vec<Moment>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Contents {
    pub pods: usize,
    sets: BTreeMap<String, usize>,
}

pub struct Agents {
    /// The node of each.
    pub nodes: Vec<usize>,
    all: Vec<Arc<Mutex<Agent>>>,
    _tasks: JoinSet<()>,
}

impl Agents {
    /// Starts all at once, and waits until each is current.
    pub async fn start(endpoint: &str, nodes: Vec<usize>) -> Outcome<Self> {
        let (client, mut tasks, mut all) = (Client::new([endpoint]).map_err(text)?, JoinSet::new(), Vec::new());
        for &node in &nodes {
            let (view, agent) = (client.view().firewall(&node_name(node)).start().map_err(text)?, Arc::default());
            all.push(Arc::clone(&agent));
            tasks.spawn(follow(view, agent));
        }
        let agents = Self { nodes, all, _tasks: tasks };
        agents.until("are current", |_, agent| agent.is_current).await?;
        Ok(agents)
    }

    /// One value for each agent.
    pub fn each<T>(&self, value: impl Fn(&Agent) -> T) -> Vec<T> {
        self.all.iter().map(|agent| value(&agent.lock().unwrap())).collect()
    }

    /// Until the condition holds for all at one time. It is given the agent's place among them.
    pub async fn until(&self, what: &str, holds: impl Fn(usize, &Agent) -> bool) -> Outcome<()> {
        let done = || self.all.iter().enumerate().filter(|(at, agent)| holds(*at, &agent.lock().unwrap())).count();
        let wait = async {
            while done() < self.all.len() {
                sleep(POLL).await;
            }
            Ok(())
        };
        bounded(wait).await.map_err(|why| format!("{why}: only {} of {} agents {what}", done(), self.all.len()))
    }

    pub fn take_seen(&self) -> Vec<Moment> {
        self.all.iter().flat_map(|agent| std::mem::take(&mut agent.lock().unwrap().seen)).collect()
    }
}

async fn follow(mut view: View, agent: Arc<Mutex<Agent>>) {
    loop {
        let batch = view.next().await;
        let mut agent = agent.lock().unwrap();
        (agent.is_current, agent.full_reads) = (batch.staleness().is_none(), view.full_reads());
        if let Some(state) = view.state() {
            agent.take_in(&batch, state.firewall());
        }
    }
}

impl Contents {
    pub fn peers(&self) -> usize {
        self.sets.values().sum()
    }
}

impl Agent {
    fn take_in(&mut self, batch: &Batch, firewall: &Firewall) {
        let (Some(changes), time) = (batch.firewall_changes(), SystemTime::now()) else { return };
        for name in &changes.pods {
            let stage = match firewall.pod(name) {
                None => Stage::Gone,
                Some(pod) if pod.ips.is_empty() => Stage::Placed,
                Some(_) => Stage::Addressed,
            };
            if name.contains(PASSING) {
                self.seen.push(Moment { pod: name.clone(), stage, time });
            } else if name.contains(ROLL_CALL) {
                self.has_roll_call = stage != Stage::Gone;
            } else if stage == Stage::Gone {
                self.wrong_deletes += 1;
            }
        }
        if !changes.pods.is_empty() {
            let rules = firewall.pods().flat_map(|pod| firewall.rules(pod, Direction::Ingress));
            let sets: BTreeSet<_> = rules.flat_map(|rule| rule.sets).collect();
            self.contents =
                Contents { pods: firewall.pods().count(), sets: sets.into_iter().map(|set| (set, 0)).collect() };
        }
        for (set, size) in &mut self.contents.sets {
            // The hint is exact, and to count a set of the whole cluster on each change would be the largest cost here.
            *size = firewall.members(set).size_hint().0;
        }
        for (set, least) in self.first_sets.get_or_insert_with(|| self.contents.sets.clone()) {
            self.wrong_deletes += usize::from(self.contents.sets.get(set).unwrap_or(&0) < least);
        }
    }
}
