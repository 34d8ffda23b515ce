//! Decides when a follower that must read all its keys may do so.

use std::time::Duration;

use super::markers::{WatchedMarkers, Writer};

/// This timeout is longer than a lease, so a `live` marker that outlasts it cannot come from a backup.
const TRUST_TIMEOUT: Duration = Duration::from_secs(60);
/// All readers need a reload at the same time, so each waits for a random part of a period that grows with its number
/// of keys.
const SHORTEST_SPREAD: Duration = Duration::from_secs(2);
const SPREAD_PER_KEY: Duration = Duration::from_millis(1);
const LONGEST_SPREAD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReloadCause {
    Start,
    /// The store seems to be the same, but the follower cannot get the changes that it missed.
    MissedUpdates,
    /// The store was wiped or restored, so even its markers may be old.
    Replaced,
}

pub struct Reload {
    pub cause: ReloadCause,
    /// The markers have not changed, and the connection has not broken, since this time.
    steady_since: Duration,
    read_time: ReadTime,
}

#[derive(Clone, Copy)]
enum ReadTime {
    /// The first read needs no random delay, because readers do not all start at once.
    Now,
    NotChosen,
    At(Duration),
}

impl Reload {
    pub fn new(cause: ReloadCause, now: Duration) -> Self {
        Self {
            cause,
            steady_since: now,
            read_time: if cause == ReloadCause::Start { ReadTime::Now } else { ReadTime::NotChosen },
        }
    }

    pub fn markers_changed(&mut self, now: Duration) {
        self.steady_since = now;
    }

    /// Returns whether the markers allow the store to be read.
    pub fn may_read(&self, markers: &WatchedMarkers, now: Duration) -> bool {
        markers.writers().all(|writer| self.accepts(writer, now))
    }

    pub fn accepts(&self, writer: &Writer, now: Duration) -> bool {
        let is_steady = now >= self.steady_since + TRUST_TIMEOUT;
        match self.cause {
            ReloadCause::Start => writer.is_complete,
            ReloadCause::MissedUpdates => true,
            // Without `complete`, deletes are held back anyway. A store that stays incomplete must still deliver its
            // puts.
            ReloadCause::Replaced => {
                writer.is_active() || (is_steady && (writer.live.is_some() || !writer.is_complete))
            }
        }
    }

    /// Returns when to read, or when to call this method again. Returns `None` if only a change of the markers can
    /// allow the read.
    pub fn due(
        &mut self,
        markers: &WatchedMarkers,
        keys: usize,
        now: Duration,
        random: &mut fastrand::Rng,
    ) -> Option<Duration> {
        if !self.may_read(markers, now) {
            self.read_time = ReadTime::NotChosen;
            return Some(self.steady_since + TRUST_TIMEOUT).filter(|end| *end > now);
        }
        let time = match self.read_time {
            ReadTime::Now => now,
            ReadTime::At(time) => time,
            ReadTime::NotChosen => {
                let spread = SHORTEST_SPREAD + SPREAD_PER_KEY.saturating_mul(keys.try_into().unwrap_or(u32::MAX));
                now + spread.min(LONGEST_SPREAD).mul_f64(random.f64())
            }
        };
        self.read_time = ReadTime::At(time);
        Some(time)
    }

    /// Discards the chosen time after a failure, because too many readers may have been reading at once.
    pub fn failed(&mut self) {
        if let ReadTime::At(_) = self.read_time {
            self.read_time = ReadTime::NotChosen;
        }
    }
}
