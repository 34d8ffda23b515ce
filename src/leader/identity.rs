//! Records which cluster the keys of a cluster prefix belong to, and keeps every other cluster from writing them.

use etcd_client::KeyValue;

use super::election::any_change;
use super::error::Error;
use super::fence::{KeyRevision, Leadership, Operation};
use crate::etcd::{self, Connection};
use crate::keyspace::ClusterPrefix;
use crate::source::Identity;

pub struct Guard {
    pub cluster_prefixes: Vec<ClusterPrefix>,
    /// That of the cluster which this instance is connected to.
    pub identity: Identity,
    /// The operator lets this identity replace another.
    pub accepted: Option<String>,
}

/// The record of each cluster prefix whose record the etcd role can read.
pub struct Records {
    found: Vec<(ClusterPrefix, Option<KeyValue>)>,
    /// They are at least as new as this.
    revision: i64,
}

impl Records {
    /// Waits until one of them may have changed.
    pub(super) async fn changed(&self, connection: &Connection) -> Result<(), Error> {
        let keys: Vec<_> = self.found.iter().map(|(cluster_prefix, _)| cluster_prefix.identity()).collect();
        match any_change(connection, &keys, self.revision).await {
            // The role may grant the key alone, and the watch is of a prefix.
            Err(Error::Etcd(etcd::Error::Denied)) => std::future::pending().await,
            outcome => outcome,
        }
    }
}

impl Guard {
    pub async fn read(&self, connection: &Connection) -> Result<Records, etcd::Error> {
        let mut records = Records { found: Vec::new(), revision: i64::MAX };
        for cluster_prefix in &self.cluster_prefixes {
            match connection.get_with_revision(cluster_prefix.identity()).await {
                Ok((record, revision)) => {
                    records.found.push((cluster_prefix.clone(), record));
                    records.revision = records.revision.min(revision);
                }
                // A role that was enough for an earlier release must stay enough.
                Err(etcd::Error::Denied) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(records)
    }

    /// Why this instance may not lead, if it may not.
    pub fn objection(&self, records: &Records) -> Option<String> {
        for (cluster_prefix, record) in &records.found {
            let Some(record) = record else { continue };
            let recorded = String::from_utf8_lossy(&record.value()[..record.value().len().min(100)]);
            let belongs = format!("{} says that the keys belong to cluster {recorded}", cluster_prefix.identity());
            return Some(match &self.identity {
                Identity::Forbidden => continue,
                Identity::Uid(uid) if recorded == *uid || self.accepted.as_ref() == Some(uid) => continue,
                Identity::Uid(uid) => format!(
                    "{belongs}, but the API server is that of cluster {uid}, so ksr writes nothing. \
                     Use the right kubeconfig and etcd; or, if the cluster was rebuilt, pass --accept-cluster-id {uid}"
                ),
                Identity::Unknown => format!("{belongs}; ksr writes nothing until the API server says which it is"),
                Identity::Missing => {
                    format!(
                        "{belongs}, but this one has no namespace kube-system, so ksr writes nothing; check the kubeconfig"
                    )
                }
            });
        }
        None
    }

    /// Reads the records, and fails if they object.
    pub(super) async fn check(&self, connection: &Connection) -> Result<Records, Error> {
        let records = self.read(connection).await?;
        match self.objection(&records) {
            Some(objection) => Err(Error::OtherCluster(objection)),
            None => Ok(records),
        }
    }

    /// As [`Self::check`], and then writes the records that are missing or are to be replaced.
    pub(super) async fn record(&self, leadership: &Leadership) -> Result<Records, Error> {
        let records = self.check(&leadership.connection).await?;
        let Identity::Uid(uid) = &self.identity else { return Ok(records) };
        for (cluster_prefix, record) in &records.found {
            if record.as_ref().is_some_and(|record| record.value() == uid.as_bytes()) {
                continue;
            }
            // An instance with other reflectors may lead beside this one, for another cluster.
            let unchanged = KeyRevision {
                key: cluster_prefix.identity(),
                revision: record.as_ref().map_or(0, KeyValue::mod_revision),
            };
            let put = Operation::Put(cluster_prefix.identity().into(), uid.clone().into());
            match leadership.write_if(Some(&unchanged), &[], [put]).await {
                Ok(_) => {
                    tracing::info!(key = cluster_prefix.identity(), cluster = uid, "recorded the cluster's identity")
                }
                Err(Error::Etcd(etcd::Error::Denied)) => {
                    tracing::warn!(
                        key = cluster_prefix.identity(),
                        "etcd denies this key, so another cluster could take the keys"
                    )
                }
                Err(error) => return Err(error),
            }
        }
        Ok(records)
    }
}
