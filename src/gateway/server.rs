//! Accepts agents' connections, and passes their calls on to etcd.

use std::convert::Infallible;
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
use tokio::time::timeout;
use tokio_openssl::SslStream;
use tonic::Status;
use tonic::body::Body;

use super::certificates::{Certificates, Trust};
use super::read_only::{WATCH, checked_body};
use super::state::{GatewayState, Refusal};
use super::store::{Channel, STREAM_WINDOW, Store};
use crate::listener::{LimitedTasks, accept};

/// This bounds the memory that clients without a certificate can take.
const MAX_HANDSHAKES: usize = 1024;
/// A handshake gets at least this long, and longer while few are under way.
const SHORTEST_HANDSHAKE: Duration = Duration::from_secs(2);
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);
/// An agent that has been silent for this long is pinged, and is dropped if it stays silent for as long again.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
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
    role: Role,
    channel: Channel,
    has_watched: AtomicBool,
    state: Arc<GatewayState>,
}

pub async fn serve(
    listener: TcpListener,
    certificates: &Certificates,
    stores: Stores,
    state: &Arc<GatewayState>,
) -> Infallible {
    let mut handshakes = LimitedTasks::new(MAX_HANDSHAKES, SHORTEST_HANDSHAKE);
    loop {
        let stream = accept(&listener).await;
        if stores.borrow().is_some() {
            handshakes.spawn(shake_hands(stream, certificates.current(), stores.clone(), state.clone())).await;
        } else {
            // The agent tries again at once, and may then reach another replica.
            state.count(Refusal::Closed);
        }
    }
}

async fn shake_hands(stream: TcpStream, trust: Trust, stores: Stores, state: Arc<GatewayState>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let Ok(Some(stream)) = timeout(LONGEST_HANDSHAKE, trust.acceptor.accept(stream)).await else {
        state.count(Refusal::Handshake);
        return None;
    };
    let role = if trust.writers.contains(&stream.ssl().peer_certificate()?) { Role::Writer } else { Role::Reader };
    tokio::spawn(serve_connection(stream, role, stores, state));
    Some(())
}

async fn serve_connection(
    stream: SslStream<TcpStream>,
    role: Role,
    mut stores: Stores,
    state: Arc<GatewayState>,
) -> Option<()> {
    let store = stores.borrow_and_update().clone()?;
    let client = Arc::new(Client { role, channel: store.channel().await?, has_watched: AtomicBool::new(false), state });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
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
            Role::Reader => checked_body(method, body).await,
        };
        let Some(body) = body else {
            self.state.count(Refusal::Call);
            return Err(Status::permission_denied(DENIED));
        };
        head.headers.remove(CONTENT_LENGTH);
        match self.channel.requests.clone().send_request(Request::from_parts(head, body)).await {
            Ok(reply) => Ok(reply.map(Body::new)),
            Err(error) => Err(Status::unavailable(format!("the gateway has lost etcd: {error}"))),
        }
    }
}
