//! Finds the prefix claims of every ksr installation in one etcd, as far as the etcd role may read them.

use super::election::is_wanted;
use crate::etcd::{Connection, Error, range_end, unless_denied};
use crate::keyspace::{ClusterPrefix, RESERVED, SHARED, marker, overlap};
use crate::sharing::Sharer;

const PAGE_KEYS: i64 = 2000;
/// The search for other roots stops after this many keys that lie outside every cluster prefix.
const MAX_FOREIGN_KEYS: usize = 100_000;

/// Describes a custom reflector's record in etcd that it owns a prefix.
pub struct PrefixClaim {
    pub cluster_prefix: ClusterPrefix,
    /// This is the reflector's name, such as `custom/widgets`.
    pub reflector: String,
    pub prefix: String,
    pub sharer: Option<Sharer>,
    pub revision: i64,
}

impl PrefixClaim {
    /// Returns the prefix that the owner's instance asks for in the election.
    pub fn elected_prefix(&self) -> String {
        self.sharer.as_ref().map_or_else(|| self.prefix.clone(), Sharer::elected_prefix)
    }

    /// Returns true if an instance that wants the prefix is a candidate in the election of the claim's cluster prefix.
    /// If the etcd role may not read that election, the owner is assumed to be running.
    pub async fn has_live_owner(&self, connection: &Connection) -> Result<bool, Error> {
        match is_wanted(connection, &self.cluster_prefix, &self.elected_prefix()).await {
            Err(Error::Denied) => Ok(true),
            outcome => outcome,
        }
    }
}

/// Returns the claims that overlap `prefix`, oldest first.
pub async fn overlapping(
    connection: &Connection,
    own: &ClusterPrefix,
    prefix: &str,
) -> Result<Vec<PrefixClaim>, Error> {
    let mut cluster_prefixes = vec![own.clone()];
    for folder in [own.siblings(), "/"] {
        cluster_prefixes.extend(unless_denied(cluster_prefixes_under(connection, folder).await)?);
    }
    cluster_prefixes.sort();
    cluster_prefixes.dedup();
    let mut claims = Vec::new();
    for cluster_prefix in cluster_prefixes {
        claims.extend(unless_denied(claims_of(connection, &cluster_prefix).await)?);
    }
    claims.retain(|claim| overlap(&claim.prefix, prefix));
    claims.sort_by_key(|claim| claim.revision);
    Ok(claims)
}

pub async fn claims_of(connection: &Connection, cluster_prefix: &ClusterPrefix) -> Result<Vec<PrefixClaim>, Error> {
    let mut claims = Vec::new();
    for kv in connection.read_all(&cluster_prefix.custom_status()).await?.0 {
        if let (Some((entry, name)), Ok(prefix)) =
            (kv.key_str().ok().and_then(|key| cluster_prefix.claimant(key)), kv.value_str())
            && prefix.ends_with('/')
        {
            claims.push(PrefixClaim {
                cluster_prefix: cluster_prefix.clone(),
                reflector: format!("custom/{entry}"),
                prefix: prefix.to_owned(),
                sharer: (name == marker::SHARED_CLAIM).then(|| Sharer::new(cluster_prefix, entry, prefix)),
                revision: kv.mod_revision(),
            });
        }
    }
    Ok(claims)
}

/// Returns the cluster prefixes under `folder`. It reads keys in order, and skips the rest of each cluster prefix that
/// it finds.
async fn cluster_prefixes_under(connection: &Connection, folder: &str) -> Result<Vec<ClusterPrefix>, Error> {
    let mut cluster_prefixes = Vec::new();
    let mut foreign_keys = 0;
    let mut next = folder.as_bytes().to_vec();
    let end = range_end(folder);
    while next < end && foreign_keys < MAX_FOREIGN_KEYS {
        let page = connection.keys_between(&next, &end, PAGE_KEYS).await?;
        if page.is_empty() {
            break;
        }
        for key in page {
            if key < next {
                continue;
            }
            let text = String::from_utf8_lossy(&key);
            if let Some(cluster_prefix) = ClusterPrefix::of_key(&text) {
                next = range_end(cluster_prefix.path());
                cluster_prefixes.push(cluster_prefix);
            } else if let Some((root, _)) = text.split_once(&format!("/v1/{SHARED}")) {
                next = range_end(&format!("{root}/v1/{SHARED}"));
            } else if let Some(reserved) = RESERVED.iter().find(|reserved| text.starts_with(*reserved)) {
                next = range_end(reserved);
            } else {
                next = [&key[..], b"\0"].concat();
                foreign_keys += 1;
            }
        }
    }
    if foreign_keys >= MAX_FOREIGN_KEYS {
        tracing::info!(folder, "etcd has too many other keys to search it all for the claims of other roots");
    }
    Ok(cluster_prefixes)
}
