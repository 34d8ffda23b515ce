//! Finds out which cluster the API server belongs to. A cluster's identity is the uid of `kube-system`, because that
//! namespace is created with the cluster and cannot be deleted.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::api::Api;
use super::codec::JSON;
use super::failure::Failure;
use super::pool::Connection;
use super::single_flight::SingleFlight;
use super::transport::Reply;

const MAX_REPLY_BYTES: usize = 4 << 20;
/// At startup, ksr waits this long for the identity.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3);
/// If the role cannot read the identity, watches try again only this often, to spare the audit log.
const FORBIDDEN_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    Uid(String),
    /// The API server has not answered.
    Unknown,
    /// The role may neither list nor get the namespace.
    Forbidden,
    /// The namespace does not exist, as in the first moments of a new cluster.
    Missing,
}

impl Identity {
    pub async fn read(api: &Api) -> Result<Self, Failure> {
        Self::read_via(api, None).await
    }

    async fn read_via(api: &Api, via: Option<&Rc<Connection>>) -> Result<Self, Failure> {
        // The roles of earlier releases grant `list`. The `get` request is for a role that grants access to this
        // namespace alone.
        for (url, pointer) in [
            ("/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system", "/items/0/metadata/uid"),
            ("/api/v1/namespaces/kube-system", "/metadata/uid"),
        ] {
            // The request bypasses the rate limit, because replies that are already open are waiting for it.
            let document = match api.get_at_once(url, JSON, via).await {
                Ok(reply) => reply.json(MAX_REPLY_BYTES).await?,
                Err(failure) if failure.code() == Some(403) => continue,
                Err(failure) if failure.code() == Some(404) => return Ok(Self::Missing),
                Err(failure) => return Err(failure),
            };
            let uid = document.pointer(pointer).and_then(Value::as_str);
            return Ok(uid.map_or(Self::Missing, |uid| Self::Uid(uid.to_owned())));
        }
        Ok(Self::Forbidden)
    }

    /// Reads the identity with a short timeout. A failure returns `Unknown`, because the inputs will report whatever is
    /// wrong.
    pub async fn at_start(api: &Api) -> Self {
        timeout(FIRST_TIMEOUT, Self::read(api)).await.ok().and_then(Result::ok).unwrap_or(Self::Unknown)
    }
}

/// Makes sure that everything that the inputs receive comes from one cluster.
pub struct SameCluster {
    expected: Identity,
    found: watch::Sender<Identity>,
    last_read: Cell<Instant>,
    reading: SingleFlight<()>,
}

impl SameCluster {
    pub fn new(expected: Identity) -> Self {
        let found = watch::Sender::new(expected.clone());
        Self { expected, found, last_read: Instant::now().into(), reading: SingleFlight::default() }
    }

    /// Checks the cluster's identity after a reply has begun and before its contents are used. Each connection may
    /// reach a different server, so the check uses the reply's own connection where possible.
    pub async fn confirm(&self, api: &Api, reply: &Reply<'_>) -> Result<(), Failure> {
        self.confirm_via(api, Some(&reply.connection).filter(|connection| connection.is_shared())).await
    }

    pub async fn confirm_via(&self, api: &Api, via: Option<&Rc<Connection>>) -> Result<(), Failure> {
        let compare = async || {
            let identity = Identity::read_via(api, via).await?;
            if identity != self.expected {
                self.found.send_replace(identity);
                return Err(Failure::OtherCluster);
            }
            self.last_read.set(Instant::now());
            Ok(())
        };
        via.map_or(&self.reading, |connection| &connection.identifying).run(compare).await
    }

    /// Works like [`Self::confirm`], but a role that was refused does not ask again for every watch. That is safe
    /// because only a list can make keys look stale.
    pub async fn confirm_watch(&self, api: &Api, reply: &Reply<'_>) -> Result<(), Failure> {
        if self.expected == Identity::Forbidden && self.last_read.get().elapsed() < FORBIDDEN_PERIOD {
            return Ok(());
        }
        self.confirm(api, reply).await
    }

    /// Waits until a different identity is found, and returns it.
    pub async fn changed(&self) -> Identity {
        let mut found = self.found.subscribe();
        // The wait cannot fail, because this struct owns the sender.
        let _ = found.wait_for(|found| *found != self.expected).await;
        found.borrow().clone()
    }
}
