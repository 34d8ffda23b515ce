//! Decides when a follower that must read everything may do so.

use std::time::Duration;

use super::markers::{Markers, Writer};

/// Longer than a lease, so a `live` that lasts this long is no copy from a backup.
const LONGEST_DISTRUST: Duration = Duration::from_secs(60);
/// All readers lose their place together, so each waits for a random part of a time that grows with its state.
const SHORTEST_SPREAD: Duration = Duration::from_secs(2);
const SPREAD_PER_KEY: Duration = Duration::from_millis(1);
const LONGEST_SPREAD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Start,
    /// The store seems the same, and no longer has the changes that were missed.
    LostPlace,
    /// The store was wiped or restored, so even its markers may be old.
    Replaced,
}

pub struct Reload {
    pub cause: Cause,
    /// Since when the markers have been as they are, on one connection.
    steady_since: Duration,
    read_time: ReadTime,
}

#[derive(Clone, Copy)]
enum ReadTime {
    /// Readers do not start all at once, so there is nothing to spread.
    Now,
    NotDrawn,
    At(Duration),
}

impl Reload {
    pub fn new(cause: Cause, now: Duration) -> Self {
        Self {
            cause,
            steady_since: now,
            read_time: if cause == Cause::Start { ReadTime::Now } else { ReadTime::NotDrawn },
        }
    }

    pub fn markers_changed(&mut self, now: Duration) {
        self.steady_since = now;
    }

    /// Whether the store is fit to be read.
    pub fn may_read(&self, markers: &Markers, now: Duration) -> bool {
        markers.writers().all(|writer| self.accepts(writer, now))
    }

    pub fn accepts(&self, writer: &Writer, now: Duration) -> bool {
        let is_steady = now >= self.steady_since + LONGEST_DISTRUST;
        match self.cause {
            Cause::Start => writer.is_complete,
            Cause::LostPlace => true,
            // Without `complete` no delete is believed, and a store that stays so must still give its puts.
            Cause::Replaced => writer.is_at_work() || (is_steady && (writer.live.is_some() || !writer.is_complete)),
        }
    }

    /// When to read or to ask again, unless only a change of the markers can help.
    pub fn due(
        &mut self,
        markers: &Markers,
        keys: usize,
        now: Duration,
        random: &mut fastrand::Rng,
    ) -> Option<Duration> {
        if !self.may_read(markers, now) {
            self.read_time = ReadTime::NotDrawn;
            return Some(self.steady_since + LONGEST_DISTRUST).filter(|end| *end > now);
        }
        let time = match self.read_time {
            ReadTime::Now => now,
            ReadTime::At(time) => time,
            ReadTime::NotDrawn => {
                let spread = SHORTEST_SPREAD + SPREAD_PER_KEY.saturating_mul(keys.try_into().unwrap_or(u32::MAX));
                now + spread.min(LONGEST_SPREAD).mul_f64(random.f64())
            }
        };
        self.read_time = ReadTime::At(time);
        Some(time)
    }

    /// A read has failed, perhaps because too many were reading.
    pub fn failed(&mut self) {
        if let ReadTime::At(_) = self.read_time {
            self.read_time = ReadTime::NotDrawn;
        }
    }
}
