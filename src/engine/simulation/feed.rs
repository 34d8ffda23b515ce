//! Answers a real watcher's requests from the simulated cluster, one small step at a time.

use std::time::Duration;

use super::cluster::{Cluster, Object};
use crate::source::watcher::{LONGEST_WAIT, Request, Response, Watcher};
use crate::source::{Event, Failure, Selection, Served, Version};

pub struct Feed {
    pub selection: Selection,
    watcher: Watcher,
    doing: Doing,
    pub is_relist_wanted: bool,
}

enum Doing {
    Asking(Request),
    Listing { version: u64, rest: Vec<Object> },
    Watching { version: u64, since: Duration },
    Waiting { until: Duration },
}

impl Feed {
    pub fn new(selection: Selection, seed: u64) -> Self {
        let watcher = Watcher::new(selection.is_first, LONGEST_WAIT, seed);
        Self { selection, watcher, doing: Doing::Asking(Request::Resolve), is_relist_wanted: false }
    }

    /// Returns whether anything happened.
    pub fn advance(&mut self, cluster: &Cluster, now: Duration, notify: &mut impl FnMut(Event)) -> bool {
        let Selection { target, scope, .. } = &self.selection;
        let response = match &mut self.doing {
            Doing::Waiting { until } if now < *until => return false,
            Doing::Waiting { .. } | Doing::Asking(Request::Wait(_)) => Response::Waited,
            Doing::Asking(Request::Resolve) => {
                let target = target.clone();
                let api_version = String::new();
                Response::Resolved(Served { target, api_version, kind: String::new(), namespaced: true })
            }
            Doing::Asking(Request::Watch(_) | Request::Resume(_)) | Doing::Watching { .. } if self.is_relist_wanted => {
                Response::RelistWanted
            }
            // As on a real server, a watch that is open outlasts its permission.
            Doing::Asking(_) if cluster.forbids(target, scope) => {
                Response::Failed(Failure::Forbidden { verb: "list", resource: String::new(), place: String::new() })
            }
            Doing::Asking(Request::List(_)) => {
                let rest =
                    cluster.objects.values().filter(|object| object.name.is_in(target, scope)).copied().collect();
                self.doing = Doing::Listing { version: cluster.version(), rest };
                notify(Event::Init(cluster.version()));
                return true;
            }
            Doing::Listing { version, rest } => {
                if let Some(object) = rest.pop() {
                    notify(Event::InitApply(object.name.item(object.version, Some(object))));
                    return true;
                }
                notify(Event::InitDone);
                Response::Listed(Version::Number(*version))
            }
            Doing::Asking(Request::Watch(from) | Request::Resume(from))
                if from.version.number() < cluster.compacted =>
            {
                Response::Failed(expired())
            }
            Doing::Asking(Request::Watch(from) | Request::Resume(from)) => {
                self.doing = Doing::Watching { version: from.version.number(), since: now };
                notify(Event::Following);
                return true;
            }
            Doing::Watching { version, .. } => {
                let Some(next) = (*version + 1..=cluster.version()).find(|at| cluster.at(*at).0.is_in(target, scope))
                else {
                    return false;
                };
                let (name, object) = cluster.at(next);
                *version = next;
                notify(if object.is_some() { Event::Apply } else { Event::Delete }(name.item(next, object)));
                return true;
            }
        };
        self.respond(response, now, notify);
        true
    }

    pub fn is_watching(&self) -> bool {
        matches!(self.doing, Doing::Watching { .. })
    }

    pub fn bookmark(&mut self, cluster: &Cluster, notify: &mut impl FnMut(Event)) {
        let Selection { target, scope, .. } = &self.selection;
        if let Doing::Watching { version, .. } = &mut self.doing
            && !(*version + 1..=cluster.version()).any(|at| cluster.at(at).0.is_in(target, scope))
        {
            *version = cluster.version();
            notify(Event::Bookmark(*version));
        }
    }

    /// Ends whatever request is under way. With no failure, it ends only a watch.
    pub fn interrupt(&mut self, failure: Option<Failure>, now: Duration, notify: &mut impl FnMut(Event)) {
        let response = match (&self.doing, failure) {
            (Doing::Watching { version, since }, failure) => {
                Response::WatchEnded { version: Version::Number(*version), lasted: now - *since, failure }
            }
            (Doing::Asking(_) | Doing::Listing { .. }, Some(failure)) => Response::Failed(failure),
            _ => return,
        };
        self.respond(response, now, notify);
    }

    fn respond(&mut self, response: Response, now: Duration, notify: &mut impl FnMut(Event)) {
        let (event, request) = self.watcher.step(response);
        self.is_relist_wanted &= !matches!(request, Request::List(_));
        self.doing = match request {
            Request::Wait(duration) => Doing::Waiting { until: now + duration },
            request => Doing::Asking(request),
        };
        event.into_iter().for_each(notify);
    }
}

pub fn expired() -> Failure {
    Failure::Status { code: 410, message: String::new(), retry_after: None }
}
