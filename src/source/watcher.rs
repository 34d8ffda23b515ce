//! The list-and-watch protocol: list, watch from the list's version, resume where the watch ended,
//! and list again whenever a change may have been missed.

use std::rc::Rc;
use std::time::Duration;

use prost::Message;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::api::Reply;
use super::codec::{self, Change, JsonList, malformed};
use super::resource::Served;
use super::wire::{ListFrames, ListPiece};
use super::{Api, Event, Failure, Item, Scope, Target, discovery, slim};
use crate::retry::Retry;

/// Protobuf pages are decoded as they arrive, so their size costs ksr nothing. JSON pages are held whole.
const PROTOBUF_PAGE: &str = "10000";
const JSON_PAGE: &str = "500";
const MAX_JSON_PAGE_BYTES: usize = 1 << 30;
/// The server ends each watch after this long, which shows that the connection is alive.
const WATCH_SECONDS: &str = "30";
/// A watch that lasts this long was healthy, and the back-off starts again.
const STEADY: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
const DISCOVERY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    List,
    Watch,
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Watch => "watch",
        }
    }
}

/// Sends what it sees to `events`, each with `tag`.
pub struct Watcher<T> {
    pub api: Rc<Api>,
    pub target: Target,
    pub scope: Scope,
    /// Of the watchers that split a resource by namespace, one takes it all if it has no namespaces.
    pub is_first: bool,
    /// Makes it list again.
    pub relist: Rc<Notify>,
    pub tag: T,
    pub events: mpsc::Sender<(T, Event)>,
}

/// Where a watch can resume.
struct Position {
    served: Served,
    version: u64,
}

/// How far one step got.
#[derive(Default)]
struct Attempt {
    listed: bool,
    watching_since: Option<Instant>,
}

impl<T: Copy> Watcher<T> {
    pub async fn run(self) {
        let mut retry = Retry::new(Duration::from_millis(100), Duration::from_secs(5));
        // A list is costly, so lists that keep coming to nothing are spaced further apart.
        let mut wasted_lists = Retry::new(Duration::from_millis(100), Duration::from_secs(60));
        let (mut position, mut was_missing) = (None, false);
        loop {
            let mut attempt = Attempt::default();
            let outcome = self.step(&mut position, &mut attempt).await;
            let steady = attempt.watching_since.is_some_and(|since| since.elapsed() >= STEADY);
            if steady {
                retry.reset();
                wasted_lists.reset();
            }
            let is_missing = matches!(outcome, Err(Failure::NotServed(_)));
            let wait = match outcome {
                Ok(()) if steady => continue,
                Ok(()) => retry.next(),
                Err(Failure::NotServed(_)) => {
                    // Believed the second time, because keys are deleted on its word.
                    if was_missing {
                        self.send(Event::NotServed).await;
                    }
                    retry.reset();
                    DISCOVERY_PERIOD
                }
                Err(failure) => {
                    let told = if let Failure::Status { retry_after, .. } = failure { retry_after } else { None };
                    self.send(Event::Failed(failure)).await;
                    let retry = if attempt.listed && position.is_none() { &mut wasted_lists } else { &mut retry };
                    told.unwrap_or_default().min(LONGEST_RETRY_AFTER) + retry.next()
                }
            };
            was_missing = is_missing;
            sleep(wait).await;
        }
    }

    /// One watch, after a list if there is no position. Leaves a position only if it is safe to resume.
    async fn step(&self, position: &mut Option<Position>, attempt: &mut Attempt) -> Result<(), Failure> {
        let outcome = self.list_and_watch(position, attempt).await;
        let was_watching = attempt.watching_since.is_some();
        let resumable = match &outcome {
            Ok(()) => true,
            Err(Failure::Status { code, .. }) => *code == 429 || matches!(code, 500 | 503 if was_watching),
            Err(Failure::Forbidden { .. }) => true,
            // A server that could not be reached may have been restored, and then have passed our version.
            Err(Failure::Unreachable { .. }) => was_watching,
            Err(_) => false,
        };
        if !resumable {
            *position = None;
        }
        outcome
    }

    async fn list_and_watch(&self, position: &mut Option<Position>, attempt: &mut Attempt) -> Result<(), Failure> {
        let served = discovery::resolve(&self.api, &self.target).await?;
        if !served.follows_namespaces() && !self.is_first {
            return self.stand_aside().await;
        }
        position.take_if(|position| position.served != served);
        let resumed = position.as_ref().map(|position| position.version);
        let at = match position {
            Some(at) => at,
            None => position.insert(Position { version: self.list(&served).await?, served: served.clone() }),
        };
        attempt.listed = resumed.is_none();
        let reply = watch_request(&self.api, &served, &self.scope, at.version).await?;
        attempt.watching_since = Some(Instant::now());
        let confirm = async {
            // A watch from a version in the server's future is accepted, and stays silent.
            if let Some(resumed) = resumed
                && self.current_version(&served).await? < resumed
            {
                return Err(Failure::Rewound);
            }
            self.send(Event::Following).await;
            self.relist.notified().await;
            Ok(())
        };
        tokio::select! {
            outcome = self.follow(&served, reply, &mut at.version) => outcome,
            outcome = confirm => outcome.map(|()| *position = None),
        }
    }

    async fn stand_aside(&self) -> Result<(), Failure> {
        loop {
            for event in [Event::Listing, Event::Init(0), Event::InitDone, Event::Following] {
                self.send(event).await;
            }
            self.relist.notified().await;
        }
    }

    /// A consistent list, never one from a cache that may lag: keys are deleted on its word.
    async fn list(&self, served: &Served) -> Result<u64, Failure> {
        self.send(Event::Listing).await;
        let limit = if served.is_protobuf() { PROTOBUF_PAGE } else { JSON_PAGE };
        let (mut version, mut token) = (None, String::new());
        loop {
            let url = served.url(&self.scope, &[("limit", limit), ("continue", &token)]);
            let reply = request(&self.api, served, &self.scope, Verb::List, &url).await?;
            let metadata = read_page(served, reply, async |piece| match piece {
                Piece::Version(at) if version.replace(at).is_none() => self.send(Event::Init(at)).await,
                Piece::Version(_) => {}
                Piece::Item(item) => self.send(Event::Apply(item)).await,
            });
            let (at, next) = metadata.await?;
            if next.is_empty() {
                self.send(Event::InitDone).await;
                return Ok(at);
            }
            token = next;
        }
    }

    async fn current_version(&self, served: &Served) -> Result<u64, Failure> {
        let url = served.url(&self.scope.without_selectors(), &[("limit", "1")]);
        let reply = request(&self.api, served, &self.scope, Verb::List, &url).await?;
        Ok(read_page(served, reply, async |_| ()).await?.0)
    }

    async fn follow(&self, served: &Served, mut reply: Reply<'_>, version: &mut u64) -> Result<(), Failure> {
        let mut frames = served.watch_frames();
        while let Some(chunk) = reply.chunk().await? {
            frames.push(&chunk);
            while let Some(frame) = frames.next()? {
                let (reached, event) = match served.change(frame)? {
                    Change::Applied(item) => (item.version, Event::Apply(item)),
                    Change::Deleted(item) => (item.version, Event::Delete(item)),
                    Change::Bookmark(reached) => (reached, Event::Bookmark(reached)),
                };
                self.send(event).await;
                *version = reached;
            }
        }
        Ok(frames.finish()?)
    }

    async fn send(&self, event: Event) {
        // The receiver goes only when the program ends.
        let _ = self.events.send((self.tag, event)).await;
    }
}

impl Scope {
    /// With a selector, the server might scan every object to fill a page of one.
    fn without_selectors(&self) -> Self {
        Self { namespace: self.namespace.clone(), ..Self::default() }
    }
}

/// Makes the request that a watcher would, and drops the answer. Gives whether the resource has namespaces.
pub async fn try_access(api: &Api, target: &Target, scope: &Scope, verb: Verb) -> (bool, Result<(), Failure>) {
    let (served, missing) = match discovery::resolve(api, target).await {
        Ok(served) => (served, None),
        // The server checks permission before it looks for the resource.
        Err(missing @ Failure::NotServed(_)) => {
            let namespaced = !matches!(target, Target::BuiltIn(kind) if !kind.namespaced);
            let api_version = target.api_version("v1");
            (Served { target: target.clone(), api_version, kind: String::new(), namespaced }, Some(missing))
        }
        Err(failure) => return (false, Err(failure)),
    };
    let reply = match verb {
        Verb::List => request(api, &served, scope, verb, &served.url(scope, &[("limit", "1")])).await,
        Verb::Watch => watch_request(api, &served, scope, 0).await,
    };
    match missing {
        Some(missing) if !matches!(reply, Err(Failure::Forbidden { .. })) => (served.namespaced, Err(missing)),
        _ => (served.namespaced, reply.map(drop)),
    }
}

async fn watch_request<'a>(api: &'a Api, served: &Served, scope: &Scope, from: u64) -> Result<Reply<'a>, Failure> {
    let from = from.to_string();
    let parameters =
        [("watch", "1"), ("resourceVersion", &from), ("allowWatchBookmarks", "1"), ("timeoutSeconds", WATCH_SECONDS)];
    request(api, served, scope, Verb::Watch, &served.url(scope, &parameters)).await
}

async fn request<'a>(
    api: &'a Api,
    served: &Served,
    scope: &Scope,
    verb: Verb,
    url: &str,
) -> Result<Reply<'a>, Failure> {
    api.get(url, served.media_type()).await.map_err(|failure| match failure.code() {
        Some(403) => Failure::Forbidden {
            verb: verb.name(),
            resource: served.target.to_string(),
            place: match &scope.namespace {
                Some(namespace) if served.namespaced => format!("in namespace {namespace}"),
                _ => "across the cluster".to_owned(),
            },
        },
        Some(404) => Failure::Setup(format!("the cluster does not serve {} at {}", served.target, served.api_version)),
        _ => failure,
    })
}

enum Piece {
    /// Comes before the items.
    Version(u64),
    Item(Item),
}

/// Gives the page's resource version, and the token of the next page if there is one.
async fn read_page(
    served: &Served,
    mut reply: Reply<'_>,
    mut take: impl AsyncFnMut(Piece),
) -> Result<(u64, String), Failure> {
    if !served.is_protobuf() {
        let body = reply.whole(MAX_JSON_PAGE_BYTES).await?;
        let page: JsonList = serde_json::from_slice(&body).map_err(malformed)?;
        let version = codec::version(&page.metadata.resource_version)?;
        take(Piece::Version(version)).await;
        for item in page.items.into_iter().flatten() {
            take(Piece::Item(served.item(body.slice_ref(item.get().as_bytes()))?)).await;
        }
        return Ok((version, page.metadata.r#continue));
    }
    let (mut frames, mut metadata) = (ListFrames::default(), None);
    while let Some(chunk) = reply.chunk().await? {
        frames.push(&chunk);
        while let Some(piece) = frames.next()? {
            match piece {
                ListPiece::Metadata(bytes) => {
                    let list = slim::ListMeta::decode(bytes).map_err(malformed)?;
                    let version = codec::version(&list.resource_version)?;
                    metadata = Some((version, list.r#continue));
                    take(Piece::Version(version)).await;
                }
                ListPiece::Item(bytes) if metadata.is_some() => take(Piece::Item(served.item(bytes)?)).await,
                ListPiece::Item(_) => return Err(malformed("an item comes before the list's metadata")),
            }
        }
    }
    frames.finish()?;
    metadata.ok_or_else(|| malformed("a list has no metadata"))
}
