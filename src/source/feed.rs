//! Sends a watcher's requests to the API server in an endless loop, and passes on the events that it receives.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::poll_immediate;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::api::Api;
use super::busy::{Busy, BusyClock};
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
use super::wire::{Frames, WatchFrames};
use super::worker::{Converter, Share};

const FEW_INPUTS: usize = 32;

type ResourceAndOwner = (Target, Option<String>);

/// Holds the state that all the feeds of one cluster share.
pub struct Source {
    pub api: Rc<Api>,
    pub same_cluster: SameCluster,
    discoveries: RefCell<HashMap<Target, Rc<SingleFlight<Served>>>>,
    /// The inputs of one resource and owner queue for one share of the worker thread, so that an entry with many inputs
    /// gets no more time than an entry with one input.
    worker_shares: RefCell<HashMap<ResourceAndOwner, Rc<Mutex<Share>>>>,
    /// This back-off is long enough that forbidden inputs cannot use up the rate limit.
    longest_wait_when_forbidden: Duration,
    /// With few inputs, lists may be large, so each list gets its own connection.
    has_few_inputs: bool,
}

impl Source {
    pub fn new(api: Rc<Api>, identity: Identity, inputs: usize) -> Rc<Self> {
        let longest_wait_when_forbidden = api.time_for(inputs * 3).max(LONGEST_WAIT);
        Rc::new(Self {
            api,
            same_cluster: SameCluster::new(identity),
            discoveries: RefCell::default(),
            worker_shares: RefCell::default(),
            longest_wait_when_forbidden,
            has_few_inputs: inputs <= FEW_INPUTS,
        })
    }
}

/// Says which objects an input has.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Selection {
    pub target: Target,
    pub scope: Scope,
    /// This is true for the first of the inputs that split the resource by namespace.
    pub is_first: bool,
    /// If this is set, only the custom entry with this name reads the input.
    pub owner: Option<String>,
}

/// A feed lists and watches one input, and sends each event to `events` together with `tag`.
pub struct Feed<T> {
    pub source: Rc<Source>,
    pub selection: Selection,
    pub converter: Option<Converter>,
    /// A send on this channel makes the feed list again. A send during a list or a wait is remembered until it can take
    /// effect.
    pub relist: watch::Receiver<()>,
    pub tag: T,
    pub events: mpsc::Sender<(T, Event, Busy)>,
    pub clock: Rc<BusyClock>,
}

impl<T: Copy> Feed<T> {
    pub async fn run(self) {
        let seed = fastrand::u64(..);
        let mut relist = self.relist.clone();
        let mut watcher = Watcher::new(self.selection.is_first, self.source.longest_wait_when_forbidden, seed);
        let mut request = Request::Resolve;
        loop {
            let (event, next) = watcher.step(self.execute(request, &mut relist).await);
            if let Request::List(_) = next {
                relist.mark_unchanged();
            }
            if let Some(event) = event {
                self.send(event).await;
            }
            request = next;
        }
    }

    async fn execute(&self, request: Request, relist: &mut watch::Receiver<()>) -> Response {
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
        // These answers count as an empty list, so they too must come from the right cluster.
        let means_empty = match &outcome {
            Ok(served) => !served.follows_namespaces() && !is_first,
            Err(failure) => matches!(failure, Failure::NotServed(_)),
        };
        if means_empty {
            self.source.same_cluster.confirm_via(&self.source.api, None).await?;
        }
        outcome
    }

    /// Makes a consistent list. The list never comes from a cache that may lag, because keys are deleted if it omits
    /// their objects.
    async fn list(&self, served: &Served) -> Result<Version, Failure> {
        let Source { api, same_cluster, has_few_inputs, .. } = &*self.source;
        if !has_few_inputs {
            return self.read_pages(served, None).await;
        }
        let on_own_connection = async {
            let connection = api.transport.open_for_list().await?;
            same_cluster.confirm_via(api, Some(&connection)).await?;
            self.read_pages(served, Some(&connection)).await
        };
        tokio::select! {
            outcome = on_own_connection => outcome,
            failure = api.transport.silence() => Err(failure),
        }
    }

    /// `confirmed` is a connection that is known to lead to the right cluster.
    async fn read_pages(&self, served: &Served, confirmed: Option<&Rc<Connection>>) -> Result<Version, Failure> {
        let mut token = String::new();
        let mut busy = None;
        loop {
            let reply = requests::page(&self.source.api, served, &self.selection.scope, &token, confirmed).await?;
            // The cluster's further changes wait until the whole list has been read.
            busy.get_or_insert_with(|| self.clock.hold());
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
        let opened = Instant::now();
        let mut version = position.version.clone();
        let failure = self.follow(&position.served, reply, &mut version).await.err();
        Ok(Response::WatchEnded { version, lasted: opened.elapsed(), failure })
    }

    async fn open_watch(&self, from: &Position, is_resumed: bool) -> Result<Reply<'_>, Failure> {
        let api = &self.source.api;
        let scope = &self.selection.scope;
        let reply = requests::watch(api, &from.served, scope, &from.version).await?;
        self.source.same_cluster.confirm_watch(api, &reply).await?;
        // The server accepts a watch from a version that it has not reached and then stays silent, so a resumed watch
        // checks the server's version.
        if is_resumed && requests::current_version(api, &from.served, scope).await?.is_before(&from.version) {
            return Err(Failure::Rewound);
        }
        Ok(reply)
    }

    async fn follow(&self, served: &Served, mut reply: Reply<'_>, version: &mut Version) -> Result<(), Failure> {
        let mut frames = served.watch_frames();
        let mut busy = None;
        loop {
            let mut next_chunk = pin!(reply.chunk());
            let chunk = match poll_immediate(&mut next_chunk).await {
                Some(chunk) => chunk,
                None => {
                    // With no data waiting, and no event half read, the input has caught up.
                    busy.take_if(|_| frames.finish().is_ok());
                    next_chunk.await
                }
            };
            let Some(chunk) = chunk? else { return Ok(frames.finish()?) };
            busy.get_or_insert_with(|| self.clock.hold());
            frames.push(&chunk);
            let mut events = Vec::new();
            let outcome = read_events(served, &mut frames, &mut events, version);
            self.send_all(events).await;
            outcome?;
        }
    }

    /// Converts and sends the events in order, so that no event of this input can overtake another.
    async fn send_all(&self, events: Vec<Event>) {
        let Some(converter) = &self.converter else {
            for event in events {
                self.send(event).await;
            }
            return;
        };
        let user = (self.selection.target.clone(), self.selection.owner.clone());
        let share = self.source.worker_shares.borrow_mut().entry(user).or_default().clone();
        let mut waiting = VecDeque::from(events);
        while !waiting.is_empty() {
            let mut share = share.lock().await;
            for event in share.convert_some(converter, &mut waiting).await {
                self.send(event).await;
            }
        }
    }

    async fn send(&self, event: Event) {
        // The receiver is dropped only when this feed is about to be dropped too.
        let _ = self.events.send((self.tag, event, self.clock.hold())).await;
    }
}

/// Appends the complete events in `frames` to `events`, up to any failure, and advances `version` past them.
fn read_events(
    served: &Served,
    frames: &mut WatchFrames,
    events: &mut Vec<Event>,
    version: &mut Version,
) -> Result<(), Failure> {
    while let Some(frame) = frames.next()? {
        let (reached, event) = served.change(frame)?;
        *version = reached;
        events.push(event);
    }
    Ok(())
}
