//! Warns on standard error when the data that a command watches may be out of date.

use super::output;
use crate::client::{Batch, Staleness};

pub const UP_TO_DATE: &str = "up to date again";

#[derive(Default)]
pub struct Freshness(Option<String>);

impl Freshness {
    /// Prints the reason for staleness whenever it changes, and prints `recovery` when the data is no longer stale.
    pub fn notify(&mut self, staleness: Option<&Staleness>, recovery: &str) {
        let warning = staleness.map(|staleness| format!("may be out of date: {staleness}"));
        if warning != self.0 {
            output::note(warning.as_deref().unwrap_or(recovery));
        }
        self.0 = warning;
    }

    /// Also warns about the values that could not be decoded.
    pub fn notify_batch(&mut self, batch: &Batch) {
        self.notify(batch.staleness(), UP_TO_DATE);
        for value in batch.undecodable() {
            warn_undecodable(&value.key, &value.reason);
        }
    }
}

pub fn warn_undecodable(key: &str, reason: &str) {
    output::note(&format!("warning: {key} cannot be decoded: {reason}"));
}
