//! Accepts agents' connections, and passes their calls on to etcd.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_openssl::SslStream;
use tonic::Status;
use tonic::body::Body;

use super::certificates::{Certificates, Trust};
use super::handshakes::Handshakes;
use super::read_only::{WATCH, checked_body};
use super::state::{GatewayState, Refusal};
use super::store::{Channel, STREAM_WINDOW, Store};
use crate::listener::accept;

/// An agent that has been silent for this long is pinged, and is dropped if it stays silent for as long again.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// Further calls on the same connection wait in the client.
const MAX_CALLS: u32 = 100;
/// etcd's clients recognise a denial by this text.
const DENIED: &str = "etcdserver: permission denied";

type Stores = watch::Receiver<Option<Arc<Store>>>;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Reader,
    Writer,
}

/// This is the state of one client's connection.
struct Client {
    address: SocketAddr,
    role: Role,
    channel: Channel,
    has_watched: AtomicBool,
    state: Arc<GatewayState>,
}

pub async fn serve(
    listener: TcpListener,
    handshakes: Arc<Handshakes>,
    certificates: &Certificates,
    stores: Stores,
    state: &Arc<GatewayState>,
) -> Infallible {
    loop {
        let (stream, address) = accept(&listener).await;
        if stores.borrow().is_some() {
            tokio::spawn(admit(
                stream,
                address,
                handshakes.clone(),
                certificates.current(),
                stores.clone(),
                state.clone(),
            ));
        } else {
            // The agent tries again at once, and may then reach another replica.
            state.refuse(Refusal::Closed, address, state.not_ready().unwrap_or_default());
        }
    }
}

async fn admit(
    stream: TcpStream,
    address: SocketAddr,
    handshakes: Arc<Handshakes>,
    trust: Trust,
    stores: Stores,
    state: Arc<GatewayState>,
) {
    match handshakes.accept(stream, trust.acceptor.clone()).await {
        Ok(Some(stream)) => {
            let is_writer = stream.ssl().peer_certificate().is_some_and(|certificate| trust.is_writer(&certificate));
            serve_connection(stream, address, if is_writer { Role::Writer } else { Role::Reader }, stores, state).await;
        }
        Ok(None) => {}
        Err(error) => state.refuse(Refusal::Handshake, address, &error.to_string()),
    }
}

async fn serve_connection(
    stream: SslStream<TcpStream>,
    address: SocketAddr,
    role: Role,
    mut stores: Stores,
    state: Arc<GatewayState>,
) -> Option<()> {
    let store = stores.borrow_and_update().clone()?;
    let channel = store.channel().await?;
    let client = Arc::new(Client { address, role, channel, has_watched: AtomicBool::new(false), state });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
    // Requests that wait for their turn must leave room in the connection's window for those that are being read.
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(MAX_CALLS * STREAM_WINDOW);
    builder.max_concurrent_streams(MAX_CALLS);
    builder.max_send_buf_size(STREAM_WINDOW as usize).auto_date_header(false);
    let service = service_fn(|request| {
        let client = client.clone();
        async move { Ok::<_, Infallible>(client.forward(request).await.unwrap_or_else(Status::into_http)) }
    });
    // A client that keeps no copy of the keys, such as CoreDNS, is better off with a stale store than with none.
    let evicted = async {
        store.eviction().await;
        while !client.has_watched.load(Relaxed) {
            store.eviction().await;
        }
    };
    client.state.connections.fetch_add(1, Relaxed);
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(stream), service) => {}
        () = client.channel.closed() => {}
        _ = stores.changed() => {}
        () = evicted => {}
    }
    client.state.connections.fetch_sub(1, Relaxed);
    Some(())
}

impl Client {
    async fn forward(&self, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let (mut head, body) = request.into_parts();
        // The query is part of the method's name, so that etcd gets exactly the name that was checked.
        let method = head.uri.path_and_query().map_or("", |method| method.as_str());
        self.has_watched.fetch_or(method == WATCH, Relaxed);
        let body = match self.role {
            Role::Writer => Some(Body::new(body)),
            Role::Reader => checked_body(method, body).await?,
        };
        let Some(body) = body else {
            self.state.refuse(Refusal::Call, self.address, &format!("this call is not a read: {method}"));
            return Err(Status::permission_denied(DENIED));
        };
        head.headers.remove(CONTENT_LENGTH);
        match self.channel.requests.clone().send_request(Request::from_parts(head, body)).await {
            Ok(reply) => Ok(reply.map(Body::new)),
            Err(error) => Err(Status::unavailable(format!("the gateway has lost etcd: {error}"))),
        }
    }
}
