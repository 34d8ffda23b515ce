//! Polls until a condition holds.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// The timeout is generous, because tests share the machine. Speed is measured by the benchmark instead.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `check` returns `Ok`. At the timeout, it panics with the last error.
pub async fn eventually_within<T>(
    timeout: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T, String>,
) -> T {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(seen) => assert!(started.elapsed() < timeout, "gave up waiting until {what}: {seen}"),
        }
        tokio::time::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(100))).await;
    }
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually_within(TIMEOUT, what, async || holds().await.then_some(()).ok_or_else(|| "it never held".to_owned()))
        .await;
}

pub async fn eventually_eq<T: Debug + PartialEq<U>, U: Debug>(
    what: &str,
    mut actual: impl AsyncFnMut() -> T,
    expected: U,
) {
    eventually_within(TIMEOUT, what, async || match actual().await {
        actual if actual == expected => Ok(()),
        actual => Err(format!("\n     got {actual:?}\nexpected {expected:?}")),
    })
    .await;
}
