//! Watches the keys. etcd does not order events across watchers, so the events are gathered until all watchers are
//! known to have reached the same revision.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::attempt::Attempt;
use super::markers::{Access, Writer};
use super::mirror::Mirror;
use crate::etcd::{Error, Member, Notice, Record, Route, Stream};

/// etcd catches up its watchers at this interval, and ignores progress requests until they have caught up.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// Behind the proxy, the events of one revision are assumed to arrive within this time of each other.
const QUIET_PERIOD: Duration = Duration::from_millis(10);

/// This exists from an event or a poll until the next state.
struct Pending {
    /// The changes to each key are in order.
    changes: Vec<Record>,
    since: Instant,
    /// At this time the follower asks for progress, or, behind the proxy, takes the changes for complete.
    due: Instant,
}

impl Pending {
    fn new() -> Self {
        Self { changes: Vec::new(), since: Instant::now(), due: Instant::now() }
    }
}

impl<M: Member> Attempt<'_, M> {
    /// Delivers the mirror's state and each later one. Returns if the watchers must be started again.
    pub async fn watch(&mut self) -> Result<(), Error> {
        // A state that is still current stays so while the new stream catches up, until the mailbox's deadline.
        if self.mirror.revision >= self.polled.revision || !self.mailbox.is_current() {
            self.deliver().await?;
        }
        // The heartbeats are polled instead, so that an idle cluster does not wake every reader for each of them.
        let markers = Writer::key_ranges(&self.mirror.writers, self.access.min(Access::Behind));
        let mut stream = self.member.watch(&(&markers | &self.mirror.key_ranges), self.mirror.revision).await?;
        self.mailbox.note_watch(self.polled.sent);
        self.spread_first_poll();
        self.mirror.route = stream.route();
        let is_direct = self.mirror.route == Route::Direct;
        let mut pending = None;
        let mut shortest_wait = SHORTEST_WAIT;
        loop {
            if is_direct && self.mirror.revision < self.polled.revision {
                pending.get_or_insert_with(Pending::new);
            }
            let now = Instant::now();
            let next_poll = self.next_poll(self.awaits_heartbeat());
            let reached = match &mut pending {
                _ if now >= next_poll => {
                    self.poll().await?;
                    if self.has_proxy_changed_stores() {
                        return Ok(());
                    }
                    pending.get_or_insert_with(Pending::new);
                    continue;
                }
                Some(Pending { changes, due, .. }) if now >= *due && !is_direct => {
                    changes.iter().map(|record| record.revision).max().unwrap_or(0)
                }
                // An idle etcd answers no progress request while the watchers start in its future.
                Some(Pending { changes, .. }) if changes.is_empty() && self.mirror.revision >= self.polled.revision => {
                    0
                }
                Some(Pending { since, due, .. }) if now >= *due => {
                    stream.request_progress();
                    // A slow etcd is probably busy, and frequent requests from thousands of readers would keep it busy.
                    *due = now + (now - *since).clamp(shortest_wait, LONGEST_WAIT);
                    continue;
                }
                _ => {
                    let wake = pending.as_ref().map_or(next_poll, |pending| pending.due.min(next_poll));
                    match timeout_at(wake, stream.next()).await {
                        Ok(Ok(Notice::Progress(revision))) => {
                            // Watchers seldom fall behind again, so a missing reply now means a busy etcd.
                            shortest_wait = LONGEST_WAIT;
                            revision
                        }
                        Ok(Ok(Notice::Changes(records))) => {
                            self.gather(pending.get_or_insert_with(Pending::new), records);
                            continue;
                        }
                        // A stream keeps the token that it was opened with, so an expired token needs a new stream.
                        Ok(Err(Error::Token(_))) => return Ok(()),
                        Ok(Err(error)) => return Err(error),
                        Err(_) => continue,
                    }
                }
            };
            let mut changes = pending.take().map(|pending| pending.changes).unwrap_or_default();
            // If one large change follows another at once, no progress reply may ever fall between them.
            let before_change = self.mirror.revision_before_unfinished_change(&changes).filter(|_| is_direct);
            let mut later =
                Vec::from_iter(changes.extract_if(.., |each| before_change.is_some_and(|end| each.revision > end)));
            if !self.apply(changes, before_change.unwrap_or(reached)).await? {
                return Ok(());
            }
            if self.deliver().await? {
                shortest_wait = SHORTEST_WAIT;
                let watched = &markers | &self.mirror.key_ranges;
                later.retain(|record| watched.iter().any(|key_range| key_range.contains(&record.key)));
                stream.amend(&watched, self.mirror.revision);
            }
            if !later.is_empty() {
                self.gather(pending.insert(Pending::new()), later);
            }
        }
    }

    fn gather(&self, pending: &mut Pending, records: Vec<Record>) {
        let now = Instant::now();
        if pending.changes.is_empty() {
            self.mailbox.expect_state();
        }
        pending.changes.extend(records);
        if self.mirror.route == Route::Proxy {
            pending.due = (now + QUIET_PERIOD).min(pending.since + SHORTEST_WAIT);
        }
    }

    /// Brings the mirror to `revision`. Returns whether its state may be delivered.
    async fn apply(&mut self, changes: Vec<Record>, revision: i64) -> Result<bool, Error> {
        let (objects, markers): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|record| self.mirror.is_object(&record.key));
        if !markers.is_empty() {
            self.spread_hurried_poll();
        }
        let mirror = &mut *self.mirror;
        if mirror.route == Route::Proxy && !markers.is_empty() {
            let mut later = mirror.markers.clone();
            later.apply(markers.clone());
            if !later.agree(&mirror.markers, &mirror.writers) {
                return Ok(false);
            }
        }
        mirror.markers.apply(markers);
        objects.into_iter().for_each(|record| mirror.apply(record));
        mirror.revision = mirror.revision.max(revision);
        // The proxy may not have passed on yet that the markers were deleted too, or that the store was replaced.
        if mirror.route == Route::Proxy && (mirror.has_emptied_key_range() || !mirror.missing_links().is_empty()) {
            self.poll().await?;
            return Ok(!self.has_proxy_changed_stores());
        }
        Ok(true)
    }

    /// A stream through the proxy outlives its store, so each new term and each repair ends the attempt.
    fn has_proxy_changed_stores(&self) -> bool {
        let Mirror { route, revision, markers, writers, .. } = &*self.mirror;
        *route == Route::Proxy && (self.polled.revision < *revision || !self.polled.markers.agree(markers, writers))
    }
}
