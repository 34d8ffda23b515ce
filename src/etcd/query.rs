//! Holds the requests that a reader makes: reads of several key ranges at one revision, and small queries about past
//! revisions.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use etcd_client::{GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse, WatchResponse};
use futures_util::stream::{self, StreamExt};

use super::connection::Connection;
use super::error::Error;
use super::key_range::{KeyRange, range_end};

const READS_AT_ONCE: usize = 16;
/// This is etcd's default limit on the operations in a transaction. The batch is halved if etcd refuses it.
const QUESTIONS_AT_ONCE: usize = 128;

/// A record is a key as it was read, or a change to a key.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub key: Vec<u8>,
    /// The value is `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
    pub revision: i64,
    /// The version counts the writes to the key since it was created.
    pub version: i64,
    pub has_lease: bool,
}

impl Record {
    /// Returns the changes that a watcher reports, without a copy of their keys and values.
    pub(super) fn of_events(reply: WatchResponse) -> impl Iterator<Item = Self> {
        reply.0.events.into_iter().filter_map(|event| Some(KeyValue(event.kv?).into()))
    }
}

impl From<KeyValue> for Record {
    fn from(kv: KeyValue) -> Self {
        let revision = kv.mod_revision();
        let version = kv.version();
        let has_lease = kv.lease() != 0;
        let (key, value) = kv.into_key_value();
        // A delete event has version 0.
        Self { key, value: (version > 0).then_some(value), revision, version, has_lease }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    Count(KeyRange),
    /// The answer is the key's mod revision, or 0 if the key does not exist.
    ModRevision(Vec<u8>),
    /// The answer is the [`checksum`] of the key's value. etcd sends the whole value, and the checksum is computed
    /// here.
    Checksum(Vec<u8>),
    /// The answer is 1 if a key in the range was written after this revision, and 0 otherwise. etcd must load the key
    /// range to answer.
    WrittenAfter(KeyRange, i64),
}

pub fn checksum(value: Option<&[u8]>) -> i64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value) as i64
}

impl Connection {
    /// Reads all the keys of the key ranges at `revision`, where 0 means the latest. Returns the keys and the revision
    /// that was read.
    pub async fn read_key_ranges(
        &self,
        key_ranges: &[KeyRange],
        mut revision: i64,
    ) -> Result<(Vec<Record>, i64), Error> {
        let mut records = Vec::new();
        let mut rest = key_ranges;
        if let (0, [first, others @ ..]) = (revision, key_ranges) {
            (records, revision) = self.read_key_range(first, 0).await?;
            rest = others;
        }
        let reads: Vec<_> = rest.iter().map(|key_range| self.read_key_range::<Record>(key_range, revision)).collect();
        let mut reads = stream::iter(reads).buffer_unordered(READS_AT_ONCE);
        while let Some(read) = reads.next().await {
            records.extend(read?.0);
        }
        Ok((records, revision))
    }

    /// Answers each question at the revision that is paired with it. Returns the answers and the store's current
    /// revision.
    pub async fn ask(&self, questions: &[(Question, i64)]) -> Result<(Vec<i64>, i64), Error> {
        let mut answers = Vec::new();
        let mut revision = 0;
        let mut at_once = QUESTIONS_AT_ONCE;
        while answers.len() < questions.len() {
            let asked = &questions[answers.len()..questions.len().min(answers.len() + at_once)];
            let transaction = &Txn::new().and_then(asked.iter().map(operation).collect::<Vec<_>>());
            let reply = match self.call(|| async move { self.kv.clone().txn(transaction.clone()).await }).await {
                Err(Error::TooManyOperations) if asked.len() > 1 => {
                    at_once = asked.len() / 2;
                    continue;
                }
                reply => reply?,
            };
            revision = reply.header().map_or(0, |header| header.revision());
            let mut responses = reply.op_responses().into_iter();
            for (question, _) in asked {
                let Some(TxnOpResponse::Get(found)) = responses.next() else {
                    return Err(Error::Unavailable("etcd left a question unanswered".to_owned()));
                };
                answers.push(match question {
                    Question::Count(_) => found.count(),
                    Question::Checksum(_) => checksum(found.kvs().first().map(KeyValue::value)),
                    Question::WrittenAfter(..) => found.kvs().len() as i64,
                    Question::ModRevision(_) => found.kvs().first().map_or(0, KeyValue::mod_revision),
                });
            }
        }
        Ok((answers, revision))
    }

    /// Returns the names of the first `most` folders in `parent`.
    pub async fn folders(&self, parent: &str, most: usize) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        let mut start = parent.as_bytes().to_vec();
        let end = range_end(parent);
        for _ in 0..most {
            let Some(key) = self.keys_between(&start, &end, 1).await?.pop() else { break };
            start = [&key[..], b"\0"].concat();
            if let Some((name, _)) = str::from_utf8(&key).ok().and_then(|key| key.strip_prefix(parent)?.split_once('/'))
            {
                start = range_end(&format!("{parent}{name}/"));
                names.push(name.to_owned());
            }
        }
        Ok(names)
    }
}

fn operation((question, revision): &(Question, i64)) -> TxnOp {
    let options = GetOptions::new().with_revision(*revision);
    match question {
        Question::Count(key_range) => {
            TxnOp::get(key_range.start(), Some(options.with_range(key_range.end()).with_count_only()))
        }
        Question::WrittenAfter(key_range, after) => {
            let options = options.with_range(key_range.end()).with_min_mod_revision(after + 1);
            TxnOp::get(key_range.start(), Some(options.with_keys_only().with_limit(1)))
        }
        Question::Checksum(key) => TxnOp::get(&key[..], Some(options)),
        Question::ModRevision(key) => TxnOp::get(&key[..], Some(options.with_keys_only())),
    }
}
