//! Keeps a large number of readers from overloading etcd.
//!
//! Thousands of readers can connect at the same moment, and no reader knows how many others there are. If they all read
//! their keys at once, their requests would time out, and so would ksr's. So each reader times a small request first,
//! and backs off until etcd answers quickly.

use std::time::Duration;

use crate::retry::Retry;

/// A reader proceeds if etcd answers within this time. The limit grows by the same amount after each wait, so that a
/// reader also gets through to an etcd that is far away or always slow.
const LATENCY_LIMIT: Duration = Duration::from_millis(100);
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(16);

/// This holds one reader's back-off while it waits for etcd to answer quickly.
pub struct Admission {
    latency_limit: Duration,
    waits: Retry,
}

impl Admission {
    pub fn new(seed: u64) -> Self {
        Self { latency_limit: LATENCY_LIMIT, waits: Retry::seeded(SHORTEST_WAIT, LONGEST_WAIT, seed) }
    }

    /// Returns how long to wait after a small request that `took` this long, or `None` if the reader may proceed.
    pub fn wait_after(&mut self, took: Duration) -> Option<Duration> {
        if took <= self.latency_limit {
            return None;
        }
        self.latency_limit += LATENCY_LIMIT;
        Some(self.waits.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a reader's total wait if every request takes `took`.
    fn waited(seed: u64, took: Duration) -> Duration {
        let mut admission = Admission::new(seed);
        std::iter::from_fn(|| admission.wait_after(took)).sum()
    }

    #[test]
    fn a_fast_etcd_costs_no_wait_and_a_distant_etcd_a_short_wait() {
        assert_eq!(waited(0, Duration::from_millis(100)), Duration::ZERO);
        assert!((1..2).contains(&waited(0, Duration::from_millis(200)).as_secs()));
    }

    #[test]
    fn readers_spread_out_before_a_slow_etcd() {
        let mut times: Vec<_> = (0..100).map(|seed| waited(seed, Duration::from_millis(500))).collect();
        times.sort();
        assert!(times[90] - times[10] > Duration::from_secs(5), "{times:?}");
    }
}
