//! Reads a prefix in pages, and watches a prefix.

use etcd_client::{GetOptions, GetResponse, KeyValue, WatchOptions, WatchResponse, WatchStream};

use super::connection::Connection;
use super::error::Error;
use super::key_range::range_end;

const FIRST_PAGE_KEYS: usize = 64;
pub(super) const PAGE_BYTES: usize = 2 << 20;
pub(super) const MAX_PAGE_KEYS: usize = 10_000;

impl Connection {
    pub(super) async fn range(&self, key: &[u8], options: GetOptions) -> Result<GetResponse, Error> {
        self.call(|| async { self.kv.clone().get(key, Some(options.clone())).await }).await
    }

    pub async fn get(&self, key: impl Into<Vec<u8>>) -> Result<Option<KeyValue>, Error> {
        self.get_at(key, 0).await
    }

    /// Returns the key, and the store's revision at the time of the read.
    pub async fn get_with_revision(&self, key: String) -> Result<(Option<KeyValue>, i64), Error> {
        let mut reply = self.range(key.as_bytes(), GetOptions::new()).await?;
        Ok((reply.take_kvs().pop(), reply.header().map_or(0, |header| header.revision())))
    }

    /// Returns the first `limit` keys from `start` up to `end`, without their values.
    pub async fn keys_between(&self, start: &[u8], end: &[u8], limit: i64) -> Result<Vec<Vec<u8>>, Error> {
        let options = GetOptions::new().with_range(end).with_limit(limit).with_keys_only();
        let page = self.range(start, options).await?.take_kvs();
        Ok(page.into_iter().map(|kv| kv.into_key_value().0).collect())
    }

    /// Reads a key at `revision`, where 0 means the latest.
    pub async fn get_at(&self, key: impl Into<Vec<u8>>, revision: i64) -> Result<Option<KeyValue>, Error> {
        let options = GetOptions::new().with_revision(revision);
        Ok(self.range(&key.into(), options).await?.take_kvs().pop())
    }

    /// Reads a prefix at `revision`, where 0 means the latest.
    pub fn pages(&self, prefix: &str, revision: i64) -> Pages<'_> {
        Pages { connection: self, next: Some(prefix.into()), end: range_end(prefix), keys: FIRST_PAGE_KEYS, revision }
    }

    /// Returns all the keys of a small prefix, and the revision at which they were read.
    pub async fn read_all(&self, prefix: &str) -> Result<(Vec<KeyValue>, i64), Error> {
        let mut pages = self.pages(prefix, 0);
        let mut all = Vec::new();
        while let Some(page) = pages.next().await? {
            all.extend(page);
        }
        Ok((all, pages.revision))
    }

    /// Watches for changes after `revision`.
    pub async fn watch(&self, prefix: &str, revision: i64) -> Result<Watch, Error> {
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1).with_fragment();
        Ok(Watch(self.open_watch(prefix, options).await?.0))
    }

    /// Opens a stream with one watcher. Returns the stream and the watcher's id.
    pub(super) async fn open_watch(&self, key: &str, options: WatchOptions) -> Result<(WatchStream, i64), Error> {
        self.call(|| async {
            let mut client = self.client.watch_client().max_decoding_message_size(usize::MAX);
            let mut stream = client.watch(key, Some(options.clone())).await?;
            // The first reply has no events, and says whether etcd accepts the token and the role.
            checked(stream.message().await?).map(|reply| (stream, reply.watch_id()))
        })
        .await
    }
}

pub struct Pages<'a> {
    connection: &'a Connection,
    next: Option<Vec<u8>>,
    end: Vec<u8>,
    keys: usize,
    /// The revision is known once the first page has been read. Even an empty range has a first page.
    pub revision: i64,
}

impl Pages<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<KeyValue>>, Error> {
        let Some(start) = self.next.take() else { return Ok(None) };
        let options =
            GetOptions::new().with_range(&*self.end).with_limit(self.keys as i64).with_revision(self.revision);
        let mut reply = self.connection.range(&start, options).await?;
        if self.revision == 0 {
            self.revision = reply.header().map_or(0, |header| header.revision());
        }
        let page = reply.take_kvs();
        if let Some(last) = page.last().filter(|_| reply.more()) {
            self.next = Some([last.key(), b"\0"].concat());
            let bytes: usize = page.iter().map(|kv| kv.key().len() + kv.value().len()).sum();
            self.keys = (PAGE_BYTES * page.len() / bytes).clamp(1, MAX_PAGE_KEYS);
        }
        Ok(Some(page))
    }
}

pub struct Watch(WatchStream);

impl Watch {
    /// Returns the next reply that has events. The future is safe to cancel.
    pub async fn next(&mut self) -> Result<WatchResponse, Error> {
        loop {
            let reply = checked(self.0.message().await?)?;
            if !reply.events().is_empty() {
                return Ok(reply);
            }
        }
    }
}

/// Turns a reply that ends a watcher into an error.
pub(super) fn checked(reply: Option<WatchResponse>) -> Result<WatchResponse, Error> {
    let reply = reply.ok_or_else(|| Error::Unavailable("etcd closed a watch".to_owned()))?;
    if reply.compact_revision() > 0 {
        return Err(Error::Compacted);
    }
    if reply.canceled() {
        let reason = reply.cancel_reason();
        return Err(Error::from_message(reason).unwrap_or(Error::Unavailable(format!("a watch ended: {reason}"))));
    }
    Ok(reply)
}
