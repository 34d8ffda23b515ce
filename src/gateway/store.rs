//! Keeps the gateway's connections to one run of etcd. An agent's connection ends with that run, because agents rely on
//! one connection leading to one store.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::sleep;
use tonic::body::Body;

use crate::etcd::{Connection, Error, Etcd};

/// Agents share connections, which saves etcd memory and system calls. A connection has stream ids for a billion calls,
/// which lasts this many agents for years.
const AGENTS_PER_CHANNEL: usize = 64;
/// This much of a request or a reply can wait in each buffer of the gateway.
pub const STREAM_WINDOW: u32 = 64 << 10;
/// This is the largest window of HTTP/2, so that an agent that does not read holds up no other.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A crowd of agents makes etcd slow, and dropping them would only make the crowd come again.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const PROBE: &str = "/";

pub struct Store {
    socket: PathBuf,
    /// This connection is never repaired, so it works only for as long as the same etcd runs.
    first_connection: Connection,
    /// This is the newest channel, with the number of agents that it has been given to.
    newest: Mutex<Option<(Channel, usize)>>,
    eviction: Notify,
}

/// A channel is an HTTP/2 connection to etcd. It closes when its last clone is dropped.
#[derive(Clone)]
pub struct Channel {
    pub requests: SendRequest<Body>,
    alive: watch::Receiver<()>,
}

impl Store {
    pub async fn connect(etcd: &Etcd, socket: &Path) -> Result<Self, Error> {
        let first_connection = Etcd { operation_timeout: CHECK_TIMEOUT, ..etcd.clone() }.connect(PROBE).await?;
        Ok(Self { socket: socket.to_owned(), first_connection, newest: Mutex::default(), eviction: Notify::new() })
    }

    pub async fn lost(&self) -> Error {
        loop {
            sleep(CHECK_PERIOD).await;
            if let Err(error) = self.check().await {
                return error;
            }
        }
    }

    /// Returns a channel for one more agent, or `None` if this run of etcd is over.
    pub async fn channel(&self) -> Option<Channel> {
        let mut newest = self.newest.lock().await;
        let usable = newest.take().filter(|(channel, agents)| *agents < AGENTS_PER_CHANNEL && !channel.is_closed());
        let (channel, agents) = match usable {
            Some(usable) => usable,
            None => (self.open_channel().await?, 0),
        };
        *newest = Some((channel.clone(), agents + 1));
        Some(channel)
    }

    pub fn evict_watchers(&self) {
        self.eviction.notify_waiters();
    }

    pub async fn eviction(&self) {
        self.eviction.notified().await;
    }

    async fn check(&self) -> Result<(), Error> {
        match self.first_connection.get(PROBE).await {
            Err(error) if !error.is_server_timeout() => Err(error),
            _ => Ok(()),
        }
    }

    async fn open_channel(&self) -> Option<Channel> {
        let stream = UnixStream::connect(&self.socket).await.ok()?;
        // The socket may belong to a new, empty etcd by now.
        self.check().await.ok()?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        // Each agent that leaves cancels its calls, and that must never count as an attack on the shared connection.
        builder.max_local_error_reset_streams(None);
        let (requests, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
        let (sender, alive) = watch::channel(());
        tokio::spawn(async move {
            let _alive = sender;
            connection.await
        });
        Some(Channel { requests, alive })
    }
}

impl Channel {
    fn is_closed(&self) -> bool {
        self.alive.has_changed().is_err()
    }

    pub async fn closed(&self) {
        let _ = self.alive.clone().changed().await;
    }
}
