//! Tests what a careless tenant's objects cost, and which of its policies lose.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Replica, from_web, pod};
use crate::config::{Encoding, FirewallLimits};
use crate::reflector::Changes;
use crate::reflector::index::Flush;
use crate::reflector::join::Join;
use crate::reflector::v1::firewall::model::{IDS, decoded, random_object, tight_limits};

const PODS: usize = 0;
const NAMESPACES: usize = 1;
const POLICIES: usize = 2;

fn without(key: impl std::fmt::Display) -> Value {
    json!({"key": format!("k{key}"), "operator": "DoesNotExist"})
}

/// Returns peers in all namespaces, each with a different selector that matches every pod.
fn everywhere(numbers: std::ops::Range<usize>) -> Vec<Value> {
    numbers
        .map(|number| json!({"namespaceSelector": {}, "podSelector": {"matchExpressions": [without(number)]}}))
        .collect()
}

fn in_own_namespace(numbers: std::ops::Range<usize>) -> Vec<Value> {
    numbers.map(|number| json!({"podSelector": {"matchExpressions": [without(number)]}})).collect()
}

fn admitting(peers: impl Into<Value>) -> Value {
    json!({"spec": {"ingress": [{"from": peers.into()}]}})
}

impl Replica {
    fn add_pods(&mut self, namespace: &str, count: usize, labels: Value) {
        for number in 0..count {
            let address = format!("fd00:{:x}::{number:x}", namespace.bytes().map(u32::from).sum::<u32>());
            self.put(PODS, &format!("{namespace}/p{number}"), pod(labels.clone(), &address, 1));
        }
    }

    fn count(&self, folder: &str) -> usize {
        self.keys.keys().filter(|key| key.starts_with(folder.as_bytes())).count()
    }

    fn entry(&self, key_end: &str) -> Value {
        let (_, value) = self.keys.iter().find(|(key, _)| key.ends_with(key_end.as_bytes())).unwrap();
        serde_json::from_slice(value).unwrap()
    }

    /// Returns each refused object, with the last word of the setting, the cost and the limit.
    fn refusals(&self) -> Vec<(&str, &str, usize, usize)> {
        let word = |setting: &'static str| setting.rsplit('.').next().unwrap();
        self.refused.iter().map(|(id, each)| (id.as_str(), word(each.limit.setting), each.cost, each.allowed)).collect()
    }
}

#[test]
fn a_policy_with_many_wide_peers_isolates_and_allows_nothing_beside_one_that_works() {
    let mut replica = Replica::new(Encoding::Json);
    replica.add_pods("a", 20, json!({"app": "web"}));
    replica.put(POLICIES, "a/small", from_web(json!({"matchLabels": {"app": "db"}})));
    replica.put(POLICIES, "a/wide", admitting(everywhere(0..1000)));
    assert_eq!(replica.refusals(), [("a/wide", "broad-selectors", 1000, 12)]);
    assert_eq!(replica.entry("/wide"), json!({"policy": {"name": "a/wide", "isolatesIngress": true}}));
    assert_eq!(replica.entry("n1/a/p0")["pod"]["ingressDefault"], "ACTION_DENY");
    assert_eq!(replica.count("sets/peers/"), 20);

    replica.put(POLICIES, "a/wide", admitting(everywhere(0..12)));
    assert_eq!((replica.refusals(), replica.count("sets/peers/")), (vec![], 13 * 20));
}

#[test]
fn selectors_overlap_if_they_require_the_same_label_and_not_if_they_require_different_ones() {
    let peers = |labels: fn(usize) -> Value| {
        let selector = |number| json!({"matchLabels": labels(number), "matchExpressions": [without(number)]});
        admitting(Vec::from_iter(
            (0..500).map(|number| json!({"namespaceSelector": {}, "podSelector": selector(number)})),
        ))
    };
    let mut replica = Replica::new(Encoding::Json);
    replica.put(POLICIES, "a/same", peers(|_| json!({"tier": "back"})));
    replica.put(POLICIES, "b/values", peers(|number| json!({"tier": "back", "app": number.to_string()})));
    replica.put(POLICIES, "c/keys", peers(|number| json!({format!("client-of-{number}"): "true"})));
    for number in 0..50 {
        let names =
            json!([{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["a", number.to_string()]}]);
        let ingress = json!([{"from": [{"namespaceSelector": {"matchExpressions": names}}]}]);
        let egress = json!([{"ports": [{"port": format!("p{number}")}]}]);
        replica.put(POLICIES, &format!("e/{number}"), json!({"spec": {"ingress": ingress, "egress": egress}}));
    }
    let long: Vec<_> = (0..400).map(without).collect();
    replica.put(POLICIES, "d/long", admitting([json!({"namespaceSelector": {"matchExpressions": long}})]));
    let expected = [("a/same", "selectors-per-label", 500, 100), ("d/long", "broad-selectors", 26, 12)];
    assert_eq!(replica.refusals(), expected);
}

#[test]
fn the_smaller_policies_win_and_a_loser_comes_back_when_there_is_room() {
    let mut replica = Replica::new(Encoding::Json);
    replica.add_pods("a", 2, json!({}));
    replica.put(POLICIES, "a/first", admitting(everywhere(0..8)));
    replica.put(POLICIES, "a/second", admitting(everywhere(8..14)));
    assert_eq!(replica.refusals(), [("a/first", "broad-selectors", 14, 12)]);
    replica.set(POLICIES, "a/second", None);
    assert_eq!((replica.refusals(), replica.count("sets/peers/")), (vec![], 16));
}

#[test]
fn only_its_own_pods_can_take_a_namespace_over_its_limits() {
    let limits = FirewallLimits { matches: 160, matches_per_pod: 2, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("a", 5, json!({"app": "web"}));
    replica.put(POLICIES, "a/inward", admitting(in_own_namespace(0..20)));
    replica.put(POLICIES, "a/outward", admitting(everywhere(0..12)));
    replica.add_pods("hostile", 200, json!({"app": "web"}));
    assert_eq!(replica.refusals(), []);

    replica.add_pods("a", 6, json!({"app": "web"}));
    assert_eq!(replica.refusals(), [("a/inward", "matches", 198, 172)]);
    assert_eq!(replica.count("sets/peers/"), 12 * 206);
    replica.set(PODS, "a/p5", None);
    assert_eq!(replica.refusals(), []);
}

#[test]
fn a_selector_that_reaches_other_namespaces_is_charged_for_the_own_pods_that_it_may_match() {
    let limits = FirewallLimits { matches: 50, matches_per_pod: 0, ..FirewallLimits::default() };
    let keys = || (0..20).map(|number| format!("k{number}"));
    let by_label = |namespaces: Value| {
        let peer = |key: String| json!({"namespaceSelector": namespaces, "podSelector": {"matchLabels": {key: ""}}});
        admitting(Vec::from_iter(keys().map(peer)))
    };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("a", 5, keys().map(|key| (key, "")).collect());
    replica.put(POLICIES, "a/elsewhere", by_label(json!({"matchLabels": {"kubernetes.io/metadata.name": "b"}})));
    replica.put(POLICIES, "a/everywhere", by_label(json!({})));
    assert_eq!(replica.refusals(), [("a/everywhere", "matches", 105, 50)]);
}

#[test]
fn the_copies_of_port_names_in_all_rules_count_toward_the_size() {
    let names: Vec<_> = (100..400).map(|number| json!({"port": format!("p{number}")})).collect();
    let rule = json!({"to": vec![json!({"podSelector": {}}); 300], "ports": names});
    let mut replica = Replica::new(Encoding::Json);
    replica.put(POLICIES, "a/x", json!({"spec": {"egress": vec![rule; 10], "policyTypes": ["Egress"]}}));
    assert_eq!(replica.refusals(), [("a/x", "size-mib", 10 * 300 * 300 * 100, 16 << 20)]);
    assert_eq!(replica.entry("/x"), json!({"policy": {"name": "a/x", "isolatesEgress": true}}));
}

#[test]
fn only_sixteen_ports_of_a_pod_may_repeat_a_name() {
    let ports: Vec<_> =
        (0..300).map(|port| json!({"name": format!("p{}", port / 10), "containerPort": port})).collect();
    let mut many_ports = pod(json!({}), "10.0.0.1", 1);
    many_ports["spec"]["containers"] = json!([{"ports": ports}]);
    let mut replica = Replica::new(Encoding::Json);
    replica.put(PODS, "a/ports", many_ports);
    assert_eq!(replica.entry("/ports")["pod"]["ports"].as_array().unwrap().len(), 30 + 16);
}

#[test]
fn only_the_key_of_a_true_member_waits_for_its_set_to_be_filled() {
    let mut replica = Replica::new(Encoding::Json);
    replica.add_pods("a", 20, json!({"app": "web"}));
    replica.step(POLICIES, "a/x", Some(&from_web(json!({"matchLabels": {"app": "db"}}))));
    replica.step(PODS, "a/p18", Some(&pod(json!({}), "fd00:61::12", 2)));
    let set = replica.entry("/x")["policy"]["ingress"][0]["peers"][0]["set"].as_str().unwrap().to_owned();
    let waits = |pod| replica.index.may_yet_produce(format!("sets/peers/{set}/a/{pod}").as_bytes());
    assert_eq!(["p19", "p18", "gone"].map(waits), [true, false, false]);
}

#[test]
fn a_set_that_is_dropped_before_its_scan_starts_costs_no_scan() {
    let mut replica = Replica::new(Encoding::Json);
    replica.add_pods("a", 30, json!({}));
    for edit in 0..50 {
        replica.step(POLICIES, "b/x", Some(&admitting(everywhere(12 * edit..12 * edit + 12))));
    }
    replica.step(POLICIES, "b/x", None);
    (0..30).for_each(|_| drop(replica.flush(Changes::default(), Flush::AfterEvents)));
    assert_eq!((replica.index.unfinished_since(), replica.count("sets/")), (None, 0));
}

#[test]
fn a_refused_pod_does_not_pass_its_address_to_a_pod_whose_status_is_stale() {
    let mut replica = Replica::new(Encoding::Json);
    replica.put(POLICIES, "a/x", from_web(json!({})));
    replica.put(PODS, "a/stale", pod(json!({"app": "web"}), "10.0.0.1", 1));
    let labels = Value::from_iter((0..501).map(|number| (format!("k{number}"), "")));
    replica.put(PODS, "hostile/live", pod(labels, "10.0.0.1", 2));
    assert_eq!((replica.count("nodes/"), replica.count("sets/peers/")), (1, 0));
    replica.put(PODS, "hostile/live", pod(json!({}), "10.0.0.2", 3));
    assert_eq!((replica.count("nodes/"), replica.count("sets/peers/")), (2, 1));
}

#[test]
fn a_policy_whose_own_selector_does_not_fit_isolates_its_whole_namespace() {
    let limits = FirewallLimits { matches: 0, matches_per_pod: 3, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("a", 2, json!({"k9": ""}));
    for number in 0..10 {
        let subject = json!({"matchExpressions": [without(9), without(10 + number)]});
        replica.put(POLICIES, &format!("a/{number}"), json!({"spec": {"podSelector": subject}}));
        let default = if number < 3 { "ACTION_ALLOW" } else { "ACTION_DENY" };
        assert_eq!(replica.entry("n1/a/p0")["pod"]["ingressDefault"], default);
    }
    assert_eq!(replica.refused.len(), 7);
    assert!(replica.refused["a/9"].to_string().contains("it isolates its whole namespace"));
    assert_eq!(replica.entry("n1/a/p0")["pod"]["policySets"].as_array().unwrap().len(), 1);
}

#[test]
fn a_block_counts_as_the_ranges_that_an_agent_makes_of_it() {
    let block = |cidr: &str, except: Vec<String>| admitting([json!({"ipBlock": {"cidr": cidr, "except": except}})]);
    let mut random = Rng::with_seed(1);
    let mut replica = Replica::new(Encoding::Protobuf);
    let networks = (0..5000).map(|_| format!("{}/24", std::net::Ipv4Addr::from_bits(random.u32(..) << 8)));
    replica.put(POLICIES, "a/countries", block("0.0.0.0/0", networks.collect()));
    let addresses = (0..10_000).map(|_| format!("{}/128", std::net::Ipv6Addr::from_bits(random.u128(..))));
    replica.put(POLICIES, "a/holes", block("::/0", addresses.collect()));
    assert_eq!(replica.refusals(), [("a/holes", "ranges", 1_000_001, 100_000)]);
    assert!(replica.refused["a/holes"].to_string().contains("ksr stopped counting"));
}

#[test]
fn a_member_has_only_the_port_names_that_the_rules_of_its_set_use() {
    let mut replica = Replica::new(Encoding::Json);
    let ports: Vec<_> = (1..=8000).map(|port| json!({"name": format!("p{port}"), "containerPort": port})).collect();
    let mut many_ports = pod(json!({"app": "web"}), "10.0.0.1", 1);
    many_ports["spec"]["containers"] = json!([{"ports": ports}]);
    replica.put(PODS, "a/ports", many_ports);
    let by_name = json!([{"to": [{"podSelector": {}}], "ports": [{"port": "p7999"}]}]);
    replica.put(
        POLICIES,
        "a/x",
        json!({"spec": {"ingress": [{"from": in_own_namespace(0..1600)}], "egress": by_name}}),
    );

    let members = replica.keys.iter().filter(|(key, _)| key.starts_with(b"sets/peers/"));
    let ports = members.map(|(_, value)| serde_json::from_slice::<Value>(value).unwrap()["member"]["ports"].clone());
    let (without_ports, with_ports): (Vec<_>, Vec<_>) = ports.partition(Value::is_null);
    assert_eq!(without_ports.len(), 1600);
    assert_eq!(with_ports, [json!([{"name": "p7999", "protocol": "PROTOCOL_TCP", "number": 7999}])]);
}

#[test]
fn a_changed_pod_is_tried_only_against_the_negative_selectors_that_name_a_changed_label() {
    let mut replica = Replica::new(Encoding::Json);
    let labels = |serial: usize| json!({"app": "web", "serial": serial.to_string()});
    replica.add_pods("a", 1, labels(0));
    let no_app = json!({"key": "app", "operator": "DoesNotExist"});
    let nobody = |number| json!({"podSelector": {"matchExpressions": [no_app, without(number)]}});
    replica.put(POLICIES, "a/x", admitting(Vec::from_iter((0..1000).map(nobody))));
    let mut tries = |labels: Value| {
        let mut changes = Changes::default();
        replica.set_typed::<crate::source::slim::Pod>(
            "a/p0",
            Some(decoded(PODS, &pod(labels, "10.0.0.1", 1))),
            &mut changes,
        );
        let tries = replica.index.tries();
        replica.flush(changes, Flush::Everything);
        tries
    };
    // The policy's own selector matches the pod, and is tried again whenever the labels change.
    assert_eq!([tries(labels(0)), tries(labels(1)), tries(json!({"serial": "1"}))], [0, 1, 1001]);
    assert_eq!(replica.count("sets/peers/"), 1000);
}

#[test]
fn a_revocation_does_not_wait_for_another_namespaces_sets_to_be_filled() {
    let mut replica = Replica::new(Encoding::Json);
    replica.add_pods("a", 100, json!({"app": "web"}));
    replica.add_pods("b", 2, json!({}));
    replica.put(POLICIES, "a/x", from_web(json!({})));
    replica.step(POLICIES, "hostile/wide", Some(&admitting(everywhere(0..12))));
    let writes = replica.step(PODS, "a/p99", Some(&pod(json!({}), "fd00:61::63", 2)));
    assert_eq!(writes.iter().filter(|(key, value)| key.ends_with(b"/a/p99") && value.is_none()).count(), 1);

    // Another namespace's new set gets half of the time, and so is done long before.
    replica.step(POLICIES, "b/x", Some(&admitting([json!({"podSelector": {}})])));
    (0..4).for_each(|_| drop(replica.flush(Changes::default(), Flush::AfterEvents)));
    let set = replica.entry("n1/b/p0")["pod"]["policySets"][0].as_str().unwrap().to_owned();
    assert_eq!(replica.count(&format!("sets/peers/{set}/")), 2);
    assert!(replica.index.unfinished_since().is_some() && replica.count("sets/peers/") < 200);
}

#[test]
fn a_pod_or_a_namespace_with_too_many_labels_counts_as_unreadable() {
    let labels = |count| Value::from_iter((0..count).map(|number| (format!("k{number}"), "")));
    let mut replica = Replica::new(Encoding::Json);
    replica.put(POLICIES, "c/x", admitting([json!({"namespaceSelector": {"matchLabels": {"k1": ""}}})]));
    for (namespace, count) in [("a", 500), ("b", 501)] {
        replica.put(NAMESPACES, namespace, json!({"metadata": {"labels": labels(count)}}));
        replica.add_pods(namespace, 1, labels(500));
    }
    replica.put(PODS, "a/more", pod(labels(501), "10.0.0.1", 1));
    assert_eq!(replica.refusals(), [("a/more", "labels", 501, 500), ("b", "labels", 501, 500)]);
    assert_eq!((replica.count("nodes/"), replica.count("sets/peers/")), (2, 1));
}

#[test]
fn large_policies_that_do_not_fit_together_are_compiled_again_when_there_is_room() {
    let named = |policy: usize| {
        let peer = |number| json!({"podSelector": {"matchLabels": {"app": format!("{policy}-{number}")}}});
        admitting(Vec::from_iter((0..800).map(peer)))
    };
    let limits = FirewallLimits { size_mib: 1, total_size_mib: 2, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("a", 1, json!({"app": "2-7"}));
    for (number, id) in ["a/0", "a/1", "a/2", "b/0", "b/1", "c/0"].into_iter().enumerate() {
        replica.put(POLICIES, id, named(number));
    }
    replica.put(POLICIES, "d/small", from_web(json!({})));
    let settings =
        |replica: &Replica| Vec::from_iter(replica.refusals().iter().map(|each| format!("{} {}", each.0, each.1)));
    assert_eq!(settings(&replica), ["a/2 size-mib", "b/1 total-size-mib"]);
    assert_eq!(replica.count("sets/peers/"), 0);

    ["a/0", "c/0"].into_iter().for_each(|id| drop(replica.set(POLICIES, id, None)));
    assert_eq!((settings(&replica), replica.count("sets/peers/")), (vec![], 1));
}

#[test]
fn many_tenants_together_stay_within_the_total_and_the_modest_ones_keep_their_rules() {
    let limits = FirewallLimits { total_matches: 0, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("modest", 10, json!({"app": "web"}));
    for tenant in 0..10 {
        replica.put(POLICIES, &format!("h{tenant}/x"), admitting(everywhere(10 * tenant..10 * tenant + 10)));
    }
    replica.put(POLICIES, "modest/x", from_web(json!({})));
    replica.put(POLICIES, "open/x", admitting([json!({"namespaceSelector": {}})]));
    let refused: Vec<_> = replica.refusals().into_iter().map(|(id, setting, ..)| format!("{id} {setting}")).collect();
    assert_eq!(refused, Vec::from_iter((2..10).map(|tenant| format!("h{tenant}/x total-matches"))));
    assert_eq!(replica.count("sets/peers/"), 22 * 10);

    (0..8).for_each(|tenant| drop(replica.set(POLICIES, &format!("h{tenant}/x"), None)));
    assert_eq!((replica.refusals(), replica.count("sets/peers/")), (vec![], 22 * 10));
}

#[test]
fn the_total_cuts_all_namespaces_back_to_the_same_cost() {
    let limits = FirewallLimits { total_matches: 0, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.add_pods("large", 10, json!({}));
    for number in 0..8 {
        replica.put(POLICIES, &format!("large/{number}"), admitting(in_own_namespace(number..number + 1)));
        replica.put(POLICIES, &format!("h{number}/x"), admitting(everywhere(3 * number..3 * number + 3)));
    }
    // With four free matches for each pod, the large namespace is cheaper than the others up to its fifth policy.
    let lost = |namespace| replica.refused.keys().filter(|id| id.starts_with(namespace)).count();
    assert_eq!([lost("large"), lost("h")], [3, 2]);
}

#[test]
fn pods_without_an_address_add_nothing_to_the_cost_of_other_namespaces() {
    let limits = FirewallLimits { total_matches: 100, total_matches_per_pod: 0, ..FirewallLimits::default() };
    let mut replica = Replica::with_limits(Encoding::Json, limits);
    replica.put(POLICIES, "a/x", admitting(everywhere(0..12)));
    (0..20).for_each(|number| drop(replica.put(PODS, &format!("hostile/p{number}"), pod(json!({}), "", 1))));
    assert_eq!(replica.refusals(), []);
    replica.add_pods("hostile", 8, json!({}));
    assert_eq!((replica.refusals(), replica.count("sets/peers/")), (vec![], 96));
    replica.add_pods("hostile", 9, json!({}));
    assert_eq!(replica.refusals(), [("a/x", "total-matches", 108, 100)]);
}

#[test]
fn replicas_drop_the_same_large_policies_whatever_they_have_seen_before() {
    let limits = FirewallLimits { size_mib: 1, total_size_mib: 1, ..FirewallLimits::default() };
    let large = |size: usize| {
        let values: Vec<_> = (0..size).map(|number| number.to_string()).collect();
        admitting([json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": values}]}})])
    };
    let mut settings = std::collections::BTreeSet::new();
    let mut random = Rng::with_seed(1);
    let mut replica = Replica::with_limits(Encoding::Protobuf, limits);
    let mut objects = std::collections::BTreeMap::new();
    for change in 0..20 {
        let id = random.choice(["a/x", "a/y", "a/z", "b/x"]).unwrap();
        objects.insert(id, large(random.usize(1..7000)));
        replica.put(POLICIES, id, objects[id].clone());
        let mut other = Replica::with_limits(Encoding::Protobuf, limits);
        objects.iter().for_each(|(id, policy)| drop(other.put(POLICIES, id, policy.clone())));
        assert_eq!((&other.keys, &other.refused), (&replica.keys, &replica.refused), "change {change}");
        settings.extend(replica.refused.values().map(|excess| excess.limit.setting));
    }
    assert_eq!(settings.len(), 2, "{settings:?}");
}

/// Most changes come while sets are half filled.
#[test]
fn replicas_refuse_the_same_policies_whatever_they_have_seen_before() {
    let limits = tight_limits();
    let mut settings = std::collections::BTreeSet::new();
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut replica = Replica::with_limits(Encoding::Protobuf, limits);
        let mut objects = std::collections::BTreeMap::new();
        for _ in 0..40 {
            let resource = [PODS, PODS, NAMESPACES, POLICIES, POLICIES][random.usize(..5)];
            let id = *random.choice(IDS[resource]).unwrap();
            objects.remove(&(resource, id));
            objects.extend((random.u8(..6) > 0).then(|| ((resource, id), random_object(resource, 1, &mut random))));
            replica.step(resource, id, objects.get(&(resource, id)));
        }
        replica.set(NAMESPACES, "none", None);

        let mut all: Vec<_> = objects.iter().collect();
        random.shuffle(&mut all);
        let mut other = Replica::with_limits(Encoding::Protobuf, limits);
        all.iter().for_each(|((resource, id), object)| drop(other.set(*resource, id, Some(object))));
        assert_eq!((&other.keys, &other.refused), (&replica.keys, &replica.refused), "seed {seed}");
        settings.extend(replica.refused.values().map(|excess| excess.limit.setting));
        all.iter().for_each(|((resource, id), _)| drop(replica.set(*resource, id, None)));
        assert!(replica.keys.is_empty() && replica.refused.is_empty() && replica.index.is_empty(), "seed {seed}");
    }
    assert_eq!(settings.len(), 5, "{settings:?}");
}
