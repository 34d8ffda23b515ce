//! Strikes a history's world with faults.

use serde_json::json;

use super::store::Store;
use super::{RECOVERY, World};

impl World {
    /// Records a fault of the reader's connections, which lasts until `during` returns.
    pub fn fault(&mut self, kind: &str, during: impl FnOnce(&mut Self)) {
        let at = self.now + 1;
        let store = self.replicas[0].store;
        during(self);
        self.faults.push(json!({"kind": kind, "at": at, "until": self.now.max(at), "store": store}));
    }

    /// Records a fault under which each request waits `queue` milliseconds longer.
    pub fn slow_down(&mut self, kind: &str, queue: i64, during: impl FnOnce(&mut Self)) {
        self.fault(kind, during);
        self.faults.last_mut().unwrap()["queue"] = json!(queue);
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

    pub fn strike(&mut self) -> &'static str {
        let now = self.now;
        match self.random.u8(..17) {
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
            // The proxy would not show that its watchers are behind.
            13 if !self.is_proxy => {
                self.fault("slow watchers", |world| world.run_for(1000..30_000));
                "watchers that fall behind"
            }
            14 => {
                let queue = self.random.choice([2000, 7000]).unwrap();
                self.slow_down("busy", queue, |world| world.run_for(10_000..60_000));
                "a busy etcd"
            }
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
