//! One spell as the leader on one connection: the mirrors of the prefixes, and the writes under way.
//! Dropping it stops them all, so no answer from an earlier connection reaches a ledger.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use prometheus::Histogram;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::feeds::pass_on_panic;
use super::{Engine, Journal, Reflection};
use crate::etcd::{self, Sighting};
use crate::keyspace::marker::LIVE;
use crate::leader::{self, Error, Leadership, Operation};
use crate::ledger::{BatchLimits, Change, Ledger, Write};
use crate::reflector::Family;
use crate::status::ByChange;
use crate::text::unix_millis;

/// etcd's defaults, less room for the progress record and the framing. They shrink if etcd objects.
const LIMITS: BatchLimits = BatchLimits { writes: 127, bytes: 1 << 20 };
/// Transactions in flight for one prefix.
const LANES: usize = 4;
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub struct Term {
    leadership: Rc<Leadership>,
    give_up: oneshot::Sender<Error>,
    identity: String,
    began_unix_ms: i64,
    /// The start of the ledgers' time.
    epoch: Instant,
    prefixes: Vec<Prefix>,
    limits: BatchLimits,
    limiter: Option<Rc<DefaultDirectRateLimiter>>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<News>,
    news: mpsc::Receiver<News>,
    read_again: Rc<Notify>,
    reported: HashMap<String, Vec<u8>>,
    /// `None` while a report is being written.
    next_report: Option<Instant>,
    pub has_synced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Markers,
    Owners,
    Objects,
}

/// One of a reflector's places in etcd.
struct Prefix {
    reflection: usize,
    holds: Holds,
    path: Rc<str>,
    lanes: [Lane; LANES],
    paused_until: Option<Instant>,
    commit_seconds: Histogram,
}

#[derive(Clone, Copy, Default)]
struct Lane {
    busy: bool,
    /// The resource version in its progress key. Lanes land in any order, so each has its own.
    recorded: Option<u64>,
}

pub enum News {
    Seen(usize, Sighting),
    CannotRead(usize, etcd::Error),
    Written(Batch, Result<i64, Error>),
    Reported(Result<Vec<(String, Vec<u8>)>, Error>),
}

pub struct Batch {
    prefix: usize,
    lane: usize,
    writes: Vec<Write>,
    bytes: usize,
    version: u64,
}

impl Prefix {
    fn ledger<'a>(&self, reflection: &'a mut Reflection) -> &'a mut Ledger {
        match (self.holds, &mut reflection.markers, &mut reflection.owners) {
            (Holds::Markers, Some(markers), _) => &mut markers.ledger,
            (Holds::Owners, _, Some(owners)) => &mut owners.ledger,
            _ => &mut reflection.ledger,
        }
    }
}

impl Term {
    pub(super) fn start(engine: &Engine, leadership: Rc<Leadership>, give_up: oneshot::Sender<Error>) -> Self {
        let (sender, news) = mpsc::channel(2);
        let mut term = Self {
            leadership,
            give_up,
            identity: engine.identity.clone(),
            began_unix_ms: unix_millis(SystemTime::now()),
            epoch: engine.started.0,
            prefixes: Vec::new(),
            limits: LIMITS,
            limiter: None,
            tasks: JoinSet::new(),
            sender,
            news,
            read_again: Rc::default(),
            reported: HashMap::new(),
            next_report: Some(Instant::now()),
            has_synced: false,
        };
        if let Some(rate) = engine.settings.writes_per_second {
            // Batches of a tenth of a second's worth keep the pace even.
            let burst = NonZeroU32::new(rate.get() / 10).unwrap_or(NonZeroU32::MIN);
            term.limits.writes = term.limits.writes.min(burst.get() as usize);
            term.limiter = Some(Rc::new(RateLimiter::direct(Quota::per_second(rate).allow_burst(burst))));
        }
        for (index, reflection) in engine.reflections.iter().enumerate() {
            let markers = reflection.markers.as_ref().map(|markers| (Holds::Markers, &markers.prefix));
            let owners = reflection.owners.as_ref().map(|owners| (Holds::Owners, &owners.prefix));
            for (holds, path) in
                markers.into_iter().chain(owners).chain([(Holds::Objects, &reflection.reflector.prefix)])
            {
                let commit_seconds = engine.controls.commit_seconds.with_label_values(&[&reflection.reflector.name]);
                let (path, lanes) = (path.as_str().into(), Default::default());
                let prefix = Prefix { reflection: index, holds, path, lanes, paused_until: None, commit_seconds };
                term.mirror(prefix, engine.settings.resync_period);
            }
        }
        term
    }

    fn mirror(&mut self, prefix: Prefix, period: Duration) {
        let (index, path) = (self.prefixes.len(), prefix.path.clone());
        self.prefixes.push(prefix);
        let (leadership, sender, read_again) = (self.leadership.clone(), self.sender.clone(), self.read_again.clone());
        self.tasks.spawn_local(async move {
            loop {
                let tell = async |sighting| drop(sender.send(News::Seen(index, sighting)).await);
                let error = etcd::mirror(&leadership.connection, &path, period, &read_again, tell).await;
                drop(sender.send(News::CannotRead(index, error)).await);
                sleep(RETRY_AFTER_REFUSAL).await;
            }
        });
    }

    pub fn end(self, error: Error) {
        // The monitor may have noticed first.
        let _ = self.give_up.send(error);
    }

    pub fn read_again(&self) {
        self.read_again.notify_waiters();
    }

    /// Never comes without a term. Safe to cancel.
    pub async fn news(term: &mut Option<Self>) -> News {
        let Some(term) = term else { return std::future::pending().await };
        loop {
            tokio::select! {
                Some(news) = term.news.recv() => return news,
                Some(ended) = term.tasks.join_next() => pass_on_panic(ended),
            }
        }
    }

    /// An error ends the term.
    pub fn take_in(&mut self, news: News, reflections: &mut [Reflection], journal: &mut Journal) -> Result<(), Error> {
        match news {
            News::Seen(index, sighting) => {
                let prefix = &self.prefixes[index];
                let reflection = &mut reflections[prefix.reflection];
                if prefix.ledger(reflection).take_sighting(&prefix.path, &sighting) {
                    reflection.counters.resyncs += u64::from(prefix.holds == Holds::Objects);
                    reflection.store_error = None;
                    reflection.settle_ownership();
                }
            }
            News::CannotRead(index, error) => {
                let reflection = &mut reflections[self.prefixes[index].reflection];
                reflection.counters.read_errors += 1;
                if error != etcd::Error::Denied {
                    return Err(error.into());
                }
                reflection.store_error = Some(format!("reading {}: {error}", self.prefixes[index].path));
            }
            News::Written(batch, outcome) => {
                let reflection = &mut reflections[self.prefixes[batch.prefix].reflection];
                self.written(&batch, outcome, reflection, journal)?;
            }
            News::Reported(outcome) => {
                self.next_report = Some(Instant::now() + REPORT_EVERY);
                match outcome {
                    Ok(written) => self.reported.extend(written),
                    // Objects do not depend on it.
                    Err(Error::Etcd(etcd::Error::Denied | etcd::Error::TooLarge)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn written(
        &mut self,
        batch: &Batch,
        outcome: Result<i64, Error>,
        reflection: &mut Reflection,
        journal: &mut Journal,
    ) -> Result<(), Error> {
        let (prefix, writes) = (&mut self.prefixes[batch.prefix], batch.writes.as_slice());
        prefix.lanes[batch.lane].busy = false;
        let counted = if prefix.holds == Holds::Objects { writes } else { &[] };
        let error = match outcome {
            Ok(revision) => {
                tracing::debug!(prefix = &*prefix.path, keys = writes.len(), revision, "wrote");
                prefix.ledger(reflection).committed(writes, revision);
                prefix.lanes[batch.lane].recorded = Some(batch.version);
                count(&mut reflection.counters.writes, counted);
                let now = self.epoch.elapsed();
                counted
                    .iter()
                    .for_each(|write| prefix.commit_seconds.observe(now.saturating_sub(write.since).as_secs_f64()));
                if prefix.paused_until.take().is_some() {
                    reflection.store_error = None;
                }
                return Ok(());
            }
            Err(error) => error,
        };
        match (&error, writes) {
            (Error::Etcd(etcd::Error::TooManyOperations), [_, _, ..]) => {
                self.limits.writes = self.limits.writes.min(writes.len() / 2)
            }
            (Error::Etcd(etcd::Error::TooLarge), [_, _, ..]) => {
                self.limits.bytes = self.limits.bytes.min(batch.bytes / 2)
            }
            (Error::Etcd(etcd::Error::TooLarge), [write]) => {
                count(&mut reflection.counters.write_errors, counted);
                prefix.ledger(reflection).refused(write);
                let object = reflection.ledger.owners(&write.key).next().map_or("", |id| id);
                journal.not_stored(&reflection.reflector.name, object, &super::report::too_large(batch.bytes));
                return Ok(());
            }
            (Error::Etcd(etcd::Error::Denied | etcd::Error::TooManyOperations), _) => {
                count(&mut reflection.counters.write_errors, counted);
                prefix.paused_until = Some(Instant::now() + RETRY_AFTER_REFUSAL);
                reflection.store_error = Some(format!("writing {}: {error}", prefix.path));
            }
            _ => {
                count(&mut reflection.counters.write_errors, counted);
                return Err(error);
            }
        }
        prefix.ledger(reflection).rejected(writes);
        Ok(())
    }

    /// Starts every write that can start. An idle prefix writes at once; a busy one gathers changes
    /// until its write is answered, and takes another lane only for a full batch.
    pub fn write(&mut self, reflections: &mut [Reflection]) {
        for index in 0..self.prefixes.len() {
            let reflection = &mut reflections[self.prefixes[index].reflection];
            if self.prefixes[index].holds == Holds::Markers {
                reflection.owners.iter_mut().for_each(|owners| owners.restore(&mut reflection.ledger));
                reflection.update_markers(&self.identity, self.began_unix_ms);
            } else if !reflection.may_write_objects() {
                continue;
            }
            while let Some(batch) = self.next_batch(index, reflection) {
                self.send(batch, reflection);
            }
        }
    }

    fn next_batch(&mut self, index: usize, reflection: &mut Reflection) -> Option<Batch> {
        let prefix = &mut self.prefixes[index];
        let ledger = prefix.ledger(reflection);
        let needed = if prefix.lanes.iter().any(|lane| lane.busy) { self.limits.writes } else { 1 };
        if ledger.queued() < needed || prefix.paused_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let lane = prefix.lanes.iter().position(|lane| !lane.busy)?;
        let writes = Some(ledger.take(self.limits)).filter(|writes| !writes.is_empty())?;
        prefix.lanes[lane].busy = true;
        let bytes = writes.iter().map(|write| write.key.len() + write.value.as_ref().map_or(0, Vec::len)).sum();
        Some(Batch { prefix: index, lane, writes, bytes, version: ledger.newest_version() })
    }

    fn send(&mut self, mut batch: Batch, reflection: &Reflection) {
        let prefix = &self.prefixes[batch.prefix];
        let operations = batch.writes.iter_mut().map(|write| {
            let key = [prefix.path.as_bytes(), &write.key].concat();
            match write.value.take() {
                Some(value) if prefix.holds == Holds::Markers && *write.key == *LIVE.as_bytes() => {
                    Operation::PutLeased(key, value)
                }
                Some(value) => Operation::Put(key, value),
                None => Operation::Delete(key),
            }
        });
        let mut operations: Vec<_> = operations.collect();
        if prefix.holds == Holds::Objects && prefix.lanes[batch.lane].recorded != Some(batch.version) {
            let key = format!("{}{}", reflection.reflector.progress_prefix(), batch.lane);
            operations.push(Operation::Put(key.into(), batch.version.to_string().into()));
        }
        let cleans_up = matches!(reflection.reflector.family, Family::Contiv { cleans_up_nodes: true, .. });
        let deletes = batch.writes.iter().filter(|write| cleans_up && write.change == Change::Delete);
        let nodes: Vec<_> =
            deletes.map(|write| (String::from_utf8_lossy(&write.key).into_owned(), write.released)).collect();

        let (leadership, sender, path) = (self.leadership.clone(), self.sender.clone(), prefix.path.clone());
        let limiter = self.limiter.clone().filter(|_| prefix.holds != Holds::Markers);
        self.tasks.spawn_local(async move {
            if let (Some(limiter), Some(keys)) = (limiter, NonZeroU32::new(batch.writes.len() as u32)) {
                // It fails only for more than the burst, which no batch is.
                let _ = limiter.until_n_ready(keys).await;
            }
            let outcome = async {
                leader::clean_up_nodes(&leadership, &path, &nodes).await?;
                leadership.write(operations).await
            };
            drop(sender.send(News::Written(batch, outcome.await)).await);
        });
    }

    pub fn report_is_due(&self) -> bool {
        self.next_report.is_some_and(|due| due <= Instant::now())
    }

    /// Writes those that changed. A key that ends in `/` gets the lease's id, and goes with the lease.
    pub fn report(&mut self, reports: &[(String, Vec<u8>)]) {
        let changed: Vec<_> =
            reports.iter().filter(|(key, value)| self.reported.get(key) != Some(value)).cloned().collect();
        let (leadership, sender) = (self.leadership.clone(), self.sender.clone());
        self.next_report = None;
        self.tasks.spawn_local(async move {
            let outcome = async {
                for (key, value) in changed.iter().cloned() {
                    let operation = match key.ends_with('/') {
                        true => Operation::PutLeased(format!("{key}{:x}", leadership.lease).into(), value),
                        false => Operation::Put(key.into(), value),
                    };
                    leadership.write([operation]).await?;
                }
                Ok(changed)
            };
            drop(sender.send(News::Reported(outcome.await)).await);
        });
    }
}

impl Ledger {
    /// Returns whether that completed a read.
    pub fn take_sighting(&mut self, prefix: &str, sighting: &Sighting) -> bool {
        let mut observe = |key: &[u8], value: Option<&[u8]>, revision| {
            self.observe(key.strip_prefix(prefix.as_bytes()).unwrap_or(key), value, revision);
        };
        match sighting {
            Sighting::Page(page, revision) => page.iter().for_each(|kv| observe(kv.key(), Some(kv.value()), *revision)),
            Sighting::Changes(reply) => {
                etcd::changes(reply).for_each(|(key, value, revision)| observe(key, value, revision))
            }
            Sighting::ReadStarted(revision) => self.read_started(*revision),
            Sighting::ReadFinished => self.read_finished(),
        }
        matches!(sighting, Sighting::ReadFinished)
    }
}

fn count(counts: &mut ByChange, writes: &[Write]) {
    for write in writes {
        *match write.change {
            Change::Add => &mut counts.add,
            Change::Update => &mut counts.update,
            Change::Delete => &mut counts.delete,
        } += 1;
    }
}
