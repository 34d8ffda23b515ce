//! Why what a reader holds may be out of date.

use std::fmt;
use std::time::SystemTime;

/// Why the objects may be out of date.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Stale {
    /// etcd cannot be reached, or refuses; this says why.
    #[error("{0}")]
    Disconnected(String),
    /// The store is being filled or repaired, or no reflector writes this resource. Deletes are held back.
    #[error("the store is not complete")]
    Incomplete,
    /// The store is complete as of some time, and nothing is keeping it current.
    #[error("no reflector is following the cluster")]
    NoReflector,
    /// A change has waited for more than a second: in the reflector, in etcd, or for this reader's turn to read.
    #[error("behind the cluster: changes have waited for more than a second")]
    Behind,
    /// When the reader connected, etcd had nothing of this cluster, and had the keys of these others.
    #[error("found no keys under {prefix} in etcd, and found these clusters: {}; check the cluster's name", clusters.join(", "))]
    UnknownCluster { prefix: String, clusters: Vec<String> },
}

/// Why a view is not current, and since when.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Staleness {
    pub reason: Stale,
    /// The keys that the reason is about, unless it is about all.
    pub prefix: Option<String>,
    /// When the view was last known to be current, or else when it was started.
    pub since: SystemTime,
}

impl fmt::Display for Staleness {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.prefix {
            Some(prefix) => write!(out, "{}, for {prefix}", self.reason),
            None => write!(out, "{}", self.reason),
        }
    }
}
