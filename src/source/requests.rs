//! Makes the requests that list and watch a resource.

use std::rc::Rc;
use std::time::Duration;

use super::api::Api;
use super::discovery;
use super::event::{Event, Item};
use super::failure::{Failure, malformed};
use super::pool::Connection;
use super::resource::{Scope, Served, Target};
use super::transport::Reply;
use super::version::Version;
use super::wire::ListPiece;

/// Pages are decoded as they arrive, so a large page costs ksr nothing.
const PROTOBUF_PAGE: &str = "10000";
const JSON_PAGE: &str = "500";
/// The first page is small because a list of custom resources has its version after its items, so the first page's
/// items must be held in memory until the version arrives.
const FIRST_JSON_PAGE: &str = "2";
/// This limit bounds the items that are held if a server ignores the page size.
const MAX_HELD_BYTES: usize = 1 << 30;
/// The server is asked to end each watch after one to two times this many seconds, so that the watches do not all end
/// at once.
const WATCH_SECONDS: u64 = 300;
/// Without pings, only the end of a watch shows that its connection is alive.
const WATCH_SECONDS_WITHOUT_PINGS: u64 = 30;
const WATCH_OVERTIME: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    List,
    Watch,
}

/// Requests one page of a list. `token` is empty for the first page.
pub async fn page<'a>(
    api: &'a Api,
    served: &Served,
    scope: &Scope,
    token: &str,
    via: Option<&Rc<Connection>>,
) -> Result<Reply<'a>, Failure> {
    let limit = match token {
        _ if served.is_protobuf() => PROTOBUF_PAGE,
        "" => FIRST_JSON_PAGE,
        _ => JSON_PAGE,
    };
    request(api, served, scope, Verb::List, &served.url(scope, &[("limit", limit), ("continue", token)]), via).await
}

pub async fn watch<'a>(api: &'a Api, served: &Served, scope: &Scope, from: &Version) -> Result<Reply<'a>, Failure> {
    let seconds = match api.transport.pool.has_pings() {
        true => fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS),
        false => WATCH_SECONDS_WITHOUT_PINGS,
    };
    let from = from.to_string();
    let timeout = seconds.to_string();
    let parameters =
        [("watch", "1"), ("resourceVersion", &from), ("allowWatchBookmarks", "1"), ("timeoutSeconds", &timeout)];
    let mut reply = request(api, served, scope, Verb::Watch, &served.url(scope, &parameters), None).await?;
    reply.time_limit = Duration::from_secs(seconds) + WATCH_OVERTIME;
    Ok(reply)
}

/// Returns the server's latest resource version.
pub async fn current_version(api: &Api, served: &Served, scope: &Scope) -> Result<Version, Failure> {
    // The selectors are dropped, because the server might scan every object to fill a page of one item. A selector on
    // the name is kept, because it is cheap and a role with `resourceNames` allows no list without it.
    let names = scope.field_selector.split(',').filter(|term| term.trim_start().starts_with("metadata.name="));
    let field_selector = Vec::from_iter(names).join(",");
    let unselected = Scope { namespace: scope.namespace.clone(), field_selector, ..Scope::default() };
    let reply = request(api, served, scope, Verb::List, &served.url(&unselected, &[("limit", "1")]), None).await?;
    Ok(read_page(served, reply, "", async |_| ()).await?.0)
}

/// Returns all the items of a list at once, so the scope should select only a few objects.
pub async fn list_once(api: &Api, served: &Served, scope: &Scope) -> Result<Vec<Item>, Failure> {
    let mut items = Vec::new();
    let mut token = String::new();
    loop {
        let reply = page(api, served, scope, &token, None).await?;
        let take = async |events: Vec<Event>| {
            for event in events {
                if let Event::InitApply(item) = event {
                    items.push(item);
                }
            }
        };
        token = read_page(served, reply, &token, take).await?.1;
        if token.is_empty() {
            return Ok(items);
        }
    }
}

/// Makes the request that a watcher would make, and drops the reply. Returns whether the resource is namespaced, and
/// the outcome of the request.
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
        Verb::List => request(api, &served, scope, verb, &served.url(scope, &[("limit", "1")]), None).await,
        Verb::Watch => watch(api, &served, scope, &Version::Number(0)).await,
    };
    match missing {
        Some(missing) if !matches!(reply, Err(Failure::Forbidden { .. })) => (served.namespaced, Err(missing)),
        _ => (served.namespaced, reply.map(drop)),
    }
}

async fn request<'a>(
    api: &'a Api,
    served: &Served,
    scope: &Scope,
    verb: Verb,
    url: &str,
    via: Option<&Rc<Connection>>,
) -> Result<Reply<'a>, Failure> {
    api.get_via(url, served.media_type(), via).await.map_err(|failure| match failure.code() {
        Some(403) => Failure::Forbidden {
            verb: match verb {
                Verb::List => "list",
                Verb::Watch => "watch",
            },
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

/// Passes the items to `notify` as they arrive. On the first page, whose `token` is empty, [`Event::Init`] comes before
/// them. Returns the page's resource version and its continue token, which is empty on the last page.
pub async fn read_page(
    served: &Served,
    mut reply: Reply<'_>,
    token: &str,
    mut notify: impl AsyncFnMut(Vec<Event>),
) -> Result<(Version, String), Failure> {
    let mut frames = served.list_frames();
    let mut metadata = None;
    let mut events = Vec::new();
    let mut held = 0;
    while let Some(chunk) = reply.chunk().await? {
        for piece in frames.cut(&chunk)? {
            match piece {
                ListPiece::Metadata(_) if metadata.is_some() => return Err(malformed("a list has two versions")),
                ListPiece::Metadata(bytes) => {
                    let (version, _) = metadata.insert(served.list_metadata(bytes)?);
                    if token.is_empty() {
                        events.insert(0, Event::Init(version.number()));
                    }
                }
                ListPiece::Item(bytes) => events.push(Event::InitApply(served.item(bytes)?)),
            }
        }
        if metadata.is_some() || !token.is_empty() {
            notify(std::mem::take(&mut events)).await;
            continue;
        }
        held += chunk.len();
        if held > MAX_HELD_BYTES {
            return Err(malformed(format!("a list has no version in its first {MAX_HELD_BYTES} bytes")));
        }
    }
    frames.finish()?;
    metadata.ok_or_else(|| malformed("a list has no metadata"))
}
