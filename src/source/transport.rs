//! Sends a request to the API server, with a timeout on every wait. After any failure the credentials are read again,
//! so that replaced credentials take effect.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode, response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tower::BoxError;

use super::cluster::Cluster;
use super::credentials::{Credentials, HttpRequest, Protocol};
use super::failure::{Failure, malformed};
use super::kubeconfig::describe;
use super::pool::{Connection, Pool};
use super::single_flight::SingleFlight;

/// The timeout starts short, to get past a server that is gone. It doubles each time that it expires, to allow for a
/// slow name server or proxy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// ksr waits this long for a reply to start or to continue. The API server itself allows a list 60 s.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Transport {
    cluster: Cluster,
    credentials: RefCell<Option<Rc<Credentials>>>,
    address: RefCell<String>,
    pub pool: Pool,
    connect_timeout: Cell<Duration>,
    reading: SingleFlight<Rc<Credentials>>,
    connecting: SingleFlight<()>,
}

/// Streams the body of a reply.
pub struct Reply<'a> {
    transport: &'a Transport,
    credentials: Rc<Credentials>,
    pub connection: Rc<Connection>,
    body: Incoming,
    /// The reply fails if it is silent for longer than this.
    pub time_limit: Duration,
}

impl Transport {
    /// Checks the credentials' files, without contacting the server.
    pub async fn new(cluster: Cluster) -> Result<Self, Failure> {
        let transport = Self {
            cluster,
            credentials: RefCell::default(),
            address: RefCell::default(),
            pool: Pool::default(),
            connect_timeout: CONNECT_TIMEOUT.into(),
            reading: SingleFlight::default(),
            connecting: SingleFlight::default(),
        };
        transport.credentials().await?;
        Ok(transport)
    }

    pub fn address(&self) -> String {
        self.address.borrow().clone()
    }

    /// Makes sure that the pool has a connection with room for a request.
    pub async fn connect(&self) -> Result<(), Failure> {
        if self.pool.find().is_some() {
            return Ok(());
        }
        let attempt = async || {
            if self.pool.find().is_none() {
                self.pool.add(self.open(Protocol::Http2).await?);
            }
            Ok(())
        };
        self.connecting.run(attempt).await
    }

    /// Opens a connection for one list. It uses HTTP/1.1, over which the API server sends a large reply with much less
    /// CPU.
    pub async fn open_for_list(&self) -> Result<Rc<Connection>, Failure> {
        // The shared connection is opened first, so that its pings detect a server that goes silent during the list.
        self.connect().await?;
        self.open(Protocol::Http1).await
    }

    /// Opens a new connection for the caller alone, without adding it to the pool.
    async fn open(&self, latest: Protocol) -> Result<Rc<Connection>, Failure> {
        let credentials = self.credentials().await?;
        let open = async {
            let (stream, protocol) = credentials.connect(latest).await?;
            self.pool.handshake(stream, protocol).await
        };
        let time_limit = self.connect_timeout.get();
        let outcome = timeout(time_limit, open).await;
        let longer = (time_limit * 2).min(LONGEST_CONNECT_TIMEOUT);
        self.connect_timeout.set(if outcome.is_err() { longer } else { CONNECT_TIMEOUT });
        self.classify(outcome, time_limit, &credentials, None)
    }

    /// Waits until a ping on any connection gets no answer.
    pub async fn silence(&self) -> Failure {
        self.pool.silence.notified().await;
        Failure::Unreachable { address: self.address(), why: "it has gone silent".to_owned() }
    }

    /// Sends a request, on the connection `via` if it is given and still open.
    pub async fn send(
        &self,
        request: HttpRequest,
        via: Option<&Rc<Connection>>,
    ) -> Result<(response::Parts, Reply<'_>), Failure> {
        let credentials = self.credentials().await?;
        let signed = match timeout(REPLY_TIMEOUT, credentials.sign(request)).await {
            Ok(signed) => signed.map_err(|error| describe(&*error)),
            Err(_) => Err("the credential plugin gave no answer; run kubectl to see why".to_owned()),
        };
        let request = signed.map_err(|why| {
            self.expire(&credentials);
            Failure::Credentials(format!("cannot log in to the API server: {why}"))
        })?;
        let (connection, response) = self.exchange(request, via.cloned(), &credentials).await?;
        let (head, body) = response.into_parts();
        if head.status == StatusCode::UNAUTHORIZED {
            self.expire(&credentials);
            // A client certificate belongs to its connection, so a new certificate needs new connections.
            self.pool.retire_all();
        }
        Ok((head, Reply { transport: self, credentials, connection, body, time_limit: REPLY_TIMEOUT }))
    }

    async fn exchange(
        &self,
        request: HttpRequest,
        mut via: Option<Rc<Connection>>,
        credentials: &Rc<Credentials>,
    ) -> Result<(Rc<Connection>, Response<Incoming>), Failure> {
        let mut is_first_try = true;
        loop {
            let Some(connection) = via.take().or_else(|| self.pool.find()) else {
                self.connect().await?;
                continue;
            };
            // A login for one server must never go to another.
            if credentials.address != self.address() {
                let address = credentials.address.clone();
                return Err(Failure::Unreachable { address, why: "it has moved".to_owned() });
            }
            match timeout(REPLY_TIMEOUT, connection.send(request.clone())).await {
                // The server may have been closing the connection just then. That is routine, so the request is tried
                // once more.
                Ok(Err(_)) if std::mem::take(&mut is_first_try) => self.pool.retire(&connection),
                outcome => {
                    let response = self.classify(outcome, REPLY_TIMEOUT, credentials, Some(&connection))?;
                    return Ok((connection, response));
                }
            }
        }
    }

    async fn credentials(&self) -> Result<Rc<Credentials>, Failure> {
        let current = || self.credentials.borrow().clone();
        if let Some(credentials) = current() {
            return Ok(credentials);
        }
        let read = async || {
            if let Some(credentials) = current() {
                return Ok(credentials);
            }
            let credentials = Rc::new(self.cluster.credentials().await.map_err(Failure::Credentials)?);
            if self.address.replace(credentials.address.clone()) != credentials.address {
                self.pool.retire_all();
            }
            self.credentials.replace(Some(credentials.clone()));
            Ok(credentials)
        };
        self.reading.run(read).await
    }

    /// Drops the credentials if they are still the ones in `used`. When many requests fail at once, only the first
    /// failure therefore causes the credentials to be read again.
    fn expire(&self, used: &Rc<Credentials>) {
        self.credentials.borrow_mut().take_if(|current| Rc::ptr_eq(current, used));
    }

    /// Turns an error or a timeout into a [`Failure`], and expires the credentials that were used.
    fn classify<T>(
        &self,
        outcome: Result<Result<T, BoxError>, Elapsed>,
        time_limit: Duration,
        credentials: &Rc<Credentials>,
        connection: Option<&Rc<Connection>>,
    ) -> Result<T, Failure> {
        let why = match outcome {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => describe(&*error),
            Err(_) => {
                // The silent connection is retired, because a new connection may reach another server behind the same
                // address.
                match connection {
                    Some(connection) if connection.is_shared() => self.pool.retire(connection),
                    // Without pings, the idle connections may be dead too.
                    Some(_) if !self.pool.has_pings() => self.pool.retire_all(),
                    _ => {}
                }
                format!("no answer for {} s", time_limit.as_secs())
            }
        };
        self.expire(credentials);
        Err(Failure::Unreachable { address: credentials.address.clone(), why })
    }
}

impl Reply<'_> {
    /// Returns the next chunk of the body, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = async { Ok(self.body.frame().await.transpose()?) };
        let frame = timeout(self.time_limit, frame).await;
        let frame = self.transport.classify(frame, self.time_limit, &self.credentials, Some(&self.connection))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    pub async fn whole(mut self, limit: usize) -> Result<Bytes, Failure> {
        let mut all = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if all.len() + chunk.len() > limit {
                return Err(Failure::Malformed(format!("it is larger than {limit} bytes")));
            }
            all.extend_from_slice(&chunk);
        }
        Ok(all.into())
    }

    pub async fn json(self, limit: usize) -> Result<serde_json::Value, Failure> {
        serde_json::from_slice(&self.whole(limit).await?).map_err(malformed)
    }
}
