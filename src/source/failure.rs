//! Defines the ways in which a request to the API server can fail.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("cannot reach the API server at {address}: {why}")]
    Unreachable { address: String, why: String },
    /// The kubeconfig, or a file or plugin that it names, cannot be used.
    #[error("{0}")]
    Credentials(String),
    #[error("the API server answered {code}: {message}")]
    Status { code: u16, message: String, retry_after: Option<Duration> },
    #[error("forbidden to {verb} {resource} {place}: grant it with RBAC (`ksr check` prints the rule)")]
    Forbidden { verb: &'static str, resource: String, place: String },
    #[error("the API server's reply is malformed: {0}")]
    Malformed(String),
    #[error("the API server has gone back to an earlier state")]
    Rewound,
    #[error("the API server is now that of another cluster")]
    OtherCluster,
    #[error("the cluster does not serve {0}")]
    NotServed(String),
    #[error("{0}")]
    Setup(String),
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        if let Self::Status { code, .. } = self { Some(*code) } else { None }
    }

    /// Returns whether every request would fail, and not only the requests for one resource.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Credentials(_) | Self::Status { code: 401, .. })
    }

    /// Returns whether the resource version of a watch or a page is too old, which is routine.
    pub fn is_expiry(&self) -> bool {
        self.code() == Some(410)
    }
}

pub fn malformed(error: impl ToString) -> Failure {
    Failure::Malformed(error.to_string())
}
