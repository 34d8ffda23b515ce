//! Runs a follower against the model through seeded random histories. `KSR_HISTORIES` sets the number of histories for
//! each mix of faults.

use std::collections::BTreeMap;
use std::time::Duration;

use super::delta::Delta;
use super::model::Fault::*;
use super::model::{FOLDERS, Fault, World, cluster_prefix, stamp};
use super::pace::{Due, Pace};
use super::{Completion, Follower, Request, Update};
use crate::client::scope::{Links, Scope};
use crate::etcd::{Error, KeyRange, Route, no_answer, out_of_reach};

const GENTLE: &[Fault] = &[Disconnect, HandOver, ReflectorStops, DeleteAll];
const COMPACTING: &[Fault] = &[Disconnect, HandOver, ReflectorStops, DeleteAll, Wipe, Compact, Compact];
const RESTORING: &[Fault] = &[Disconnect, HandOver, ReflectorStops, DeleteAll, Wipe, BackUp, BackUp, Restore];
/// A compaction can hide a restore, so with these faults an object may briefly go back or seem deleted.
const ALL: &[Fault] = &[Disconnect, HandOver, Wipe, Compact, BackUp, Restore];

struct TestReader {
    world: World,
    follower: Follower,
    request: Request,
    faults: &'static [Fault],
    objects: BTreeMap<Vec<u8>, u64>,
    /// This has the highest stamp that each key has had, even if the key has been deleted.
    highest: BTreeMap<Vec<u8>, u64>,
    /// This pairs the number of store replacements so far with the last delivered revision.
    revision: Option<(usize, i64)>,
    is_current: bool,
    /// The store was at this revision when the reader last connected.
    connected_at: i64,
}

impl TestReader {
    fn new(route: Route, faults: &'static [Fault], seed: u64) -> Self {
        let world = World::new(route, seed);
        let scopes = FOLDERS.iter().map(|folder| Scope::under(&cluster_prefix(), folder, "")).collect();
        Self {
            follower: Follower::new(scopes, world.now, seed),
            request: Request::Connect(world.now),
            world,
            faults,
            objects: BTreeMap::new(),
            highest: BTreeMap::new(),
            revision: None,
            is_current: false,
            connected_at: 0,
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.world.now + time;
        while self.world.now < end {
            let request = std::mem::replace(&mut self.request, Request::Connect(end));
            let was_connecting = matches!(request, Request::Connect(_));
            let was_asking = matches!(request, Request::Ask(_));
            let event = self.world.carry_out(request);
            if was_connecting {
                self.connected_at = self.world.store.revision;
            }
            let update;
            (self.request, update) = self.follower.step(self.world.now, event);
            if self.faults == GENTLE && self.revision.is_some() {
                assert!(!matches!(self.request, Request::Read(..)), "it read again");
                let asks = matches!(self.request, Request::Ask(_));
                assert!(
                    !asks || was_connecting || was_asking || !self.world.has_sent_progress,
                    "it asked for no reason"
                );
            }
            update.into_iter().for_each(|update| self.take(update));
        }
    }

    fn take(&mut self, update: Update) {
        let has_changes = !update.delta.is_empty();
        for (key, value) in update.delta.into_edits() {
            let (name, highest) =
                (String::from_utf8_lossy(&key).into_owned(), self.highest.entry(key.clone()).or_default());
            let is_plausible = match value.as_deref().map(stamp) {
                Some(stamp) => {
                    self.objects.insert(key, stamp);
                    std::mem::replace(highest, stamp) <= stamp
                }
                None => {
                    assert!(self.objects.remove(&key).is_some(), "{name} was deleted, and was not there");
                    self.world.deleted.get(&key).is_some_and(|deleted| *deleted > *highest)
                }
            };
            assert!(is_plausible || self.faults == ALL, "{name} went back, or was deleted while it lived: {value:?}");
        }
        self.is_current = update.staleness.is_none();
        let Some(revision) = update.revision else { return assert!(!self.is_current && !has_changes) };
        if self.world.route == Route::Direct && self.is_current {
            assert_eq!(
                self.objects,
                self.world.store.objects_at(revision),
                "the state is not that of revision {revision}"
            );
        }
        if self.faults == GENTLE && self.is_current {
            for (key, stamp) in self.world.store.objects_at(self.connected_at) {
                let is_missed = self.highest.get(&key).copied().unwrap_or(0) < stamp;
                let is_gone = self.world.deleted.get(&key).is_some_and(|at| *at > stamp);
                assert!(!is_missed || is_gone, "it is current before it has caught up");
            }
        }
        let before = self.revision.replace((self.world.replacements, revision));
        if self.faults == GENTLE && self.world.route == Route::Direct && has_changes {
            assert!(before < self.revision, "the revision did not rise");
        }
    }
}

fn count() -> u64 {
    std::env::var("KSR_HISTORIES").map_or(12, |count| count.parse().unwrap())
}

fn routes_and_seeds(seeds: u64) -> impl Iterator<Item = (Route, u64)> {
    [Route::Direct, Route::Proxy].into_iter().flat_map(move |route| (0..seeds).map(move |seed| (route, seed)))
}

fn histories(faults: &'static [Fault]) {
    for (route, seed) in routes_and_seeds(count()) {
        let history = || {
            let mut reader = TestReader::new(route, faults, seed);
            for _ in 0..3 {
                reader.world.faults = faults;
                reader.run_for(Duration::from_secs(40));
                reader.world.faults = &[];
                reader.run_for(Duration::from_secs(100));
                assert!(reader.is_current, "it did not recover");
                assert_eq!(reader.objects, reader.world.cluster);
            }
        };
        assert!(std::panic::catch_unwind(history).is_ok(), "{route:?}, seed {seed}");
    }
}

#[test]
fn hand_overs_and_reconnects_cost_no_read() {
    histories(GENTLE);
}

#[test]
fn compactions_and_wipes_delete_no_live_object() {
    histories(COMPACTING);
}

#[test]
fn restores_take_no_object_back() {
    histories(RESTORING);
}

#[test]
fn every_mix_of_faults_ends_equal_to_the_cluster() {
    histories(ALL);
}

#[test]
fn what_waits_for_a_slow_reader_does_not_outgrow_the_state() {
    let update = |change: &dyn Fn(&mut Delta)| {
        let mut delta = Delta::default();
        change(&mut delta);
        Update { delta, revision: Some(1), staleness: None }
    };
    let mut waiting = update(&|delta| delta.delete(b"old".to_vec()));
    for round in 0..100u8 {
        waiting.append(update(&|delta| delta.put(vec![round], vec![], 1, true)));
        waiting.append(update(&|delta| delta.put(b"old".to_vec(), vec![], 1, true)));
        waiting.append(update(&|delta| delta.put(b"hot".to_vec(), vec![round], 1, false)));
        waiting.append(update(&|delta| [vec![round], b"old".to_vec()].into_iter().for_each(|key| delta.delete(key))));
    }
    assert_eq!(
        Vec::from_iter(waiting.delta.into_edits()),
        [(b"old".to_vec(), None), (b"hot".to_vec(), Some(vec![99]))]
    );
}

#[test]
fn readers_that_lose_their_store_together_do_not_read_together() {
    let time_of_reading = |seed| {
        let mut reader = TestReader::new(Route::Direct, ALL, seed);
        reader.run_for(Duration::from_secs(20));
        reader.world.wipe_and_refill();
        let wiped = reader.world.now;
        while reader.revision.is_some_and(|(replacements, _)| replacements == 0) || !reader.is_current {
            reader.run_for(Duration::from_millis(1));
        }
        reader.world.now - wiped
    };
    let mut times: Vec<_> = (0..40).map(time_of_reading).collect();
    times.sort();
    assert!(times[35] - times[5] > Duration::from_millis(1200), "{times:?}");
}

#[test]
fn a_replaced_store_is_noticed_within_fifteen_seconds() {
    for (route, seed) in routes_and_seeds(20) {
        let mut reader = TestReader::new(route, ALL, seed);
        reader.run_for(Duration::from_secs(20 + seed));
        assert!(reader.is_current);
        reader.world.wipe_and_refill();
        let deadline = reader.world.now + Duration::from_secs(15);
        while reader.is_current && reader.revision.is_some_and(|(replacements, _)| replacements == 0) {
            reader.run_for(Duration::from_millis(1));
            assert!(reader.world.now < deadline, "{route:?}, seed {seed}");
        }
    }
}

#[test]
fn an_idle_reader_stays_ahead_of_compaction() {
    for route in [Route::Direct, Route::Proxy] {
        // With these faults, any further read fails the test.
        let mut reader = TestReader::new(route, GENTLE, 0);
        reader.run_for(Duration::from_secs(20));
        reader.world.write_others(10);
        reader.run_for(Duration::from_secs(90));
        [Compact, Disconnect].into_iter().for_each(|fault| reader.world.inject(fault));
        reader.run_for(Duration::from_secs(10));
        assert!(reader.is_current && reader.connected_at == reader.world.store.revision);
    }
}

/// Returns the services that a pod's stamp selects. The first pod names two services, and each other pod names one.
fn named_services(prefix: &str, key: &[u8], value: &[u8]) -> Vec<KeyRange> {
    let count = if key.starts_with(prefix.as_bytes()) { 0 } else { 1 + u64::from(key.ends_with(b"0/key")) };
    (0..count).map(|more| KeyRange::Prefix(format!("{prefix}{}/", (stamp(value) + more) % 4))).collect()
}

#[test]
fn a_reader_holds_exactly_the_key_ranges_that_its_values_name() {
    let [pods, services] = FOLDERS.map(|folder| cluster_prefix().objects(folder));
    let named = |mut all: BTreeMap<Vec<u8>, u64>| {
        let key_ranges: Vec<_> =
            all.iter().flat_map(|(key, stamp)| named_services(&services, key, &stamp.to_be_bytes())).collect();
        all.retain(|key, _| {
            key.starts_with(pods.as_bytes()) || key_ranges.iter().any(|key_range| key_range.contains(key))
        });
        all
    };
    for (route, seed) in routes_and_seeds(count()) {
        let (mut world, mut objects) = (World::new(route, seed), BTreeMap::new());
        let faults = [GENTLE, COMPACTING, &[HandOver]][seed as usize % 3];
        world.sends_progress_early = seed % 3 == 2;
        let links = Some(Links { prefix: services.clone(), find: named_services });
        let mut follower =
            Follower::new(vec![Scope { links, ..Scope::under(&cluster_prefix(), FOLDERS[0], "") }], world.now, seed);
        let mut request = Request::Connect(world.now);
        while world.now < Duration::from_secs(200) {
            world.faults = if world.now < Duration::from_secs(100) { faults } else { &[] };
            let event = world.carry_out(request);
            let update;
            (request, update) = follower.step(world.now, event);
            let Some(Update { delta, revision: Some(revision), staleness }) = update else { continue };
            for (key, value) in delta.into_edits() {
                assert!(objects.remove(&key).is_some() || value.is_some());
                objects.extend(value.map(|value| (key, stamp(&value))));
            }
            assert_eq!(objects, named(objects.clone()), "{route:?}, seed {seed}");
            if route == Route::Direct && staleness.is_none() && !world.sends_progress_early {
                assert_eq!(objects, named(world.store.objects_at(revision)), "seed {seed}");
            }
        }
        assert_eq!(objects, named(world.cluster), "{route:?}, seed {seed}");
    }
}

#[test]
fn time_outs_are_retried_more_slowly_than_refusals() {
    let tenth_wait = |error: Error| {
        let mut follower = TestReader::new(Route::Direct, ALL, 0).follower;
        let requests = (0..10).map(|_| follower.step(Duration::ZERO, Completion::Failed(error.clone())).0);
        let Some(Request::Connect(time)) = Vec::from_iter(requests).pop() else { panic!("it does not connect") };
        time.as_secs_f64()
    };
    assert!(tenth_wait(Error::Unavailable("connection refused".to_owned())) <= 2.0);
    assert!(tenth_wait(out_of_reach(Duration::from_secs(1))) <= 2.0);
    assert!((10.0..=20.0).contains(&tenth_wait(no_answer(Duration::from_secs(3)))));
}

#[test]
fn only_watching_resets_the_back_off() {
    let mut reader = TestReader::new(Route::Direct, GENTLE, 0);
    let time_out = |reader: &mut TestReader| {
        let now = reader.world.now;
        reader.request = reader.follower.step(now, Completion::Failed(no_answer(Duration::from_secs(3)))).0;
        let Request::Connect(time) = reader.request else { panic!("it does not connect") };
        (time - now).as_secs()
    };
    for least in [1, 2, 4, 8, 10] {
        reader.follower.step(reader.world.now, Completion::Connected { can_read_lag: true });
        // The reader backs off before reading, and then its read times out.
        reader.world.now += Duration::from_secs(15);
        assert!(time_out(&mut reader) >= least);
    }
    reader.run_for(Duration::from_secs(60));
    assert!(reader.is_current && time_out(&mut reader) < 2);
}

#[test]
fn requests_for_progress_thin_out_while_etcd_ignores_them() {
    let (mut pace, mut asked) = (Pace::new(Route::Direct, Duration::ZERO), Vec::new());
    pace.catch_up(Duration::ZERO);
    for now in (0..9_000).map(Duration::from_millis) {
        asked.extend(matches!(pace.due(now), Due::Progress).then_some(now.as_millis()));
    }
    assert!(asked.starts_with(&[0, 100, 200]) && asked.len() < 15, "{asked:?}");
}
