//! Plays a node whose pods reuse addresses through the index and a client's view, and compares each lookup with the truth.
//!
//! Only a kubelet's report can tell anyone that an address has changed hands. So until the view has had such a report, a
//! lookup may name the pod whose status showed the address. From then on, it must not.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::index::AddressIndex;
use crate::client::Player;
use crate::config::Encoding;
use crate::reflector::index::Changes;
use crate::reflector::join::Handler;
use crate::source::slim;

/// Times are in milliseconds. The events are not at whole seconds, to which Kubernetes rounds.
const START: u64 = 1_000_300;
const STEP: u64 = 2000;
const ADDRESSES: [&str; 3] = ["10.1.0.1", "10.1.0.2", "10.1.0.3"];

#[derive(Clone, Copy)]
enum Event {
    /// The pod gets a sandbox with this address.
    Start(usize, usize),
    Stop(usize),
    Restart,
    Report {
        pod: usize,
        is_ready: bool,
    },
    Delete(usize),
    Disconnect,
    Reconnect,
}

/// A pod really had an address, or its status showed it, for this time.
#[derive(Clone, Copy)]
struct Tenure {
    pod: usize,
    address: usize,
    from: u64,
    until: u64,
    is_known_to_view: bool,
}

struct World {
    now: u64,
    real: Vec<Tenure>,
    shown: Vec<Tenure>,
    /// This has the real tenure that each pod's status describes.
    reported: BTreeMap<usize, usize>,
    index: AddressIndex,
    unsent: Map<String, Value>,
    disconnected_since: Option<u64>,
    view: Player,
    steps: Vec<Value>,
}

fn end(tenures: &mut [Tenure], now: u64, is_meant: impl Fn(&Tenure) -> bool) {
    tenures.iter_mut().filter(|each| is_meant(each)).for_each(|each| each.until = each.until.min(now));
}

fn name(pod: usize) -> String {
    format!("p{pod}")
}

fn pod_object(pod: usize, tenure: Tenure, is_up: bool, is_ready: bool) -> slim::Pod {
    let condition = |kind: &str, holds| slim::Condition {
        r#type: kind.into(),
        status: if holds { "True" } else { "False" }.into(),
        last_transition_time: Some(slim::Time { seconds: (tenure.from / 1000) as i64 }),
    };
    let conditions = vec![condition("PodReadyToStartContainers", is_up), condition("Ready", is_up && is_ready)];
    slim::Pod {
        metadata: Some(slim::Metadata { name: name(pod), uid: name(pod), ..Default::default() }),
        status: Some(slim::pod::State { pod_ip: ADDRESSES[tenure.address].into(), conditions, ..Default::default() }),
        spec: None,
    }
}

impl World {
    fn new() -> Self {
        Self {
            now: START,
            real: Vec::new(),
            shown: Vec::new(),
            reported: BTreeMap::new(),
            index: AddressIndex::new(Encoding::Json, Vec::new()),
            unsent: Map::new(),
            disconnected_since: Some(0),
            view: Player::new(),
            steps: Vec::new(),
        }
    }

    fn holder(&self, address: usize, time: u64) -> Option<&Tenure> {
        self.real.iter().find(|each| each.address == address && (each.from..each.until).contains(&time))
    }

    fn play(&mut self, event: Event) {
        self.now += STEP;
        let now = self.now;
        let mut changes = Changes::default();
        match event {
            Event::Start(pod, address) => {
                self.real.push(Tenure { pod, address, from: now, until: u64::MAX, is_known_to_view: false });
            }
            Event::Stop(pod) => end(&mut self.real, now, |each| each.pod == pod),
            Event::Restart => end(&mut self.real, now, |_| true),
            Event::Report { pod, is_ready } => self.report(pod, is_ready, &mut changes),
            Event::Delete(pod) => {
                end(&mut self.shown, now, |each| each.pod == pod);
                self.reported.remove(&pod);
                Handler::<slim::Pod>::delete(&mut self.index, &Rc::from(name(pod)), &mut changes);
            }
            Event::Disconnect => _ = self.disconnected_since.get_or_insert(now - STEP),
            Event::Reconnect => {}
        }
        for (key, value) in changes.values {
            let value = value.map_or(Value::Null, |value| serde_json::from_slice(&value).unwrap());
            self.unsent.insert(format!("addresses/{}", String::from_utf8_lossy(&key)), value);
        }
        let span = [self.disconnected_since.unwrap_or(now), now];
        self.disconnected_since.take_if(|_| matches!(event, Event::Reconnect));
        let step = if self.disconnected_since.is_some() {
            json!({"span": span, "stale": true, "write": {}})
        } else {
            for tenure in self.reported.values() {
                // A tenure that has also ended in a gap may have left no trace in the keys.
                self.real[*tenure].is_known_to_view |= self.real[*tenure].until == u64::MAX;
            }
            json!({"span": span, "write": std::mem::take(&mut self.unsent)})
        };
        self.view.play(&step);
        self.steps.push(step);
    }

    /// A pod whose sandbox is down still shows its last address.
    fn report(&mut self, pod: usize, is_ready: bool, changes: &mut Changes) {
        let Some(position) = self.real.iter().rposition(|each| each.pod == pod) else { return };
        let tenure = self.real[position];
        let is_up = tenure.until == u64::MAX;
        end(&mut self.shown, self.now, |each| each.pod == pod);
        self.reported.remove(&pod);
        if is_up {
            self.shown.push(Tenure { from: self.now, ..tenure });
            self.reported.insert(pod, position);
        }
        self.index.apply(&Rc::from(name(pod)), &pod_object(pod, tenure, is_up, is_ready), changes);
    }

    /// Returns each lookup with its answer.
    fn check(&self, times: impl Iterator<Item = u64>) -> Vec<(&'static str, u64, String)> {
        let mut lookups = Vec::new();
        for time in times {
            for (address, text) in ADDRESSES.into_iter().enumerate() {
                let answer = self.view.lookup(text, time);
                let was_shown = |each: &Tenure| {
                    let is_superseded = |later: &Tenure| {
                        later.address == address
                            && later.is_known_to_view
                            && (each.from + 1..=time).contains(&later.from)
                    };
                    each.address == address
                        && (each.from..each.until).contains(&time)
                        && name(each.pod) == answer
                        && !self.real.iter().any(is_superseded)
                };
                let is_right = match self.holder(address, time) {
                    _ if answer == "unknown" || answer == "contested" => true,
                    Some(holder) if answer == name(holder.pod) => true,
                    Some(holder) if holder.is_known_to_view => false,
                    _ => answer == "nobody" || self.shown.iter().any(was_shown),
                };
                assert!(is_right, "{text} at {time} gives {answer}, after {}", json!(self.steps));
                lookups.push((text, time, answer));
            }
        }
        lookups
    }
}

/// Calls `visit` with each way to merge the sequences that keeps the order within each.
fn interleave(sequences: &mut [&[Event]], merged: &mut Vec<Event>, visit: &mut impl FnMut(&[Event])) {
    if sequences.iter().all(|sequence| sequence.is_empty()) {
        return visit(merged);
    }
    for number in 0..sequences.len() {
        let whole = sequences[number];
        let Some((first, rest)) = whole.split_first() else { continue };
        merged.push(*first);
        sequences[number] = rest;
        interleave(sequences, merged, visit);
        sequences[number] = whole;
        merged.pop();
    }
}

#[test]
fn after_a_restart_three_pods_get_three_addresses_in_every_order() {
    let report = |pod, is_ready| Event::Report { pod, is_ready };
    // By symmetry, these stand for all six ways to hand the addresses out again.
    for addresses in [[0, 1, 2], [0, 2, 1], [1, 2, 0]] {
        let down_first = |pod| [report(pod, false), Event::Start(pod, addresses[pod]), report(pod, true)];
        let ready_later = |pod| [Event::Start(pod, addresses[pod]), report(pod, false), report(pod, true)];
        for events in [[0, 1, 2].map(down_first), [0, 1, 2].map(ready_later)] {
            interleave(&mut events.each_ref().map(|events| &events[..]), &mut Vec::new(), &mut |order| {
                let mut world = World::new();
                (0..3).flat_map(|pod| [Event::Start(pod, pod), report(pod, true)]).for_each(|event| world.play(event));
                world.play(Event::Reconnect);
                let before = world.now;
                [Event::Restart].iter().chain(order).for_each(|event| world.play(*event));
                world.check((before..world.now).step_by(STEP as usize));
                for pod in 0..3 {
                    assert_eq!(world.view.lookup(ADDRESSES[pod], before), name(pod));
                    assert_eq!(world.view.lookup(ADDRESSES[addresses[pod]], world.now), name(pod));
                }
            });
        }
    }
}

#[test]
fn no_lookup_names_the_wrong_pod_through_random_restarts_deletes_and_gaps() {
    let mut cases = Vec::new();
    let mut previous_owners = 0;
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new();
        let mut pods = [0, 1, 2, 3];
        for number in 4..84 {
            let pod = &mut pods[random.usize(..4)];
            let address = random.usize(..ADDRESSES.len());
            let is_running = world.real.iter().any(|each| each.pod == *pod && each.until == u64::MAX);
            let event = match random.u8(..20) {
                0 => Event::Restart,
                1 => Event::Disconnect,
                2..5 => Event::Reconnect,
                5..7 if is_running => Event::Stop(*pod),
                5..7 => Event::Delete(std::mem::replace(pod, number)),
                7..13 if !is_running && world.holder(address, world.now).is_none() => Event::Start(*pod, address),
                _ => Event::Report { pod: *pod, is_ready: random.bool() },
            };
            world.play(event);
            let times = [0, 1, 2, 5, 70].map(|steps| world.now.saturating_sub(random.u64(..=steps * STEP)));
            let lookups = world.check(times.into_iter());
            let is_previous = |(address, _, answer): &&(&str, u64, String)| {
                answer.starts_with('p') && *answer != world.view.lookup(address, world.now)
            };
            previous_owners += lookups.iter().filter(is_previous).count();
            world.steps.last_mut().unwrap()["lookups"] = json!(lookups);
        }
        cases.extend((seed < 40).then(|| json!({"name": format!("seed {seed}"), "steps": world.steps})));
    }
    assert!(previous_owners > 1000, "only {previous_owners} lookups named a previous owner");
    std::fs::write(harness::repository().join(".tools/address-cases.json"), json!(cases).to_string()).unwrap();
}
