//! Reads single keys of the `addresses` reflector, for `ksr whois` and `ksr reach`.

use std::net::IpAddr;

use anyhow::Result;

use super::freshness::warn_undecodable;
use super::store::complete_revision;
use crate::client::decode_address;
use crate::config::Settings;
use crate::etcd::Connection;
use crate::keyspace::ADDRESSES;
use crate::keyspace::marker::LIVE;
use crate::messages::v1::Address;
use crate::messages::v1::address::Kind;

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

    /// A value that cannot be decoded counts as contested, as it does for an agent.
    pub async fn get(&self, address: IpAddr) -> Result<Option<Address>> {
        let key = format!("{}{address}", self.prefix);
        let Some(stored) = self.connection.get(key.clone()).await? else { return Ok(None) };
        Ok(Some(decode_address(stored.value()).unwrap_or_else(|reason| {
            warn_undecodable(&key, &reason);
            Address { kind: Kind::Contested.into(), ..Address::default() }
        })))
    }
}
