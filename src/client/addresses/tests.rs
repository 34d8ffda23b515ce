//! Runs the test cases for addresses. The Go client's tests run the same cases.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use harness::cases::{self, items, sorted_texts};
use serde_json::{Value, json};

use super::{Addresses, Lookup};
use crate::client::follower::Update;
use crate::client::{Batch, Client, Stale, State};
use crate::testing::Store;

/// A player gives a view the steps of a case, on a fake clock.
pub struct Player(State);

fn time(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis)
}

fn describe(addresses: &Addresses, address: &str, time: SystemTime) -> String {
    match addresses.lookup(address.parse().unwrap(), time) {
        Lookup::Owner(owner) => owner.name().to_owned(),
        other => format!("{other:?}").to_lowercase(),
    }
}

impl Player {
    pub fn new() -> Self {
        Self(Client::new(["never-dialled.invalid"]).unwrap().view().addresses().state)
    }

    pub fn play(&mut self, step: &Value) -> Option<Batch> {
        let [start, end] = [0, 1].map(|index| time(step["span"][index].as_u64().unwrap()));
        let staleness = (step["stale"] == true).then(|| Stale::Behind.now());
        let revision = (step["page"] != true).then_some(1);
        let mut update = Update { revision, span: Some(start..end), staleness, ..Update::default() };
        for (key, value) in cases::writes(step) {
            match value {
                Some(value) => update.delta.put(key.into(), value, 1, false),
                None => update.delta.delete(key.into()),
            }
        }
        self.0.apply(update)
    }

    pub fn lookup(&self, address: &str, millis: u64) -> String {
        describe(self.0.addresses(), address, time(millis))
    }
}

#[test]
fn the_cases_for_addresses_hold() {
    for case in cases::read("addresses.json") {
        let mut player = Player::new();
        let mut snapshots = Vec::new();
        for step in items(&case["steps"]) {
            let batch = player.play(step);
            if let Some(batch) = step["changed"].is_array().then(|| batch.unwrap()) {
                let changed = json!(Vec::from_iter(batch.changed_addresses()));
                assert_eq!(sorted_texts(&changed), sorted_texts(&step["changed"]), "{}", case["name"]);
                assert_eq!(batch.undecodable().len() as u64, step["undecodable"].as_u64().unwrap_or(0));
            }
            snapshots.push((player.0.snapshot(), items(&step["lookups"])));
        }
        for (snapshot, lookups) in snapshots {
            for lookup in lookups {
                let answer =
                    describe(snapshot.addresses(), lookup[0].as_str().unwrap(), time(lookup[1].as_u64().unwrap()));
                assert_eq!(answer, lookup[2], "{}: {lookup}", case["name"]);
            }
        }
    }
}

#[test]
fn the_pages_of_a_first_read_come_with_the_first_state() {
    let pod =
        |name: &str, since: u32| json!({"kind": "KIND_POD", "name": name, "sinceUnix": since, "sinceIsExact": true});
    let mut player = Player::new();
    let failed = json!({
        "addresses/10.0.0.1": pod("kept", 1000),
        "addresses/10.0.0.2": pod("replaced", 1000),
        "addresses/10.0.0.3": pod("deleted", 1000),
        "addresses/10.0.0.5": pod("from-another-store", 1008),
    });
    let again = json!({"addresses/10.0.0.1": pod("kept", 1000), "addresses/10.0.0.2": pod("new", 1015), "addresses/10.0.0.5": pod("older", 1000)});
    assert!(player.play(&json!({"page": true, "span": [0, 1_010_000], "write": failed})).is_none());
    assert!(player.play(&json!({"page": true, "span": [0, 1_020_000], "write": again})).is_none());
    let batch = player.play(&json!({"span": [0, 1_030_000], "write": {"addresses/10.0.0.3": null}})).unwrap();
    assert_eq!(json!(Vec::from_iter(batch.changed_addresses())), json!(["10.0.0.1", "10.0.0.2", "10.0.0.5"]));
    for (address, answers) in [
        ("10.0.0.1", ["kept", "kept", "kept"]),
        ("10.0.0.2", ["unknown", "new", "new"]),
        ("10.0.0.3", ["unknown", "unknown", "nobody"]),
        ("10.0.0.4", ["unknown", "unknown", "nobody"]),
        ("10.0.0.5", ["older", "older", "older"]),
    ] {
        assert_eq!([1_005_000, 1_018_000, 1_030_000].map(|time| player.lookup(address, time)), answers, "{address}");
    }
}

#[test]
fn a_history_takes_no_memory_after_two_minutes() {
    let mut player = Player::new();
    for second in 1000..2000 {
        let write = json!({
            format!("addresses/fd00::{second}"): {"kind": "KIND_POD", "name": "a"},
            format!("addresses/fd00::{}", second - 1): null,
        });
        player.play(&json!({"span": [second * 1000 - 1000, second * 1000], "write": write}));
    }
    let Addresses { owners, histories, expiries, gaps, .. } = player.0.addresses();
    assert_eq!([owners.addresses().count(), histories.len(), expiries.len(), gaps.len()], [1, 121, 121, 1]);
}

#[tokio::test]
async fn changes_are_dated_from_before_a_stale_period_that_the_agent_never_saw() {
    let store = Store::new();
    let give = |name: &str| {
        let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 5;
        let value = json!({"kind": "KIND_POD", "name": name, "sinceUnix": since, "labels": {"a": "1", "b": ""}});
        store.set_key("/ksr/v1/default/addresses/10.1.0.1", Some(value.to_string().as_bytes()));
    };
    give("first");
    let mut view = store.client().view().addresses().start().unwrap();
    view.next().await;
    let known_until = view.state().unwrap().current_until().unwrap();
    store.make_stale(Stale::NoReflector);
    give("second");
    store.make_current();
    let batch = view.next().await;
    assert_eq!((batch.staleness(), batch.span.as_ref().unwrap().start), (None, known_until));

    let (addresses, address) = (view.state().unwrap().addresses(), "10.1.0.1".parse().unwrap());
    let Lookup::Owner(owner) = addresses.lookup(address, SystemTime::now()) else { panic!("it has no owner") };
    assert_eq!((owner.to_string(), Vec::from_iter(owner.labels())), ("pod/second".into(), vec![("a", "1"), ("b", "")]));
    assert_eq!(allocation_counter::measure(|| _ = addresses.lookup(address, known_until)).count_total, 0);
}
