//! Keeps the open connections to the API server. Over HTTP/2, each connection carries as many requests as the server
//! allows, and pings detect a connection that has gone silent.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, header};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Notify;
use tokio::time::sleep;
use tower::BoxError;

use super::credentials::{HttpRequest, Protocol, Stream};
use super::single_flight::SingleFlight;

/// A dead connection can go unnoticed for the sum of these two durations.
const PING_AFTER: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
/// The server may send this many bytes ahead on one request, and ksr may have to hold them.
const STREAM_WINDOW: u32 = 512 << 10;
/// This window is too large ever to be the limit, so a reply that is not being read holds up no other reply.
const CONNECTION_WINDOW: u32 = 1 << 30;
const MAX_FRAME: u32 = 128 << 10;

#[derive(Default)]
pub struct Pool {
    connections: RefCell<Vec<Rc<Connection>>>,
    latest_is_http2: Cell<bool>,
    /// Waiters are notified when a ping gets no answer.
    pub silence: Arc<Notify>,
}

/// Each request holds a reference to its connection for as long as it lasts, so the reference count shows the number of
/// requests.
pub struct Connection {
    sender: Sender,
    /// Callers share the request that asks which cluster is at the other end.
    pub identifying: SingleFlight<()>,
}

enum Sender {
    Http2 {
        sender: http2::SendRequest<Empty<Bytes>>,
        streams: usize,
    },
    /// An HTTP/1.1 connection carries one request at a time.
    Http1(RefCell<http1::SendRequest<Empty<Bytes>>>),
}

impl Pool {
    /// Makes a connection that is not in the pool yet.
    pub async fn handshake(&self, stream: Box<dyn Stream>, protocol: Protocol) -> Result<Rc<Connection>, BoxError> {
        let sender = match protocol {
            Protocol::Http2 => http2_handshake(stream, self.silence.clone()).await?,
            Protocol::Http1 => {
                let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
                tokio::spawn(connection);
                sender.ready().await?;
                Sender::Http1(sender.into())
            }
        };
        Ok(Rc::new(Connection { sender, identifying: SingleFlight::default() }))
    }

    pub fn add(&self, connection: Rc<Connection>) {
        self.latest_is_http2.set(matches!(connection.sender, Sender::Http2 { .. }));
        self.connections.borrow_mut().push(connection);
    }

    /// Returns a connection that has room for another request.
    pub fn find(&self) -> Option<Rc<Connection>> {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|connection| !connection.is_closed());
        let has_room = |connection: &&Rc<Connection>| {
            let requests = Rc::strong_count(connection) - 1;
            match &connection.sender {
                // One stream is reserved for the request that checks the cluster's identity.
                Sender::Http2 { streams, .. } => requests == 0 || requests + 1 < *streams,
                Sender::Http1(sender) => requests == 0 && sender.borrow().is_ready(),
            }
        };
        connections.iter().find(has_room).cloned()
    }

    /// Removes a connection from the pool. The connection gets no new request, and closes when its last request ends.
    pub fn retire(&self, connection: &Rc<Connection>) {
        self.connections.borrow_mut().retain(|other| !Rc::ptr_eq(other, connection));
    }

    pub fn retire_all(&self) {
        self.connections.borrow_mut().clear();
    }

    /// Returns whether pings will detect a connection that has gone silent.
    pub fn has_pings(&self) -> bool {
        self.latest_is_http2.get()
    }
}

async fn http2_handshake(stream: Box<dyn Stream>, silence: Arc<Notify>) -> Result<Sender, BoxError> {
    let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .initial_max_send_streams(0)
        .handshake(TokioIo::new(stream))
        .await?;
    // The loop polls until the server has sent its limit on streams, because hyper has no way to wait for that. A
    // request beyond the limit would wait for minutes, until a watch ends.
    while connection.current_max_send_streams() == 0 {
        tokio::select! {
            ended = &mut connection => return Err(ended.map_or_else(Into::into, |()| "it hung up".into())),
            () = sleep(Duration::from_millis(1)) => {}
        }
    }
    let streams = connection.current_max_send_streams();
    tokio::spawn(async move {
        if connection.await.is_err_and(|error| error.is_timeout()) {
            silence.notify_waiters();
        }
    });
    Ok(Sender::Http2 { sender, streams })
}

impl Connection {
    /// Returns whether the connection can carry a second request while a reply is open.
    pub fn is_shared(&self) -> bool {
        matches!(self.sender, Sender::Http2 { streams: 2.., .. }) && !self.is_closed()
    }

    pub async fn send(&self, mut request: HttpRequest) -> Result<Response<Incoming>, BoxError> {
        match &self.sender {
            Sender::Http2 { sender, .. } => Ok(sender.clone().send_request(request).await?),
            Sender::Http1(sender) => {
                let url = std::mem::take(request.uri_mut());
                let host = url.authority().map(|authority| authority.as_str());
                request.headers_mut().insert(header::HOST, host.unwrap_or_default().parse()?);
                *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
                poll_fn(|context| sender.borrow_mut().poll_ready(context)).await?;
                let reply = sender.borrow_mut().send_request(request);
                Ok(reply.await?)
            }
        }
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http2 { sender, .. } => sender.is_closed(),
            Sender::Http1(sender) => sender.borrow().is_closed(),
        }
    }
}
