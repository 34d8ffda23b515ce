//! An attempt follows the keys on one connection to one member. This file polls the member, and delivers states.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::liveness::Liveness;
use super::mailbox::{CONFIRMS_FOR, Mailbox, Update};
use super::markers::{Access, Markers, Writer};
use super::mirror::Mirror;
use crate::client::staleness::Stale;
use crate::etcd::{Detail, Error, KeyRange, Member, Query, Record, Route, Store};
use crate::text::unix_millis;

/// The time between polls is random, so that readers that connected together spread out.
const POLL_EVERY_MS: std::ops::Range<u64> = 15_000..18_000;
/// Polls start when the clock shows a multiple of this, because etcd answers a batch of them at half the cost.
const SLOT_MS: u64 = 250;
/// Polls come this many times sooner while only a sign of life is missing.
const HURRY: u32 = 6;
/// On a slow member, the watch must get some time between the polls.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Thousands of readers that recover at once would keep ksr's own requests waiting until it lost its lease. So each waits
/// for up to this many times the delay that load has added to its poll.
const CROWD_FACTOR: u32 = 8;
const LONGEST_YIELD: Duration = Duration::from_secs(10);

/// A poll is a linearizable read of the markers.
pub struct Poll {
    pub sent: Instant,
    answered: Instant,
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
    pub random: fastrand::Rng,
    pub access: Access,
    pub polled: Poll,
    /// This has an entry for each writer.
    pub liveness: Vec<Liveness>,
    pub confirmed: &'a watch::Sender<Instant>,
    period: Duration,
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
            polled: Poll { sent: Instant::now(), answered: Instant::now(), revision: 0, markers: Markers::default() },
            liveness: Vec::new(),
            confirmed,
            period: Duration::ZERO,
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
        self.polled = Poll { sent, answered: Instant::now(), revision, markers: Markers::default() };
        self.polled.markers.apply(records);
        self.period = Duration::from_millis(self.random.u64(POLL_EVERY_MS));
        self.mirror.fastest_poll = Some(sent.elapsed().min(self.mirror.fastest_poll.unwrap_or(Duration::MAX)));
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

    /// Waits in proportion to how much slower the last poll was than the fastest. That part is load, and not distance.
    pub async fn yield_to_crowd(&mut self) {
        let queued =
            (self.polled.answered - self.polled.sent).saturating_sub(self.mirror.fastest_poll.unwrap_or_default());
        sleep((queued * CROWD_FACTOR).min(LONGEST_YIELD).mul_f64(self.random.f64())).await;
    }

    pub fn next_poll(&self, is_hurried: bool) -> Instant {
        let period = if is_hurried { self.period / HURRY } else { self.period };
        let due = (self.polled.sent + period).max(self.polled.answered + SHORTEST_PAUSE);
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
