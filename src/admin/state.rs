//! Holds the state that all routes of the admin port share.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use prometheus::HistogramVec;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::config::Http;
use crate::gateway::GatewayState;
use crate::logging::Logging;
use crate::status::Status;

pub type AdminState = State<Arc<Admin>>;

pub struct Admin {
    pub settings: Http,
    pub status: watch::Receiver<(Status, Instant)>,
    pub resync: Arc<Notify>,
    pub commit_seconds: HistogramVec,
    pub logging: Logging,
    pub gateway: Option<Arc<GatewayState>>,
}

impl Admin {
    /// Returns the latest status that the engine published, marked as not ready if the engine has stalled.
    pub fn status(&self) -> Status {
        let mut status = self.status.borrow().0.clone();
        if let Some(stall) = self.stall() {
            status.ready = false;
            status.not_ready.insert(0, stall);
        }
        status
    }

    pub fn stall(&self) -> Option<String> {
        self.stalled_for().map(|elapsed| format!("stalled: no progress for {} s", elapsed.as_secs()))
    }

    /// Returns the time since the engine last published a status, if that time exceeds the stall timeout.
    pub fn stalled_for(&self) -> Option<Duration> {
        Some(self.status.borrow().1.elapsed()).filter(|elapsed| *elapsed > self.settings.stall_timeout)
    }
}
