//! Holds what the admin port reports about the gateway.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use tokio::sync::watch;

#[derive(Default)]
pub struct GatewayState {
    pub(super) readiness: watch::Sender<Readiness>,
    pub connections: AtomicUsize,
    refusals: [AtomicU64; Refusal::ALL.len()],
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

    pub(super) fn count(&self, refusal: Refusal) {
        self.refusals[refusal as usize].fetch_add(1, Relaxed);
    }
}
