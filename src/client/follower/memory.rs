//! Holds keys in memory, and posts each change to the readers' mailboxes before the write returns. An agent's tests use
//! it in place of etcd.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

use super::delta::Edit;
use super::mailbox::{Mailbox, Update};
use super::mirror::Mirror;
use crate::client::scope::Scope;
use crate::client::staleness::Stale;
use crate::etcd::Record;
use crate::keyspace::ClusterPrefix;

#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    records: BTreeMap<Vec<u8>, Record>,
    revision: i64,
    stale: BTreeMap<ClusterPrefix, Stale>,
    readers: Vec<Reader>,
}

struct Reader {
    cluster_prefix: ClusterPrefix,
    mirror: Mirror,
    mailbox: Weak<Mailbox>,
    /// These changes wait while the reader's cluster is stale.
    waiting: Vec<Record>,
}

impl MemoryStore {
    pub fn add_reader(&self, cluster_prefix: ClusterPrefix, scopes: Vec<Scope>, mailbox: &Arc<Mailbox>) {
        // Without writers, the keys always count as complete.
        let mirror = Mirror::new(scopes.into_iter().map(|scope| Scope { writers: Vec::new(), ..scope }).collect());
        let mut contents = self.lock();
        contents.readers.push(Reader { cluster_prefix, mirror, mailbox: Arc::downgrade(mailbox), waiting: Vec::new() });
        contents.commit(Vec::new());
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.lock().records.get(key.as_bytes())?.value.clone()
    }

    /// Returns the names of the folders in `parent`.
    pub fn folders(&self, parent: &str) -> BTreeSet<String> {
        let folder =
            |key: &Vec<u8>| Some(str::from_utf8(key).ok()?.strip_prefix(parent)?.split_once('/')?.0.to_owned());
        self.lock().records.keys().filter_map(folder).collect()
    }

    /// Makes all the edits at one revision, in order.
    pub fn write(&self, edits: Vec<Edit>) {
        self.lock().commit(edits);
    }

    pub fn set_stale(&self, cluster_prefix: &ClusterPrefix, reason: Option<Stale>) {
        let mut contents = self.lock();
        match reason {
            Some(reason) => contents.stale.insert(cluster_prefix.clone(), reason),
            None => contents.stale.remove(cluster_prefix),
        };
        contents.commit(Vec::new());
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    fn commit(&mut self, edits: Vec<Edit>) {
        self.revision += 1;
        self.readers.retain(|reader| reader.mailbox.strong_count() > 0);
        for (key, value) in edits {
            let record = Record { key, value, revision: self.revision, lease: 0 };
            self.readers.iter_mut().for_each(|reader| reader.waiting.push(record.clone()));
            match record.value {
                Some(_) => self.records.insert(record.key.clone(), record),
                None => self.records.remove(&record.key),
            };
        }
        for reader in &mut self.readers {
            let Some(mailbox) = reader.mailbox.upgrade() else { continue };
            match self.stale.get(&reader.cluster_prefix) {
                Some(reason) => mailbox.report(reason.clone().now()),
                None => mailbox.post(reader.catch_up(&self.records, self.revision), None),
            }
        }
    }
}

impl Reader {
    fn catch_up(&mut self, records: &BTreeMap<Vec<u8>, Record>, revision: i64) -> Update {
        let mirror = &mut self.mirror;
        for record in self.waiting.drain(..) {
            if mirror.key_ranges.iter().any(|key_range| key_range.contains(&record.key)) {
                mirror.apply(record);
            }
        }
        mirror.release_deletes();
        let unread = if mirror.revision == 0 { mirror.key_ranges.iter().cloned().collect() } else { Vec::new() };
        mirror.read_from(records, unread);
        mirror.revision = revision;
        let delta = std::mem::take(&mut mirror.delta);
        Update { delta, revision: Some(revision), current_until: Some(SystemTime::now()), ..Update::default() }
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("MemoryStore")
    }
}
