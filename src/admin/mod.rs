//! The admin port. It has a thread of its own and reads only snapshots, so a scrape never holds up
//! the engine, and an engine that has stalled is seen to.

mod debug;
mod metrics;
mod page;
mod routes;
mod server;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus::HistogramVec;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use crate::config::Http;
use crate::engine::Controls;
use crate::logging::Logging;
use crate::status::Status;

struct Admin {
    settings: Http,
    status: watch::Receiver<(Status, Instant)>,
    resync: Arc<Notify>,
    commit_seconds: HistogramVec,
    logging: Logging,
}

impl Admin {
    /// The engine's last word, except that one that has stalled is not ready.
    fn status(&self) -> Status {
        let mut status = self.status.borrow().0.clone();
        if let Some(stall) = self.stall() {
            status.ready = false;
            status.not_ready.insert(0, stall);
        }
        status
    }

    fn stall(&self) -> Option<String> {
        self.stalled_for().map(|quiet| format!("stalled: no progress for {} s", quiet.as_secs()))
    }

    /// For how long the engine has published nothing, if that is too long.
    fn stalled_for(&self) -> Option<Duration> {
        Some(self.status.borrow().1.elapsed()).filter(|quiet| *quiet > self.settings.stall_timeout)
    }
}

/// Gives the engine's side, and a receiver that fails if the thread ends.
pub fn start(settings: &Http, logging: Logging) -> Result<(Controls, oneshot::Receiver<()>)> {
    let listener = std::net::TcpListener::bind(&settings.listen)
        .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
    listener.set_nonblocking(true)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), admin = listener.local_addr()?.to_string(), "starting");

    let starting = Status { not_ready: vec!["starting".to_owned()], ..Status::default() };
    let (publisher, status) = watch::channel((starting, Instant::now()));
    let (resync, commit_seconds) = (Arc::new(Notify::new()), metrics::commit_seconds()?);
    let controls = Controls { status: publisher, resync: resync.clone(), commit_seconds: commit_seconds.clone() };
    let admin = Arc::new(Admin { settings: settings.clone(), status, resync, commit_seconds, logging });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _inside = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let (alive, ended) = oneshot::channel();
    std::thread::Builder::new().name("admin".to_owned()).spawn(move || {
        let _alive: oneshot::Sender<()> = alive;
        runtime.block_on(server::serve(listener, admin));
    })?;
    Ok((controls, ended))
}
