//! The rule by which reflectors share a prefix, with no word between them but what is in etcd.
//!
//! Each keeps its owner records in one common folder, as `<key>//<cluster>,<entry>,<object>`. A record is
//! a bid for the key, and the first in that order wins. A bid is written before its key, and only the
//! winner writes the key. A bid is removed when its key is gone, or has a successor to take it over. Each of
//! these writes carries its conditions into the transaction, so none acts on an old view of the folder.

use crate::etcd::Condition;
use crate::keyspace::{ClusterPrefix, owner_record, split_owner_record};

/// One of the reflectors that share a prefix.
#[derive(Clone)]
pub struct Sharer {
    pub prefix: String,
    pub folder: String,
    /// `<cluster>,<entry>,`. A comma sorts before all that a name can hold.
    pub signature: String,
    entry: String,
}

/// The best bid for a key that another sharer has made.
#[derive(Clone, Copy)]
pub struct Rival<'a> {
    record: &'a [u8],
    signature: &'a [u8],
    pub outranks: bool,
}

/// The name of a record in the common folder, taken apart.
pub struct Record<'a> {
    /// The key that it bids for. `None` for the record of a sharer's presence.
    pub key: Option<&'a str>,
    pub cluster: &'a str,
    pub entry: &'a str,
}

impl<'a> Record<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (key, owner) = match name.strip_prefix('/') {
            Some(owner) => (None, owner),
            None => split_owner_record(name).map(|(key, owner)| (Some(key), owner))?,
        };
        let (cluster, rest) = owner.split_once(',')?;
        Some(Self { key, cluster, entry: rest.split_once(',')?.0 })
    }
}

impl Sharer {
    pub fn new(cluster_prefix: &ClusterPrefix, entry: &str, prefix: &str) -> Self {
        let signature = format!("{},{entry},", cluster_prefix.cluster());
        Self { prefix: prefix.to_owned(), folder: cluster_prefix.shared(prefix), signature, entry: entry.to_owned() }
    }

    /// It lies within the prefix, and overlaps no other sharer's.
    pub fn elected_prefix(&self) -> String {
        format!("{}/{}/", self.prefix, self.entry)
    }

    /// The record, under a lease, which says that it can take over a key at once.
    pub fn presence(&self) -> Vec<u8> {
        presence(self.signature.as_bytes())
    }

    /// How the names of its own bids for a key start.
    pub fn own_claims(&self, key: &str) -> String {
        owner_record(key, &self.signature)
    }

    /// `claims` are all the records for the key, in order.
    pub fn rival<'a>(&self, key: &str, mut claims: impl Iterator<Item = &'a [u8]>) -> Option<Rival<'a>> {
        let own = self.own_claims(key);
        let record = claims.find(|record| !record.starts_with(own.as_bytes()))?;
        let owner = &record[own.len() - self.signature.len()..];
        let length = owner.split_inclusive(|byte| *byte == b',').take(2).map(<[u8]>::len).sum();
        Some(Rival { record, signature: &owner[..length], outranks: record < own.as_bytes() })
    }

    pub fn is_not_outranked(&self, key: &str) -> Condition {
        Condition::NoneBetween(self.path(owner_record(key, "").as_bytes()), self.path(self.own_claims(key).as_bytes()))
    }

    pub fn has_record(&self, record: &[u8]) -> Condition {
        Condition::Exists(self.path(record))
    }

    pub fn has_successor(&self, successor: Rival) -> Vec<Condition> {
        let is_present = (!successor.outranks).then(|| self.has_record(&presence(successor.signature)));
        [self.has_record(successor.record)].into_iter().chain(is_present).collect()
    }

    fn path(&self, record: &[u8]) -> Vec<u8> {
        [self.folder.as_bytes(), record].concat()
    }
}

impl Rival<'_> {
    /// Whether the key may be left to it. One that is next in line but away would leave it stale.
    pub fn is_successor(&self, has_record: impl Fn(&[u8]) -> bool) -> bool {
        self.outranks || has_record(&presence(self.signature))
    }

    pub fn describe(&self) -> String {
        let signature = String::from_utf8_lossy(self.signature);
        let (cluster, entry) = signature.trim_end_matches(',').split_once(',').unwrap_or(("", &signature));
        format!("custom/{entry} of cluster {cluster}")
    }
}

/// No key starts with a slash, so this is nobody's bid.
fn presence(signature: &[u8]) -> Vec<u8> {
    [b"/", signature].concat()
}
