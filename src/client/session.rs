//! Runs a follower in a background task, which leaves its updates in a mailbox for the reader.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, UNIX_EPOCH};

use tokio::task::JoinHandle;

use super::follower::{Mailbox, MemoryStore, Mirror, Saver, Update, follow};
use super::log::Log;
use super::scope::Scope;
use super::staleness::{Stale, Staleness};
use crate::etcd::Etcd;
use crate::keyspace::ClusterPrefix;

/// A reader that gave up on a busy etcd would only ask for the same work again, so its timeouts are long.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
const OPERATION_TIMEOUT: Duration = Duration::from_secs(120);

/// A source says where a reader gets its keys.
#[derive(Clone, Debug)]
pub struct Source {
    pub etcd: Etcd,
    /// If this is set, it takes the place of etcd.
    pub memory: Option<MemoryStore>,
    pub cluster_prefix: ClusterPrefix,
    pub log: Log,
}

impl Source {
    pub fn new(etcd: Etcd, cluster_prefix: ClusterPrefix) -> Self {
        let etcd = Etcd { dial_timeout: DIAL_TIMEOUT, operation_timeout: OPERATION_TIMEOUT, ..etcd };
        Self { etcd, memory: None, cluster_prefix, log: Log::Nothing }
    }
}

/// A session is the reader's handle on the background task. Dropping the session stops the task.
#[derive(Debug)]
pub struct Session {
    pub mailbox: Arc<Mailbox>,
    /// A store in memory needs no task.
    task: Option<JoinHandle<()>>,
    /// The state from a file is an update of its own, however soon etcd answers.
    restored: Option<Update>,
}

/// This tells the reader when the task has been dropped with its runtime.
struct StopNotice(Arc<Mailbox>);

impl Session {
    /// Starts the task. `scopes` must not be empty.
    pub fn start(source: Source, scopes: Vec<Scope>) -> Self {
        let mailbox = Arc::new(Mailbox::new(source.log, None));
        match source.memory {
            Some(memory) => {
                memory.add_reader(source.cluster_prefix, scopes, &mailbox);
                Self { mailbox, task: None, restored: None }
            }
            None => Self::spawn(source, Mirror::new(scopes), mailbox, None),
        }
    }

    /// Starts from the state in `file`, if that has one, and saves each later state there.
    pub fn start_from(file: &Path, source: Source, scopes: Vec<Scope>) -> Result<Self, String> {
        if source.memory.is_some() {
            return Ok(Self::start(source, scopes));
        }
        let mut mirror = Mirror::new(scopes);
        let (saver, restored) = Saver::open(file, &mut mirror, source.log)?;
        let mailbox = Arc::new(Mailbox::new(source.log, Some(saver)));
        if let Some(restored) = restored {
            let reason = Stale::Saved { age: restored.last_current.map(|time| time.elapsed().unwrap_or_default()) };
            let staleness = Some(Staleness { since: restored.last_current.unwrap_or(UNIX_EPOCH), ..reason.now() });
            let delta = std::mem::take(&mut mirror.delta);
            let revision = Some(mirror.revision);
            let current_until = restored.current_until;
            mailbox.post(Update { delta, revision, staleness, current_until, span: None }, None);
        }
        let restored = match mailbox.poll_update(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(update) => Some(update),
            Poll::Pending => None,
        };
        Ok(Self::spawn(source, mirror, mailbox, restored))
    }

    fn spawn(source: Source, mirror: Mirror, mailbox: Arc<Mailbox>, restored: Option<Update>) -> Self {
        let notice = StopNotice(mailbox.clone());
        let task = async move {
            let mailbox = &notice.0;
            let save = async {
                match &mailbox.saver {
                    Some(saver) => saver.run(source.log).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                never = follow(&source.etcd, &source.cluster_prefix, mirror, mailbox, fastrand::u64(..)) => match never {},
                never = save => match never {},
            }
        };
        Self { mailbox, task: Some(tokio::spawn(task)), restored }
    }

    /// Polls for everything that has happened since the last update.
    pub fn poll_update(&mut self, context: &mut Context) -> Poll<Update> {
        self.restored.take().map_or_else(|| self.mailbox.poll_update(context), Poll::Ready)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

impl Drop for StopNotice {
    fn drop(&mut self) {
        // This is not logged, because it also happens whenever a reader is dropped.
        let staleness = Some(Stale::Disconnected("the runtime has stopped".to_owned()).now());
        self.0.merge(Update { staleness, ..Update::default() }, None);
    }
}
