//! Sends requests to the API server within the rate limit, and turns its refusals into failures.

use std::num::NonZeroU32;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::header::{ACCEPT, RETRY_AFTER, USER_AGENT};
use http_body_util::Empty;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::codec::{self, JSON};
use super::failure::Failure;
use super::pool::Connection;
use super::transport::{Reply, Transport};

const MAX_STATUS_BYTES: usize = 64 * 1024;
/// At most this many requests may wait for a reply at once. The server would only queue or refuse any more.
const MAX_IN_FLIGHT: usize = 32;
/// A request that is slower than this releases its permit, so that it stops holding up the other requests.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Api {
    pub(super) transport: Transport,
    limiter: DefaultDirectRateLimiter,
    in_flight: Semaphore,
    requests_per_second: f64,
}

impl Api {
    /// Checks the credentials' files, without contacting the server. The default limits grow with `inputs`, so that all
    /// the inputs can start at once, or recover at once after an outage.
    pub async fn new(cluster: Cluster, inputs: usize) -> Result<Self, Failure> {
        let requests_per_second = cluster.requests_per_second.unwrap_or((inputs as f64 / 10.0).max(50.0));
        let burst = cluster.burst.unwrap_or((inputs as u32 * 3).max(100));
        let period = Duration::from_secs_f64(1.0 / requests_per_second);
        let quota = Quota::with_period(period).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let limiter = RateLimiter::direct(quota.allow_burst(NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN)));
        let transport = Transport::new(cluster).await?;
        Ok(Self { transport, limiter, in_flight: Semaphore::new(MAX_IN_FLIGHT), requests_per_second })
    }

    pub fn address(&self) -> String {
        self.transport.address()
    }

    /// Makes later requests use new connections.
    pub fn reconnect(&self) {
        self.transport.pool.retire_all();
    }

    pub async fn version(&self) -> Result<String, Failure> {
        let version = self.get("/version", JSON).await?.json(MAX_STATUS_BYTES).await?;
        Ok(version["gitVersion"].as_str().unwrap_or("an unknown version").to_owned())
    }

    /// Returns how long this many requests take at the rate limit.
    pub(super) fn time_for(&self, requests: usize) -> Duration {
        Duration::from_secs_f64(requests as f64 / self.requests_per_second)
    }

    /// Sends a GET request. Any status other than 200 is a failure.
    pub(super) async fn get(&self, url: &str, accept: &'static str) -> Result<Reply<'_>, Failure> {
        self.get_via(url, accept, None).await
    }

    /// Works like [`Self::get`], but uses the connection `via` if it is given and still open.
    pub(super) async fn get_via(
        &self,
        url: &str,
        accept: &'static str,
        via: Option<&Rc<Connection>>,
    ) -> Result<Reply<'_>, Failure> {
        // Connecting comes before the rate limit, so that an outage does not use up the burst that the recovery needs.
        self.transport.connect().await?;
        self.limiter.until_ready().await;
        let permit = self.in_flight.acquire().await;
        let mut reply = pin!(self.get_at_once(url, accept, via));
        match timeout(PERMIT_TIMEOUT, &mut reply).await {
            Ok(reply) => reply,
            Err(_) => {
                drop(permit);
                reply.await
            }
        }
    }

    /// Works like [`Self::get_via`], but bypasses the rate limit and the limit on requests in flight.
    pub(super) async fn get_at_once(
        &self,
        url: &str,
        accept: &'static str,
        via: Option<&Rc<Connection>>,
    ) -> Result<Reply<'_>, Failure> {
        let request = http::Request::get(url)
            .header(ACCEPT, accept)
            .header(USER_AGENT, concat!("ksr/", env!("CARGO_PKG_VERSION")))
            .body(Empty::new())
            .map_err(|error| Failure::Setup(format!("cannot ask for {url}: {error}")))?;
        // The future is boxed, or each of thousands of idle watches would reserve memory for it.
        let (head, reply) = Box::pin(self.transport.send(request, via)).await?;
        if head.status == http::StatusCode::OK {
            return Ok(reply);
        }
        let status = codec::status(reply.whole(MAX_STATUS_BYTES).await.unwrap_or_default());
        let header = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Status {
            code: head.status.as_u16(),
            message: status.message.unwrap_or_else(|| head.status.canonical_reason().unwrap_or_default().to_owned()),
            retry_after: header.map(Duration::from_secs).or(status.retry_after),
        })
    }
}
