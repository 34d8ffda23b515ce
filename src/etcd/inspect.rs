//! Holds the etcd requests that the commands other than `run` make.

use etcd_client::{AlarmAction, AlarmMember, AlarmType, Compare, CompareOp, DeleteOptions, GetOptions, TxnOp};

use super::condition::Condition;
use super::connection::Connection;
use super::error::Error;
use super::key_range::KeyRange;

impl KeyRange {
    fn delete(&self) -> TxnOp {
        match self {
            Self::Key(key) => TxnOp::delete(key.as_str(), None),
            Self::Prefix(prefix) => TxnOp::delete(prefix.as_str(), Some(DeleteOptions::new().with_prefix())),
        }
    }
}

impl Connection {
    pub async fn count(&self, prefix: &str) -> Result<i64, Error> {
        Ok(self.range(prefix.as_bytes(), GetOptions::new().with_prefix().with_count_only()).await?.count())
    }

    /// Checks whether the user may compact. The request changes nothing, because no revision is as high as the one that
    /// it names.
    pub async fn try_compaction(&self) -> Result<(), Error> {
        match self.call(|| async { self.kv.clone().compact(i64::MAX, None).await }).await {
            Err(Error::FutureRevision) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Checks whether the user may read and write the prefix. The request changes nothing, because etcd also checks the
    /// permissions of a transaction's branch that it does not take.
    pub async fn try_access(&self, prefix: &str) -> Result<(), Error> {
        self.count(prefix).await?;
        let never = Compare::version(prefix, CompareOp::Less, 0);
        self.commit(vec![never], vec![KeyRange::Prefix(prefix.to_owned()).delete()]).await.map(drop)
    }

    /// Deletes the key ranges in one transaction. Returns whether the conditions held.
    pub async fn delete_if(&self, conditions: &[Condition], key_ranges: &[KeyRange]) -> Result<bool, Error> {
        let compares = conditions.iter().map(Condition::compare);
        let deletes = key_ranges.iter().map(KeyRange::delete);
        Ok(self.commit(compares.collect(), deletes.collect()).await?.is_some())
    }

    /// Returns etcd's version, or `None` if the request fails, as it does where only root may ask.
    pub async fn version(&self) -> Option<String> {
        let status = self.call(|| async { self.client.maintenance_client().status().await }).await;
        status.ok().map(|status| status.version().to_owned())
    }

    /// Returns the alarms that etcd has raised, which explain why it refuses writes.
    pub async fn alarms(&self) -> Result<Vec<String>, Error> {
        let list = || async { self.client.maintenance_client().alarm(AlarmAction::Get, AlarmType::None, None).await };
        let describe =
            |alarm: &AlarmMember| format!("memberID:{} alarm:{} ", alarm.member_id(), alarm.alarm().as_str_name());
        Ok(self.call(list).await?.alarms().iter().map(describe).collect())
    }
}
