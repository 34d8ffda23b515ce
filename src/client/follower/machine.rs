//! The follower itself: a step function from the outcome of one request to the next request.

use std::time::Duration;

use super::delta::{Delta, Update};
use super::links::LinkCounts;
use super::markers::{Doubt, Markers};
use super::mirror::{Effect, Mirror, OtherHistory};
use super::outbox::Outbox;
use super::pace::{Due, Pace};
use super::reload::{Cause, Reload};
use super::verifier::{Purpose, Verdict, Verifier};
use crate::client::scope::Scope;
use crate::client::staleness::Stale;
use crate::etcd::{Error, KeyRange, Notice, Question, Record, Route};
use crate::retry::Retry;

/// Following for this long starts the waits between attempts anew. Waiting for a turn to read does not count.
const STEADY: Duration = Duration::from_secs(10);

/// Each is answered by one [`Event`].
#[derive(Debug)]
pub enum Request {
    /// Close the connection, and make another at this time.
    Connect(Duration),
    /// At one revision, where 0 is the latest.
    Read(Vec<KeyRange>, i64),
    /// Each question as of the revision beside it, where 0 is the latest.
    Ask(Vec<(Question, i64)>),
    /// Replace all watchers. Each starts after the revision beside it.
    Watch(Vec<(KeyRange, i64)>),
    /// The same, but keep the watchers that there are for these key ranges.
    Amend(Vec<(KeyRange, i64)>),
    Listen {
        until: Duration,
        request_progress: bool,
    },
}

#[derive(Debug)]
pub enum Event {
    /// With whether the etcd role covers the `behind` markers.
    Connected {
        sees_lag: bool,
    },
    Read(Vec<Record>, i64),
    /// With the store's revision.
    Answered(Vec<i64>, i64),
    Watching(Route),
    /// `None` when the time is up, and after an amendment.
    SeenIn(Option<Notice>),
    Failed(Error),
}

/// What the request under way is for.
enum Phase {
    Connecting,
    ReadingMarkers,
    ReadingAll,
    ReadingLinked(Vec<KeyRange>),
    Verifying(Purpose),
    /// The watchers start where a read ended.
    Opening,
    /// They start in the past.
    Reopening,
    Listening,
}

/// How the watchers stand to the key ranges.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Watchers {
    Right,
    Outdated,
    Missing,
}

pub struct Follower {
    scopes: Vec<Scope>,
    markers: Markers,
    objects: Mirror,
    /// From what the reader was told, to the last state at one revision, and on to what `objects` has.
    settled: Delta,
    delta: Delta,
    links: LinkCounts,
    watchers: Watchers,
    /// While this is set, only the markers are followed.
    reload: Option<Reload>,

    phase: Phase,
    pace: Pace,
    verifier: Verifier,
    must_confirm: bool,

    outbox: Outbox,

    /// All times count from the Unix epoch.
    now: Duration,
    following_since: Option<Duration>,
    quick_retry: Retry,
    slow_retry: Retry,
    random: fastrand::Rng,
}

impl Follower {
    /// The first request is always to connect.
    pub fn new(scopes: Vec<Scope>, now: Duration, seed: u64) -> Self {
        let scopes = Scope::merge(scopes);
        Self {
            markers: Markers::new(&scopes),
            objects: Mirror::new(scopes.iter().map(|scope| scope.key_range.clone())),
            scopes,
            settled: Delta::default(),
            delta: Delta::default(),
            links: LinkCounts::default(),
            watchers: Watchers::Missing,
            reload: Some(Reload::new(Cause::Start, now)),
            phase: Phase::Connecting,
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

    pub fn step(&mut self, now: Duration, event: Event) -> (Request, Option<Update>) {
        self.now = now;
        let request = match (std::mem::replace(&mut self.phase, Phase::Listening), event) {
            (phase, Event::Failed(error)) => self.fail(phase, error),
            (_, Event::Connected { sees_lag }) => self.connected(sees_lag),
            (Phase::ReadingAll, Event::Read(records, revision)) => self.load(records, revision),
            (Phase::ReadingLinked(key_ranges), Event::Read(records, revision)) => {
                self.load_linked(key_ranges, records, revision)
            }
            (_, Event::Read(records, revision)) => {
                self.load_markers(records, revision);
                self.await_reload()
            }
            (Phase::Verifying(purpose), Event::Answered(answers, revision)) => {
                self.verified(purpose, &answers, revision)
            }
            (phase, Event::Watching(route)) => {
                self.pace = Pace::new(route, now);
                if self.reload.is_none() {
                    self.following_since.get_or_insert(now);
                }
                if let Phase::Reopening = phase {
                    self.pace.catch_up(now);
                }
                if route == Route::Direct {
                    self.verifier.drop_checkpoint();
                }
                self.listen()
            }
            (_, Event::SeenIn(Some(notice))) => {
                self.receive(notice).unwrap_or_else(|OtherHistory| self.start_over(Cause::Replaced))
            }
            (_, Event::SeenIn(None) | Event::Answered(..)) => self.listen(),
        };
        (request, self.outbox.take())
    }

    fn connected(&mut self, sees_lag: bool) -> Request {
        self.markers.forget_work();
        if let Some(reload) = &mut self.reload {
            reload.markers_changed(self.now);
        }
        self.resume_with(sees_lag)
    }

    fn resume_with(&mut self, sees_lag: bool) -> Request {
        if sees_lag != self.markers.sees_lag() {
            self.markers.see_lag(sees_lag);
            self.reload.get_or_insert(Reload::new(Cause::LostPlace, self.now));
        }
        if self.reload.is_some() { self.read_markers() } else { self.verify(Purpose::Resume) }
    }

    fn resume(&mut self) -> Request {
        self.resume_with(self.markers.sees_lag())
    }

    fn fail(&mut self, phase: Phase, error: Error) -> Request {
        self.reload.iter_mut().for_each(Reload::failed);
        match (phase, error) {
            (Phase::Verifying(purpose), Error::Compacted) if self.verifier.drop_checkpoint() => self.verify(purpose),
            (Phase::Verifying(Purpose::Probe), Error::Compacted) => self.verify(Purpose::ProbeLatest),
            (Phase::Verifying(Purpose::Resume), Error::Compacted) => self.start_over(Cause::LostPlace),
            (_, Error::FutureRevision) => self.start_over(Cause::Replaced),
            (
                Phase::Verifying(..) | Phase::ReadingMarkers | Phase::ReadingAll | Phase::ReadingLinked(_),
                Error::Compacted,
            ) => self.resume(),
            (_, Error::Compacted) => self.start_over(Cause::LostPlace),
            // A stream keeps the token that it was opened with.
            (Phase::Listening, Error::Token(_)) => self.resume(),
            (_, error) => self.reconnect(&error),
        }
    }

    fn stop_following(&mut self) {
        if self.following_since.take().is_some_and(|since| self.now > since + STEADY) {
            self.quick_retry.reset();
            self.slow_retry.reset();
        }
    }

    fn reconnect(&mut self, error: &Error) -> Request {
        self.stop_following();
        // A time-out may mean a crowd, which quick retries would keep up for ever.
        let is_passing = matches!(error, Error::Unavailable(_)) && !error.is_timeout();
        let wait = if is_passing { self.quick_retry.next() } else { self.slow_retry.next() };
        let reason = if *error == Error::Denied { self.needed_permissions() } else { error.to_string() };
        self.notify_doubt(Stale::Disconnected(reason).into());
        self.phase = Phase::Connecting;
        Request::Connect(self.now + wait)
    }

    fn needed_permissions(&self) -> String {
        let key_ranges = self.scopes.iter().map(|scope| &scope.key_range).chain(self.markers.mirror.key_ranges());
        let linked = self.scopes.iter().filter_map(|scope| Some(scope.links.as_ref()?.prefix.as_str()));
        let prefixes: Vec<_> = key_ranges.map(KeyRange::start).chain(linked).collect();
        format!("etcd denies access: the user's role must be able to read {}", prefixes.join(" and "))
    }

    fn start_over(&mut self, cause: Cause) -> Request {
        self.stop_following();
        // A reader that has no state yet has nothing to lose, and one that distrusts the store goes on doing so.
        let cause =
            self.reload.as_ref().map(|reload| reload.cause).filter(|old| *old != Cause::LostPlace).unwrap_or(cause);
        self.reload = Some(Reload::new(cause, self.now));
        self.markers.forget_work();
        self.read_markers()
    }

    fn read_markers(&mut self) -> Request {
        self.phase = Phase::ReadingMarkers;
        Request::Read(self.markers.mirror.key_ranges().cloned().collect(), 0)
    }

    fn load_markers(&mut self, records: Vec<Record>, revision: i64) {
        if self.markers.load(records, revision).any {
            self.reload.iter_mut().for_each(|reload| reload.markers_changed(self.now));
        }
    }

    /// Reads everything if that is due, and else watches the markers until it is.
    fn await_reload(&mut self) -> Request {
        if self.reload_due().is_some_and(|due| due <= self.now) {
            return self.read_all();
        }
        self.notify_why_waiting();
        self.phase = Phase::Opening;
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
        let reason = if reload.cause == Cause::LostPlace { Stale::Behind } else { Stale::Incomplete };
        self.notify_doubt(incomplete.unwrap_or(reason.into()));
    }

    fn read_all(&mut self) -> Request {
        self.phase = Phase::ReadingAll;
        Request::Read(self.markers.mirror.key_ranges().chain(self.objects.key_ranges()).cloned().collect(), 0)
    }

    fn load(&mut self, records: Vec<Record>, revision: i64) -> Request {
        let (objects, markers): (Vec<_>, _) =
            records.into_iter().partition(|record| self.objects.contains(&record.key));
        self.load_markers(markers, revision);
        let Some(reload) = &mut self.reload else { return self.resume() };
        if reload.cause == Cause::LostPlace && self.objects.is_contradicted(&objects, revision) {
            reload.cause = Cause::Replaced;
        }
        if !reload.may_read(&self.markers, self.now) {
            return self.await_reload();
        }
        self.reload = None;
        // Another store may have the same revision for another value, so every value is passed on.
        self.objects.load(objects, revision, |record, effect| note(&mut self.delta, record, effect));
        self.markers.trust_terms();
        self.verifier.loaded(&self.markers.mirror, &self.objects, revision);
        self.watchers = Watchers::Missing;
        self.settle()
    }

    fn verify(&mut self, purpose: Purpose) -> Request {
        let deletes = self.delta.deletes().filter(|key| is_vouched_for(key, &self.scopes, &self.markers));
        let questions = self.verifier.questions(purpose, &self.markers.mirror, &self.objects, deletes);
        if questions.is_empty() {
            return self.verified(purpose, &[], self.highest_revision());
        }
        self.phase = Phase::Verifying(purpose);
        Request::Ask(questions)
    }

    fn verified(&mut self, purpose: Purpose, answers: &[i64], revision: i64) -> Request {
        if revision < self.highest_revision() {
            return self.start_over(Cause::Replaced);
        }
        match (self.verifier.verdict(purpose, answers, revision), purpose) {
            (Verdict::Replaced, _) | (Verdict::Differs, Purpose::Resume) => return self.start_over(Cause::Replaced),
            (Verdict::Differs, Purpose::Probe | Purpose::ProbeLatest) => return self.resume(),
            (Verdict::Differs, Purpose::CatchUp | Purpose::Confirm) => {
                self.pace.postpone(self.now);
                return self.listen();
            }
            (Verdict::Reached(revision), _) => self.advance(revision),
            (Verdict::Holds, _) => {}
        }
        match purpose {
            Purpose::Resume => {
                (self.phase, self.watchers) = (Phase::Reopening, Watchers::Right);
                // Later releases of etcd give no progress while a watcher's start lies in the future.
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

    fn receive(&mut self, notice: Notice) -> Result<Request, OtherHistory> {
        self.pace.heard_anything();
        let is_following = self.reload.is_none();
        match notice {
            Notice::Changes(records) => {
                let key = records.first().map(|record| record.key.clone()).unwrap_or_default();
                if !self.objects.contains(&key) {
                    let news = self.markers.apply(records)?;
                    self.must_confirm |= news.became_complete;
                    if let Some(reload) = self.reload.as_mut().filter(|_| news.any) {
                        reload.markers_changed(self.now);
                    }
                } else if is_following {
                    self.objects.apply(records, |record, effect| {
                        // So a wipe looks, if the markers' delete is late.
                        self.must_confirm |= effect == Effect::Emptied;
                        note(&mut self.delta, record, effect);
                    })?;
                }
                if is_following {
                    self.pace.heard_changes(self.now);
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
            self.notify_doubt(Stale::Behind.into());
        }
        let due = self.pace.due(self.now);
        match due {
            Due::Restart => return self.resume(),
            Due::Probe if self.reload.is_some() => return self.read_markers(),
            Due::Probe => return self.verify(Purpose::Probe),
            Due::Lull if self.pace.is_catching_up() => return self.verify(Purpose::CatchUp),
            Due::Lull if self.has_doubtful_deletes() => return self.verify(Purpose::Confirm),
            Due::Lull => return self.settle(),
            Due::Progress | Due::Nothing => {}
        }
        let until = self.pace.wake_at().min(reload_due.unwrap_or(Duration::MAX));
        Request::Listen { until, request_progress: matches!(due, Due::Progress) }
    }

    fn has_doubtful_deletes(&self) -> bool {
        self.must_confirm && self.delta.deletes().any(|key| is_vouched_for(key, &self.scopes, &self.markers))
    }

    /// All watchers are at one revision, so the reader gets the state there.
    fn settle(&mut self) -> Request {
        self.pace.settled();
        self.must_confirm = false;
        let delta = self.delta.take(|key| is_vouched_for(key, &self.scopes, &self.markers));
        delta.edits().for_each(|(key, value)| self.links.note(&self.scopes, key, value));
        self.settled.append(delta);
        self.follow_links()
    }

    fn load_linked(&mut self, key_ranges: Vec<KeyRange>, records: Vec<Record>, revision: i64) -> Request {
        self.objects.add_linked(key_ranges, &records, revision);
        self.watchers = self.watchers.max(Watchers::Outdated);
        for record in records {
            self.links.note(&self.scopes, &record.key, record.value.as_deref());
            note(&mut self.settled, record, Effect::Added);
        }
        self.follow_links()
    }

    /// No event is taken in meanwhile, so the key ranges that the state names are read at its own revision.
    fn follow_links(&mut self) -> Request {
        let (missing, revision) = (self.links.missing(&self.objects), self.highest_revision());
        if !missing.is_empty() {
            self.phase = Phase::ReadingLinked(missing.clone());
            return Request::Read(missing, revision);
        }
        while let Some(key_range) = self.links.pop_unused() {
            let held = self.delta.take(|key| key_range.contains(key));
            for key in self.objects.remove(&key_range).into_iter().chain(held.deletes().map(<[u8]>::to_vec)) {
                self.links.note(&self.scopes, &key, None);
                self.settled.delete(key);
            }
            self.watchers = self.watchers.max(Watchers::Outdated);
        }
        self.outbox.notify(
            std::mem::take(&mut self.settled),
            Some(revision),
            self.markers.doubt(&self.scopes),
            self.now,
        );
        match std::mem::replace(&mut self.watchers, Watchers::Right) {
            Watchers::Right => self.listen(),
            Watchers::Outdated => {
                Request::Amend(self.markers.mirror.own_cursors().chain(self.objects.own_cursors()).collect())
            }
            Watchers::Missing => {
                self.phase = Phase::Opening;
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

    fn notify_doubt(&mut self, doubt: Doubt) {
        self.outbox.notify_doubt(doubt, self.now);
    }
}

fn note(delta: &mut Delta, record: Record, effect: Effect) {
    match record.value {
        Some(value) => delta.put(record.key, value, record.revision, effect == Effect::Added),
        None => delta.delete(record.key),
    }
}

fn is_vouched_for(key: &[u8], scopes: &[Scope], markers: &Markers) -> bool {
    scopes.iter().filter(|scope| scope.contains(key)).all(|scope| markers.vouch_for(scope))
}
