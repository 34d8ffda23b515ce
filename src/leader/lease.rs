//! Keeps the election's lease alive. A renewal that gets no reply also reveals a dead connection.

use std::convert::Infallible;
use std::time::Duration;

use etcd_client::{LeaseKeepAliveStream, LeaseKeeper};
use tokio::time::{sleep, timeout};

use super::error::Error;
use crate::etcd::{self, Connection, no_answer};

pub struct LeaseRenewer<'a> {
    connection: &'a Connection,
    lease: i64,
    ttl: Duration,
    requests: LeaseKeeper,
    replies: LeaseKeepAliveStream,
}

impl<'a> LeaseRenewer<'a> {
    /// Opens the keep-alive stream, which renews the lease once.
    pub async fn start(connection: &'a Connection, lease: i64, ttl: Duration) -> Result<Self, Error> {
        let open = || async move { connection.client.lease_client().keep_alive(lease).await };
        let (requests, replies) = connection.call(open).await?;
        Ok(Self { connection, lease, ttl, requests, replies })
    }

    pub async fn run(mut self) -> Result<Infallible, Error> {
        let time_limit = (self.ttl / 2).min(Duration::from_secs(5));
        loop {
            sleep((self.ttl / 5).min(Duration::from_secs(5))).await;
            let renewal = async {
                self.requests.keep_alive().await?;
                self.replies.message().await
            };
            match timeout(time_limit, renewal).await.map_err(|_| no_answer(time_limit))?.map_err(etcd::Error::from) {
                Ok(Some(reply)) if reply.ttl() > 0 => {}
                Ok(_) => return Err(Error::NotLeader),
                // A stream keeps the auth token that it was opened with, if any, so a new token needs a new stream.
                Err(etcd::Error::Token(_) | etcd::Error::Denied) => {
                    self = Self::start(self.connection, self.lease, self.ttl).await?
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}
