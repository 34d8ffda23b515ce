//! The engine is a state machine: each step takes events and returns actions. It has no I/O and no clock.

use std::time::Duration;

use super::ids::{FolderId, InputId, ReflectorId};
use super::markers::LeaderInfo;
use super::options::Options;
use super::reconciler::Reconciler;
use super::router::Router;
use super::term::{LaneId, Term, Transaction};
use crate::etcd::{self, Observation};
use crate::leader::{ElectionStatus, Error, PrefixAccess};
use crate::source::{self, Input, UNKNOWN_VERSION};

/// [`Event::Tick`] is due this often. No ordinary change waits for it.
pub const TICK: Duration = Duration::from_millis(250);

pub enum Event {
    Cluster(InputId, source::Event),
    ElectionStatus(ElectionStatus),
    /// The event must come from the connection of the current term, and never from an earlier term.
    Store(StoreEvent),
    Resync,
    /// Each of these inputs has changes on their way to the engine, which have waited for up to this long.
    Backlogs(Vec<(InputId, Duration)>),
    Tick,
}

pub enum StoreEvent {
    Observed(FolderId, Observation),
    CannotRead(FolderId, etcd::Error),
    Written(LaneId, Result<i64, Error>),
    PrefixAccess(ReflectorId, PrefixAccess),
    Failed(Error),
}

pub enum Action {
    /// Make the input list again.
    Relist(InputId),
    /// Read every folder again.
    ReadAgain,
    Write(Transaction),
    /// Close the term's connection, and campaign again.
    EndTerm(Error),
}

pub(super) enum Role {
    /// etcd cannot be used. The text says why, if that is known yet.
    Disconnected(Option<String>),
    /// The instance stays out of the election, because the keys may belong to another cluster.
    Barred(String),
    Standby,
    Leader(Term),
}

/// The other instance that was most recently seen to lead.
pub(super) struct OtherLeader {
    pub name: String,
    is_ksr: bool,
}

pub struct Engine {
    pub(super) options: Options,
    pub(super) router: Router,
    pub(super) role: Role,
    pub(super) other_leader: Option<OtherLeader>,
    /// This is the etcd member that was used last.
    pub(super) endpoint: Option<String>,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(router: Router, options: Options) -> Self {
        let role = Role::Disconnected(None);
        Self { options, router, role, other_leader: None, endpoint: None, actions: Vec::new() }
    }

    /// Handles the events that have arrived by `now`, and returns what the caller must do.
    pub fn step(&mut self, now: Duration, events: impl IntoIterator<Item = Event>) -> Vec<Action> {
        self.router.advance(now);
        events.into_iter().for_each(|event| self.handle(event));
        self.router.set_limits(if let Role::Leader(term) = &self.role { Some(term.limits) } else { None });
        self.router.review();
        self.router.log_failures();
        if let Role::Leader(term) = &mut self.role {
            self.router.reconcilers.iter_mut().for_each(|reconciler| reconciler.update_markers(&term.leader));
            self.actions.extend(term.start_writes(&mut self.router).into_iter().map(Action::Write));
        }
        self.actions.extend(self.router.relists.drain(..).map(Action::Relist));
        std::mem::take(&mut self.actions)
    }

    pub fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leader(_))
    }

    pub fn follows_anything(&self) -> bool {
        self.router.inputs.states.iter().any(Input::is_following)
    }

    /// Returns whether the engine has left work for its next step, which must then come even if no event does.
    pub fn has_unfinished_work(&self) -> bool {
        self.router.has_unfinished_work()
    }

    /// Returns whether any reflector has keys to write, and may write them.
    pub fn is_busy(&self) -> bool {
        self.router.reconcilers.iter().any(Reconciler::is_busy)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Cluster(input, event) => self.router.receive(input, &event),
            Event::ElectionStatus(status) => self.set_election_status(status),
            Event::Store(event) => {
                if let Err(error) = self.handle_store_event(event) {
                    self.set_role(Role::Disconnected(None));
                    self.actions.push(Action::EndTerm(error));
                }
            }
            Event::Resync => {
                tracing::info!("resyncing on request");
                self.router.relists.extend(self.router.inputs.ids());
                self.actions.push(Action::ReadAgain);
            }
            Event::Backlogs(backlogs) => self.router.set_backlogs(&backlogs),
            Event::Tick => self.router.tick(self.is_leading()),
        }
    }

    /// An error ends the term.
    fn handle_store_event(&mut self, event: StoreEvent) -> Result<(), Error> {
        let Role::Leader(term) = &mut self.role else { return Ok(()) };
        match event {
            StoreEvent::Observed(id, observation) => self.router.observe(id, &observation),
            StoreEvent::CannotRead(id, error) => {
                let reconciler = &mut self.router.reconcilers[id.reflector];
                reconciler.counters.read_errors += 1;
                if error != etcd::Error::Denied {
                    return Err(error.into());
                }
                let prefix = reconciler.folders().find(|(folder, _)| *folder == id.folder).map(|(_, prefix)| prefix);
                reconciler.store.read_errors[id.folder as usize] =
                    prefix.map(|prefix| format!("reading {prefix}: {error}"));
            }
            StoreEvent::Written(lane, outcome) => term.written(lane, outcome, &mut self.router)?,
            StoreEvent::PrefixAccess(id, access) => self.router.reconcilers[id].store.access = access,
            StoreEvent::Failed(error) => return Err(error),
        }
        Ok(())
    }

    fn set_election_status(&mut self, status: ElectionStatus) {
        let journal = &mut self.router.journal;
        match status {
            ElectionStatus::Disconnected(error) => {
                journal.etcd_failed(&error.to_string());
                self.set_role(Role::Disconnected(Some(error.to_string())));
            }
            ElectionStatus::Barred { endpoint, reason } => {
                journal.etcd_failed(&reason);
                self.endpoint = Some(endpoint);
                self.set_role(Role::Barred(reason));
            }
            ElectionStatus::Standby { endpoint, leader, leader_is_ksr } => {
                journal.etcd_recovered();
                if self.other_leader.as_ref().is_none_or(|other_leader| other_leader.name != leader) {
                    tracing::info!(leader, "standing by");
                }
                self.endpoint = Some(endpoint);
                self.other_leader = Some(OtherLeader { name: leader, is_ksr: leader_is_ksr });
                self.set_role(Role::Standby);
            }
            ElectionStatus::Leader { endpoint, progress, since_unix_ms } => {
                journal.etcd_recovered();
                tracing::info!(etcd = endpoint, "leading");
                self.endpoint = Some(endpoint);
                match self.other_leader {
                    // Another program, such as contiv-ksr, records no progress, so it may have been ahead of every input.
                    Some(OtherLeader { is_ksr: false, .. }) => self.router.inherit(|_| UNKNOWN_VERSION),
                    _ => self.router.inherit(|prefix| progress.get(prefix).copied().unwrap_or(0)),
                }
                if self.other_leader.take().is_some() {
                    self.router.reconcilers.iter_mut().for_each(|reconciler| reconciler.objects.restart_waits());
                }
                let leader = LeaderInfo { name: self.options.instance.clone(), since_unix_ms };
                self.set_role(Role::Leader(Term::new(&self.router, leader, &self.options)));
            }
        }
    }

    fn set_role(&mut self, role: Role) {
        if let Role::Leader(_) = std::mem::replace(&mut self.role, role) {
            self.router.reconcilers.iter_mut().for_each(Reconciler::forget_store);
        }
    }
}
