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
        match self {
            Self::Exists(key) => Compare::create_revision(&key[..], CompareOp::Greater, 0),
            Self::Absent(key) => Compare::create_revision(&key[..], CompareOp::Equal, 0),
            Self::NoneBetween(start, end) => {
                Compare::create_revision(&start[..], CompareOp::Equal, 0).with_range(&end[..])
            }
            Self::NoneNewer(prefix, revision) => {
                Compare::create_revision(prefix.as_str(), CompareOp::Less, revision + 1).with_prefix()
            }
        }
    }
}
