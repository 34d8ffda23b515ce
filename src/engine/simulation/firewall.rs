//! Histories of the firewall. One object changes at a time while all else goes wrong, and after every write
//! no agent may admit what both the state before and the state after refuse.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use super::cluster::{Cluster, Name, Object};
use super::feed::expired;
use super::instance::{InFlight, Instance};
use super::store::{Contents, Election, Store, change};
use crate::config::{Flags, Schema, Settings};
use crate::engine::machine::{Event, TICK};
use crate::etcd;
use crate::keyspace::{self, object_id, split_id};
use crate::leader::Error;
use crate::reflector::firewall_model::{Agents, Flow, IDS, Objects, decoded, random_object};
use crate::reflector::{Changes, Index, ObjectName, Reflector, SourceObject, every_built_in};

const RESOURCES: [&str; 3] = ["pods", "namespaces", "networkpolicies"];
/// Room for the three progress keys, and for so few others that a change takes several transactions.
const MOST_OPERATIONS: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Trouble {
    ExpireVersions,
    LoseEtcd,
    EndLease,
    Crash,
    Wipe,
}

/// What a simulated object stands for.
fn contents(resource: usize, object: &Object) -> Value {
    let mut random = Rng::with_seed(object.version << 8 | u64::from(object.place));
    if object.is_broken { Value::Null } else { random_object(resource, object.version, &mut random) }
}

/// Gives the real index those objects.
struct Adapter(Box<dyn Index>);

impl Index for Adapter {
    fn apply(&mut self, source_object: &SourceObject, object: &dyn Any, changes: &mut Changes) -> Result<(), String> {
        let object = decoded(
            source_object.name.resource,
            &contents(source_object.name.resource, object.downcast_ref().unwrap()),
        );
        self.0.apply(source_object, object.ok_or("it is broken")?.as_ref(), changes)
    }

    fn delete(&mut self, name: &ObjectName, changes: &mut Changes) {
        self.0.delete(name, changes);
    }

    fn lose_track(&mut self, source_object: &SourceObject, changes: &mut Changes) {
        self.0.lose_track(source_object, changes);
    }

    fn restrict(&self, stored: &[u8], wanted: &[u8]) -> Option<keyspace::Value> {
        self.0.restrict(stored, wanted)
    }
}

pub struct FirewallHistory {
    random: Rng,
    now: Duration,
    reflectors: [Rc<Reflector>; 1],
    cluster: Cluster,
    store: Store,
    election: Election,
    instances: [Instance; 2],
    stragglers: Vec<InFlight>,
    agents: Agents,
    /// The keys that the agents have.
    shown: Contents,
    /// What is admitted before the change under way, and after it.
    before: BTreeSet<Flow>,
    after: BTreeSet<Flow>,
}

impl FirewallHistory {
    pub fn new(seed: u64) -> Self {
        let mut all = every_built_in(Schema::V1, &Settings::load(Flags::default()).unwrap());
        let real = all.pop().filter(Reflector::is_join).unwrap();
        let new_index = real.new_index;
        let reflectors = [Rc::new(Reflector { new_index: Box::new(move || Box::new(Adapter(new_index()))), ..real })];
        let mut random = Rng::with_seed(seed);
        Self {
            now: Duration::ZERO,
            cluster: Cluster::default(),
            store: Store::default(),
            election: Election::default(),
            instances: [0, 1].map(|_| Instance::new(&reflectors, random.u64(..))),
            stragglers: Vec::new(),
            agents: Agents::new(&reflectors[0].cluster_prefix),
            shown: Contents::new(),
            before: BTreeSet::new(),
            after: BTreeSet::new(),
            reflectors,
            random,
        }
    }

    /// The first round starts on a cluster that has objects, so a key from a part of a list would show.
    pub fn run(mut self) {
        (0..12).for_each(|_| self.change_cluster());
        for _ in 0..8 {
            self.change_cluster();
            self.before = std::mem::replace(&mut self.after, admitted(&self.cluster));
            for _ in 0..self.random.usize(..150) {
                self.work_a_little();
            }
            self.settle();
            assert_eq!(self.agents.admitted().symmetric_difference(&self.after).next(), None, "it has settled wrong");
        }
    }

    fn change_cluster(&mut self) {
        let resource = [0, 0, 0, 1, 2, 2][self.random.usize(..6)];
        let (namespace, name) = split_id(self.random.choice(IDS[resource]).unwrap());
        let name = Name { resource: RESOURCES[resource], namespace, name };
        match self.random.u8(..12) {
            0 | 1 => self.cluster.delete(name),
            roll => self.cluster.put(name, self.random.u8(..), roll == 2),
        }
    }

    fn work_a_little(&mut self) {
        use Trouble::*;
        let (index, choice) = (self.random.usize(..2), self.random.usize(..1000));
        match self.random.u8(..24) {
            0..8 => _ = self.instances[index].receive_cluster(choice, &self.cluster, self.now),
            8..12 => while self.instances[index].receive_store(choice, &self.store) {},
            12..19 => _ = self.advance_write(index, choice),
            19 | 20 => _ = self.instances[index].campaign(&mut self.store, &mut self.election, self.now),
            21 => self.pass_time(TICK),
            22 => self.stragglers.pop().iter_mut().for_each(|write| self.land(write)),
            _ => self.cause([ExpireVersions, LoseEtcd, EndLease, Crash, Wipe][choice % 5], index),
        }
        self.step(index);
    }

    fn cause(&mut self, trouble: Trouble, index: usize) {
        match trouble {
            Trouble::ExpireVersions => {
                self.cluster.compacted = self.cluster.version();
                let (Instance { feeds, inbox, .. }, input) = (&mut self.instances[index], self.random.usize(..3));
                feeds[input]
                    .interrupt(Some(expired()), self.now, &mut |event| inbox.push(Event::Cluster(input, event)));
            }
            Trouble::LoseEtcd => self.disconnect(index),
            Trouble::EndLease => self.election.end_lease(&mut self.store),
            Trouble::Crash => {
                self.disconnect(index);
                self.instances[index] = Instance::new(&self.reflectors, self.random.u64(..));
            }
            Trouble::Wipe => {
                (0..2).for_each(|index| self.disconnect(index));
                self.store.replace(Contents::new());
                self.election.end_lease(&mut self.store);
            }
        }
    }

    fn disconnect(&mut self, index: usize) {
        self.stragglers.extend(self.instances[index].disconnect(etcd::Error::Unavailable(String::new()).into()));
    }

    fn advance_write(&mut self, index: usize, choice: usize) -> bool {
        let Some(unlanded) = self.instances[index].answer_write(choice) else { return false };
        if let Some(mut write) = unlanded {
            self.land(&mut write);
            self.instances[index].session.as_mut().unwrap().writes.push(write);
        }
        true
    }

    fn land(&mut self, write: &mut InFlight) {
        let operations = &write.transaction.operations;
        write.outcome.get_or_insert_with(|| {
            if write.fence != self.election.fence {
                return Err(Error::NotLeader);
            } else if operations.len() > MOST_OPERATIONS {
                return Err(etcd::Error::TooManyOperations.into());
            }
            self.election.note_leases(operations);
            self.store.commit(operations.iter().map(change));
            self.show_agents();
            Ok(self.store.revision)
        });
    }

    /// As the client does it: puts pass, and deletes wait for `complete`.
    fn show_agents(&mut self) {
        let Reflector { prefix, markers, .. } = &*self.reflectors[0];
        let is_complete = self.store.keys.contains_key(&format!("{}complete", markers.as_ref().unwrap()));
        let mut now = if is_complete { Contents::new() } else { self.shown.clone() };
        now.extend(self.store.under(prefix).map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
        if now == self.shown {
            return;
        }
        for key in self.shown.keys().chain(now.keys()).filter(|key| self.shown.get(*key) != now.get(*key)) {
            self.agents.receive(key.as_bytes(), now.get(key).map(Vec::as_slice));
        }
        self.shown = now;
        let leak = self.agents.leak(&self.before, &self.after);
        assert_eq!(leak, None, "it fails open");
    }

    fn step(&mut self, index: usize) -> bool {
        let has_news = !self.instances[index].inbox.is_empty();
        self.stragglers.extend(self.instances[index].step(self.now));
        has_news
    }

    fn pass_time(&mut self, duration: Duration) {
        self.now += duration;
        self.instances.iter_mut().for_each(|instance| instance.inbox.push(Event::Tick));
    }

    fn settle(&mut self) {
        if self.instances.iter().all(|instance| Some(instance.process) != self.election.leader) {
            self.election.end_lease(&mut self.store);
        }
        for index in 0..2 {
            if self.instances[index].session.as_ref().is_some_and(|session| session.fence != self.election.fence) {
                self.disconnect(index);
            }
        }
        for _ in 0..6 {
            while self.work_off(0) | self.work_off(1) {}
            self.pass_time(Duration::from_secs(61));
        }
    }

    /// Gives whether it had anything to do.
    fn work_off(&mut self, index: usize) -> bool {
        let mut is_busy = self.instances[index].campaign(&mut self.store, &mut self.election, self.now);
        for each in 0..RESOURCES.len() {
            is_busy |= self.instances[index].receive_cluster(each, &self.cluster, self.now);
            while self.instances[index].receive_store(each, &self.store) {}
        }
        while self.advance_write(index, 0) {}
        self.step(index) || is_busy
    }
}

fn admitted(cluster: &Cluster) -> BTreeSet<Flow> {
    let mut objects = Objects::default();
    for (name, object) in &cluster.objects {
        let resource = RESOURCES.iter().position(|each| *each == name.resource).unwrap();
        objects.0[resource].insert(object_id(name.namespace, name.name), (object.created, contents(resource, object)));
    }
    objects.admitted()
}
