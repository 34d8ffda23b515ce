//! What the commands other than `run` ask of etcd.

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

    /// Finds out whether the user may compact, and changes nothing: no revision is that high.
    pub async fn try_compaction(&self) -> Result<(), Error> {
        match self.call(|| async { self.kv.clone().compact(i64::MAX, None).await }).await {
            Err(Error::FutureRevision) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Finds out whether the prefix may be read and written, and changes nothing: etcd checks the
    /// permissions of a branch that it does not take.
    pub async fn try_access(&self, prefix: &str) -> Result<(), Error> {
        self.count(prefix).await?;
        let never = Compare::version(prefix, CompareOp::Less, 0);
        self.commit(vec![never], vec![KeyRange::Prefix(prefix.to_owned()).delete()]).await.map(drop)
    }

    /// In one transaction. Gives whether the conditions held.
    pub async fn delete_if(&self, conditions: &[Condition], key_ranges: &[KeyRange]) -> Result<bool, Error> {
        let (compares, deletes) = (conditions.iter().map(Condition::compare), key_ranges.iter().map(KeyRange::delete));
        Ok(self.commit(compares.collect(), deletes.collect()).await?.is_some())
    }

    /// `None` where etcd tells only root.
    pub async fn version(&self) -> Option<String> {
        let status = self.call(|| async { self.client.maintenance_client().status().await }).await;
        status.ok().map(|status| status.version().to_owned())
    }

    /// Why etcd takes no writes, if it has raised an alarm.
    pub async fn alarms(&self) -> Result<Vec<String>, Error> {
        let list = || async { self.client.maintenance_client().alarm(AlarmAction::Get, AlarmType::None, None).await };
        let describe =
            |alarm: &AlarmMember| format!("memberID:{} alarm:{} ", alarm.member_id(), alarm.alarm().as_str_name());
        Ok(self.call(list).await?.alarms().iter().map(describe).collect())
    }
}
