//! The client's error type.

/// This error reports a setting that cannot work, or a failure to list the clusters. A view reports a problem with etcd as
/// [`Stale`](super::Stale) instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);
