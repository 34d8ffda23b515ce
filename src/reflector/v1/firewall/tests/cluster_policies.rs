//! Tests what is particular to cluster-wide policies, and saves random cases for the Go client's tests.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Replica, change_any, cluster_prefix, from_web, full_key, pod};
use crate::client::Direction;
use crate::config::{Encoding, FirewallLimits};
use crate::messages::v1::Protocol;
use crate::reflector::index::{Changes, Flush};
use crate::reflector::join::Join;
use crate::reflector::v1::firewall::model::{Agents, Objects, PORTS, addresses, decoded};
use crate::source::{Json, slim};

fn replica_with_pods(limits: FirewallLimits, count: usize) -> Replica {
    let mut replica = Replica::with_settings(Encoding::Json, limits, true);
    replica.put(1, "a", json!({"metadata": {}}));
    for number in 0..count {
        replica.put(0, &format!("a/p{number}"), pod(json!({"app": "web"}), &format!("10.0.0.{number}"), 1));
    }
    replica
}

fn admin(priority: u32, ingress: Value) -> Value {
    json!({"spec": {"tier": "Admin", "priority": priority, "subject": {"namespaces": {}}, "ingress": ingress}})
}

fn from_everyone(action: &str) -> Value {
    json!({"action": action, "from": [{"namespaces": {}}]})
}

fn explain(replica: &Replica) -> String {
    let mut agents = Agents::new(&cluster_prefix());
    replica.keys.iter().for_each(|(key, value)| agents.receive(&full_key(key), Some(value)));
    agents.0[0].explain("a/p0", Direction::Ingress, [10, 0, 0, 1].into(), Protocol::Tcp, 80).to_string()
}

#[test]
fn a_change_leaves_the_other_priorities_alone_and_many_rules_keep_their_order() {
    let mut replica = replica_with_pods(FirewallLimits::default(), 2);
    replica.put(4, "last", admin(2, json!([from_everyone("Accept")])));
    assert_eq!(replica.put(4, "first", admin(1, json!([from_everyone("Accept")]))).len(), 1);
    // These rules take more orders than their priority has.
    let to_nobody = json!({"action": "Deny", "from": [{"namespaces": {"matchLabels": {"no": "such"}}}]});
    let mut rules = vec![to_nobody; 900];
    rules.push(from_everyone("Deny"));
    replica.put(4, "first", admin(1, rules.into()));
    assert!(explain(&replica).starts_with("denied by Admin policy first, rule 900;"));
}

#[test]
fn a_rule_that_is_over_a_limit_fails_closed() {
    let mut replica = replica_with_pods(FirewallLimits { cluster_broad_selectors: 1, ..Default::default() }, 2);
    let others = |action, key| {
        let selector = json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
        let ports = json!([{"udp": {"destinationPort": {"number": 53}}}]);
        json!({"action": action, "from": [{"namespaces": selector}], "protocols": ports})
    };
    replica.put(4, "guard", admin(0, json!([others("Deny", "a"), others("Accept", "b"), others("Pass", "c")])));
    assert!(explain(&replica).starts_with("denied by Admin policy guard, rule 2;"));
    assert_eq!(replica.refused["guard"].limit.setting, "firewall.limits.cluster-broad-selectors");
    replica.put(4, "guard", admin(0, json!([others("Deny", "a")])));
    assert!(replica.refused.is_empty() && explain(&replica) == "allowed by the pod's default");
}

/// Starts to fill a set, and gives it no room for three seconds. Returns after how many readers may see the keys.
fn seconds_until_consistent(policy: impl Fn(&mut Replica, &mut Changes), changes_a_pod: bool) -> Option<u64> {
    let mut replica = replica_with_pods(FirewallLimits::default(), 2);
    policy(&mut replica, &mut Changes::default());
    if changes_a_pod {
        replica.set_typed::<slim::Pod>("a/p1", None, &mut Changes::default());
    }
    (0..3).find(|second| {
        replica.index.flush(Flush::AfterEvents, Duration::from_secs(*second), 0);
        replica.index.is_consistent()
    })
}

#[test]
fn another_change_waits_a_second_for_allowed_peers_and_to_the_end_for_denied_ones() {
    let allow = |replica: &mut Replica, changes: &mut Changes| {
        replica.set_typed::<slim::NetworkPolicy>("a/x", Some(decoded(2, &from_web(json!({})))), changes);
    };
    let deny = |replica: &mut Replica, changes: &mut Changes| {
        replica.set_typed::<Json>("guard", Some(decoded(4, &admin(0, json!([from_everyone("Deny")])))), changes);
    };
    assert_eq!(seconds_until_consistent(allow, false), None);
    assert_eq!(seconds_until_consistent(allow, true), Some(1));
    assert_eq!(seconds_until_consistent(deny, true), None);
}

#[test]
fn a_denial_shares_the_set_of_all_pods_and_waits_for_it_even_if_that_is_overdue() {
    let mut replica = replica_with_pods(FirewallLimits::default(), 2);
    let changes = &mut Changes::default();
    let from_all = json!({"spec": {"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {}}]}]}});
    replica.set_typed::<slim::NetworkPolicy>("a/x", Some(decoded(2, &from_all)), changes);
    replica.set_typed::<slim::Pod>("a/p1", None, changes);
    for second in 0..2 {
        replica.index.flush(Flush::AfterEvents, Duration::from_secs(second), 0);
    }
    assert!(replica.index.is_consistent());
    replica.set_typed::<Json>("guard", Some(decoded(4, &admin(0, json!([from_everyone("Deny")])))), changes);
    replica.index.flush(Flush::AfterEvents, Duration::from_secs(2), 0);
    assert!(!replica.index.is_consistent());

    let flushed = replica.index.flush(Flush::UntilConsistent, Duration::from_secs(3), 0);
    let members = Vec::from_iter(flushed.into_iter().flat_map(|(_, changes)| changes.values).map(|(key, _)| key));
    assert!(matches!(&members[..], [member] if replica.index.may_deny(member)), "{members:?}");
}

/// `go/cases_test.go` reads the file. Its verdicts come from the plain evaluator, and its reasons from this client. Each
/// step turns one random cluster into the next, which also tests how the index for packets follows changes.
#[test]
fn the_verdicts_and_their_reasons_agree_with_the_evaluator() {
    let mut steps = Vec::new();
    let mut agents = Agents::new(&cluster_prefix());
    let mut earlier_keys = Vec::new();
    for seed in super::seeds(40) {
        let mut random = Rng::with_seed(1000 + seed);
        let mut replica = Replica::with_settings(Encoding::Json, FirewallLimits::default(), true);
        let mut objects = Objects { has_cluster_policies: true, ..Objects::default() };
        (0..40).for_each(|_| drop(change_any(&mut replica, &mut objects, &mut random)));
        let mut write = json!({});
        for key in std::mem::replace(&mut earlier_keys, replica.keys.keys().cloned().collect()) {
            if !replica.keys.contains_key(&key) {
                agents.receive(&full_key(&key), None);
                write[format!("firewall/{}", String::from_utf8_lossy(&key))] = Value::Null;
            }
        }
        for (key, value) in replica.keys.iter().filter(|(key, _)| !key.starts_with(b"nodes/n2/")) {
            agents.receive(&full_key(key), Some(value));
            write[format!("firewall/{}", String::from_utf8_lossy(key))] = serde_json::from_slice(value).unwrap();
        }
        let admitted = objects.admitted();
        let firewall = &agents.0[0];
        let mut probes = Vec::new();
        for (pod, peer) in firewall.pods().flat_map(|pod| addresses().map(|peer| (&pod.name, peer))) {
            for (direction, name) in [(Direction::Ingress, "ingress"), (Direction::Egress, "egress")] {
                for (protocol, port) in PORTS {
                    let expected = admitted.contains(&(pod.clone(), name == "ingress", peer, (protocol, port)));
                    let reason = firewall.explain(pod, direction, peer, protocol, port);
                    let is_listed = reason
                        .allowed_ports
                        .iter()
                        .any(|each| each.protocol() == protocol && (each.first..=each.last).contains(&port.into()));
                    let verdicts =
                        [firewall.allows(pod, direction, peer, protocol, port), reason.rule.allows, is_listed];
                    assert_eq!(verdicts, [expected; 3], "seed {seed}: {pod} {name} {peer} {port}: {reason}");
                    for local in firewall.pod(pod).unwrap().ip_addrs() {
                        let verdict = firewall.allows_packet(local, direction, peer, protocol, port);
                        assert_eq!(verdict, expected, "seed {seed}: {local} {name} {peer} {port}: {reason}");
                    }
                    probes.push(json!([pod, name, peer, protocol.short_name(), port, expected, reason.to_string()]));
                }
            }
        }
        steps.push(json!({"write": write, "probes": probes}));
    }
    let cases = json!([{"name": "random clusters", "steps": steps}]);
    std::fs::write(harness::repository().join(".tools/firewall-cases.json"), cases.to_string()).unwrap();
}
