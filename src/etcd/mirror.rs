//! Follows what etcd holds under one prefix. It reads the prefix, watches from the revision of that read, and reads
//! again periodically.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::connection::Connection;
use super::error::Error;
use super::record::Record;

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

impl Observed {
    fn under(prefix: &str, Record { mut key, value, revision, .. }: Record) -> Self {
        key.drain(..prefix.len().min(key.len()));
        Self { key, value, revision }
    }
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
        let keys = page.into_iter().map(|kv| Observed { revision, ..Observed::under(prefix, kv.into()) });
        notify(Observation::Keys(keys.collect())).await;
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
        let keys = Record::of_events(reply).map(|record| Observed::under(prefix, record));
        notify(Observation::Keys(keys.collect())).await;
    }
}
