//! Simulates etcd, its gRPC proxy and a reflector, in order to answer a follower's requests in tests.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;

use super::{Completion, Request};
use crate::etcd::{Error, KeyRange, Notice, Question, Record, Route, checksum};
use crate::keyspace::ClusterPrefix;
use crate::messages::v1::Live;

pub const FOLDERS: [&str; 2] = ["pods", "services"];

pub fn cluster_prefix() -> ClusterPrefix {
    ClusterPrefix::v1("/ksr", "default").unwrap()
}

fn is_object(key: &[u8]) -> bool {
    FOLDERS.iter().any(|folder| key.starts_with(cluster_prefix().objects(folder).as_bytes()))
}

/// Decodes a value. Every value is a stamp, which is a number that rises with each change in the cluster.
pub fn stamp(value: &[u8]) -> u64 {
    u64::from_be_bytes(value.try_into().unwrap())
}

#[derive(Clone, Default)]
pub struct ModelStore {
    log: Vec<Record>,
    current: BTreeMap<Vec<u8>, Record>,
    pub revision: i64,
    compacted: i64,
}

impl ModelStore {
    fn new() -> Self {
        Self { revision: 1, ..Self::default() }
    }

    fn at(&self, revision: i64) -> BTreeMap<Vec<u8>, Record> {
        let latest = self.log.iter().take_while(|record| record.revision <= revision);
        let mut keys: BTreeMap<_, _> = latest.map(|record| (record.key.clone(), record.clone())).collect();
        keys.retain(|_, record| record.value.is_some());
        keys
    }

    /// Returns the stamp that each object had at `revision`.
    pub fn objects_at(&self, revision: i64) -> BTreeMap<Vec<u8>, u64> {
        let objects = self.at(revision).into_iter().filter(|(key, _)| is_object(key));
        objects.map(|(key, record)| (key, stamp(&record.value.unwrap()))).collect()
    }

    fn commit(&mut self, writes: Vec<(Vec<u8>, Option<Vec<u8>>)>) {
        let revision = self.revision + 1;
        for (key, value) in writes {
            let version = self.current.remove(&key).map_or(0, |old| old.version);
            if value.is_some() || version > 0 {
                let (version, has_lease) = (if value.is_some() { version + 1 } else { 0 }, key.ends_with(b"live"));
                let record = Record { key, value, revision, version, has_lease };
                self.current.extend(record.value.is_some().then(|| (record.key.clone(), record.clone())));
                self.log.push(record);
                self.revision = revision;
            }
        }
    }

    /// Reads all keys as etcd does, where revision 0 means the latest revision.
    fn read(&self, revision: i64) -> Result<BTreeMap<Vec<u8>, Record>, Error> {
        match revision {
            0 => Ok(self.current.clone()),
            _ if revision > self.revision => Err(Error::FutureRevision),
            _ if revision < self.compacted => Err(Error::Compacted),
            _ => Ok(self.at(revision)),
        }
    }

    fn answer(&self, question: &Question, revision: i64) -> Result<i64, Error> {
        let keys = self.read(revision)?;
        Ok(match question {
            Question::Count(key_range) => keys.keys().filter(|key| key_range.contains(key)).count() as i64,
            Question::WrittenAfter(key_range, after) => {
                keys.values().any(|record| key_range.contains(&record.key) && record.revision > *after).into()
            }
            Question::Checksum(key) => checksum(keys.get(key).and_then(|record| record.value.as_deref())),
            Question::ModRevision(key) => keys.get(key).map_or(0, |record| record.revision),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Disconnect,
    HandOver,
    ReflectorStops,
    /// Somebody deletes all of ksr's keys at once.
    DeleteAll,
    Compact,
    Wipe,
    BackUp,
    Restore,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ReflectorState {
    #[default]
    Down,
    Starting,
    Repairing,
    Following,
}

#[derive(Default)]
pub struct World {
    pub now: Duration,
    pub store: ModelStore,
    pub cluster: BTreeMap<Vec<u8>, u64>,
    /// This maps each key to the stamp at which its object was last deleted.
    pub deleted: BTreeMap<Vec<u8>, u64>,
    /// The world injects these faults at random. If the list is empty, the cluster does not change either.
    pub faults: &'static [Fault],
    /// This counts how often the store has been wiped or restored.
    pub replacements: usize,
    /// A progress notification has been sent since the watchers were started.
    pub has_sent_progress: bool,
    /// Progress notifications can overtake events, as in etcd before 3.4.31 and 3.5.13.
    pub sends_progress_early: bool,
    pub route: Route,
    random: fastrand::Rng,
    stamp: u64,
    reflector: ReflectorState,
    term: i64,
    backup: Option<ModelStore>,
    is_connected: bool,
    /// Each watcher is paired with the last revision that it has sent.
    watchers: Vec<(KeyRange, i64)>,
    /// Newer releases of etcd send no progress notification until the store has reached this start revision.
    latest_start: i64,
    /// New watchers that are behind send nothing until this time, because etcd can be slow to catch them up.
    silent_until: Duration,
    owes_progress: bool,
}

impl World {
    pub fn new(route: Route, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { now: Duration::from_secs(1), store: ModelStore::new(), route, random, ..Self::default() }
    }

    pub fn carry_out(&mut self, request: Request) -> Completion {
        self.tick();
        if let Request::Connect(time) = request {
            while self.now < time {
                self.tick();
            }
            (self.is_connected, self.watchers) = (true, Vec::new());
            return Completion::Connected { can_read_lag: true };
        }
        self.answer(request).unwrap_or_else(Completion::Failed)
    }

    fn answer(&mut self, request: Request) -> Result<Completion, Error> {
        self.check_connection()?;
        Ok(match request {
            Request::Connect(_) => unreachable!(),
            Request::Read(key_ranges, revision) => {
                let all = self.store.read(revision)?.into_values();
                let found = all.filter(|each| key_ranges.iter().any(|key_range| key_range.contains(&each.key)));
                Completion::Read(found.collect(), if revision == 0 { self.store.revision } else { revision })
            }
            Request::Ask(questions) => {
                let answers = questions.iter().map(|(question, revision)| self.store.answer(question, *revision));
                Completion::Answered(answers.collect::<Result<_, _>>()?, self.store.revision)
            }
            Request::Watch(watchers) => {
                if watchers.iter().any(|(_, after)| after + 1 < self.store.compacted) {
                    return Err(Error::Compacted);
                }
                self.latest_start = watchers.iter().map(|(_, after)| after + 1).max().unwrap_or(0);
                self.silent_until = self.now + Duration::from_secs(if self.random.u8(..4) == 0 { 2 } else { 0 });
                (self.watchers, self.owes_progress) = (watchers, false);
                self.has_sent_progress = false;
                Completion::Watching(self.route)
            }
            Request::Amend(mut watchers) => {
                for (key_range, after) in &mut watchers {
                    match self.watchers.iter().find(|(watched, _)| watched == key_range) {
                        Some((_, given)) => *after = *given,
                        None if *after + 1 < self.store.compacted => self.is_connected = false,
                        None => self.latest_start = self.latest_start.max(*after + 1),
                    }
                }
                self.watchers = watchers;
                Completion::Received(None)
            }
            Request::Listen { until, request_progress } => {
                self.owes_progress |= request_progress;
                loop {
                    let notice = self.notice();
                    if notice.is_some() || self.now >= until {
                        break Completion::Received(notice);
                    }
                    self.tick();
                    self.check_connection()?;
                }
            }
        })
    }

    fn sends_progress(&self) -> bool {
        self.route == Route::Direct && self.latest_start <= self.store.revision
    }

    fn check_connection(&self) -> Result<(), Error> {
        if self.is_connected { Ok(()) } else { Err(Error::Unavailable("cut".to_owned())) }
    }

    fn unsent(&self, watcher: usize) -> impl Iterator<Item = &Record> {
        let (key_range, after) = &self.watchers[watcher];
        let start = self.store.log.partition_point(|record| record.revision <= *after);
        self.store.log[start..].iter().filter(|record| key_range.contains(&record.key))
    }

    fn is_behind(&self) -> bool {
        (0..self.watchers.len()).any(|watcher| self.unsent(watcher).next().is_some())
    }

    /// Returns the next notice. Events come from one random watcher, so the other watchers fall behind.
    fn notice(&mut self) -> Option<Notice> {
        if self.now < self.silent_until && self.is_behind() {
            return None;
        }
        if std::mem::take(&mut self.owes_progress)
            && (self.sends_progress_early || !self.is_behind())
            && self.sends_progress()
        {
            self.has_sent_progress = true;
            return Some(Notice::Progress(self.store.revision));
        }
        let watcher = self.random.usize(..self.watchers.len().max(1));
        self.watchers.get(watcher)?;
        let revisions = self.random.i64(0..4);
        let Some(first) = self.unsent(watcher).next().map(|record| record.revision) else {
            let (key_range, after) = &mut self.watchers[watcher];
            (self.random.u16(..2000) == 0 && *after < self.store.revision).then_some(())?;
            *after = self.store.revision;
            return Some(Notice::Reached(key_range.clone(), *after));
        };
        let records: Vec<_> =
            self.unsent(watcher).take_while(|each| each.revision <= first + revisions).cloned().collect();
        self.watchers[watcher].1 = records.last()?.revision;
        Some(Notice::Changes(records))
    }

    fn tick(&mut self) {
        let is_hurried = self.is_connected && (self.is_behind() || self.owes_progress);
        self.now += Duration::from_millis(self.random.u64(..if is_hurried { 15 } else { 300 }));
        match self.random.u8(..40) {
            0..12 => self.reflect(),
            _ if self.faults.is_empty() => {}
            12..16 => self.change_cluster(),
            16 => self.write_others(1),
            17 if self.random.bool() => {
                let fault = self.faults[self.random.usize(..self.faults.len())];
                self.inject(fault);
            }
            _ => {}
        }
    }

    fn change_cluster(&mut self) {
        let folder = FOLDERS[self.random.usize(..2)];
        let key = format!("{}{}/key", cluster_prefix().objects(folder), self.random.u8(..4)).into_bytes();
        self.stamp += 1;
        if self.random.u8(..3) > 0 {
            self.cluster.insert(key, self.stamp);
        } else if self.cluster.remove(&key).is_some() {
            self.deleted.insert(key, self.stamp);
        }
    }

    pub fn write_others(&mut self, times: usize) {
        (0..times).for_each(|_| self.store.commit(vec![(b"/other".to_vec(), Some(Vec::new()))]));
    }

    fn mark(&mut self, names: &[&str], is_there: bool) {
        let live = Live { leader: String::new(), since_unix_ms: self.term }.encode_to_vec();
        for folder in FOLDERS {
            let write =
                |name: &&str| ((cluster_prefix().status(folder) + name).into_bytes(), is_there.then(|| live.clone()));
            self.store.commit(names.iter().map(write).collect());
        }
    }

    fn reflect(&mut self) {
        let stored = |key: &Vec<u8>| self.store.current.get(key).and_then(|record| record.value.as_deref()).map(stamp);
        let keys = self.cluster.keys().chain(self.store.current.keys().filter(|key| is_object(key)));
        let differing = keys.filter(|key| stored(key) != self.cluster.get(*key).copied());
        let writes: BTreeMap<_, _> = differing
            .map(|key| (key.clone(), self.cluster.get(key).map(|stamp| stamp.to_be_bytes().to_vec())))
            .collect();
        let has_complete =
            self.store.current.contains_key((cluster_prefix().status(FOLDERS[0]) + "complete").as_bytes());
        self.reflector = match self.reflector {
            ReflectorState::Down if self.faults.is_empty() || self.random.u8(..4) == 0 => {
                self.term = self.now.as_millis() as i64;
                ReflectorState::Starting
            }
            // The stopped reflector's lease expires, even in a restored backup.
            ReflectorState::Down => {
                self.mark(&["live"], false);
                ReflectorState::Down
            }
            ReflectorState::Starting | ReflectorState::Repairing if writes.is_empty() => {
                self.mark(if has_complete { &["live"] } else { &["complete", "live"] }, true);
                ReflectorState::Following
            }
            ReflectorState::Starting => {
                self.mark(&["live", "complete"], false);
                ReflectorState::Repairing
            }
            state => {
                let mut writes = Vec::from_iter(writes);
                self.random.shuffle(&mut writes);
                writes.truncate(self.random.usize(1..4));
                self.store.commit(writes);
                state
            }
        };
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Disconnect => self.is_connected = false,
            Fault::HandOver => (self.reflector, self.term) = (ReflectorState::Starting, self.now.as_millis() as i64),
            Fault::ReflectorStops => self.reflector = ReflectorState::Down,
            Fault::DeleteAll => {
                self.store.commit(self.store.current.keys().map(|key| (key.clone(), None)).collect());
                self.reflector = ReflectorState::Down;
            }
            Fault::Compact => {
                self.store.compacted = self.store.revision;
                // etcd would cancel a watcher that is behind the compaction.
                self.is_connected &= !self.is_behind();
            }
            Fault::Wipe => self.replace(ModelStore::new()),
            Fault::BackUp => self.backup = Some(self.store.clone()),
            Fault::Restore => self.backup.take().into_iter().for_each(|backup| self.replace(backup)),
        }
    }

    pub fn wipe_and_refill(&mut self) {
        self.inject(Fault::Wipe);
        while self.reflector != ReflectorState::Following {
            self.reflect();
        }
    }

    /// Replaces the store. Other clients may then write so much that the revision does not appear to decrease.
    fn replace(&mut self, store: ModelStore) {
        let lost = (self.store.revision - store.revision).max(0) as usize;
        (self.store, self.reflector) = (store, ReflectorState::Down);
        let times = if self.random.bool() { self.random.usize(..lost + 10) } else { 0 };
        self.write_others(times);
        self.is_connected &= self.route == Route::Proxy;
        self.replacements += 1;
    }
}
