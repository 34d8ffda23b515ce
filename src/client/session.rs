//! Runs a follower in a background task, which does its I/O and leaves its updates in a mailbox for the reader.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::admission::Admission;
use super::follower::{Completion, Follower, Request, Update};
use super::scope::Scope;
use super::staleness::{Stale, Staleness};
use crate::etcd::{Connection, Error, Etcd, Watchers};
use crate::keyspace::{ClusterPrefix, is_dns_name};

const MAX_CLUSTERS_LISTED: usize = 20;

/// A session is the reader's handle on the background task. Dropping the session stops the task.
#[derive(Debug)]
pub struct Session {
    task: JoinHandle<()>,
    mailbox: SharedMailbox,
    revision: Option<i64>,
}

#[derive(Debug, Default)]
struct Mailbox {
    /// Updates are merged here, so a slow reader never blocks the task.
    update: Option<Update>,
    reader: Option<Waker>,
    has_stopped: bool,
    full_reads: u64,
}

#[derive(Clone, Debug, Default)]
struct SharedMailbox(Arc<Mutex<Mailbox>>);

impl SharedMailbox {
    fn lock(&self) -> MutexGuard<'_, Mailbox> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = self.lock();
        change(&mut mailbox);
        let reader = mailbox.reader.take();
        drop(mailbox);
        reader.into_iter().for_each(Waker::wake);
    }
}

impl Session {
    /// Starts the task. `scopes` must not be empty.
    pub fn start(etcd: Etcd, cluster_prefix: ClusterPrefix, scopes: Vec<Scope>) -> Self {
        let mailbox = SharedMailbox::default();
        let task = Task {
            etcd,
            cluster_prefix,
            probe: scopes[0].key_range.start().to_owned(),
            mailbox: mailbox.clone(),
            started: (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()),
            connection: None,
            watchers: None,
            admission: None,
        };
        Self { task: tokio::spawn(task.run(scopes)), mailbox, revision: None }
    }

    pub fn full_reads(&self) -> u64 {
        self.mailbox.lock().full_reads
    }

    /// Polls for everything that has happened since the last update.
    pub fn poll_update(&mut self, context: &mut Context) -> Poll<Update> {
        let mut mailbox = self.mailbox.lock();
        if let Some(update) = mailbox.update.take() {
            self.revision = update.revision;
            return Poll::Ready(update);
        }
        if std::mem::take(&mut mailbox.has_stopped) {
            let reason = Stale::Disconnected("the runtime has stopped".to_owned());
            let staleness = Some(Staleness { reason, prefix: None, since: SystemTime::now() });
            return Poll::Ready(Update { delta: Default::default(), revision: self.revision, staleness });
        }
        mailbox.reader = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Task {
    etcd: Etcd,
    cluster_prefix: ClusterPrefix,
    /// Test reads use this key. It is the start of the first scope, so the etcd role can read it.
    probe: String,
    mailbox: SharedMailbox,
    /// The start time is kept both on the monotonic clock and as the time since the Unix epoch.
    started: (Instant, Duration),
    connection: Option<Connection>,
    watchers: Option<Watchers>,
    /// The back-off is kept until the watchers are open, so that the wait before a read does not repeat the wait after
    /// connecting.
    admission: Option<Admission>,
}

impl Task {
    async fn run(mut self, scopes: Vec<Scope>) {
        let writers = scopes.iter().flat_map(|scope| &scope.writers);
        let lag_folders: BTreeSet<_> = writers.map(|(cluster_prefix, _)| cluster_prefix.behind("")).collect();
        let mut follower = Follower::new(scopes, self.now(), fastrand::u64(..));
        let mut request = Request::Connect(self.now());
        loop {
            let event = self.carry_out(request, &lag_folders).await.unwrap_or_else(Completion::Failed);
            let update;
            (request, update) = follower.step(self.now(), event);
            if let Some(mut update) = update {
                self.look_for_other_clusters(&mut update).await;
                self.mailbox.change(|mailbox| match &mut mailbox.update {
                    Some(earlier) => earlier.append(update),
                    None => mailbox.update = Some(update),
                });
            }
        }
    }

    fn now(&self) -> Duration {
        self.started.1 + self.started.0.elapsed()
    }

    fn instant(&self, time: Duration) -> Instant {
        self.started.0 + time.saturating_sub(self.started.1)
    }

    fn connection(&self) -> Result<&Connection, Error> {
        self.connection.as_ref().ok_or_else(|| Error::Unavailable("not connected".to_owned()))
    }

    async fn carry_out(&mut self, request: Request, lag_folders: &BTreeSet<String>) -> Result<Completion, Error> {
        match request {
            Request::Connect(time) => {
                self.watchers = None;
                self.connection = None;
                self.admission = None;
                sleep_until(self.instant(time)).await;
                self.connect(lag_folders).await
            }
            Request::Read(key_ranges, revision) => {
                let is_full_read = key_ranges.iter().any(|key_range| key_range.contains(self.probe.as_bytes()));
                if is_full_read {
                    self.wait_for_admission().await?;
                    self.mailbox.lock().full_reads += 1;
                }
                let (records, revision) = self.connection()?.read_key_ranges(&key_ranges, revision).await?;
                Ok(Completion::Read(records, revision))
            }
            Request::Ask(questions) => {
                let (answers, revision) = self.connection()?.ask(&questions).await?;
                Ok(Completion::Answered(answers, revision))
            }
            Request::Watch(cursors) => {
                self.watchers = None;
                self.admission = None;
                for (key_range, revision) in cursors {
                    match &mut self.watchers {
                        Some(watchers) => watchers.add(key_range, revision),
                        None => self.watchers = Some(Watchers::open(self.connection()?, &key_range, revision).await?),
                    }
                }
                Ok(Completion::Watching(self.watchers.as_ref().map(|watchers| watchers.route).unwrap_or_default()))
            }
            Request::Amend(cursors) => {
                self.watchers.iter_mut().for_each(|watchers| watchers.amend(&cursors));
                Ok(Completion::Received(None))
            }
            Request::Listen { until, request_progress } => {
                let until = self.instant(until);
                let next = async {
                    let Some(watchers) = &mut self.watchers else { return pending().await };
                    if request_progress {
                        watchers.request_progress();
                    }
                    watchers.next().await
                };
                Ok(Completion::Received(timeout_at(until, next).await.ok().transpose()?))
            }
        }
    }

    async fn connect(&mut self, lag_folders: &BTreeSet<String>) -> Result<Completion, Error> {
        self.connection = Some(self.etcd.connect(&self.probe).await?);
        self.wait_for_admission().await?;
        // An etcd role that was created for an older ksr does not cover the `behind` markers.
        let mut can_read_lag = true;
        for folder in lag_folders {
            match self.connection()?.count(folder).await {
                Err(Error::Denied) => can_read_lag = false,
                outcome => _ = outcome?,
            }
        }
        Ok(Completion::Connected { can_read_lag })
    }

    async fn wait_for_admission(&mut self) -> Result<(), Error> {
        loop {
            let asked = Instant::now();
            self.connection()?.get(self.probe.as_str()).await?;
            match self.admission.get_or_insert_with(|| Admission::new(fastrand::u64(..))).wait_after(asked.elapsed()) {
                Some(wait) => sleep(wait).await,
                None => return Ok(()),
            }
        }
    }

    /// Reports `UnknownCluster` if the reader has no state yet and etcd holds only other clusters' keys, because the
    /// cluster's name is then probably misspelt.
    async fn look_for_other_clusters(&self, update: &mut Update) {
        let staleness = update.staleness.as_mut().filter(|staleness| staleness.reason == Stale::Incomplete);
        let (None, Some(staleness), Some(connection)) = (update.revision, staleness, &self.connection) else { return };
        if connection.folders(self.cluster_prefix.path(), 1).await != Ok(Vec::new()) {
            return;
        }
        let mut clusters =
            connection.folders(self.cluster_prefix.siblings(), MAX_CLUSTERS_LISTED).await.unwrap_or_default();
        clusters.retain(|name| is_dns_name(name));
        if !clusters.is_empty() && !clusters.iter().any(|name| name == self.cluster_prefix.cluster()) {
            staleness.reason = Stale::UnknownCluster { prefix: self.cluster_prefix.path().to_owned(), clusters };
            staleness.prefix = None;
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.mailbox.change(|mailbox| mailbox.has_stopped = true);
    }
}
