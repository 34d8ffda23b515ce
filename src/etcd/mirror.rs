//! Follows what etcd holds under one prefix. It reads the prefix, watches from the revision of that read, and reads
//! again periodically.

use std::time::Duration;

use etcd_client::{Event, EventType};
use tokio::sync::watch;
use tokio::time::timeout;

use super::connection::Connection;
use super::error::Error;

pub enum Observation {
    /// A read of the whole prefix has started at this revision.
    ReadStarted(i64),
    /// These keys come from a read or from the watch.
    Keys(Vec<Observed>),
    ReadFinished,
}

/// At `revision`, the key held `value`.
pub struct Observed {
    /// The key does not include the prefix.
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub revision: i64,
}

/// Follows the prefix until an error occurs, and returns that error. A send to `read_again` starts the next read early,
/// even if the send comes during a read.
pub async fn mirror(
    connection: &Connection,
    prefix: &str,
    period: Duration,
    read_again: &mut watch::Receiver<()>,
    mut notify: impl AsyncFnMut(Observation),
) -> Error {
    loop {
        read_again.mark_unchanged();
        match read_and_watch(connection, prefix, period, read_again, &mut notify).await {
            Ok(()) | Err(Error::Compacted) => {}
            Err(error) => return error,
        }
    }
}

/// Reads a prefix at `revision`, where 0 means the latest, and returns the revision that was read.
pub async fn read(
    connection: &Connection,
    prefix: &str,
    revision: i64,
    notify: &mut impl AsyncFnMut(Observation),
) -> Result<i64, Error> {
    let mut pages = connection.pages(prefix, revision);
    let mut has_started = false;
    while let Some(page) = pages.next().await? {
        let revision = pages.revision;
        if !std::mem::replace(&mut has_started, true) {
            notify(Observation::ReadStarted(revision)).await;
        }
        let observed = |(mut key, value): (Vec<u8>, _)| {
            key.drain(..prefix.len().min(key.len()));
            Observed { key, value: Some(value), revision }
        };
        notify(Observation::Keys(page.into_iter().map(|kv| observed(kv.into_key_value())).collect())).await;
    }
    notify(Observation::ReadFinished).await;
    Ok(pages.revision)
}

async fn read_and_watch(
    connection: &Connection,
    prefix: &str,
    period: Duration,
    read_again: &mut watch::Receiver<()>,
    notify: &mut impl AsyncFnMut(Observation),
) -> Result<(), Error> {
    let revision = read(connection, prefix, 0, notify).await?;
    let mut watch = connection.watch(prefix, revision).await?;
    let mut due = std::pin::pin!(timeout(period, read_again.changed()));
    loop {
        let reply = tokio::select! {
            reply = watch.next() => reply?,
            _ = &mut due => return Ok(()),
        };
        let observed = |event: &Event| {
            event.kv().map(|kv| Observed {
                key: kv.key().strip_prefix(prefix.as_bytes()).unwrap_or(kv.key()).to_vec(),
                value: (event.event_type() == EventType::Put).then(|| kv.value().to_vec()),
                revision: kv.mod_revision(),
            })
        };
        let keys = reply.events().iter().filter_map(observed).collect();
        drop(reply);
        notify(Observation::Keys(keys)).await;
    }
}
