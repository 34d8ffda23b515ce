//! Defines the conditions that must hold for a transaction to take effect.

use etcd_client::{Compare, CompareOp};

#[derive(Clone, Debug)]
pub enum Condition {
    Exists(Vec<u8>),
    Absent(Vec<u8>),
    /// No key exists from the first key up to, but not including, the second key.
    NoneBetween(Vec<u8>, Vec<u8>),
    /// No key under the prefix was created after this revision.
    NoneNewer(String, i64),
}

impl Condition {
    /// etcd requires a comparison to hold for every key in its range. If the range has no keys, etcd compares with
    /// zeros.
    pub fn compare(&self) -> Compare {
        let created = |key: &[u8], relation, revision| Compare::create_revision(key, relation, revision);
        match self {
            Self::Exists(key) => created(key, CompareOp::Greater, 0),
            Self::Absent(key) => created(key, CompareOp::Equal, 0),
            Self::NoneBetween(start, end) => created(start, CompareOp::Equal, 0).with_range(&end[..]),
            Self::NoneNewer(prefix, last) => created(prefix.as_bytes(), CompareOp::Less, last + 1).with_prefix(),
        }
    }
}
