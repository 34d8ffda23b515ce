//! Holds the next update for the reader, and remembers the last update so that nothing is reported twice.

use std::time::{Duration, UNIX_EPOCH};

use super::delta::{Delta, Update};
use super::markers::StaleReport;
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

    /// Reports staleness without changing the reader's objects.
    pub fn notify_stale(&mut self, report: StaleReport, now: Duration) {
        self.notify(Delta::default(), self.revision, Some(report), now);
    }

    pub fn notify(&mut self, delta: Delta, revision: Option<i64>, report: Option<StaleReport>, now: Duration) {
        let staleness = report.map(|StaleReport { reason, prefix, since_unix_ms }| {
            let noticed = if self.revision.is_some() { now } else { self.started };
            let reported = since_unix_ms.and_then(|since| since.try_into().ok()).map(Duration::from_millis);
            let since = UNIX_EPOCH + reported.map_or(noticed, |reported| reported.min(noticed));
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
