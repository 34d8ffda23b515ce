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
    /// The store is being filled or mended, or no reflector writes this resource. Deletes are held back.
    #[error("the store is not complete")]
    Incomplete,
    /// The store is complete as of some time, and nothing is keeping it current.
    #[error("no reflector is following the cluster")]
    NoReflector,
    /// A change has been on its way for more than a second, in the reflector or in etcd.
    #[error("the store is behind the cluster")]
    Behind,
    /// etcd has nothing of this cluster, and has the keys of these others.
    #[error("etcd has no keys under {prefix}, and has these clusters: {}; check the cluster's name", clusters.join(", "))]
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
