//! Follows keys in etcd, as `docs/protocol.md` describes.
//!
//! ```text
//! members.rs connects to a member, and replaces one that has become slow. On each connection:
//!   load.rs checks whether the store is the same, and reads it if it is not.
//!   stream.rs watches the keys, and gathers their changes into states.
//!   attempt.rs polls the member, and delivers each state to mailbox.rs.
//!     ├─ mirror.rs tracks the keys, with revisions.rs, links.rs and delta.rs.
//!     └─ markers.rs and liveness.rs say whether the keys are complete and current.
//! saver.rs keeps the last state in state_file.rs, and restore.rs starts from it.
//! memory.rs stands in for all the above in an agent's tests.
//! ```

mod attempt;
mod delta;
mod links;
mod liveness;
mod load;
mod mailbox;
mod markers;
mod members;
mod memory;
mod mirror;
#[cfg(test)]
mod model;
mod node_names;
mod restore;
mod revisions;
mod saver;
mod state_file;
mod stream;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use attempt::Attempt;
pub use delta::Edit;
pub use mailbox::{Mailbox, Status, Update};
use members::Members;
pub use memory::MemoryStore;
pub use mirror::Mirror;
pub use saver::Saver;

use crate::etcd::Store;
use crate::keyspace::ClusterPrefix;

/// Follows the mirror's scopes for ever, and posts each new state to the mailbox. The same `seed` produces the same waits.
///
/// Every recovery takes the same path, which is a new attempt on a new connection.
pub async fn follow(
    store: &impl Store,
    cluster_prefix: &ClusterPrefix,
    mut mirror: Mirror,
    mailbox: &Mailbox,
    seed: u64,
) -> Infallible {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut members = Members::new(store, &mirror, mailbox, seed);
    let attempts = async {
        let mut member = members.connect().await;
        loop {
            let run = async {
                let mut attempt = Attempt::new(&member, &members.confirmed, &mut mirror, mailbox, random.fork());
                attempt.start(store).await?;
                attempt.load_unless_same(cluster_prefix).await?;
                attempt.check_node_names(cluster_prefix).await?;
                attempt.watch().await
            };
            member = tokio::select! {
                biased;
                outcome = run => members.reconnect(member, outcome.err()).await,
                other = members.replace_when_slow(&member) => other,
            };
            mailbox.count_reconnect();
        }
    };
    tokio::select! {
        biased;
        never = attempts => never,
        never = mailbox.report_lateness() => never,
    }
}
