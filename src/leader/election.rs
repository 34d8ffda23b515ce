//! Implements etcd's standard election, which contiv-ksr uses too. Each candidate puts a key that is attached to its
//! lease, and the candidate with the oldest key leads.
//!
//! ksr's election key also lists the prefixes that the instance wants to write. An instance waits only for older
//! candidates that want an overlapping prefix, so instances with disjoint prefixes can lead at the same time.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, TxnOp};
use futures_util::future::select_all;
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::fence::Leadership;
use super::lease::LeaseRenewer;
use crate::etcd::{self, Connection};
use crate::keyspace::{ClusterPrefix, overlap};

/// This is the value of ksr's election key.
#[derive(Clone, Deserialize, Serialize)]
pub struct Candidacy {
    pub identity: String,
    /// This random id distinguishes two processes that have the same host name and process id.
    pub instance: String,
    pub prefixes: Vec<String>,
    /// This is true if the candidate follows at least one input from the cluster. A standby keeps the field up to date,
    /// but older releases do not write it.
    #[serde(default)]
    pub following: Option<bool>,
}

impl Candidacy {
    /// Returns `None` if another program wrote the key. Such a candidate is assumed to want every prefix.
    pub fn of(key: &KeyValue) -> Option<Self> {
        serde_json::from_slice(key.value()).ok()
    }

    pub fn name(key: &KeyValue) -> String {
        Self::of(key)
            .map_or_else(|| format!("another program, with lease {:x}", key.lease()), |candidacy| candidacy.identity)
    }

    /// Returns the oldest of `keys` that `key` has to wait for.
    pub fn first_blocker<'a>(key: &KeyValue, keys: &'a [KeyValue]) -> Option<&'a KeyValue> {
        let candidacy = Self::of(key);
        let is_rival = |other: &&KeyValue| match (&candidacy, Self::of(other)) {
            (Some(ours), Some(theirs)) => ours.overlaps(&theirs),
            _ => true,
        };
        keys.iter().filter(|other| other.create_revision() < key.create_revision()).find(is_rival)
    }

    pub fn wants(&self, prefix: &str) -> bool {
        self.prefixes.iter().any(|ours| overlap(ours, prefix))
    }

    fn overlaps(&self, other: &Self) -> bool {
        other.prefixes.iter().any(|theirs| self.wants(theirs))
    }
}

/// Returns the election keys under these cluster prefixes, oldest first, and the revision of the first read.
pub async fn candidates(
    connection: &Connection,
    cluster_prefixes: &[ClusterPrefix],
) -> Result<(Vec<KeyValue>, i64), etcd::Error> {
    let mut all = Vec::new();
    let mut first = None;
    for cluster_prefix in cluster_prefixes {
        let (keys, revision) = connection.read_all(&cluster_prefix.election()).await?;
        first.get_or_insert(revision);
        // A key that was overwritten or copied has no lease. It is ignored, because it would otherwise lead for ever.
        all.extend(keys.into_iter().filter(|key| key.lease() != 0));
    }
    all.sort_by_key(KeyValue::create_revision);
    Ok((all, first.unwrap_or(0)))
}

/// Returns whether an instance of ksr that wants `prefix` is a candidate in this cluster prefix's election.
pub async fn is_wanted(connection: &Connection, election: &ClusterPrefix, prefix: &str) -> Result<bool, etcd::Error> {
    let (keys, _) = candidates(connection, std::slice::from_ref(election)).await?;
    Ok(keys.iter().filter_map(Candidacy::of).any(|candidacy| candidacy.wants(prefix)))
}

pub struct Candidate {
    pub(super) cluster_prefixes: Vec<ClusterPrefix>,
    candidacy: Candidacy,
    pub(super) ttl: Duration,
    /// The lease outlives a connection, so that the leader stays the leader through a short outage.
    lease: Option<i64>,
}

pub(super) enum ElectionResult {
    Won(Rc<Leadership>),
    /// This instance has to wait for this election key, which was read at this revision.
    Waiting(KeyValue, i64),
}

impl Candidate {
    pub fn new(cluster_prefixes: Vec<ClusterPrefix>, identity: String, prefixes: Vec<String>, ttl: Duration) -> Self {
        let instance = format!("{:016x}", RandomState::new().hash_one(()));
        let candidacy = Candidacy { identity, instance, prefixes, following: Some(false) };
        Self { cluster_prefixes, candidacy, ttl, lease: None }
    }

    /// Makes sure that this instance has a live lease, and a key in the election of each cluster prefix.
    pub(super) async fn enter<'a>(&mut self, connection: &'a Connection) -> Result<LeaseRenewer<'a>, Error> {
        let (keys, _) = candidates(connection, &self.cluster_prefixes).await?;
        let ours =
            |key: &&KeyValue| Candidacy::of(key).is_some_and(|candidacy| candidacy.instance == self.candidacy.instance);
        let (current, former): (Vec<_>, Vec<_>) =
            keys.iter().filter(ours).partition(|key| Some(key.lease()) == self.lease);
        // A restored snapshot can bring back an old key of this instance, which would rank ahead of its current key.
        for key in former {
            revoke(connection, key.lease()).await?;
        }
        let lease = match self.lease {
            Some(lease) if current.len() == self.cluster_prefixes.len() => lease,
            _ => {
                self.resign(connection).await?;
                let seconds = self.ttl.as_secs() as i64;
                let grant = || async move { connection.client.lease_client().grant(seconds, None).await };
                let lease = connection.call(grant).await?.id();
                self.lease = Some(lease);
                // The keys are put in one transaction, so that every election ranks the candidates in the same order.
                self.put_keys(connection, lease, 0).await?;
                lease
            }
        };
        LeaseRenewer::start(connection, lease, self.ttl).await
    }

    /// Finds out who leads. A standby also records `is_following` in its election keys.
    pub(super) async fn find_leader(
        &mut self,
        connection: &Connection,
        is_following: bool,
    ) -> Result<ElectionResult, Error> {
        self.candidacy.following = Some(is_following);
        let (keys, revision) = candidates(connection, &self.cluster_prefixes).await?;
        let ours = keys.iter().find(|key| Some(key.lease()) == self.lease).ok_or(Error::NotLeader)?;
        if let Some(rival) = Candidacy::first_blocker(ours, &keys) {
            if Candidacy::of(ours).is_none_or(|stored| stored.following != Some(is_following)) {
                self.put_keys(connection, ours.lease(), ours.mod_revision()).await?;
            }
            return Ok(ElectionResult::Waiting(rival.clone(), revision));
        }
        let lease = ours.lease();
        let fence = self.put_keys(connection, lease, ours.mod_revision()).await?;
        let leadership = Leadership { connection: connection.clone(), lease, keys: self.keys(lease), fence };
        Ok(ElectionResult::Won(Rc::new(leadership)))
    }

    /// Returns true if a candidate is waiting for this instance, and has not reported that it follows nothing.
    pub(super) async fn has_capable_standby(&self, connection: &Connection) -> Result<bool, Error> {
        let (keys, _) = candidates(connection, &self.cluster_prefixes).await?;
        let waits_for_us =
            |key| Candidacy::first_blocker(key, &keys).is_some_and(|rival| Some(rival.lease()) == self.lease);
        let is_capable = |key| Candidacy::of(key).is_none_or(|candidacy| candidacy.following != Some(false));
        Ok(keys.iter().any(|key| waits_for_us(key) && is_capable(key)))
    }

    /// Waits for any change to the candidates after `revision`.
    pub(super) async fn changed(&self, connection: &Connection, revision: i64) -> Result<(), Error> {
        let elections: Vec<_> = self.cluster_prefixes.iter().map(ClusterPrefix::election).collect();
        any_change(connection, &elections, revision).await
    }

    pub(super) async fn resign(&mut self, connection: &Connection) -> Result<(), Error> {
        if let Some(lease) = self.lease {
            revoke(connection, lease).await?;
        }
        self.lease = None;
        Ok(())
    }

    fn keys(&self, lease: i64) -> Vec<String> {
        self.cluster_prefixes.iter().map(|cluster_prefix| format!("{}{lease:x}", cluster_prefix.election())).collect()
    }

    /// Writes the election keys if they were last written at `revision`, and returns the new revision. A `revision` of
    /// 0 means that the keys must not exist.
    async fn put_keys(&self, connection: &Connection, lease: i64, revision: i64) -> Result<i64, Error> {
        let keys = self.keys(lease);
        let candidacy = serde_json::to_vec(&self.candidacy).unwrap_or_default();
        let unchanged = keys.iter().map(|key| Compare::mod_revision(key.as_str(), CompareOp::Equal, revision));
        let puts =
            keys.iter().map(|key| TxnOp::put(key.as_str(), &*candidacy, Some(PutOptions::new().with_lease(lease))));
        let written = connection.commit(unchanged.collect(), puts.collect()).await?;
        if written.is_none() {
            // Something else has changed an election key. Only a new lease with new keys restores a valid rank.
            revoke(connection, lease).await?;
        }
        written.ok_or(Error::NotLeader)
    }
}

impl Leadership {
    /// Returns when an election key is changed or the connection breaks.
    pub(super) async fn lost(&self) -> Error {
        first_change(&self.connection, &self.keys, self.fence).await.err().unwrap_or(Error::NotLeader)
    }
}

/// Waits until something under one of the prefixes may have changed since `revision`.
pub(super) async fn any_change(connection: &Connection, prefixes: &[String], revision: i64) -> Result<(), Error> {
    match first_change(connection, prefixes, revision).await {
        Err(Error::Etcd(etcd::Error::Compacted)) => Ok(()),
        outcome => outcome,
    }
}

async fn first_change(connection: &Connection, prefixes: &[String], revision: i64) -> Result<(), Error> {
    if prefixes.is_empty() {
        return std::future::pending().await;
    }
    let change = async |prefix: &String| connection.watch(prefix, revision).await?.next().await.map(drop);
    Ok(select_all(prefixes.iter().map(|prefix| Box::pin(change(prefix)))).await.0?)
}

async fn revoke(connection: &Connection, lease: i64) -> Result<(), Error> {
    match connection.call(|| async move { connection.client.lease_client().revoke(lease).await }).await {
        Err(etcd::Error::Unavailable(why)) if why.contains("lease not found") => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}
