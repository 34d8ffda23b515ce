//! Keeps a connection to etcd and a place in the election, and says what this instance may do.

use std::cell::Cell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::compaction::Compaction;
use super::election::{Candidacy, Candidate, Outcome};
use super::error::Error;
use super::fence::Leadership;
use crate::etcd::{self, Connection, Etcd};
use crate::retry::Retry;

/// A connection that lasts this long was healthy, and the back-off starts again.
const STEADY: Duration = Duration::from_secs(2);
const RESIGN_PATIENCE: Duration = Duration::from_secs(1);
/// For how many lease times a leader may be cut off from the cluster while a standby waits.
const CUT_OFF_LEASES: u32 = 3;

pub enum Role {
    /// Nothing may be written, and nothing known about the store still holds.
    Disconnected(Error),
    Standby {
        endpoint: String,
        leader: String,
        leader_is_ksr: bool,
    },
    Leader {
        leadership: Rc<Leadership>,
        /// The highest resource version under each reflector's progress prefix.
        progress: HashMap<String, u64>,
        /// Ends this term, and starts another on a new connection.
        give_up: oneshot::Sender<Error>,
    },
}

pub struct Campaign {
    etcd: Etcd,
    candidate: Candidate,
    roles: mpsc::UnboundedSender<Role>,
    connection: Option<Connection>,
    compaction: Option<Compaction>,
    /// Set by the engine while the API server cannot be reached.
    pub cut_off: Rc<Cell<bool>>,
}

impl Campaign {
    pub fn new(
        etcd: Etcd,
        candidate: Candidate,
        compact_every: Option<Duration>,
    ) -> (Self, mpsc::UnboundedReceiver<Role>) {
        let (roles, receiver) = mpsc::unbounded_channel();
        let compaction = compact_every.map(Compaction::every);
        (Self { etcd, candidate, roles, connection: None, compaction, cut_off: Rc::default() }, receiver)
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
            let passing =
                matches!(error, Error::Etcd(etcd::Error::Unavailable(_) | etcd::Error::Compacted) | Error::NotLeader);
            self.tell(Role::Disconnected(error.clone()));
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
            let _ = timeout(RESIGN_PATIENCE, self.candidate.resign(&connection)).await;
        }
    }

    async fn session(&mut self) -> Result<Infallible, Error> {
        let connection = self.etcd.connect(&self.candidate.homes[0].election()).await?;
        self.connection = Some(connection.clone());
        let outcome = async {
            let heartbeat = self.candidate.enter(&connection).await?;
            tokio::select! {
                error = heartbeat.run() => Err(error),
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

    async fn campaign(&mut self, connection: &Connection) -> Result<Infallible, Error> {
        let leadership = loop {
            match self.candidate.count(connection).await? {
                Outcome::Won(leadership) => break leadership,
                Outcome::Behind(key, revision) => {
                    let (leader, leader_is_ksr) = (Candidacy::name(&key), Candidacy::of(&key).is_some());
                    self.tell(Role::Standby { endpoint: connection.endpoint.to_string(), leader, leader_is_ksr });
                    self.candidate.changed(connection, revision).await?;
                }
            }
        };
        let (progress, (give_up, given_up)) = (self.progress(connection).await?, oneshot::channel());
        self.tell(Role::Leader { leadership: leadership.clone(), progress, give_up });
        let step_aside = wait_to_step_aside(&self.candidate, connection, &self.cut_off);
        let compact = async {
            match &mut self.compaction {
                Some(compaction) => compaction.run(connection).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            error = leadership.lost() => Err(error),
            error = given_up => Err(error.unwrap_or(Error::NotLeader)),
            outcome = step_aside => outcome,
            never = compact => Ok(never),
        }
    }

    async fn progress(&self, connection: &Connection) -> Result<HashMap<String, u64>, Error> {
        let mut highest = HashMap::new();
        for home in &self.candidate.homes {
            for kv in connection.read_all(&home.all_progress()).await?.0 {
                let key = String::from_utf8_lossy(kv.key());
                let prefix = key.trim_end_matches(|char| char != '/').to_owned();
                // Not knowing is as good as being behind.
                let version = kv.value_str().ok().and_then(|text| text.parse().ok()).unwrap_or(u64::MAX);
                highest.entry(prefix).and_modify(|known: &mut u64| *known = version.max(*known)).or_insert(version);
            }
        }
        Ok(highest)
    }

    fn tell(&self, role: Role) {
        // The receiver goes only when the program ends.
        let _ = self.roles.send(role);
    }
}

/// The trouble may be this instance's alone: its route, or its credentials.
async fn wait_to_step_aside(
    candidate: &Candidate,
    connection: &Connection,
    cut_off: &Cell<bool>,
) -> Result<Infallible, Error> {
    let mut last_in_touch = Instant::now();
    loop {
        sleep(Duration::from_secs(1)).await;
        if !cut_off.get() {
            last_in_touch = Instant::now();
        } else if last_in_touch.elapsed() >= candidate.ttl * CUT_OFF_LEASES && candidate.has_standby(connection).await?
        {
            return Err(Error::Yielded);
        }
    }
}
