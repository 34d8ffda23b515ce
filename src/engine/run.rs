//! Runs the engine's event loop, which waits for events, passes them to the engine, and carries out its actions.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prometheus::HistogramVec;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, timeout};

use super::feeds::Feeds;
use super::ids::ReflectorId;
use super::machine::{Action, Engine, Event, Options, TICK};
use super::report::ProcessInfo;
use super::router::Router;
use super::session::Session;
use crate::config::Settings;
use crate::leader::{Campaign, Candidate, Claimant, ElectionStatus, IdentityGuard, TermHandle};
use crate::reflector::{Reflector, cluster_prefixes};
use crate::source::{Api, Identity, Source};
use crate::status::{State, Status};
use crate::text::unix_millis;

/// ksr starts over at most this often, in case the API server's address alternates between two clusters.
const SHORTEST_RUN: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// The engine's ends of the channels that it shares with the admin port.
pub struct Controls {
    /// This holds the latest snapshot, and the time at which it was taken.
    pub status: watch::Sender<(Status, Instant)>,
    pub resync: Arc<Notify>,
    pub commit_seconds: HistogramVec,
}

/// The state that lasts as long as the process.
struct Process<'a> {
    settings: &'a Settings,
    reflectors: &'a [Rc<Reflector>],
    api: Rc<Api>,
    controls: Controls,
    instance: String,
    started_unix_ms: i64,
}

/// The state that lasts as long as the API server belongs to the same cluster.
struct Loop<'a> {
    process: &'a Process<'a>,
    engine: Engine,
    epoch: Instant,
    ticks: Interval,
    feeds: Feeds,
    election_updates: mpsc::UnboundedReceiver<(ElectionStatus, Option<TermHandle>)>,
    is_following: watch::Sender<bool>,
    claimants: Vec<(ReflectorId, Rc<Claimant>)>,
    session: Option<Session>,
    published_states: Vec<State>,
    /// This term has logged that it is in sync.
    has_synced: bool,
}

/// Reflects until `stop` completes, then writes what is pending and resigns. A panic in any task ends the program.
pub async fn run(settings: &Settings, reflectors: &[Rc<Reflector>], api: Api, controls: Controls, stop: impl Future) {
    let instance = format!("{}/{}", gethostname::gethostname().to_string_lossy(), std::process::id());
    let started_unix_ms = unix_millis(SystemTime::now());
    let process = Process { settings, reflectors, api: Rc::new(api), controls, instance, started_unix_ms };
    let mut stop = pin!(stop);
    let mut identity = tokio::select! {
        identity = Identity::at_start(&process.api) => identity,
        _ = &mut stop => return tracing::info!("stopping"),
    };
    // Nothing that was received from one cluster may be written for another, so all state is thrown away.
    let mut starts = interval(SHORTEST_RUN);
    starts.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while let Some(other) = process.reflect(identity, stop.as_mut()).await {
        process.api.reconnect();
        starts.tick().await;
        tracing::info!(identity = ?other, "starting over, because the cluster's identity is not what it was");
        identity = other;
    }
}

impl Process<'_> {
    /// Returns the cluster's new identity when that changes, or `None` after `stop`.
    async fn reflect(&self, identity: Identity, stop: Pin<&mut impl Future>) -> Option<Identity> {
        let Self { settings, reflectors, .. } = *self;
        if identity == Identity::Forbidden {
            tracing::info!("the role cannot read the namespace kube-system, so a wrong kubeconfig would go unnoticed");
        }
        let prefixes = reflectors.iter().map(|reflector| reflector.storage.elected_prefix()).collect();
        let candidate = Candidate::new(cluster_prefixes(reflectors), self.instance.clone(), prefixes, settings.lease);
        let guard = IdentityGuard {
            cluster_prefixes: cluster_prefixes(reflectors),
            identity: identity.clone(),
            accepted: settings.accepted_cluster.clone(),
        };
        let (is_following, following_updates) = watch::channel(false);
        let (mut campaign, election_updates) =
            Campaign::new(settings.etcd.clone(), candidate, guard, settings.auto_compact, following_updates);

        let router = Router::new(reflectors, settings.encoding);
        let source = Source::new(self.api.clone(), identity, router.inputs.selections.len());
        let options = Options {
            instance: self.instance.clone(),
            writes_per_second: settings.writes_per_second,
            commit_seconds: self.controls.commit_seconds.clone(),
        };
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let claimant =
            |(index, reflector): (usize, &Rc<Reflector>)| Some((ReflectorId(index), Rc::new(Claimant::of(reflector)?)));
        let mut work = Loop {
            process: self,
            feeds: Feeds::start(&source, &router),
            engine: Engine::new(router, options),
            epoch: Instant::now(),
            ticks,
            election_updates,
            is_following,
            claimants: reflectors.iter().enumerate().filter_map(claimant).collect(),
            session: None,
            published_states: Vec::new(),
            has_synced: false,
        };
        let other = tokio::select! {
            biased;
            other = source.same_cluster.changed() => Some(other),
            () = work.run_until(stop) => None,
            never = campaign.run() => match never {},
        };
        drop(work);
        campaign.resign().await;
        other
    }
}

impl Loop<'_> {
    async fn run_until(&mut self, stop: Pin<&mut impl Future>) {
        tokio::select! {
            () = async { loop { self.step().await } } => {}
            _ = stop => {}
        }
        tracing::info!("stopping");
        self.feeds.stop();
        let flush = async {
            while !self.feeds.is_empty() || self.engine.is_busy() {
                self.step().await;
            }
        };
        let _ = timeout(FLUSH_TIMEOUT, flush).await;
    }

    /// Waits for events, and runs one step of the engine. It is safe to cancel.
    async fn step(&mut self) {
        let event = tokio::select! {
            Some((status, lead)) = self.election_updates.recv() => {
                self.session = lead.map(|lead| self.begin_session(lead));
                self.has_synced = false;
                Some(Event::ElectionStatus(status))
            }
            event = Session::next(&mut self.session) => Some(Event::Store(event)),
            () = self.feeds.wait() => None,
            () = self.process.controls.resync.notified() => Some(Event::Resync),
            _ = self.ticks.tick() => Some(Event::Tick),
        };
        let must_publish = matches!(event, Some(Event::Tick | Event::ElectionStatus(_)));
        // The cluster's events go first, because a list that was requested before this instance won the election
        // must not count as newer than the last leader's writes.
        let events = self.feeds.drain().map(|(input, event)| Event::Cluster(input, event)).chain(event);
        for action in self.engine.step(self.epoch.elapsed(), events) {
            self.carry_out(action);
        }
        if must_publish || !self.engine.states().eq(self.published_states.iter().copied()) {
            self.publish();
        }
    }

    fn begin_session(&self, lead: TermHandle) -> Session {
        let Process { settings, controls, .. } = self.process;
        let mut session = Session::new(lead, settings.writes_per_second);
        for (id, prefix) in self.engine.router.folders() {
            session.mirror(id, prefix, settings.resync_period);
        }
        for (reflector, claimant) in &self.claimants {
            session.claim(*reflector, claimant.clone());
        }
        let reports = self.process.reflectors.iter().filter_map(|reflector| reflector.storage.hooks.report);
        session.report(reports.collect(), controls.status.subscribe());
        session.mark_lag(settings.encoding, controls.status.subscribe());
        session
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Relist(input) => self.feeds.relist(input),
            Action::ReadAgain => self.session.iter().for_each(Session::read_again),
            Action::Write(transaction) => {
                if let Some(session) = &mut self.session {
                    session.write(transaction);
                }
            }
            Action::EndTerm(error) => {
                if let Some(session) = self.session.take() {
                    session.end(error);
                }
            }
        }
    }

    fn publish(&mut self) {
        let endpoints: Vec<_> = self.process.settings.etcd.endpoints.iter().map(ToString::to_string).collect();
        let status = self.engine.status(ProcessInfo {
            started_unix_ms: self.process.started_unix_ms,
            api_server: self.process.api.address(),
            etcd: endpoints.join(", "),
        });
        self.published_states = self.engine.states().collect();
        if status.ready && self.published_states.contains(&State::Synced) && !self.has_synced {
            self.has_synced = true;
            let objects: usize = status.reflectors.iter().map(|reflector| reflector.summary.objects).sum();
            tracing::info!(objects, "synced");
        }
        let is_following = self.engine.follows_anything();
        self.is_following.send_if_modified(|sent| std::mem::replace(sent, is_following) != is_following);
        self.process.controls.status.send_replace((status, Instant::now()));
    }
}
