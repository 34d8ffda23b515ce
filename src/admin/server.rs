//! Accepts connections, over TLS if that is set.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_util::either::Either;

use super::routes;
use super::state::Admin;
use crate::tls::Acceptor;

/// For a handshake, for a request's headers, for a client to read, and between requests.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// Clients must leave file descriptors for the connections to etcd and the API server.
const MAX_CONNECTIONS: usize = 32;
/// How long a connection is safe from newer ones. A probe needs far less.
const SHORTEST_TURN: Duration = Duration::from_millis(250);

type Connections = VecDeque<(Instant, JoinHandle<Option<()>>)>;

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let (router, mut tls) = (routes::router(admin.clone()), None);
    let mut connections = Connections::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        match admin.settings.tls() {
            Ok(current) => tls = current,
            // The files may be halfway through being replaced.
            Err(_) if tls.is_some() => {}
            Err(_) => continue,
        }
        make_room(&mut connections).await;
        connections.push_back((Instant::now(), tokio::spawn(converse(stream, tls.clone(), router.clone()))));
    }
}

/// Closes the oldest connection if need be, so that clients that hold theirs cannot lock a probe out.
async fn make_room(connections: &mut Connections) {
    connections.retain(|(_, task)| !task.is_finished());
    if connections.len() >= MAX_CONNECTIONS
        && let Some((accepted, mut task)) = connections.pop_front()
    {
        tokio::select! {
            _ = &mut task => {}
            () = sleep_until(accepted + SHORTEST_TURN) => task.abort(),
        }
    }
}

async fn converse(stream: TcpStream, tls: Option<Acceptor>, router: Router) -> Option<()> {
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(TIMEOUT));
    let stream = Box::pin(stream);
    let stream = match tls {
        Some(tls) => Either::Left(timeout(TIMEOUT, tls.accept(stream)).await.ok()??),
        None => Either::Right(stream),
    };
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await.ok()
}
