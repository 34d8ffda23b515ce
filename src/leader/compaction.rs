//! Compacts etcd's history, for an etcd that does not do it by itself.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::etcd::{Connection, Error};

pub const COMPACTION_DENIED: &str = "this etcd lets only root compact; \
    remove auto-compact and set etcd's --auto-compaction-retention, or give the user the root role";

pub struct Compaction {
    period: Duration,
    due: Instant,
    /// This is etcd's revision of one period ago, and the next compaction stops there. So a reader that is less than
    /// one period behind is not disturbed.
    revision: Option<i64>,
}

impl Compaction {
    pub fn every(period: Duration) -> Self {
        Self { period, due: Instant::now() + period, revision: None }
    }

    /// Compacts once in each period. `readable` is any key that the role may read, and is used to learn the revision.
    pub async fn run(&mut self, connection: &Connection, readable: String) -> Infallible {
        loop {
            sleep_until(self.due).await;
            self.due = Instant::now() + self.period;
            let reason = match self.compact(connection, &readable).await {
                Ok(()) | Err(Error::Compacted) => continue,
                Err(Error::Denied) => COMPACTION_DENIED.to_owned(),
                Err(error) => error.to_string(),
            };
            tracing::warn!(reason, "cannot compact etcd's history");
        }
    }

    async fn compact(&mut self, connection: &Connection, readable: &str) -> Result<(), Error> {
        let (_, current) = connection.get_with_revision(readable.to_owned()).await?;
        let Some(old) = self.revision.replace(current) else { return Ok(()) };
        connection.call(|| async move { connection.kv.clone().compact(old, None).await }).await.map(drop)
    }
}
