//! Compacts etcd's history, for an etcd that does not do it by itself.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::etcd::{Connection, Error};

pub struct Compaction {
    period: Duration,
    due: Instant,
    /// The revision one period ago. Readers that are less far behind are not disturbed.
    revision: Option<i64>,
}

impl Compaction {
    pub fn every(period: Duration) -> Self {
        Self { period, due: Instant::now() + period, revision: None }
    }

    pub async fn run(&mut self, connection: &Connection) -> Infallible {
        loop {
            sleep_until(self.due).await;
            self.due = Instant::now() + self.period;
            let status = connection.call(connection.client.maintenance_client().status()).await;
            let current = status.ok().and_then(|status| status.header().map(|header| header.revision()));
            let Some(old) = std::mem::replace(&mut self.revision, current) else { continue };
            match connection.call(connection.kv.clone().compact(old, None)).await {
                Ok(_) | Err(Error::Compacted) => {}
                Err(error) => tracing::warn!(reason = error.to_string(), "cannot compact etcd's history"),
            }
        }
    }
}
