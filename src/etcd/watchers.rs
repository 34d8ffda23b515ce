//! Runs several watchers on one stream, so that etcd can report that all of them have reached a revision.

use std::collections::{BTreeSet, HashMap, VecDeque};

use etcd_client::{WatchOptions, WatchRequestSender, WatchResponse, WatchResponseStream};

use super::connection::Connection;
use super::error::Error;
use super::key_range::KeyRange;
use super::read::checked;
use super::reader::{Notice, Route, Stream};
use super::record::Record;

/// etcd gives a watcher the id that the client asks for. The gRPC proxy counts from 0 instead, so the first id shows
/// whether there is a proxy.
const FIRST_ID: i64 = 1;
/// A reply with this id applies to the whole stream.
const ALL_WATCHERS: i64 = -1;

enum StreamRequest {
    Watch(i64, KeyRange, i64),
    Cancel(i64),
    Progress,
}

pub struct Watchers {
    route: Route,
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
    pub(super) async fn open(
        connection: &Connection,
        key_ranges: &BTreeSet<KeyRange>,
        revision: i64,
    ) -> Result<Self, Error> {
        let first = key_ranges.first().ok_or_else(|| Error::Unavailable("there is nothing to watch".to_owned()))?;
        let (stream, id) = connection.open_watch(first.start(), options(FIRST_ID, first, revision)).await?;
        let (requests, replies) = stream.split();
        let mut watchers = Self {
            route: if id == FIRST_ID { Route::Direct } else { Route::Proxy },
            requests,
            replies,
            queued: VecDeque::new(),
            key_ranges: [(id, first.clone())].into(),
            last_id: id,
            unconfirmed: 0,
        };
        watchers.amend(key_ranges, revision);
        Ok(watchers)
    }

    fn is_from_cancelled(&self, reply: &WatchResponse) -> bool {
        !reply.created() && reply.watch_id() != ALL_WATCHERS && !self.key_ranges.contains_key(&reply.watch_id())
    }

    fn receive(&mut self, reply: WatchResponse) -> Option<Notice> {
        if reply.created() {
            self.unconfirmed = self.unconfirmed.saturating_sub(1);
            None
        } else if reply.watch_id() == ALL_WATCHERS {
            // etcd holds back a watcher's events until it has confirmed the watcher, and a progress reply can overtake
            // those events.
            reply.header().filter(|_| self.unconfirmed == 0).map(|header| Notice::Progress(header.revision()))
        } else {
            (!reply.events().is_empty()).then(|| Notice::Changes(Record::of_events(reply).collect()))
        }
    }
}

impl Stream for Watchers {
    fn route(&self) -> Route {
        self.route
    }

    fn amend(&mut self, key_ranges: &BTreeSet<KeyRange>, revision: i64) {
        let mut new = BTreeSet::from_iter(key_ranges);
        let unwanted = self.key_ranges.extract_if(|_, key_range| !new.remove(key_range));
        self.queued.extend(unwanted.map(|(id, _)| StreamRequest::Cancel(id)));
        for key_range in new {
            self.last_id += 1;
            self.unconfirmed += 1;
            self.key_ranges.insert(self.last_id, key_range.clone());
            self.queued.push_back(StreamRequest::Watch(self.last_id, key_range.clone(), revision));
        }
    }

    fn request_progress(&mut self) {
        self.queued.push_back(StreamRequest::Progress);
    }

    async fn next(&mut self) -> Result<Notice, Error> {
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
    WatchOptions::new().with_watch_id(id).with_range(key_range.end()).with_start_revision(revision + 1)
}
