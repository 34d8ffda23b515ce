//! Stays connected to etcd, takes part in the election, and reports whether this instance is the leader.

use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::compaction::Compaction;
use super::election::{Candidacy, Candidate, ElectionResult};
use super::error::Error;
use super::fence::Leadership;
use super::identity::{IdentityGuard, IdentityRecords};
use crate::config::Settings;
use crate::etcd::{self, Connection, Etcd};
use crate::retry::Retry;
use crate::source::UNKNOWN_VERSION;
use crate::text::unix_millis;

/// A connection that lasts this long counts as healthy, and resets the back-off.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);
/// A leader that has followed nothing in the cluster for this many lease TTLs resigns, if a standby can do better.
const YIELD_AFTER_LEASES: u32 = 3;
const MEMBER_CHECK_PERIOD: Duration = Duration::from_secs(5);
const RECHECK_PERIOD: Duration = Duration::from_secs(1);

/// Describes this instance's current role in the election.
pub enum ElectionStatus {
    /// Nothing may be written, and everything that was known about etcd's contents may be out of date.
    Disconnected(Error),
    /// The keys belong to another cluster, or might belong to one, so this instance stays out of the election.
    Barred { endpoint: String, reason: String },
    /// Another candidate leads, and this instance waits for it.
    Standby { endpoint: String, leader: String, leader_is_ksr: bool },
    /// This instance leads. `progress` maps each progress prefix to the highest resource version that is recorded
    /// under it.
    Leader { endpoint: String, progress: HashMap<String, u64>, since_unix_ms: i64 },
}

/// Holds the handles that are sent with [`ElectionStatus::Leader`].
pub struct TermHandle {
    pub leadership: Rc<Leadership>,
    /// Sending an error here ends this term. The campaign then starts again on a new connection.
    pub end_term: oneshot::Sender<Error>,
}

pub struct Campaign {
    etcd: Etcd,
    candidate: Candidate,
    guard: IdentityGuard,
    election_updates: mpsc::UnboundedSender<(ElectionStatus, Option<TermHandle>)>,
    connection: Option<Connection>,
    compaction: Option<Compaction>,
    reclaims_space: bool,
    /// The value is true while the engine follows at least one input from the cluster.
    is_following: watch::Receiver<bool>,
}

impl Campaign {
    pub fn new(
        settings: &Settings,
        candidate: Candidate,
        guard: IdentityGuard,
        is_following: watch::Receiver<bool>,
    ) -> (Self, mpsc::UnboundedReceiver<(ElectionStatus, Option<TermHandle>)>) {
        let (election_updates, receiver) = mpsc::unbounded_channel();
        let campaign = Self {
            etcd: settings.etcd.clone(),
            candidate,
            guard,
            election_updates,
            connection: None,
            compaction: settings.auto_compact.map(Compaction::every),
            reclaims_space: settings.reclaims_space,
            is_following,
        };
        (campaign, receiver)
    }

    pub async fn run(&mut self) -> Infallible {
        let mut fast_retry = Retry::new(Duration::from_millis(10), Duration::from_millis(400));
        let mut slow_retry = Retry::new(Duration::from_secs(1), Duration::from_secs(10));
        loop {
            let started = Instant::now();
            let Err(error) = self.session().await;
            let connection = self.connection.take();
            if connection.is_some() && started.elapsed() >= HEALTHY_AFTER {
                fast_retry.reset();
                slow_retry.reset();
            }
            // Other errors need an operator to fix them. They are retried slowly, because each new connection may make
            // etcd check a password, which is costly.
            let is_etcd_transient = matches!(error, Error::Etcd(etcd::Error::Unavailable(_) | etcd::Error::Compacted));
            let is_transient = is_etcd_transient || matches!(error, Error::NotLeader | Error::OtherCluster(_));
            self.notify(ElectionStatus::Disconnected(error.clone()), None);
            if let (Error::Etcd(etcd::Error::NoSpace) | Error::Yielded, Some(connection)) = (&error, connection) {
                // Resigning revokes the lease. A full etcd rejects transactions, so this is the only way left to remove
                // the `live` markers.
                let _ = self.candidate.resign(&connection).await;
                if self.reclaims_space && error != Error::Yielded {
                    match connection.reclaim_space(self.candidate.cluster_prefixes[0].election()).await {
                        Ok(()) => tracing::warn!("etcd's quota was full, so ksr has dropped its history"),
                        Err(error) => tracing::warn!(reason = %error, "cannot free etcd's space"),
                    }
                }
            }
            sleep(if is_transient { fast_retry.next() } else { slow_retry.next() }).await;
        }
    }

    /// Revokes the lease, so that a standby can lead at once. If etcd does not answer, the lease expires instead.
    pub async fn resign(mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = timeout(RESIGN_TIMEOUT, self.candidate.resign(&connection)).await;
        }
    }

    async fn session(&mut self) -> Result<Infallible, Error> {
        let probe = self.candidate.cluster_prefixes[0].election();
        let connection = self.etcd.connect(&probe).await?;
        self.connection = Some(connection.clone());
        let outcome = async {
            self.wait_until_admitted(&connection).await?;
            let renewer = self.candidate.enter(&connection).await?;
            tokio::select! {
                outcome = renewer.run() => outcome,
                outcome = check_member(&connection, &probe) => outcome,
                outcome = self.campaign(&connection) => outcome,
            }
        };
        outcome.await.map_err(|error| match error {
            Error::Etcd(error) => error.with_context(&format!("lost etcd at {}: ", connection.endpoint)).into(),
            other => other,
        })
    }

    /// Stays out of the election for as long as the identity records forbid this instance to lead.
    async fn wait_until_admitted(&mut self, connection: &Connection) -> Result<(), Error> {
        while let Some(reason) = self.guard.refusal(&self.guard.read(connection).await?) {
            self.candidate.resign(connection).await?;
            self.notify(ElectionStatus::Barred { endpoint: connection.endpoint.to_string(), reason }, None);
            sleep(RECHECK_PERIOD).await;
        }
        Ok(())
    }

    async fn campaign(&mut self, connection: &Connection) -> Result<Infallible, Error> {
        let leadership = self.stand_by(connection).await?;
        let records = self.guard.record(&leadership).await?;
        let progress = self.progress(connection).await?;
        let (end_term, given_up) = oneshot::channel();
        let endpoint = connection.endpoint.to_string();
        let since_unix_ms = unix_millis(SystemTime::now());
        let lead = TermHandle { leadership: leadership.clone(), end_term };
        self.notify(ElectionStatus::Leader { endpoint, progress, since_unix_ms }, Some(lead));
        let compact = async {
            let Some(compaction) = &mut self.compaction else { return std::future::pending().await };
            compaction.run(connection, self.candidate.cluster_prefixes[0].election()).await
        };
        tokio::select! {
            error = leadership.lost() => Err(error),
            error = given_up => Err(error.unwrap_or(Error::NotLeader)),
            outcome = keep_identity_recorded(&self.guard, &leadership, records) => outcome,
            outcome = yield_when_unable(&self.candidate, connection, &self.is_following) => outcome,
            never = compact => Ok(never),
        }
    }

    /// Waits as a standby until this instance wins the election.
    async fn stand_by(&mut self, connection: &Connection) -> Result<Rc<Leadership>, Error> {
        loop {
            let is_following = *self.is_following.borrow_and_update();
            let (key, revision) = match self.candidate.find_leader(connection, is_following).await? {
                ElectionResult::Won(leadership) => return Ok(leadership),
                ElectionResult::Waiting(key, revision) => (key, revision),
            };
            let records = self.guard.check(connection).await?;
            let endpoint = connection.endpoint.to_string();
            let leader_is_ksr = Candidacy::of(&key).is_some();
            self.notify(ElectionStatus::Standby { endpoint, leader: Candidacy::name(&key), leader_is_ksr }, None);
            tokio::select! {
                outcome = self.candidate.changed(connection, revision) => outcome?,
                outcome = records.changed(connection) => outcome?,
                Ok(()) = self.is_following.changed() => {}
            }
        }
    }

    async fn progress(&self, connection: &Connection) -> Result<HashMap<String, u64>, Error> {
        let mut highest = HashMap::new();
        for cluster_prefix in &self.candidate.cluster_prefixes {
            for kv in connection.read_all(&cluster_prefix.all_progress()).await?.0 {
                let key = String::from_utf8_lossy(kv.key());
                let prefix = key.trim_end_matches(|char| char != '/').to_owned();
                let version = kv.value_str().ok().and_then(|text| text.parse().ok()).unwrap_or(UNKNOWN_VERSION);
                highest.entry(prefix).and_modify(|known: &mut u64| *known = version.max(*known)).or_insert(version);
            }
        }
        Ok(highest)
    }

    fn notify(&self, status: ElectionStatus, lead: Option<TermHandle>) {
        // The receiver is dropped only when this campaign is about to be dropped too, so a failed send is harmless.
        let _ = self.election_updates.send((status, lead));
    }
}

/// Fails once the member is too far behind to answer a linearizable read. Such a member still renews leases, and its
/// watches would show a standby too late that the leader has gone.
async fn check_member(connection: &Connection, probe: &str) -> Result<Infallible, Error> {
    loop {
        sleep(MEMBER_CHECK_PERIOD).await;
        // One slow answer may only mean that etcd is busy, or is electing a leader.
        if connection.get(probe).await.is_err() {
            connection.get(probe).await?;
        }
    }
}

async fn keep_identity_recorded(
    guard: &IdentityGuard,
    leadership: &Leadership,
    mut records: IdentityRecords,
) -> Result<Infallible, Error> {
    loop {
        records.changed(&leadership.connection).await?;
        records = guard.record(leadership).await?;
    }
}

/// Fails with [`Error::Yielded`] once this leader has followed nothing for too long and a standby can do better.
///
/// The fault may affect only this instance, if it lies in the instance's network route, credentials or permissions.
async fn yield_when_unable(
    candidate: &Candidate,
    connection: &Connection,
    is_following: &watch::Receiver<bool>,
) -> Result<Infallible, Error> {
    let mut last_following = Instant::now();
    loop {
        sleep(RECHECK_PERIOD).await;
        if *is_following.borrow() {
            last_following = Instant::now();
        } else if last_following.elapsed() >= candidate.ttl * YIELD_AFTER_LEASES
            && candidate.has_capable_standby(connection).await?
        {
            return Err(Error::Yielded);
        }
    }
}
