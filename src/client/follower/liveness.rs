//! Counts the signs of life that one writer gives on one connection.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::markers::{Markers, Writer};

/// A live writer sends at least two heartbeats in this time.
const RECENT: Duration = Duration::from_secs(5);
/// etcd rounds the time that a lease has left to whole seconds.
const LEASE_PRECISION: Duration = Duration::from_millis(1500);

pub struct Liveness {
    /// This counts the heartbeats, or the renewals of the lease, that came after the first read.
    signs_of_life: u32,
    revision: i64,
    vouched: Option<Instant>,
    /// This is the revision of the last `live` marker that came with a heartbeat.
    term: Option<i64>,
    lease_ends: Option<Instant>,
}

impl Liveness {
    /// Starts with the markers that were read at `revision`. They may come from a backup, so they count for nothing,
    /// but a heartbeat whose time agrees with the reader's clock spares the wait for the next one.
    pub fn new(writer: &Writer, markers: &Markers, revision: i64, now: SystemTime) -> Self {
        let distance = |time| now.duration_since(time).unwrap_or_else(|ahead| ahead.duration());
        let is_recent =
            markers.heartbeat(writer).and_then(|(_, time)| time).is_some_and(|time| distance(time) < RECENT);
        Self { signs_of_life: 0, revision, vouched: is_recent.then(Instant::now), term: None, lease_ends: None }
    }

    pub fn observe(&mut self, writer: &Writer, markers: &Markers) {
        if markers.heartbeat(writer).is_some() {
            self.term = markers.live(writer).map(|(_, record)| record.revision);
        }
        if let Some((revision, time)) = markers.heartbeat(writer).filter(|(revision, _)| *revision > self.revision) {
            // A writer that follows only a part of the cluster cannot say that all the missing keys were deleted.
            self.signs_of_life += u32::from(time.is_some() || !markers.is_complete(writer));
            self.revision = revision;
            self.vouched = time.map(|_| Instant::now());
        }
    }

    /// Counts a renewal if the writer's lease, which had `left` at some time after `asked`, now ends later than before.
    pub fn observe_lease(&mut self, asked: Instant, left: Duration) {
        let has_moved = self.lease_ends.is_some_and(|end| asked + left > end + LEASE_PRECISION);
        self.signs_of_life += u32::from(has_moved);
        if has_moved || self.lease_ends.is_none() {
            self.lease_ends = Some(Instant::now() + left);
        }
    }

    /// The second of two heartbeats vouches for all changes before the first, and so for all that the reader has seen.
    pub fn is_proven(&self) -> bool {
        self.signs_of_life >= 2
    }

    /// Works like `is_proven`, but leaves out renewals of the lease, and a last heartbeat without a time.
    pub fn has_vouched_twice(&self) -> bool {
        self.is_proven() && self.vouched.is_some()
    }

    /// Returns whether the writer's heartbeats have stopped. If its term has had none, `live` alone speaks for it.
    pub fn is_silent(&self, writer: &Writer, markers: &Markers) -> bool {
        let had_heartbeat = markers.live(writer).is_some_and(|(_, record)| self.term == Some(record.revision));
        (had_heartbeat || markers.heartbeat(writer).is_some())
            && self.vouched.is_none_or(|time| time.elapsed() > RECENT)
    }
}
