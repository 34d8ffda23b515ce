//! Drives the ledgers of two instances through random sequences of events, against simple models of the cluster and
//! etcd.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{BatchLimits, Cause, Change, Decision, Ledger, Stage, Write};
use crate::source::{Effect, Event, Input, Item, Version};

/// An object's name is used as its key, and its resource version is used as the key's value.
type Name = u8;
const NAMES: Name = 4;
const JUNK: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
enum ModelStep {
    Change(Name),
    Delete(Name),
    ForeignEdit(Name, Option<u64>),
    Wipe,
    /// A write that timed out is committed after all.
    LandLate(usize),
    Instance(usize, InstanceStep),
}

#[derive(Clone, Copy, Debug)]
enum InstanceStep {
    ReceiveFromCluster,
    Relist,
    ReceiveFromStore,
    ReadAgain,
    Lead,
    Write(usize),
    Land(usize),
    Respond(usize),
    /// The instance's term ends. Its writes in flight may have been committed, or may be committed later, or never.
    TimeOut,
    Crash,
}

/// Models the API server or etcd as the list of its changes so far. The nth change has revision n.
#[derive(Default)]
struct History(Vec<Vec<(Name, Option<u64>)>>);

impl History {
    fn now(&self) -> u64 {
        self.0.len() as u64
    }

    fn at(&self, revision: u64) -> BTreeMap<Name, u64> {
        let latest: BTreeMap<_, _> = self.0[..revision as usize].iter().flatten().copied().collect();
        latest.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn touches(&self, name: Name, after: u64) -> bool {
        self.0[after as usize..].iter().flatten().any(|(touched, _)| *touched == name)
    }
}

#[derive(Default)]
enum Cursor {
    #[default]
    Stopped,
    Listing(u64, VecDeque<(Name, u64)>),
    Watching(u64),
}

struct Transaction {
    fence: u64,
    version: u64,
    writes: Vec<Write>,
    landed: Option<u64>,
}

#[derive(Default)]
struct Term {
    fence: u64,
    mirror: Cursor,
    /// The instance has received every change in etcd up to this revision.
    received_revision: u64,
    in_flight: Vec<Transaction>,
}

#[derive(Default)]
struct Instance {
    ledger: Ledger,
    input: Input,
    source: Cursor,
    term: Option<Term>,
}

#[derive(Default)]
struct Servers {
    cluster: History,
    store: History,
    fence: u64,
    progress: u64,
    /// This holds the newest version of each object that ksr has stored.
    written: BTreeMap<Name, u64>,
    timed_out: Vec<Transaction>,
}

fn value_of(write: &Write) -> Option<u64> {
    write.value.as_ref().map(|bytes| u64::from_be_bytes(bytes[..].try_into().unwrap()))
}

impl Servers {
    fn land(&mut self, transaction: &mut Transaction) {
        if transaction.fence != self.fence || transaction.landed.is_some() {
            return;
        }
        let before = self.store.at(self.store.now());
        let mut changes = Vec::new();
        for write in &transaction.writes {
            let name = write.key[0];
            let value = value_of(write);
            let written = self.written.get(&name).copied();
            if let Some(version) = value {
                assert!(written <= Some(version), "key {name} went back from {written:?} to {version}");
                self.written.insert(name, version);
            } else if let Some(written) = written {
                let gone = (written..=self.cluster.now()).find(|at| !self.cluster.at(*at).contains_key(&name));
                self.written.insert(name, gone.unwrap_or_else(|| panic!("the key of live object {name} was deleted")));
            }
            changes.extend((value.is_some() || before.contains_key(&name)).then_some((name, value)));
        }
        self.store.0.push(changes);
        self.progress = self.progress.max(transaction.version);
        transaction.landed = Some(self.store.now());
    }
}

impl Instance {
    fn receive(&mut self, event: Event) {
        match (self.input.step(&event, Duration::ZERO), event) {
            (Effect::Apply(id), Event::InitApply(item) | Event::Apply(item)) => {
                self.ledger.want(&id.as_bytes().into(), Some(item.version.number().to_be_bytes().into()), Cause::Change)
            }
            (Effect::Delete(ids), _) => {
                ids.iter().for_each(|id| self.ledger.want(&id.as_bytes().into(), None, Cause::Change))
            }
            _ => {}
        }
    }

    fn receive_from_cluster(&mut self, cluster: &History) {
        let item = |name: Name, version| Item {
            namespace: String::new(),
            name: char::from(name).to_string(),
            created: 0,
            version: Version::Number(version),
            object: Ok(Box::new(()) as _).into(),
        };
        match &mut self.source {
            Cursor::Stopped => {
                self.receive(Event::Listing);
                self.receive(Event::Init(cluster.now()));
                self.source = Cursor::Listing(cluster.now(), cluster.at(cluster.now()).into_iter().collect());
            }
            Cursor::Listing(at, rest) => match rest.pop_front() {
                Some((name, version)) => self.receive(Event::InitApply(item(name, version))),
                None => {
                    self.source = Cursor::Watching(*at);
                    self.receive(Event::InitDone);
                }
            },
            Cursor::Watching(at) => {
                let Some(&(name, value)) = cluster.0.get(*at as usize).and_then(|change| change.first()) else {
                    return;
                };
                *at += 1;
                let item = item(name, *at);
                self.receive(if value.is_some() { Event::Apply(item) } else { Event::Delete(item) });
            }
        }
    }

    fn receive_from_store(&mut self, store: &History) {
        let Some(term) = &mut self.term else { return };
        let ledger = &mut self.ledger;
        match &mut term.mirror {
            Cursor::Stopped => {
                ledger.read_started(store.now() as i64);
                term.mirror = Cursor::Listing(store.now(), store.at(store.now()).into_iter().collect());
            }
            Cursor::Listing(at, rest) => match rest.pop_front() {
                Some((name, value)) => ledger.observe(&[name], Some(&value.to_be_bytes()), *at as i64),
                None => {
                    ledger.read_finished();
                    term.received_revision = *at;
                    term.mirror = Cursor::Watching(*at);
                }
            },
            Cursor::Watching(at) => {
                let Some(changes) = store.0.get(*at as usize) else { return };
                *at += 1;
                term.received_revision = *at;
                for (name, value) in changes {
                    ledger.observe(&[*name], value.map(u64::to_be_bytes).as_ref().map(|bytes| &bytes[..]), *at as i64);
                }
            }
        }
    }

    fn write(&mut self, servers: &Servers, size: usize) {
        let Some(term) = &mut self.term else { return };
        self.ledger.reconsider(Stage::Held);
        self.ledger.review(|difference| match difference.change {
            _ if self.input.is_behind() => Decision::Hold,
            Change::Delete if !self.input.is_listed() => Decision::Hold,
            _ => Decision::Write,
        });
        let writes = self.ledger.take(BatchLimits { writes: size, bytes: usize::MAX });
        let stored = servers.store.at(servers.store.now());
        for write in &writes {
            let name = write.key[0];
            let twice = term.in_flight.iter().flat_map(|other| &other.writes).any(|other| other.key == write.key);
            assert!(!twice, "key {name} is in two transactions at once");
            let could_know = !servers.store.touches(name, term.received_revision);
            assert!(!could_know || stored.get(&name).copied() != value_of(write), "key {name} was already right");
        }
        if !writes.is_empty() {
            let version = self.input.progress();
            term.in_flight.push(Transaction { fence: term.fence, version, writes, landed: None });
        }
    }

    fn time_out(&mut self, servers: &mut Servers) {
        if let Some(term) = self.term.take() {
            servers.timed_out.extend(term.in_flight);
            self.ledger.forget_store();
        }
    }

    fn perform(&mut self, next: InstanceStep, servers: &mut Servers) {
        match (next, &mut self.term) {
            (InstanceStep::ReceiveFromCluster, _) => self.receive_from_cluster(&servers.cluster),
            (InstanceStep::Relist, _) => self.source = Cursor::Stopped,
            (InstanceStep::ReceiveFromStore, _) => self.receive_from_store(&servers.store),
            (InstanceStep::Write(size), _) => self.write(servers, size),
            (InstanceStep::TimeOut, _) => self.time_out(servers),
            (InstanceStep::Crash, _) => {
                self.time_out(servers);
                *self = Self::default();
            }
            (InstanceStep::Lead, _) => {
                self.time_out(servers);
                servers.fence += 1;
                servers.store.0.push(Vec::new());
                self.input.inherit(servers.progress);
                let received_revision = servers.store.now();
                self.term = Some(Term { fence: servers.fence, received_revision, ..Term::default() });
            }
            (InstanceStep::ReadAgain, Some(term)) => term.mirror = Cursor::Stopped,
            (InstanceStep::Land(index), Some(term)) => {
                term.in_flight.get_mut(index).into_iter().for_each(|each| servers.land(each))
            }
            (InstanceStep::Respond(index), Some(term)) if index < term.in_flight.len() => {
                let transaction = term.in_flight.remove(index);
                match transaction.landed {
                    Some(revision) => self.ledger.committed(&transaction.writes, revision as i64),
                    None => self.ledger.rejected(&transaction.writes, Cause::Missed),
                }
            }
            _ => {}
        }
    }

    /// Runs the instance until it has no work left, without any new fault.
    fn settle(&mut self, servers: &mut Servers, now: &mut Duration) {
        for _ in 0..servers.cluster.now() + servers.store.now() + 40 {
            *now += Duration::from_secs(10);
            self.ledger.advance(*now);
            if self.input.is_behind() && !self.input.has_unfinished_list() {
                self.source = Cursor::Stopped;
            }
            for next in [
                InstanceStep::ReceiveFromCluster,
                InstanceStep::ReceiveFromStore,
                InstanceStep::Write(2),
                InstanceStep::Land(0),
                InstanceStep::Respond(0),
            ] {
                self.perform(next, servers);
            }
        }
    }
}

fn run(steps: &[ModelStep]) {
    let mut servers = Servers::default();
    let mut instances = [Instance::default(), Instance::default()];
    for step in steps {
        match *step {
            ModelStep::Change(name) => servers.cluster.0.push(vec![(name, Some(servers.cluster.now() + 1))]),
            ModelStep::Delete(name) => servers.cluster.0.push(vec![(name, None)]),
            ModelStep::ForeignEdit(name, value) => servers.store.0.push(vec![(name, value)]),
            ModelStep::Wipe => {
                instances.iter_mut().for_each(|instance| instance.time_out(&mut servers));
                servers = Servers { cluster: servers.cluster, fence: servers.fence + 1, ..Servers::default() };
            }
            ModelStep::LandLate(index) if index < servers.timed_out.len() => {
                let mut transaction = servers.timed_out.remove(index);
                servers.land(&mut transaction);
            }
            ModelStep::LandLate(_) => {}
            ModelStep::Instance(index, next) => instances[index].perform(next, &mut servers),
        }
    }
    // The current leader must converge within its term, because the fresh read of a new term would hide its mistakes.
    let leads = |instance: &Instance| instance.term.as_ref().is_some_and(|term| term.fence == servers.fence);
    let index = instances.iter().position(leads);
    let leader = &mut instances[index.unwrap_or(0)];
    let mut now = Duration::ZERO;
    if index.is_none() {
        leader.perform(InstanceStep::Lead, &mut servers);
    }
    leader.settle(&mut servers, &mut now);
    let cluster = servers.cluster.at(servers.cluster.now());
    assert_eq!(servers.store.at(servers.store.now()), cluster, "the store does not equal the cluster");
    assert!(leader.input.is_listed() && leader.ledger.is_settled());
    assert!(!leader.ledger.is_busy() && leader.ledger.pending() == 0);

    let revision = servers.store.now();
    leader.perform(InstanceStep::ReadAgain, &mut servers);
    leader.settle(&mut servers, &mut now);
    assert_eq!(servers.store.now(), revision, "a resync wrote to a store that was right");
    assert_eq!(leader.ledger.slots.len(), cluster.len(), "the ledger remembers keys that are gone");
}

fn step() -> impl Strategy<Value = ModelStep> {
    let next = prop_oneof![
        30 => Just(InstanceStep::ReceiveFromCluster),
        30 => Just(InstanceStep::ReceiveFromStore),
        16 => (1..4usize).prop_map(InstanceStep::Write),
        16 => (0..2usize).prop_map(InstanceStep::Land),
        10 => (0..2usize).prop_map(InstanceStep::Respond),
        3 => Just(InstanceStep::Lead),
        2 => Just(InstanceStep::Relist),
        2 => Just(InstanceStep::ReadAgain),
        1 => Just(InstanceStep::TimeOut),
        1 => Just(InstanceStep::Crash),
    ];
    prop_oneof![
        200 => (prop_oneof![3 => Just(0), 1 => Just(1)], next).prop_map(|(index, next)| ModelStep::Instance(index, next)),
        18 => (0..NAMES).prop_map(ModelStep::Change),
        6 => (0..NAMES).prop_map(ModelStep::Delete),
        6 => (0..NAMES, prop::option::of(Just(JUNK))).prop_map(|(name, value)| ModelStep::ForeignEdit(name, value)),
        6 => (0..2usize).prop_map(ModelStep::LandLate),
        1 => Just(ModelStep::Wipe),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_invariants_hold_in_any_order_of_events(steps in prop::collection::vec(step(), 0..400)) {
        run(&steps);
    }
}
