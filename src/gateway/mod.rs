//! The gateway lets agents read an etcd that listens only on a Unix socket.
//!
//! etcd's own roles cannot do that job, because an etcd that starts empty has no roles, and lets every client write. The
//! gateway passes on only the calls that read, so there is no moment at which an agent could do more.
//!
//! ```text
//! agents ─TLS─▶ server.rs ─▶ read_only.rs ─▶ store.rs ─socket─▶ etcd
//!                  ├─ handshakes.rs checks each client against the files that certificates.rs reloads.
//!                  └─ availability.rs says when to admit agents.
//! ```

mod availability;
mod certificates;
mod handshakes;
mod read_only;
mod server;
mod state;
mod store;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use availability::Statuses;
use certificates::Certificates;
use handshakes::Handshakes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use state::{GatewayState, Refusal};
use tokio::sync::{oneshot, watch};

use crate::config::Gateway;
use crate::etcd::{Endpoint, Etcd};
use crate::listener;

/// A whole fleet connects at once.
const BACKLOG: i32 = 4096;

/// Starts the gateway's thread. Beside a reflector, it takes that reflector's `statuses`, and admits agents only to a
/// complete store. Returns a receiver that fails if the thread ends.
pub fn start(
    settings: &Gateway,
    etcd: &Etcd,
    state: Arc<GatewayState>,
    statuses: Option<Statuses>,
) -> Result<oneshot::Receiver<()>> {
    let ([Endpoint::Socket(socket)], None) = (&etcd.endpoints[..], &etcd.login) else {
        bail!("gateway: it guards an etcd that nobody else can reach; give one unix:// endpoint, and no etcd user");
    };
    // Each agent needs a file descriptor, and a container's soft limit can be as low as 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")?;
    let certificates = Certificates::new(settings.clone(), state.clone()).map_err(|why| anyhow!(why))?;
    let listener = listener::bind(&settings.listen, BACKLOG)
        .with_context(|| format!("cannot listen on {}; choose another gateway.listen", settings.listen))?;
    tracing::info!(address = listener.local_addr()?.to_string(), "the gateway listens");

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _inside = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let handshakes = Arc::new(Handshakes::start()?);
    let etcd = etcd.clone();
    let socket = socket.clone();
    let (alive, ended) = oneshot::channel();
    std::thread::Builder::new().name("gateway".to_owned()).spawn(move || {
        let _alive: oneshot::Sender<()> = alive;
        let (open_store, stores) = watch::channel(None);
        runtime.block_on(async {
            tokio::select! {
                _ = server::serve(listener, handshakes, &certificates, stores, &state) => {}
                _ = availability::keep_open(&etcd, &socket, statuses, open_store, &state) => {}
                _ = certificates.keep_loaded() => {}
            }
        });
    })?;
    Ok(ended)
}
