//! In this scenario, two hostile namespaces keep changing their pods, labels and policies, while every fault happens.
//!
//! The keys of the other namespaces are worked out beforehand, in a cluster that has no hostile namespace. No write may
//! delete one of those keys, or give it another value, or add anything but a hostile pod to one of their sets.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{Name, Object};
use super::real_firewall::{RESOURCES, keys_of, real_firewall};
use super::store::{Change, Contents};
use super::world::Disturbance::{self, *};
use super::world::{Driver, Scenario, Step, World};
use crate::config::FirewallLimits;
use crate::keyspace::{object_id, split_id};
use crate::messages::decode;
use crate::messages::v1::FirewallEntry;
use crate::messages::v1::firewall_entry::Entry;
use crate::reflector::firewall_model::{IDS, random_object};

const HOSTILE_IDS: [&[&str]; 3] = [&["h/p", "h/q", "h/r", "i/p"], &["h", "i"], &["h/x", "h/y", "h/z", "i/x"]];

/// The limits of a namespace are so tight that the modest namespaces often reach them too.
fn limits() -> FirewallLimits {
    FirewallLimits {
        broad_selectors: 3,
        selectors_per_label: 3,
        matches: 10,
        matches_per_pod: 1,
        ranges: 200,
        ..Default::default()
    }
}

fn contents(resource: usize, object: &Object) -> Value {
    let mut random = Rng::with_seed(object.version << 8 | u64::from(object.place));
    let mut value = random_object(resource, object.version, &mut random);
    let id = object_id(object.name.namespace, object.name.name);
    let Some(position) = HOSTILE_IDS[resource].iter().position(|hostile| *hostile == id) else { return value };
    let without = |key: usize| json!({"matchExpressions": [{"key": format!("k{key}"), "operator": "DoesNotExist"}]});
    match resource {
        _ if object.is_broken => return Value::Null,
        // A tenant cannot choose the addresses of its pods.
        0 => value["status"]["podIPs"] = json!([{"ip": format!("10.9.0.{position}")}]),
        2 if random.bool() => {
            let mut peer = || match without(random.usize(..9)) {
                selector if random.bool() => json!({"podSelector": selector}),
                selector => json!({"podSelector": selector, "namespaceSelector": {}}),
            };
            value["spec"]["ingress"] = json!([{"from": Vec::from_iter((0..object.place % 8).map(|_| peer()))}]);
        }
        _ => {}
    }
    value
}

pub struct Tenants {
    /// These are the keys of the modest namespaces, and of the sets that their policies use.
    expected: Contents,
    /// These are the prefixes of those sets.
    their_sets: BTreeSet<String>,
    /// The store has not been marked complete yet, and only ksr has written to it.
    awaits_first_complete: bool,
}

pub fn run(mut world: World) {
    let reflector = real_firewall(limits(), false, contents);
    world.install(vec![reflector.clone()], 2);
    for (resource, ids) in RESOURCES.into_iter().zip(IDS).take(HOSTILE_IDS.len()) {
        for (namespace, name) in ids.iter().map(|id| split_id(id)) {
            world.installations[0].cluster.put(Name { resource, namespace, name }, world.random.u8(..), false);
        }
    }
    let expected = keys_of(&reflector, &world.installations[0].cluster.objects);
    let mut their_sets = BTreeSet::new();
    for value in expected.values() {
        let Some(Entry::Policy(policy)) = decode::<FirewallEntry>(value).unwrap().entry else { continue };
        let peers = policy.ingress.iter().chain(&policy.egress).flat_map(|rule| &rule.peers);
        their_sets.extend(peers.map(|peer| format!("sets/peers/{}/", peer.set)));
    }
    world.max_operations = 8;
    Driver { world, scenario: Tenants { expected, their_sets, awaits_first_complete: true } }.run();
}

impl Scenario for Tenants {
    const ROUNDS: usize = 3;
    const ROUTINE: &[Disturbance] = &[PutObject, PutObject, PutObject, DeleteObject, PeriodicResync, BackUp];

    fn pick_object(&self, random: &mut Rng, _: usize) -> (Name, u8) {
        let resource = [0, 0, 1, 2, 2, 2][random.usize(..6)];
        let (namespace, name) = split_id(random.choice(HOSTILE_IDS[resource]).unwrap());
        (Name { resource: RESOURCES[resource], namespace, name }, random.u8(..))
    }

    fn tamper(&mut self, world: &mut World, _: &Step) -> Option<Change> {
        let prefix = &world.installations[0].reflectors[0].storage.prefix;
        let (key, _) = world.random.choice(Vec::from_iter(world.store.under(prefix)))?;
        Some((format!("{prefix}{key}"), None))
    }

    fn check_write(&mut self, world: &World, _: usize, (key, value): &Change) {
        let Some(key) = key.strip_prefix(&world.installations[0].reflectors[0].storage.prefix) else { return };
        let is_hostile_pod = HOSTILE_IDS[0].iter().any(|id| key.ends_with(&format!("/{id}")));
        let is_in_their_set = self.their_sets.iter().any(|set| key.starts_with(set));
        if self.expected.contains_key(key) || (is_in_their_set && !is_hostile_pod) {
            assert_eq!(value.as_ref(), self.expected.get(key), "{key} depends on a hostile namespace");
        }
    }

    /// The marker `complete` must not come before the sets have been filled.
    fn check_commit(&mut self, world: &World) {
        let storage = &world.installations[0].reflectors[0].storage;
        let complete = format!("{}complete", storage.markers.as_ref().unwrap());
        let is_complete = world.store.keys.contains_key(&complete);
        if is_complete && self.awaits_first_complete {
            let missing =
                self.expected.keys().find(|key| !world.store.keys.contains_key(&format!("{}{key}", storage.prefix)));
            assert_eq!(missing, None, "the store is marked complete too early");
        }
        self.awaits_first_complete &= !is_complete;
    }

    fn before_step(&mut self, _: &World, step: &Step) {
        self.awaits_first_complete &= !matches!(step.disturbance, Tamper | Restore);
    }

    fn check_settled(&mut self, world: &World) {
        if !world.has_lost_permission() {
            let installation = &world.installations[0];
            let reflector = &installation.reflectors[0];
            let stored = world.store.under(&reflector.storage.prefix);
            let stored: Contents = stored.map(|(key, value)| (key.to_owned(), value.clone())).collect();
            assert_eq!(stored, keys_of(reflector, &installation.cluster.objects), "the keys depend on the history");
            assert!(self.expected.iter().all(|(key, value)| stored.get(key) == Some(value)));
        }
    }
}
