//! Follows what etcd holds under one prefix: a read, a watch from there, and a fresh read each period.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::connection::Connection;
use super::error::Error;
use super::read::changes;

pub enum Observation {
    /// A read of the whole prefix, as of this revision, follows.
    ReadStarted(i64),
    /// From a read or from the watch.
    Keys(Vec<Observed>),
    ReadFinished,
}

/// At `revision`, the key held `value`.
pub struct Observed {
    /// Without the prefix.
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub revision: i64,
}

/// Ends only with an error. A send to `read_again` cuts the period short, also if it comes during a read.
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

/// Reads a prefix as of `revision`, where 0 is the latest, and gives the revision.
pub async fn read(
    connection: &Connection,
    prefix: &str,
    revision: i64,
    notify: &mut impl AsyncFnMut(Observation),
) -> Result<i64, Error> {
    let (mut pages, mut has_started) = (connection.pages(prefix, revision), false);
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
        let observed = |(key, value, revision): (&[u8], Option<&[u8]>, i64)| Observed {
            key: key.strip_prefix(prefix.as_bytes()).unwrap_or(key).to_vec(),
            value: value.map(<[u8]>::to_vec),
            revision,
        };
        let keys = changes(&reply).map(observed).collect();
        drop(reply);
        notify(Observation::Keys(keys)).await;
    }
}
