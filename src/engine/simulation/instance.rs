//! Simulates one ksr process: a real engine, with stand-ins for the tasks that `run.rs` puts around it.

use std::rc::Rc;
use std::time::Duration;

use prometheus::{HistogramOpts, HistogramVec};

use super::cluster::Cluster;
use super::feed::Feed;
use super::store::{Election, Mirror, Store};
use crate::config::Encoding;
use crate::engine::ids::{FolderId, InputId};
use crate::engine::machine::{Action, Engine, Event, StoreEvent};
use crate::engine::options::Options;
use crate::engine::router::Router;
use crate::engine::term::Transaction;
use crate::etcd;
use crate::leader::{ElectionStatus, Error};
use crate::reflector::Reflector;
use crate::source::Failure;

pub struct Instance {
    /// This number distinguishes the process from earlier ones, whose leases may still be alive.
    pub process: u64,
    pub installation: usize,
    pub is_stopped: bool,
    pub engine: Engine,
    pub feeds: Vec<Feed>,
    /// The engine has yet to handle these events.
    pub inbox: Vec<Event>,
    pub session: Option<Session>,
    is_standby: bool,
}

pub struct Session {
    pub fence: u64,
    pub mirrors: Vec<(FolderId, String, Mirror)>,
    pub writes: Vec<InFlight>,
}

pub struct InFlight {
    pub installation: usize,
    pub fence: u64,
    pub transaction: Transaction,
    /// The outcome is known once etcd has handled the transaction.
    pub outcome: Option<Result<i64, Error>>,
}

pub fn engine(reflectors: &[Rc<Reflector>], name: &str) -> Engine {
    let commit_seconds = HistogramVec::new(HistogramOpts::new("h", "h").buckets(vec![1.0]), &["reflector"]).unwrap();
    let options = Options { instance: name.to_owned(), writes_per_second: None, commit_seconds };
    Engine::new(Router::new(reflectors, Encoding::Protobuf), options)
}

impl Instance {
    pub fn new(reflectors: &[Rc<Reflector>], installation: usize, process: u64) -> Self {
        let engine = engine(reflectors, &process.to_string());
        let feeds = engine.router.inputs.selections.iter().map(|each| Feed::new(each.clone(), process)).collect();
        Self {
            process,
            installation,
            is_stopped: false,
            engine,
            feeds,
            inbox: Vec::new(),
            session: None,
            is_standby: false,
        }
    }

    /// Lets the engine handle its inbox. If that ends its term, this returns the writes that were in flight.
    pub fn step(&mut self, now: Duration) -> Vec<InFlight> {
        let mut cut_off = Vec::new();
        for action in self.engine.step(now, std::mem::take(&mut self.inbox)) {
            match action {
                Action::Relist(input) => self.feeds[input].is_relist_wanted = true,
                Action::ReadAgain => self.read_again(),
                Action::Write(transaction) => {
                    let session = self.session.as_mut().expect("promise 6: it writes without having the lead");
                    let installation = self.installation;
                    session.writes.push(InFlight { installation, fence: session.fence, transaction, outcome: None });
                }
                Action::EndTerm(error) => cut_off = self.disconnect(error),
            }
        }
        cut_off
    }

    pub fn read_again(&mut self) {
        for (.., mirror) in self.session.iter_mut().flat_map(|session| &mut session.mirrors) {
            *mirror = Mirror::default();
        }
    }

    /// Returns the writes that were in flight, which may still land.
    pub fn disconnect(&mut self, error: Error) -> Vec<InFlight> {
        self.is_standby = false;
        self.inbox.retain(|event| !matches!(event, Event::Store(_)));
        self.inbox.push(Event::ElectionStatus(ElectionStatus::Disconnected(error)));
        self.session.take().map(|session| session.writes).unwrap_or_default()
    }

    /// Takes the lead unless another process has it. Returns whether the instance's role has changed.
    pub fn campaign(&mut self, store: &mut Store, election: &mut Election, now: Duration) -> bool {
        let endpoint = String::new();
        let status = match election.leader {
            _ if self.session.is_some() => return false,
            Some(other) if other != self.process => {
                if std::mem::replace(&mut self.is_standby, true) {
                    return false;
                }
                ElectionStatus::Standby { endpoint, leader: other.to_string(), leader_is_ksr: true }
            }
            _ => {
                election.leader = Some(self.process);
                election.fence += 1;
                store.commit([]);
                let folders = self.engine.router.folders().into_iter();
                let mirrors = folders.map(|(id, prefix)| (id, prefix, Mirror::default())).collect();
                self.session = Some(Session { fence: election.fence, mirrors, writes: Vec::new() });
                let progress =
                    store.progress(&self.engine.router.reconcilers[0].reflector.storage.cluster_prefix.all_progress());
                ElectionStatus::Leader { endpoint, progress, since_unix_ms: now.as_millis() as i64 }
            }
        };
        self.inbox.push(Event::ElectionStatus(status));
        true
    }

    /// Returns whether anything happened.
    pub fn receive_cluster(&mut self, input: usize, cluster: &Cluster, now: Duration) -> bool {
        let input = InputId(input % self.feeds.len());
        self.feeds[input].advance(cluster, now, &mut |event| self.inbox.push(Event::Cluster(input, event)))
    }

    /// Ends the request that an input has under way. With no failure, it ends only a watch.
    pub fn interrupt(&mut self, input: InputId, failure: Option<Failure>, now: Duration) {
        self.feeds[input].interrupt(failure, now, &mut |event| self.inbox.push(Event::Cluster(input, event)));
    }

    /// Returns whether the mirror had anything to report.
    pub fn receive_store(&mut self, mirror: usize, store: &Store) -> bool {
        let Some(session) = &mut self.session else { return false };
        let count = session.mirrors.len();
        let (id, prefix, mirror) = &mut session.mirrors[mirror % count];
        let Some(observation) = mirror.next(store, prefix) else { return false };
        self.inbox.push(Event::Store(StoreEvent::Observed(*id, observation)));
        true
    }
}

pub fn describe(event: &Event) -> String {
    use crate::source::Event::*;
    match event {
        Event::Cluster(input, InitApply(item) | Apply(item) | Delete(item)) => {
            format!("{input:?}:{}@{}", item.id(), item.version)
        }
        Event::Cluster(input, Init(version)) => format!("{input:?}:list@{version}"),
        Event::Cluster(input, InitDone) => format!("{input:?}:listed"),
        Event::Cluster(input, Failed(_)) => format!("{input:?}:failed"),
        Event::Cluster(input, _) => format!("{input:?}"),
        Event::ElectionStatus(ElectionStatus::Leader { .. }) => "lead".to_owned(),
        Event::ElectionStatus(_) => "no lead".to_owned(),
        Event::Store(StoreEvent::Observed(id, etcd::Observation::ReadFinished)) => format!("read {id:?}"),
        Event::Store(StoreEvent::Written(_, outcome)) => format!("{outcome:?}"),
        Event::Store(_) => "store".to_owned(),
        Event::Resync | Event::Backlogs(_) | Event::Tick => "tick".to_owned(),
    }
}
