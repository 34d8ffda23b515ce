//! This scenario changes a few of the firewall's objects at a time, while every fault happens, and checks each state that
//! a reader can see.
//!
//! One state of the inputs must allow everything that any agent allows, at both ends of each flow. So no flow is open
//! that each of those states denies. Unless an input broke, the keys must also be exactly the result for such a state.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::Value;

use super::cluster::{Name, Object};
use super::real_firewall::{RESOURCES, keys_of, real_firewall};
use super::store::{Change, Contents};
use super::world::Disturbance::{self, *};
use super::world::{Driver, Scenario, Step, World};
use crate::config::FirewallLimits;
use crate::keyspace::firewall::{PEERS, POLICIES};
use crate::keyspace::{object_id, split_id};
use crate::reflector::firewall_model::{Agents, Flow, IDS, Objects, random_object, random_resource, tight_limits};
use crate::reflector::{Reflector, Storage};

/// Returns the object that a simulated object stands for.
fn contents(resource: usize, object: &Object) -> Value {
    let mut random = Rng::with_seed(object.version << 8 | u64::from(object.place));
    if object.is_broken { Value::Null } else { random_object(resource, object.version, &mut random) }
}

/// This is one state of the inputs, with what it should give.
#[derive(Default)]
struct State {
    objects: BTreeMap<Name, Object>,
    flows: OnceCell<BTreeSet<Flow>>,
    keys: OnceCell<Contents>,
}

/// This says how far the keys may be from the result for one state of the inputs. They must never allow more.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Leeway {
    None,
    /// Another change may have waited too long for a set of allowed peers, which is then shown while it is filled.
    MissingPeers,
    /// An input has broken, another writer has deleted a key, or a limit may be checked late.
    AllowsLess,
}

pub struct FailingClosed {
    agents: Agents,
    /// These are the keys that the agents have.
    shown: Contents,
    /// After a restore, the agents use nothing of the store until a leader says that it is live.
    awaits_live: bool,
    has_cluster_policies: bool,
    /// The limits are so tight that the agents may deny more than the policies do.
    refuses_policies: bool,
    /// The inputs can be in any of these states during the round. The last is the state of the cluster.
    states: Vec<State>,
    leeway: Leeway,
}

pub fn run(mut world: World) {
    let refuses_policies = world.random.u8(..4) == 0;
    let has_cluster_policies = world.random.u8(..3) > 0;
    let limits = if refuses_policies { tight_limits() } else { FirewallLimits::default() };
    let reflector = real_firewall(limits, has_cluster_policies, contents);
    let agents = Agents::new(&reflector.storage.cluster_prefix);
    // A transaction has room for the progress keys, and often for so few others that a change takes several.
    world.max_operations = reflector.reads.resources.len() + [1, 3, 100][world.random.usize(..3)];
    world.install(vec![reflector], 2);
    let scenario = FailingClosed {
        agents,
        shown: Contents::new(),
        awaits_live: false,
        has_cluster_policies,
        refuses_policies,
        states: Vec::new(),
        leeway: Leeway::None,
    };
    Driver { world, scenario }.run();
}

impl Scenario for FailingClosed {
    const FIRST_CHANGES: usize = 24;
    const ROUNDS: usize = 8;
    const ROUTINE: &[Disturbance] = &[Bookmark, PeriodicResync, BackUp];
    const CHANGES_ONLY_BETWEEN_ROUNDS: bool = true;

    fn pick_object(&self, random: &mut Rng, _: usize) -> (Name, u8) {
        let resource = random_resource(random, self.has_cluster_policies);
        let (namespace, name) = split_id(random.choice(IDS[resource]).unwrap());
        (Name { resource: RESOURCES[resource], namespace, name }, random.u8(..))
    }

    /// Another writer deletes a key. Nothing protects against one that deletes a denial, or writes a more open value.
    fn tamper(&mut self, world: &mut World, _: &Step) -> Option<Change> {
        let reflector = &world.installations[0].reflectors[0];
        let (key, _) = world.random.choice(Vec::from_iter(world.store.under(&reflector.storage.prefix)))?;
        (!may_deny(reflector, key)).then(|| (format!("{}{key}", reflector.storage.prefix), None))
    }

    fn start_round(&mut self, world: &mut World) {
        let count = world.random.usize(1..4);
        let mut states = vec![world.installations[0].cluster.objects.clone()];
        for _ in 0..count {
            let (name, place) = self.pick_object(&mut world.random, 0);
            let cluster = &mut world.installations[0].cluster;
            // Each resource's changes arrive in order, and there is no order between resources.
            let is_up_to_date = |state: &&BTreeMap<Name, Object>| {
                let is_same_resource = |(other, _): &(&Name, &Object)| other.resource == name.resource;
                state.iter().filter(is_same_resource).eq(cluster.objects.iter().filter(is_same_resource))
            };
            let mut later = Vec::from_iter(states.iter().filter(is_up_to_date).cloned());
            match world.random.u8(..24) {
                0..4 => cluster.delete(name),
                roll => cluster.put(name, place, roll == 4),
            }
            for state in &mut later {
                state.remove(&name);
                state.extend(cluster.objects.get(&name).map(|object| (name, *object)));
            }
            states.extend(later);
        }
        self.states = states.into_iter().map(|objects| State { objects, ..State::default() }).collect();
        self.leeway = match count {
            _ if self.refuses_policies => Leeway::AllowsLess,
            1 => Leeway::None,
            _ => Leeway::MissingPeers,
        };
    }

    fn before_step(&mut self, _: &World, step: &Step) {
        self.awaits_live |= step.disturbance == Restore;
        let leeway = match step.disturbance {
            EndWatch | BreakRequest | ExpireVersions | LosePermission | Tamper => Leeway::AllowsLess,
            // These can cause a list, each of whose objects counts as another change.
            ForcedResync | LoseEtcd | EndLease | Crash | Stop | Wipe | Restore => Leeway::MissingPeers,
            _ => Leeway::None,
        };
        if leeway > self.leeway {
            self.leeway = leeway;
        }
    }

    /// The agents follow as the client does: they take nothing while the keys are incomplete, or are being updated.
    fn check_commit(&mut self, world: &World) {
        let reflector = &world.installations[0].reflectors[0];
        let Storage { prefix, markers, .. } = &reflector.storage;
        let has_marker = |name| world.store.keys.contains_key(&format!("{}{name}", markers.as_ref().unwrap()));
        self.awaits_live &= !(has_marker("live") && has_marker("complete"));
        let now = Contents::from_iter(world.store.under(prefix).map(|(key, value)| (key.to_owned(), value.clone())));
        if self.awaits_live || !has_marker("complete") || has_marker("updating") || now == self.shown {
            return;
        }
        for key in self.shown.keys().chain(now.keys()).filter(|key| self.shown.get(*key) != now.get(*key)) {
            self.agents.receive(format!("{prefix}{key}").as_bytes(), now.get(key).map(Vec::as_slice));
        }
        self.shown = now;
        let open = self.agents.open();
        assert!(self.states.iter().rev().any(|state| open.is_subset(self.flows(state))), "it fails open");
        let is_shown =
            |state: &State| self.shows(state.keys.get_or_init(|| keys_of(reflector, &state.objects)), reflector);
        assert!(self.leeway == Leeway::AllowsLess || self.states.iter().any(is_shown), "it shows half of a change");
    }

    fn timely_fault(&mut self, world: &mut World) -> Option<Disturbance> {
        let markers = world.installations[0].reflectors[0].storage.markers.as_ref().unwrap();
        let faults =
            [Crash, Crash, LoseEtcd, LoseEtcd, EndLease, Wipe, BackUp, DenyWrite, BreakRequest, ExpireVersions];
        let is_updating = world.store.keys.contains_key(&format!("{markers}updating"));
        world.random.choice(faults).filter(|_| is_updating && world.random.u8(..4) == 0)
    }

    fn check_settled(&mut self, world: &World) {
        if !world.has_lost_permission() {
            let admitted = self.agents.admitted();
            let expected = self.flows(self.states.last().unwrap());
            let missing = expected.difference(&admitted).filter(|_| !self.refuses_policies);
            assert_eq!(admitted.difference(expected).chain(missing).next(), None, "it has settled wrong");
        }
    }
}

impl FailingClosed {
    fn flows<'a>(&self, state: &'a State) -> &'a BTreeSet<Flow> {
        state.flows.get_or_init(|| {
            let mut objects = Objects { has_cluster_policies: self.has_cluster_policies, ..Objects::default() };
            for (name, object) in &state.objects {
                let resource = RESOURCES.iter().position(|each| *each == name.resource).unwrap();
                objects.all[resource].insert(object_id(name.namespace, name.name), contents(resource, object));
            }
            objects.admitted()
        })
    }

    /// Returns whether the agents have these keys. They do not read a set that no policy names.
    fn shows(&self, keys: &Contents, reflector: &Reflector) -> bool {
        let policies_naming = |key: &str| {
            let set = key.strip_prefix(PEERS)?.split_once('/')?.0;
            let names_it = |(key, value): &(&String, &Vec<u8>)| {
                key.starts_with(POLICIES) && String::from_utf8_lossy(value).contains(set)
            };
            Some(Vec::from_iter(keys.iter().filter(names_it).map(|(key, _)| key)))
        };
        let is_named = |key: &str| policies_naming(key).is_none_or(|policies| !policies.is_empty());
        let only_allows = |key: &str, policies: Vec<&String>| {
            !may_deny(reflector, key) || !policies.iter().any(|policy| may_deny(reflector, policy))
        };
        let may_lack = |key: &str| {
            self.leeway == Leeway::MissingPeers
                && policies_naming(key).is_some_and(|policies| only_allows(key, policies))
        };
        self.shown.iter().all(|(key, value)| keys.get(key) == Some(value) || !is_named(key))
            && keys.keys().all(|key| self.shown.contains_key(key) || may_lack(key))
    }
}

fn may_deny(reflector: &Reflector, key: &str) -> bool {
    (reflector.new_index)().may_deny(key.as_bytes())
}
