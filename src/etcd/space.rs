//! Frees the space of an etcd whose quota is full.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, CompactionOptions};

use super::connection::Connection;
use super::error::Error;

/// etcd rewrites its whole database to free the space.
const TIMEOUT: Duration = Duration::from_secs(300);

impl Connection {
    /// Drops all history, defragments this member, and ends its alarm. `readable` is any key that the role may read.
    pub async fn reclaim_space(mut self, readable: String) -> Result<(), Error> {
        self.timeout = TIMEOUT;
        let (_, revision) = self.get_with_revision(readable).await?;
        let at_once = || Some(CompactionOptions::new().with_physical());
        match self.call(|| async { self.kv.clone().compact(revision, at_once()).await }).await {
            Ok(_) | Err(Error::Compacted) => {}
            Err(error) => return Err(error),
        }
        let client = || self.client.maintenance_client();
        self.call(|| async { client().defragment().await }).await?;
        let status = self.call(|| async { client().status().await }).await?;
        let mut member = AlarmOptions::new();
        member.with_member(status.header().map_or(0, |header| header.member_id()));
        let disarm =
            || async { client().alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(member.clone())).await };
        self.call(disarm).await.map(drop)
    }
}
