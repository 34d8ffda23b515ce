//! The follower's state machine. Each step takes the result of one request and returns the next request.

use std::time::Duration;

use super::delta::{Delta, Update};
use super::links::LinkCounts;
use super::markers::{StaleReport, WatchedMarkers};
use super::mirror::{KeyChange, Mirror, StoreReplaced};
use super::outbox::Outbox;
use super::pace::{Due, Pace};
use super::reload::{Reload, ReloadCause};
use super::verifier::{CheckResult, Purpose, Verifier};
use crate::client::scope::Scope;
use crate::client::staleness::Stale;
use crate::etcd::{Error, KeyRange, Notice, Question, Record, Route};
use crate::retry::Retry;

/// The reconnection back-off is reset after the follower has watched the objects for this long. Time spent waiting to
/// read does not count.
const RESET_BACKOFF_AFTER: Duration = Duration::from_secs(10);

/// The follower asks its caller to do this I/O. The caller answers each request with one [`Completion`].
#[derive(Debug)]
pub enum Request {
    /// Close the connection, and open a new connection at this time.
    Connect(Duration),
    /// Read the key ranges at this revision, where 0 means the latest.
    Read(Vec<KeyRange>, i64),
    /// Ask each question at the revision that is paired with it, where 0 means the latest.
    Ask(Vec<(Question, i64)>),
    /// Replace all watchers. Each new watcher starts after the revision that is paired with its key range.
    Watch(Vec<(KeyRange, i64)>),
    /// Watch exactly these key ranges, as with `Watch`, but keep the watchers that already exist for them.
    Amend(Vec<(KeyRange, i64)>),
    Listen {
        until: Duration,
        request_progress: bool,
    },
}

#[derive(Debug)]
pub enum Completion {
    /// `can_read_lag` says whether the etcd role covers the `behind` markers.
    Connected {
        can_read_lag: bool,
    },
    Read(Vec<Record>, i64),
    /// The answers come with the store's current revision.
    Answered(Vec<i64>, i64),
    Watching(Route),
    /// The notice is `None` when `Listen` reaches its deadline, and after `Amend`.
    Received(Option<Notice>),
    Failed(Error),
}

/// This records the purpose of the request that is in flight.
enum InFlight {
    Connecting,
    ReadingMarkers,
    ReadingAll,
    ReadingLinked(Vec<KeyRange>),
    Verifying(Purpose),
    /// The watchers start at the revision of the last read.
    Opening,
    /// The watchers resume from their old cursors, so they must catch up.
    Reopening,
    Listening,
}

/// This says whether the open watchers match the key ranges that are followed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WatcherState {
    UpToDate,
    Outdated,
    Missing,
}

pub struct Follower {
    scopes: Vec<Scope>,
    markers: WatchedMarkers,
    objects: Mirror,
    /// `settled` leads from the state that the reader has to the last consistent state. `delta` leads from there to the
    /// contents of `objects`.
    settled: Delta,
    delta: Delta,
    links: LinkCounts,
    watchers: WatcherState,
    /// While a reload is pending, only the markers are followed.
    reload: Option<Reload>,

    in_flight: InFlight,
    pace: Pace,
    verifier: Verifier,
    must_confirm: bool,

    outbox: Outbox,

    /// All times are measured from the Unix epoch.
    now: Duration,
    following_since: Option<Duration>,
    quick_retry: Retry,
    slow_retry: Retry,
    random: fastrand::Rng,
}

impl Follower {
    /// Creates a follower. The caller must begin with `Request::Connect`.
    pub fn new(scopes: Vec<Scope>, now: Duration, seed: u64) -> Self {
        let scopes = Scope::merge(scopes);
        Self {
            markers: WatchedMarkers::new(&scopes),
            objects: Mirror::new(scopes.iter().map(|scope| scope.key_range.clone())),
            scopes,
            settled: Delta::default(),
            delta: Delta::default(),
            links: LinkCounts::default(),
            watchers: WatcherState::Missing,
            reload: Some(Reload::new(ReloadCause::Start, now)),
            in_flight: InFlight::Connecting,
            pace: Pace::new(Route::Direct, now),
            verifier: Verifier::default(),
            must_confirm: false,
            outbox: Outbox::new(now),
            now,
            following_since: None,
            quick_retry: Retry::seeded(Duration::from_millis(50), Duration::from_secs(2), seed),
            slow_retry: Retry::seeded(Duration::from_secs(1), Duration::from_secs(20), seed),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn step(&mut self, now: Duration, event: Completion) -> (Request, Option<Update>) {
        self.now = now;
        let request = match (std::mem::replace(&mut self.in_flight, InFlight::Listening), event) {
            (in_flight, Completion::Failed(error)) => self.fail(in_flight, error),
            (_, Completion::Connected { can_read_lag }) => self.connected(can_read_lag),
            (InFlight::ReadingAll, Completion::Read(records, revision)) => self.load(records, revision),
            (InFlight::ReadingLinked(key_ranges), Completion::Read(records, revision)) => {
                self.load_linked(key_ranges, records, revision)
            }
            (_, Completion::Read(records, revision)) => {
                self.load_markers(records, revision);
                self.await_reload()
            }
            (InFlight::Verifying(purpose), Completion::Answered(answers, revision)) => {
                self.verified(purpose, &answers, revision)
            }
            (in_flight, Completion::Watching(route)) => {
                self.pace = Pace::new(route, now);
                if self.reload.is_none() {
                    self.following_since.get_or_insert(now);
                }
                if let InFlight::Reopening = in_flight {
                    self.pace.catch_up(now);
                }
                if route == Route::Direct {
                    self.verifier.drop_checkpoint();
                }
                self.listen()
            }
            (_, Completion::Received(Some(notice))) => {
                self.receive(notice).unwrap_or_else(|StoreReplaced| self.start_over(ReloadCause::Replaced))
            }
            (_, Completion::Received(None) | Completion::Answered(..)) => self.listen(),
        };
        (request, self.outbox.take())
    }

    fn connected(&mut self, can_read_lag: bool) -> Request {
        self.markers.forget_writes();
        if let Some(reload) = &mut self.reload {
            reload.markers_changed(self.now);
        }
        self.resume_with(can_read_lag)
    }

    fn resume_with(&mut self, can_read_lag: bool) -> Request {
        if can_read_lag != self.markers.can_read_lag() {
            self.markers.set_can_read_lag(can_read_lag);
            self.reload.get_or_insert(Reload::new(ReloadCause::MissedUpdates, self.now));
        }
        if self.reload.is_some() { self.read_markers() } else { self.verify(Purpose::Resume) }
    }

    fn resume(&mut self) -> Request {
        self.resume_with(self.markers.can_read_lag())
    }

    fn fail(&mut self, in_flight: InFlight, error: Error) -> Request {
        self.reload.iter_mut().for_each(Reload::failed);
        match (in_flight, error) {
            (InFlight::Verifying(purpose), Error::Compacted) if self.verifier.drop_checkpoint() => self.verify(purpose),
            (InFlight::Verifying(Purpose::Probe), Error::Compacted) => self.verify(Purpose::ProbeLatest),
            (InFlight::Verifying(Purpose::Resume), Error::Compacted) => self.start_over(ReloadCause::MissedUpdates),
            (_, Error::FutureRevision) => self.start_over(ReloadCause::Replaced),
            (
                InFlight::Verifying(..) | InFlight::ReadingMarkers | InFlight::ReadingAll | InFlight::ReadingLinked(_),
                Error::Compacted,
            ) => self.resume(),
            (_, Error::Compacted) => self.start_over(ReloadCause::MissedUpdates),
            // A watch stream keeps the token that it was opened with, so an expired token needs a new stream.
            (InFlight::Listening, Error::Token(_)) => self.resume(),
            (_, error) => self.reconnect(&error),
        }
    }

    fn stop_following(&mut self) {
        if self.following_since.take().is_some_and(|since| self.now > since + RESET_BACKOFF_AFTER) {
            self.quick_retry.reset();
            self.slow_retry.reset();
        }
    }

    fn reconnect(&mut self, error: &Error) -> Request {
        self.stop_following();
        // A timeout may mean that etcd is overloaded, and quick retries would keep it overloaded.
        let is_transient = matches!(error, Error::Unavailable(_)) && !error.is_timeout();
        let wait = if is_transient { self.quick_retry.next() } else { self.slow_retry.next() };
        let reason = if *error == Error::Denied { self.needed_permissions() } else { error.to_string() };
        self.notify_stale(Stale::Disconnected(reason).into());
        self.in_flight = InFlight::Connecting;
        Request::Connect(self.now + wait)
    }

    fn needed_permissions(&self) -> String {
        let key_ranges = self.scopes.iter().map(|scope| &scope.key_range).chain(self.markers.mirror.key_ranges());
        let linked = self.scopes.iter().filter_map(|scope| Some(scope.links.as_ref()?.prefix.as_str()));
        let prefixes: Vec<_> = key_ranges.map(KeyRange::start).chain(linked).collect();
        format!("etcd denies access: the user's role must be able to read {}", prefixes.join(" and "))
    }

    fn start_over(&mut self, cause: ReloadCause) -> Request {
        self.stop_following();
        // A pending cause of `Start` stays, because a reader without a state has nothing to lose. `Replaced` stays too,
        // because the store is still not trusted.
        let cause = self
            .reload
            .as_ref()
            .map(|reload| reload.cause)
            .filter(|old| *old != ReloadCause::MissedUpdates)
            .unwrap_or(cause);
        self.reload = Some(Reload::new(cause, self.now));
        self.markers.forget_writes();
        self.read_markers()
    }

    fn read_markers(&mut self) -> Request {
        self.in_flight = InFlight::ReadingMarkers;
        Request::Read(self.markers.mirror.key_ranges().cloned().collect(), 0)
    }

    fn load_markers(&mut self, records: Vec<Record>, revision: i64) {
        if self.markers.load(records, revision).any {
            self.reload.iter_mut().for_each(|reload| reload.markers_changed(self.now));
        }
    }

    /// Reads all keys if the reload is due. Otherwise it watches the markers until the reload is due.
    fn await_reload(&mut self) -> Request {
        if self.reload_due().is_some_and(|due| due <= self.now) {
            return self.read_all();
        }
        self.notify_why_waiting();
        self.in_flight = InFlight::Opening;
        Request::Watch(self.markers.mirror.cursors().collect())
    }

    fn reload_due(&mut self) -> Option<Duration> {
        self.reload.as_mut()?.due(&self.markers, self.objects.key_count(), self.now, &mut self.random)
    }

    fn notify_why_waiting(&mut self) {
        let Some(reload) = &self.reload else { return };
        let incomplete = self
            .markers
            .find(&self.scopes, Stale::Incomplete, |writer| !writer.is_complete || !reload.accepts(writer, self.now));
        let reason = if reload.cause == ReloadCause::MissedUpdates { Stale::Behind } else { Stale::Incomplete };
        self.notify_stale(incomplete.unwrap_or(reason.into()));
    }

    fn read_all(&mut self) -> Request {
        self.in_flight = InFlight::ReadingAll;
        Request::Read(self.markers.mirror.key_ranges().chain(self.objects.key_ranges()).cloned().collect(), 0)
    }

    fn load(&mut self, records: Vec<Record>, revision: i64) -> Request {
        let (objects, markers): (Vec<_>, _) =
            records.into_iter().partition(|record| self.objects.contains(&record.key));
        self.load_markers(markers, revision);
        let Some(reload) = &mut self.reload else { return self.resume() };
        if reload.cause == ReloadCause::MissedUpdates && self.objects.is_contradicted(&objects, revision) {
            reload.cause = ReloadCause::Replaced;
        }
        if !reload.may_read(&self.markers, self.now) {
            return self.await_reload();
        }
        self.reload = None;
        // A replaced store may have a different value at the same revision, so every value is delivered again.
        self.objects.load(objects, revision, |record, effect| note(&mut self.delta, record, effect));
        self.markers.trust_terms();
        self.verifier.loaded(&self.markers.mirror, &self.objects, revision);
        self.watchers = WatcherState::Missing;
        self.settle()
    }

    fn verify(&mut self, purpose: Purpose) -> Request {
        let deletes = self.delta.deletes().filter(|key| is_delete_trusted(key, &self.scopes, &self.markers));
        let questions = self.verifier.questions(purpose, &self.markers.mirror, &self.objects, deletes);
        if questions.is_empty() {
            return self.verified(purpose, &[], self.highest_revision());
        }
        self.in_flight = InFlight::Verifying(purpose);
        Request::Ask(questions)
    }

    fn verified(&mut self, purpose: Purpose, answers: &[i64], revision: i64) -> Request {
        if revision < self.highest_revision() {
            return self.start_over(ReloadCause::Replaced);
        }
        match (self.verifier.evaluate(purpose, answers, revision), purpose) {
            (CheckResult::Replaced, _) | (CheckResult::Differs, Purpose::Resume) => {
                return self.start_over(ReloadCause::Replaced);
            }
            (CheckResult::Differs, Purpose::Probe | Purpose::ProbeLatest) => return self.resume(),
            (CheckResult::Differs, Purpose::CatchUp | Purpose::Confirm) => {
                self.pace.postpone(self.now);
                return self.listen();
            }
            (CheckResult::Reached(revision), _) => self.advance(revision),
            (CheckResult::Holds, _) => {}
        }
        match purpose {
            Purpose::Resume => {
                (self.in_flight, self.watchers) = (InFlight::Reopening, WatcherState::UpToDate);
                // Newer releases of etcd send no progress notification while a watcher's start revision is in the
                // future.
                let cursors = self.cursors().into_iter();
                return Request::Watch(
                    cursors.map(|(key_range, cursor)| (key_range, cursor.min(revision - 1))).collect(),
                );
            }
            Purpose::CatchUp => {
                self.pace.caught_up(self.now);
                self.must_confirm = true;
            }
            Purpose::Probe | Purpose::ProbeLatest => self.markers.trust_terms(),
            Purpose::Confirm => return self.settle(),
        }
        self.listen()
    }

    fn advance(&mut self, revision: i64) {
        self.markers.mirror.advance(revision);
        self.objects.advance(revision);
    }

    fn receive(&mut self, notice: Notice) -> Result<Request, StoreReplaced> {
        self.pace.received_anything();
        let is_following = self.reload.is_none();
        match notice {
            Notice::Changes(records) => {
                let key = records.first().map(|record| record.key.clone()).unwrap_or_default();
                if !self.objects.contains(&key) {
                    let changes = self.markers.apply(records)?;
                    self.must_confirm |= changes.became_complete;
                    if let Some(reload) = self.reload.as_mut().filter(|_| changes.any) {
                        reload.markers_changed(self.now);
                    }
                } else if is_following {
                    self.objects.apply(records, |record, effect| {
                        // An emptied key range may be a wipe whose marker deletes have not arrived yet, so confirm it
                        // first.
                        self.must_confirm |= effect == KeyChange::Emptied;
                        note(&mut self.delta, record, effect);
                    })?;
                }
                if is_following {
                    self.pace.received_changes(self.now);
                }
            }
            Notice::Progress(revision) if is_following => {
                self.advance(revision);
                self.markers.trust_terms();
                return Ok(self.settle());
            }
            Notice::Reached(key_range, revision) if is_following => {
                self.markers.mirror.advance_key_range(&key_range, revision);
                self.objects.advance_key_range(&key_range, revision);
            }
            Notice::Progress(_) | Notice::Reached(..) => {}
        }
        Ok(self.listen())
    }

    fn listen(&mut self) -> Request {
        let reload_due = self.reload_due();
        if reload_due.is_some_and(|due| due <= self.now) {
            return self.read_all();
        }
        if self.pace.is_late(self.now) && self.outbox.is_current() {
            self.notify_stale(Stale::Behind.into());
        }
        let due = self.pace.due(self.now);
        match due {
            Due::Restart => return self.resume(),
            Due::Probe if self.reload.is_some() => return self.read_markers(),
            Due::Probe => return self.verify(Purpose::Probe),
            Due::Quiet if self.pace.is_catching_up() => return self.verify(Purpose::CatchUp),
            Due::Quiet if self.has_unconfirmed_deletes() => return self.verify(Purpose::Confirm),
            Due::Quiet => return self.settle(),
            Due::Progress | Due::Nothing => {}
        }
        let until = self.pace.wake_at().min(reload_due.unwrap_or(Duration::MAX));
        Request::Listen { until, request_progress: matches!(due, Due::Progress) }
    }

    fn has_unconfirmed_deletes(&self) -> bool {
        self.must_confirm && self.delta.deletes().any(|key| is_delete_trusted(key, &self.scopes, &self.markers))
    }

    /// Delivers the current state to the reader. All watchers must have reached the same revision.
    fn settle(&mut self) -> Request {
        self.pace.settled();
        self.must_confirm = false;
        let delta = self.delta.take(|key| is_delete_trusted(key, &self.scopes, &self.markers));
        delta.edits().for_each(|(key, value)| self.links.note(&self.scopes, key, value));
        self.settled.append(delta);
        self.follow_links()
    }

    fn load_linked(&mut self, key_ranges: Vec<KeyRange>, records: Vec<Record>, revision: i64) -> Request {
        self.objects.add_linked(key_ranges, &records, revision);
        self.watchers = self.watchers.max(WatcherState::Outdated);
        for record in records {
            self.links.note(&self.scopes, &record.key, record.value.as_deref());
            note(&mut self.settled, record, KeyChange::Added);
        }
        self.follow_links()
    }

    /// Reads the newly linked key ranges, drops the unused ranges, and then delivers the state. No watch event is
    /// applied in the meantime, so the linked ranges are read at the state's own revision.
    fn follow_links(&mut self) -> Request {
        let (missing, revision) = (self.links.missing(&self.objects), self.highest_revision());
        if !missing.is_empty() {
            self.in_flight = InFlight::ReadingLinked(missing.clone());
            return Request::Read(missing, revision);
        }
        while let Some(key_range) = self.links.pop_unused() {
            let held = self.delta.take(|key| key_range.contains(key));
            for key in self.objects.remove(&key_range).into_iter().chain(held.deletes().map(<[u8]>::to_vec)) {
                self.links.note(&self.scopes, &key, None);
                self.settled.delete(key);
            }
            self.watchers = self.watchers.max(WatcherState::Outdated);
        }
        self.outbox.notify(
            std::mem::take(&mut self.settled),
            Some(revision),
            self.markers.staleness(&self.scopes),
            self.now,
        );
        match std::mem::replace(&mut self.watchers, WatcherState::UpToDate) {
            WatcherState::UpToDate => self.listen(),
            WatcherState::Outdated => {
                Request::Amend(self.markers.mirror.own_cursors().chain(self.objects.own_cursors()).collect())
            }
            WatcherState::Missing => {
                self.in_flight = InFlight::Opening;
                Request::Watch(self.cursors())
            }
        }
    }

    fn cursors(&mut self) -> Vec<(KeyRange, i64)> {
        self.markers.mirror.cursors().chain(self.objects.cursors()).collect()
    }

    fn highest_revision(&self) -> i64 {
        self.objects.revision().max(self.markers.mirror.revision())
    }

    fn notify_stale(&mut self, staleness: StaleReport) {
        self.outbox.notify_stale(staleness, self.now);
    }
}

fn note(delta: &mut Delta, record: Record, effect: KeyChange) {
    match record.value {
        Some(value) => delta.put(record.key, value, record.revision, effect == KeyChange::Added),
        None => delta.delete(record.key),
    }
}

fn is_delete_trusted(key: &[u8], scopes: &[Scope], markers: &WatchedMarkers) -> bool {
    scopes.iter().filter(|scope| scope.contains(key)).all(|scope| markers.are_complete(scope))
}
