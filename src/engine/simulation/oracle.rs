//! Checks one reflector's keys against the cluster's whole past, with none of the engine's code.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::cluster::{Cluster, Name, Object};
use super::reflectors::{Shape, value};
use super::store::{Contents, Store};
use crate::reflector::Reflector;

/// Another writer puts this value. It is never right, because no object has the version 0.
pub const JUNK: [u8; 1] = [0];

/// What has happened since the store was last seen to be right.
#[derive(Clone, Copy, Default)]
pub struct Excuses {
    /// The cluster or the store was changed, so the two may have differed.
    pub differed: bool,
    /// Something failed or was started again, so a change may have been missed.
    pub missed: bool,
    /// A failing object has a last good state, which a standby may know and the leader not.
    pub differed_by_failure: bool,
    /// A watch was closed for a while.
    pub paused: bool,
    /// etcd went back to a backup.
    pub restored: bool,
}

pub struct Oracle {
    pub shape: Shape,
    pub reflector: Rc<Reflector>,
    pub excuses: Excuses,
    /// This holds the last value that ksr wrote to each key.
    written: Contents,
    /// For each key and object, this holds the newest version of the cluster that the key has shown.
    shown: BTreeMap<(String, Name), u64>,
    /// These describe the time since the store was last seen to be right: the keys that another writer has changed,
    /// and the cluster's version at its start.
    pub tampered: BTreeSet<String>,
    settled_at: u64,
}

impl Oracle {
    pub fn new(shape: Shape, reflector: Rc<Reflector>) -> Self {
        Self {
            shape,
            reflector,
            excuses: Excuses { differed: true, missed: true, ..Excuses::default() },
            written: Contents::new(),
            shown: BTreeMap::new(),
            tampered: BTreeSet::new(),
            settled_at: 0,
        }
    }

    /// The store has been wiped or restored, so its keys may go back.
    pub fn forget(&mut self) {
        self.written.clear();
        self.shown.clear();
    }

    pub fn owns(&self, key: &str) -> bool {
        let storage = &self.reflector.storage;
        let progress = self.reflector.progress_prefix(0);
        let folders = [Some(&*storage.prefix), Some(&*progress), storage.markers.as_deref(), storage.records()];
        folders.into_iter().flatten().any(|prefix| key.starts_with(prefix))
    }

    /// Checks a write that is about to land.
    pub fn check_write(&mut self, key: &str, new: Option<&Vec<u8>>, cluster: &Cluster, store: &Store) {
        if !key.starts_with(&self.reflector.progress_prefix(0)) {
            let is_right = store.keys.get(key) == new;
            assert!(!is_right || self.tampered.contains(key), "promise 4: {key} was written though it was right");
        }
        let excuses = self.excuses;
        if let Some(short_key) = key.strip_prefix(&self.reflector.storage.prefix) {
            if self.is_undisturbed(short_key, cluster) && !excuses.differed_by_failure {
                let mut markers = self.reflector.storage.markers.iter().flat_map(|prefix| store.under(prefix));
                assert!(markers.all(|(name, _)| name != "complete"), "{key} was repaired while marked complete");
            }
            if new.is_some() && self.tampered.contains(key) && self.shape != Shape::Join {
                // A key that another writer has deleted may go to any object that produces it, for now.
                self.written.remove(short_key);
            }
            self.check_object(short_key, new, cluster);
        }
        match (self.reflector.storage.markers.as_ref().and_then(|prefix| key.strip_prefix(prefix)), new) {
            (Some("complete"), None) => assert!(
                excuses.missed && (excuses.differed || excuses.differed_by_failure),
                "{key} was withdrawn though true"
            ),
            (Some("live"), None) => assert!(excuses.missed || excuses.paused, "{key} was withdrawn though true"),
            (Some("complete"), Some(_)) if !excuses.restored => self.check_whole(cluster, store),
            _ => {}
        }
    }

    fn check_object(&mut self, key: &str, new: Option<&Vec<u8>>, cluster: &Cluster) {
        let objects = |value: Option<&Vec<u8>>| -> Vec<Object> {
            value.into_iter().flatten().map(|version| cluster.at(u64::from(*version)).1.unwrap()).collect()
        };
        let before = objects(self.written.get(key));
        let after = objects(new);
        for old in before.iter().filter(|old| after.iter().all(|new| new.name != old.name)) {
            let lets_go = |version: &u64| match cluster.at(*version) {
                (name, _) if name != old.name => false,
                (_, None) => true,
                (_, Some(later)) => !self.shape.fails_on(&later) && self.shape.key(&later).as_deref() != Some(key),
            };
            match (old.version + 1..=cluster.version()).find(lets_go) {
                // An older object may have taken the key before this one let go.
                _ if self.shape != Shape::Join && after.iter().any(|new| new.created < old.created) => {}
                Some(version) => _ = self.shown.insert((key.to_owned(), old.name), version),
                None => panic!("promise 2: {:?} took {key} from {old:?}, which still gives it", self.shape),
            }
        }
        for new in after {
            let shown = self.shown.insert((key.to_owned(), new.name), new.version);
            assert!(
                shown <= Some(new.version),
                "promise 5: {:?} took {key} from {shown:?} back to {new:?}",
                self.shape
            );
        }
        match new {
            Some(new) => self.written.insert(key.to_owned(), new.clone()),
            None => self.written.remove(key),
        };
    }

    /// When `complete` is written, every key that has had no reason to differ must be right.
    fn check_whole(&self, cluster: &Cluster, store: &Store) {
        for (key, wanted) in self.wanted(cluster) {
            let full_key = format!("{}{key}", self.reflector.storage.prefix);
            if self.is_undisturbed(&key, cluster) && !self.tampered.contains(&full_key) {
                assert_eq!(store.keys.get(&full_key), Some(&wanted), "complete was written before {full_key}");
            }
        }
    }

    /// Checks promises 1 and 8: once things have settled, only keys that depend on a stuck input may be wrong.
    pub fn check_settled(&mut self, cluster: &Cluster, store: &Store, is_split: bool) {
        let is_forbidden = |resource: &str, namespace: &str| {
            let is_everything = !is_split || self.shape == Shape::Join;
            cluster.forbidden.iter().any(|lost| lost.0 == resource && (lost.1 == namespace || is_everything))
        };
        let is_any_stuck = cluster.forbidden.iter().any(|lost| self.shape.resources().contains(&lost.0));
        let wanted = self.wanted(cluster);
        let stored: Contents =
            store.under(&self.reflector.storage.prefix).map(|(key, value)| (key.to_owned(), value.clone())).collect();
        for key in wanted.keys().chain(stored.keys()) {
            let is_excused = match self.shape {
                _ if self.ever_gave(key, cluster).any(|name| self.is_failing(&name, cluster)) => true,
                _ if !is_any_stuck => false,
                Shape::Join => true,
                // Nothing says which namespace a stray key might belong to.
                _ if !wanted.contains_key(key) && stored[key] == JUNK => true,
                Shape::Free => self.ever_gave(key, cluster).any(|name| is_forbidden(name.resource, name.namespace)),
                shape => {
                    let ids = self.reflector.storage.layout.object_ids(key);
                    ids.iter().any(|id| is_forbidden(shape.resources()[0], id.split('/').next().unwrap()))
                }
            };
            // A failing object keeps whatever is there, even junk.
            let may_be_kept = stored.get(key) == Some(&JUNK.to_vec())
                && cluster.objects.values().any(|each| self.shape.fails_on(each));
            let promise = if is_any_stuck { 8 } else { 1 };
            assert!(
                is_excused || may_be_kept || stored.get(key) == wanted.get(key),
                "promise {promise}: {:?} has {:?} at {key}, and not {:?}",
                self.shape,
                stored.get(key),
                wanted.get(key)
            );
        }
        if let Some(prefix) = self.reflector.storage.markers.as_ref().filter(|_| !is_any_stuck) {
            let markers: Vec<_> = store.under(prefix).map(|(key, _)| key).collect();
            assert_eq!(markers, ["complete", "live"], "the markers of {:?}", self.shape);
        }
        if cluster.forbidden.is_empty() {
            self.settled_at = cluster.version();
            self.tampered.clear();
            let differed_by_failure = cluster.objects.values().any(|object| self.shape.fails_on(object));
            self.excuses = Excuses { differed_by_failure, ..Excuses::default() };
        }
    }

    /// Returns whether all objects that concern the key are unchanged since the store was last right.
    fn is_undisturbed(&self, key: &str, cluster: &Cluster) -> bool {
        let changed = |name: &Name| cluster.changes[self.settled_at as usize..].iter().any(|(other, _)| other == name);
        !self.ever_gave(key, cluster).any(|name| changed(&name) || self.is_failing(&name, cluster))
    }

    fn wanted(&self, cluster: &Cluster) -> Contents {
        let mut source_objects = BTreeMap::<String, Vec<&Object>>::new();
        for object in cluster.objects.values() {
            if let Some(key) = self.shape.key(object) {
                source_objects.entry(key).or_default().push(object);
            }
        }
        let value = |mut source_objects: Vec<&Object>| {
            source_objects.sort_by_key(|object| object.created);
            let count = if self.shape == Shape::Join { source_objects.len() } else { 1 };
            value(source_objects[..count].iter().map(|object| object.version))
        };
        source_objects.into_iter().map(|(key, source_objects)| (key, value(source_objects))).collect()
    }

    /// Returns the objects that have produced a key, or would have if they could be converted.
    fn ever_gave<'a>(&'a self, key: &'a str, cluster: &'a Cluster) -> impl Iterator<Item = Name> + 'a {
        let gives = move |object: &Object| {
            // In this layout an object's name decides its key, and its contents only whether it has one.
            let place = if self.shape == Shape::Sfc { 1 } else { object.place };
            self.shape.key(&Object { is_broken: false, place, ..*object }).as_deref() == Some(key)
        };
        cluster.changes.iter().filter_map(move |(name, object)| object.filter(gives).map(|_| *name))
    }

    fn is_failing(&self, name: &Name, cluster: &Cluster) -> bool {
        cluster.objects.get(name).is_some_and(|object| self.shape.fails_on(object))
    }
}
