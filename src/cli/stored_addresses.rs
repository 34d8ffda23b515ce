//! Reads single keys of the `addresses` reflector, for `ksr whois` and `ksr reach`.

use std::net::IpAddr;

use anyhow::{Result, anyhow};

use super::store::complete_revision;
use crate::config::Settings;
use crate::etcd::Connection;
use crate::keyspace::ADDRESSES;
use crate::keyspace::marker::LIVE;
use crate::messages::decode;
use crate::messages::v1::Address;

pub struct StoredAddresses<'a> {
    connection: &'a Connection,
    prefix: String,
    /// A live reflector keeps the keys, and is not behind.
    pub is_current: bool,
}

impl<'a> StoredAddresses<'a> {
    /// Fails unless the keys are complete, since only then does a missing key mean that nobody has the address.
    pub async fn open(settings: &Settings, connection: &'a Connection) -> Result<Self> {
        let cluster_prefix = &settings.cluster_prefix;
        complete_revision(settings, connection, ADDRESSES).await?;
        let is_current = connection.get(cluster_prefix.status(ADDRESSES) + LIVE).await?.is_some()
            && connection.get(cluster_prefix.behind(ADDRESSES)).await?.is_none();
        Ok(Self { connection, prefix: cluster_prefix.objects(ADDRESSES), is_current })
    }

    pub async fn get(&self, address: IpAddr) -> Result<Option<Address>> {
        let key = format!("{}{address}", self.prefix);
        let stored = self.connection.get(key.clone()).await?;
        stored.map(|kv| decode(kv.value()).map_err(|why| anyhow!("{key} cannot be decoded: {why}"))).transpose()
    }
}
