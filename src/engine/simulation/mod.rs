//! Drives whole engines through seeded histories, with no servers and a fake clock, and checks
//! the promises of `docs/guarantees.md` on every write and whenever things have settled.
//!
//! `KSR_SEED=17 cargo test --lib simulation -- --nocapture` replays one history and prints it.
//! `KSR_HISTORIES` runs more of them.
//!
//! The election, the fence and the claims are I/O, so they are modelled here and tested on real servers.

mod cluster;
mod examples;
mod feed;
mod firewall;
mod instance;
mod oracle;
mod promises;
mod real_firewall;
mod reflectors;
mod sharing;
mod store;
mod tenants;
mod world;

use world::World;

/// Names the seed when a check fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay this history with KSR_SEED={}", self.0);
        }
    }
}

fn for_each_seed(histories: u64, run: fn(World)) {
    if let Ok(seed) = std::env::var("KSR_SEED") {
        return run(World::new(seed.parse().unwrap(), true));
    }
    let histories = std::env::var("KSR_HISTORIES").map_or(histories, |count| count.parse().unwrap());
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for first in 0..threads as u64 {
            scope.spawn(move || {
                for seed in (first..histories).step_by(threads) {
                    let _seed = Seed(seed);
                    run(World::new(seed, false));
                }
            });
        }
    });
}

#[test]
fn the_promises_hold_in_every_history() {
    for_each_seed(4000, promises::run);
}

#[test]
fn clusters_share_a_prefix_in_every_history() {
    for_each_seed(1500, sharing::run);
}

#[test]
fn the_firewall_fails_closed_in_every_history() {
    for_each_seed(200, firewall::run);
}

#[test]
fn hostile_namespaces_change_no_other_namespaces_keys_in_any_history() {
    for_each_seed(300, tenants::run);
}
