//! Holds the next update for the reader. Updates are merged here, so a slow reader never blocks the follower.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::delta::Delta;
use super::saver::Saver;
use crate::client::log::Log;
use crate::client::staleness::{Stale, Staleness};

const LATE_AFTER: Duration = Duration::from_secs(1);
/// A poll confirms a state for this long after it was sent. So without heartbeats, a current state is at most this old.
pub const CONFIRMS_FOR: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub struct Update {
    pub delta: Delta,
    /// The reader's state is at this revision after the delta. The field is `None` until the reader has a state, and
    /// until then the delta has only pages of [paged scopes](crate::client::scope::Scope::is_paged).
    pub revision: Option<i64>,
    /// `None` means that the state is current.
    pub staleness: Option<Staleness>,
    pub current_until: Option<SystemTime>,
    /// The changes happened at some time in this span, and others may have come and gone in it. While the view is stale,
    /// it starts at the last time that the view knows all about. The mailbox fills this in.
    pub span: Option<Range<SystemTime>>,
}

/// This says how the follower is doing, whether or not the reader has taken its updates.
pub struct Status {
    pub stale: Option<Stale>,
    pub reconnects: u64,
    pub full_reads: u64,
}

#[derive(Debug)]
pub struct Mailbox {
    pub log: Log,
    pub saver: Option<Saver>,
    started: SystemTime,
    contents: Mutex<Contents>,
    /// A state that is current at this time is reported as behind.
    deadline: watch::Sender<Option<Instant>>,
}

#[derive(Debug, Default)]
struct Contents {
    update: Update,
    /// The last current state had every change up to this time.
    known_until: Option<SystemTime>,
    /// The next state brings what happened while no watch was open.
    expects_replay: bool,
    is_unread: bool,
    reader: Option<Waker>,
    reconnects: u64,
    full_reads: u64,
}

impl Contents {
    fn extend_span(&mut self, later: &Update, now: SystemTime) {
        let is_replay = std::mem::take(&mut self.expects_replay);
        let was_current = self.known_until.is_some() && self.update.staleness.is_none();
        let stays_current = was_current && later.staleness.is_none() && !is_replay;
        if !stays_current || !later.delta.is_empty() {
            let start = if stays_current { now } else { self.known_until.unwrap_or(UNIX_EPOCH).min(now) };
            self.update.span = Some(self.update.span.take().map_or(start, |earlier| earlier.start.min(start))..now);
        }
        if later.staleness.is_none() {
            self.known_until = Some(later.current_until.unwrap_or(now - CONFIRMS_FOR));
        }
    }
}

impl Mailbox {
    pub fn new(log: Log, saver: Option<Saver>) -> Self {
        Self { log, saver, started: SystemTime::now(), contents: Mutex::default(), deadline: watch::Sender::new(None) }
    }

    pub fn poll_update(&self, context: &mut Context) -> Poll<Update> {
        let contents = &mut *self.lock();
        if !std::mem::take(&mut contents.is_unread) {
            contents.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let update = &mut contents.update;
        let delta = std::mem::take(&mut update.delta);
        Poll::Ready(Update { delta, staleness: update.staleness.clone(), span: update.span.take(), ..*update })
    }

    /// Posts a state. If it is current, it stays so until `deadline` at the latest.
    pub fn post(&self, later: Update, deadline: Option<Instant>) {
        let earlier = self.lock().update.staleness.clone();
        match (&earlier, &later.staleness) {
            (None, None) => {}
            (Some(earlier), Some(later)) if earlier.reason == later.reason && earlier.prefix == later.prefix => {}
            (_, Some(later)) => self.log.problem(&format!("the view may be out of date: {later}")),
            (Some(_), None) => self.log.recovery("the view is current"),
        }
        self.merge(later, deadline);
    }

    /// Works like `post`, and logs nothing.
    pub fn merge(&self, later: Update, deadline: Option<Instant>) {
        let mut contents = self.lock();
        contents.extend_span(&later, SystemTime::now());
        let update = &mut contents.update;
        update.delta.append(later.delta);
        update.staleness = later.staleness.map(|staleness| {
            let first_noticed = update.staleness.as_ref().map(|earlier| earlier.since);
            let since = if update.revision.is_some() { staleness.since } else { staleness.since.min(self.started) };
            Staleness { since: first_noticed.unwrap_or(since), ..staleness }
        });
        update.revision = later.revision.or(update.revision);
        update.current_until = later.current_until.or(update.current_until);
        self.deadline.send_replace(deadline.filter(|_| update.staleness.is_none()));
        wake_reader(contents);
    }

    /// Passes on a page of the first read. The reader has no state until a later update brings a revision.
    pub fn post_page(&self, page: Delta) {
        self.saver.iter().for_each(|saver| saver.record_page(&page));
        let mut contents = self.lock();
        contents.update.delta.append(page);
        contents.update.span = Some(UNIX_EPOCH..SystemTime::now());
        wake_reader(contents);
    }

    /// Reports staleness without changing the reader's objects.
    pub fn report(&self, staleness: Staleness) {
        if let (Some(saver), Stale::Disconnected(_)) = (&self.saver, &staleness.reason) {
            saver.hurry();
        }
        self.post(Update { staleness: Some(staleness), ..Update::default() }, None);
    }

    pub fn is_current(&self) -> bool {
        self.deadline.borrow().is_some()
    }

    /// Brings the deadline forward, because changes may be waiting.
    pub fn expect_state(&self) {
        let due = Instant::now() + LATE_AFTER;
        self.deadline.send_modify(|deadline| *deadline = deadline.map(|deadline| deadline.min(due)));
    }

    /// Notes that a watch has opened, which starts from a poll that was sent at `polled`. After a slow read, the watch's
    /// first changes can be much older than their arrival.
    pub fn note_watch(&self, polled: Instant) {
        self.lock().expects_replay |= polled.elapsed() > LATE_AFTER;
    }

    /// Reports each missed deadline. This runs beside the follower, which may be waiting for etcd at the time.
    pub async fn report_lateness(&self) -> Infallible {
        let mut deadlines = self.deadline.subscribe();
        loop {
            let deadline = *deadlines.borrow_and_update();
            match deadline {
                None => _ = deadlines.changed().await,
                Some(deadline) if timeout_at(deadline, deadlines.changed()).await.is_ok() => {}
                Some(_) => self.report(Stale::Behind.now()),
            }
        }
    }

    pub fn count_full_read(&self) {
        self.lock().full_reads += 1;
    }

    pub fn count_reconnect(&self) {
        self.lock().reconnects += 1;
    }

    pub fn status(&self) -> Status {
        let Contents { update, reconnects, full_reads, .. } = &*self.lock();
        let stale = update.staleness.as_ref().map(|staleness| staleness.reason.clone());
        let before_any_answer = update.revision.is_none().then(|| Stale::Disconnected(String::new()));
        Status { stale: stale.or(before_any_answer), reconnects: *reconnects, full_reads: *full_reads }
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn wake_reader(mut contents: MutexGuard<Contents>) {
    contents.is_unread = true;
    let reader = contents.reader.take();
    drop(contents);
    reader.into_iter().for_each(Waker::wake);
}
