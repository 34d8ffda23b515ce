//! Carries out a reader's requests on a real connection.

use std::collections::{BTreeSet, VecDeque};

use etcd_client::proto::PbTxnOpResponse;
use etcd_client::{GetOptions, GetResponse, Txn, TxnOp};
use tokio::time::Instant;

use super::connection::{Connection, Etcd};
use super::error::Error;
use super::key_range::{KeyRange, range_end};
use super::read::{MAX_PAGE_KEYS, PAGE_BYTES};
use super::reader::{Answer, Consistency, Detail, Member, Query, Store};
use super::record::Record;
use super::watchers::Watchers;

/// This is etcd's default limit on the operations in a transaction. The batch is halved if etcd refuses it.
const MAX_OPERATIONS: usize = 128;

/// Most sets of peers fit in the first page.
const FIRST_PAGE_KEYS: usize = 256;

/// This is a part of a query that has yet to be read.
struct Page {
    query: usize,
    start: Vec<u8>,
    keys: usize,
    /// This is an estimate from the previous page. It is 0 for the first page.
    bytes: usize,
}

impl Store for Etcd {
    type Member = Connection;

    async fn connect(&self, probe: &str, opened: impl Fn()) -> Result<Connection, Error> {
        self.connect_and_report(probe, opened).await
    }
}

impl Member for Connection {
    type Stream = Watchers;

    async fn query(
        &self,
        queries: &[Query],
        mut revision: i64,
        mut answered: impl FnMut(Instant, &mut [Answer]),
    ) -> Result<(Vec<Answer>, i64), Error> {
        let mut answers = vec![Answer::default(); queries.len()];
        let first_page =
            |query: usize| Page { query, start: queries[query].start.clone(), keys: FIRST_PAGE_KEYS, bytes: 0 };
        let mut pages: VecDeque<_> = (0..queries.len()).map(first_page).collect();
        let mut max_operations = MAX_OPERATIONS;
        while !pages.is_empty() {
            let mut operations = Vec::new();
            let mut bytes = 0;
            for page in pages.iter().take(max_operations) {
                operations.push(page.operation(&queries[page.query], revision));
                bytes += page.bytes;
                if bytes >= PAGE_BYTES / 2 {
                    break;
                }
            }
            let asked = operations.len();
            let sent = Instant::now();
            let transaction = &Txn::new().and_then(operations);
            let reply = match self.call(|| async move { self.kv.clone().txn(transaction.clone()).await }).await {
                Err(Error::TooManyOperations) if asked > 1 => {
                    max_operations = asked / 2;
                    continue;
                }
                Err(error) if error.is_server_timeout() => continue,
                reply => reply?,
            };
            if revision == 0 {
                revision = reply.header().map_or(0, |header| header.revision());
            }
            // The reply's own accessor would copy every key and value.
            let mut responses = reply.0.responses.into_iter().filter_map(|each| each.response);
            for page in Vec::from_iter(pages.drain(..asked)) {
                let Some(PbTxnOpResponse::ResponseRange(found)) = responses.next() else {
                    return Err(Error::Unavailable("etcd left a read unanswered".to_owned()));
                };
                let mut found = GetResponse(found);
                let answer = &mut answers[page.query];
                answer.count = answer.count.max(found.count() as usize);
                let most_keys = answer.count.div_ceil(queries[page.query].min_pages);
                pages.extend(page.next(&found, most_keys));
                answer.records.extend(found.take_kvs().into_iter().map(Record::from));
            }
            answered(sent, &mut answers);
        }
        Ok((answers, revision))
    }

    async fn probe(&self, key: &str, consistency: Consistency) -> Result<(), Error> {
        let options = GetOptions::new().with_count_only();
        let options = if consistency == Consistency::Serializable { options.with_serializable() } else { options };
        // The gRPC proxy would answer a plain read from its cache.
        self.commit(Vec::new(), vec![TxnOp::get(key, Some(options))]).await.map(drop)
    }

    async fn time_to_live(&self, lease: i64) -> Result<i64, Error> {
        Ok(self.call(|| async move { self.client.lease_client().time_to_live(lease, None).await }).await?.ttl())
    }

    async fn folders(&self, parent: &str, most: usize) -> Result<Vec<String>, Error> {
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

    async fn watch(&self, key_ranges: &BTreeSet<KeyRange>, revision: i64) -> Result<Watchers, Error> {
        Watchers::open(self, key_ranges, revision).await
    }
}

impl Page {
    fn operation(&self, query: &Query, revision: i64) -> TxnOp {
        let options = GetOptions::new().with_range(&*query.end).with_revision(revision);
        let options = match query.detail {
            Detail::Count => options.with_count_only(),
            Detail::Keys => options.with_limit(self.keys as i64).with_keys_only(),
            Detail::Values => options.with_limit(self.keys as i64),
        };
        TxnOp::get(&*self.start, Some(options))
    }

    fn next(&self, found: &GetResponse, most_keys: usize) -> Option<Self> {
        let last = found.kvs().last().filter(|_| found.more())?;
        let bytes: usize = found.kvs().iter().map(|kv| kv.key().len() + kv.value().len()).sum();
        let bytes_per_key = bytes.div_ceil(found.kvs().len());
        let keys = (PAGE_BYTES / bytes_per_key).clamp(1, most_keys.clamp(FIRST_PAGE_KEYS, MAX_PAGE_KEYS));
        let bytes = bytes_per_key * keys.min(found.count() as usize);
        Some(Self { query: self.query, start: [last.key(), b"\0"].concat(), keys, bytes })
    }
}
