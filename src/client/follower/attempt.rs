//! An attempt follows the keys on one connection to one member. This file polls the member, and delivers states.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

use super::liveness::Liveness;
use super::mailbox::{CONFIRMS_FOR, Mailbox, Update};
use super::markers::{Access, Markers, Writer};
use super::mirror::Mirror;
use crate::client::staleness::Stale;
use crate::etcd::{Detail, Error, KeyRange, Member, Query, Record, Route, Store};
use crate::text::unix_millis;

const POLL_EVERY_MS: std::ops::Range<u64> = 15_000..18_000;
/// Polls start when the clock shows a multiple of this, because etcd answers a batch of them at half the cost.
/// A larger batch would delay the changes that wait behind it.
const SLOT_MS: u64 = 100;
/// Polls come this often while only a sign of life is missing.
const HURRIED_POLL_EVERY: Duration = Duration::from_secs(3);
/// On a slow member, the watch must get some time between the polls.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Thousands of readers that recover at once would keep ksr's own requests waiting until it lost its lease. So each waits
/// for up to this many times the delay that load has added to its poll.
const CROWD_FACTOR: u32 = 4;
const LONGEST_CROWD_WAIT: Duration = Duration::from_secs(10);

/// A poll is a linearizable read of the markers.
pub struct Poll {
    pub sent: Instant,
    /// The poll took this much longer than the fastest one. That part is load, and not distance.
    queued: Duration,
    pub revision: i64,
    pub markers: Markers,
}

/// This is what a poll says about each state at its revision or later.
#[derive(Clone, Copy)]
struct Verdict {
    expires: Instant,
    silent_writer: Option<usize>,
    current_until: Option<SystemTime>,
}

pub struct Attempt<'a, M> {
    pub member: &'a M,
    pub mirror: &'a mut Mirror,
    pub mailbox: &'a Mailbox,
    random: fastrand::Rng,
    pub access: Access,
    pub polled: Poll,
    /// This has an entry for each writer.
    pub liveness: Vec<Liveness>,
    pub confirmed: &'a watch::Sender<Instant>,
    /// The next poll is due at the first of these times. A hurried one is due at the earlier of the two.
    poll_due: Instant,
    hurried_poll_due: Instant,
    slot_started: Instant,
    /// The first verdict waits until the mirror has reached the last poll, and the second is in force.
    next_verdict: Option<Verdict>,
    verdict: Option<Verdict>,
}

impl<'a, M: Member> Attempt<'a, M> {
    pub fn new(
        member: &'a M,
        confirmed: &'a watch::Sender<Instant>,
        mirror: &'a mut Mirror,
        mailbox: &'a Mailbox,
        random: fastrand::Rng,
    ) -> Self {
        Self {
            member,
            mirror,
            mailbox,
            random,
            access: Access::Heartbeat,
            polled: Poll { sent: Instant::now(), queued: Duration::ZERO, revision: 0, markers: Markers::default() },
            liveness: Vec::new(),
            confirmed,
            poll_due: Instant::now(),
            hurried_poll_due: Instant::now(),
            slot_started: Instant::now(),
            next_verdict: None,
            verdict: None,
        }
    }

    /// Makes the first poll, which also finds out which markers the role covers.
    pub async fn start(&mut self, store: &impl Store) -> Result<(), Error> {
        self.slot_started = Instant::now() + Duration::from_millis(SLOT_MS - unix_millis(store.now()) as u64 % SLOT_MS);
        loop {
            self.access = match (self.read_markers().await, self.access) {
                (Err(Error::Denied), Access::Heartbeat) => Access::Behind,
                (Err(Error::Denied), Access::Behind) => Access::Status,
                (outcome, _) => break outcome?,
            };
        }
        let Poll { markers, revision, .. } = &self.polled;
        self.liveness
            .extend(self.mirror.writers.iter().map(|each| Liveness::new(each, markers, *revision, store.now())));
        self.judge();
        Ok(())
    }

    pub async fn poll(&mut self) -> Result<(), Error> {
        self.read_markers().await.map(|()| self.judge())
    }

    async fn read_markers(&mut self) -> Result<(), Error> {
        let sent = Instant::now();
        let mut key_ranges = Writer::key_ranges(&self.mirror.writers, self.access);
        if key_ranges.is_empty() {
            key_ranges.insert(KeyRange::Key(self.mirror.scopes[0].key_range.start().to_owned()));
        }
        let (records, revision) = self.read(&key_ranges, 0).await?;
        // Behind the proxy, the store can be replaced during an attempt.
        if revision < self.polled.revision {
            return Err(Error::FutureRevision);
        }
        let took = sent.elapsed();
        let fastest = self.mirror.fastest_poll.map_or(took, |fastest| fastest.min(took));
        self.mirror.fastest_poll = Some(fastest);
        self.polled = Poll { sent, queued: took - fastest, revision, markers: Markers::default() };
        self.polled.markers.apply(records);
        let period = Duration::from_millis(self.random.u64(POLL_EVERY_MS));
        self.poll_due = sent + period.max(took + SHORTEST_PAUSE);
        self.hurried_poll_due = sent + HURRIED_POLL_EVERY.max(took + SHORTEST_PAUSE) + self.crowd_wait();
        Ok(())
    }

    /// Takes in the heartbeats of `self.polled`.
    pub fn judge(&mut self) {
        let Poll { sent, markers, .. } = &self.polled;
        let writers = &self.mirror.writers;
        self.liveness.iter_mut().zip(writers).for_each(|(liveness, writer)| liveness.observe(writer, markers));
        self.next_verdict = Some(Verdict {
            expires: *sent + CONFIRMS_FOR,
            silent_writer: self.liveness.iter().zip(writers).position(|(each, writer)| each.is_silent(writer, markers)),
            current_until: writers.iter().map(|writer| markers.heartbeat(writer)?.1).min().flatten(),
        });
    }

    /// Returns a random wait in proportion to the load that the last poll met.
    pub fn crowd_wait(&mut self) -> Duration {
        self.up_to((self.polled.queued * CROWD_FACTOR).min(LONGEST_CROWD_WAIT))
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.random.f64())
    }

    /// Readers that connected together would otherwise poll together for minutes, and each such burst would delay the
    /// changes.
    pub fn spread_first_poll(&mut self) {
        let sooner = self.up_to((self.poll_due - Instant::now()) / 2);
        self.poll_due -= sooner;
    }

    /// A change to a marker reaches all readers at once, so their hurried polls must not follow it at once.
    pub fn spread_hurried_poll(&mut self) {
        let earliest = Instant::now() + self.up_to(HURRIED_POLL_EVERY);
        self.hurried_poll_due = self.hurried_poll_due.max(earliest);
    }

    pub fn next_poll(&self, is_hurried: bool) -> Instant {
        let due = if is_hurried { self.poll_due.min(self.hurried_poll_due) } else { self.poll_due };
        due - Duration::from_millis((due - self.slot_started).as_millis() as u64 % SLOT_MS)
    }

    /// Returns whether the state would be current if the next poll found a new heartbeat.
    pub fn awaits_heartbeat(&self) -> bool {
        self.next_verdict.or(self.verdict).is_some_and(|verdict| verdict.silent_writer.is_some())
            && self.mirror.markers.staleness(&self.mirror.writers).is_none()
    }

    pub async fn read(
        &self,
        key_ranges: impl IntoIterator<Item = &KeyRange>,
        revision: i64,
    ) -> Result<(Vec<Record>, i64), Error> {
        let queries = values(key_ranges);
        let (answers, revision) =
            self.member.query(&queries, revision, |sent, _| _ = self.confirmed.send_replace(sent)).await?;
        Ok((answers.into_iter().flat_map(|answer| answer.records).collect(), revision))
    }

    /// Delivers the mirror's state, with the key ranges that it names. Returns whether those ranges have changed.
    /// In the middle of a change, the reader keeps its last state.
    pub async fn deliver(&mut self) -> Result<bool, Error> {
        if !self.mirror.markers.are_consistent(&self.mirror.writers) {
            match self.mirror.markers.staleness(&self.mirror.writers) {
                None if self.mailbox.is_current() => self.mailbox.expect_state(),
                staleness => self.mailbox.report(staleness.unwrap_or(Stale::Behind.now())),
            }
            return Ok(false);
        }
        self.mirror.release_deletes();
        let mut has_changed = false;
        while let missing @ [_, ..] = &self.mirror.missing_links()[..] {
            let (records, _) = self.read(missing, self.mirror.revision).await?;
            self.mirror.key_ranges.extend(missing.iter().cloned());
            records.into_iter().for_each(|record| self.mirror.apply(record));
            has_changed = true;
        }
        has_changed |= self.mirror.drop_unused_links();

        let Mirror { writers, markers, revision, route, delta, .. } = &mut *self.mirror;
        if *revision >= self.polled.revision || *route == Route::Proxy {
            self.verdict = self.next_verdict.take().or(self.verdict);
        }
        let staleness = markers.staleness(writers).or_else(|| {
            match self.verdict.filter(|verdict| Instant::now() < verdict.expires) {
                Some(verdict) => verdict.silent_writer.map(|writer| writers[writer].stale(Stale::NoReflector)),
                None => Some(Stale::Behind.now()),
            }
        });
        // While deletes are held back, the state lacks them.
        let is_complete = staleness.as_ref().is_none_or(|staleness| staleness.reason != Stale::Incomplete);
        let current_until = self.verdict.and_then(|verdict| verdict.current_until).filter(|_| is_complete);
        let update =
            Update { delta: std::mem::take(delta), revision: Some(*revision), staleness, current_until, span: None };
        if let Some(saver) = &self.mailbox.saver {
            saver.record(&update.delta, self.mirror, update.staleness.is_none(), current_until);
        }
        self.mailbox.post(update, self.verdict.map(|verdict| verdict.expires));
        Ok(has_changed)
    }
}

pub fn values<'a>(key_ranges: impl IntoIterator<Item = &'a KeyRange>) -> Vec<Query> {
    key_ranges.into_iter().map(|key_range| Query::new(key_range, Detail::Values)).collect()
}
