//! Classifies etcd's errors by what the caller should do about them.

use std::time::Duration;

use tonic::Code;

use crate::text::error_chain;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A write that fails with this error may have been applied, or may still be applied later.
    #[error("{0}")]
    Unavailable(String),
    #[error("etcd has compacted the revision that was being read")]
    Compacted,
    #[error("etcd has not reached the revision that was being read, so it has been wiped or restored")]
    FutureRevision,
    #[error(
        "a transaction has more operations than etcd's --max-txn-ops allows; it must be at least 3, or 4 for the firewall"
    )]
    TooManyOperations,
    #[error("a request is larger than etcd's --max-request-bytes allows")]
    TooLarge,
    #[error("etcd's quota is full (NOSPACE): compact and defragment it, then run `etcdctl alarm disarm`")]
    NoSpace,
    #[error("etcd denies access: grant the etcd user's role these keys (`ksr grant` does that)")]
    Denied,
    #[error("etcd refused the login ({0}): check the etcd user and password")]
    Login(String),
    /// The request had no token, or its token has expired or is older than the last change to the roles.
    #[error("etcd wants a login ({0}): check the etcd user and password")]
    Token(String),
    #[error("{0}")]
    Files(String),
}

pub fn no_answer(waited: Duration) -> Error {
    Error::Unavailable(format!("no answer in {waited:?}"))
}

/// Returns the error for when not even the member's machine, or the name server, has answered.
pub fn out_of_reach(waited: Duration) -> Error {
    Error::Unavailable(format!("no answer from the network in {waited:?}"))
}

/// Treats keys that the etcd role may not read as absent.
pub fn unless_denied<T: Default>(outcome: Result<T, Error>) -> Result<T, Error> {
    match outcome {
        Err(Error::Denied) => Ok(T::default()),
        outcome => outcome,
    }
}

impl Error {
    /// Returns whether the member itself gave up on a request, and so is still there to be asked again.
    pub fn is_server_timeout(&self) -> bool {
        matches!(self, Self::Unavailable(why) if why.contains("request timed out") || why.contains("leader changed"))
    }

    /// Puts `context` before the reason why etcd is unavailable. Other errors stay as they are.
    pub fn with_context(self, context: &str) -> Self {
        if let Self::Unavailable(why) = self { Self::Unavailable(format!("{context}{why}")) } else { self }
    }

    /// Classifies an error by its text, because only the text distinguishes etcd's errors.
    pub(super) fn from_message(message: &str) -> Option<Self> {
        let has = |text| message.contains(text);
        Some(match () {
            () if has("has been compacted") => Self::Compacted,
            () if has("future revision") => Self::FutureRevision,
            () if has("too many operations") => Self::TooManyOperations,
            () if has("request is too large") || has("message larger than max") => Self::TooLarge,
            () if has("database space exceeded") => Self::NoSpace,
            () if has("permission denied") => Self::Denied,
            () if has("authentication failed") => Self::Login(message.to_owned()),
            () if has("user name is empty") || has("invalid auth token") || has("revision of auth store is old") => {
                Self::Token(message.to_owned())
            }
            () => return None,
        })
    }
}

impl From<etcd_client::Error> for Error {
    fn from(error: etcd_client::Error) -> Self {
        let status = match error {
            etcd_client::Error::GRpcStatus(status) => status,
            etcd_client::Error::TransportError(error) => return Self::Unavailable(error_chain(&error)),
            other => return Self::Unavailable(other.to_string()),
        };
        let why = match std::error::Error::source(&status) {
            Some(cause) => error_chain(cause),
            None if status.code() == Code::Unimplemented => "it is not an etcd v3".to_owned(),
            None => status.message().to_owned(),
        };
        Self::from_message(status.message()).unwrap_or(Self::Unavailable(why))
    }
}
