//! One kind, as a stream of single events.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;

use super::follower::{Edit, Update};
use super::resource::{Resource, decode_object};
use super::session::Session;
use super::staleness::Stale;

/// What a [`Watch`] tells. A key is `namespace/name`, or `name` for a kind without namespaces.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event<R> {
    /// All the objects at one moment. It comes once, before any change, and only from a complete store.
    /// If they are not current, [`Event::Stale`] comes first.
    Snapshot(BTreeMap<String, Arc<R>>),
    /// An object is new or has changed.
    Put { key: String, object: Arc<R> },
    /// An object is gone from the cluster, perhaps since a time when etcd could not be reached.
    Delete { key: String, last: Arc<R> },
    /// The objects are complete, and a live reflector is following the cluster.
    Fresh,
    /// The objects are the last that were known. Keep using them: [`Event::Fresh`] follows the repair.
    Stale(Stale),
    /// A value could not be decoded. The object stays as it was.
    Undecodable { key: String, reason: String },
}

/// A stream of events that never ends, and the objects that they add up to. Dropping it stops it.
#[derive(Debug)]
pub struct Watch<R> {
    session: Session,
    /// How much of a key is not the object's.
    hidden: usize,
    steps: VecDeque<Step>,
    objects: Option<BTreeMap<String, Arc<R>>>,
    /// The last of `Fresh` and `Stale`, as `None` and `Some`.
    told: Option<Option<Stale>>,
}

/// A part of an update that has not been told.
#[derive(Debug)]
enum Step {
    Snapshot(Vec<Edit>),
    Edit(Edit),
    Undecodable { key: String, reason: String },
    Freshness(Option<Stale>),
}

impl<R: Resource> Watch<R> {
    pub(super) fn new(session: Session, hidden: usize) -> Self {
        Self { session, hidden, steps: VecDeque::new(), objects: None, told: None }
    }

    /// Waits for the next event. Safe to cancel, so it can be a branch of `tokio::select!`.
    pub async fn next(&mut self) -> Event<R> {
        loop {
            while let Some(step) = self.steps.pop_front() {
                if let Some(event) = self.take(step) {
                    return event;
                }
            }
            let update = poll_fn(|context| self.session.poll_update(context)).await;
            self.split(update);
        }
    }

    /// The objects as of the last event. `None` until the snapshot, which is not the same as none.
    pub fn objects(&self) -> Option<&BTreeMap<String, Arc<R>>> {
        self.objects.as_ref()
    }

    /// Whether the last of [`Event::Fresh`] and [`Event::Stale`] was `Fresh`.
    pub fn is_fresh(&self) -> bool {
        self.told == Some(None)
    }

    fn split(&mut self, update: Update) {
        if self.objects.is_none() && update.revision.is_some() {
            self.steps.push_back(Step::Snapshot(update.delta.into_edits().collect()));
        } else {
            self.steps.extend(update.delta.into_edits().map(Step::Edit));
        }
        // An agent learns of a doubt before it acts, and is fresh only once it has.
        match update.staleness {
            Some(staleness) => self.steps.push_front(Step::Freshness(Some(staleness.reason))),
            None => self.steps.push_back(Step::Freshness(None)),
        }
    }

    fn take(&mut self, step: Step) -> Option<Event<R>> {
        match step {
            Step::Snapshot(all) => {
                let objects: BTreeMap<_, _> =
                    all.into_iter().filter_map(|(key, value)| self.decode(&key, value?)).collect();
                self.objects = Some(objects.clone());
                Some(Event::Snapshot(objects))
            }
            Step::Edit((key, Some(value))) => {
                let (key, object) = self.decode(&key, value)?;
                // A repair or a change of encoding rewrites a value and changes no object.
                let before = self.objects.as_mut()?.insert(key.clone(), object.clone());
                (before.as_ref() != Some(&object)).then_some(Event::Put { key, object })
            }
            Step::Edit((key, None)) => {
                let key = self.name(&key);
                Some(Event::Delete { last: self.objects.as_mut()?.remove(&key)?, key })
            }
            Step::Undecodable { key, reason } => Some(Event::Undecodable { key, reason }),
            Step::Freshness(stale) => {
                let is_news = self.told.replace(stale.clone()).as_ref() != Some(&stale);
                is_news.then(|| stale.map_or(Event::Fresh, Event::Stale))
            }
        }
    }

    fn name(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key.get(self.hidden..).unwrap_or(key)).into_owned()
    }

    fn decode(&mut self, key: &[u8], value: Vec<u8>) -> Option<(String, Arc<R>)> {
        let key = self.name(key);
        match decode_object(&key, value) {
            Ok(object) => return Some((key, Arc::new(object))),
            Err(reason) => self.steps.push_front(Step::Undecodable { key, reason }),
        }
        None
    }
}
