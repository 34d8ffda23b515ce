//! Runs agents as further observers, with a view of each kind that the soak test changes. A view must never show a live
//! object as deleted or as older than before, and must end equal to the cluster.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use harness::V1;
use ksr::client::{Batch, Client, Resource};
use ksr::v1::{EndpointSlice, Endpoints, Namespace, NetworkPolicy, Node, Pod, Service};

use crate::kinds::{GUARDED, stamp_in};
use crate::observer::{Deletes, VICTIM};

pub struct Agent {
    name: &'static str,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    stamps: BTreeMap<String, u64>,
    is_current: bool,
    changes: usize,
    violations: Vec<String>,
}

impl Agent {
    pub fn start(name: &'static str, endpoints: &[String], deletes: Deletes) -> Self {
        let view = Client::new(endpoints).unwrap().view().all::<Pod>().all::<Namespace>().all::<NetworkPolicy>();
        let mut view = view.all::<EndpointSlice>().all::<Service>().all::<Endpoints>().all::<Node>().start().unwrap();
        let agent = Self { name, seen: Arc::default() };
        let seen = agent.seen.clone();
        tokio::spawn(async move {
            loop {
                let batch = view.next().await;
                let seen = &mut *seen.lock().unwrap();
                let checks = [
                    Seen::check::<Pod>,
                    Seen::check::<Namespace>,
                    Seen::check::<NetworkPolicy>,
                    Seen::check::<EndpointSlice>,
                    Seen::check::<Service>,
                    Seen::check::<Endpoints>,
                    Seen::check::<Node>,
                ];
                checks.iter().for_each(|check| check(seen, &batch, &deletes));
                seen.is_current = batch.staleness().is_none();
            }
        });
        agent
    }

    /// `wanted` has the stamp of every key that etcd should have.
    pub fn is_equal_to(&self, wanted: &BTreeMap<String, u64>) -> bool {
        let seen = self.seen.lock().unwrap();
        seen.is_current && wanted.iter().filter(|(key, _)| key.starts_with(V1)).eq(&seen.stamps)
    }

    /// Prints what the agent saw, and returns the violations.
    pub fn finish(&self, wanted: &BTreeMap<String, u64>) -> Vec<String> {
        let unequal = (!self.is_equal_to(wanted)).then(|| "it does not equal the cluster".to_owned());
        let seen = self.seen.lock().unwrap();
        println!("{}: {} changes", self.name, seen.changes);
        seen.violations.iter().chain(&unequal).map(|violation| format!("{}: {violation}", self.name)).collect()
    }
}

impl Seen {
    fn check<R: Resource>(&mut self, batch: &Batch, deletes: &Deletes) {
        for change in batch.changes::<R>().iter().filter(|change| !change.key.contains(GUARDED)) {
            let key = format!("{V1}{}/{}", R::PLURAL, change.key);
            let before = self.stamps.remove(&key).unwrap_or(0);
            let after = change.new.as_ref().map(|object| stamp_in(&object.encode_to_vec()));
            let is_sound = after.map_or(deletes.first_since(&key, before).is_some(), |after| after >= before);
            if !is_sound && !key.contains(VICTIM) {
                self.violations.push(format!("{key} went from stamp {before} to {after:?}"));
            }
            self.stamps.extend(after.map(|after| (key, after)));
            self.changes += 1;
        }
    }
}
