//! Defines all that a reader asks of etcd. The real connection implements it, and so does the model in the tests.

use std::collections::BTreeSet;
use std::time::SystemTime;

use tokio::time::Instant;

use super::error::Error;
use super::key_range::KeyRange;
use super::record::Record;

pub trait Store {
    type Member: Member;

    /// Returns a connection to the first member that answers a linearizable read of the key `probe`. It calls
    /// `opened` for each connection that is ready to send that read.
    async fn connect(&self, probe: &str, opened: impl Fn()) -> Result<Self::Member, Error>;

    /// Returns the time on the reader's own clock.
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

/// This is one connection to one member. Every request fails once the connection has broken.
pub trait Member {
    type Stream: Stream;

    /// Answers all queries at `revision`, where 0 means the latest. Returns the answers and the revision that was read.
    /// After each page it calls `answered`, with the time at which it asked for that page and the answers so far. The
    /// records that `answered` takes are not returned.
    async fn query(
        &self,
        queries: &[Query],
        revision: i64,
        answered: impl FnMut(Instant, &mut [Answer]),
    ) -> Result<(Vec<Answer>, i64), Error>;

    async fn probe(&self, key: &str, consistency: Consistency) -> Result<(), Error>;

    /// Returns the seconds that a lease has left.
    async fn time_to_live(&self, lease: i64) -> Result<i64, Error>;

    /// Returns the names of the first `most` folders in `parent`.
    async fn folders(&self, parent: &str, most: usize) -> Result<Vec<String>, Error>;

    /// Opens a stream with a watcher for each key range, which reports the changes after `revision`.
    async fn watch(&self, key_ranges: &BTreeSet<KeyRange>, revision: i64) -> Result<Self::Stream, Error>;
}

pub trait Stream {
    fn route(&self) -> Route;

    /// Adds and cancels watchers so that exactly these key ranges are watched. New watchers start after `revision`.
    fn amend(&mut self, key_ranges: &BTreeSet<KeyRange>, revision: i64);

    /// etcd ignores a progress request while a watcher is catching up.
    fn request_progress(&mut self);

    /// Sends the queued requests, and returns the next notice. The future is safe to cancel.
    async fn next(&mut self) -> Result<Notice, Error>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Consistency {
    /// The member answers once it has caught up with the others.
    Linearizable,
    /// The member answers from what it has.
    Serializable,
}

pub struct Query {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
    pub detail: Detail,
    /// A large answer is split into about this many pages or more.
    pub min_pages: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Count,
    Keys,
    Values,
}

impl Query {
    pub fn new(key_range: &KeyRange, detail: Detail) -> Self {
        Self { start: key_range.start().into(), end: key_range.end(), detail, min_pages: 1 }
    }

    /// Asks for one key, without its value.
    pub fn of_key(key: &[u8]) -> Self {
        Self { start: key.to_vec(), end: [key, b"\0"].concat(), detail: Detail::Keys, min_pages: 1 }
    }
}

#[derive(Clone, Default)]
pub struct Answer {
    pub count: usize,
    pub records: Vec<Record>,
}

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
}
