//! The reasons why a reader's objects may be out of date.

use std::fmt;
use std::time::{Duration, SystemTime};

/// This says why the objects may be out of date.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Stale {
    /// etcd cannot be reached, or it refuses the requests. The text has the details.
    #[error("{0}")]
    Disconnected(String),
    /// The store is being filled or repaired, or no reflector writes this resource. Deletes are held back.
    #[error("the store is not complete")]
    Incomplete,
    /// The store was complete at some time, but no reflector is keeping it current.
    #[error("no reflector is following the cluster")]
    NoReflector,
    /// A change has waited for more than a second, in the reflector or in etcd. Or this reader's etcd member is slow,
    /// or the reader is still catching up.
    #[error("behind the cluster: changes have waited for more than a second")]
    Behind,
    /// When the reader connected, etcd had no keys under `prefix`, but had keys of the listed `clusters`.
    #[error("found no keys under {prefix} in etcd, and found these clusters: {}; check the cluster's name", clusters.join(", "))]
    UnknownCluster { prefix: String, clusters: Vec<String> },
    /// The state comes from the view's file. When the view started, it had been out of date for up to `age`, which is
    /// `None` if it was never current.
    #[error("the state comes from a file, and was {}", describe_age(*age))]
    Saved { age: Option<Duration> },
}

/// This says why a view is not current, and since when.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Staleness {
    pub reason: Stale,
    /// The reason applies to the keys under this prefix. `None` means that it applies to the whole view.
    pub prefix: Option<String>,
    /// The view was last known to be current at this time. If it never was, this is the time of its start, or the
    /// Unix epoch for a state from a file.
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

impl Stale {
    /// Returns the staleness of a whole view, from now on.
    pub(crate) fn now(self) -> Staleness {
        Staleness { reason: self, prefix: None, since: SystemTime::now() }
    }
}

fn describe_age(age: Option<Duration>) -> String {
    age.map_or("never current".to_owned(), |age| format!("last current {} s before the start", age.as_secs()))
}
