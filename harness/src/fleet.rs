//! Runs a fleet program, and keeps track of what each of its firewall agents holds.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::eventually_within;

pub struct Fleet {
    agents: Arc<Mutex<Vec<Agent>>>,
    child: Child,
}

#[derive(Debug, Default)]
pub struct Agent {
    /// This lists each status that the agent has had, which is `current` or a reason for staleness.
    pub statuses: Vec<String>,
    /// This counts how often a Rust agent has read all its keys.
    pub full_reads: u64,
    pub contents: Contents,
    /// Each set that has ever had a member is paired with its smallest size since then.
    pub smallest_sets: BTreeMap<String, usize>,
    pub pod_changes: Vec<PodChange>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    /// Each pod is paired with its number of addresses.
    pub pods: BTreeMap<String, usize>,
    /// Each set of peers that has members is paired with its number of addresses.
    pub sets: BTreeMap<String, usize>,
}

#[derive(Debug)]
pub struct PodChange {
    pub pod: String,
    /// This is `None` if the pod was removed.
    pub addresses: Option<usize>,
    pub time: SystemTime,
}

impl Fleet {
    /// Starts an agent for each node. `login` is empty, or `user:password`.
    pub fn start(program: &Path, endpoints: &[String], login: &str, nodes: &[String]) -> Self {
        Self::spawn(Command::new(program).env("ETCD_LOGIN", login).arg(endpoints.join(",")), nodes)
    }

    /// Starts an agent for each node. `secret` is a folder with `ca.crt`, `tls.crt` and `tls.key`.
    pub fn with_tls(program: &Path, endpoint: &str, secret: &Path, nodes: &[String]) -> Self {
        Self::spawn(Command::new(program).env("ETCD_TLS", secret).arg(endpoint), nodes)
    }

    fn spawn(command: &mut Command, nodes: &[String]) -> Self {
        let child = command.args(nodes).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let agents = Arc::new(Mutex::new(Vec::from_iter(nodes.iter().map(|_| Agent::default()))));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let shared = agents.clone();
        std::thread::spawn(move || {
            // The last line may be cut short when the program is killed.
            for line in lines.map_while(|line| serde_json::from_str::<Value>(&line.ok()?).ok()) {
                shared.lock().unwrap()[line["agent"].as_u64().unwrap() as usize].take_in(&line);
            }
        });
        Self { agents, child }
    }

    /// Returns one value for each agent.
    pub fn each<T>(&self, value: impl FnMut(&mut Agent) -> T) -> Vec<T> {
        self.agents.lock().unwrap().iter_mut().map(value).collect()
    }

    /// Waits until `holds` is true for all agents at the same time.
    pub async fn until(&self, what: &str, holds: impl Fn(&Agent) -> bool) {
        let all_hold = async || {
            let agents = self.agents.lock().unwrap();
            let mut others = agents.iter().filter(|agent| !holds(agent));
            others
                .next()
                .map_or(Ok(()), |one| Err(format!("{} others, and {:.600}", others.count(), format!("{one:?}"))))
        };
        eventually_within(Duration::from_secs(240), &format!("all agents {what}"), all_hold).await;
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Agent {
    pub fn is_current(&self) -> bool {
        self.says("current")
    }

    pub fn says(&self, status: &str) -> bool {
        self.statuses.last().is_some_and(|last| last == status)
    }

    pub fn removed_pods(&self) -> impl Iterator<Item = &str> {
        self.pod_changes.iter().filter(|change| change.addresses.is_none()).map(|change| change.pod.as_str())
    }

    fn take_in(&mut self, line: &Value) {
        let status = line["status"].as_str().unwrap();
        if !self.says(status) {
            self.statuses.push(status.to_owned());
        }
        self.full_reads = line["reads"].as_u64().unwrap_or(0);
        let time = UNIX_EPOCH + Duration::from_micros(line["micros"].as_u64().unwrap());
        for (pod, addresses) in line["pods"].as_object().unwrap() {
            let addresses = addresses.as_u64().map(|count| count as usize);
            match addresses {
                Some(count) => self.contents.pods.insert(pod.clone(), count),
                None => self.contents.pods.remove(pod),
            };
            self.pod_changes.push(PodChange { pod: pod.clone(), addresses, time });
        }
        for (set, size) in line["sets"].as_object().unwrap() {
            let size = size.as_u64().unwrap() as usize;
            match size {
                0 => self.contents.sets.remove(set),
                _ => self.contents.sets.insert(set.clone(), size),
            };
            let smallest = self.smallest_sets.entry(set.clone()).or_insert(size);
            *smallest = size.min(*smallest);
        }
    }
}
