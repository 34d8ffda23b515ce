//! Defines how several reflectors share one prefix. They coordinate only through what they store in etcd.
//!
//! Each of these reflectors, called a sharer, keeps its owner records in one common folder. A record is named
//! `<key>//<cluster>,<entry>,<object>`, where the entry is the custom reflector's name. The rules are:
//!
//! - A record is a claim on its key, and the claim whose name sorts first wins.
//! - A sharer writes its claim before the key, and only the winner writes the key.
//! - A sharer removes its claim once the key is deleted, or once a successor can take the key over.
//!
//! Each of these writes carries its conditions in its transaction, so no write acts on a stale view of the folder.

use crate::etcd::Condition;
use crate::keyspace::{ClusterPrefix, owner_record, split_owner_record};

/// A `Sharer` identifies one of the reflectors that share a prefix.
#[derive(Clone)]
pub struct Sharer {
    pub prefix: String,
    pub folder: String,
    /// The signature is `<cluster>,<entry>,`. A comma sorts before every character that a name can contain.
    pub signature: String,
    entry: String,
}

/// A `Rival` is the highest-ranking claim that another sharer has made on a key.
#[derive(Clone, Copy)]
pub struct Rival<'a> {
    record: &'a [u8],
    signature: &'a [u8],
    /// This is true if the rival's claim sorts before this sharer's claims, and so wins.
    pub outranks: bool,
}

/// A `RecordName` holds the parts of the name of a record in the common folder.
pub struct RecordName<'a> {
    /// This is the key that the record claims. It is `None` for a sharer's presence record.
    pub key: Option<&'a str>,
    pub cluster: &'a str,
    pub entry: &'a str,
}

impl<'a> RecordName<'a> {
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

    /// Returns the prefix that this sharer asks for in the leader election. That prefix lies within the shared prefix,
    /// and does not overlap the elected prefix of any other entry.
    pub fn elected_prefix(&self) -> String {
        format!("{}/{}/", self.prefix, self.entry)
    }

    /// Returns the name of this sharer's presence record. The record is held under a lease, and says that the sharer
    /// can take over a key at once.
    pub fn presence(&self) -> Vec<u8> {
        presence(self.signature.as_bytes())
    }

    /// Returns the prefix of the names of this sharer's claims on `key`.
    pub fn own_claims(&self, key: &str) -> String {
        owner_record(key, &self.signature)
    }

    /// Returns the first claim on `key` by another sharer. `claims` must yield all the records for the key, in order.
    pub fn rival<'a>(&self, key: &str, mut claims: impl Iterator<Item = &'a [u8]>) -> Option<Rival<'a>> {
        let own = self.own_claims(key);
        let record = claims.find(|record| !record.starts_with(own.as_bytes()))?;
        let owner = &record[own.len() - self.signature.len()..];
        let length = owner.split_inclusive(|byte| *byte == b',').take(2).map(<[u8]>::len).sum();
        Some(Rival { record, signature: &owner[..length], outranks: record < own.as_bytes() })
    }

    /// Returns the condition that no other sharer's claim on `key` sorts before this sharer's claims.
    pub fn is_not_outranked(&self, key: &str) -> Condition {
        Condition::NoneBetween(self.path(owner_record(key, "").as_bytes()), self.path(self.own_claims(key).as_bytes()))
    }

    pub fn has_record(&self, record: &[u8]) -> Condition {
        Condition::Exists(self.path(record))
    }

    /// Returns the conditions that `successor` still claims the key, and is present unless it outranks this sharer.
    pub fn has_successor(&self, successor: Rival) -> Vec<Condition> {
        let is_present = (!successor.outranks).then(|| self.has_record(&presence(successor.signature)));
        [self.has_record(successor.record)].into_iter().chain(is_present).collect()
    }

    fn path(&self, record: &[u8]) -> Vec<u8> {
        [self.folder.as_bytes(), record].concat()
    }
}

impl Rival<'_> {
    /// Returns whether the key may be left to this rival. A rival that is next in line must be present, because an
    /// absent rival would leave the key's value stale.
    pub fn is_successor(&self, has_record: impl Fn(&[u8]) -> bool) -> bool {
        self.outranks || has_record(&presence(self.signature))
    }

    pub fn describe(&self) -> String {
        let signature = String::from_utf8_lossy(self.signature);
        let (cluster, entry) = signature.trim_end_matches(',').split_once(',').unwrap_or(("", &signature));
        format!("custom/{entry} of cluster {cluster}")
    }
}

/// Returns the name of a presence record. No key starts with a slash, so the name cannot be mistaken for a claim.
fn presence(signature: &[u8]) -> Vec<u8> {
    [b"/", signature].concat()
}
