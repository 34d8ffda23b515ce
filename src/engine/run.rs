//! Runs the engine's event loop, which waits for events, passes them to the engine, and carries out its actions.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prometheus::HistogramVec;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, timeout};

use super::feeds::Feeds;
use super::ids::ReflectorId;
use super::machine::{Action, Engine, Event, TICK};
use super::options::Options;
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
/// After working for this long, the engine lets the thread's other tasks run, such as the renewal of the lease.
const TIME_SLICE: Duration = Duration::from_millis(10);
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
    /// The engine has worked for this long since it last made way for other tasks.
    worked: Duration,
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
        let (mut campaign, election_updates) = Campaign::new(settings, candidate, guard, following_updates);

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
            worked: Duration::ZERO,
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
            while self.feeds.queued() > 0 || self.engine.is_busy() {
                self.step().await;
            }
        };
        let _ = timeout(FLUSH_TIMEOUT, flush).await;
    }

    /// Waits for events, and runs one step of the engine. If it is cancelled, it loses at most the news that this
    /// instance has won the election, which does no harm to an instance that is stopping.
    async fn step(&mut self) {
        let events = tokio::select! {
            Some((status, lead)) = self.election_updates.recv() => return self.change_role(status, lead).await,
            event = Session::next(&mut self.session) => vec![Event::Store(event)],
            () = self.feeds.wait() => Vec::new(),
            () = yield_now(), if self.engine.has_unfinished_work() => Vec::new(),
            () = self.process.controls.resync.notified() => vec![Event::Resync],
            _ = self.ticks.tick() => vec![Event::Backlogs(self.feeds.backlogs()), Event::Tick],
        };
        self.step_engine(events).await;
    }

    async fn change_role(&mut self, status: ElectionStatus, lead: Option<TermHandle>) {
        // The cluster's events that are queued go first, because a list that was requested before this instance won the
        // election must not count as newer than the last leader's writes.
        let mut queued = if lead.is_some() { self.feeds.queued() } else { 0 };
        while queued > 0 {
            queued = queued.saturating_sub(self.step_engine(Vec::new()).await);
        }
        self.session = lead.map(|lead| self.begin_session(lead));
        self.has_synced = false;
        self.step_engine(vec![Event::ElectionStatus(status)]).await;
    }

    /// Passes the engine one time slice's worth of the cluster's events, and then `events`. Returns how many of the
    /// cluster's events that was.
    async fn step_engine(&mut self, events: Vec<Event>) -> usize {
        let must_publish = matches!(events.last(), Some(Event::Tick | Event::ElectionStatus(_)));
        let started = Instant::now();
        let mut queued = self.feeds.drain();
        let mut count = 0;
        let slice = std::iter::from_fn(|| {
            let (input, event) = (count == 0 || started.elapsed() < TIME_SLICE).then(|| queued.next())??;
            count += 1;
            Some(Event::Cluster(input, event))
        });
        let actions = self.engine.step(started - self.epoch, slice.chain(events));
        drop(queued);
        actions.into_iter().for_each(|action| self.carry_out(action));
        if must_publish || !self.engine.states().eq(self.published_states.iter().copied()) {
            self.publish();
        }
        self.worked += started.elapsed();
        if self.worked >= TIME_SLICE {
            self.worked = Duration::ZERO;
            yield_now().await;
        }
        count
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
        session.send_heartbeats(settings.encoding, controls.status.subscribe());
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
