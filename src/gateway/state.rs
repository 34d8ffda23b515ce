//! Holds what the admin port reports about the gateway.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;

const LOG_PERIOD: Duration = Duration::from_secs(10);
/// A reason can hold text that the client chose.
const MAX_REASON_BYTES: usize = 200;

#[derive(Default)]
pub struct GatewayState {
    pub(super) readiness: watch::Sender<Readiness>,
    pub connections: AtomicUsize,
    refusals: [AtomicU64; Refusal::ALL.len()],
    last_logged: Mutex<[Option<Instant>; Refusal::ALL.len()]>,
    /// This pairs each file of certificates with the Unix time at which the first of them expires.
    pub expiries: watch::Sender<Vec<(PathBuf, i64)>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Readiness {
    #[default]
    NoEtcd,
    Incomplete,
    Ready,
    /// The gateway still admits agents, but another replica would serve them better.
    CutOff,
}

#[derive(Clone, Copy)]
pub enum Refusal {
    /// A client connected while there was no complete store.
    Closed,
    Handshake,
    /// A client made a call that is not known to be a read.
    Call,
}

impl Refusal {
    pub const ALL: [Self; 3] = [Self::Closed, Self::Handshake, Self::Call];

    pub fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Handshake => "handshake",
            Self::Call => "call",
        }
    }
}

impl GatewayState {
    /// Returns the reason why new agents should go elsewhere, if there is one.
    pub fn not_ready(&self) -> Option<&'static str> {
        match *self.readiness.borrow() {
            Readiness::NoEtcd => Some("etcd does not answer"),
            Readiness::Incomplete => Some("the store is not complete yet; /readyz says why"),
            Readiness::Ready => None,
            Readiness::CutOff => Some("the API server is out of reach, so the store is growing stale"),
        }
    }

    pub fn refusals(&self, refusal: Refusal) -> u64 {
        self.refusals[refusal as usize].load(Relaxed)
    }

    /// Counts a refusal, and logs it unless another of its kind was logged a moment ago.
    pub(super) fn refuse(&self, refusal: Refusal, client: SocketAddr, reason: &str) {
        self.refusals[refusal as usize].fetch_add(1, Relaxed);
        let mut logged = self.last_logged.lock().unwrap_or_else(PoisonError::into_inner);
        if logged[refusal as usize].is_none_or(|time| time.elapsed() >= LOG_PERIOD) {
            logged[refusal as usize] = Some(Instant::now());
            let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
            tracing::warn!(client = client.ip().to_canonical().to_string(), reason, "the gateway refuses a client");
        }
    }
}
