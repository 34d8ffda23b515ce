//! Runs agents on one of ksr's clients, with one connection for each node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use harness::{Agent, Fleet};
use tokio::time::sleep;

use super::churn::{Moment, PASSING, Stage};
use crate::objects::node_name;
use crate::outcome::Outcome;
use crate::trial::Program;
use crate::wait::bounded;

const POLL: Duration = Duration::from_millis(100);
/// A probe pod is created on every node, to check that every agent still receives changes. Its name starts with this.
pub const PROBE_POD: &str = "roll-call-";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Language {
    Rust,
    Go,
}

impl Language {
    /// Returns the fleet program that was built with the same commit's client as `ksr`.
    fn program(self, ksr: &Program) -> Outcome<PathBuf> {
        let path = ksr.path.with_file_name(if self == Self::Go { "examples/go-fleet" } else { "examples/fleet" });
        if !path.is_file() {
            return Err(format!("{} is missing; scripts/build-release builds it", path.display()));
        }
        Ok(path)
    }
}

pub struct Agents {
    /// This holds each agent's node.
    pub nodes: Vec<usize>,
    pub fleet: Fleet,
}

impl Agents {
    /// Starts all agents at once, and waits until each is current. With the folder of a `secret`, they use TLS.
    pub async fn start(
        ksr: &Program,
        language: Language,
        endpoint: String,
        secret: Option<&Path>,
        nodes: Vec<usize>,
    ) -> Outcome<Self> {
        let names = Vec::from_iter(nodes.iter().map(|node| node_name(*node)));
        let fleet = match secret {
            Some(secret) => Fleet::with_tls(&language.program(ksr)?, &endpoint, secret, &names),
            None => Fleet::start(&language.program(ksr)?, &[endpoint], "", &names),
        };
        let agents = Self { nodes, fleet };
        agents.until("are current", |_, agent| agent.is_current()).await?;
        Ok(agents)
    }

    pub fn contents(&self) -> Vec<harness::Contents> {
        self.fleet.each(|agent| agent.contents.clone())
    }

    /// Waits until `holds` is true for all agents at the same time. Its first argument is the agent's index.
    pub async fn until(&self, what: &str, holds: impl Fn(usize, &Agent) -> bool) -> Outcome<()> {
        let done = || {
            let mut indexes = 0..;
            self.fleet.each(|agent| usize::from(holds(indexes.next().unwrap(), agent))).iter().sum::<usize>()
        };
        let wait = async {
            while done() < self.nodes.len() {
                sleep(POLL).await;
            }
            Ok(())
        };
        bounded(wait).await.map_err(|why| format!("{why}: only {} of {} agents {what}", done(), self.nodes.len()))
    }

    /// Returns the changes to short-lived pods since the last call. Fails if an agent has lost any other pod meanwhile,
    /// or has had fewer peers than in `first`. Churn only adds members to a set.
    pub fn take_seen(&self, first: &[harness::Contents]) -> Outcome<Vec<Moment>> {
        let mut seen = Vec::new();
        let mut first = first.iter();
        let has_lost = self.fleet.each(|agent| {
            let mut sets = first.next().unwrap().sets.iter();
            let has_lost = agent.removed_pods().any(|pod| !pod.contains(PASSING) && !pod.contains(PROBE_POD))
                || sets.any(|(set, size)| agent.smallest_sets[set] < *size);
            for change in agent.pod_changes.drain(..).filter(|change| change.pod.contains(PASSING)) {
                let stage = match change.addresses {
                    None => Stage::Gone,
                    Some(0) => Stage::Placed,
                    Some(_) => Stage::Addressed,
                };
                seen.push(Moment { pod: change.pod, stage, time: change.time });
            }
            has_lost
        });
        if has_lost.contains(&true) { Err("an agent lost a pod that was never deleted".to_owned()) } else { Ok(seen) }
    }
}
