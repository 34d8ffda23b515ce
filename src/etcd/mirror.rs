//! Follows what etcd holds under one prefix: a read, a watch from there, and a fresh read each period.

use std::time::Duration;

use etcd_client::{KeyValue, WatchResponse};
use tokio::sync::Notify;

use super::connection::Connection;
use super::error::Error;

pub enum Sighting {
    ReadStarted(i64),
    Page(Vec<KeyValue>, i64),
    ReadFinished,
    Changes(WatchResponse),
}

/// Ends only with an error. `resync` cuts the period short.
pub async fn mirror(
    connection: &Connection,
    prefix: &str,
    period: Duration,
    resync: &Notify,
    tell: impl AsyncFn(Sighting),
) -> Error {
    loop {
        match read_and_watch(connection, prefix, period, resync, &tell).await {
            Ok(()) | Err(Error::Compacted) => {}
            Err(error) => return error,
        }
    }
}

async fn read_and_watch(
    connection: &Connection,
    prefix: &str,
    period: Duration,
    resync: &Notify,
    tell: &impl AsyncFn(Sighting),
) -> Result<(), Error> {
    let (mut pages, mut started) = (connection.pages(prefix, 0), false);
    while let Some(page) = pages.next().await? {
        if !std::mem::replace(&mut started, true) {
            tell(Sighting::ReadStarted(pages.revision)).await;
        }
        tell(Sighting::Page(page, pages.revision)).await;
    }
    let mut watch = connection.watch(prefix, pages.revision).await?;
    tell(Sighting::ReadFinished).await;
    let mut due = std::pin::pin!(tokio::time::timeout(period, resync.notified()));
    loop {
        tokio::select! {
            reply = watch.next() => tell(Sighting::Changes(reply?)).await,
            _ = &mut due => return Ok(()),
        }
    }
}
