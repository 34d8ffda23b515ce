//! What the reader has been told, and what it is about to be.

use std::time::{Duration, UNIX_EPOCH};

use super::delta::{Delta, Update};
use super::markers::Doubt;
use crate::client::staleness::Staleness;

pub struct Outbox {
    started: Duration,
    revision: Option<i64>,
    staleness: Option<Staleness>,
    update: Option<Update>,
}

impl Outbox {
    pub fn new(now: Duration) -> Self {
        Self { started: now, revision: None, staleness: None, update: None }
    }

    pub fn is_current(&self) -> bool {
        self.revision.is_some() && self.staleness.is_none()
    }

    pub fn take(&mut self) -> Option<Update> {
        self.update.take()
    }

    /// The state stays as it is.
    pub fn notify_doubt(&mut self, doubt: Doubt, now: Duration) {
        self.notify(Delta::default(), self.revision, Some(doubt), now);
    }

    pub fn notify(&mut self, delta: Delta, revision: Option<i64>, doubt: Option<Doubt>, now: Duration) {
        let staleness = doubt.map(|Doubt { reason, prefix, since_unix_ms }| {
            let noticed = if self.revision.is_some() { now } else { self.started };
            let said = since_unix_ms.and_then(|since| since.try_into().ok()).map(Duration::from_millis);
            let since = UNIX_EPOCH + said.map_or(noticed, |said| said.min(noticed));
            Staleness { reason, prefix, since: self.staleness.as_ref().map_or(since, |earlier| earlier.since) }
        });
        if delta.is_empty() && staleness == self.staleness && revision.is_some() == self.revision.is_some() {
            return;
        }
        (self.revision, self.staleness) = (revision, staleness.clone());
        let update = Update { delta, revision, staleness };
        match &mut self.update {
            Some(earlier) => earlier.append(update),
            None => self.update = Some(update),
        }
    }
}
