//! What the markers say of each reflector whose keys are followed.

use std::collections::BTreeMap;

use super::mirror::{Effect, Mirror, OtherHistory};
use crate::client::scope::{Scope, WriterName};
use crate::client::staleness::Stale;
use crate::etcd::{KeyRange, Record};
use crate::keyspace::marker::{COMPLETE, LIVE};
use crate::keyspace::overlap;
use crate::messages::{decode, v1};

pub struct Markers {
    pub mirror: Mirror,
    writers: BTreeMap<WriterName, Writer>,
    sees_lag: bool,
}

/// One reflector.
#[derive(Default)]
pub struct Writer {
    /// Where the reader takes it to write.
    starts: Vec<String>,
    pub is_complete: bool,
    /// When the term of the live reflector began.
    pub live: Option<i64>,
    /// When its oldest unwritten change came.
    behind: Option<i64>,
    /// The latest term that was seen in a store that could be trusted.
    known_term: i64,
    /// A watch has shown it write a marker, since the markers were last found changed by a read.
    was_seen_at_work: bool,
}

impl Writer {
    /// Whether its markers are sure not to be those of a restored backup.
    pub fn is_at_work(&self) -> bool {
        // A new leader's clock may be behind the last one's, so the term alone is not enough.
        self.is_complete && (self.was_seen_at_work || self.live.is_some_and(|term| term > self.known_term))
    }
}

/// A reason for doubt, as the markers give it.
pub struct Doubt {
    pub reason: Stale,
    pub prefix: Option<String>,
    pub since_unix_ms: Option<i64>,
}

impl From<Stale> for Doubt {
    fn from(reason: Stale) -> Self {
        Self { reason, prefix: None, since_unix_ms: None }
    }
}

/// What a reply did to the markers.
#[derive(Default)]
pub struct News {
    pub any: bool,
    pub became_complete: bool,
}

impl Markers {
    pub fn new(scopes: &[Scope]) -> Self {
        let mut markers = Self { mirror: Mirror::default(), writers: BTreeMap::new(), sees_lag: false };
        for scope in scopes {
            for name in &scope.writers {
                markers.writers.entry(name.clone()).or_default().starts.push(scope.key_range.start().to_owned());
            }
        }
        markers.see_lag(false);
        markers
    }

    pub fn sees_lag(&self) -> bool {
        self.sees_lag
    }

    /// Says whether the etcd role covers the `behind` markers. The markers must be loaded after this.
    pub fn see_lag(&mut self, sees_lag: bool) {
        let mut key_ranges = Vec::new();
        for (cluster_prefix, name) in self.writers.keys() {
            key_ranges.push(KeyRange::Prefix(cluster_prefix.status(name)));
            key_ranges.extend(sees_lag.then(|| KeyRange::Prefix(cluster_prefix.behind(""))));
        }
        self.mirror = Mirror::new(key_ranges);
        self.sees_lag = sees_lag;
        for writer in self.writers.values_mut() {
            *writer = Writer {
                starts: std::mem::take(&mut writer.starts),
                known_term: writer.known_term,
                ..Writer::default()
            };
        }
    }

    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.writers.values()
    }

    pub fn load(&mut self, records: Vec<Record>, revision: i64) -> News {
        let mut told = Vec::new();
        self.mirror.load(records, revision, |record, effect| told.push((record, effect)));
        let mut news = News::default();
        for (record, effect) in told {
            if let Some(writer) = self.note(&record, effect, &mut news).filter(|_| effect != Effect::None) {
                writer.was_seen_at_work = false;
            }
        }
        news
    }

    pub fn apply(&mut self, records: Vec<Record>) -> Result<News, OtherHistory> {
        let (mut told, mut news) = (Vec::new(), News::default());
        let outcome = self.mirror.apply(records, |record, effect| told.push((record, effect)));
        for (record, effect) in told {
            if let Some(writer) = self.note(&record, effect, &mut news) {
                writer.was_seen_at_work |= record.value.is_some();
            }
        }
        outcome.map(|()| news)
    }

    /// The store is known to be the one that was followed.
    pub fn trust_terms(&mut self) {
        for writer in self.writers.values_mut() {
            writer.known_term = writer.known_term.max(writer.live.unwrap_or(0));
        }
    }

    /// The store may be another from here on.
    pub fn forget_work(&mut self) {
        self.writers.values_mut().for_each(|writer| writer.was_seen_at_work = false);
    }

    /// Whether a key that is missing from the scope means a missing object.
    pub fn vouch_for(&self, scope: &Scope) -> bool {
        scope.writers.iter().all(|name| self.writers[name].is_complete)
    }

    /// The gravest one.
    pub fn doubt(&self, scopes: &[Scope]) -> Option<Doubt> {
        self.find(scopes, Stale::Incomplete, |writer| !writer.is_complete)
            .or_else(|| self.find(scopes, Stale::NoReflector, |writer| writer.live.is_none()))
            .or_else(|| self.find(scopes, Stale::Behind, |writer| writer.behind.is_some()))
    }

    /// A doubt about the first scope with a writer that it applies to.
    pub fn find(&self, scopes: &[Scope], reason: Stale, applies: impl Fn(&Writer) -> bool) -> Option<Doubt> {
        let mut all =
            scopes.iter().flat_map(|scope| scope.writers.iter().map(move |name| (scope, &self.writers[name])));
        let (scope, writer) = all.find(|(_, writer)| applies(writer))?;
        Some(Doubt { reason, prefix: Some(scope.key_range.start().to_owned()), since_unix_ms: writer.behind })
    }

    /// Gives the writer, if the record is its `complete` or its `live`.
    fn note(&mut self, record: &Record, effect: Effect, news: &mut News) -> Option<&mut Writer> {
        let key = str::from_utf8(&record.key).ok()?;
        // Without a lease it is a copy, which would never go.
        let leased = record.value.as_deref().filter(|_| record.has_lease);
        if let Some((_, writer)) =
            self.writers.iter_mut().find(|((cluster_prefix, name), _)| cluster_prefix.behind(name) == key)
        {
            let behind = leased.and_then(|value| decode::<v1::Behind>(value).ok());
            writer.behind = behind.map(|behind| behind.since_unix_ms);
            return None;
        }
        let mut writers = self.writers.iter_mut();
        let (marker, writer) = writers.find_map(|((cluster_prefix, name), writer)| {
            Some((key.strip_prefix(&cluster_prefix.status(name))?, writer))
        })?;
        match marker {
            COMPLETE => {
                let prefix =
                    record.value.as_ref().map(|value| decode::<v1::Complete>(value).unwrap_or_default().prefix);
                let is_complete =
                    prefix.is_some_and(|prefix| writer.starts.iter().all(|start| overlap(start, &prefix)));
                news.became_complete |= is_complete && !writer.is_complete;
                writer.is_complete = is_complete;
            }
            LIVE => {
                writer.live = leased.and_then(|value| decode::<v1::Live>(value).ok()).map(|live| live.since_unix_ms)
            }
            _ => return None,
        }
        news.any |= effect != Effect::None;
        Some(writer)
    }
}
