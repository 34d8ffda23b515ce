//! What the markers say of each reflector whose keys are followed.

use std::collections::BTreeMap;

use super::mirror::{Effect, Mirror, OtherHistory};
use crate::client::scope::Scope;
use crate::client::staleness::Stale;
use crate::etcd::{Record, Span};
use crate::keyspace::Home;
use crate::keyspace::marker::{COMPLETE, LIVE};
use crate::messages::{decode, v1};

pub struct Markers {
    pub mirror: Mirror,
    home: Home,
    writers: BTreeMap<String, Writer>,
    sees_lag: bool,
}

/// One reflector.
#[derive(Default)]
pub struct Writer {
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
    pub fn new(home: Home, scopes: &[Scope]) -> Self {
        let writers = scopes.iter().flat_map(|scope| &scope.writers).map(|name| (name.clone(), Writer::default()));
        let mut markers = Self { mirror: Mirror::default(), home, writers: writers.collect(), sees_lag: false };
        markers.see_lag(false);
        markers
    }

    pub fn sees_lag(&self) -> bool {
        self.sees_lag
    }

    /// Says whether the etcd role covers the `behind` markers. The markers must be loaded after this.
    pub fn see_lag(&mut self, sees_lag: bool) {
        let lag = (sees_lag && !self.writers.is_empty()).then(|| self.home.behind(""));
        self.mirror = Mirror::new(self.writers.keys().map(|name| self.home.status(name)).chain(lag).map(Span::Prefix));
        self.sees_lag = sees_lag;
        for writer in self.writers.values_mut() {
            *writer = Writer { known_term: writer.known_term, ..Writer::default() };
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
        let find = |reason, applies: fn(&Writer) -> bool| {
            let mut all = scopes.iter().flat_map(|scope| scope.writers.iter().map(move |name| (scope, name)));
            let (scope, name) = all.find(|(_, name)| applies(&self.writers[*name]))?;
            Some(Doubt {
                reason,
                prefix: Some(scope.span.start().to_owned()),
                since_unix_ms: self.writers[name].behind,
            })
        };
        find(Stale::Incomplete, |writer| !writer.is_complete)
            .or_else(|| find(Stale::NoReflector, |writer| writer.live.is_none()))
            .or_else(|| find(Stale::Behind, |writer| writer.behind.is_some()))
    }

    /// Gives the writer, if the record is its `complete` or its `live`.
    fn note(&mut self, record: &Record, effect: Effect, news: &mut News) -> Option<&mut Writer> {
        let key = str::from_utf8(&record.key).ok()?;
        // Without a lease it is a copy, which would never go.
        let leased = record.value.as_deref().filter(|_| record.has_lease);
        if let Some(name) = key.strip_prefix(&self.home.behind("")) {
            let behind = leased.and_then(|value| decode::<v1::Behind>(value).ok());
            self.writers.get_mut(name)?.behind = behind.map(|behind| behind.since_unix_ms);
            return None;
        }
        let (marker, writer) = self
            .writers
            .iter_mut()
            .find_map(|(name, writer)| Some((key.strip_prefix(&self.home.status(name))?, writer)))?;
        match marker {
            COMPLETE => {
                news.became_complete |= effect == Effect::Added;
                writer.is_complete = record.value.is_some();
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
