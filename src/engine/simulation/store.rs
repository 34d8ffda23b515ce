//! Simulates etcd, the election of one cluster prefix, and the read and watch of one prefix.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::etcd::{Condition, Observation, Observed};
use crate::leader::Operation;

/// A key with its new value. `None` deletes the key.
pub type Change = (String, Option<Vec<u8>>);
pub type Contents = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Store {
    pub keys: Contents,
    pub revision: i64,
    /// This lists each change since the last wipe, with its revision.
    log: Vec<(i64, String, Option<Vec<u8>>)>,
}

#[derive(Default)]
pub struct Election {
    /// The lease of this process holds the lead.
    pub leader: Option<u64>,
    /// This number changes with each term, and a transaction from another term cannot land.
    pub fence: u64,
    leased: BTreeSet<String>,
}

impl Election {
    pub fn note_leases(&mut self, operations: &[Operation]) {
        let leased = operations.iter().filter(|operation| matches!(operation, Operation::PutLeased(..)));
        self.leased.extend(leased.map(|operation| change(operation).0));
    }

    pub fn end_lease(&mut self, store: &mut Store) {
        self.leader = None;
        self.fence += 1;
        store.commit(self.leased.iter().map(|key| (key.clone(), None)));
    }
}

pub fn change(operation: &Operation) -> Change {
    match operation {
        Operation::Put(key, value) | Operation::PutLeased(key, value) => (text(key), Some(value.clone())),
        Operation::Delete(key) => (text(key), None),
        Operation::DeletePrefix(key) => panic!("promise 3: all of {} is deleted", text(key)),
    }
}

fn text(key: &[u8]) -> String {
    String::from_utf8_lossy(key).into_owned()
}

impl Store {
    pub fn commit(&mut self, changes: impl IntoIterator<Item = Change>) {
        self.revision += 1;
        for (key, value) in changes {
            let old = match &value {
                Some(value) => self.keys.insert(key.clone(), value.clone()),
                None => self.keys.remove(&key),
            };
            if old.is_some() || value.is_some() {
                self.log.push((self.revision, key, value));
            }
        }
    }

    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Vec<u8>)> {
        self.keys.range(prefix.to_owned()..).map_while(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
    }

    pub fn holds(&self, condition: &Condition) -> bool {
        match condition {
            Condition::Exists(key) => self.keys.contains_key(&text(key)),
            Condition::Absent(key) => !self.keys.contains_key(&text(key)),
            Condition::NoneBetween(start, end) => self.keys.range(text(start)..text(end)).next().is_none(),
            Condition::NoneNewer(..) => unreachable!("only `purge` asks this"),
        }
    }

    /// etcd comes back with these contents, and with lower revisions.
    pub fn replace(&mut self, keys: Contents) {
        *self = Self { keys, ..Self::default() };
    }

    pub fn progress(&self, prefix: &str) -> HashMap<String, u64> {
        let mut highest = HashMap::new();
        for (key, value) in self.under(prefix) {
            let folder = format!("{prefix}{}", key.trim_end_matches(|char| char != '/'));
            let version = highest.entry(folder).or_default();
            *version = str::from_utf8(value).unwrap().parse::<u64>().unwrap().max(*version);
        }
        highest
    }
}

#[derive(Default)]
pub struct Mirror {
    /// The read has yet to report these observations, which are in reverse order.
    unread: Vec<Observation>,
    /// Once the watch has begun, it has reported this much of the log.
    position: Option<usize>,
}

impl Mirror {
    /// Returns `None` when everything has been reported.
    pub fn next(&mut self, store: &Store, prefix: &str) -> Option<Observation> {
        let one_key =
            |key: &str, value, revision| Observation::Keys(vec![Observed { key: key.into(), value, revision }]);
        let Some(position) = &mut self.position else {
            let revision = store.revision;
            let page = |(key, value): (&str, &Vec<u8>)| one_key(key, Some(value.clone()), revision);
            self.unread = [Observation::ReadFinished].into_iter().chain(store.under(prefix).map(page)).collect();
            self.position = Some(store.log.len());
            return Some(Observation::ReadStarted(revision));
        };
        if let Some(observation) = self.unread.pop() {
            return Some(observation);
        }
        while let Some((revision, key, value)) = store.log.get(*position) {
            *position += 1;
            if let Some(key) = key.strip_prefix(prefix) {
                return Some(one_key(key, value.clone(), *revision));
            }
        }
        None
    }
}
