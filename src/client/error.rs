//! The client's error type.

/// This error reports a setting that cannot work. A problem with etcd is reported as [`Stale`](super::Stale) instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);
