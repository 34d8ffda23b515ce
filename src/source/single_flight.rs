//! Lets many inputs share one request. A caller never gets the answer to a request that began before its own call.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::failure::Failure;

/// At least this much time passes between the start of a failed attempt and the start of the next attempt.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct SingleFlight<T> {
    /// Holds the start time and the outcome of the last attempt.
    last: Mutex<Option<(Instant, Result<T, Failure>)>>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self { last: Mutex::new(None) }
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Returns the outcome of an attempt that began after this call began. Runs `attempt` if there has been no such
    /// attempt.
    pub async fn run(&self, attempt: impl AsyncFnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        match &*last {
            Some((began, outcome)) if *began > asked => return outcome.clone(),
            Some((began, Err(_))) => sleep_until(*began + RETRY_INTERVAL).await,
            _ => {}
        }
        let began = Instant::now();
        // The future is boxed, or each of thousands of waiting callers would reserve memory for it.
        let outcome = Box::pin(attempt()).await;
        *last = Some((began, outcome.clone()));
        outcome
    }
}
