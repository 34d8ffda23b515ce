//! Writes the heartbeats, with which a live leader vouches for its keys. A backup can hold a heartbeat, but cannot
//! change one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::config::Encoding;
use crate::etcd;
use crate::messages::v1::Heartbeat;
use crate::status::{Coverage, Freshness, Status};
use crate::text::unix_millis;

const PERIOD: Duration = Duration::from_secs(2);
/// The engine measures the lag four times a second, so the lag in a status can be too short by this much.
const LAG_PRECISION: Duration = Duration::from_millis(250);

pub async fn keep_heartbeats(
    leadership: &Leadership,
    encoding: Encoding,
    mut statuses: watch::Receiver<(Status, Instant)>,
) -> Result<Infallible, Error> {
    let mut schedule = Schedule::new(Instant::now());
    let mut batch_size = usize::MAX;
    let mut has_warned = false;
    statuses.mark_unchanged();
    while statuses.changed().await.is_ok() {
        let due = {
            let (status, taken) = &*statuses.borrow_and_update();
            let reflectors = status.reflectors.iter().filter_map(|each| {
                let freshness = each.freshness.as_ref()?;
                Some((each.cluster_prefix.heartbeat(&freshness.folder), freshness))
            });
            schedule.due(reflectors, *taken)
        };
        let put = |(key, stored_until): &(String, Option<Instant>)| {
            let on_the_clock = |time: Instant| unix_millis(SystemTime::now() - time.elapsed() - LAG_PRECISION);
            let heartbeat = Heartbeat { current_until_unix_ms: stored_until.map_or(0, on_the_clock) };
            Operation::PutLeased(key.clone().into(), encoding.encode(&heartbeat).unwrap_or_default())
        };
        for batch in due.chunks(batch_size) {
            match leadership.write(batch.iter().map(put)).await {
                Ok(_) => schedule.written(batch.iter().map(|(key, _)| key.clone()), Instant::now()),
                Err(Error::Etcd(etcd::Error::TooManyOperations)) => batch_size = batch.len().div_ceil(2),
                // The term goes on, because the objects' keys do not depend on the heartbeat.
                Err(Error::Etcd(error @ etcd::Error::Denied)) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(key = batch[0].0, reason = %error, "cannot write the heartbeats");
                    }
                    tokio::time::sleep(PERIOD).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
    std::future::pending().await
}

/// A schedule decides which heartbeats to write. It puts them into one round where it can, so that an idle store gains
/// one revision in each period.
struct Schedule {
    term_started: Instant,
    next_round: Instant,
    written: HashMap<String, Instant>,
}

impl Schedule {
    fn new(now: Instant) -> Self {
        Self { term_started: now, next_round: now, written: HashMap::new() }
    }

    /// Returns each key that is due, with the time that it vouches for if its reflector follows the whole cluster.
    fn due<'a>(
        &mut self,
        reflectors: impl Iterator<Item = (String, &'a Freshness)>,
        now: Instant,
    ) -> Vec<(String, Option<Instant>)> {
        let is_round = now >= self.next_round;
        if is_round {
            self.next_round = now + PERIOD;
        }
        let mut due = Vec::new();
        for (key, Freshness { lag, coverage, .. }) in reflectors {
            let Some(stored_until) = now.checked_sub(*lag) else { continue };
            // A reader that has seen two heartbeats relies on this: the store is newer than the first of them.
            let is_due = match self.written.get(&key) {
                None => stored_until >= self.term_started,
                Some(previous) => is_round && stored_until >= *previous && now >= *previous + PERIOD / 2,
            };
            if is_due && *coverage != Coverage::None {
                due.push((key, (*coverage == Coverage::Whole).then_some(stored_until)));
            }
        }
        due
    }

    fn written(&mut self, keys: impl Iterator<Item = String>, now: Instant) {
        self.written.extend(keys.map(|key| (key, now)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a reflector for 10 s. Returns the time of each heartbeat and the time that it vouches for, in milliseconds.
    fn heartbeats(state_at: impl Fn(u64) -> (Coverage, u64)) -> Vec<(u64, Option<u64>)> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let mut all = Vec::new();
        for millis in (0..10_000).step_by(250) {
            let now = start + Duration::from_millis(millis);
            let (coverage, lag) = state_at(millis);
            let freshness = Freshness { folder: String::new(), lag: Duration::from_millis(lag), coverage };
            for (key, until) in schedule.due([(String::new(), &freshness)].into_iter(), now) {
                schedule.written([key].into_iter(), now);
                all.push((millis, until.map(|until| (until - start).as_millis() as u64)));
            }
        }
        all
    }

    #[test]
    fn the_first_heartbeat_comes_as_soon_as_the_store_is_checked() {
        let state_at = |millis| (if millis < 5500 { Coverage::None } else { Coverage::Whole }, 0);
        assert_eq!(heartbeats(state_at), [(5500, Some(5500)), (8000, Some(8000))]);
    }

    #[test]
    fn a_heartbeat_waits_for_the_changes_that_came_before_the_previous_one() {
        assert_eq!(heartbeats(|_| (Coverage::Whole, 3000)), [(3000, Some(0)), (6000, Some(3000))]);
        assert_eq!(heartbeats(|millis| (Coverage::Whole, millis.saturating_sub(1000))).len(), 2);
    }

    #[test]
    fn a_reflector_that_follows_a_part_vouches_for_no_time() {
        let state_at = |millis| (if millis < 3000 { Coverage::Part } else { Coverage::None }, 0);
        assert_eq!(heartbeats(state_at), [(0, None), (2000, None)]);
    }
}
