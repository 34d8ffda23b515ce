//! All that speaks to etcd. Connecting and reading are shared with the agent client.
//!
//! ```text
//! monitor.rs ──▶ connection.rs ──▶ election.rs ──▶ Leadership: mirror.rs reads, write.rs writes
//! ```

mod connection;
#[cfg(feature = "reflector")]
mod election;
mod error;
#[cfg(feature = "reflector")]
mod inspect;
#[cfg(feature = "reflector")]
mod mirror;
#[cfg(feature = "reflector")]
mod monitor;
#[cfg(feature = "reflector")]
mod node_cleanup;
mod read;
pub mod tls;
#[cfg(feature = "reflector")]
mod write;

#[cfg(feature = "reflector")]
pub use connection::Endpoint;
pub use connection::{Connection, Etcd, Password};
pub use error::Error;
pub use read::{Watch, changes};
#[cfg(feature = "reflector")]
pub use {
    election::{Candidate, Home, Vote, candidates},
    inspect::Span,
    mirror::{Sighting, mirror},
    monitor::{Monitor, Role},
    node_cleanup::{CONTIV_ROOT, clean_up_nodes},
    write::{Leadership, Operation},
};
