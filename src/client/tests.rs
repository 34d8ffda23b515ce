//! Runs the test cases for back ends and for the firewall. The Go client's tests run the same cases.

use harness::cases::{self, items, sorted_texts};
use serde_json::Value;

use super::follower::Update;
use super::{Backend, Backends, Batch, Change, Client, Direction, Frontend, State};
use crate::messages::v1::Protocol;

/// Applies a step's writes and returns the batch, or `None` if an agent would see no difference.
fn apply(state: &mut State, step: &Value) -> Option<Batch> {
    let mut update = Update { revision: Some(1), ..Update::default() };
    for (key, value) in cases::writes(step) {
        match value {
            Some(value) => update.delta.put(key.into(), value, 1, false),
            None => update.delta.delete(key.into()),
        }
    }
    state.apply(update)
}

fn client() -> Client {
    Client::new(["never-dialled.invalid"]).unwrap()
}

fn describe(change: &Change<Frontend>) -> String {
    let Some(new) = &change.new else { return format!("remove {} {}", change.key, change.old.as_ref().unwrap()) };
    let kind = format!("{:?}", new.kind).replace("Ip", "IP");
    let mut parts = vec![format!("{} {kind} {new} {:?}", change.key, new.backends)];
    parts.extend((new.internal_backends != new.backends).then(|| format!("internal {:?}", new.internal_backends)));
    parts.extend(new.refusal.map(|refusal| format!("{refusal:?}")));
    parts.extend(new.backend_details.iter().any(|each| each.is_draining).then(|| "draining".to_owned()));
    for Backend { pod, node, zone, .. } in new.backend_details.iter().filter(|each| !each.pod.is_empty()) {
        parts.push(format!("pod {pod} on {node} in {zone}"));
    }
    assert!(new.backend_details.iter().map(|each| &each.address).eq(&*new.backends));
    assert!(new.internal_backend_details.iter().map(|each| &each.address).eq(&*new.internal_backends));
    parts.extend(new.is_local.then(|| "local".to_owned()));
    parts.extend(new.affinity.map(|time| format!("affinity {}", time.as_secs())));
    parts.extend((!new.source_ranges.is_empty()).then(|| format!("from {:?}", new.source_ranges)));
    parts.extend(new.health_check.map(|check| format!("health {}:{}", check.port, check.local_endpoints)));
    parts.join(" ").replace(',', "")
}

#[test]
fn the_cases_for_back_ends_hold() {
    for case in cases::read("backends.json") {
        let mut state = client().view().backends("here").state;
        let mut backends = if case["without_node"] == true { Backends::without_node() } else { Backends::new("here") };
        for (number, step) in items(&case["steps"]).iter().enumerate() {
            let snapshot = backends.snapshot();
            let before = Vec::from_iter(backends.frontends().cloned());
            let changes = apply(&mut state, step).map(|batch| backends.apply(&batch));
            let mut changes: Vec<_> = changes.iter().flatten().map(describe).collect();
            changes.sort();
            assert_eq!(changes, sorted_texts(&step["changes"]), "{}, step {number}", case["name"]);
            assert!(snapshot.frontends().eq(&before));
        }
    }
}

#[test]
fn the_cases_for_the_firewall_hold() {
    for case in cases::read("firewall.json") {
        let mut state = client().view().firewall("n1").state;
        for (number, step) in items(&case["steps"]).iter().enumerate() {
            let what = format!("{}, step {number}", case["name"]);
            let batch = apply(&mut state, step).unwrap();
            let changes = batch.firewall_changes().unwrap();
            let firewall = state.firewall();
            assert!(changes.pods.iter().eq(&sorted_texts(&step["pods"])), "{what}: {changes:?}");
            assert!(changes.sets.iter().eq(&sorted_texts(&step["sets"])), "{what}: {changes:?}");
            assert_eq!(batch.undecodable().len() as u64, step["undecodable"].as_u64().unwrap_or(0), "{what}");
            for (address, owner) in step["owners"].as_object().into_iter().flatten() {
                assert_eq!(firewall.pod_at(address.parse().unwrap()).map_or("", |pod| &pod.name), owner, "{what}");
            }
            for probe in items(&step["probes"]) {
                let [pod, direction, peer, protocol] = [0, 1, 2, 3].map(|index| probe[index].as_str().unwrap());
                let direction = if direction == "ingress" { Direction::Ingress } else { Direction::Egress };
                let protocol = Protocol::from_str_name(&format!("PROTOCOL_{protocol}")).unwrap();
                let allows =
                    firewall.allows(pod, direction, peer.parse().unwrap(), protocol, probe[4].as_u64().unwrap() as u16);
                assert_eq!(allows, probe[5], "{what}: {probe}");
                for local in firewall.pod(pod).iter().flat_map(|pod| pod.ip_addrs()) {
                    let port = probe[4].as_u64().unwrap() as u16;
                    let verdict = firewall.allows_packet(local, direction, peer.parse().unwrap(), protocol, port);
                    assert_eq!(verdict, allows && firewall.pod_at(local).is_some(), "{what}: {probe}");
                }
            }
        }
    }
}
