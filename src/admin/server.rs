//! Accepts connections on the admin port, over TLS if TLS is configured.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_util::either::Either;

use super::routes;
use super::state::Admin;
use crate::listener::accept;
use crate::tls::Acceptor;

/// This timeout applies to a TLS handshake, to reading a request's headers, to a client that does not read its
/// response, and to the idle time between requests.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// This limit keeps clients from using up the file descriptors that ksr needs for etcd and the API server.
const MAX_CONNECTIONS: usize = 32;
/// A connection stays open for at least this long before a newer connection may evict it. A probe needs far less time.
const MIN_CONNECTION_LIFETIME: Duration = Duration::from_millis(250);

type Connections = VecDeque<(Instant, JoinHandle<Option<()>>)>;

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let router = routes::router(admin.clone());
    let mut tls = None;
    let mut connections = Connections::new();
    loop {
        let (stream, _) = accept(&listener).await;
        match admin.settings.tls() {
            Ok(current) => tls = current,
            // The certificate files may be halfway through being replaced, so keep the previous certificate.
            Err(_) if tls.is_some() => {}
            Err(_) => continue,
        }
        make_room(&mut connections).await;
        connections.push_back((Instant::now(), tokio::spawn(serve_connection(stream, tls.clone(), router.clone()))));
    }
}

/// Closes the oldest connection if the limit is reached, so that clients that hold connections open cannot lock out a
/// probe.
async fn make_room(connections: &mut Connections) {
    connections.retain(|(_, task)| !task.is_finished());
    if connections.len() >= MAX_CONNECTIONS
        && let Some((accepted, mut task)) = connections.pop_front()
    {
        tokio::select! {
            _ = &mut task => {}
            () = sleep_until(accepted + MIN_CONNECTION_LIFETIME) => task.abort(),
        }
    }
}

async fn serve_connection(stream: TcpStream, tls: Option<Acceptor>, router: Router) -> Option<()> {
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(TIMEOUT));
    let stream = Box::pin(stream);
    let stream = match tls {
        Some(tls) => Either::Left(timeout(TIMEOUT, tls.accept(stream)).await.ok()?.ok()?),
        None => Either::Right(stream),
    };
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await.ok()
}
