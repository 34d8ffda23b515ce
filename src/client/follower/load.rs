//! Checks whether a member has the store that the mirror followed, and reads all keys once a store can be trusted.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::attempt::{Attempt, values};
use super::liveness::Liveness;
use super::markers::{Access, Markers, Writer};
use crate::client::scope::Scope;
use crate::client::staleness::{Stale, Staleness};
use crate::etcd::{Answer, Detail, Error, Member, Notice, Query, Route, Stream};
use crate::keyspace::{ClusterPrefix, is_dns_name};

/// A replay costs etcd work for each revision and each watcher. Above this product, reading the keys again costs less.
const LONGEST_REPLAY: i64 = 100_000;
/// All readers must read again at the same time, so each waits for a random part of a time that grows with its keys.
const SPREAD_PER_KEY: Duration = Duration::from_micros(500);
const LONGEST_SPREAD: Duration = Duration::from_secs(30);
/// A paged scope is read in this many pages. Smaller pages need less memory, but etcd counts all the remaining keys for
/// each page.
const PAGES_PER_SCOPE: usize = 32;
const MAX_CLUSTERS_LISTED: usize = 20;

/// This says how the member's history relates to the mirror.
#[derive(Clone, Copy, PartialEq)]
enum History {
    /// The reader has no state yet.
    Empty,
    /// The member has every change since the mirror's revision.
    Same,
    /// The store is the same, but the keys must be read again.
    Gap,
    /// The mirror's revision is compacted, so the store may have been replaced.
    Unknown,
    /// The store was wiped or restored, or it is another replica's.
    Replaced,
}

impl<M: Member> Attempt<'_, M> {
    /// Compares the mirror with the store at the mirror's revision. A backup that lacks a later put has another newest
    /// key, one that lacks a later delete has another count, and any other store has other markers.
    async fn check_history(&mut self) -> Result<History, Error> {
        let mirror = &mut *self.mirror;
        if mirror.revision == 0 {
            return Ok(History::Empty);
        }
        let mut queries = Vec::from_iter(mirror.key_ranges.iter().map(|each| Query::new(each, Detail::Count)));
        let newest = mirror.keys().newest();
        queries.extend(newest.iter().map(|(key, _)| Query::of_key(key)));
        let objects = queries.len();
        queries.extend(values(&Writer::key_ranges(&mirror.writers, self.access)));
        let confirm = |sent, _: &mut _| _ = self.confirmed.send_replace(sent);
        let mut answers = match self.member.query(&queries, mirror.revision, confirm).await {
            Err(Error::FutureRevision) => return Ok(History::Replaced),
            Err(Error::Compacted) => return Ok(History::Unknown),
            outcome => outcome?.0,
        };
        let mut markers = Markers::default();
        markers.apply(answers.drain(objects..).flat_map(|answer| answer.records));
        let found = answers.last().and_then(|answer| answer.records.first());
        let is_same = markers.agree(&mirror.markers, &mirror.writers)
            && newest == found.map(|record| (record.key.clone(), record.revision))
            && mirror.key_ranges.iter().zip(&answers).all(|(each, answer)| mirror.keys().count(each) == answer.count);
        if !is_same {
            return Ok(History::Replaced);
        }
        mirror.markers = markers;
        let cost = (self.polled.revision - mirror.revision).saturating_mul(mirror.key_ranges.len() as i64);
        // Behind the proxy, nothing would say when a replay is over.
        let can_replay = cost <= LONGEST_REPLAY && mirror.route == Route::Direct;
        Ok(if can_replay { History::Same } else { History::Gap })
    }

    /// Waits until the store can be trusted, and reads all keys at the revision of the last poll.
    pub async fn load_unless_same(&mut self, cluster_prefix: &ClusterPrefix) -> Result<(), Error> {
        sleep(self.crowd_wait()).await;
        let history = self.check_history().await?;
        match history {
            History::Same => return Ok(()),
            // An earlier read may have failed after some pages.
            History::Empty => self.mirror.clear(),
            History::Gap | History::Unknown | History::Replaced => {}
        }
        let mut must_spread = history != History::Empty;
        while must_spread || self.awaited_writer(history).is_some() {
            self.mailbox.report(self.reason_to_wait(history, cluster_prefix).await);
            if self.awaited_writer(history).is_some() {
                self.await_writers(history).await?;
            }
            must_spread = self.awaited_writer(history).is_some();
            if !must_spread {
                let spread = SPREAD_PER_KEY.mul_f64(self.mirror.keys().len() as f64).min(LONGEST_SPREAD);
                sleep(self.up_to(spread)).await;
            }
            self.poll().await?;
            sleep(self.crowd_wait()).await;
        }
        self.mailbox.count_full_read();
        match history {
            History::Empty => self.read_first().await?,
            _ => self.read_again().await?,
        }
        self.mirror.revision = self.polled.revision;
        self.mirror.markers = self.polled.markers.clone();
        Ok(())
    }

    /// The reader has no state that a failure could spoil, so the pages of a paged scope are passed on as they come.
    async fn read_first(&mut self) -> Result<(), Error> {
        let mirror = &mut *self.mirror;
        let query = |scope: &Scope| Query {
            min_pages: if scope.is_paged { PAGES_PER_SCOPE } else { 1 },
            ..Query::new(&scope.key_range, Detail::Values)
        };
        let queries = Vec::from_iter(mirror.scopes.iter().map(query));
        let pass_on = |sent, answers: &mut [Answer]| {
            self.confirmed.send_replace(sent);
            for (index, answer) in answers.iter_mut().enumerate() {
                if mirror.scopes[index].is_paged && !answer.records.is_empty() {
                    answer.records.drain(..).for_each(|record| mirror.apply(record));
                    // The other scopes' keys are applied only after the last page, so the delta has none of them.
                    self.mailbox.post_page(std::mem::take(&mut mirror.delta));
                }
            }
        };
        let (answers, _) = self.member.query(&queries, self.polled.revision, pass_on).await?;
        answers.into_iter().flat_map(|answer| answer.records).for_each(|record| mirror.apply(record));
        Ok(())
    }

    async fn read_again(&mut self) -> Result<(), Error> {
        let (records, _) = self.read(&self.mirror.key_ranges, self.polled.revision).await?;
        // Another store may have a different value at the same revision, so every value is delivered again.
        self.mirror.clear();
        records.into_iter().for_each(|record| self.mirror.apply(record));
        Ok(())
    }

    /// Returns a writer that has yet to vouch for the store.
    fn awaited_writer(&self, history: History) -> Option<&Writer> {
        let markers = &self.polled.markers;
        let writers = || self.mirror.writers.iter().zip(&self.liveness);
        // A term lasts for one connection, so a writer that is still in the term that the reader knows has the same store.
        let has_same_term = |(writer, liveness): (&Writer, &Liveness)| {
            let live = markers.live(writer);
            liveness.has_vouched_twice() && live.is_some() && live == self.mirror.markers.live(writer)
        };
        let awaited = match history {
            History::Empty => writers().find(|(writer, _)| !markers.is_complete(writer)),
            History::Unknown if writers().any(has_same_term) => None,
            History::Unknown | History::Replaced => writers().find(|(_, liveness)| !liveness.is_proven()),
            History::Same | History::Gap => None,
        };
        awaited.map(|(writer, _)| writer)
    }

    /// Watches the markers until every writer has vouched for the store, or the next poll is due.
    async fn await_writers(&mut self, history: History) -> Result<(), Error> {
        let is_hurried = history != History::Empty && self.check_leases(history).await?;
        let key_ranges = Writer::key_ranges(&self.mirror.writers, self.access);
        let mut stream = self.member.watch(&key_ranges, self.polled.revision).await?;
        while self.awaited_writer(history).is_some() {
            let Ok(notice) = timeout_at(self.next_poll(is_hurried), stream.next()).await else { break };
            if let Notice::Changes(records) = notice? {
                self.polled.markers.apply(records);
                self.judge();
            }
        }
        Ok(())
    }

    /// Looks for renewals of `live`'s lease where no heartbeat can be read. Returns whether there are such writers.
    async fn check_leases(&mut self, history: History) -> Result<bool, Error> {
        let mut has_checked = false;
        for (writer, liveness) in self.mirror.writers.iter().zip(&mut self.liveness) {
            let markers = &self.polled.markers;
            has_checked |= self.access != Access::Heartbeat;
            let (None, Some((live, record))) = (markers.heartbeat(writer), markers.live(writer)) else { continue };
            // A writer goes on renewing its lease in a restored store, before it has checked the keys there.
            let is_restored = self.mirror.markers.live(writer).is_some_and(|(known, known_record)| {
                known_record.lease == record.lease && known.since_unix_ms >= live.since_unix_ms
            });
            if history != History::Replaced || !is_restored {
                let asked = Instant::now();
                let seconds = self.member.time_to_live(record.lease).await?;
                liveness.observe_lease(asked, Duration::from_secs(seconds.clamp(0, u32::MAX.into()) as u64));
            }
            has_checked = true;
        }
        Ok(has_checked)
    }

    async fn reason_to_wait(&self, history: History, cluster_prefix: &ClusterPrefix) -> Staleness {
        if let History::Gap | History::Unknown = history {
            return self.polled.markers.staleness(&self.mirror.writers).unwrap_or(Stale::Behind.now());
        }
        // If etcd holds only other clusters' keys, the cluster's name is probably misspelt.
        if history == History::Empty && self.member.folders(cluster_prefix.path(), 1).await == Ok(Vec::new()) {
            let mut clusters =
                self.member.folders(cluster_prefix.siblings(), MAX_CLUSTERS_LISTED).await.unwrap_or_default();
            clusters.retain(|name| is_dns_name(name));
            if !clusters.is_empty() && !clusters.iter().any(|name| name == cluster_prefix.cluster()) {
                return Stale::UnknownCluster { prefix: cluster_prefix.path().to_owned(), clusters }.now();
            }
        }
        let writer = self.awaited_writer(history).or(self.mirror.writers.first());
        writer.map_or(Stale::Incomplete.now(), |writer| writer.stale(Stale::Incomplete))
    }
}
