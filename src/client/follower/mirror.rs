//! Tracks which keys etcd holds in some key ranges, without their values. From that it derives the facts with which the
//! follower can detect a replaced store.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

use crate::etcd::{KeyRange, Question, Record, checksum};

/// A mirror has one part for each key range. The key ranges do not overlap.
#[derive(Default)]
pub struct Mirror {
    parts: BTreeMap<Vec<u8>, Part>,
    /// All parts have reached this revision.
    progress: i64,
}

struct Part {
    key_range: KeyRange,
    is_linked: bool,
    /// The part has every change up to this revision.
    cursor: i64,
    keys: HashMap<Vec<u8>, Seen>,
    /// This key changed last, so it is the key most likely to differ in a restored backup.
    latest: Option<Vec<u8>>,
    latest_checksum: i64,
}

struct Seen {
    revision: i64,
    version: i64,
}

/// This says how a record changed a mirror.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyChange {
    Added,
    Changed,
    Deleted,
    /// The last key of its key range was deleted.
    Emptied,
    /// A read found the key unchanged.
    None,
}

/// This error means that an event does not fit the known version of its key, so the event comes from another store.
pub struct StoreReplaced;

/// A fact is a question with the answer that etcd must return at `revision`, unless the store was replaced.
#[derive(Clone, Debug)]
pub struct Fact {
    pub question: Question,
    pub revision: i64,
    pub answer: i64,
}

impl Fact {
    pub fn absent(key: &[u8], revision: i64) -> Self {
        Self { question: Question::ModRevision(key.to_vec()), revision, answer: 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Check only the latest key, which costs etcd the same for a key range of any size.
    LatestKey,
    AlsoCount,
    /// Check the latest key's value too. A small store can be refilled at exactly the same revisions, and then only the
    /// value of `live` differs.
    AlsoValue,
}

impl Mirror {
    pub fn new(key_ranges: impl IntoIterator<Item = KeyRange>) -> Self {
        let parts = key_ranges.into_iter().map(|key_range| (key_range.start().into(), Part::new(key_range, 0, false)));
        Self { parts: parts.collect(), progress: 0 }
    }

    /// Adds linked key ranges, with the records that were read from them at `revision`.
    pub fn add_linked(&mut self, key_ranges: Vec<KeyRange>, records: &[Record], revision: i64) {
        self.parts.extend(
            key_ranges.into_iter().map(|key_range| (key_range.start().into(), Part::new(key_range, revision, true))),
        );
        for record in records {
            self.part_mut(&record.key).into_iter().for_each(|part| part.load(record));
        }
    }

    /// Removes a key range, and returns the keys that were in it.
    pub fn remove(&mut self, key_range: &KeyRange) -> Vec<Vec<u8>> {
        self.parts.remove(key_range.start().as_bytes()).into_iter().flat_map(|part| part.keys.into_keys()).collect()
    }

    pub fn key_ranges(&self) -> impl Iterator<Item = &KeyRange> {
        self.parts.values().map(|part| &part.key_range)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.part(key).is_some()
    }

    pub fn key_count(&self) -> usize {
        self.parts.values().map(|part| part.keys.len()).sum()
    }

    /// Returns the highest revision that any part has reached.
    pub fn revision(&self) -> i64 {
        self.parts.values().map(|part| part.cursor).fold(self.progress, i64::max)
    }

    /// Returns each key range with the revision after which a new watcher must start.
    pub fn cursors(&mut self) -> impl Iterator<Item = (KeyRange, i64)> {
        let progress = self.progress;
        self.parts.values_mut().map(move |part| {
            part.cursor = part.cursor.max(progress);
            (part.key_range.clone(), part.cursor)
        })
    }

    /// Returns the cursors without raising them to `progress`, for watchers that stay open. A progress notification can
    /// overtake events, and those late events must still be applied.
    pub fn own_cursors(&self) -> impl Iterator<Item = (KeyRange, i64)> {
        self.parts.values().map(|part| (part.key_range.clone(), part.cursor))
    }

    pub fn advance(&mut self, revision: i64) {
        self.progress = self.progress.max(revision);
    }

    pub fn advance_key_range(&mut self, key_range: &KeyRange, revision: i64) {
        if let Some(part) = self.parts.get_mut(key_range.start().as_bytes()) {
            part.cursor = part.cursor.max(revision);
        }
    }

    /// Applies one watcher's response, and calls `notify` for each new record.
    pub fn apply(
        &mut self,
        records: Vec<Record>,
        mut notify: impl FnMut(Record, KeyChange),
    ) -> Result<(), StoreReplaced> {
        let Some(part) = records.first().and_then(|first| self.part_mut(&first.key)) else { return Ok(()) };
        let known_until = part.cursor;
        for record in records.into_iter().filter(|record| record.revision > known_until) {
            let version = part.keys.get(&record.key).map_or(0, |seen| seen.version);
            if if record.value.is_some() { record.version != version + 1 } else { version == 0 } {
                return Err(StoreReplaced);
            }
            let effect = part.set(&record);
            part.cursor = record.revision;
            part.set_latest(&record);
            notify(record, effect);
        }
        Ok(())
    }

    /// Replaces the contents with the records that were read at `revision`. Calls `notify` for each record, and for
    /// each key that no longer exists.
    pub fn load(&mut self, records: Vec<Record>, revision: i64, mut notify: impl FnMut(Record, KeyChange)) {
        let parts = self
            .parts
            .iter()
            .map(|(start, part)| (start.clone(), Part::new(part.key_range.clone(), revision, part.is_linked)));
        let empty = Self { parts: parts.collect(), progress: 0 };
        let mut old = std::mem::replace(self, empty);
        for record in records {
            let Some(part) = self.part_mut(&record.key) else { continue };
            part.load(&record);
            let effect = match old.part_mut(&record.key).and_then(|part| part.keys.remove(&record.key)) {
                None => KeyChange::Added,
                Some(seen) if seen.revision == record.revision => KeyChange::None,
                Some(_) => KeyChange::Changed,
            };
            notify(record, effect);
        }
        for key in old.parts.into_values().flat_map(|part| part.keys.into_keys()) {
            notify(Record { key, value: None, revision, version: 0, has_lease: false }, KeyChange::Deleted);
        }
    }

    /// Returns whether a read contradicts the history that the mirror has followed.
    pub fn is_contradicted(&self, records: &[Record], revision: i64) -> bool {
        let was_never_seen = |record: &Record| {
            self.part(&record.key).is_some_and(|part| {
                let seen = part.keys.get(&record.key);
                record.revision <= part.cursor.max(self.progress)
                    && seen.is_none_or(|seen| seen.revision != record.revision)
            })
        };
        revision < self.revision() || records.iter().any(was_never_seen)
    }

    /// Returns facts about each part at its own cursor, or at `at_least` if that is later. In that case the facts hold
    /// only if the part has not changed in between.
    pub fn facts(&self, detail: Detail, at_least: i64) -> Vec<Fact> {
        let mut facts = Vec::new();
        // Probes skip the linked key ranges, which are numerous and share their markers with the range that names them.
        for part in self.parts.values().filter(|part| !part.is_linked || detail != Detail::LatestKey) {
            let revision = part.cursor.max(self.progress).max(at_least);
            // A part without a latest key is empty, so counting its keys is cheap.
            if detail != Detail::LatestKey || part.latest.is_none() {
                facts.push(Fact {
                    question: Question::Count(part.key_range.clone()),
                    revision,
                    answer: part.keys.len() as i64,
                });
            }
            if let Some(key) = &part.latest {
                let answer = part.keys.get(key).map_or(0, |seen| seen.revision);
                facts.push(Fact { question: Question::ModRevision(key.clone()), revision, answer });
                if detail == Detail::AlsoValue {
                    facts.push(Fact {
                        question: Question::Checksum(key.clone()),
                        revision,
                        answer: part.latest_checksum,
                    });
                }
            }
        }
        facts
    }

    /// Returns the facts that hold if no part has changed between its cursor and `revision`.
    pub fn facts_of_quiet(&self, revision: i64) -> Vec<Fact> {
        let mut facts = Vec::new();
        for part in self.parts.values().filter(|part| part.cursor.max(self.progress) < revision) {
            let cursor = part.cursor.max(self.progress);
            facts.push(Fact {
                question: Question::Count(part.key_range.clone()),
                revision,
                answer: part.keys.len() as i64,
            });
            facts.push(Fact { question: Question::WrittenAfter(part.key_range.clone(), cursor), revision, answer: 0 });
        }
        facts
    }

    fn part(&self, key: &[u8]) -> Option<&Part> {
        let (_, part) = self.parts.range::<[u8], _>((Bound::Unbounded, Bound::Included(key))).next_back()?;
        part.key_range.contains(key).then_some(part)
    }

    fn part_mut(&mut self, key: &[u8]) -> Option<&mut Part> {
        let (_, part) = self.parts.range_mut::<[u8], _>((Bound::Unbounded, Bound::Included(key))).next_back()?;
        part.key_range.contains(key).then_some(part)
    }
}

impl Part {
    fn new(key_range: KeyRange, cursor: i64, is_linked: bool) -> Self {
        Self { key_range, is_linked, cursor, keys: HashMap::new(), latest: None, latest_checksum: 0 }
    }

    fn load(&mut self, record: &Record) {
        let latest = self.latest.as_ref().and_then(|key| self.keys.get(key));
        if latest.is_none_or(|latest| latest.revision <= record.revision) {
            self.set_latest(record);
        }
        self.set(record);
    }

    fn set_latest(&mut self, record: &Record) {
        (self.latest, self.latest_checksum) = (Some(record.key.clone()), checksum(record.value.as_deref()));
    }

    fn set(&mut self, record: &Record) -> KeyChange {
        if record.value.is_none() {
            self.keys.remove(&record.key);
            return if self.keys.is_empty() { KeyChange::Emptied } else { KeyChange::Deleted };
        }
        match self.keys.insert(record.key.clone(), Seen { revision: record.revision, version: record.version }) {
            Some(_) => KeyChange::Changed,
            None => KeyChange::Added,
        }
    }
}
