//! Defines the status snapshot, which the engine publishes and the rest of ksr reads.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::keyspace::ClusterPrefix;

#[derive(Clone, Default, Serialize)]
pub struct Status {
    pub version: &'static str,
    pub identity: String,
    pub started_unix_ms: i64,
    pub is_leader: bool,
    pub leader: Option<String>,
    pub etcd: Link,
    pub api_server: Link,
    pub ready: bool,
    /// Each line is one reason why the instance is not ready.
    pub not_ready: Vec<String>,
    pub reflectors: Vec<ReflectorStatus>,
    pub recent_errors: Vec<Incident>,
    pub recent_drift: Vec<Incident>,
}

#[derive(Clone, Default, Serialize)]
pub struct Link {
    pub connected: bool,
    pub address: String,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The reflector's resource is not installed in the cluster.
    Waiting,
    Listing,
    /// The reflector is up to date with the cluster, but this instance is not the leader and does not write.
    Listed,
    Syncing,
    Synced,
    Failed,
}

impl State {
    pub const ALL: [Self; 6] = [Self::Waiting, Self::Listing, Self::Listed, Self::Syncing, Self::Synced, Self::Failed];

    pub fn name(self) -> &'static str {
        ["waiting", "listing", "listed", "syncing", "synced", "failed"][self as usize]
    }

    pub fn is_ready(self) -> bool {
        matches!(self, Self::Waiting | Self::Listed | Self::Synced)
    }
}

/// A `Summary` is the part of a reflector's status that the leader also stores in etcd.
#[derive(Clone, Deserialize, Serialize)]
pub struct Summary {
    pub name: String,
    pub state: State,
    pub reason: Option<String>,
    pub objects: usize,
    pub not_stored: usize,
    pub pending_keys: usize,
    pub lag_seconds: f64,
    /// This is true if a change has waited for more than a second to be written.
    #[serde(default)]
    pub behind: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Report {
    pub identity: String,
    pub version: String,
    pub reflectors: Vec<Summary>,
}

#[derive(Clone, Serialize)]
pub struct ReflectorStatus {
    #[serde(flatten)]
    pub summary: Summary,
    pub prefix: String,
    #[serde(skip)]
    pub cluster_prefix: ClusterPrefix,
    /// This is `None` for a reflector that has no markers.
    #[serde(skip)]
    pub freshness: Option<Freshness>,
    pub counters: Counters,
    pub lossy_objects: usize,
    pub key_conflicts: usize,
    pub disputed_keys: usize,
    pub objects_over_limit: usize,
    /// This lists only the first few problems of each kind.
    pub problems: Vec<Problem>,
}

/// This is what a reflector's `behind` marker and its heartbeat tell readers.
#[derive(Clone)]
pub struct Freshness {
    /// This is the name that [`ClusterPrefix::status`] takes.
    pub folder: String,
    /// The oldest unwritten change has waited for this long.
    pub lag: Duration,
    pub coverage: Coverage,
}

/// This says for how many of its keys a reflector knows that only the latest changes are missing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    /// The reflector follows nothing, or is still checking or repairing the store.
    None,
    /// The reflector follows some of its inputs, but has keys that it cannot check until the others are back.
    Part,
    Whole,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counters {
    pub writes: ByChange,
    pub write_errors: ByChange,
    pub resyncs: u64,
    pub drift: u64,
    pub source_errors: u64,
    pub convert_errors: u64,
    pub read_errors: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct ByChange {
    pub add: u64,
    pub update: u64,
    pub delete: u64,
}

#[derive(Clone, Serialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub object: String,
    pub reason: String,
    #[serde(flatten)]
    pub excess: Option<Excess>,
}

/// Names one of the limits on what a tenant's objects may cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Limit {
    pub setting: &'static str,
    /// This is the plural noun for what the limit counts.
    #[serde(skip)]
    pub measure: &'static str,
}

/// Says by how much an object is over a limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Excess {
    #[serde(flatten)]
    pub limit: Limit,
    /// The cost includes the objects that were admitted before this one.
    pub cost: usize,
    #[serde(rename = "limit")]
    pub allowed: usize,
    /// Unless this is empty, it is a further clause for the message.
    #[serde(skip)]
    pub remark: &'static str,
}

impl Limit {
    pub fn check(self, cost: usize, allowed: usize) -> Result<(), Excess> {
        if cost > allowed { Err(Excess { limit: self, cost, allowed, remark: "" }) } else { Ok(()) }
    }
}

impl std::fmt::Display for Excess {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { limit: Limit { setting, measure }, cost, allowed, remark } = self;
        write!(out, "it brings the number of {measure} to {cost}, and the limit is {allowed}; ")?;
        if !remark.is_empty() {
            write!(out, "{remark}; ")?;
        }
        write!(out, "make it smaller, or raise {setting}")
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    NotStored,
    Lossy,
    Conflict,
    OverLimit,
}

#[derive(Clone, Serialize)]
pub struct Incident {
    pub unix_ms: i64,
    /// The source is a reflector's name, or `etcd`.
    pub source: String,
    pub message: String,
}
