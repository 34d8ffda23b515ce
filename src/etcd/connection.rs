//! Connects to one member of etcd. A broken connection is never repaired, because after any break the address may lead
//! to a different store. Instead, the caller connects again and reads again.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, Compare, ConnectOptions, KvClient, Txn, TxnOp};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_openssl::SslStream;
use tokio_util::either::Either;

use super::endpoint::{Endpoint, TcpEndpoint};
use super::error::{Error, no_answer, out_of_reach};
use super::login::{Login, Password};
use crate::text::error_chain;
use crate::tls::{Connector, HTTP2, TlsFiles, late_refusal};

/// This is long enough for the resolver to give up on one name server and ask the next.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(12);
/// One request renews its token at most this many times. Each change to a role invalidates the token again, and such
/// changes often come in a series.
const MAX_RENEWALS: usize = 20;

type Stream = Either<TcpStream, SslStream<TcpStream>>;

#[derive(Clone, Debug)]
pub struct Etcd {
    pub endpoints: Vec<Endpoint>,
    pub tls: TlsFiles,
    pub login: Option<(String, Password)>,
    pub dial_timeout: Duration,
    pub operation_timeout: Duration,
}

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub kv: KvClient,
    pub endpoint: Endpoint,
    login: Option<Arc<Login>>,
    pub(super) timeout: Duration,
}

impl Etcd {
    pub fn new(endpoints: Vec<Endpoint>) -> Self {
        let dial_timeout = Duration::from_secs(1);
        let operation_timeout = Duration::from_secs(3);
        Self { endpoints, tls: TlsFiles::default(), login: None, dial_timeout, operation_timeout }
    }

    /// Checks the TLS settings before any connection is made.
    pub fn check_tls(&self) -> Result<(), String> {
        if !self.tls.is_set() {
            return Ok(());
        }
        for endpoint in &self.endpoints {
            let advice = match endpoint {
                Endpoint::Tcp(TcpEndpoint { secure: Some(false), .. }) => {
                    format!("http://{endpoint} would ignore the TLS settings; write https://, or remove them")
                }
                Endpoint::Socket(_) => format!("{endpoint} would ignore the TLS settings; remove them"),
                Endpoint::Tcp(_) => continue,
            };
            return Err(format!("endpoints: {advice}"));
        }
        self.tls.load().map(drop)
    }

    /// Tries every address of every endpoint at once, and returns the first connection whose member can read the key
    /// `probe` with a quorum.
    pub async fn connect(&self, probe: &str) -> Result<Connection, Error> {
        self.connect_and_report(probe, || ()).await
    }

    /// Also calls `opened` for each connection that has got past its handshakes.
    pub(super) async fn connect_and_report(&self, probe: &str, opened: impl Fn()) -> Result<Connection, Error> {
        let attempts = self.endpoints.iter().map(async |endpoint| {
            self.connect_to(endpoint, probe, &opened)
                .await
                .map_err(|error| error.with_context(&format!("{endpoint}: ")))
        });
        first_answer(attempts.collect()).await.map_err(|error| error.with_context("cannot reach etcd at "))
    }

    async fn connect_to(&self, endpoint: &Endpoint, probe: &str, opened: &impl Fn()) -> Result<Connection, Error> {
        let TcpEndpoint { host, port, secure } = match endpoint {
            Endpoint::Tcp(endpoint) => endpoint,
            Endpoint::Socket(path) => {
                return self.connect_over(UnixStream::connect(path).await.map_err(unavailable)?, endpoint, probe).await;
            }
        };
        let secure = secure.unwrap_or(self.tls.is_set());
        let tls = secure.then(|| self.tls.load()).transpose().map_err(Error::Files)?;
        let lookup = lookup_host((host.trim_matches(['[', ']']), *port));
        let addresses = timeout(LOOKUP_TIMEOUT, lookup).await.map_err(|_| out_of_reach(LOOKUP_TIMEOUT))?;
        let attempts = addresses.map_err(unavailable)?.map(async |address| {
            let dial = || self.dial(address, host, tls.as_ref());
            match async { self.connect_over(dial().await.inspect(|_| opened())?, endpoint, probe).await }.await {
                // gRPC does not say why a connection was closed, so ksr opens another connection to find out.
                Err(Error::Unavailable(why)) if tls.is_some() && !why.starts_with("no answer") => {
                    let refusal = async {
                        let Either::Right(stream) = dial().await.ok()? else { return None };
                        late_refusal(stream).await
                    };
                    Err(Error::Unavailable(timeout(self.dial_timeout, refusal).await.ok().flatten().unwrap_or(why)))
                }
                outcome => outcome,
            }
        });
        first_answer(attempts.collect()).await
    }

    async fn connect_over(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        endpoint: &Endpoint,
        probe: &str,
    ) -> Result<Connection, Error> {
        let mut stream = Some(stream);
        let only_once = tower::service_fn(move |_| {
            let stream = stream.take().ok_or_else(|| io::Error::other("the connection was lost"));
            std::future::ready(stream.map(TokioIo::new))
        });
        let authority = if let Endpoint::Tcp(_) = endpoint { endpoint.to_string() } else { "localhost".to_owned() };
        let channel = tonic::transport::Endpoint::from_shared(format!("http://{authority}"))
            .map_err(unavailable)?
            .connect_with_connector_lazy(only_once);

        let options = ConnectOptions::new().with_require_leader(true);
        let client = Client::from_channel(etcd_client::Channel::Tonic(channel), Some(options)).await?;
        let connection = Connection {
            kv: client.kv_client().max_decoding_message_size(usize::MAX),
            client,
            endpoint: endpoint.clone(),
            login: self.login.clone().map(|(user, password)| Arc::new(Login::new(user, password))),
            timeout: self.operation_timeout,
        };
        if let Some(login) = &connection.login {
            // ksr logs in before its first request, or etcd would use the name in the client certificate as the user.
            connection.with_timeout(login.renew(&connection.client, login.token())).await?;
        }
        connection.get(probe).await?;
        Ok(connection)
    }

    async fn dial(&self, address: SocketAddr, name: &str, tls: Option<&Connector>) -> Result<Stream, Error> {
        let stream = timeout(self.dial_timeout, TcpStream::connect(address)).await;
        let stream = stream.map_err(|_| out_of_reach(self.dial_timeout))?.map_err(unavailable)?;
        stream.set_nodelay(true).map_err(unavailable)?;
        let Some(tls) = tls else { return Ok(Either::Left(stream)) };
        // A handshake waits for the server's CPU as a request does. If a crowd gave up early, all that work would be lost.
        let limit = self.dial_timeout.max(self.operation_timeout);
        let stream = timeout(limit, tls.connect(name, HTTP2, stream)).await.map_err(|_| no_answer(limit))?;
        stream.map(Either::Right).map_err(unavailable)
    }
}

/// Returns the outcome of the first attempt that reaches a member. If every member is unavailable, the error lists all
/// the reasons.
async fn first_answer(
    mut attempts: FuturesUnordered<impl Future<Output = Result<Connection, Error>>>,
) -> Result<Connection, Error> {
    let mut reasons = BTreeSet::new();
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Err(Error::Unavailable(why)) => _ = reasons.insert(why),
            outcome => return outcome,
        }
    }
    Err(Error::Unavailable(Vec::from_iter(reasons).join("; ")))
}

impl Connection {
    /// Sends a request with a timeout. If etcd refuses the token, the request has had no effect, and it is sent again
    /// with a new token.
    pub async fn call<T, E: Into<Error>, F>(&self, request: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
    {
        if let Some(login) = &self.login {
            for _ in 0..MAX_RENEWALS {
                let token = login.token();
                let was_off = login.was_off();
                match self.with_timeout(request()).await {
                    Err(Error::Token(_)) => {}
                    // The request had no token, so etcd used the name in the client certificate as the user.
                    Err(Error::Denied) if was_off => {}
                    outcome => return outcome,
                }
                self.with_timeout(login.renew(&self.client, token)).await?;
            }
        }
        self.with_timeout(request()).await
    }

    /// Commits one transaction. Returns its revision, or `None` if a condition did not hold.
    pub async fn commit(&self, conditions: Vec<Compare>, operations: Vec<TxnOp>) -> Result<Option<i64>, Error> {
        let transaction = Txn::new().when(conditions).and_then(operations);
        // A request is sent again only to renew a token, so without a login it needs no copy.
        let reply = match self.login {
            Some(_) => self.call(|| async { self.kv.clone().txn(transaction.clone()).await }).await?,
            None => self.with_timeout(self.kv.clone().txn(transaction)).await?,
        };
        Ok(reply.header().filter(|_| reply.succeeded()).map(|header| header.revision()))
    }

    fn with_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, impl Into<Error>>>,
    ) -> impl Future<Output = Result<T, Error>> {
        // A request's future is large. In a box it takes memory only while it runs, and not in each caller's future.
        let work = Box::pin(work);
        async { timeout(self.timeout, work).await.map_err(|_| no_answer(self.timeout))?.map_err(Into::into) }
    }
}

fn unavailable(error: impl std::error::Error + 'static) -> Error {
    Error::Unavailable(error_chain(&error))
}
