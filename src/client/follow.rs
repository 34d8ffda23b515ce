//! Follows the raw keys of one prefix, and believes a missing key only when the markers vouch for it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::keyspace::{COMPLETE, LIVE};
use crate::messages::{decode, v1};
use crate::retry::Retry;
use crate::store::{Connection, Error, Etcd, Watch, changes};

/// Why the objects may be out of date.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Stale {
    /// etcd cannot be reached, or refuses; this says why.
    #[error("{0}")]
    Disconnected(String),
    /// The store is being filled or mended, or no reflector writes this resource. Deletes are held back.
    #[error("the store is not complete")]
    Incomplete,
    /// The store is complete as of some time, and nothing is keeping it current.
    #[error("no reflector is following the cluster")]
    NoReflector,
}

pub enum Update {
    Snapshot(Vec<(Vec<u8>, Vec<u8>)>),
    Put(Vec<u8>, Vec<u8>),
    Delete(Vec<u8>),
    /// `None` for fresh.
    Staleness(Option<Stale>),
}

pub struct Follower {
    etcd: Etcd,
    prefix: String,
    /// Without markers, the store is taken at its word.
    status_prefix: Option<String>,
    updates: mpsc::Sender<Update>,
    hasher: RandomState,
    /// The hash of each value that was passed on; `None` before the snapshot.
    known: Option<HashMap<Vec<u8>, u64>>,
    staleness: Option<Option<Stale>>,
    /// The newest revision seen, and the start of the latest reflector's term.
    revision: i64,
    term: i64,
    /// The store has gone back in time, and no reflector has been at it since.
    rewound: bool,
}

#[derive(Clone, Copy)]
struct Markers {
    complete: bool,
    live: bool,
}

impl Follower {
    pub fn new(etcd: Etcd, prefix: String, status_prefix: Option<String>) -> (Self, mpsc::Receiver<Update>) {
        let (updates, receiver) = mpsc::channel(64);
        let hasher = RandomState::new();
        let (known, staleness) = (None, None);
        (
            Self {
                etcd,
                prefix,
                status_prefix,
                updates,
                hasher,
                known,
                staleness,
                revision: 0,
                term: 0,
                rewound: false,
            },
            receiver,
        )
    }

    pub async fn run(mut self) {
        let mut quick = Retry::new(Duration::from_millis(50), Duration::from_secs(2));
        let mut slow = Retry::new(Duration::from_secs(1), Duration::from_secs(20));
        loop {
            let started = Instant::now();
            let Err(error) = self.session().await;
            if started.elapsed() > Duration::from_secs(10) {
                quick.reset();
                slow.reset();
            }
            let wait = if let Error::Unavailable(_) = error { quick.next() } else { slow.next() };
            let reason = if error == Error::Denied { self.needed_permissions() } else { error.to_string() };
            self.set_staleness(Some(Stale::Disconnected(reason))).await;
            sleep(wait).await;
        }
    }

    fn needed_permissions(&self) -> String {
        let prefixes: Vec<_> = [&self.prefix].into_iter().chain(&self.status_prefix).map(String::as_str).collect();
        format!("etcd denies access: the user's role must be able to read {}", prefixes.join(" and "))
    }

    async fn session(&mut self) -> Result<std::convert::Infallible, Error> {
        let connection = self.etcd.connect(&self.prefix).await?;
        loop {
            match self.read_and_watch(&connection).await {
                Ok(()) | Err(Error::Compacted) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns when the markers call for a new read.
    async fn read_and_watch(&mut self, connection: &Connection) -> Result<(), Error> {
        let (markers, revision) = self.read_markers(connection).await?;
        let mut objects = None;
        if !self.rewound && (markers.complete || self.known.is_some()) {
            self.read_objects(connection, revision, markers.complete).await?;
            objects = Some(connection.watch(&self.prefix, revision).await?);
        }
        let mut status = match &self.status_prefix {
            Some(prefix) => Some(connection.watch(prefix, revision).await?),
            None => None,
        };
        let stale =
            if markers.complete { (!markers.live).then_some(Stale::NoReflector) } else { Some(Stale::Incomplete) };
        self.set_staleness(stale).await;
        loop {
            tokio::select! {
                reply = next(&mut status) => {
                    // The loss of the reflector changes no key, and all agents hear of it at once.
                    if !markers.complete || !changes(&reply?).all(|(key, value, _)| value.is_none() && key.ends_with(LIVE.as_bytes())) {
                        return Ok(());
                    }
                    self.set_staleness(Some(Stale::NoReflector)).await;
                }
                reply = next(&mut objects) => self.pass_on(connection, &reply?).await?,
            }
        }
    }

    async fn read_markers(&mut self, connection: &Connection) -> Result<(Markers, i64), Error> {
        let Some(prefix) = &self.status_prefix else {
            let mut pages = connection.pages(&self.prefix, 0);
            pages.next().await?;
            return Ok((Markers { complete: true, live: true }, pages.revision));
        };
        let (keys, revision) = connection.read_all(prefix).await?;
        let marker =
            |name: &str| keys.iter().find(|kv| kv.key().strip_prefix(prefix.as_bytes()) == Some(name.as_bytes()));
        let term = marker(LIVE).and_then(|kv| decode::<v1::Live>(kv.value()).ok()).map(|live| live.since_unix_ms);
        // A restored snapshot brings back its old markers too.
        self.rewound |= revision < self.revision && self.known.is_some();
        self.rewound &= term.is_none_or(|term| term <= self.term);
        (self.revision, self.term) = (revision, self.term.max(term.unwrap_or(0)));
        Ok((Markers { complete: marker(COMPLETE).is_some() && !self.rewound, live: term.is_some() }, revision))
    }

    async fn read_objects(&mut self, connection: &Connection, revision: i64, complete: bool) -> Result<(), Error> {
        let (mut pages, mut all) = (connection.pages(&self.prefix, revision), Vec::new());
        while let Some(page) = pages.next().await? {
            all.extend(page.into_iter().map(etcd_client::KeyValue::into_key_value));
        }
        let Some(known) = &self.known else {
            self.known = Some(all.iter().map(|(key, value)| (key.clone(), self.hasher.hash_one(value))).collect());
            self.send(Update::Snapshot(all)).await;
            return Ok(());
        };
        // Deletes first: a new object may have been given the address of one that is gone.
        let is_gone = |key: &&Vec<u8>| complete && all.binary_search_by(|(stored, _)| stored.cmp(key)).is_err();
        for key in known.keys().filter(is_gone).cloned().collect::<Vec<_>>() {
            self.change(&key, None).await;
        }
        for (key, value) in all {
            self.change(&key, Some(&value)).await;
        }
        Ok(())
    }

    async fn pass_on(&mut self, connection: &Connection, reply: &etcd_client::WatchResponse) -> Result<(), Error> {
        let mut vouched = None;
        for (key, value, revision) in changes(reply) {
            self.revision = self.revision.max(revision);
            if let (None, Some(prefix)) = (value, &self.status_prefix) {
                // Two watches keep no order between them, so ask what the marker was at that very revision.
                if vouched.is_none_or(|(checked, _)| checked != revision) {
                    vouched =
                        Some((revision, connection.get_at(format!("{prefix}{COMPLETE}"), revision).await?.is_some()));
                }
                if vouched != Some((revision, true)) {
                    continue;
                }
            }
            self.change(key, value).await;
        }
        Ok(())
    }

    async fn change(&mut self, key: &[u8], value: Option<&[u8]>) {
        let known = self.known.get_or_insert_default();
        let update = match value.map(|value| (value, self.hasher.hash_one(value))) {
            Some((value, hash)) if known.insert(key.to_vec(), hash) != Some(hash) => {
                Update::Put(key.to_vec(), value.to_vec())
            }
            None if known.remove(key).is_some() => Update::Delete(key.to_vec()),
            _ => return,
        };
        self.send(update).await;
    }

    async fn set_staleness(&mut self, stale: Option<Stale>) {
        let sort = |stale: &Option<Stale>| stale.as_ref().map(std::mem::discriminant);
        if self.staleness.replace(stale.clone()).as_ref().map(sort) != Some(sort(&stale)) {
            self.send(Update::Staleness(stale)).await;
        }
    }

    async fn send(&self, update: Update) {
        // Without a receiver, the task is about to be stopped.
        let _ = self.updates.send(update).await;
    }
}

async fn next(watch: &mut Option<Watch>) -> Result<etcd_client::WatchResponse, Error> {
    match watch {
        Some(watch) => watch.next().await,
        None => std::future::pending().await,
    }
}
