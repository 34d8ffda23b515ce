//! Makes the seeded histories that both clients' followers go through. `tests/data/clients/README.md` has the format.

mod crowds;
mod faults;
mod store;
mod writer;

use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};
use store::Store;
use writer::{Cluster, Writer};

/// Time moves in steps of this many milliseconds.
const STEP: i64 = 100;
/// Each history leaves the reader this long to recover from its last fault.
const RECOVERY: i64 = 40_000;

/// Returns the crowds' histories, and as many random ones as `KSR_HISTORIES` says, or else enough for a quick test.
pub fn all() -> impl Iterator<Item = Value> {
    let count = std::env::var("KSR_HISTORIES").map_or(200, |count| count.parse().unwrap());
    crowds::all().into_iter().chain((0..count).map(generate))
}

struct World {
    random: Rng,
    now: i64,
    cluster: Cluster,
    stores: Vec<Store>,
    /// The reader's address leads to the first replica's store.
    replicas: [Writer; 2],
    faults: Vec<Value>,
    /// The reader must be current at some time between each pair of times.
    recoveries: Vec<(i64, i64)>,
    /// The reader must not report staleness between each pair of times.
    steady: Vec<(i64, i64)>,
    budgets: Vec<Value>,
    role: &'static str,
    is_proxy: bool,
    has_heartbeats: bool,
}

fn generate(seed: u64) -> Value {
    let mut random = Rng::with_seed(seed);
    let role = random.choice(["heartbeat", "heartbeat", "heartbeat", "heartbeat", "behind", "status"]).unwrap();
    let sends_heartbeats = random.u8(..6) > 0;
    let ttl = random.choice([5, 5, 120]).unwrap();
    let clock_offset = random.choice([0, 0, 0, -40_000, 600_000]).unwrap();
    let mut world = World::new(random.fork(), role, |store| Writer::new(store, ttl, clock_offset, sends_heartbeats));
    world.is_proxy = random.u8(..5) == 0;
    world.stores[1].pad(0, random.i64(0..400));
    world.replicas[1].lag = random.i64(0..3000);
    let mut names = Vec::new();
    world.await_recovery(8_000);
    for _ in 0..4 {
        world.run_for(0..10_000);
        names.push(world.strike());
        // The next fault often comes while the reader is still recovering.
        let time_limit = if world.random.bool() { 15_000 } else { 0 };
        world.await_recovery(time_limit);
    }
    world.replicas[0].lag = 0;
    world.run(RECOVERY, true);
    world.run(30_000, false);
    let latency = random.choice([1, 1, 25, 250]).unwrap();
    // A new connection takes a distant reader over a second, and one whose clock differs must wait for a heartbeat.
    if latency > 1 || clock_offset != 0 {
        world.steady.clear();
    }
    world.into_json(format!("seed {seed}: {}", names.join(", ")), 1, latency)
}

impl World {
    fn new(random: Rng, role: &'static str, writer: impl Fn(usize) -> Writer) -> Self {
        let replicas = [writer(0), writer(1)];
        Self {
            random,
            now: 0,
            cluster: Cluster::new(),
            stores: vec![Store::default(), Store::default()],
            faults: Vec::new(),
            recoveries: Vec::new(),
            steady: Vec::new(),
            budgets: Vec::new(),
            role,
            is_proxy: false,
            has_heartbeats: replicas[0].sends_heartbeats && role == "heartbeat",
            replicas,
        }
    }

    fn into_json(self, name: String, readers: usize, latency: i64) -> Value {
        let Writer { ttl, clock_offset, .. } = self.replicas[0];
        json!({
            "name": name,
            "readers": readers,
            "role": self.role,
            "proxy": self.is_proxy,
            "latency": latency,
            "clock_offset": self.has_heartbeats.then_some(clock_offset),
            "oldest_current": if self.has_heartbeats { 42_000 } else { ttl * 1000 + 55_000 },
            "end": self.now,
            "cluster": self.cluster,
            "stores": Vec::from_iter(self.stores.iter().map(Store::to_json)),
            "faults": self.faults,
            "recoveries": self.recoveries,
            "steady": self.steady,
            "budgets": self.budgets,
        })
    }

    fn run(&mut self, duration: i64, has_changes: bool) {
        for _ in 0..duration / STEP {
            self.now += STEP;
            if has_changes && self.random.u8(..10) == 0 {
                self.change_cluster();
            }
            for writer in &mut self.replicas {
                let store = &mut self.stores[writer.store];
                store.expire_leases(self.now);
                writer.step(self.now, &self.cluster, store);
            }
        }
    }

    fn run_for(&mut self, range: Range<i64>) {
        let duration = self.random.i64(range);
        self.run(duration, true);
    }

    /// Runs until the writers have synced their stores, and then gives the reader this long to become current.
    fn await_recovery(&mut self, time_limit: i64) {
        while !self.replicas.iter().all(Writer::is_synced) {
            self.run(STEP, true);
        }
        if time_limit > 0 && self.has_heartbeats && !self.is_proxy && self.replicas[0].lag < 1000 {
            self.recoveries.push((self.now + STEP, self.now + time_limit));
        }
        self.run(time_limit, true);
    }

    /// An object's value names a set. Each value starts with the time of its change, so no two are equal.
    fn change_cluster(&mut self) {
        let set = self.random.u8(..4);
        let (key, value) = match self.random.bool() {
            true => (format!("/o/{}", self.random.u8(..5)), format!("{} /s/{set}/", self.now)),
            false => (format!("/s/{set}/{}", self.random.u8(..3)), self.now.to_string()),
        };
        let versions = self.cluster.entry(key).or_insert_with(|| vec![(0, None)]);
        let is_delete = versions.last().unwrap().1.is_some() && self.random.u8(..3) == 0;
        versions.push((self.now, (!is_delete).then_some(value)));
    }
}
