//! The simulated world that every scenario runs in, and the driver that disturbs it and lets it settle.
//!
//! A history has a few rounds. Each round picks some kinds of fault, mixes them at random with ordinary changes and
//! with small steps of each instance's work, and then lets everything come to rest.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Cluster, NAMESPACES, Name};
use super::feed::expired;
use super::instance::{InFlight, Instance, describe};
use super::store::{Change, Contents, Election, Store, change};
use crate::engine::ids::InputId;
use crate::engine::machine::{Event, StoreEvent, TICK};
use crate::etcd;
use crate::leader::Error;
use crate::reflector::Reflector;
use crate::source::Failure;

const MAX_STEPS_PER_ROUND: usize = 300;
/// This is longer than any back-off.
const LONG_WAIT: Duration = Duration::from_secs(61);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disturbance {
    PutObject,
    DeleteObject,
    BreakObject,
    Bookmark,
    EndWatch,
    PeriodicResync,
    ForcedResync,
    BreakRequest,
    ExpireVersions,
    LosePermission,
    RegainPermission,
    Tamper,
    DenyWrite,
    LoseEtcd,
    EndLease,
    Crash,
    /// The instance stays down until it is restarted by a crash.
    Stop,
    Wipe,
    BackUp,
    Restore,
}

use Disturbance::*;
#[rustfmt::skip]
const FAULTS: [Disturbance; 16] = [
    BreakObject, EndWatch, ForcedResync, BreakRequest, ExpireVersions, LosePermission, LosePermission, RegainPermission,
    Tamper, DenyWrite, LoseEtcd, EndLease, Crash, Stop, Wipe, Restore,
];

/// A disturbance, with the instance, the input and the object that it may concern.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub disturbance: Disturbance,
    pub instance: usize,
    pub input: InputId,
    pub name: Name,
    pub place: u8,
}

/// Chooses the objects of a history, and checks what ksr does with them.
pub trait Scenario {
    const FIRST_CHANGES: usize = 10;
    const ROUNDS: usize;
    /// Each round draws its steps from these and from its faults.
    const ROUTINE: &[Disturbance];
    /// If this is true, only `start_round` changes objects, and each round ends with every fault repaired.
    const CHANGES_ONLY_BETWEEN_ROUNDS: bool = false;
    /// If this is true, every instance sees another writer's change before anything else happens.
    const SEES_TAMPERING_AT_ONCE: bool = false;

    /// Returns the name and the place of an object.
    fn pick_object(&self, random: &mut Rng, instance: usize) -> (Name, u8);
    /// Returns what another writer does to etcd, if it does anything.
    fn tamper(&mut self, world: &mut World, step: &Step) -> Option<Change>;
    fn start_round(&mut self, _world: &mut World) {}
    fn before_step(&mut self, _world: &World, _step: &Step) {}
    fn after_engine_step(&mut self, _instance: &Instance) {}
    /// Checks a write of this installation, just before it lands.
    fn check_write(&mut self, _world: &World, _installation: usize, _change: &Change) {}
    fn check_commit(&mut self, _world: &World) {}
    /// Returns a fault that should strike now, because the moment is rare and delicate.
    fn timely_fault(&mut self, _world: &mut World) -> Option<Disturbance> {
        None
    }
    fn check_settled(&mut self, world: &World);
    fn check_resynced(&self, _world: &World) {}
}

/// One Kubernetes cluster, with the settings and the election of the ksr that reflects it.
#[derive(Default)]
pub struct Installation {
    pub reflectors: Vec<Rc<Reflector>>,
    pub cluster: Cluster,
    pub election: Election,
}

#[derive(Default)]
pub struct World {
    pub random: Rng,
    pub is_printed: bool,
    /// etcd refuses a transaction with more operations than this.
    pub max_operations: usize,
    pub store: Store,
    pub installations: Vec<Installation>,
    pub instances: Vec<Instance>,
    now: Duration,
    backup: Contents,
    /// The senders of these writes have given up on them, but they may still land.
    stragglers: Vec<InFlight>,
}

impl World {
    pub fn new(seed: u64, is_printed: bool) -> Self {
        Self { random: Rng::with_seed(seed), is_printed, max_operations: 128, ..Self::default() }
    }

    pub fn install(&mut self, reflectors: Vec<Rc<Reflector>>, replicas: usize) {
        for _ in 0..replicas {
            self.instances.push(Instance::new(&reflectors, self.installations.len(), self.random.u64(..)));
        }
        self.installations.push(Installation { reflectors, ..Installation::default() });
    }

    pub fn has_lost_permission(&self) -> bool {
        self.installations.iter().any(|each| !each.cluster.forbidden.is_empty())
    }

    fn disconnect(&mut self, number: usize) {
        self.stragglers.extend(self.instances[number].disconnect(etcd::Error::Unavailable(String::new()).into()));
    }

    fn pass_time(&mut self, duration: Duration) {
        self.now += duration;
        self.instances.iter_mut().for_each(|instance| instance.inbox.push(Event::Tick));
    }

    fn print(&self, line: impl FnOnce() -> String) {
        if self.is_printed {
            println!("{:8.2} {}", self.now.as_secs_f64(), line());
        }
    }
}

pub struct Driver<S> {
    pub world: World,
    pub scenario: S,
}

impl<S: Scenario> Driver<S> {
    /// The first round starts on a cluster that has objects, so that a key from a part of a list would show.
    pub fn run(mut self) {
        (0..S::FIRST_CHANGES).for_each(|_| self.disturb_any(PutObject));
        for round in 1..=S::ROUNDS {
            self.scenario.start_round(&mut self.world);
            let random = &mut self.world.random;
            let count = random.usize(..6);
            let mut disturbances = random.choose_multiple(FAULTS, count);
            disturbances.retain(|each| *each != BreakObject || !S::CHANGES_ONLY_BETWEEN_ROUNDS);
            if disturbances.is_empty() || random.u8(..5) > 0 {
                disturbances.extend(S::ROUTINE);
            }
            for _ in 0..random.usize(20..MAX_STEPS_PER_ROUND) {
                let disturbance = *self.world.random.choice(&disturbances).unwrap();
                if self.world.random.u8(..6) == 0 { self.disturb_any(disturbance) } else { self.work_a_little() }
            }
            self.settle();
            let stopped = Vec::from_iter(self.numbers().filter(|number| self.world.instances[*number].is_stopped));
            let must_recover = round == S::ROUNDS || S::CHANGES_ONLY_BETWEEN_ROUNDS || self.world.random.bool();
            if !stopped.is_empty() || (must_recover && self.world.has_lost_permission()) {
                stopped.into_iter().for_each(|number| self.disturb(Crash, number));
                if must_recover {
                    self.world.installations.iter_mut().for_each(|each| each.cluster.forbidden.clear());
                }
                self.settle();
            }
        }
    }

    fn numbers(&self) -> std::ops::Range<usize> {
        0..self.world.instances.len()
    }

    fn disturb_any(&mut self, disturbance: Disturbance) {
        let instance = self.world.random.usize(self.numbers());
        self.disturb(disturbance, instance);
    }

    fn disturb(&mut self, disturbance: Disturbance, number: usize) {
        let world = &mut self.world;
        let (name, place) = self.scenario.pick_object(&mut world.random, number);
        let input = InputId(world.random.usize(..world.instances[number].feeds.len()));
        let step = Step { disturbance, instance: number, input, name, place };
        world.print(|| format!("{step:?}"));
        self.scenario.before_step(world, &step);

        let instance = &mut world.instances[number];
        let Installation { reflectors, cluster, election } = &mut world.installations[instance.installation];
        match disturbance {
            PutObject | BreakObject => cluster.put(name, place, disturbance == BreakObject),
            DeleteObject => cluster.delete(name),
            Bookmark => {
                instance.feeds[input].bookmark(cluster, &mut |event| instance.inbox.push(Event::Cluster(input, event)))
            }
            EndWatch => instance.interrupt(input, None, world.now),
            BreakRequest => {
                let failure = Failure::Unreachable { address: String::new(), why: String::new() };
                instance.interrupt(input, Some(failure), world.now);
            }
            ExpireVersions => {
                cluster.compacted = cluster.version();
                instance.interrupt(input, Some(expired()), world.now);
            }
            LosePermission => {
                cluster.forbidden.insert((name.resource, NAMESPACES[world.random.usize(1..3)]));
                instance.interrupt(input, None, world.now);
            }
            RegainPermission => _ = cluster.forbidden.pop_first(),
            PeriodicResync => instance.read_again(),
            ForcedResync => instance.inbox.push(Event::Resync),
            Tamper => self.tamper(&step),
            DenyWrite => {
                let mut writes = instance.session.iter_mut().flat_map(|session| &mut session.writes);
                if let Some(write) = writes.find(|write| write.outcome.is_none()) {
                    write.outcome = Some(Err(etcd::Error::Denied.into()));
                }
            }
            LoseEtcd => world.disconnect(number),
            EndLease => election.end_lease(&mut world.store),
            Crash | Stop => {
                let successor = Instance::new(reflectors, instance.installation, world.random.u64(..));
                world.disconnect(number);
                world.instances[number] = successor;
                world.instances[number].is_stopped = disturbance == Stop;
            }
            BackUp => world.backup = world.store.keys.clone(),
            Wipe | Restore => {
                (0..world.instances.len()).for_each(|number| world.disconnect(number));
                world.store.replace(if disturbance == Wipe { Contents::new() } else { world.backup.clone() });
                world.installations.iter_mut().for_each(|each| each.election.end_lease(&mut world.store));
            }
        }
    }

    fn tamper(&mut self, step: &Step) {
        let Some(change) = self.scenario.tamper(&mut self.world, step) else { return };
        let is_put = change.1.is_some();
        self.world.store.commit([change]);
        if is_put && S::SEES_TAMPERING_AT_ONCE {
            self.numbers().for_each(|number| _ = self.run_until_idle(number));
        }
    }

    /// Lets one instance do one of the things that are due, or a few of them.
    fn work_a_little(&mut self) {
        let world = &mut self.world;
        let number = world.random.usize(..world.instances.len());
        let choice = world.random.usize(..1000);
        let times = 0..world.random.usize(1..8);
        let instance = &mut world.instances[number];
        let Installation { cluster, election, .. } = &mut world.installations[instance.installation];
        match world.random.u8(..16) {
            _ if instance.is_stopped => return,
            0..=4 => times.for_each(|_| _ = instance.receive_cluster(choice, cluster, world.now)),
            5..=8 => times.for_each(|_| _ = instance.receive_store(choice, &world.store)),
            9..=11 => _ = self.advance_write(number, choice),
            12 => _ = instance.campaign(&mut world.store, election, world.now),
            13 => world.pass_time(TICK * (1 + choice as u32 % 6)),
            14 if !world.stragglers.is_empty() => {
                let mut write = world.stragglers.swap_remove(choice % world.stragglers.len());
                self.land(&mut write);
            }
            _ if world.random.bool() => self.run_until_fault(number),
            _ => {}
        }
        if self.world.random.u8(..4) > 0 {
            self.step_engine(number);
        }
    }

    /// Lands a write, or answers one that has landed. Returns whether there was one.
    fn advance_write(&mut self, number: usize, choice: usize) -> bool {
        let Instance { session, inbox, .. } = &mut self.world.instances[number];
        let Some(session) = session.as_mut().filter(|session| !session.writes.is_empty()) else { return false };
        let mut write = session.writes.swap_remove(choice % session.writes.len());
        if let Some(outcome) = write.outcome.take() {
            inbox.push(Event::Store(StoreEvent::Written(write.transaction.lane, outcome)));
        } else {
            self.land(&mut write);
            self.world.instances[number].session.as_mut().unwrap().writes.push(write);
        }
        true
    }

    fn land(&mut self, write: &mut InFlight) {
        let world = &mut self.world;
        let InFlight { installation, fence, ref transaction, .. } = *write;
        write.outcome.get_or_insert_with(|| {
            if fence != world.installations[installation].election.fence {
                return Err(Error::NotLeader);
            } else if transaction.operations.len() > world.max_operations {
                return Err(etcd::Error::TooManyOperations.into());
            } else if !transaction.conditions.iter().all(|condition| world.store.holds(condition)) {
                return Err(Error::Conflict);
            }
            let changes: Vec<_> = transaction.operations.iter().map(change).collect();
            world.print(|| format!("  installation {installation} writes {changes:?}"));
            changes.iter().for_each(|change| self.scenario.check_write(world, installation, change));
            world.installations[installation].election.note_leases(&transaction.operations);
            world.store.commit(changes);
            self.scenario.check_commit(world);
            Ok(world.store.revision)
        });
    }

    /// Returns whether the engine had anything to take in.
    fn step_engine(&mut self, number: usize) -> bool {
        let world = &mut self.world;
        if world.instances[number].inbox.is_empty() && !world.instances[number].engine.has_unfinished_work() {
            return false;
        }
        world.print(|| {
            format!("  {number} takes in {:?}", Vec::from_iter(world.instances[number].inbox.iter().map(describe)))
        });
        let instance = &mut world.instances[number];
        world.stragglers.extend(instance.step(world.now));
        self.scenario.after_engine_step(instance);
        true
    }

    fn run_until_fault(&mut self, number: usize) {
        let mut fault = None;
        self.run_until(number, |driver| {
            fault = driver.scenario.timely_fault(&mut driver.world);
            fault.is_some()
        });
        fault.into_iter().for_each(|fault| self.disturb(fault, number));
    }

    fn run_until_idle(&mut self, number: usize) -> bool {
        self.run_until(number, |_| false)
    }

    /// Runs an instance until it is idle, or `must_stop`. Returns whether it had anything to do.
    fn run_until(&mut self, number: usize, mut must_stop: impl FnMut(&mut Self) -> bool) -> bool {
        for pass in 0..200 {
            let World { instances, installations, store, now, .. } = &mut self.world;
            let instance = &mut instances[number];
            let Installation { cluster, election, .. } = &mut installations[instance.installation];
            if instance.is_stopped {
                return false;
            }
            let mut is_busy = instance.campaign(store, election, *now);
            for input in 0..instance.feeds.len() {
                while instance.receive_cluster(input, cluster, *now) {
                    is_busy = true;
                }
            }
            for mirror in 0..instance.session.as_ref().map_or(0, |session| session.mirrors.len()) {
                while instance.receive_store(mirror, store) {}
            }
            while self.advance_write(number, 0) {
                if must_stop(self) {
                    return true;
                }
            }
            if !(self.step_engine(number) || is_busy) {
                return pass > 0;
            }
        }
        panic!("instance {number} never comes to rest");
    }

    fn run_all_until_idle(&mut self) {
        let is_idle = (0..100).any(|_| self.numbers().filter(|number| self.run_until_idle(*number)).count() == 0);
        assert!(is_idle, "the instances never stop undoing each other's writes");
    }

    /// Ends the faults, except for lost permissions and stopped instances. A leader must get there in its current term.
    fn settle(&mut self) {
        self.world.print(|| "settling".to_owned());
        for Installation { election, .. } in &mut self.world.installations {
            if self.world.instances.iter().all(|instance| Some(instance.process) != election.leader) {
                election.end_lease(&mut self.world.store);
            }
        }
        for number in self.numbers() {
            let instance = &self.world.instances[number];
            let fence = self.world.installations[instance.installation].election.fence;
            if instance.session.as_ref().is_some_and(|session| session.fence != fence) {
                self.world.disconnect(number);
            }
        }
        let mut quiet_waits = 0;
        let comes_to_rest = (0..100).any(|_| {
            let revision = self.world.store.revision;
            self.run_all_until_idle();
            quiet_waits = if revision == self.world.store.revision { quiet_waits + 1 } else { 0 };
            self.world.pass_time(LONG_WAIT);
            quiet_waits == 7
        });
        assert!(comes_to_rest, "promise 1: it never stops writing");
        if self.world.instances.iter().all(|instance| instance.is_stopped) {
            return;
        }
        self.scenario.check_settled(&self.world);
        if !self.world.has_lost_permission() {
            let revision = self.world.store.revision;
            self.world.instances.iter_mut().for_each(Instance::read_again);
            self.run_all_until_idle();
            assert_eq!(self.world.store.revision, revision, "promise 4: a resync wrote to a store that was right");
            self.scenario.check_resynced(&self.world);
        }
    }
}
