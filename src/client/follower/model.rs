//! Plays a history's etcd to a follower. `tests/data/clients/README.md` describes the histories, and `go/model_test.go`
//! is the same model in Go.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use crate::etcd::{Answer, Consistency, Detail, Error, KeyRange, Member, Notice, Query, Record, Route, Store, Stream};

pub const START_UNIX_MS: i64 = 946_684_800_000;
/// A watcher that starts in the past gets its events this much later.
const CATCH_UP: i64 = 150;

#[derive(Deserialize)]
pub struct History {
    pub name: String,
    pub readers: u64,
    role: String,
    pub proxy: bool,
    latency: i64,
    pub clock_offset: Option<i64>,
    pub oldest_current: i64,
    pub end: i64,
    pub cluster: BTreeMap<String, Vec<(i64, Option<String>)>>,
    pub stores: Vec<StoreHistory>,
    pub recoveries: Vec<(i64, i64)>,
    pub steady: Vec<(i64, i64)>,
    pub budgets: Vec<Budget>,
    faults: Vec<Fault>,
}

#[derive(Deserialize)]
pub struct StoreHistory {
    revisions: Vec<(i64, i64)>,
    compactions: Vec<(i64, i64)>,
    keys: BTreeMap<String, Vec<(i64, Option<String>, i64)>>,
    renewals: Vec<(i64, i64, i64)>,
}

#[derive(Debug, Deserialize)]
pub struct Budget {
    pub kind: String,
    pub from: i64,
    pub until: i64,
    pub most: usize,
}

#[derive(Deserialize)]
struct Fault {
    kind: String,
    at: i64,
    until: i64,
    store: usize,
    #[serde(default)]
    queue: i64,
}

#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub history: &'a History,
    pub started: Instant,
    /// This has the times of the requests that a budget can limit, by their kind.
    pub requests: &'a RefCell<BTreeMap<&'static str, Vec<i64>>>,
}

#[derive(Clone, Copy)]
pub struct Connection<'a> {
    model: Model<'a>,
    opened: i64,
}

pub struct Watchers<'a> {
    connection: Connection<'a>,
    opened: i64,
    watchers: BTreeMap<KeyRange, Watcher>,
    error: Option<Error>,
    progress_due: Option<i64>,
    last_id: i64,
}

struct Watcher {
    start: i64,
    delivered: i64,
    ready: i64,
    /// Watchers are not ordered among themselves.
    delay: i64,
}

fn revision_at(list: &[(i64, i64)], time: i64) -> i64 {
    list[..list.partition_point(|(at, _)| *at <= time)].last().map_or(1, |(_, revision)| *revision)
}

impl StoreHistory {
    /// Returns the last change to each key in `start..end` that is after one revision, and not after another.
    pub fn changes(&self, start: &[u8], end: &[u8], after: i64, until: i64) -> Vec<Record> {
        let text = |key: &[u8]| String::from_utf8(key.to_vec()).unwrap();
        let mut records = Vec::new();
        for (key, versions) in self.keys.range(text(start)..text(end)) {
            let last = versions[..versions.partition_point(|version| version.0 <= until)].last();
            if let Some((revision, value, lease)) = last.filter(|version| version.0 > after).cloned() {
                records.push(Record { key: key.clone().into(), value: value.map(Into::into), revision, lease });
            }
        }
        records
    }
}

impl<'a> Model<'a> {
    pub fn time(&self) -> i64 {
        self.started.elapsed().as_millis() as i64
    }

    fn past_faults(&self) -> impl Iterator<Item = &'a Fault> {
        let now = self.time();
        self.history.faults.iter().filter(move |fault| fault.at <= now)
    }

    fn has_fault(&self, kind: &str) -> bool {
        self.past_faults().any(|fault| fault.kind == kind && self.time() < fault.until)
    }

    fn count(&self, kind: &'static str) {
        self.requests.borrow_mut().entry(kind).or_default().push(self.time());
    }

    fn store(&self) -> &'a StoreHistory {
        &self.history.stores[self.past_faults().last().map_or(0, |fault| fault.store)]
    }

    async fn sleep_until(&self, time: i64) {
        sleep(Duration::from_millis((time - self.time()).max(0) as u64)).await;
    }

    fn check_role(&self, key: &[u8]) -> Result<(), Error> {
        let has = |folder| String::from_utf8_lossy(key).contains(folder);
        let role = &self.history.role;
        if (has("/heartbeat/") && role != "heartbeat") || (has("/behind/") && role == "status") {
            return Err(Error::Denied);
        }
        Ok(())
    }
}

impl<'a> Store for Model<'a> {
    type Member = Connection<'a>;

    async fn connect(&self, probe: &str, opened: impl Fn()) -> Result<Connection<'a>, Error> {
        self.count("connection");
        opened();
        let connection = Connection { model: *self, opened: self.time() };
        connection.probe(probe, Consistency::Linearizable).await.map(|()| connection)
    }

    fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis((START_UNIX_MS + self.time()) as u64)
    }
}

impl Connection<'_> {
    /// Fails or hangs if the connection does. Returns the fault that makes the member lag, if there is one.
    async fn check(&self) -> Result<Option<&Fault>, Error> {
        let mut lag = None;
        for fault in self.model.past_faults() {
            let is_on = self.model.time() < fault.until;
            match &*fault.kind {
                "silence" if self.opened < fault.at => pending().await,
                "break" if self.opened < fault.until => return Err(Error::Unavailable("cut".to_owned())),
                "lag" if is_on && self.opened < fault.at => lag = Some(fault),
                "lag everywhere" if is_on => lag = Some(fault),
                _ => {}
            }
        }
        Ok(lag)
    }

    /// Returns the time at which the member takes up a request that is sent now.
    fn arrival(&self) -> i64 {
        let now = self.model.time();
        let is_felt = |fault: &&Fault| now < fault.until && (fault.kind != "busy member" || self.opened < fault.at);
        now + self.model.history.latency
            + self.model.past_faults().filter(is_felt).map(|fault| fault.queue).sum::<i64>()
    }

    /// Waits for a round trip. Returns the revision that the answer reflects.
    async fn ask(&self, consistency: Consistency) -> Result<i64, Error> {
        let Model { history, .. } = self.model;
        self.model.sleep_until(self.arrival()).await;
        let arrived = self.model.time();
        self.model.sleep_until(arrived + history.latency).await;
        // A lagging member answers late, with no more than it must have by then.
        if let Some(lag) = self.check().await?.filter(|_| consistency == Consistency::Linearizable) {
            self.model.sleep_until(lag.until).await;
            self.check().await?;
        }
        Ok(revision_at(&self.model.store().revisions, arrived))
    }
}

impl<'a> Member for Connection<'a> {
    type Stream = Watchers<'a>;

    async fn query(
        &self,
        queries: &[Query],
        revision: i64,
        mut answered: impl FnMut(Instant, &mut [Answer]),
    ) -> Result<(Vec<Answer>, i64), Error> {
        self.model.count("read");
        let sent = Instant::now();
        let latest = self.ask(Consistency::Linearizable).await?;
        queries.iter().try_for_each(|query| self.model.check_role(&query.start))?;
        let store = self.model.store();
        let revision = match revision {
            0 => latest,
            _ if revision > latest => return Err(Error::FutureRevision),
            _ if revision < revision_at(&store.compactions, self.model.time()) => return Err(Error::Compacted),
            _ => revision,
        };
        let answer = |query: &Query| {
            let mut records = store.changes(&query.start, &query.end, 0, revision);
            records.retain(|record| record.value.is_some());
            Answer { count: records.len(), records: if query.detail == Detail::Count { Vec::new() } else { records } }
        };
        let mut answers = Vec::from_iter(queries.iter().map(answer));
        answered(sent, &mut answers);
        Ok((answers, revision))
    }

    async fn probe(&self, _: &str, consistency: Consistency) -> Result<(), Error> {
        self.model.count("probe");
        self.ask(consistency).await.map(drop)
    }

    async fn time_to_live(&self, lease: i64) -> Result<i64, Error> {
        self.ask(Consistency::Serializable).await?;
        let now = self.model.time();
        let last = self.model.store().renewals.iter().rfind(|(at, id, _)| *at <= now && *id == lease);
        Ok(last.map_or(-1, |(.., end)| (end - now) / 1000))
    }

    async fn folders(&self, _: &str, _: usize) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    async fn watch(&self, key_ranges: &BTreeSet<KeyRange>, revision: i64) -> Result<Watchers<'a>, Error> {
        self.ask(Consistency::Serializable).await?;
        let opened = self.model.time();
        let mut stream = Watchers {
            connection: *self,
            opened,
            watchers: BTreeMap::new(),
            error: None,
            progress_due: None,
            last_id: 0,
        };
        stream.amend(key_ranges, revision);
        Ok(stream)
    }
}

impl Stream for Watchers<'_> {
    fn route(&self) -> Route {
        if self.connection.model.history.proxy { Route::Proxy } else { Route::Direct }
    }

    fn amend(&mut self, key_ranges: &BTreeSet<KeyRange>, revision: i64) {
        let model = self.connection.model;
        let now = model.time();
        self.watchers.retain(|key_range, _| key_ranges.contains(key_range));
        for key_range in key_ranges {
            if self.watchers.contains_key(key_range) {
                continue;
            }
            if model.past_faults().any(|fault| fault.kind == "token" && self.opened < fault.at) {
                self.error = Some(Error::Token(String::new()));
            } else if revision + 1 < revision_at(&model.store().compactions, now) {
                self.error = Some(Error::Compacted);
            }
            self.error = model.check_role(key_range.start().as_bytes()).err().or(self.error.take());
            self.last_id += 1;
            let ready = if revision < revision_at(&model.store().revisions, now) { now + CATCH_UP } else { now };
            let delay = if model.history.proxy { self.last_id * 3 % 7 } else { self.last_id * 37 % 60 };
            self.watchers.insert(key_range.clone(), Watcher { start: revision + 1, delivered: revision, ready, delay });
        }
    }

    fn request_progress(&mut self) {
        let model = self.connection.model;
        if !model.history.proxy {
            model.count("progress");
            self.progress_due.get_or_insert(self.connection.arrival() + model.history.latency);
        }
    }

    async fn next(&mut self) -> Result<Notice, Error> {
        let model = self.connection.model;
        loop {
            let lag = self.connection.check().await?;
            self.error.take().map_or(Ok(()), Err)?;
            let (now, store) = (model.time(), model.store());
            let visible = lag.map_or(now, |lag| lag.at).min(now - model.history.latency);
            let latest = revision_at(&store.revisions, visible);
            let mut wakes = Vec::from_iter(model.history.faults.iter().flat_map(|fault| [fault.at, fault.until]));
            let mut are_synced = true;
            let mut has_queued_events = false;
            for (key_range, watcher) in &mut self.watchers {
                if model.has_fault("slow watchers") {
                    watcher.ready = now + CATCH_UP;
                }
                let changes =
                    |until| store.changes(key_range.start().as_bytes(), &key_range.end(), watcher.delivered, until);
                let reached = revision_at(&store.revisions, visible.min(now - model.history.latency - watcher.delay));
                let due = if now >= watcher.ready { changes(reached) } else { Vec::new() };
                are_synced &= now >= watcher.ready && watcher.start <= latest;
                has_queued_events |= are_synced && !changes(latest).is_empty();
                watcher.delivered =
                    if now >= watcher.ready { reached.max(watcher.delivered) } else { watcher.delivered };
                if !due.is_empty() {
                    return Ok(Notice::Changes(due));
                }
                let next = store.revisions.get(store.revisions.partition_point(|(_, each)| *each <= watcher.delivered));
                wakes.extend(next.map(|(at, _)| at + model.history.latency + watcher.delay));
                wakes.push(watcher.ready);
            }
            // The reply queues behind the events.
            if self.progress_due.take_if(|due| *due <= now && !has_queued_events).is_some() && are_synced {
                return Ok(Notice::Progress(latest));
            }
            wakes.extend(self.progress_due);
            model.sleep_until(wakes.into_iter().filter(|wake| *wake > now).min().unwrap_or(now + 1000)).await;
        }
    }
}
