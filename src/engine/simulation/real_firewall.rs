//! Lets the real firewall run on simulated objects, each of which stands for one of its inputs' objects.

use std::any::Any;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::cluster::{Name, Object};
use super::store::Contents;
use crate::config::{FirewallLimits, Flags, Schema, Settings};
use crate::keyspace::{self, object_id};
use crate::reflector::firewall_model::decoded;
use crate::reflector::{Changes, Flush, Flushed, Index, ObjectName, Reflector, SourceObject, every_built_in};

pub const RESOURCES: [&str; 5] = ["pods", "namespaces", "networkpolicies", "nodes", "clusternetworkpolicies"];

/// Returns what an object of the resource at this position stands for. Null is an object that cannot be decoded.
type Meaning = fn(usize, &Object) -> Value;

pub fn real_firewall(firewall_limits: FirewallLimits, has_cluster_policies: bool, contents: Meaning) -> Rc<Reflector> {
    let mut settings = Settings::load(Flags::default()).unwrap();
    settings.firewall_limits = firewall_limits;
    settings.cluster_policies = has_cluster_policies;
    let real = every_built_in(Schema::V1, &settings).into_iter().find(|each| each.name == "v1/firewall").unwrap();
    let new_index = real.new_index;
    Rc::new(Reflector { new_index: Box::new(move || Box::new(Adapter { index: new_index(), contents })), ..real })
}

/// Returns the keys that a new index makes of the objects.
pub fn keys_of(reflector: &Reflector, objects: &BTreeMap<Name, Object>) -> Contents {
    let mut index = (reflector.new_index)();
    let mut changes = Changes::default();
    for (name, object) in objects {
        let resource = RESOURCES.iter().position(|each| *each == name.resource).unwrap();
        let name = ObjectName { resource, id: object_id(name.namespace, name.name).into() };
        let source = SourceObject { created: object.created, name };
        if index.apply(&source, object, &mut changes).is_err() {
            index.mark_unreadable(&source.name, &mut changes);
        }
    }
    loop {
        let flushed = index.flush(Flush::Everything, Duration::ZERO, usize::MAX);
        changes.values.extend(flushed.into_iter().flat_map(|(_, changes)| changes.values));
        if index.unfinished_since().is_none() {
            break;
        }
    }
    let latest = BTreeMap::from_iter(changes.values);
    latest
        .into_iter()
        .filter_map(|(key, value)| Some((String::from_utf8(key.to_vec()).ok()?, value?.to_vec())))
        .collect()
}

struct Adapter {
    index: Box<dyn Index>,
    contents: Meaning,
}

impl Index for Adapter {
    fn apply(&mut self, source: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let resource = source.name.resource;
        let object = decoded(resource, &(self.contents)(resource, object.downcast_ref().unwrap()));
        self.index.apply(source, object.ok_or("it is broken")?.as_ref(), changes)
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.index.delete(name, changes);
    }

    fn mark_unreadable(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.index.mark_unreadable(name, changes);
    }

    fn flush(&mut self, flush: Flush, now: Duration, room: usize) -> Flushed {
        self.index.flush(flush, now, room)
    }

    fn is_consistent(&self) -> bool {
        self.index.is_consistent()
    }

    fn may_deny(&self, key: &[u8]) -> bool {
        self.index.may_deny(key)
    }

    fn unfinished_since(&self) -> Option<Duration> {
        self.index.unfinished_since()
    }

    fn may_yet_produce(&self, key: &[u8]) -> bool {
        self.index.may_yet_produce(key)
    }

    fn restrict(&self, stored: &[u8], wanted: &[u8]) -> Option<keyspace::Value> {
        self.index.restrict(stored, wanted)
    }
}
