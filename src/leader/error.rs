//! Why a write fails, or a term ends or cannot begin.

use crate::etcd;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Etcd(#[from] etcd::Error),
    #[error("this instance's election key, or a record that its writes depend on, has changed")]
    NotLeader,
    /// Or the lead is lost, which is also noticed without a write.
    #[error("another reflector that shares the prefix wrote first")]
    Overtaken,
    #[error("{0}")]
    OtherCluster(String),
    #[error("this instance can follow nothing in the cluster, so it lets a standby lead")]
    Yielded,
}
