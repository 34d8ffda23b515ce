//! Provides an exponential back-off with jitter, which never runs out of attempts.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub struct Retry {
    policy: ExponentialBuilder,
    waits: ExponentialBackoff,
}

impl Retry {
    pub fn new(shortest: Duration, longest: Duration) -> Self {
        Self::with(ExponentialBuilder::new(), shortest, longest)
    }

    /// The same seed produces the same waits.
    pub fn seeded(shortest: Duration, longest: Duration, seed: u64) -> Self {
        Self::with(ExponentialBuilder::new().with_jitter_seed(seed), shortest, longest)
    }

    fn with(policy: ExponentialBuilder, shortest: Duration, longest: Duration) -> Self {
        // Jitter can double a wait, so the maximum before jitter is half of `longest`.
        let policy = policy.with_min_delay(shortest).with_max_delay(longest / 2).with_jitter().without_max_times();
        Self { policy, waits: policy.build() }
    }

    pub fn next(&mut self) -> Duration {
        self.waits.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.waits = self.policy.build();
    }
}
