//! Makes the seeded histories that both clients' followers go through. `tests/data/clients/README.md` has the format.

mod store;
mod writer;

use fastrand::Rng;
use serde_json::{Value, json};
use store::Store;
use writer::{Cluster, Writer};

/// Time moves in steps of this many milliseconds.
const STEP: i64 = 100;
/// Each history leaves the reader this long to recover from its last fault.
const RECOVERY: i64 = 40_000;

/// Returns as many histories as `KSR_HISTORIES` says, or else enough for a quick test.
pub fn all() -> impl Iterator<Item = Value> {
    (0..std::env::var("KSR_HISTORIES").map_or(200, |count| count.parse().unwrap())).map(generate)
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
    is_proxy: bool,
    has_heartbeats: bool,
}

fn generate(seed: u64) -> Value {
    let mut random = Rng::with_seed(seed);
    let role = random.choice(["heartbeat", "heartbeat", "heartbeat", "heartbeat", "behind", "status"]).unwrap();
    let sends_heartbeats = random.u8(..6) > 0;
    let has_heartbeats = sends_heartbeats && role == "heartbeat";
    let ttl = random.choice([5, 5, 120]).unwrap();
    let clock_offset = random.choice([0, 0, 0, -40_000, 600_000]).unwrap();
    let writer = |store| Writer::new(store, ttl, clock_offset, sends_heartbeats);
    let mut world = World {
        now: 0,
        cluster: Cluster::new(),
        stores: vec![Store::default(), Store::default()],
        replicas: [writer(0), writer(1)],
        faults: Vec::new(),
        recoveries: Vec::new(),
        steady: Vec::new(),
        is_proxy: random.u8(..5) == 0,
        has_heartbeats,
        random: random.fork(),
    };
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
    json!({
        "name": format!("seed {seed}: {}", names.join(", ")),
        "role": role,
        "proxy": world.is_proxy,
        "latency": latency,
        "clock_offset": has_heartbeats.then_some(clock_offset),
        "oldest_current": if has_heartbeats { 42_000 } else { ttl * 1000 + 55_000 },
        "end": world.now,
        "cluster": world.cluster,
        "stores": Vec::from_iter(world.stores.iter().map(Store::to_json)),
        "faults": world.faults,
        "recoveries": world.recoveries,
        "steady": world.steady,
    })
}

impl World {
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

    fn run_for(&mut self, range: std::ops::Range<i64>) {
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

    /// Records a fault of the reader's connections, which lasts until `during` returns.
    fn fault(&mut self, kind: &str, during: impl FnOnce(&mut Self)) {
        let at = self.now + 1;
        let store = self.replicas[0].store;
        during(self);
        self.faults.push(json!({"kind": kind, "at": at, "until": self.now.max(at), "store": store}));
    }

    /// Moves the reader's address and the first replica to a new store. The proxy keeps its connections through that.
    fn replace_store(&mut self, store: Store) {
        self.stores.push(store);
        self.replicas[0].store = self.stores.len() - 1;
        self.fault(if self.is_proxy { "swap" } else { "break" }, |_| ());
    }

    fn store(&mut self) -> &mut Store {
        &mut self.stores[self.replicas[0].store]
    }

    /// Leaves the first replica's writer stopped for a while, and then lets it begin a term.
    fn pause_writer(&mut self, keeps_lease: bool) {
        self.replicas[0].stop();
        let longest = self.random.choice([1, 10_000, 100_000]).unwrap();
        self.run_for(0..longest);
        let checks_until = self.now + self.random.choice([0, 0, 12_000]).unwrap();
        self.replicas[0].start(checks_until, keeps_lease);
        if self.random.u8(..4) == 0 {
            self.replicas[0].lose_namespace();
            self.run_for(5000..30_000);
            self.replicas[0].start(self.now, true);
        }
    }

    fn strike(&mut self) -> &'static str {
        let now = self.now;
        match self.random.u8(..15) {
            0 => {
                self.fault("break", |world| world.run_for(0..20_000));
                "a cut"
            }
            1 => {
                self.fault("break", |world| {
                    world.run_for(3000..20_000);
                    let now = world.now;
                    world.store().compact(now);
                });
                "a compaction during a cut"
            }
            2 => {
                self.fault("break", |world| {
                    world.store().pad(now + 1, 200_000);
                    world.run_for(100..5000);
                });
                "many revisions during a cut"
            }
            3 => {
                self.fault("silence", |world| world.run(22_000, true));
                "a silent connection"
            }
            4 => {
                self.fault("lag", |world| world.run(60_000, true));
                "a lagging member"
            }
            5 => {
                self.fault("lag everywhere", |world| world.run(60_000, true));
                "a lagging member and no other"
            }
            6 => {
                self.fault("token", |_| ());
                self.store().compact(now);
                "an expired token and a compaction"
            }
            7 => {
                let lease = self.replicas[0].lease;
                self.store().revoke(now, lease);
                self.pause_writer(false);
                "a hand-over"
            }
            8 => {
                self.pause_writer(true);
                "a frozen writer"
            }
            9 => {
                self.replicas[0].lag = 3000;
                self.run_for(5000..20_000);
                self.replicas[0].lag = 0;
                "a slow writer"
            }
            10 => {
                if self.random.bool() {
                    self.replace_store(Store::default());
                } else {
                    self.store().delete_all(now);
                }
                self.pause_writer(false);
                "a wipe"
            }
            // The proxy has one store behind it.
            11 if !self.is_proxy => {
                self.replicas.swap(0, 1);
                self.fault("break", |_| ());
                "another replica"
            }
            12 => self.expire_token(),
            _ => self.restore(),
        }
    }

    /// The reader replaces its stream so quickly that the agent must notice nothing.
    fn expire_token(&mut self) -> &'static str {
        self.run(RECOVERY, true);
        let from = self.now;
        self.fault("token", |_| ());
        self.run(20_000, true);
        if !self.is_proxy && self.replicas[0].lag < 1000 {
            self.steady.push((from, self.now));
        }
        "an expired token"
    }

    fn restore(&mut self) -> &'static str {
        let mut backup = self.store().clone();
        self.run_for(1000..15_000);
        backup.extend_leases(self.now);
        if self.random.bool() {
            backup.pad(self.now, 100);
            // Without heartbeats, a reader cannot tell this from a compaction while the same writer keeps its lease.
            if self.has_heartbeats && self.random.bool() {
                backup.compact(self.now);
            }
        }
        self.replace_store(backup);
        let keeps_lease = self.random.bool();
        self.pause_writer(keeps_lease);
        "a restore"
    }
}
