//! Serves the admin port: probes, metrics and the status page.
//!
//! The server runs on its own thread and reads only status snapshots. A scrape therefore never delays the engine, and
//! the probes can still report an engine that has stalled.

mod debug;
mod metrics;
mod page;
mod routes;
mod server;
mod state;

use std::sync::Arc;

use anyhow::{Context, Result};
use state::Admin;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use crate::config::Http;
use crate::engine::Controls;
use crate::gateway::GatewayState;
use crate::listener;
use crate::logging::Logging;
use crate::status::Status;

const BACKLOG: i32 = 128;

/// Starts the admin thread. Returns the controls that the engine uses, and a receiver that fails if the thread ends.
pub fn start(
    settings: &Http,
    logging: Logging,
    gateway: Option<Arc<GatewayState>>,
) -> Result<(Controls, oneshot::Receiver<()>)> {
    let listener = listener::bind(&settings.listen, BACKLOG)
        .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), admin = listener.local_addr()?.to_string(), "starting");

    let starting = Status { not_ready: vec!["starting".to_owned()], ..Status::default() };
    let (publisher, status) = watch::channel((starting, Instant::now()));
    let resync = Arc::new(Notify::new());
    let commit_seconds = metrics::commit_seconds()?;
    let controls = Controls { status: publisher, resync: resync.clone(), commit_seconds: commit_seconds.clone() };
    let admin = Arc::new(Admin { settings: settings.clone(), status, resync, commit_seconds, logging, gateway });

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
