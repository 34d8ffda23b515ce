//! Records which Kubernetes cluster the keys under a cluster prefix belong to, and stops an instance that is connected
//! to any other cluster from writing them.

use etcd_client::KeyValue;

use super::election::any_change;
use super::error::Error;
use super::fence::{KeyRevision, Leadership, Operation};
use crate::etcd::{self, Connection};
use crate::keyspace::ClusterPrefix;
use crate::source::Identity;

/// Compares this instance's cluster with the identity records in etcd.
pub struct IdentityGuard {
    pub cluster_prefixes: Vec<ClusterPrefix>,
    /// This is the identity of the cluster that this instance is connected to.
    pub identity: Identity,
    /// The operator allows the cluster with this uid to replace a different recorded identity.
    pub accepted: Option<String>,
}

/// Holds the key and the identity record of each cluster prefix, except for records that the etcd role may not read.
pub struct IdentityRecords {
    found: Vec<(String, Option<KeyValue>)>,
    /// Every record was read at this revision or a later one.
    revision: i64,
}

impl IdentityRecords {
    /// Waits until one of the records may have changed.
    pub(super) async fn changed(&self, connection: &Connection) -> Result<(), Error> {
        let keys: Vec<_> = self.found.iter().map(|(key, _)| key.clone()).collect();
        match any_change(connection, &keys, self.revision).await {
            // The role may grant only the exact key, whereas the watch asks for a prefix.
            Err(Error::Etcd(etcd::Error::Denied)) => std::future::pending().await,
            outcome => outcome,
        }
    }
}

impl IdentityGuard {
    pub async fn read(&self, connection: &Connection) -> Result<IdentityRecords, etcd::Error> {
        let mut records = IdentityRecords { found: Vec::new(), revision: i64::MAX };
        for key in self.cluster_prefixes.iter().map(ClusterPrefix::identity) {
            match connection.get_with_revision(key.clone()).await {
                Ok((record, revision)) => {
                    records.found.push((key, record));
                    records.revision = records.revision.min(revision);
                }
                // A role that was sufficient for an earlier release may not grant this key, and must still work.
                Err(etcd::Error::Denied) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(records)
    }

    /// Returns the reason why this instance may not lead, or `None` if it may lead.
    pub fn refusal(&self, records: &IdentityRecords) -> Option<String> {
        for (key, record) in &records.found {
            let Some(record) = record else { continue };
            let recorded = String::from_utf8_lossy(&record.value()[..record.value().len().min(100)]);
            let belongs = format!("{key} says that the keys belong to cluster {recorded}");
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

    /// Reads the records, and fails if they forbid this instance to lead.
    pub(super) async fn check(&self, connection: &Connection) -> Result<IdentityRecords, Error> {
        let records = self.read(connection).await?;
        match self.refusal(&records) {
            Some(refusal) => Err(Error::OtherCluster(refusal)),
            None => Ok(records),
        }
    }

    /// Runs [`Self::check`], and then writes each record that is missing or that names a replaced cluster.
    pub(super) async fn record(&self, leadership: &Leadership) -> Result<IdentityRecords, Error> {
        let records = self.check(&leadership.connection).await?;
        let Identity::Uid(uid) = &self.identity else { return Ok(records) };
        for (key, record) in &records.found {
            if record.as_ref().is_some_and(|record| record.value() == uid.as_bytes()) {
                continue;
            }
            // The write is conditional, because an instance with other reflectors may be leading at the same time, and
            // may be connected to another cluster.
            let unchanged =
                KeyRevision { key: key.clone(), revision: record.as_ref().map_or(0, KeyValue::mod_revision) };
            let put = Operation::Put(key.clone().into(), uid.clone().into());
            match leadership.write_if(Some(&unchanged), &[], [put]).await {
                Ok(_) => tracing::info!(key, cluster = uid, "recorded the cluster's identity"),
                Err(Error::Etcd(etcd::Error::Denied)) => {
                    tracing::warn!(key, "etcd denies this key, so another cluster could take the keys")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(records)
    }
}
