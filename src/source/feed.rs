//! Carries out a watcher's requests against the API server, for ever, and passes on what it hears.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::api::Api;
use super::codec::Change;
use super::discovery;
use super::event::Event;
use super::failure::Failure;
use super::identity::{Identity, SameCluster};
use super::pool::Connection;
use super::requests;
use super::resource::{Scope, Served, Target};
use super::single_flight::SingleFlight;
use super::transport::Reply;
use super::version::Version;
use super::watcher::{LONGEST_WAIT, Position, Request, Response, Watcher};
use super::wire::WatchFrames;
use super::worker::{self, Converter};

const FEW_INPUTS: usize = 32;

/// What the feeds of one cluster share.
pub struct Source {
    pub api: Rc<Api>,
    pub same_cluster: SameCluster,
    discoveries: RefCell<HashMap<Target, Rc<SingleFlight<Served>>>>,
    /// The inputs of a resource queue here for the worker, so that many get no more of it than one.
    turns: RefCell<HashMap<Target, Rc<Mutex<()>>>>,
    /// Long enough that inputs which are forbidden cannot use up the rate limit.
    longest_wait_when_forbidden: Duration,
    /// Then lists may be large, and each gets a connection of its own.
    has_few_inputs: bool,
}

impl Source {
    pub fn new(api: Rc<Api>, identity: Identity, inputs: usize) -> Rc<Self> {
        let longest_wait_when_forbidden = api.time_for(inputs * 3).max(LONGEST_WAIT);
        let same_cluster = SameCluster::new(identity);
        Rc::new(Self {
            api,
            same_cluster,
            discoveries: RefCell::default(),
            turns: RefCell::default(),
            longest_wait_when_forbidden,
            has_few_inputs: inputs <= FEW_INPUTS,
        })
    }
}

/// Which objects an input has.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Selection {
    pub target: Target,
    pub scope: Scope,
    /// Whether it is the first of those that split the resource by namespace.
    pub is_first: bool,
}

/// Sends what it hears to `events`, each with `tag`.
pub struct Feed<T> {
    pub source: Rc<Source>,
    pub selection: Selection,
    pub converter: Option<Converter>,
    /// A send makes it list again. One that comes during a list or a wait is kept until then.
    pub relist: watch::Receiver<()>,
    pub tag: T,
    pub events: mpsc::Sender<(T, Event)>,
}

impl<T: Copy> Feed<T> {
    pub async fn run(self) {
        let (seed, mut relist) = (RandomState::new().hash_one(()), self.relist.clone());
        let mut watcher = Watcher::new(self.selection.is_first, self.source.longest_wait_when_forbidden, seed);
        let mut request = Request::Resolve;
        loop {
            let (event, next) = watcher.step(self.carry_out(request, &mut relist).await);
            if let Request::List(_) = next {
                relist.mark_unchanged();
            }
            if let Some(event) = event {
                self.send(event).await;
            }
            request = next;
        }
    }

    async fn carry_out(&self, request: Request, relist: &mut watch::Receiver<()>) -> Response {
        let outcome = match &request {
            Request::Resolve => Box::pin(self.resolve()).await.map(Response::Resolved),
            Request::List(served) => Box::pin(self.list(served)).await.map(Response::Listed),
            Request::Watch(position) | Request::Resume(position) => tokio::select! {
                biased;
                Ok(()) = relist.changed() => Ok(Response::RelistWanted),
                outcome = self.watch(position, matches!(request, Request::Resume(_))) => outcome,
            },
            Request::Wait(duration) => {
                sleep(*duration).await;
                Ok(Response::Waited)
            }
        };
        outcome.unwrap_or_else(Response::Failed)
    }

    async fn resolve(&self) -> Result<Served, Failure> {
        let Selection { target, is_first, .. } = &self.selection;
        let shared = self.source.discoveries.borrow_mut().entry(target.clone()).or_default().clone();
        let outcome = shared.run(async || discovery::resolve(&self.source.api, target).await).await;
        // These answers stand for an empty list, so they too must come from the right cluster.
        let means_empty = match &outcome {
            Ok(served) => !served.follows_namespaces() && !is_first,
            Err(failure) => matches!(failure, Failure::NotServed(_)),
        };
        if means_empty {
            self.source.same_cluster.confirm_via(&self.source.api, None).await?;
        }
        outcome
    }

    /// A consistent list, never one from a cache that may lag: keys are deleted on its word.
    async fn list(&self, served: &Served) -> Result<Version, Failure> {
        let Source { api, same_cluster, has_few_inputs, .. } = &*self.source;
        if !has_few_inputs {
            return self.read_pages(served, None).await;
        }
        let on_own_connection = async {
            let connection = api.open_for_list().await?;
            same_cluster.confirm_via(api, Some(&connection)).await?;
            self.read_pages(served, Some(&connection)).await
        };
        tokio::select! {
            outcome = on_own_connection => outcome,
            failure = api.silence() => Err(failure),
        }
    }

    /// `confirmed` is a connection that is known to lead to the right cluster.
    async fn read_pages(&self, served: &Served, confirmed: Option<&Rc<Connection>>) -> Result<Version, Failure> {
        let mut token = String::new();
        loop {
            let reply = requests::page(&self.source.api, served, &self.selection.scope, &token, confirmed).await?;
            if confirmed.is_none_or(|confirmed| !Rc::ptr_eq(confirmed, &reply.connection)) {
                self.source.same_cluster.confirm(&self.source.api, &reply).await?;
            }
            let (version, next) =
                requests::read_page(served, reply, &token, async |events| self.send_all(events).await).await?;
            if next.is_empty() {
                self.send(Event::InitDone).await;
                return Ok(version);
            }
            token = next;
        }
    }

    async fn watch(&self, position: &Position, is_resumed: bool) -> Result<Response, Failure> {
        let reply = Box::pin(self.open_watch(position, is_resumed)).await?;
        self.send(Event::Following).await;
        let (opened, mut version) = (Instant::now(), position.version.clone());
        let failure = self.follow(&position.served, reply, &mut version).await.err();
        Ok(Response::WatchEnded { version, lasted: opened.elapsed(), failure })
    }

    async fn open_watch(&self, from: &Position, is_resumed: bool) -> Result<Reply<'_>, Failure> {
        let (api, scope) = (&self.source.api, &self.selection.scope);
        let reply = requests::watch(api, &from.served, scope, &from.version).await?;
        self.source.same_cluster.confirm_watch(api, &reply).await?;
        // A watch from a version in the server's future is accepted, and stays silent.
        if is_resumed && requests::current_version(api, &from.served, scope).await?.is_before(&from.version) {
            return Err(Failure::Rewound);
        }
        Ok(reply)
    }

    async fn follow(&self, served: &Served, mut reply: Reply<'_>, version: &mut Version) -> Result<(), Failure> {
        let mut frames = served.watch_frames();
        while let Some(chunk) = reply.chunk().await? {
            frames.push(&chunk);
            let mut events = Vec::new();
            let outcome = read_events(served, &mut frames, &mut events, version);
            self.send_all(events).await;
            outcome?;
        }
        Ok(frames.finish()?)
    }

    /// Each object is converted on its way, so that no event of this input can overtake another.
    async fn send_all(&self, events: Vec<Event>) {
        let Some(converter) = &self.converter else {
            for event in events {
                self.send(event).await;
            }
            return;
        };
        let turns = self.source.turns.borrow_mut().entry(self.selection.target.clone()).or_default().clone();
        let mut waiting = VecDeque::from(events);
        while !waiting.is_empty() {
            let _turn = turns.lock().await;
            for event in worker::convert_some(converter, &mut waiting).await {
                self.send(event).await;
            }
        }
    }

    async fn send(&self, event: Event) {
        // The receiver goes only when this feed is about to.
        let _ = self.events.send((self.tag, event)).await;
    }
}

/// Takes the events that have come in full, up to any failure, and moves `version` past them.
fn read_events(
    served: &Served,
    frames: &mut WatchFrames,
    events: &mut Vec<Event>,
    version: &mut Version,
) -> Result<(), Failure> {
    while let Some(frame) = frames.next()? {
        let event;
        (*version, event) = match served.change(frame)? {
            Change::Applied(item) => (item.version.clone(), Event::Apply(item)),
            Change::Deleted(item) => (item.version.clone(), Event::Delete(item)),
            Change::Bookmark(reached) => (reached.clone(), Event::Bookmark(reached.number())),
        };
        events.push(event);
    }
    Ok(())
}
