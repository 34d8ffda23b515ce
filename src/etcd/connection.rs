//! One connection to one member. It is never mended: after any break the store may be another, so
//! the caller connects again and reads again.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use etcd_client::{Client, Compare, ConnectOptions, KvClient, Txn, TxnOp};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::either::Either;

use super::error::Error;
use crate::text::error_chain;
use crate::tls::{self, TlsFiles};

/// etcd hangs up on a client that pings more often than every 5 s.
const PING_EVERY: Duration = Duration::from_secs(7);

#[derive(Clone, Debug)]
pub struct Etcd {
    pub endpoints: Vec<Endpoint>,
    pub tls: TlsFiles,
    pub login: Option<(String, Password)>,
    pub dial_timeout: Duration,
    pub operation_timeout: Duration,
}

#[derive(Clone)]
pub enum Password {
    Given(String),
    /// Read for each connection.
    File(std::path::PathBuf),
}

impl Password {
    pub fn reveal(&self) -> Result<String, String> {
        match self {
            Self::Given(password) => Ok(password.clone()),
            Self::File(file) => Ok(String::from_utf8_lossy(&tls::read("password-file", file)?)
                .trim_end_matches(['\r', '\n'])
                .to_owned()),
        }
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// With brackets if it is an IPv6 address.
    host: String,
    port: u16,
    /// `None` without a scheme: then TLS is used if any TLS setting is given.
    secure: Option<bool>,
}

impl std::str::FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains('@') {
            return Err("an endpoint has a user name in it; set the etcd user and password on their own".to_owned());
        }
        let invalid = || format!("{text:?} is not an endpoint; write host:port, http://host:port or https://host:port");
        let (secure, address) = match text.split_once("://") {
            None => (None, text),
            Some((scheme, address)) if scheme.eq_ignore_ascii_case("http") => (Some(false), address),
            Some((scheme, address)) if scheme.eq_ignore_ascii_case("https") => (Some(true), address),
            Some(_) => return Err(invalid()),
        };
        let authority: http::uri::Authority = address.trim_end_matches('/').parse().map_err(|_| invalid())?;
        let host = authority.host();
        let port = if authority == host { Some(2379) } else { authority.port_u16() };
        match port {
            Some(port) if !host.is_empty() && !host.contains([',', ';']) => {
                Ok(Self { host: host.to_owned(), port, secure })
            }
            _ => Err(invalid()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub kv: KvClient,
    pub endpoint: Endpoint,
    timeout: Duration,
}

impl Etcd {
    pub fn new(endpoints: Vec<Endpoint>) -> Self {
        let (dial_timeout, operation_timeout) = (Duration::from_secs(1), Duration::from_secs(3));
        Self { endpoints, tls: TlsFiles::default(), login: None, dial_timeout, operation_timeout }
    }

    /// Finds what is wrong with the TLS settings before any connection is made.
    pub fn check_tls(&self) -> Result<(), String> {
        match self.endpoints.iter().find(|endpoint| endpoint.secure == Some(false)) {
            _ if !self.tls.is_set() => Ok(()),
            Some(plain) => {
                Err(format!("endpoints: http://{plain} would ignore the TLS settings; write https://, or remove them"))
            }
            None => self.tls.load().map(drop),
        }
    }

    /// Tries every endpoint at once, and takes the first whose member can read `probe` with a quorum.
    pub async fn connect(&self, probe: &str) -> Result<Connection, Error> {
        let attempt = async |endpoint| (endpoint, self.connect_to(endpoint, probe).await);
        let mut attempts: FuturesUnordered<_> = self.endpoints.iter().map(attempt).collect();
        let mut reasons = Vec::new();
        while let Some((endpoint, outcome)) = attempts.next().await {
            match outcome {
                Err(Error::Unavailable(why)) => reasons.push(format!("{endpoint}: {why}")),
                outcome => return outcome,
            }
        }
        reasons.sort();
        Err(Error::Unavailable(format!("cannot reach etcd at {}", reasons.join("; "))))
    }

    async fn connect_to(&self, endpoint: &Endpoint, probe: &str) -> Result<Connection, Error> {
        let unavailable = |error: &(dyn std::error::Error + 'static)| Error::Unavailable(error_chain(error));
        let secure = endpoint.secure.unwrap_or(self.tls.is_set());
        let tls = secure.then(|| self.tls.load()).transpose().map_err(Error::Files)?;
        let mut stream = Some(
            timeout(self.dial_timeout, dial(endpoint, tls))
                .await
                .map_err(|_| no_answer(self.dial_timeout))?
                .map_err(|error| unavailable(&error))?,
        );
        let only_once = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or_else(|| io::Error::other("the connection was lost")),
            )
        });
        let channel = tonic::transport::Endpoint::from_shared(format!("http://{endpoint}"))
            .map_err(|error| unavailable(&error))?
            .http2_keep_alive_interval(PING_EVERY)
            .keep_alive_timeout(self.operation_timeout)
            .connect_with_connector_lazy(only_once);

        let mut options = ConnectOptions::new().with_require_leader(true).with_auto_token_refresh(true);
        if let Some((user, password)) = &self.login {
            options = options.with_user(user, password.reveal().map_err(Error::Files)?);
        }
        let login = Client::from_channel(etcd_client::Channel::Tonic(channel), Some(options));
        let client = timeout(self.operation_timeout, login).await.map_err(|_| no_answer(self.operation_timeout))??;
        let kv = client.kv_client().max_decoding_message_size(usize::MAX);
        let connection = Connection { client, kv, endpoint: endpoint.clone(), timeout: self.operation_timeout };
        connection.call(connection.kv.clone().get(probe, None)).await?;
        Ok(connection)
    }
}

impl Connection {
    /// Every request goes through here, so none waits for ever.
    pub async fn call<T>(&self, request: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Error> {
        Ok(timeout(self.timeout, request).await.map_err(|_| no_answer(self.timeout))??)
    }

    /// One transaction. Gives its revision, or `None` if a condition did not hold.
    pub async fn commit(&self, conditions: Vec<Compare>, operations: Vec<TxnOp>) -> Result<Option<i64>, Error> {
        let reply = self.call(self.kv.clone().txn(Txn::new().when(conditions).and_then(operations))).await?;
        Ok(reply.header().filter(|_| reply.succeeded()).map(|header| header.revision()))
    }
}

pub fn no_answer(waited: Duration) -> Error {
    Error::Unavailable(format!("no answer in {waited:?}"))
}

type Stream = Either<TcpStream, tokio_rustls::client::TlsStream<TcpStream>>;

async fn dial(endpoint: &Endpoint, tls: Option<rustls::ClientConfig>) -> io::Result<Stream> {
    let host = endpoint.host.trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, endpoint.port)).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Either::Left(stream)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Either::Right(tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, stream).await?))
}
