//! Histories of three clusters that share one prefix with each other and with a writer that is not ksr.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Cluster, NAMES, NAMESPACES, Name, Object, RESOURCES};
use super::feed::expired;
use super::history::describe;
use super::instance::{InFlight, Instance};
use super::reflectors::Shape;
use super::store::{Contents, Election, Store, change};
use crate::engine::machine::{Event, TICK};
use crate::etcd;
use crate::leader::Error;
use crate::reflector::Reflector;

const PREFIX: &str = "/shared/";
/// In the order of their rank.
const CLUSTERS: [&str; 3] = ["east", "east-2", "west"];
/// A value starts with the number of its cluster, or with this.
const OUTSIDER: u8 = 9;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Change,
    Delete,
    BreakObject,
    Resync,
    ExpireVersions,
    LoseEtcd,
    EndLease,
    Crash,
    /// Until it is restarted by a crash.
    Stop,
    OutsiderWrites,
    OutsiderDeletes,
    Wipe,
}

use Trouble::*;
const FAULTS: [Trouble; 10] =
    [BreakObject, Resync, ExpireVersions, LoseEtcd, EndLease, Crash, Stop, OutsiderWrites, OutsiderDeletes, Wipe];

struct Member {
    reflector: Rc<Reflector>,
    cluster: Cluster,
    election: Election,
    instance: Instance,
    is_stopped: bool,
}

pub struct SharedHistory {
    random: Rng,
    is_printed: bool,
    now: Duration,
    shape: Shape,
    members: Vec<Member>,
    store: Store,
    /// Writes whose sender has given up on them, each with its member.
    stragglers: Vec<(usize, InFlight)>,
    /// The only trouble since things settled has been that objects changed.
    is_calm: bool,
    /// Each cluster's version when things last settled.
    settled_at: Vec<u64>,
}

impl SharedHistory {
    pub fn new(seed: u64, is_printed: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let shape = random.choice([Shape::Free, Shape::Free, Shape::Plain]).unwrap();
        let member = |(number, name): (usize, &str)| {
            let reflector = shape.sharing(name, PREFIX, random.bool(), number as u8);
            let instance = Instance::new(std::slice::from_ref(&reflector), random.u64(..));
            Member {
                reflector,
                cluster: Cluster::default(),
                election: Election::default(),
                instance,
                is_stopped: false,
            }
        };
        let members = CLUSTERS.into_iter().enumerate().map(member).collect();
        let (store, stragglers, settled_at) = (Store::default(), Vec::new(), vec![0; CLUSTERS.len()]);
        Self { random, is_printed, now: Duration::ZERO, shape, members, store, stragglers, is_calm: false, settled_at }
    }

    pub fn run(mut self) {
        for _ in 0..4 {
            let count = self.random.usize(..4);
            let mut troubles = self.random.choose_multiple(FAULTS, count);
            troubles.extend([Change, Change, Delete, Delete]);
            for _ in 0..self.random.usize(20..300) {
                let member = self.random.usize(..CLUSTERS.len());
                match self.random.u8(..7) {
                    0 => {
                        let trouble = troubles[self.random.usize(..troubles.len())];
                        self.cause(trouble, member);
                    }
                    _ => self.work_a_little(member),
                }
            }
            self.settle();
            if self.members.iter().any(|member| member.is_stopped) {
                (0..CLUSTERS.len()).for_each(|member| self.cause(Crash, member));
                self.settle();
            }
        }
    }

    fn cause(&mut self, trouble: Trouble, number: usize) {
        let name = Name {
            resource: RESOURCES[0],
            namespace: NAMESPACES[self.random.usize(..2)],
            name: NAMES[self.random.usize(..1 + usize::from(self.shape == Shape::Free))],
        };
        let place = self.random.u8(..3);
        self.print(|| format!("{trouble:?} {number} {name:?} {place}"));
        self.is_calm &= matches!(trouble, Change | Delete | Resync);
        let some_key = self.shape.key(&Object { name, created: 0, version: 0, place: place.max(1), is_broken: false });
        let some_key = some_key.unwrap();
        let member = &mut self.members[number];
        match trouble {
            Change | BreakObject => member.cluster.put(name, place, trouble == BreakObject),
            Delete => member.cluster.delete(name),
            Resync => member.instance.read_again(),
            ExpireVersions => {
                member.cluster.compacted = member.cluster.version();
                let Instance { feeds, inbox, .. } = &mut member.instance;
                feeds[0].interrupt(Some(expired()), self.now, &mut |event| inbox.push(Event::Cluster(0, event)));
            }
            LoseEtcd => self.disconnect(number),
            EndLease => member.election.end_lease(&mut self.store),
            Crash | Stop => {
                member.is_stopped = trouble == Stop;
                self.disconnect(number);
                let member = &mut self.members[number];
                member.instance = Instance::new(std::slice::from_ref(&member.reflector), self.random.u64(..));
                member.election.end_lease(&mut self.store);
            }
            // It writes only a key that no cluster has wanted, so none can be on its way to taking it.
            OutsiderWrites if (0..CLUSTERS.len()).all(|member| !self.ever_gave(member, &some_key)) => {
                self.store.commit([(format!("{PREFIX}{some_key}"), Some(vec![OUTSIDER]))]);
                // A sharer that has yet to see it is in a race with it, which either may win.
                (0..CLUSTERS.len()).for_each(|member| _ = self.run_until_idle(member));
            }
            OutsiderWrites => {}
            OutsiderDeletes => self.store.commit([(format!("{PREFIX}{some_key}"), None)]),
            Wipe => {
                (0..CLUSTERS.len()).for_each(|member| self.disconnect(member));
                self.store.replace(Contents::new());
                self.members.iter_mut().for_each(|member| member.election.end_lease(&mut self.store));
            }
        }
    }

    fn disconnect(&mut self, number: usize) {
        let writes = self.members[number].instance.disconnect(etcd::Error::Unavailable(String::new()).into());
        self.stragglers.extend(writes.into_iter().map(|write| (number, write)));
    }

    fn work_a_little(&mut self, number: usize) {
        let (choice, times) = (self.random.usize(..1000), self.random.usize(1..6));
        let Member { cluster, election, instance, is_stopped: false, .. } = &mut self.members[number] else { return };
        match self.random.u8(..16) {
            0..=3 => (0..times).for_each(|_| _ = instance.receive_cluster(choice, cluster, self.now)),
            4..=7 => (0..times).for_each(|_| _ = instance.receive_store(choice, &self.store)),
            8..=11 => _ = self.advance_write(number, choice),
            12 => _ = instance.campaign(&mut self.store, election, self.now),
            13 => self.pass_time(TICK),
            14 if !self.stragglers.is_empty() => {
                let (number, mut write) = self.stragglers.swap_remove(choice % self.stragglers.len());
                self.land(number, &mut write);
            }
            _ => _ = self.run_until_idle(number),
        }
        if self.random.u8(..4) > 0 {
            self.step(number);
        }
    }

    fn advance_write(&mut self, number: usize, choice: usize) -> bool {
        let Some(unlanded) = self.members[number].instance.answer_write(choice) else { return false };
        if let Some(mut write) = unlanded {
            self.land(number, &mut write);
            self.members[number].instance.session.as_mut().unwrap().writes.push(write);
        }
        true
    }

    fn land(&mut self, number: usize, write: &mut InFlight) {
        let transaction = &write.transaction;
        write.outcome.get_or_insert_with(|| {
            if write.fence != self.members[number].election.fence {
                return Err(Error::NotLeader);
            }
            if !transaction.conditions.iter().all(|condition| self.store.holds(condition)) {
                return Err(Error::Overtaken);
            }
            let changes: Vec<_> = transaction.operations.iter().map(change).collect();
            self.print(|| format!("  {number} lands {changes:?}"));
            changes.iter().for_each(|(key, value)| self.check_write(number, key, value.as_deref()));
            self.members[number].election.note_leases(&transaction.operations);
            self.store.commit(changes);
            Ok(self.store.revision)
        });
    }

    fn check_write(&self, number: usize, full_key: &str, new: Option<&[u8]>) {
        let reflector = &self.members[number].reflector;
        let Some(key) = full_key.strip_prefix(PREFIX) else {
            let is_own_record = full_key.contains(&format!("/{},", CLUSTERS[number]));
            return assert!(
                is_own_record || full_key.starts_with(reflector.cluster_prefix.path()),
                "{number} wrote {full_key}"
            );
        };
        assert!(self.ever_gave(number, key), "{number} wrote {key}, which it has never given");
        let old = self.store.keys.get(full_key).map(|value| value[0]);
        assert_ne!(old, Some(OUTSIDER), "{number} wrote {key}, which is the outsider's");
        for other in (0..CLUSTERS.len()).filter(|other| *other != number && self.gives_all_along(*other, key)) {
            // In any history, the key of a better cluster stays its own.
            assert!(other > number || old != Some(other as u8), "{number} took {key} from {other}");
            assert!(!self.is_calm || (other > number && new.is_some()), "{key} flapped, though {other} gives it");
        }
    }

    fn step(&mut self, number: usize) -> bool {
        let instance = &self.members[number].instance;
        let has_news = !instance.inbox.is_empty();
        if has_news {
            self.print(|| format!("  {number} takes in {:?}", instance.inbox.iter().map(describe).collect::<Vec<_>>()));
            let cut_off = self.members[number].instance.step(self.now);
            self.stragglers.extend(cut_off.into_iter().map(|write| (number, write)));
        }
        has_news
    }

    fn pass_time(&mut self, duration: Duration) {
        self.now += duration;
        self.members.iter_mut().for_each(|member| member.instance.inbox.push(Event::Tick));
    }

    /// Gives whether it had anything to do.
    fn run_until_idle(&mut self, number: usize) -> bool {
        for turn in 0..200 {
            let Member { cluster, election, instance, is_stopped: false, .. } = &mut self.members[number] else {
                return false;
            };
            let mut is_busy = instance.campaign(&mut self.store, election, self.now);
            for input in 0..instance.feeds.len() {
                while instance.receive_cluster(input, cluster, self.now) {
                    is_busy = true;
                }
            }
            for mirror in 0..instance.session.as_ref().map_or(0, |session| session.mirrors.len()) {
                while instance.receive_store(mirror, &self.store) {}
            }
            while self.advance_write(number, 0) {}
            if !(self.step(number) || is_busy) {
                return turn > 0;
            }
        }
        panic!("{number} never comes to rest");
    }

    fn run_all_until_idle(&mut self) {
        for _ in 0..100 {
            if (0..CLUSTERS.len()).filter(|number| self.run_until_idle(*number)).count() == 0 {
                return;
            }
        }
        panic!("they never stop undoing each other's writes");
    }

    fn settle(&mut self) {
        self.print(|| "settling".to_owned());
        for number in 0..CLUSTERS.len() {
            let Member { election, instance, .. } = &self.members[number];
            if instance.session.as_ref().is_some_and(|session| session.fence != election.fence) {
                self.disconnect(number);
            }
        }
        for _ in 0..8 {
            self.pass_time(Duration::from_secs(61));
            self.run_all_until_idle();
        }
        self.check_settled();
        let revision = self.store.revision;
        self.members.iter_mut().for_each(|member| member.instance.read_again());
        self.run_all_until_idle();
        assert_eq!(self.store.revision, revision, "a resync wrote to a store that was right");
        self.is_calm = self.members.iter().all(|member| !member.is_stopped && !member.has_failing_object());
        self.settled_at = self.members.iter().map(|member| member.cluster.version()).collect();
    }

    fn check_settled(&self) {
        let mut wanted = BTreeMap::new();
        for (number, member) in self.members.iter().enumerate() {
            let mut objects: Vec<_> = member.cluster.objects.values().collect();
            objects.sort_by_key(|object| object.created);
            for (key, object) in objects.into_iter().filter_map(|object| Some((self.shape.key(object)?, object))) {
                wanted.entry(key).or_insert(vec![number as u8, object.version as u8]);
            }
        }
        let stored: Contents = self.store.under(PREFIX).map(|(key, value)| (key.to_owned(), value.clone())).collect();
        let folder = self.members[0].reflector.owners.as_ref().unwrap();
        let bidders = |key: &str| {
            let records = self.store.under(folder).filter_map(|(record, _)| record.strip_prefix(&format!("{key}//")));
            records
                .map(|bid| CLUSTERS.iter().position(|name| bid.starts_with(&format!("{name},"))).unwrap())
                .collect::<Vec<_>>()
        };
        let is_unsure = |number: usize| self.members[number].is_stopped || self.members[number].has_failing_object();
        for key in wanted.keys().chain(stored.keys()) {
            let (value, bidders) = (stored.get(key), bidders(key));
            if value == Some(&vec![OUTSIDER]) {
                assert_eq!(bidders, [0; 0], "there are bids for the outsider's {key}");
                continue;
            }
            assert!(value.is_none() || !bidders.is_empty(), "{key} has no bid, so nobody will delete it");
            // What is stopped or failing keeps its bids, and makes no new ones.
            let first_source_object = wanted.get(key).map(|value| usize::from(value[0]));
            let is_excused = bidders.first().copied().into_iter().chain(first_source_object).any(is_unsure);
            assert!(is_excused || value == wanted.get(key), "{key} holds {value:?}, and not {:?}", wanted.get(key));
        }
        for (number, member) in self.members.iter().enumerate().filter(|(number, _)| !is_unsure(*number)) {
            let bids =
                self.store.under(folder).filter(|(record, _)| record.contains(&format!("//{},", CLUSTERS[number])));
            let keys = member.cluster.objects.values().filter_map(|object| self.shape.key(object));
            let keys = keys.filter(|key| stored.get(key) != Some(&vec![OUTSIDER]));
            assert_eq!(bids.count(), keys.count(), "the bids of {number}");
            assert!(member.instance.engine.states().all(|state| state.is_ready()), "{number} is not ready");
        }
    }

    fn ever_gave(&self, number: usize, key: &str) -> bool {
        let objects = self.members[number].cluster.changes.iter().filter_map(|(_, object)| *object);
        objects.filter_map(|object| self.shape.key(&object)).any(|given| given == key)
    }

    /// One of its objects has given the key, unchanged, since things last settled with that cluster running.
    fn gives_all_along(&self, number: usize, key: &str) -> bool {
        let mut objects = self.members[number].cluster.objects.values();
        objects
            .any(|object| object.version <= self.settled_at[number] && self.shape.key(object).as_deref() == Some(key))
    }

    fn print(&self, line: impl FnOnce() -> String) {
        if self.is_printed {
            println!("{:8.2} {}", self.now.as_secs_f64(), line());
        }
    }
}

impl Member {
    fn has_failing_object(&self) -> bool {
        self.cluster.objects.values().any(|object| object.is_broken)
    }
}
