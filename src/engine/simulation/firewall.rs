//! This scenario changes one pod, namespace or policy at a time, while every fault happens. After each write, it
//! checks that traffic which is denied before and after the change is not allowed by any agent.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::Value;

use super::cluster::{Cluster, Name, Object};
use super::real_firewall::{RESOURCES, real_firewall};
use super::store::{Change, Contents};
use super::world::Disturbance::{self, *};
use super::world::{Driver, Scenario, Step, World};
use crate::config::FirewallLimits;
use crate::keyspace::{object_id, split_id};
use crate::reflector::Storage;
use crate::reflector::firewall_model::{Agents, Flow, IDS, Objects, random_object, tight_limits};

/// A transaction has room for the three progress keys, and for so few others that a change takes several of them.
const MOST_OPERATIONS: usize = 4;

/// Returns the pod, namespace or policy that a simulated object stands for.
fn contents(resource: usize, object: &Object) -> Value {
    let mut random = Rng::with_seed(object.version << 8 | u64::from(object.place));
    if object.is_broken { Value::Null } else { random_object(resource, object.version, &mut random) }
}

pub struct FailingClosed {
    agents: Agents,
    /// These are the keys that the agents have.
    shown: Contents,
    /// After a restore, the agents use nothing of the store until a leader says that it is live.
    awaits_live: bool,
    /// The limits are so tight that the agents may deny more than the policies do.
    refuses_policies: bool,
    /// These flows are admitted before the change that is under way.
    before: BTreeSet<Flow>,
    after: BTreeSet<Flow>,
}

pub fn run(mut world: World) {
    let refuses_policies = world.random.u8(..3) == 0;
    let reflector = real_firewall(if refuses_policies { tight_limits() } else { FirewallLimits::default() }, contents);
    let agents = Agents::new(&reflector.storage.cluster_prefix);
    world.install(vec![reflector], 2);
    world.max_operations = MOST_OPERATIONS;
    let scenario = FailingClosed {
        agents,
        shown: Contents::new(),
        awaits_live: false,
        refuses_policies,
        before: [].into(),
        after: [].into(),
    };
    Driver { world, scenario }.run();
}

impl Scenario for FailingClosed {
    const ROUNDS: usize = 8;
    const ROUTINE: &[Disturbance] = &[Bookmark, PeriodicResync, BackUp];
    const HAS_ONE_CHANGE_PER_ROUND: bool = true;

    fn pick_object(&self, random: &mut Rng, _: usize) -> (Name, u8) {
        let resource = [0, 0, 0, 1, 2, 2][random.usize(..6)];
        let (namespace, name) = split_id(random.choice(IDS[resource]).unwrap());
        (Name { resource: RESOURCES[resource], namespace, name }, random.u8(..))
    }

    /// Another writer deletes a key. Nothing protects against one that writes a more open value.
    fn tamper(&mut self, world: &mut World, _: &Step) -> Option<Change> {
        let prefix = &world.installations[0].reflectors[0].storage.prefix;
        let (key, _) = world.random.choice(Vec::from_iter(world.store.under(prefix)))?;
        Some((format!("{prefix}{key}"), None))
    }

    fn start_round(&mut self, world: &mut World) {
        let (name, place) = self.pick_object(&mut world.random, 0);
        let cluster = &mut world.installations[0].cluster;
        match world.random.u8(..12) {
            0 | 1 => cluster.delete(name),
            roll => cluster.put(name, place, roll == 2),
        }
        self.before = std::mem::replace(&mut self.after, admitted(cluster));
    }

    fn before_step(&mut self, _: &World, step: &Step) {
        self.awaits_live |= step.disturbance == Restore;
    }

    /// The agents follow as the client does: puts pass at once, and deletes wait for `complete`.
    fn check_commit(&mut self, world: &World) {
        let Storage { prefix, markers, .. } = &world.installations[0].reflectors[0].storage;
        let has_marker = |name| world.store.keys.contains_key(&format!("{}{name}", markers.as_ref().unwrap()));
        self.awaits_live &= !(has_marker("live") && has_marker("complete"));
        let mut now = if has_marker("complete") { Contents::new() } else { self.shown.clone() };
        now.extend(world.store.under(prefix).map(|(key, value)| (format!("{prefix}{key}"), value.clone())));
        if self.awaits_live || now == self.shown {
            return;
        }
        for key in self.shown.keys().chain(now.keys()).filter(|key| self.shown.get(*key) != now.get(*key)) {
            self.agents.receive(key.as_bytes(), now.get(key).map(Vec::as_slice));
        }
        self.shown = now;
        assert_eq!(self.agents.leak(&self.before, &self.after), None, "it fails open");
    }

    fn check_settled(&mut self, world: &World) {
        if !world.has_lost_permission() {
            let admitted = self.agents.admitted();
            let missing = self.after.difference(&admitted).filter(|_| !self.refuses_policies);
            assert_eq!(admitted.difference(&self.after).chain(missing).next(), None, "it has settled wrong");
        }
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
