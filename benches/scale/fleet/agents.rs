//! Runs agents on ksr's client, with one task and one connection for each node.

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
/// A probe pod is created on every node, to check that every agent still receives changes. Its name starts with this.
pub const PROBE_POD: &str = "roll-call-";

/// This is the state of one agent.
#[derive(Default)]
pub struct Agent {
    pub is_current: bool,
    pub has_probe_pod: bool,
    /// This counts how often the agent has read all its keys.
    pub full_reads: u64,
    /// This counts how often the agent lost one of its pods that was never deleted, or had fewer peers than before the
    /// churn.
    pub wrong_deletes: usize,
    /// These are the agent's pods, and the size of each set of peers that they refer to.
    pub contents: Contents,
    /// These are the sets' sizes before any churn. Churn only adds members to those.
    first_sets: Option<BTreeMap<String, usize>>,
    seen: Vec<Moment>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Contents {
    pub pods: usize,
    sets: BTreeMap<String, usize>,
}

pub struct Agents {
    /// This holds each agent's node.
    pub nodes: Vec<usize>,
    all: Vec<Arc<Mutex<Agent>>>,
    _tasks: JoinSet<()>,
}

impl Agents {
    /// Starts all agents at once, and waits until each is current.
    pub async fn start(endpoint: &str, nodes: Vec<usize>) -> Outcome<Self> {
        let client = Client::new([endpoint]).map_err(text)?;
        let mut tasks = JoinSet::new();
        let mut all = Vec::new();
        for &node in &nodes {
            let view = client.view().firewall(&node_name(node)).start().map_err(text)?;
            let agent = Arc::default();
            all.push(Arc::clone(&agent));
            tasks.spawn(follow(view, agent));
        }
        let agents = Self { nodes, all, _tasks: tasks };
        agents.until("are current", |_, agent| agent.is_current).await?;
        Ok(agents)
    }

    /// Returns one value for each agent.
    pub fn each<T>(&self, value: impl Fn(&Agent) -> T) -> Vec<T> {
        self.all.iter().map(|agent| value(&agent.lock().unwrap())).collect()
    }

    /// Waits until `holds` is true for all agents at the same time. Its first argument is the agent's index.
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
            } else if name.contains(PROBE_POD) {
                self.has_probe_pod = stage != Stage::Gone;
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
            // The size hint is exact. Counting a set of the whole cluster on each change would be the largest cost
            // here.
            *size = firewall.members(set).size_hint().0;
        }
        for (set, least) in self.first_sets.get_or_insert_with(|| self.contents.sets.clone()) {
            self.wrong_deletes += usize::from(self.contents.sets.get(set).unwrap_or(&0) < least);
        }
    }
}
