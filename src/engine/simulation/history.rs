//! One history: a few rounds of random steps, each with its own few kinds of trouble, and a time to
//! settle after each.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Cluster, NAMES, NAMESPACES, Name, Object, RESOURCES};
use super::feed::expired;
use super::instance::{InFlight, Instance};
use super::oracle::{JUNK, Oracle};
use super::reflectors::Shape;
use super::store::{Contents, Election, Store, change};
use crate::engine::machine::{Event, StoreEvent, TICK};
use crate::etcd;
use crate::leader::Error;
use crate::reflector::Reflector;
use crate::source::Failure;

const ROUNDS: usize = 3;
const STEPS: usize = 150;
/// Longer than any back-off.
const LONG_WAIT: Duration = Duration::from_secs(61);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Change,
    Delete,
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
    Wipe,
    BackUp,
    Restore,
}

use Trouble::*;
const ROUTINE: &[Trouble] = &[Change, Change, Change, Delete, Delete, BreakObject, Bookmark, PeriodicResync, BackUp];
const FAULTS: &[Trouble] = &[
    EndWatch,
    ForcedResync,
    BreakRequest,
    ExpireVersions,
    LosePermission,
    LosePermission,
    RegainPermission,
    Tamper,
    DenyWrite,
    LoseEtcd,
    EndLease,
    Crash,
    Wipe,
    Restore,
];

pub struct History {
    random: Rng,
    is_printed: bool,
    now: Duration,
    /// Whether each namespace has its own inputs.
    is_split: bool,
    most_operations: usize,
    reflectors: Vec<Rc<Reflector>>,
    oracles: Vec<Oracle>,
    cluster: Cluster,
    store: Store,
    election: Election,
    backup: Contents,
    instances: [Instance; 2],
    /// Writes whose sender has given up on them.
    stragglers: Vec<InFlight>,
}

impl History {
    pub fn new(seed: u64, is_printed: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let (is_split, shapes) = (random.u8(..4) > 0, random.choose_multiple(Shape::ALL, 2));
        let reflectors: Vec<_> = shapes.iter().map(|shape| shape.reflector(is_split)).collect();
        Self {
            is_printed,
            now: Duration::ZERO,
            is_split,
            most_operations: random.choice([3, 4, 128, 128]).unwrap(),
            oracles: shapes.iter().zip(&reflectors).map(|(shape, each)| Oracle::new(*shape, each.clone())).collect(),
            cluster: Cluster::default(),
            store: Store::default(),
            election: Election::default(),
            backup: Contents::new(),
            instances: [0, 1].map(|_| Instance::new(&reflectors, random.u64(..))),
            stragglers: Vec::new(),
            reflectors,
            random,
        }
    }

    pub fn run(mut self) {
        (0..8).for_each(|_| self.cause(Change));
        for round in 0..ROUNDS {
            let count = self.random.usize(..6);
            let mut troubles = self.random.choose_multiple(FAULTS.iter().copied(), count);
            if troubles.is_empty() || self.random.u8(..5) > 0 {
                troubles.extend(ROUTINE);
            }
            for _ in 0..STEPS {
                match self.random.u8(..5) {
                    0 => {
                        let trouble = troubles[self.random.usize(..troubles.len())];
                        self.cause(trouble)
                    }
                    _ => self.work_a_little(),
                }
            }
            self.settle();
            if !self.cluster.forbidden.is_empty() && (round == ROUNDS - 1 || self.random.bool()) {
                self.cluster.forbidden.clear();
                self.settle();
            }
        }
    }

    fn cause(&mut self, trouble: Trouble) {
        let (index, now) = (self.random.usize(..2), self.now);
        let resource = self.random.choice(self.oracles[index].shape.resources()).unwrap();
        let name = Name {
            resource,
            namespace: self.random.choice(NAMESPACES).unwrap(),
            name: self.random.choice(NAMES).unwrap(),
        };
        self.print(|| format!("{trouble:?} {index} {name:?}"));
        let input = self.random.usize(..self.instances[index].feeds.len());
        self.excuse(trouble, index, input, name);

        let Instance { feeds, inbox, session, .. } = &mut self.instances[index];
        let notify = &mut |event| inbox.push(Event::Cluster(input, event));
        match trouble {
            Change | BreakObject => self.cluster.put(name, self.random.u8(..3), trouble == BreakObject),
            Delete => self.cluster.delete(name),
            Bookmark => feeds[input].bookmark(&self.cluster, notify),
            EndWatch => feeds[input].interrupt(None, now, notify),
            BreakRequest => feeds[input].interrupt(
                Some(Failure::Unreachable { address: String::new(), why: String::new() }),
                now,
                notify,
            ),
            ExpireVersions => {
                self.cluster.compacted = self.cluster.version();
                feeds[input].interrupt(Some(expired()), now, notify);
            }
            LosePermission => {
                self.cluster.forbidden.insert((name.resource, NAMESPACES[self.random.usize(1..3)]));
                feeds[input].interrupt(None, now, notify);
            }
            RegainPermission => _ = self.cluster.forbidden.pop_first(),
            PeriodicResync => self.instances[index].read_again(),
            ForcedResync => inbox.push(Event::Resync),
            Tamper => self.tamper(index, name),
            DenyWrite => {
                let write =
                    session.iter_mut().flat_map(|session| &mut session.writes).find(|write| write.outcome.is_none());
                write.into_iter().for_each(|write| write.outcome = Some(Err(etcd::Error::Denied.into())));
            }
            LoseEtcd => self.disconnect(index),
            EndLease => self.election.end_lease(&mut self.store),
            Crash => {
                self.disconnect(index);
                self.instances[index] = Instance::new(&self.reflectors, self.random.u64(..));
            }
            BackUp => self.backup = self.store.keys.clone(),
            Wipe | Restore => {
                (0..2).for_each(|index| self.disconnect(index));
                self.store.replace(if trouble == Wipe { Contents::new() } else { self.backup.clone() });
                self.election.end_lease(&mut self.store);
                self.oracles.iter_mut().for_each(Oracle::forget);
            }
        }
    }

    /// Notes which reflectors the trouble can affect. What befalls a standby affects none.
    fn excuse(&mut self, trouble: Trouble, index: usize, input: usize, name: Name) {
        let instance = &self.instances[index];
        let leads = self.election.leader.is_none_or(|leader| leader == instance.process);
        let watched = instance.engine.router.selections()[input].target.plural();
        for (reflector, Oracle { shape, excuses, .. }) in self.oracles.iter_mut().enumerate() {
            let hits_its_input = leads && shape.resources().contains(&watched);
            excuses.differed |= match trouble {
                Change | Delete | BreakObject => shape.resources().contains(&name.resource),
                Tamper => reflector == index,
                _ => matches!(trouble, Wipe | Restore),
            };
            excuses.missed |= match trouble {
                BreakRequest => hits_its_input,
                ExpireVersions => hits_its_input || excuses.paused,
                // Its next watch may find that its version has expired.
                EndWatch => hits_its_input && self.cluster.compacted > 0,
                ForcedResync | DenyWrite | LoseEtcd | Crash => leads,
                Tamper => reflector == index,
                _ => matches!(trouble, LosePermission | EndLease | Wipe | Restore),
            };
            excuses.paused |= trouble == EndWatch && hits_its_input;
            excuses.restored |= trouble == Restore;
        }
    }

    /// Another writer overwrites, deletes or adds a key.
    fn tamper(&mut self, reflector: usize, name: Name) {
        let oracle = &mut self.oracles[reflector];
        let object = Object { name, created: 0, version: 0, place: self.random.u8(1..3), is_broken: false };
        let key = format!("{}{}", oracle.reflector.prefix, oracle.shape.key(&object).unwrap());
        oracle.tampered.insert(key.clone());
        self.store.commit([(key, self.random.bool().then(|| JUNK.to_vec()))]);
    }

    fn disconnect(&mut self, index: usize) {
        let writes = self.instances[index].disconnect(etcd::Error::Unavailable(String::new()).into());
        self.stragglers.extend(writes);
    }

    /// One of the things that are due happens, or a few of them.
    fn work_a_little(&mut self) {
        let (index, choice) = (self.random.usize(..2), self.random.usize(..1000));
        match self.random.u8(..16) {
            0..=5 => (0..self.random.usize(1..6)).for_each(|_| _ = self.receive_cluster(index, choice)),
            6..=9 => {
                (0..self.random.usize(1..8)).for_each(|_| _ = self.instances[index].receive_store(choice, &self.store))
            }
            10 | 11 => _ = self.advance_write(index, choice),
            12 => _ = self.instances[index].campaign(&mut self.store, &mut self.election, self.now),
            13 => self.pass_time(TICK * (1 + choice as u32 % 6)),
            14 if !self.stragglers.is_empty() => {
                let mut write = self.stragglers.swap_remove(choice % self.stragglers.len());
                self.land(&mut write);
            }
            _ if self.random.u8(..4) == 0 => _ = self.run_until_idle(index),
            _ => {}
        }
        if self.random.u8(..3) > 0 {
            self.step(index);
        }
    }

    fn receive_cluster(&mut self, index: usize, input: usize) -> bool {
        self.instances[index].receive_cluster(input, &self.cluster, self.now)
    }

    /// Lands a write, or answers one that has landed.
    fn advance_write(&mut self, index: usize, choice: usize) -> bool {
        let Some(unlanded) = self.instances[index].answer_write(choice) else { return false };
        if let Some(mut write) = unlanded {
            self.land(&mut write);
            self.instances[index].session.as_mut().unwrap().writes.push(write);
        }
        true
    }

    fn land(&mut self, write: &mut InFlight) {
        let outcome = match &write.transaction.operations {
            _ if write.outcome.is_some() => return,
            _ if write.fence != self.election.fence => Err(Error::NotLeader),
            operations if operations.len() > self.most_operations => Err(etcd::Error::TooManyOperations.into()),
            operations => {
                let changes: Vec<_> = operations.iter().map(change).collect();
                self.print(|| format!("  lands: {changes:?}"));
                for (key, value) in &changes {
                    let oracle = self.oracles.iter_mut().find(|oracle| oracle.owns(key));
                    let oracle = oracle.unwrap_or_else(|| panic!("promise 3: {key} is not ksr's"));
                    oracle.check_write(key, value.as_ref(), &self.cluster, &self.store);
                }
                self.election.note_leases(operations);
                self.store.commit(changes);
                Ok(self.store.revision)
            }
        };
        write.outcome = Some(outcome);
    }

    fn step(&mut self, index: usize) -> bool {
        let has_news = !self.instances[index].inbox.is_empty();
        if has_news {
            self.print(|| {
                format!("  {index} takes in {:?}", self.instances[index].inbox.iter().map(describe).collect::<Vec<_>>())
            });
            self.stragglers.extend(self.instances[index].step(self.now));
            // An input that is behind since an earlier hand-over closes its watch to list again.
            let Instance { feeds, engine, .. } = &self.instances[index];
            let mut inputs = feeds.iter().zip(engine.router.inputs());
            if inputs.any(|(feed, input)| feed.is_relist_wanted && input.is_behind()) {
                self.oracles.iter_mut().for_each(|oracle| oracle.excuses.missed = true);
            }
        }
        has_news
    }

    fn pass_time(&mut self, duration: Duration) {
        self.now += duration;
        self.instances.iter_mut().for_each(|instance| instance.inbox.push(Event::Tick));
    }

    /// Gives whether it had anything to do.
    fn run_until_idle(&mut self, index: usize) -> bool {
        for turn in 0..200 {
            let mut is_busy = self.instances[index].campaign(&mut self.store, &mut self.election, self.now);
            for input in 0..self.instances[index].feeds.len() {
                while self.receive_cluster(index, input) {
                    is_busy = true;
                }
            }
            for mirror in 0..self.instances[index].session.as_ref().map_or(0, |session| session.mirrors.len()) {
                while self.instances[index].receive_store(mirror, &self.store) {}
            }
            while self.advance_write(index, 0) {}
            if !(self.step(index) || is_busy) {
                return turn > 0;
            }
        }
        panic!("it never comes to rest");
    }

    /// The trouble stops, except for lost permissions. Whoever leads must get there in its current term.
    fn settle(&mut self) {
        self.print(|| "settling".to_owned());
        if self.instances.iter().all(|instance| Some(instance.process) != self.election.leader) {
            self.election.end_lease(&mut self.store);
        }
        for index in 0..2 {
            if self.instances[index].session.as_ref().is_some_and(|session| session.fence != self.election.fence) {
                self.disconnect(index);
            }
        }
        let (mut quiet_ticks, mut ticks) = (0, 0);
        while quiet_ticks < 7 {
            let revision = self.store.revision;
            while self.run_until_idle(0) | self.run_until_idle(1) {}
            quiet_ticks = if revision == self.store.revision { quiet_ticks + 1 } else { 0 };
            ticks += 1;
            assert!(ticks < 100, "promise 1: it never stops writing");
            self.pass_time(LONG_WAIT);
        }
        self.check_live();
        if self.cluster.forbidden.is_empty() {
            self.check_memory();
        }
        self.oracles.iter_mut().for_each(|oracle| oracle.check_settled(&self.cluster, &self.store, self.is_split));
        if self.cluster.forbidden.is_empty() {
            let revision = self.store.revision;
            self.instances.iter_mut().for_each(Instance::read_again);
            while self.run_until_idle(0) | self.run_until_idle(1) {}
            assert_eq!(self.store.revision, revision, "promise 4: a resync wrote to a store that was right");
            self.check_memory();
        }
    }

    /// `live` is away while the leader has an input that is not watched.
    fn check_live(&self) {
        let leader = self.instances.iter().find(|instance| instance.session.is_some()).expect("nobody leads");
        for Oracle { shape, reflector, .. } in &self.oracles {
            let mut feeds = leader.feeds.iter().zip(leader.engine.router.selections());
            if feeds
                .any(|(feed, selection)| !feed.is_watching() && shape.resources().contains(&selection.target.plural()))
            {
                let mut markers = reflector.markers.iter().flat_map(|prefix| self.store.under(prefix));
                assert!(markers.all(|(name, _)| name != "live"), "{shape:?} is marked live while it is stuck");
            }
        }
    }

    /// Promise 7: nothing is remembered of objects and keys that are gone.
    fn check_memory(&self) {
        for instance in &self.instances {
            let router = &instance.engine.router;
            for (reconciler, oracle) in router.all.iter().zip(&self.oracles) {
                let objects =
                    self.cluster.objects.keys().filter(|name| oracle.shape.resources().contains(&name.resource));
                let objects = objects.count();
                assert_eq!(reconciler.object_count(router.inputs()), objects, "promise 7: objects");
                if instance.session.is_some() {
                    let keys = self.store.under(&oracle.reflector.prefix).count();
                    let kept = reconciler.skipped_objects();
                    // A delete of a key that someone else had deleted is remembered until the next resync.
                    let keys = keys + oracle.tampered.len();
                    assert!(reconciler.objects.slot_count() <= keys + kept, "promise 7: {:?}", oracle.shape);
                    let owners = reconciler.owners.as_ref().map_or(0, |owners| owners.slot_count());
                    assert!(owners <= objects + kept * RESOURCES.len(), "promise 7: owner records");
                }
            }
        }
    }

    fn print(&self, line: impl FnOnce() -> String) {
        if self.is_printed {
            println!("{:8.2} v{} {}", self.now.as_secs_f64(), self.cluster.version(), line());
        }
    }
}

pub fn describe(event: &Event) -> String {
    use crate::source::Event::*;
    match event {
        Event::Cluster(input, InitApply(item) | Apply(item) | Delete(item)) => {
            format!("{input}:{}@{}", item.id(), item.version)
        }
        Event::Cluster(input, Init(version)) => format!("{input}:list@{version}"),
        Event::Cluster(input, InitDone) => format!("{input}:listed"),
        Event::Cluster(input, Failed(_)) => format!("{input}:failed"),
        Event::Cluster(input, _) => format!("{input}"),
        Event::Standing(crate::leader::Standing::Leader { .. }) => "lead".to_owned(),
        Event::Standing(_) => "no lead".to_owned(),
        Event::Store(StoreEvent::Observed(id, etcd::Observation::ReadFinished)) => format!("read {id:?}"),
        Event::Store(StoreEvent::Written(_, outcome)) => format!("{outcome:?}"),
        Event::Store(_) => "store".to_owned(),
        Event::Resync | Event::Tick => "tick".to_owned(),
    }
}
