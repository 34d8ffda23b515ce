//! Makes the histories that limit what many readers ask of etcd. A crowd that asks a busy etcd more often keeps it busy,
//! and ksr may then never get its own requests through.

use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};

use super::writer::Writer;
use super::{RECOVERY, World};
use crate::V1;

const READERS: usize = 100;

pub fn all() -> [Value; 6] {
    let history = |name: &str, play: fn(&mut World)| {
        let mut world = World::new(Rng::with_seed(0), "heartbeat", |store| Writer::new(store, 120, 0, true));
        world.run(RECOVERY, false);
        play(&mut world);
        world.run(RECOVERY, false);
        world.into_json(format!("a crowd: {name}"), READERS, 1)
    };
    [
        history("it does not poll together", polls_are_spread),
        history("it asks a busy etcd no more often", requests_do_not_multiply),
        history("it hurries less for a busy etcd", hurried_polls_follow_the_load),
        history("it leaves a member that stays slow", a_slow_member_is_left),
        history("it leaves a member that is a little slow", a_slightly_slow_member_is_left),
        history("it leaves a silent member soon after a busy time", a_silent_member_is_left),
    ]
}

impl World {
    fn limit(&mut self, kind: &str, time: Range<i64>, most: usize) {
        self.budgets.push(json!({"kind": kind, "from": time.start, "until": time.end, "most": most}));
    }

    /// Slows down all members, and returns the time that this covers.
    fn keep_busy(&mut self, queue: i64, duration: i64) -> Range<i64> {
        self.slow_down("busy", queue, |world| world.run(duration, false));
        self.now - duration..self.now
    }
}

fn polls_are_spread(world: &mut World) {
    // Readers that all poll 15 to 18 s after their start would bring a third of their number in one second.
    for second in 5..world.now / 1000 {
        world.limit("read", second * 1000..(second + 1) * 1000, READERS / 4);
    }
    // Each reader's next poll finds no new heartbeat. It hurries only once `live` is back.
    world.replicas[0].stop();
    world.stores[0].commit(world.now, [(format!("{V1}status/pods/live"), None, 0)]);
    world.run(RECOVERY, false);
    world.replicas[0].start(world.now, true);
    world.limit("read", world.now..world.now + 1000, READERS / 2);
    world.run(1000, false);
    world.await_recovery(5000);
}

fn requests_do_not_multiply(world: &mut World) {
    // A reader polls at most seven times in 100 s, and each poll needs one progress request.
    let time = world.keep_busy(2000, 100_000);
    world.limit("progress", time, 7 * READERS);
    // Each poll is now late enough for a search, but searches are a minute apart.
    let time = world.keep_busy(7000, 100_000);
    world.limit("connection", time, 2 * READERS);
}

fn hurried_polls_follow_the_load(world: &mut World) {
    world.replicas[0].stop();
    world.run(RECOVERY, false);
    // A hurried reader would poll 20 times at its usual pace, and polls about 9 times with its random waits.
    let time = world.keep_busy(2000, 60_000);
    world.limit("read", time, 12 * READERS);
    world.replicas[0].start(world.now, true);
}

fn a_slow_member_is_left(world: &mut World) {
    // Each answer comes too late to count. A reader sends two probes at most every 19 s, and one for each connection.
    let time = world.keep_busy(25_000, 190_000);
    world.limit("probe", time, 30 * READERS);
    // The next search is at most a minute away, and may have to wait for the next probe.
    world.recoveries.push((world.now, world.now + 90_000));
    world.slow_down("busy member", 25_000, |world| world.run(120_000, false));
}

fn a_slightly_slow_member_is_left(world: &mut World) {
    // Most polls are answered after the state has expired, but before the probe's head start is over.
    world.steady.push((world.now + 150_000, world.now + 200_000));
    world.slow_down("busy member", 3500, |world| world.run(200_000, false));
}

fn a_silent_member_is_left(world: &mut World) {
    world.keep_busy(7000, 30_000);
    // This leaves time for one prompt poll.
    world.run(19_000, false);
    world.recoveries.push((world.now + 21_000, world.now + 23_000));
    world.fault("silence", |world| world.run(25_000, false));
}
