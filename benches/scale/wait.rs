//! Puts time limits on waiting.

use std::time::Duration;

use harness::Process;
use tokio::time::{sleep, timeout};

use crate::outcome::Outcome;

const TIMEOUT: Duration = Duration::from_secs(300);

pub async fn bounded<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    timeout(TIMEOUT, work).await.map_err(|_| format!("not finished in {} s", TIMEOUT.as_secs()))?
}

pub async fn until_ready(process: &Process) -> Outcome<()> {
    until_printed(process, "ready").await
}

pub async fn until_printed(process: &Process, expected: &str) -> Outcome<()> {
    let printed = async {
        while !process.log().lines().any(|line| line == expected) {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    while_running(process, printed).await
}

/// Waits for `work`, and gives up as soon as the process that should do the work has exited.
pub async fn while_running<T>(process: &Process, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let exit = async {
        while !process.has_exited() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        outcome = bounded(work) => if !process.has_exited() {
            return outcome;
        },
        () = exit => {}
    }
    let log = process.log();
    let last = log.lines().last().unwrap_or_default();
    Err(format!("it exited: {}", &last[..last.floor_char_boundary(300)]))
}
