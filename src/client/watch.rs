//! A watch delivers one kind as a stream of single events.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::time::SystemTime;

use super::follower::{Edit, Update};
use super::resource::{Resource, decode_object};
use super::session::Session;
use super::staleness::Stale;

/// A [`Watch`] yields these events. A key is `namespace/name`, or `name` for a kind without namespaces.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<R> {
    /// The snapshot has all the objects at one revision. It comes once, before any change, and only from a complete
    /// store. If the objects are not current, [`Event::Stale`] comes first.
    Snapshot(BTreeMap<String, Arc<R>>),
    /// An object is new or has changed.
    Put { key: String, object: Arc<R> },
    /// An object was deleted from the cluster. That may have happened earlier, while etcd could not be reached.
    Delete { key: String, last: Arc<R> },
    /// The objects are complete, and a live reflector is following the cluster.
    Fresh,
    /// The objects may be out of date. Keep using them; [`Event::Fresh`] follows when the problem is over.
    Stale(Stale),
    /// A value could not be decoded. The watch keeps the previous version of the object.
    Undecodable { key: String, reason: String },
}

/// A watch yields events, and holds the objects that result from them. It runs until it is dropped.
#[derive(Debug)]
pub struct Watch<R> {
    session: Session,
    /// Removing this many bytes from the start of an etcd key leaves the object's key.
    prefix_len: usize,
    pending: VecDeque<PendingEvent>,
    objects: Option<BTreeMap<String, Arc<R>>>,
    /// This is `Some(None)` after a `Fresh` event, `Some(Some(_))` after a `Stale` event, and `None` before either.
    reported: Option<Option<Stale>>,
    current_until: Option<SystemTime>,
}

/// This is a part of an update that the agent has not received yet.
#[derive(Debug)]
enum PendingEvent {
    Snapshot(Vec<Edit>),
    Edit(Edit),
    Undecodable { key: String, reason: String },
    Freshness(Option<Stale>),
    CurrentUntil(Option<SystemTime>),
}

impl<R: Resource> Watch<R> {
    pub(super) fn new(session: Session, prefix_len: usize) -> Self {
        Self { session, prefix_len, pending: VecDeque::new(), objects: None, reported: None, current_until: None }
    }

    /// Waits for the next event. The future is safe to cancel, so it can be a branch of `tokio::select!`.
    pub async fn next(&mut self) -> Event<R> {
        loop {
            while let Some(pending) = self.pending.pop_front() {
                if let Some(event) = self.take(pending) {
                    return event;
                }
            }
            let update = poll_fn(|context| self.session.poll_update(context)).await;
            self.split(update);
        }
    }

    /// Returns the objects as of the last event, or `None` before the snapshot.
    pub fn objects(&self) -> Option<&BTreeMap<String, Arc<R>>> {
        self.objects.as_ref()
    }

    /// Returns whether [`Event::Fresh`] has come, with no [`Event::Stale`] after it.
    pub fn is_fresh(&self) -> bool {
        self.reported == Some(None)
    }

    /// Works like [`State::current_until`](super::State::current_until), for the objects as of the last event.
    pub fn current_until(&self) -> Option<SystemTime> {
        self.current_until
    }

    fn split(&mut self, update: Update) {
        if self.objects.is_none() && update.revision.is_some() {
            self.pending.push_back(PendingEvent::Snapshot(update.delta.into_edits().collect()));
        } else {
            self.pending.extend(update.delta.into_edits().map(PendingEvent::Edit));
        }
        self.pending.push_back(PendingEvent::CurrentUntil(update.current_until));
        // `Stale` goes before the changes, so that the agent is warned before it acts on them. `Fresh` goes after them,
        // because only then is the agent current.
        match update.staleness {
            Some(staleness) => self.pending.push_front(PendingEvent::Freshness(Some(staleness.reason))),
            None => self.pending.push_back(PendingEvent::Freshness(None)),
        }
    }

    fn take(&mut self, pending: PendingEvent) -> Option<Event<R>> {
        match pending {
            PendingEvent::Snapshot(all) => {
                let objects: BTreeMap<_, _> =
                    all.into_iter().filter_map(|(key, value)| self.decode(&key, value?)).collect();
                self.objects = Some(objects.clone());
                Some(Event::Snapshot(objects))
            }
            PendingEvent::Edit((key, Some(value))) => {
                let (key, object) = self.decode(&key, value)?;
                // A repair or a change of encoding rewrites a value without changing the object.
                let before = self.objects.as_mut()?.insert(key.clone(), object.clone());
                (before.as_ref() != Some(&object)).then_some(Event::Put { key, object })
            }
            PendingEvent::Edit((key, None)) => {
                let key = self.name(&key);
                Some(Event::Delete { last: self.objects.as_mut()?.remove(&key)?, key })
            }
            PendingEvent::Undecodable { key, reason } => Some(Event::Undecodable { key, reason }),
            PendingEvent::CurrentUntil(time) => {
                self.current_until = time;
                None
            }
            PendingEvent::Freshness(stale) => {
                let has_changed = self.reported.replace(stale.clone()).as_ref() != Some(&stale);
                has_changed.then(|| stale.map_or(Event::Fresh, Event::Stale))
            }
        }
    }

    fn name(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key.get(self.prefix_len..).unwrap_or(key)).into_owned()
    }

    fn decode(&mut self, key: &[u8], value: Vec<u8>) -> Option<(String, Arc<R>)> {
        let key = self.name(key);
        match decode_object(&key, value) {
            Ok(object) => return Some((key, Arc::new(object))),
            Err(reason) => self.pending.push_front(PendingEvent::Undecodable { key, reason }),
        }
        None
    }
}
