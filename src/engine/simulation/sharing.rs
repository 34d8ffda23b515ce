//! In this scenario, three clusters share one prefix with each other and with a writer that is not ksr.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::cluster::{Cluster, NAMES, NAMESPACES, Name, Object, RESOURCES};
use super::reflectors::Shape;
use super::store::{Change, Contents};
use super::world::Disturbance::{self, *};
use super::world::{Driver, Scenario, Step, World};

const PREFIX: &str = "/shared/";
/// The clusters are listed in the order of their rank.
const CLUSTERS: [&str; 3] = ["east", "east-2", "west"];
/// A value starts with the number of its cluster, or with this.
const OUTSIDER: u8 = 9;

pub struct Sharing {
    shape: Shape,
    /// Nothing but ordinary changes has happened since things last settled.
    is_calm: bool,
    /// This is each cluster's version when things last settled.
    settled_at: Vec<u64>,
}

/// Each installation has one instance, so the two have the same number.
pub fn run(mut world: World) {
    let shape = world.random.choice([Shape::Free, Shape::Free, Shape::Plain]).unwrap();
    for (number, name) in CLUSTERS.into_iter().enumerate() {
        let reflector = shape.sharing(name, PREFIX, world.random.bool(), number as u8);
        world.install(vec![reflector], 1);
    }
    Driver { world, scenario: Sharing { shape, is_calm: false, settled_at: vec![0; CLUSTERS.len()] } }.run();
}

impl Scenario for Sharing {
    const ROUNDS: usize = 4;
    const ROUTINE: &[Disturbance] =
        &[PutObject, PutObject, PutObject, DeleteObject, DeleteObject, PeriodicResync, BackUp];
    /// A sharer that has yet to see the outsider's key is in a race with it, which either may win.
    const SEES_TAMPERING_AT_ONCE: bool = true;

    fn pick_object(&self, random: &mut Rng, _: usize) -> (Name, u8) {
        let namespace = NAMESPACES[random.usize(..2)];
        let name = NAMES[random.usize(..1 + usize::from(self.shape == Shape::Free))];
        (Name { resource: RESOURCES[0], namespace, name }, random.u8(..3))
    }

    /// The outsider deletes any key. It writes only one that no cluster has wanted, so none can be about to take it.
    fn tamper(&mut self, world: &mut World, step: &Step) -> Option<Change> {
        let key = self.shape.key(&Object::at(step.name, step.place.max(1)))?;
        let is_unwanted = (0..CLUSTERS.len()).all(|number| !self.ever_produced(world, number, &key));
        Some((format!("{PREFIX}{key}"), (is_unwanted && world.random.u8(..4) > 0).then(|| vec![OUTSIDER])))
    }

    fn before_step(&mut self, _: &World, step: &Step) {
        self.is_calm &= Self::ROUTINE.contains(&step.disturbance);
        // A backup can hold a cluster's value from a moment at which that cluster had withdrawn its claim.
        if step.disturbance == Restore {
            self.settled_at.fill(0);
        } else if step.disturbance == LosePermission {
            self.settled_at[step.instance] = 0;
        }
    }

    fn check_write(&mut self, world: &World, number: usize, (full_key, new): &Change) {
        let Some(key) = full_key.strip_prefix(PREFIX) else {
            let is_own_record = full_key.contains(&format!("/{},", CLUSTERS[number]));
            let own_prefix = world.installations[number].reflectors[0].storage.cluster_prefix.path();
            return assert!(is_own_record || full_key.starts_with(own_prefix), "{number} wrote {full_key}");
        };
        assert!(self.ever_produced(world, number, key), "{number} wrote {key}, which it has never produced");
        let old = world.store.keys.get(full_key).map(|value| value[0]);
        assert_ne!(old, Some(OUTSIDER), "{number} wrote {key}, which is the outsider's");
        for other in (0..CLUSTERS.len()).filter(|other| *other != number && self.produces_all_along(world, *other, key))
        {
            // In any history, a cluster of a better rank keeps its key.
            assert!(other > number || old != Some(other as u8), "{number} took {key} from {other}");
            assert!(!self.is_calm || (other > number && new.is_some()), "{key} flapped, though {other} produces it");
        }
    }

    fn check_settled(&mut self, world: &World) {
        let mut wanted = BTreeMap::new();
        for (number, installation) in world.installations.iter().enumerate() {
            let mut objects: Vec<_> = installation.cluster.objects.values().collect();
            objects.sort_by_key(|object| object.created);
            for (key, object) in objects.into_iter().filter_map(|object| Some((self.shape.key(object)?, object))) {
                wanted.entry(key).or_insert(vec![number as u8, object.version as u8]);
            }
        }
        let stored: Contents = world.store.under(PREFIX).map(|(key, value)| (key.to_owned(), value.clone())).collect();
        let folder = world.installations[0].reflectors[0].storage.records().unwrap();
        let claimants = |key: &str| {
            let claims = world.store.under(folder).filter_map(|(record, _)| record.strip_prefix(&format!("{key}//")));
            Vec::from_iter(
                claims.map(|claim| CLUSTERS.iter().position(|name| claim.starts_with(&format!("{name},"))).unwrap()),
            )
        };
        // An installation that is stopped, stuck or failing keeps its claims, and may make no new ones.
        let is_unsure = |number: usize| {
            let cluster = &world.installations[number].cluster;
            world.instances[number].is_stopped
                || !cluster.forbidden.is_empty()
                || cluster.objects.values().any(|object| object.is_broken)
        };
        for key in wanted.keys().chain(stored.keys()) {
            let value = stored.get(key);
            let claimants = claimants(key);
            if value == Some(&vec![OUTSIDER]) {
                assert_eq!(claimants, [0; 0], "there are claims on the outsider's {key}");
                continue;
            }
            assert!(value.is_none() || !claimants.is_empty(), "{key} has no claim, so nobody will delete it");
            let first_producer = wanted.get(key).map(|value| usize::from(value[0]));
            let is_excused = claimants.first().copied().into_iter().chain(first_producer).any(is_unsure);
            assert!(is_excused || value == wanted.get(key), "{key} holds {value:?}, and not {:?}", wanted.get(key));
        }
        for number in (0..CLUSTERS.len()).filter(|number| !is_unsure(*number)) {
            let claims =
                world.store.under(folder).filter(|(record, _)| record.contains(&format!("//{},", CLUSTERS[number])));
            let keys = world.installations[number].cluster.objects.values().filter_map(|object| self.shape.key(object));
            let keys = keys.filter(|key| stored.get(key) != Some(&vec![OUTSIDER]));
            assert_eq!(claims.count(), keys.count(), "the claims of {number}");
            assert!(world.instances[number].engine.states().all(|state| state.is_ready()), "{number} is not ready");
        }
        self.is_calm = !(0..CLUSTERS.len()).any(is_unsure);
        // An installation makes no claims for objects that it may not list.
        let version = |cluster: &Cluster| if cluster.forbidden.is_empty() { cluster.version() } else { 0 };
        self.settled_at = world.installations.iter().map(|each| version(&each.cluster)).collect();
    }
}

impl Sharing {
    fn ever_produced(&self, world: &World, number: usize, key: &str) -> bool {
        let objects = world.installations[number].cluster.changes.iter().filter_map(|(_, object)| *object);
        objects.filter_map(|object| self.shape.key(&object)).any(|produced| produced == key)
    }

    /// Returns whether one of the cluster's objects has produced the key, unchanged, since things last settled.
    fn produces_all_along(&self, world: &World, number: usize, key: &str) -> bool {
        let mut objects = world.installations[number].cluster.objects.values();
        objects
            .any(|object| object.version <= self.settled_at[number] && self.shape.key(object).as_deref() == Some(key))
    }
}
