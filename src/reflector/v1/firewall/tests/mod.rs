//! Tests the index and the client together against the plain evaluator. `KSR_HISTORIES` sets the number of histories.

mod cluster_policies;
mod limits;

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::index::Firewall;
use super::model::{Agents, IDS, Objects, decoded, random_object, random_resource, tight_limits};
use crate::config::{Encoding, FirewallLimits};
use crate::keyspace::{self, ClusterPrefix, Key};
use crate::reflector::join::{Handler, Join};
use crate::reflector::{Changes, Flush};
use crate::source::{Json, slim};
use crate::status::Excess;

type Writes = Vec<(Key, Option<keyspace::Value>)>;

struct Replica {
    index: Firewall,
    keys: BTreeMap<Key, keyspace::Value>,
    refused: BTreeMap<String, Excess>,
}

fn cluster_prefix() -> ClusterPrefix {
    ClusterPrefix::v1("/ksr", "default").unwrap()
}

impl Replica {
    fn new(encoding: Encoding) -> Self {
        Self::with_limits(encoding, FirewallLimits::default())
    }

    fn with_limits(encoding: Encoding, limits: FirewallLimits) -> Self {
        Self::with_settings(encoding, limits, false)
    }

    fn with_settings(encoding: Encoding, limits: FirewallLimits, has_cluster_policies: bool) -> Self {
        let index = Firewall::new(encoding, limits, has_cluster_policies);
        Self { index, keys: BTreeMap::new(), refused: BTreeMap::new() }
    }

    /// Returns the keys that must be written.
    fn set(&mut self, resource: usize, id: &str, object: Option<&Value>) -> Writes {
        let mut writes = self.step(resource, id, object);
        while self.index.unfinished_since().is_some() {
            writes.extend(self.flush(Changes::default(), Flush::AfterEvents));
        }
        writes
    }

    /// Does what one step of the engine does, which may leave sets half filled.
    fn step(&mut self, resource: usize, id: &str, object: Option<&Value>) -> Writes {
        let mut changes = Changes::default();
        let set_typed = match resource {
            0 => Self::set_typed::<slim::Pod>,
            1 => Self::set_typed::<slim::Namespace>,
            2 => Self::set_typed::<slim::NetworkPolicy>,
            3 => Self::set_typed::<slim::Node>,
            _ => Self::set_typed::<Json>,
        };
        set_typed(self, id, object.map(|object| decoded(resource, object)), &mut changes);
        // The engine checks all limits only on a tick, which comes after the step.
        let mut writes = self.flush(changes, Flush::AfterEvents);
        writes.extend(self.flush(Changes::default(), Flush::Everything));
        writes
    }

    fn flush(&mut self, mut changes: Changes, flush: Flush) -> Writes {
        for (_, flushed) in self.index.flush(flush, Duration::ZERO, usize::MAX) {
            changes.values.extend(flushed.values);
            changes.verdicts.extend(flushed.verdicts);
        }
        for verdict in changes.verdicts {
            match verdict.excess {
                Some(excess) => self.refused.insert(verdict.id.to_string(), excess),
                None => self.refused.remove(&*verdict.id),
            };
        }
        // The engine takes in all of one step before it writes.
        let mut writes: Writes = BTreeMap::from_iter(changes.values).into_iter().collect();
        writes.retain(|(key, value)| match value {
            Some(value) => self.keys.insert(key.clone(), value.clone()).as_ref() != Some(value),
            None => self.keys.remove(key).is_some(),
        });
        writes
    }

    /// The inner `None` stands for an object that cannot be decoded.
    fn set_typed<K: Any>(&mut self, id: &str, object: Option<Option<Box<dyn Any>>>, changes: &mut Changes)
    where
        Firewall: Handler<K>,
    {
        match object {
            None => self.index.delete(&id.into(), changes),
            Some(None) => self.index.mark_unreadable(&id.into(), changes),
            Some(Some(object)) => self.index.apply(&id.into(), object.downcast_ref::<K>().unwrap(), changes),
        }
    }

    fn put(&mut self, resource: usize, id: &str, object: Value) -> Writes {
        self.set(resource, id, Some(&object))
    }
}

/// Changes a random object, and returns the keys that must be written.
fn change_any(replica: &mut Replica, objects: &mut Objects, random: &mut Rng) -> Writes {
    let resource = random_resource(random, objects.has_cluster_policies);
    let id = (*random.choice(IDS[resource]).unwrap()).to_owned();
    // A cluster-wide policy that cannot be read closes everything, which would soon hide the other rules.
    match random.u8(..if resource < 3 { 16 } else { 48 }) {
        0 | 1 => objects.all[resource].remove(&id),
        2 => objects.all[resource].insert(id.clone(), Value::Null),
        _ => objects.all[resource].insert(id.clone(), random_object(resource, 1, random)),
    };
    replica.set(resource, &id, objects.all[resource].get(&id))
}

fn full_key(key: &[u8]) -> Vec<u8> {
    [cluster_prefix().objects("firewall").as_bytes(), key].concat()
}

fn history(seed: u64, has_cluster_policies: bool) {
    let mut random = Rng::with_seed(seed);
    let encoding = if seed.is_multiple_of(4) { Encoding::Json } else { Encoding::Protobuf };
    let limits = if seed.is_multiple_of(3) { tight_limits() } else { FirewallLimits::default() };
    let mut replica = Replica::with_settings(encoding, limits, has_cluster_policies);
    let mut agents = Agents::new(&cluster_prefix());
    let mut objects = Objects { has_cluster_policies, ..Objects::default() };
    let mut before = objects.admitted();
    for change in 1..50 {
        let mut writes = change_any(&mut replica, &mut objects, &mut random);
        let after = objects.admitted();
        // Different keys can be written in any order, and the values of one key keep theirs.
        let mut keys: Vec<_> = writes.iter().map(|(key, _)| key.clone()).collect();
        random.shuffle(&mut keys);
        for key in keys {
            let (_, value) = writes.remove(writes.iter().position(|(other, _)| *other == key).unwrap());
            agents.receive(&full_key(&key), value.as_deref());
            // A released client shows each write. Without denials, even that opens nothing at one end.
            if !has_cluster_policies {
                let leak = agents.open().into_iter().find(|flow| !before.contains(flow) && !after.contains(flow));
                assert_eq!(leak, None, "seed {seed}: change {change} fails open");
            }
        }
        let admitted = agents.admitted();
        let missing = after.difference(&admitted).filter(|_| replica.refused.is_empty());
        let wrong = admitted.difference(&after).chain(missing).next();
        assert_eq!(wrong, None, "seed {seed}: after change {change}");
        assert!(agents.admitted_by_first_match().is_subset(&after), "seed {seed}: after change {change}");
        before = after;
    }

    // Another replica gets the same objects in another order.
    let mut all: Vec<_> =
        (0..IDS.len()).flat_map(|resource| objects.all[resource].iter().map(move |each| (resource, each))).collect();
    random.shuffle(&mut all);
    let mut other = Replica::with_settings(encoding, limits, has_cluster_policies);
    all.iter().for_each(|(resource, (id, object))| drop(other.set(*resource, id, Some(object))));
    assert_eq!(other.keys, replica.keys, "seed {seed}");
    all.iter().for_each(|(resource, (id, _))| drop(replica.set(*resource, id, None)));
    assert!(replica.keys.is_empty() && replica.index.is_empty(), "seed {seed}");
}

fn seeds(count: u64) -> std::ops::Range<u64> {
    0..std::env::var("KSR_HISTORIES").map_or(count, |count| count.parse().unwrap())
}

#[test]
fn every_change_gives_what_the_specification_says_and_no_write_fails_open() {
    seeds(60).for_each(|seed| history(seed, false));
}

#[test]
fn every_change_gives_what_the_specification_says_with_cluster_wide_policies() {
    seeds(100).for_each(|seed| history(seed, true));
}

fn pod(labels: Value, address: &str, version: u64) -> Value {
    let metadata = json!({"labels": labels, "resourceVersion": version.to_string()});
    json!({"metadata": metadata, "spec": {"nodeName": "n1"}, "status": {"podIP": address}})
}

fn from_web(selector: Value) -> Value {
    json!({"spec": {"podSelector": selector, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}})
}

#[test]
fn writes_follow_the_change_and_not_the_cluster() {
    let mut replica = Replica::new(Encoding::Protobuf);
    for number in 0..100 {
        replica.put(0, &format!("a/p{number}"), pod(json!({"app": "web"}), &format!("10.0.0.{number}"), 1));
    }
    assert_eq!(replica.put(2, "a/first", from_web(json!({"matchLabels": {"app": "web"}}))).len(), 201);
    let same = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "web"]}]});
    assert_eq!(replica.put(2, "a/second", from_web(same)).len(), 1);
    assert_eq!(replica.put(0, "a/new", pod(json!({"app": "web"}), "10.0.1.1", 1)).len(), 2);
    assert_eq!(replica.put(0, "a/new", pod(json!({"app": "web", "unseen": ""}), "10.0.1.1", 2)), []);
    assert_eq!(replica.put(1, "a", json!({"metadata": {"labels": {"unseen": ""}}})), []);
}

#[test]
fn an_address_that_is_contested_leaves_every_entry_and_set_until_that_ends() {
    let mut replica = Replica::new(Encoding::Json);
    replica.put(2, "a/x", from_web(json!({})));
    let with_address = |replica: &Replica| {
        let has_it = |value: &[u8]| String::from_utf8_lossy(value).contains(r#""ips":["10.0.0.1"]"#);
        replica.keys.values().filter(|value| has_it(value)).count()
    };
    replica.put(0, "a/one", pod(json!({"app": "web"}), "10.0.0.1", 1));
    assert_eq!(with_address(&replica), 2);
    replica.put(0, "a/other", pod(json!({"app": "web"}), "10.0.0.1", 2));
    assert_eq!(with_address(&replica), 0);
    replica.set(0, "a/one", None);
    assert_eq!(with_address(&replica), 2);
}

/// The agents get what the engine would write: deletes, and restricted values of the keys that they have.
fn history_with_a_broken_input(seed: u64) -> usize {
    let mut random = Rng::with_seed(seed);
    let has_cluster_policies = seed.is_multiple_of(2);
    let mut replica = Replica::with_settings(Encoding::Protobuf, FirewallLimits::default(), has_cluster_policies);
    let mut agents = Agents::new(&cluster_prefix());
    let mut objects = Objects { has_cluster_policies, ..Objects::default() };
    let mut change = |replica: &mut Replica| change_any(replica, &mut objects, &mut random);
    (0..40).for_each(|_| drop(change(&mut replica)));
    let mut stored = replica.keys.clone();
    stored.iter().for_each(|(key, value)| agents.receive(&full_key(key), Some(value)));
    let mut before = agents.admitted();
    let mut restricted = 0;
    for _ in 0..8 {
        for (key, wanted) in change(&mut replica) {
            if replica.index.may_deny(&key) {
                continue;
            }
            let Some(old) = stored.remove(&key) else { continue };
            let value = wanted.map(|wanted| replica.index.restrict(&old, &wanted).unwrap());
            restricted += usize::from(value.as_ref().is_some_and(|value| *value != old));
            agents.receive(&full_key(&key), value.as_deref());
            stored.extend(value.map(|value| (key, value)));
            let after = agents.admitted();
            assert_eq!(after.difference(&before).next(), None, "seed {seed}: a write allows more");
            before = after;
        }
    }
    restricted
}

#[test]
fn no_restricted_write_allows_more() {
    assert!(seeds(120).map(history_with_a_broken_input).sum::<usize>() > 100);
}

#[test]
fn a_policy_that_is_too_large_allows_nothing_and_still_isolates() {
    let mut replica = Replica::new(Encoding::Json);
    let peers: Vec<_> = (0..60_000).map(|_| json!({"ipBlock": {"cidr": "10.0.0.0/8"}})).collect();
    let writes = replica.put(2, "a/large", json!({"spec": {"ingress": [{"from": peers}]}}));
    assert_eq!(&**writes[0].1.as_ref().unwrap(), br#"{"policy":{"name":"a/large","isolatesIngress":true}}"#);
}

#[test]
fn a_set_keeps_its_id_from_release_to_release() {
    let writes = Replica::new(Encoding::Json).put(2, "a/x", from_web(json!({})));
    assert_eq!(String::from_utf8_lossy(&writes[0].0), "sets/policies/8461a287bcc5116ab36ee3cce8d9e3c7/x");
}
