//! What every route can reach.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use prometheus::HistogramVec;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::config::Http;
use crate::logging::Logging;
use crate::status::Status;

pub type Shared = State<Arc<Admin>>;

pub struct Admin {
    pub settings: Http,
    pub status: watch::Receiver<(Status, Instant)>,
    pub resync: Arc<Notify>,
    pub commit_seconds: HistogramVec,
    pub logging: Logging,
}

impl Admin {
    /// The engine's last word, except that one that has stalled is not ready.
    pub fn status(&self) -> Status {
        let mut status = self.status.borrow().0.clone();
        if let Some(stall) = self.stall() {
            status.ready = false;
            status.not_ready.insert(0, stall);
        }
        status
    }

    pub fn stall(&self) -> Option<String> {
        self.stalled_for().map(|quiet| format!("stalled: no progress for {} s", quiet.as_secs()))
    }

    /// For how long the engine has published nothing, if that is too long.
    pub fn stalled_for(&self) -> Option<Duration> {
        Some(self.status.borrow().1.elapsed()).filter(|quiet| *quiet > self.settings.stall_timeout)
    }
}
