//! Runs a follower in a background task, which leaves its updates in a mailbox for the reader.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::JoinHandle;

use super::follower::{Mailbox, Update, follow};
use super::scope::Scope;
use super::staleness::Stale;
use crate::etcd::Etcd;
use crate::keyspace::ClusterPrefix;

/// A reader that gave up on a busy etcd would only ask for the same work again, so its timeouts are long.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
const OPERATION_TIMEOUT: Duration = Duration::from_secs(120);

/// A session is the reader's handle on the background task. Dropping the session stops the task.
#[derive(Debug)]
pub struct Session {
    task: JoinHandle<()>,
    mailbox: Arc<Mailbox>,
}

/// This tells the reader when the task has been dropped with its runtime.
struct StopNotice(Arc<Mailbox>);

impl Session {
    /// Starts the task. `scopes` must not be empty.
    pub fn start(etcd: Etcd, cluster_prefix: ClusterPrefix, scopes: Vec<Scope>) -> Self {
        let etcd = Etcd { dial_timeout: DIAL_TIMEOUT, operation_timeout: OPERATION_TIMEOUT, ..etcd };
        let mailbox = Arc::new(Mailbox::new());
        let notice = StopNotice(mailbox.clone());
        let task = async move { match follow(&etcd, &cluster_prefix, scopes, &notice.0, fastrand::u64(..)).await {} };
        Self { task: tokio::spawn(task), mailbox }
    }

    pub fn full_reads(&self) -> u64 {
        self.mailbox.full_reads()
    }

    /// Polls for everything that has happened since the last update.
    pub fn poll_update(&mut self, context: &mut Context) -> Poll<Update> {
        self.mailbox.poll_update(context)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Drop for StopNotice {
    fn drop(&mut self) {
        self.0.report(Stale::Disconnected("the runtime has stopped".to_owned()).now());
    }
}
