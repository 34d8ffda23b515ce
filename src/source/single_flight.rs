//! Lets many inputs share one request, without any of them getting an answer that is older than its question.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::failure::Failure;

/// The least time between the start of an attempt that failed and the start of the next.
const PACE: Duration = Duration::from_millis(250);

pub struct SingleFlight<T> {
    /// When the last attempt began, and what it gave.
    last: Mutex<Option<(Instant, Result<T, Failure>)>>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self { last: Mutex::new(None) }
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Gives the outcome of an attempt that began after this call did, making one if need be.
    pub async fn run(&self, attempt: impl AsyncFnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        match &*last {
            Some((began, outcome)) if *began > asked => return outcome.clone(),
            Some((began, Err(_))) => sleep_until(*began + PACE).await,
            _ => {}
        }
        let began = Instant::now();
        // Boxed, or each of thousands of waiting callers would carry room for it.
        let outcome = Box::pin(attempt()).await;
        *last = Some((began, outcome.clone()));
        outcome
    }
}
