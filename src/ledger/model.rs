//! Drives two instances' ledgers through random orders of events, against a simple cluster and store.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{BatchLimits, Cause, Change, Decision, Ledger, Stage, Write};
use crate::source::{Effect, Event, Input, Item, Version};

/// An object's name is its key, and its value is its resource version.
type Name = u8;
const NAMES: Name = 4;
const JUNK: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
enum Step {
    Change(Name),
    Delete(Name),
    ForeignEdit(Name, Option<u64>),
    Wipe,
    /// A write that timed out lands after all.
    LandLate(usize),
    Instance(usize, Move),
}

#[derive(Clone, Copy, Debug)]
enum Move {
    HearCluster,
    Relist,
    ReceiveFromStore,
    ReadAgain,
    Lead,
    Write(usize),
    Land(usize),
    Answer(usize),
    /// Its writes under way may have landed, may land later, or may never.
    TimeOut,
    Crash,
}

/// Both servers: the changes so far, where the nth has revision n.
#[derive(Default)]
struct Log(Vec<Vec<(Name, Option<u64>)>>);

impl Log {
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
enum Feed {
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

struct Term {
    fence: u64,
    mirror: Feed,
    /// The store's revision up to which it has had the chance to know everything.
    informed: u64,
    under_way: Vec<Transaction>,
}

struct Instance {
    ledger: Ledger,
    input: Input,
    source: Feed,
    term: Option<Term>,
}

#[derive(Default)]
struct Servers {
    cluster: Log,
    store: Log,
    fence: u64,
    progress: u64,
    /// The newest state of each object that ksr has stored.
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
        let (before, mut changes) = (self.store.at(self.store.now()), Vec::new());
        for write in &transaction.writes {
            let (name, value) = (write.key[0], value_of(write));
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
    fn new() -> Self {
        Self { ledger: Ledger::new(None), input: Input::default(), source: Feed::Stopped, term: None }
    }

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

    fn receive_cluster(&mut self, cluster: &Log) {
        let item = |name: Name, version| Item {
            namespace: String::new(),
            name: char::from(name).to_string(),
            created: 0,
            version: Version::Number(version),
            object: Ok(Box::new(()) as _).into(),
        };
        match &mut self.source {
            Feed::Stopped => {
                self.receive(Event::Listing);
                self.receive(Event::Init(cluster.now()));
                self.source = Feed::Listing(cluster.now(), cluster.at(cluster.now()).into_iter().collect());
            }
            Feed::Listing(at, rest) => match rest.pop_front() {
                Some((name, version)) => self.receive(Event::InitApply(item(name, version))),
                None => {
                    self.source = Feed::Watching(*at);
                    self.receive(Event::InitDone);
                }
            },
            Feed::Watching(at) => {
                let Some(&(name, value)) = cluster.0.get(*at as usize).and_then(|change| change.first()) else {
                    return;
                };
                *at += 1;
                let item = item(name, *at);
                self.receive(if value.is_some() { Event::Apply(item) } else { Event::Delete(item) });
            }
        }
    }

    fn receive_store(&mut self, store: &Log) {
        let (Some(term), ledger) = (&mut self.term, &mut self.ledger) else { return };
        match &mut term.mirror {
            Feed::Stopped => {
                ledger.read_started(store.now() as i64);
                term.mirror = Feed::Listing(store.now(), store.at(store.now()).into_iter().collect());
            }
            Feed::Listing(at, rest) => match rest.pop_front() {
                Some((name, value)) => ledger.observe(&[name], Some(&value.to_be_bytes()), *at as i64),
                None => {
                    ledger.read_finished();
                    (term.informed, term.mirror) = (*at, Feed::Watching(*at));
                }
            },
            Feed::Watching(at) => {
                let Some(changes) = store.0.get(*at as usize) else { return };
                *at += 1;
                term.informed = *at;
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
            let twice = term.under_way.iter().flat_map(|other| &other.writes).any(|other| other.key == write.key);
            assert!(!twice, "key {name} is in two transactions at once");
            let could_know = !servers.store.touches(name, term.informed);
            assert!(!could_know || stored.get(&name).copied() != value_of(write), "key {name} was already right");
        }
        if !writes.is_empty() {
            term.under_way.push(Transaction {
                fence: term.fence,
                version: self.input.progress(),
                writes,
                landed: None,
            });
        }
    }

    fn time_out(&mut self, servers: &mut Servers) {
        if let Some(term) = self.term.take() {
            servers.timed_out.extend(term.under_way);
            self.ledger.forget_store();
        }
    }

    fn make(&mut self, next: Move, servers: &mut Servers) {
        match (next, &mut self.term) {
            (Move::HearCluster, _) => self.receive_cluster(&servers.cluster),
            (Move::Relist, _) => self.source = Feed::Stopped,
            (Move::ReceiveFromStore, _) => self.receive_store(&servers.store),
            (Move::Write(size), _) => self.write(servers, size),
            (Move::TimeOut, _) => self.time_out(servers),
            (Move::Crash, _) => {
                self.time_out(servers);
                *self = Self::new();
            }
            (Move::Lead, _) => {
                self.time_out(servers);
                servers.fence += 1;
                servers.store.0.push(Vec::new());
                self.input.inherit(servers.progress);
                let informed = servers.store.now();
                self.term = Some(Term { fence: servers.fence, mirror: Feed::Stopped, informed, under_way: Vec::new() });
            }
            (Move::ReadAgain, Some(term)) => term.mirror = Feed::Stopped,
            (Move::Land(index), Some(term)) => {
                term.under_way.get_mut(index).into_iter().for_each(|each| servers.land(each))
            }
            (Move::Answer(index), Some(term)) if index < term.under_way.len() => {
                let transaction = term.under_way.remove(index);
                match transaction.landed {
                    Some(revision) => self.ledger.committed(&transaction.writes, revision as i64),
                    None => self.ledger.rejected(&transaction.writes, Cause::Missed),
                }
            }
            _ => {}
        }
    }

    /// Lets everything that is due happen, with no new fault.
    fn settle(&mut self, servers: &mut Servers, now: &mut Duration) {
        for _ in 0..servers.cluster.now() + servers.store.now() + 40 {
            *now += Duration::from_secs(10);
            self.ledger.advance(*now);
            if self.input.is_behind() && !self.input.has_unfinished_list() {
                self.source = Feed::Stopped;
            }
            for next in [Move::HearCluster, Move::ReceiveFromStore, Move::Write(2), Move::Land(0), Move::Answer(0)] {
                self.make(next, servers);
            }
        }
    }
}

fn run(steps: &[Step]) {
    let (mut servers, mut instances) = (Servers::default(), [Instance::new(), Instance::new()]);
    for step in steps {
        match *step {
            Step::Change(name) => servers.cluster.0.push(vec![(name, Some(servers.cluster.now() + 1))]),
            Step::Delete(name) => servers.cluster.0.push(vec![(name, None)]),
            Step::ForeignEdit(name, value) => servers.store.0.push(vec![(name, value)]),
            Step::Wipe => {
                instances.iter_mut().for_each(|instance| instance.time_out(&mut servers));
                servers = Servers { cluster: servers.cluster, fence: servers.fence + 1, ..Servers::default() };
            }
            Step::LandLate(index) if index < servers.timed_out.len() => {
                let mut transaction = servers.timed_out.remove(index);
                servers.land(&mut transaction);
            }
            Step::LandLate(_) => {}
            Step::Instance(index, next) => instances[index].make(next, &mut servers),
        }
    }
    // Whoever leads must get there without a new term, or else a fresh read would hide its mistakes.
    let leads = |instance: &Instance| instance.term.as_ref().is_some_and(|term| term.fence == servers.fence);
    let index = instances.iter().position(leads);
    let (leader, mut now) = (&mut instances[index.unwrap_or(0)], Duration::ZERO);
    if index.is_none() {
        leader.make(Move::Lead, &mut servers);
    }
    leader.settle(&mut servers, &mut now);
    let cluster = servers.cluster.at(servers.cluster.now());
    assert_eq!(servers.store.at(servers.store.now()), cluster, "the store does not equal the cluster");
    assert!(
        leader.input.is_listed()
            && leader.ledger.is_settled()
            && !leader.ledger.is_busy()
            && leader.ledger.pending() == 0
    );

    let revision = servers.store.now();
    leader.make(Move::ReadAgain, &mut servers);
    leader.settle(&mut servers, &mut now);
    assert_eq!(servers.store.now(), revision, "a resync wrote to a store that was right");
    assert_eq!(leader.ledger.slots.len(), cluster.len(), "the ledger remembers keys that are gone");
}

fn step() -> impl Strategy<Value = Step> {
    let next = prop_oneof![
        30 => Just(Move::HearCluster),
        30 => Just(Move::ReceiveFromStore),
        16 => (1..4usize).prop_map(Move::Write),
        16 => (0..2usize).prop_map(Move::Land),
        10 => (0..2usize).prop_map(Move::Answer),
        3 => Just(Move::Lead),
        2 => Just(Move::Relist),
        2 => Just(Move::ReadAgain),
        1 => Just(Move::TimeOut),
        1 => Just(Move::Crash),
    ];
    prop_oneof![
        200 => (prop_oneof![3 => Just(0), 1 => Just(1)], next).prop_map(|(index, next)| Step::Instance(index, next)),
        18 => (0..NAMES).prop_map(Step::Change),
        6 => (0..NAMES).prop_map(Step::Delete),
        6 => (0..NAMES, prop::option::of(Just(JUNK))).prop_map(|(name, value)| Step::ForeignEdit(name, value)),
        6 => (0..2usize).prop_map(Step::LandLate),
        1 => Just(Step::Wipe),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_invariants_hold_in_any_order_of_events(steps in prop::collection::vec(step(), 0..400)) {
        run(&steps);
    }
}
