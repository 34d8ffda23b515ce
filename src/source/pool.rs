//! The open connections to the API server. Over HTTP/2, each carries as many requests as the server
//! allows, and pings find one that has gone silent.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, header};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::sleep;
use tower::BoxError;

use super::credentials::{Protocol, Request, Stream};

/// Together, how long a dead connection can go unnoticed.
const PING_AFTER: Duration = Duration::from_secs(3);
const PING_PATIENCE: Duration = Duration::from_secs(6);
/// What the server may send ahead on one request, which ksr may then have to hold.
const STREAM_WINDOW: u32 = 512 << 10;
/// Never the limit, so that a reply that is not being read holds up no other.
const CONNECTION_WINDOW: u32 = 1 << 30;
const MAX_FRAME: u32 = 128 << 10;

#[derive(Default)]
pub struct Pool {
    connections: RefCell<Vec<Rc<Connection>>>,
    /// That of the latest connection.
    protocol: Cell<Option<Protocol>>,
}

/// Each request holds a reference for as long as it lasts, which is how they are counted.
pub enum Connection {
    Shared {
        sender: http2::SendRequest<Empty<Bytes>>,
        streams: usize,
    },
    /// It carries one request.
    Single(RefCell<http1::SendRequest<Empty<Bytes>>>),
}

impl Pool {
    pub async fn add(&self, stream: Box<dyn Stream>, protocol: Protocol) -> Result<(), BoxError> {
        let connection = match protocol {
            Protocol::Http2 => Connection::shared(stream).await?,
            Protocol::Http1 => {
                let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
                tokio::spawn(connection);
                Connection::Single(sender.into())
            }
        };
        self.connections.borrow_mut().push(Rc::new(connection));
        self.protocol.set(Some(protocol));
        Ok(())
    }

    pub fn has_room(&self) -> bool {
        self.find().is_some()
    }

    /// A connection with room for another request.
    pub fn take(&self) -> Option<Rc<Connection>> {
        let connection = self.find()?;
        if let Connection::Single(_) = *connection {
            self.retire(&connection);
        }
        Some(connection)
    }

    /// It gets no new request, and closes when its last one ends.
    pub fn retire(&self, connection: &Rc<Connection>) {
        self.connections.borrow_mut().retain(|other| !Rc::ptr_eq(other, connection));
    }

    pub fn retire_all(&self) {
        self.connections.borrow_mut().clear();
    }

    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol.get()
    }

    fn find(&self) -> Option<Rc<Connection>> {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|connection| !connection.is_closed());
        let has_room = |connection: &&Rc<Connection>| match ***connection {
            // One of the references is the pool's.
            Connection::Shared { streams, .. } => Rc::strong_count(connection) <= streams,
            Connection::Single(_) => true,
        };
        connections.iter().find(has_room).cloned()
    }
}

impl Connection {
    async fn shared(stream: Box<dyn Stream>) -> Result<Self, BoxError> {
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_PATIENCE)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .initial_max_send_streams(0)
            .handshake(TokioIo::new(stream))
            .await?;
        // A request beyond the server's limit would wait for minutes, until a watch ends. hyper has
        // no way to wait for that limit to arrive.
        while connection.current_max_send_streams() == 0 {
            tokio::select! {
                ended = &mut connection => return Err(ended.map_or_else(Into::into, |()| "it hung up".into())),
                () = sleep(Duration::from_millis(1)) => {}
            }
        }
        let streams = connection.current_max_send_streams();
        tokio::spawn(connection);
        Ok(Self::Shared { sender, streams })
    }

    pub async fn send(&self, mut request: Request) -> Result<Response<Incoming>, BoxError> {
        match self {
            Self::Shared { sender, .. } => Ok(sender.clone().send_request(request).await?),
            Self::Single(sender) => {
                let url = std::mem::take(request.uri_mut());
                let host = url.authority().and_then(|authority| authority.as_str().rsplit('@').next());
                request.headers_mut().insert(header::HOST, host.unwrap_or_default().parse()?);
                *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
                let reply = sender.borrow_mut().send_request(request);
                Ok(reply.await?)
            }
        }
    }

    fn is_closed(&self) -> bool {
        match self {
            Self::Shared { sender, .. } => sender.is_closed(),
            Self::Single(sender) => sender.borrow().is_closed(),
        }
    }
}
