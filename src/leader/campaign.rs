//! Keeps a connection to etcd and a place in the election, and says what this instance may do.

use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::compaction::Compaction;
use super::election::{Candidacy, Candidate, Outcome};
use super::error::Error;
use super::fence::Leadership;
use super::identity::{Guard, Records};
use crate::etcd::{self, Connection, Etcd};
use crate::retry::Retry;
use crate::source::UNKNOWN_VERSION;
use crate::text::unix_millis;

/// A connection that lasts this long was healthy, and the back-off starts again.
const STEADY: Duration = Duration::from_secs(2);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);
/// For how many lease times a leader may follow nothing while a standby could.
const YIELD_AFTER_LEASES: u32 = 3;
const RECHECK_PERIOD: Duration = Duration::from_secs(1);

pub enum Standing {
    /// Nothing may be written, and nothing known about the store still holds.
    Disconnected(Error),
    /// The keys belong to another cluster, or may, so this instance stays out of the election.
    Barred {
        endpoint: String,
        reason: String,
    },
    Standby {
        endpoint: String,
        leader: String,
        leader_is_ksr: bool,
    },
    Leader {
        endpoint: String,
        /// The highest resource version under each progress prefix.
        progress: HashMap<String, u64>,
        since_unix_ms: i64,
    },
}

/// What comes with [`Standing::Leader`].
pub struct Lead {
    pub leadership: Rc<Leadership>,
    /// Ends this term, and starts another on a new connection.
    pub give_up: oneshot::Sender<Error>,
}

pub struct Campaign {
    etcd: Etcd,
    candidate: Candidate,
    guard: Guard,
    standings: mpsc::UnboundedSender<(Standing, Option<Lead>)>,
    connection: Option<Connection>,
    compaction: Option<Compaction>,
    /// Whether the engine follows anything in the cluster.
    is_following: watch::Receiver<bool>,
}

impl Campaign {
    pub fn new(
        etcd: Etcd,
        candidate: Candidate,
        guard: Guard,
        compact_every: Option<Duration>,
        is_following: watch::Receiver<bool>,
    ) -> (Self, mpsc::UnboundedReceiver<(Standing, Option<Lead>)>) {
        let (standings, receiver) = mpsc::unbounded_channel();
        let compaction = compact_every.map(Compaction::every);
        (Self { etcd, candidate, guard, standings, connection: None, compaction, is_following }, receiver)
    }

    pub async fn run(&mut self) -> Infallible {
        let mut quick = Retry::new(Duration::from_millis(10), Duration::from_millis(400));
        let mut slow = Retry::new(Duration::from_secs(1), Duration::from_secs(10));
        loop {
            let started = Instant::now();
            let Err(error) = self.session().await;
            let connection = self.connection.take();
            if connection.is_some() && started.elapsed() >= STEADY {
                quick.reset();
                slow.reset();
            }
            // The rest need an operator, and checking a password is costly for etcd.
            let passing = matches!(
                error,
                Error::Etcd(etcd::Error::Unavailable(_) | etcd::Error::Compacted)
                    | Error::NotLeader
                    | Error::OtherCluster(_)
            );
            self.notify(Standing::Disconnected(error.clone()), None);
            if let (Error::Etcd(etcd::Error::NoSpace) | Error::Yielded, Some(connection)) = (error, connection) {
                // A full etcd takes no transaction, so this is the way left to withdraw the live markers.
                let _ = self.candidate.resign(&connection).await;
            }
            sleep(if passing { quick.next() } else { slow.next() }).await;
        }
    }

    /// Lets a standby lead at once. If etcd does not answer, the lease runs out instead.
    pub async fn resign(mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = timeout(RESIGN_TIMEOUT, self.candidate.resign(&connection)).await;
        }
    }

    async fn session(&mut self) -> Result<Infallible, Error> {
        let connection = self.etcd.connect(&self.candidate.cluster_prefixes[0].election()).await?;
        self.connection = Some(connection.clone());
        let outcome = async {
            self.wait_until_admitted(&connection).await?;
            let heartbeat = self.candidate.enter(&connection).await?;
            tokio::select! {
                outcome = heartbeat.run() => outcome,
                outcome = self.campaign(&connection) => outcome,
            }
        };
        outcome.await.map_err(|error| match error {
            Error::Etcd(etcd::Error::Unavailable(why)) => {
                etcd::Error::Unavailable(format!("lost etcd at {}: {why}", connection.endpoint)).into()
            }
            other => other,
        })
    }

    async fn wait_until_admitted(&mut self, connection: &Connection) -> Result<(), Error> {
        while let Some(reason) = self.guard.objection(&self.guard.read(connection).await?) {
            self.candidate.resign(connection).await?;
            self.notify(Standing::Barred { endpoint: connection.endpoint.to_string(), reason }, None);
            sleep(RECHECK_PERIOD).await;
        }
        Ok(())
    }

    async fn campaign(&mut self, connection: &Connection) -> Result<Infallible, Error> {
        let leadership = self.stand_by(connection).await?;
        let records = self.guard.record(&leadership).await?;
        let (progress, (give_up, given_up)) = (self.progress(connection).await?, oneshot::channel());
        let (endpoint, since_unix_ms) = (connection.endpoint.to_string(), unix_millis(SystemTime::now()));
        let lead = Lead { leadership: leadership.clone(), give_up };
        self.notify(Standing::Leader { endpoint, progress, since_unix_ms }, Some(lead));
        let compact = async {
            match &mut self.compaction {
                Some(compaction) => compaction.run(connection, self.candidate.cluster_prefixes[0].election()).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            error = leadership.lost() => Err(error),
            error = given_up => Err(error.unwrap_or(Error::NotLeader)),
            outcome = keep_identity_recorded(&self.guard, &leadership, records) => outcome,
            outcome = yield_when_unable(&self.candidate, connection, &self.is_following) => outcome,
            never = compact => Ok(never),
        }
    }

    /// Until this instance has won.
    async fn stand_by(&mut self, connection: &Connection) -> Result<Rc<Leadership>, Error> {
        loop {
            let is_following = *self.is_following.borrow_and_update();
            let (key, revision) = match self.candidate.find_leader(connection, is_following).await? {
                Outcome::Won(leadership) => return Ok(leadership),
                Outcome::Behind(key, revision) => (key, revision),
            };
            let records = self.guard.check(connection).await?;
            let (leader, leader_is_ksr) = (Candidacy::name(&key), Candidacy::of(&key).is_some());
            self.notify(Standing::Standby { endpoint: connection.endpoint.to_string(), leader, leader_is_ksr }, None);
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

    fn notify(&self, standing: Standing, lead: Option<Lead>) {
        // The receiver goes only when this campaign is about to.
        let _ = self.standings.send((standing, lead));
    }
}

async fn keep_identity_recorded(
    guard: &Guard,
    leadership: &Leadership,
    mut records: Records,
) -> Result<Infallible, Error> {
    loop {
        records.changed(&leadership.connection).await?;
        records = guard.record(leadership).await?;
    }
}

/// The trouble may be this instance's alone: its route, its credentials or its permissions.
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
            && candidate.has_able_standby(connection).await?
        {
            return Err(Error::Yielded);
        }
    }
}
