//! Defines the reasons why a write fails, or why a term as the leader ends or cannot begin.

use crate::etcd;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Etcd(#[from] etcd::Error),
    #[error("this instance's election key, or a record that its writes depend on, has changed")]
    NotLeader,
    /// A transaction with conditions on shared keys failed. The cause may also be lost leadership, but the watch on the
    /// election keys detects that separately.
    #[error("another reflector that shares the prefix wrote first")]
    Conflict,
    #[error("{0}")]
    OtherCluster(String),
    #[error("this instance can follow nothing in the cluster, so it lets a standby lead")]
    Yielded,
}
