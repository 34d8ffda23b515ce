//! etcd's standard election, which contiv-ksr uses too: each candidate puts a key under its lease, and
//! the oldest key leads. ksr's key also lists the prefixes that it wants, and it waits only for older
//! candidates that want any of them, so instances with disjoint resources lead side by side.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, TxnOp};
use futures_util::future::select_all;
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::fence::Leadership;
use super::heartbeat::Heartbeat;
use crate::etcd::{self, Connection};
use crate::keyspace::{ClusterPrefix, overlap};

/// The value of ksr's election key.
#[derive(Clone, Deserialize, Serialize)]
pub struct Candidacy {
    pub identity: String,
    /// Tells apart two processes with the same host name and process id.
    pub instance: String,
    pub prefixes: Vec<String>,
    /// Whether it follows anything in the cluster. A standby keeps this up to date, unless it is too old to.
    #[serde(default)]
    pub following: Option<bool>,
}

impl Candidacy {
    /// `None` for another program, which is taken to want everything.
    pub fn of(key: &KeyValue) -> Option<Self> {
        serde_json::from_slice(key.value()).ok()
    }

    pub fn name(key: &KeyValue) -> String {
        Self::of(key)
            .map_or_else(|| format!("another program, with lease {:x}", key.lease()), |candidacy| candidacy.identity)
    }

    /// The oldest of `keys` that `key` has to wait for.
    pub fn first_rival<'a>(key: &KeyValue, keys: &'a [KeyValue]) -> Option<&'a KeyValue> {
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

/// The election keys in these cluster prefixes, oldest first, and the revision of the first read.
pub async fn candidates(
    connection: &Connection,
    cluster_prefixes: &[ClusterPrefix],
) -> Result<(Vec<KeyValue>, i64), etcd::Error> {
    let (mut all, mut first) = (Vec::new(), None);
    for cluster_prefix in cluster_prefixes {
        let (keys, revision) = connection.read_all(&cluster_prefix.election()).await?;
        first.get_or_insert(revision);
        // A key that was overwritten or copied has no lease, and would lead for ever.
        all.extend(keys.into_iter().filter(|key| key.lease() != 0));
    }
    all.sort_by_key(KeyValue::create_revision);
    Ok((all, first.unwrap_or(0)))
}

pub struct Candidate {
    pub(super) cluster_prefixes: Vec<ClusterPrefix>,
    candidacy: Candidacy,
    pub(super) ttl: Duration,
    /// Outlives a connection, so that a short outage does not cost the lead.
    lease: Option<i64>,
}

pub(super) enum Outcome {
    Won(Rc<Leadership>),
    /// Behind this key, as of this revision.
    Behind(KeyValue, i64),
}

impl Candidate {
    pub fn new(cluster_prefixes: Vec<ClusterPrefix>, identity: String, prefixes: Vec<String>, ttl: Duration) -> Self {
        let instance = format!("{:016x}", RandomState::new().hash_one(()));
        Self {
            cluster_prefixes,
            candidacy: Candidacy { identity, instance, prefixes, following: Some(false) },
            ttl,
            lease: None,
        }
    }

    /// Makes sure of a live lease and a key in each election.
    pub(super) async fn enter<'a>(&mut self, connection: &'a Connection) -> Result<Heartbeat<'a>, Error> {
        let (keys, _) = candidates(connection, &self.cluster_prefixes).await?;
        let ours =
            |key: &&KeyValue| Candidacy::of(key).is_some_and(|candidacy| candidacy.instance == self.candidacy.instance);
        let (current, former): (Vec<_>, Vec<_>) =
            keys.iter().filter(ours).partition(|key| Some(key.lease()) == self.lease);
        // A restored snapshot can bring back a key of ours, which we would have to wait for.
        for key in former {
            revoke(connection, key.lease()).await?;
        }
        let lease = match self.lease {
            Some(lease) if current.len() == self.cluster_prefixes.len() => lease,
            _ => {
                self.resign(connection).await?;
                let seconds = self.ttl.as_secs() as i64;
                let lease = connection
                    .call(|| async move { connection.client.lease_client().grant(seconds, None).await })
                    .await?
                    .id();
                self.lease = Some(lease);
                // One transaction, so that all elections rank the candidates alike.
                self.put_keys(connection, lease, 0).await?;
                lease
            }
        };
        Heartbeat::start(connection, lease, self.ttl).await
    }

    /// Finds out who leads. A standby also says whether it `is_following` the cluster.
    pub(super) async fn find_leader(&mut self, connection: &Connection, is_following: bool) -> Result<Outcome, Error> {
        self.candidacy.following = Some(is_following);
        let (keys, revision) = candidates(connection, &self.cluster_prefixes).await?;
        let ours = keys.iter().find(|key| Some(key.lease()) == self.lease).ok_or(Error::NotLeader)?;
        if let Some(rival) = Candidacy::first_rival(ours, &keys) {
            if Candidacy::of(ours).is_none_or(|said| said.following != Some(is_following)) {
                self.put_keys(connection, ours.lease(), ours.mod_revision()).await?;
            }
            return Ok(Outcome::Behind(rival.clone(), revision));
        }
        let lease = ours.lease();
        let fence = self.put_keys(connection, lease, ours.mod_revision()).await?;
        Ok(Outcome::Won(Rc::new(Leadership { connection: connection.clone(), lease, keys: self.keys(lease), fence })))
    }

    /// Whether a candidate that follows the cluster is waiting for this one.
    pub(super) async fn has_able_standby(&self, connection: &Connection) -> Result<bool, Error> {
        let (keys, _) = candidates(connection, &self.cluster_prefixes).await?;
        let waits_for_us =
            |key| Candidacy::first_rival(key, &keys).is_some_and(|rival| Some(rival.lease()) == self.lease);
        let is_able = |key| Candidacy::of(key).is_none_or(|candidacy| candidacy.following != Some(false));
        Ok(keys.iter().any(|key| waits_for_us(key) && is_able(key)))
    }

    /// Waits for any change to the candidates after `revision`.
    pub(super) async fn changed(&self, connection: &Connection, revision: i64) -> Result<(), Error> {
        any_change(connection, &self.cluster_prefixes.iter().map(ClusterPrefix::election).collect::<Vec<_>>(), revision)
            .await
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

    /// Writes the keys if they were last written at `revision`; 0 means that they must not exist.
    async fn put_keys(&self, connection: &Connection, lease: i64, revision: i64) -> Result<i64, Error> {
        let (keys, candidacy) = (self.keys(lease), serde_json::to_vec(&self.candidacy).unwrap_or_default());
        let unchanged = keys.iter().map(|key| Compare::mod_revision(key.as_str(), CompareOp::Equal, revision));
        let puts =
            keys.iter().map(|key| TxnOp::put(key.as_str(), &*candidacy, Some(PutOptions::new().with_lease(lease))));
        match connection.commit(unchanged.collect(), puts.collect()).await? {
            Some(revision) => Ok(revision),
            None => {
                // Someone has tampered with a key; starting afresh is the one way to rank it again.
                revoke(connection, lease).await?;
                Err(Error::NotLeader)
            }
        }
    }
}

impl Leadership {
    /// Ends when the election keys are touched or the connection breaks.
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
