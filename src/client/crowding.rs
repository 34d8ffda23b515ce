//! Thousands of readers come to etcd at one moment, and none knows how many the others are. If all asked for
//! their keys, all would time out, and ksr with them. So each goes on only when etcd answers promptly.

use std::time::Duration;

use crate::retry::Retry;

/// What counts as prompt grows by this after each wait, so a reader whose etcd is far away or always slow gets in too.
const PROMPT: Duration = Duration::from_millis(100);
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(16);

/// One reader's wait for its turn.
pub struct Turn {
    prompt: Duration,
    waits: Retry,
}

impl Turn {
    pub fn new(seed: u64) -> Self {
        Self { prompt: PROMPT, waits: Retry::seeded(SHORTEST_WAIT, LONGEST_WAIT, seed) }
    }

    /// How long to wait before trying again, after a small request that `took` this long. `None` to go on.
    pub fn wait_after(&mut self, took: Duration) -> Option<Duration> {
        if took <= self.prompt {
            return None;
        }
        self.prompt += PROMPT;
        Some(self.waits.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long a reader waits in all, if every answer takes this long.
    fn waited(seed: u64, took: Duration) -> Duration {
        let mut turn = Turn::new(seed);
        std::iter::from_fn(|| turn.wait_after(took)).sum()
    }

    #[test]
    fn a_prompt_etcd_costs_no_wait_and_a_distant_one_little() {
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
