//! Accepts connections, over TLS if that is set.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use super::routes;
use super::state::Admin;

/// For a handshake, for a request's headers, and between requests.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 * 1024;

pub async fn serve(listener: TcpListener, admin: Arc<Admin>) {
    let (router, mut tls) = (routes::router(admin.clone()), None);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        match admin.settings.tls() {
            Ok(current) => tls = current.map(|config| TlsAcceptor::from(Arc::new(config))),
            // The files may be halfway through being replaced.
            Err(_) if tls.is_some() => {}
            Err(_) => continue,
        }
        tokio::spawn(converse(stream, tls.clone(), router.clone()));
    }
}

async fn converse(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) -> Option<()> {
    let stream = match tls {
        Some(tls) => Either::Left(timeout(PATIENCE, tls.accept(stream)).await.ok()?.ok()?),
        None => Either::Right(stream),
    };
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEADER_BYTES);
    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await.ok()
}
