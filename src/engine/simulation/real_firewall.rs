//! Lets the real firewall run on simulated objects, each of which stands for a pod, a namespace or a policy.

use std::any::Any;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::cluster::Object;
use crate::config::{FirewallLimits, Flags, Schema, Settings};
use crate::keyspace;
use crate::reflector::firewall_model::decoded;
use crate::reflector::{Changes, Flush, Flushed, Index, ObjectName, Reflector, SourceObject, every_built_in};

pub const RESOURCES: [&str; 3] = ["pods", "namespaces", "networkpolicies"];

/// Returns what an object of the resource at this position stands for. Null is an object that cannot be decoded.
type Contents = fn(usize, &Object) -> Value;

pub fn real_firewall(firewall_limits: FirewallLimits, contents: Contents) -> Rc<Reflector> {
    let mut settings = Settings::load(Flags::default()).unwrap();
    settings.firewall_limits = firewall_limits;
    let real = every_built_in(Schema::V1, &settings).into_iter().find(|each| each.name == "v1/firewall").unwrap();
    let new_index = real.new_index;
    Rc::new(Reflector { new_index: Box::new(move || Box::new(Adapter { index: new_index(), contents })), ..real })
}

struct Adapter {
    index: Box<dyn Index>,
    contents: Contents,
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

    fn flush(&mut self, flush: Flush, now: Duration) -> Flushed {
        self.index.flush(flush, now)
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
