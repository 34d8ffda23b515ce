//! Sends requests to the API server, within the rate limit and with a deadline on every wait.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::time::Duration;

use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::header::{ACCEPT, RETRY_AFTER, USER_AGENT};
use http_body_util::BodyExt;
use kube::client::Body;
use tokio::time::timeout;

use super::cluster::describe;
use super::{Cluster, codec};

/// Longer than a watch is asked to last, so that only a dead connection is silent for this long.
const SILENCE: Duration = Duration::from_secs(36);
const MAX_STATUS_BYTES: usize = 64 * 1024;
pub const JSON: &str = "application/json";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("cannot reach the API server at {address}: {why}")]
    Unreachable { address: String, why: String },
    #[error("the API server answered {code}: {message}")]
    Status { code: u16, message: String, retry_after: Option<Duration> },
    #[error("forbidden to {verb} {resource} {place}: grant it with RBAC (`ksr check` prints the rule)")]
    Forbidden { verb: &'static str, resource: String, place: String },
    #[error("the API server's reply is malformed: {0}")]
    Malformed(String),
    #[error("the API server has gone back to an earlier state")]
    Rewound,
    #[error("the cluster does not serve {0}")]
    NotServed(String),
    #[error("{0}")]
    Setup(String),
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        if let Self::Status { code, .. } = self { Some(*code) } else { None }
    }
}

pub struct Api {
    cluster: Cluster,
    client: RefCell<Option<kube::Client>>,
    /// Held while a client is built, so that the watchers share one.
    building: tokio::sync::Mutex<()>,
    address: RefCell<String>,
    limiter: DefaultDirectRateLimiter,
}

impl Api {
    /// Checks the credentials' files, without contacting the server.
    pub async fn new(cluster: Cluster) -> Result<Self, Failure> {
        let (client, address) = cluster.client().await.map_err(Failure::Setup)?;
        let period = Duration::from_secs_f64(1.0 / cluster.requests_per_second);
        let quota = Quota::with_period(period).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let limiter = RateLimiter::direct(quota.allow_burst(NonZeroU32::new(cluster.burst).unwrap_or(NonZeroU32::MIN)));
        Ok(Self { cluster, client: Some(client).into(), building: ().into(), address: address.into(), limiter })
    }

    pub fn address(&self) -> String {
        self.address.borrow().clone()
    }

    pub async fn version(&self) -> Result<String, Failure> {
        let body = self.get("/version", JSON).await?.whole(MAX_STATUS_BYTES).await?;
        let version: serde_json::Value = serde_json::from_slice(&body).map_err(codec::malformed)?;
        Ok(version["gitVersion"].as_str().unwrap_or("an unknown version").to_owned())
    }

    /// Anything but a 200 is a failure.
    pub(super) async fn get(&self, url: &str, accept: &'static str) -> Result<Reply<'_>, Failure> {
        self.limiter.until_ready().await;
        let request = http::Request::get(url)
            .header(ACCEPT, accept)
            .header(USER_AGENT, concat!("ksr/", env!("CARGO_PKG_VERSION")))
            .body(Body::empty())
            .map_err(|error| Failure::Setup(format!("cannot ask for {url}: {error}")))?;
        let client = self.client().await?;
        let (head, body) = self.patiently(client.send(request)).await?.into_parts();
        let reply = Reply { api: self, body };
        if head.status == http::StatusCode::OK {
            return Ok(reply);
        }
        if head.status == http::StatusCode::UNAUTHORIZED {
            self.client.take();
        }
        let status = codec::status(reply.whole(MAX_STATUS_BYTES).await.unwrap_or_default());
        let header = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Status {
            code: head.status.as_u16(),
            message: status.message.unwrap_or_else(|| head.status.canonical_reason().unwrap_or_default().to_owned()),
            retry_after: header.map(Duration::from_secs).or(status.retry_after),
        })
    }

    async fn client(&self) -> Result<kube::Client, Failure> {
        let _building = self.building.lock().await;
        if let Some(client) = self.client.borrow().as_ref() {
            return Ok(client.clone());
        }
        let (client, address) = self.cluster.client().await.map_err(Failure::Setup)?;
        self.address.replace(address);
        self.client.replace(Some(client.clone()));
        Ok(client)
    }

    async fn patiently<T>(&self, work: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
        let why = match timeout(SILENCE, work).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => describe(&error),
            Err(_) => format!("no answer for {} s", SILENCE.as_secs()),
        };
        // Its pool may hold more dead connections.
        self.client.take();
        Err(Failure::Unreachable { address: self.address(), why })
    }
}

pub(super) struct Reply<'a> {
    api: &'a Api,
    body: Body,
}

impl Reply<'_> {
    /// `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = self.api.patiently(async { self.body.frame().await.transpose() }).await?;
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
}
