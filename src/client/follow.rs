//! Follows the raw keys of one prefix, and believes a missing key only when the markers vouch for it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use etcd_client::{KeyValue, WatchResponse};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::etcd::{Connection, Error, Etcd, Watch, changes};
use crate::keyspace::marker::{COMPLETE, LIVE};
use crate::messages::{decode, v1};
use crate::retry::Retry;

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
    /// What was passed on; `None` before the snapshot.
    known: Option<HashMap<Vec<u8>, Known>>,
    staleness: Option<Option<Stale>>,
    history: History,
}

struct Known {
    hash: u64,
    revision: i64,
}

/// Tells a restored backup, which brings back its old markers too, from the store that was being followed.
#[derive(Default)]
struct History {
    /// The newest revision seen, and the start of the latest reflector's term.
    revision: i64,
    term: i64,
    /// Every put before this revision is in `known`. 0 if the revisions there may be another store's.
    known_before: i64,
    /// The store has gone back in time, and no reflector has been at it since it showed these markers.
    rewound: Option<Markers>,
}

#[derive(Clone, Copy)]
struct Markers {
    complete: bool,
    /// When the term of the live reflector began.
    live: Option<i64>,
}

impl Follower {
    pub fn new(etcd: Etcd, prefix: String, status_prefix: Option<String>) -> (Self, mpsc::Receiver<Update>) {
        let (updates, receiver) = mpsc::channel(64);
        let (hasher, history) = (RandomState::new(), History::default());
        (Self { etcd, prefix, status_prefix, updates, hasher, known: None, staleness: None, history }, receiver)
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
        if self.history.rewound.is_none() && (markers.complete || self.known.is_some()) {
            let (all, _) = connection.read_all_at(&self.prefix, revision).await?;
            if self.status_prefix.is_some() && self.contradicts(connection, &all).await? {
                self.history.rewound = Some(markers);
            } else {
                self.catch_up(all, markers.complete).await;
                self.history.known_before = revision + 1;
                objects = Some(connection.watch(&self.prefix, revision).await?);
            }
        }
        let mut status = match &self.status_prefix {
            Some(prefix) => Some(connection.watch(prefix, revision).await?),
            None => None,
        };
        let complete = markers.complete && self.history.rewound.is_none();
        let stale =
            if complete { markers.live.is_none().then_some(Stale::NoReflector) } else { Some(Stale::Incomplete) };
        self.set_staleness(stale).await;
        loop {
            tokio::select! {
                reply = next(&mut status) => {
                    // The loss of the reflector changes no key, and all agents hear of it at once.
                    if !only_ends_live(&reply?) || !complete {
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
            return Ok((Markers { complete: true, live: Some(0) }, pages.revision));
        };
        let (keys, revision) = connection.read_all(prefix).await?;
        let marker =
            |name: &str| keys.iter().find(|kv| kv.key().strip_prefix(prefix.as_bytes()) == Some(name.as_bytes()));
        // Without a lease it is a copy, which would never go.
        let live = marker(LIVE).filter(|kv| kv.lease() != 0).and_then(|kv| decode::<v1::Live>(kv.value()).ok());
        let markers = Markers { complete: marker(COMPLETE).is_some(), live: live.map(|live| live.since_unix_ms) };

        let history = &mut self.history;
        if revision < history.revision && self.known.is_some() {
            history.rewound = Some(markers);
        }
        history.revision = revision;
        // A new leader's clock may be behind the last one's.
        let is_new = |term| term > history.term || history.rewound.is_some_and(|then| then.live != Some(term));
        if let Some(term) = markers.live.filter(|term| is_new(*term)) {
            (history.term, history.known_before, history.rewound) = (term, 0, None);
        }
        Ok((markers, revision))
    }

    /// Whether the store's past differs from the one that was seen, although its revision has not gone back.
    async fn contradicts(&self, connection: &Connection, all: &[KeyValue]) -> Result<bool, Error> {
        let Some(known) = self.known.as_ref().filter(|_| self.history.known_before > 0) else { return Ok(false) };
        let was_not_seen = |kv: &KeyValue| known.get(kv.key()).is_none_or(|known| known.revision > kv.mod_revision());
        if all.iter().any(|kv| kv.mod_revision() < self.history.known_before && was_not_seen(kv)) {
            return Ok(true);
        }
        let gone = known.iter().filter(|(key, _)| !holds(all, key));
        let Some((key, last)) = gone.max_by_key(|(_, known)| known.revision) else { return Ok(false) };
        match connection.get_at(key.clone(), last.revision).await {
            Err(Error::Compacted) => Ok(false),
            then => Ok(then?.is_none()),
        }
    }

    async fn catch_up(&mut self, all: Vec<KeyValue>, complete: bool) {
        let Some(known) = &self.known else {
            let known = |kv: &KeyValue| Known { hash: self.hasher.hash_one(kv.value()), revision: kv.mod_revision() };
            self.known = Some(all.iter().map(|kv| (kv.key().to_vec(), known(kv))).collect());
            return self.send(Update::Snapshot(all.into_iter().map(KeyValue::into_key_value).collect())).await;
        };
        // Deletes first: a new object may have been given the address of one that is gone.
        for key in known.keys().filter(|key| complete && !holds(&all, key)).cloned().collect::<Vec<_>>() {
            self.change(&key, None, 0).await;
        }
        for kv in all {
            self.change(kv.key(), Some(kv.value()), kv.mod_revision()).await;
        }
    }

    async fn pass_on(&mut self, connection: &Connection, reply: &WatchResponse) -> Result<(), Error> {
        let mut vouched = None;
        for (key, value, revision) in changes(reply) {
            self.history.revision = self.history.revision.max(revision);
            self.history.known_before = revision;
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
            self.change(key, value, revision).await;
        }
        Ok(())
    }

    async fn change(&mut self, key: &[u8], value: Option<&[u8]>, revision: i64) {
        let known = self.known.get_or_insert_default();
        let update = match value.map(|value| (value, self.hasher.hash_one(value))) {
            Some((value, hash))
                if known.insert(key.to_vec(), Known { hash, revision }).is_none_or(|old| old.hash != hash) =>
            {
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

fn holds(sorted: &[KeyValue], key: &[u8]) -> bool {
    sorted.binary_search_by(|kv| kv.key().cmp(key)).is_ok()
}

fn only_ends_live(reply: &WatchResponse) -> bool {
    changes(reply).all(|(key, value, _)| value.is_none() && key.ends_with(LIVE.as_bytes()))
}

async fn next(watch: &mut Option<Watch>) -> Result<WatchResponse, Error> {
    match watch {
        Some(watch) => watch.next().await,
        None => std::future::pending().await,
    }
}
