//! Sends writes to etcd. Each transaction also checks that this instance is still the leader.

use etcd_client::{Compare, CompareOp, DeleteOptions, PutOptions, TxnOp};

use super::error::Error;
use crate::etcd::{Condition, Connection};

pub enum Operation {
    Put(Vec<u8>, Vec<u8>),
    /// The key is attached to this instance's lease, so etcd deletes it when the lease ends.
    PutLeased(Vec<u8>, Vec<u8>),
    Delete(Vec<u8>),
    DeletePrefix(Vec<u8>),
}

/// States that a key was last written at this revision. A revision of 0 means that the key does not exist.
#[derive(Clone, PartialEq)]
pub struct KeyRevision {
    pub key: String,
    pub revision: i64,
}

/// Represents the right to write on one connection.
///
/// The fence is the revision at which the election keys were last written, and every transaction compares it. The keys
/// are written again on every new connection. So a write that timed out on an earlier connection can never be committed
/// after a later write, and neither can a write from a former leader.
pub struct Leadership {
    pub connection: Connection,
    pub lease: i64,
    pub(super) keys: Vec<String>,
    pub(super) fence: i64,
}

impl Leadership {
    /// Returns the revision at which the operations took effect.
    pub async fn write(&self, operations: impl IntoIterator<Item = Operation>) -> Result<i64, Error> {
        self.write_if(None, &[], operations).await
    }

    /// Writes only if the fence, the `claim` and the `conditions` all hold. Otherwise it fails with
    /// [`Error::NotLeader`] if `conditions` is empty, and with [`Error::Conflict`] if it is not.
    pub async fn write_if(
        &self,
        claim: Option<&KeyRevision>,
        conditions: &[Condition],
        operations: impl IntoIterator<Item = Operation>,
    ) -> Result<i64, Error> {
        let fence =
            self.keys.iter().map(|key| (key, self.fence)).chain(claim.map(|claim| (&claim.key, claim.revision)));
        let fence = fence.map(|(key, revision)| Compare::mod_revision(key.as_str(), CompareOp::Equal, revision));
        let operations = operations.into_iter().map(|operation| match operation {
            Operation::Put(key, value) => TxnOp::put(key, value, None),
            Operation::PutLeased(key, value) => TxnOp::put(key, value, Some(PutOptions::new().with_lease(self.lease))),
            Operation::Delete(key) => TxnOp::delete(key, None),
            Operation::DeletePrefix(prefix) => TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix())),
        });
        let compares = fence.chain(conditions.iter().map(Condition::compare));
        let refusal = if conditions.is_empty() { Error::NotLeader } else { Error::Conflict };
        self.connection.commit(compares.collect(), operations.collect()).await?.ok_or(refusal)
    }
}
