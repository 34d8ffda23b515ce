//! Runs several watchers on one stream, so that etcd can report that all of them have reached a revision.

use std::collections::{BTreeMap, HashMap, VecDeque};

use etcd_client::{WatchOptions, WatchRequestSender, WatchResponse, WatchResponseStream};

use super::connection::Connection;
use super::error::Error;
use super::key_range::KeyRange;
use super::query::Record;
use super::read::checked;

/// etcd gives a watcher the id that the client asks for. The gRPC proxy counts from 0 instead, so the first id shows
/// whether there is a proxy.
const FIRST_ID: i64 = 1;
/// A reply with this id applies to the whole stream.
const ALL_WATCHERS: i64 = -1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Route {
    #[default]
    Direct,
    /// The stream goes through etcd's gRPC proxy. The proxy answers no progress request, and a stream through it
    /// outlives the store behind it.
    Proxy,
}

#[derive(Debug)]
pub enum Notice {
    /// These changes come from one watcher. They are in order, and no revision is split between two notices.
    Changes(Vec<Record>),
    /// Every watcher has delivered all its changes up to this revision.
    Progress(i64),
    /// The watcher of this key range has delivered all its changes up to this revision.
    Reached(KeyRange, i64),
}

enum StreamRequest {
    Watch(i64, KeyRange, i64),
    Cancel(i64),
    Progress,
}

pub struct Watchers {
    pub route: Route,
    requests: WatchRequestSender,
    replies: WatchResponseStream,
    /// These requests are sent while replies are being read, because etcd accepts no more requests from a client that
    /// does not read.
    queued: VecDeque<StreamRequest>,
    key_ranges: HashMap<i64, KeyRange>,
    last_id: i64,
    unconfirmed: usize,
}

impl Watchers {
    /// Watches for changes in `key_range` after `revision`.
    pub async fn open(connection: &Connection, key_range: &KeyRange, revision: i64) -> Result<Self, Error> {
        let (stream, id) = connection.open_watch(key_range.start(), options(FIRST_ID, key_range, revision)).await?;
        let (requests, replies) = stream.split();
        Ok(Self {
            route: if id == FIRST_ID { Route::Direct } else { Route::Proxy },
            requests,
            replies,
            queued: VecDeque::new(),
            key_ranges: [(id, key_range.clone())].into(),
            last_id: id,
            unconfirmed: 0,
        })
    }

    pub fn add(&mut self, key_range: KeyRange, revision: i64) {
        self.last_id += 1;
        self.unconfirmed += 1;
        self.key_ranges.insert(self.last_id, key_range.clone());
        self.queued.push_back(StreamRequest::Watch(self.last_id, key_range, revision));
    }

    /// Adds and cancels watchers so that exactly the `wanted` key ranges are watched. A new watcher starts after the
    /// revision that is paired with its key range.
    pub fn amend(&mut self, wanted: &[(KeyRange, i64)]) {
        let mut new: BTreeMap<_, _> = wanted.iter().map(|(key_range, revision)| (key_range, *revision)).collect();
        let unwanted = self.key_ranges.extract_if(|_, key_range| new.remove(key_range).is_none());
        self.queued.extend(unwanted.map(|(id, _)| StreamRequest::Cancel(id)));
        new.into_iter().for_each(|(key_range, revision)| self.add(key_range.clone(), revision));
    }

    /// etcd ignores a progress request while a watcher is catching up.
    pub fn request_progress(&mut self) {
        self.queued.push_back(StreamRequest::Progress);
    }

    /// Sends the queued requests, and returns the next notice. The future is safe to cancel.
    pub async fn next(&mut self) -> Result<Notice, Error> {
        loop {
            tokio::select! {
                biased;
                sent = send(&mut self.requests, self.queued.front()) => {
                    sent?;
                    self.queued.pop_front();
                }
                reply = self.replies.message() => {
                    let reply = reply?;
                    if reply.as_ref().is_some_and(|reply| self.is_from_cancelled(reply)) {
                        continue;
                    }
                    if let Some(notice) = self.receive(checked(reply)?) {
                        return Ok(notice);
                    }
                }
            }
        }
    }

    fn is_from_cancelled(&self, reply: &WatchResponse) -> bool {
        !reply.created() && reply.watch_id() != ALL_WATCHERS && !self.key_ranges.contains_key(&reply.watch_id())
    }

    fn receive(&mut self, reply: WatchResponse) -> Option<Notice> {
        let revision = reply.header().map_or(0, |header| header.revision());
        if reply.created() {
            self.unconfirmed = self.unconfirmed.saturating_sub(1);
            None
        } else if reply.watch_id() == ALL_WATCHERS {
            // etcd holds back a watcher's events until it has confirmed the watcher, and a progress reply can overtake
            // those events.
            (self.unconfirmed == 0).then_some(Notice::Progress(revision))
        } else if reply.events().is_empty() {
            Some(Notice::Reached(self.key_ranges.get(&reply.watch_id())?.clone(), revision))
        } else {
            Some(Notice::Changes(Record::of_events(reply).collect()))
        }
    }
}

async fn send(requests: &mut WatchRequestSender, request: Option<&StreamRequest>) -> Result<(), etcd_client::Error> {
    match request {
        Some(StreamRequest::Watch(id, key_range, revision)) => {
            requests.watch(key_range.start(), Some(options(*id, key_range, *revision))).await
        }
        Some(StreamRequest::Cancel(id)) => requests.cancel(*id).await,
        Some(StreamRequest::Progress) => requests.request_progress().await,
        None => std::future::pending().await,
    }
}

fn options(id: i64, key_range: &KeyRange, revision: i64) -> WatchOptions {
    let options = WatchOptions::new().with_watch_id(id).with_range(key_range.end());
    options.with_start_revision(revision + 1).with_progress_notify()
}
