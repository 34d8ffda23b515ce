//! The client's one error.

/// A setting that cannot work. Trouble with etcd is not an error: it comes as [`Stale`](super::Stale).
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);
