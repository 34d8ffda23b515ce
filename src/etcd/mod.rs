//! Speaks to etcd: the connection, its login, paged reads and watches. It knows nothing of Kubernetes.

mod connection;
mod error;
mod inspect;
mod mirror;
mod read;

pub use connection::{Connection, Endpoint, Etcd, Password, no_answer};
pub use error::Error;
pub use inspect::Span;
#[cfg(test)]
pub use mirror::Observed;
pub use mirror::{Observation, mirror, read};
pub use read::{Watch, changes, range_end};
