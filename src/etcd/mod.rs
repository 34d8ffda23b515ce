//! Speaks to etcd: the connection, its login, paged reads and watches. It knows nothing of Kubernetes.

mod connection;
mod endpoint;
mod error;
mod inspect;
mod login;
mod mirror;
mod premise;
mod query;
mod read;
mod span;
mod watchers;

pub use connection::{Connection, Etcd};
pub use endpoint::Endpoint;
#[cfg(test)]
pub use error::out_of_reach;
pub use error::{Error, no_answer};
pub use login::Password;
#[cfg(test)]
pub use mirror::Observed;
pub use mirror::{Observation, mirror, read};
pub use premise::Premise;
pub use query::{Question, Record, checksum};
pub use span::{Span, range_end};
pub use watchers::{Notice, Route, Watchers};
