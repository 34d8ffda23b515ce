//! Talks to etcd: this module has the connection, the login, paged reads and watches. It knows nothing about
//! Kubernetes.

mod condition;
mod connection;
mod endpoint;
mod error;
mod inspect;
mod key_range;
mod login;
mod mirror;
mod query;
mod read;
mod reader;
mod record;
mod roles;
mod space;
mod watchers;

pub use condition::Condition;
pub use connection::{Connection, Etcd};
pub use endpoint::Endpoint;
pub use error::{Error, no_answer, unless_denied};
pub use key_range::{KeyRange, range_end};
pub use login::Password;
#[cfg(test)]
pub use mirror::Observed;
pub use mirror::{Observation, mirror, read};
pub use reader::{Answer, Consistency, Detail, Member, Notice, Query, Route, Store, Stream};
pub use record::Record;
pub use roles::{Access, Permission};
