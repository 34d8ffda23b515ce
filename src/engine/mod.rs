//! Joins the stages on one thread. Whatever happens updates a side of a ledger, and then the
//! difference drains: start-up, resync and recovery have no code of their own.
//!
//! ```text
//! feeds.rs ──events──▶ reflection.rs (ledger, markers.rs, owners.rs) ◀──reads, writes──▶ term.rs ──▶ etcd
//!                            └──▶ report.rs ──▶ Status
//! ```

mod feeds;
mod journal;
mod markers;
mod owners;
mod reflection;
mod report;
mod term;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use feeds::Feeds;
pub use journal::Journal;
use prometheus::HistogramVec;
pub use reflection::Reflection;
use term::Term;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use crate::config::Settings;
use crate::leader::{Campaign, Candidate, Error, Role};
use crate::reflector::{self, Reflector};
use crate::source::Api;
use crate::status::{Link, State, Status};
use crate::text::unix_millis;

/// For what is due by the clock: retries, the snapshot, the heartbeat. No change waits for it.
const TICK: Duration = Duration::from_millis(250);
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);

/// The engine's side of what it shares with the admin port.
pub struct Controls {
    /// The latest snapshot and when it was taken.
    pub status: watch::Sender<(Status, Instant)>,
    pub resync: Arc<Notify>,
    pub commit_seconds: HistogramVec,
}

struct Engine<'a> {
    settings: &'a Settings,
    controls: Controls,
    api: Rc<Api>,
    identity: String,
    started: (Instant, i64),
    reflections: Vec<Reflection>,
    feeds: Feeds,
    term: Option<Term>,
    etcd: Link,
    cut_off: Rc<Cell<bool>>,
    /// Who leads, while it is another.
    rival: Option<Rival>,
    journal: Journal,
    published_states: Vec<State>,
}

struct Rival {
    name: String,
    is_ksr: bool,
}

/// Reflects until `stop`, then flushes and resigns. A panic in any task ends the program.
pub async fn run(settings: &Settings, reflectors: Vec<Reflector>, api: Api, controls: Controls, stop: impl Future) {
    let identity = format!("{}/{}", gethostname::gethostname().to_string_lossy(), std::process::id());
    let prefixes = reflectors.iter().map(|reflector| reflector.prefix.clone()).collect();
    let candidate = Candidate::new(reflector::homes(&reflectors), identity.clone(), prefixes, settings.lease);
    let (mut campaign, mut roles) = Campaign::new(settings.etcd.clone(), candidate, settings.auto_compact);

    let api = Rc::new(api);
    let endpoints: Vec<_> = settings.etcd.endpoints.iter().map(ToString::to_string).collect();
    let mut engine = Engine {
        settings,
        controls,
        identity,
        started: (Instant::now(), unix_millis(SystemTime::now())),
        feeds: Feeds::start(&api, &reflectors),
        api,
        reflections: reflectors.into_iter().map(|reflector| Reflection::new(reflector, settings.encoding)).collect(),
        term: None,
        etcd: Link { address: endpoints.join(", "), ..Link::default() },
        cut_off: campaign.cut_off.clone(),
        rival: None,
        journal: Journal::default(),
        published_states: Vec::new(),
    };
    let work = async {
        tokio::select! {
            () = engine.work(&mut roles, |_| false) => {}
            _ = stop => {}
        }
        tracing::info!("stopping");
        engine.feeds.stop();
        let flushed = |engine: &Engine| engine.feeds.is_empty() && !engine.reflections.iter().any(Reflection::is_busy);
        let _ = timeout(FLUSH_PATIENCE, engine.work(&mut roles, flushed)).await;
    };
    tokio::select! {
        () = work => {}
        never = campaign.run() => match never {},
    }
    drop(engine);
    campaign.resign().await;
}

impl Engine<'_> {
    async fn work(&mut self, roles: &mut mpsc::UnboundedReceiver<Role>, done: impl Fn(&Self) -> bool) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !done(self) {
            let mut ticked = false;
            tokio::select! {
                Some(role) = roles.recv() => self.assume(role),
                news = Term::news(&mut self.term) => {
                    self.advance();
                    if let Some(term) = &mut self.term
                        && let Err(error) = term.take_in(news, &mut self.reflections, &mut self.journal)
                    {
                        self.end_term(error);
                    }
                }
                () = self.feeds.wait() => self.take_events(),
                () = self.controls.resync.notified() => self.resync(),
                _ = ticks.tick() => ticked = true,
            }
            if ticked {
                self.tick();
            }
            if let Some(term) = &mut self.term {
                term.write(&mut self.reflections);
            }
            if ticked || !self.states().eq(self.published_states.iter().copied()) {
                self.publish();
            }
        }
    }

    fn advance(&mut self) {
        let now = self.started.0.elapsed();
        self.reflections.iter_mut().for_each(|reflection| reflection.advance(now));
    }

    fn take_events(&mut self) {
        self.advance();
        self.feeds.deliver(&mut self.reflections, &mut self.journal);
    }

    fn tick(&mut self) {
        self.advance();
        self.cut_off.set(self.api_server().error.is_some());
        for (index, reflection) in self.reflections.iter_mut().enumerate() {
            reflection.review(&mut self.journal);
            for part in reflection.parts_to_relist() {
                self.feeds.relist(index, part);
            }
        }
        if self.term.as_ref().is_some_and(Term::report_is_due) {
            let reports = self.reports();
            self.term.iter_mut().for_each(|term| term.report(&reports));
        }
    }

    fn resync(&mut self) {
        tracing::info!("resyncing on request");
        self.feeds.relist_all();
        self.term.iter().for_each(Term::read_again);
    }

    fn assume(&mut self, role: Role) {
        // A list that was asked for before the lead was won must not count as one from after.
        self.take_events();
        match role {
            Role::Disconnected(error) => {
                self.end_term(error.clone());
                self.journal.etcd_failed(&error.to_string());
                (self.etcd.connected, self.etcd.error) = (false, Some(error.to_string()));
            }
            Role::Standby { endpoint, leader, leader_is_ksr } => {
                if self.rival.as_ref().is_none_or(|rival| rival.name != leader) {
                    tracing::info!(leader, "standing by");
                }
                self.rival = Some(Rival { name: leader, is_ksr: leader_is_ksr });
                self.connected(endpoint);
            }
            Role::Leader { leadership, progress, give_up } => {
                self.connected(leadership.connection.endpoint.to_string());
                tracing::info!(etcd = self.etcd.address, "leading");
                let predecessor = self.rival.take();
                for reflection in &mut self.reflections {
                    let recorded = progress.get(&reflection.reflector.progress_prefix()).copied().unwrap_or(0);
                    // Another program records nothing, and may have been ahead.
                    let unknown = predecessor.as_ref().is_some_and(|rival| !rival.is_ksr);
                    reflection.ledger.inherit(if unknown { u64::MAX } else { recorded });
                    if predecessor.is_some() {
                        reflection.ledger.restart_waits();
                    }
                }
                self.term = Some(Term::start(self, leadership, give_up));
            }
        }
        self.publish();
    }

    fn connected(&mut self, address: String) {
        self.journal.etcd_recovered();
        self.etcd = Link { connected: true, address, error: None };
    }

    fn end_term(&mut self, error: Error) {
        if let Some(term) = self.term.take() {
            self.etcd.connected = false;
            term.end(error);
            self.reflections.iter_mut().for_each(Reflection::forget_store);
        }
    }
}
