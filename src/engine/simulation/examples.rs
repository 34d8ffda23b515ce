//! These tests spell out single histories, for cases that the random histories are too small to reach.

use std::rc::Rc;
use std::time::Duration;

use super::cluster::{Name, Object};
use super::instance::engine;
use super::reflectors::{Shape, value};
use crate::engine::ids::{Folder, InputId};
use crate::engine::machine::{Action, Engine, Event, StoreEvent};
use crate::etcd::{Observation, Observed};
use crate::leader::{ElectionStatus, Operation};
use crate::reflector::Reflector;
use crate::source::{self, Event::*, Failure, Input, Item, UNKNOWN_VERSION};

/// An engine whose writes all land at once.
struct Bench {
    engine: Engine,
    revision: i64,
    relists: usize,
}

/// A write is a put, with the version in its value, or a delete.
type Written = Vec<(String, Option<u8>)>;

impl Bench {
    fn leading(shape: Shape, is_split: bool, stored: &[(&str, u64)]) -> Self {
        Self::with(shape.reflector(is_split), stored)
    }

    fn with(reflector: Rc<Reflector>, stored: &[(&str, u64)]) -> Self {
        let mut bench = Self { engine: engine(&[reflector], "only"), revision: 1, relists: 0 };
        let lead = ElectionStatus::Leader { endpoint: String::new(), progress: [].into(), since_unix_ms: 0 };
        bench.step(Event::ElectionStatus(lead));
        for (id, _) in bench.engine.router.folders() {
            let observed = |(key, version): &(&str, u64)| Observed {
                key: (*key).into(),
                value: Some(value([*version])),
                revision: 1,
            };
            let keys = stored.iter().filter(|_| id.folder == Folder::Objects).map(observed).collect();
            for observation in [Observation::ReadStarted(1), Observation::Keys(keys), Observation::ReadFinished] {
                bench.step(Event::Store(StoreEvent::Observed(id, observation)));
            }
        }
        bench
    }

    fn receive(&mut self, input: usize, events: impl IntoIterator<Item = source::Event>) -> Written {
        events.into_iter().flat_map(|event| self.step(Event::Cluster(InputId(input), event))).collect()
    }

    /// Returns what the engine then writes under the reflector's prefix.
    fn step(&mut self, event: Event) -> Written {
        let prefix = self.engine.router.reconcilers[0].reflector.storage.prefix.clone();
        let mut written = Vec::new();
        for action in self.engine.step(Duration::ZERO, [event]) {
            let Action::Write(transaction) = action else {
                self.relists += 1;
                continue;
            };
            for operation in transaction.operations {
                let (key, version) = match operation {
                    Operation::Put(key, value) => (key, value.first().copied()),
                    Operation::Delete(key) => (key, None),
                    _ => continue,
                };
                written
                    .extend(String::from_utf8(key).unwrap().strip_prefix(&prefix).map(|key| (key.to_owned(), version)));
            }
            self.revision += 1;
            written.extend(self.step(Event::Store(StoreEvent::Written(transaction.lane, Ok(self.revision)))));
        }
        written
    }

    fn objects(&self) -> usize {
        self.engine.router.inputs.states[0].object_count()
    }
}

fn pod(namespace: &'static str, name: impl ToString, version: u64) -> Item {
    let name = Name { resource: "pods", namespace, name: name.to_string().leak() };
    name.item(version, Some(Object { name, created: version as i64, version, place: 1, is_broken: false }))
}

#[test]
fn the_loser_of_a_clash_does_not_overwrite_the_winner_during_a_list() {
    let mut bench = Bench::leading(Shape::Free, false, &[("k1", 1)]);
    assert!(bench.receive(0, [Init(2), InitApply(pod("a", "a-young", 2))]).is_empty());
    assert!(bench.receive(0, [InitApply(pod("a", "z-old", 1)), InitDone, Following]).is_empty());
    assert!(bench.engine.states().all(|state| state.is_ready()));

    assert_eq!(bench.receive(0, [Delete(pod("a", "z-old", 3))]), [("k1".to_owned(), Some(2))]);
}

#[test]
fn one_namespace_that_cannot_be_listed_stops_its_own_sweep_but_not_the_others_deletes() {
    let mut bench = Bench::leading(Shape::Plain, true, &[("a/listed", 1), ("b/unlisted", 1)]);
    let written =
        bench.receive(0, [Init(1), InitApply(pod("a", "listed", 1)), InitDone, Delete(pod("a", "listed", 2))]);
    assert_eq!(written, [("a/listed".to_owned(), None)]);
    assert!(bench.step(Event::Tick).is_empty());
}

#[test]
fn a_term_that_ends_before_catching_up_passes_on_what_it_inherited() {
    let mut input = Input::default();
    let list = |input: &mut Input, version| {
        [Listing, Init(version), InitDone].iter().for_each(|event| drop(input.step(event, Duration::ZERO)));
    };
    list(&mut input, 5);
    input.inherit(UNKNOWN_VERSION);
    input.inherit(0);
    assert!(input.is_behind());
    list(&mut input, 6);
    input.inherit(6);
    assert!(!input.is_behind());
}

#[test]
fn lists_that_keep_breaking_while_pods_come_and_go_do_not_pile_up_objects() {
    let mut bench = Bench::leading(Shape::Plain, false, &[]);
    let list = |first: usize, count| {
        [Init(1)].into_iter().chain((first..first + count).map(|name| InitApply(pod("a", name, 1))))
    };
    for round in 0..20 {
        bench.receive(0, list(round * 400, 200));
        assert!(bench.objects() <= 400, "{} objects after {round} lists", bench.objects());
    }

    // If some of a list's objects were ignored, the list does not show the whole cluster, and no key may be deleted.
    bench.receive(0, list(10_000, 400).chain([InitDone, Following]));
    assert!(bench.relists == 1 && !bench.engine.states().all(|state| state.is_ready()));
    bench.receive(0, list(10_000, 400).chain([InitDone, Following]));
    assert!(bench.objects() == 400 && bench.engine.states().all(|state| state.is_ready()));
    assert_eq!(bench.engine.router.reconcilers[0].objects.stored_count(), 400);
}

#[test]
fn an_input_that_waits_long_for_its_next_watch_is_not_following() {
    let mut bench = Bench::leading(Shape::Plain, false, &[]);
    bench.receive(0, [Init(1), InitDone, Following, Paused]);
    bench.engine.step(Duration::from_secs(1), [Event::Tick]);
    assert!(bench.engine.follows_anything());
    bench.engine.step(Duration::from_secs(2), [Event::Tick]);
    assert!(!bench.engine.follows_anything() && !bench.engine.states().all(|state| state.is_ready()));
}

#[test]
fn a_refused_write_is_forgotten_once_nothing_is_left_to_write() {
    let mut bench = Bench::leading(Shape::Plain, false, &[]);
    bench.receive(0, [Init(1), InitDone, Following]);
    let actions = bench.engine.step(Duration::ZERO, [Event::Cluster(InputId(0), Apply(pod("a", "web", 2)))]);
    let [Action::Write(write)] = &actions[..] else { panic!("it must write the pod") };
    bench.step(Event::Store(StoreEvent::Written(write.lane, Err(crate::etcd::Error::Denied.into()))));
    assert!(!bench.engine.states().all(|state| state.is_ready()));
    bench.receive(0, [Delete(pod("a", "web", 3))]);
    bench.step(Event::Tick);
    assert!(bench.engine.states().all(|state| state.is_ready()));
}

#[test]
fn changes_that_wait_on_their_way_to_the_engine_put_the_store_behind() {
    let mut bench = Bench::leading(Shape::Plain, false, &[]);
    bench.receive(0, [Init(1), InitDone, Following]);
    let mut is_behind = |millis: &[u64]| {
        let backlogs = millis.iter().map(|millis| (InputId(0), Duration::from_millis(*millis))).collect();
        bench.engine.step(Duration::ZERO, [Event::Backlogs(backlogs), Event::Tick]);
        bench.engine.router.reconcilers[0].store.is_behind
    };
    assert_eq!([is_behind(&[900]), is_behind(&[1100]), is_behind(&[900]), is_behind(&[])], [false, true, true, false]);
}

fn forbidden() -> source::Event {
    Failed(Failure::Forbidden { verb: "watch", resource: String::new(), place: String::new() })
}

#[test]
fn a_join_writes_what_waited_only_after_a_list_of_the_input_that_was_broken() {
    let mut bench = Bench::leading(Shape::Join, false, &[]);
    bench.receive(0, [Init(1), InitDone, Following]);
    bench.receive(1, [Init(1), InitDone, Following, forbidden(), Following]);
    assert!(bench.relists == 0 && bench.engine.states().all(|state| state.is_ready()));

    bench.receive(1, [forbidden()]);
    assert!(bench.receive(0, [Apply(pod("a", "new", 2))]).is_empty());
    // The resumed watch has yet to replay what it missed.
    assert!(bench.receive(1, [Following, Paused, Listing, Init(3)]).is_empty());
    assert!(bench.relists == 1 && !bench.engine.states().all(|state| state.is_ready()));
    assert_eq!(bench.receive(1, [InitDone, Following]), [("a".to_owned(), Some(2))]);
}

#[test]
fn a_join_waits_for_a_resource_that_is_not_served_unless_it_is_optional() {
    for is_optional in [false, true] {
        let mut reflector = Rc::into_inner(Shape::Join.reflector(false)).unwrap();
        reflector.reads.resources[1].is_optional = is_optional;
        let mut bench = Bench::with(Rc::new(reflector), &[]);
        bench.receive(1, [NotServed]);
        let written = bench.receive(0, [Init(1), InitApply(pod("a", "web", 1)), InitDone, Following]);
        assert_eq!(written.len(), usize::from(is_optional));
    }
}
