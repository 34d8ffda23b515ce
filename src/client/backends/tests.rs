//! The rules, and that batches add up. `scripts/conformance` compares with the real kube-proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Backends, Frontend, FrontendKind};
use crate::client::batch::{Batch, Change};
use crate::messages::v1::{EndpointSlice, Node, Service};

fn batch<T: DeserializeOwned + Send + Sync + 'static>(key: &str, old: Option<&Value>, new: Option<&Value>) -> Batch {
    let decode = |value: &Value| Arc::new(serde_json::from_value::<T>(value.clone()).unwrap());
    let changes = vec![Change { key: key.to_owned(), old: old.map(decode), new: new.map(decode) }];
    Batch { is_first_state: false, staleness: None, changes: vec![Box::new(changes)], undecodable: Vec::new() }
}

fn service(more: Value) -> Value {
    let port = json!({"protocol": "PROTOCOL_TCP", "port": 80});
    harness::objects::with(json!({"clusterIps": ["10.96.0.7"], "ports": [port]}), more)
}

/// Each endpoint is the last number of its address, and then words.
fn slice(endpoints: &[&str]) -> Value {
    let endpoint = |text: &&str| {
        let words: Vec<_> = text.split(' ').collect();
        let after = |mark: &str| words.iter().filter_map(|word| word.strip_prefix(mark)).collect::<Vec<_>>();
        let is_draining = words.contains(&"draining");
        json!({
            "addresses": [format!("10.1.0.{}", words[0])],
            "ready": !is_draining && !words.contains(&"unready"), "serving": is_draining, "terminating": is_draining,
            "node": if words.contains(&"local") { "here" } else { "there" },
            "forZones": after("zone="), "forNodes": after("node="),
        })
    };
    json!({
        "service": "web", "addressType": "ADDRESS_TYPE_IPV4", "ports": [{"protocol": "PROTOCOL_TCP", "port": 8080}],
        "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
    })
}

fn node(zone: &str) -> Value {
    json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}})
}

fn frontends(service: &Value, slices: &[Value]) -> Vec<Arc<Frontend>> {
    let mut backends = Backends::new("here");
    backends.apply(&batch::<Node>("here", None, Some(&node("a"))));
    backends.apply(&batch::<Service>("shop/web", None, Some(service)));
    for (index, slice) in slices.iter().enumerate() {
        backends.apply(&batch::<EndpointSlice>(&format!("shop/web-{index}"), None, Some(slice)));
    }
    backends.of_service("shop/web").to_vec()
}

fn numbers(backends: &[std::net::SocketAddr]) -> Vec<u8> {
    backends.iter().map(|backend| backend.ip().to_string().rsplit('.').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn endpoints_are_chosen_by_readiness_hints_and_policy() {
    for (endpoints, anywhere, local) in [
        (&["1", "2 unready", "3 draining local"][..], &[1][..], &[3][..]),
        (&["1 draining", "2 unready local"], &[1], &[]),
        (&["1 zone=a", "2 zone=b local", "3 unready"], &[1], &[2]),
        (&["1 zone=a", "2"], &[1, 2], &[]),
        (&["1 zone=b", "2 zone=c"], &[1, 2], &[]),
        (&["1 zone=a node=there", "2 zone=b node=here"], &[2], &[]),
        (&["1 zone=a node=there", "2 zone=b node=there"], &[1], &[]),
        (&["1 draining zone=b", "2 draining zone=a"], &[1, 2], &[]),
        (&["1 unready", "1", "2 unready", "2 local"], &[2], &[2]),
    ] {
        let chosen = |policy: &str| {
            let service = service(json!({"internalTrafficPolicy": format!("TRAFFIC_POLICY_{policy}")}));
            numbers(&frontends(&service, &[slice(endpoints)])[0].backends)
        };
        assert_eq!((&chosen("CLUSTER")[..], &chosen("LOCAL")[..]), (anywhere, local), "{endpoints:?}");
    }
}

#[test]
fn a_load_balancer_has_every_front_end_of_both_families() {
    let service = service(json!({
        "type": "TYPE_LOAD_BALANCER", "clusterIps": ["10.96.0.7", "fd00::7"], "externalIps": ["192.0.2.1", "192.0.2.2"],
        "ports": [{"protocol": "PROTOCOL_TCP", "port": 80, "nodePort": 30080}],
        "externalTrafficPolicy": "TRAFFIC_POLICY_LOCAL", "healthCheckNodePort": 30081,
        "sessionAffinity": "SESSION_AFFINITY_CLIENT_IP", "sessionAffinitySeconds": 60,
        "loadBalancerSourceRanges": ["198.51.100.0/24", "2001:db8::/32"],
        "loadBalancerIngress": [{"ip": "192.0.2.2", "ipMode": "IP_MODE_VIP"}, {"ip": "192.0.2.3", "ipMode": "IP_MODE_PROXY"}],
    }));
    let all = frontends(&service, &[slice(&["1 local", "2", "3 local", "3 local unready"]), slice(&["1 local"])]);
    let short = all.iter().map(|each| format!("{:?} {each} {:?}", each.kind, numbers(&each.backends)));
    let expected = [
        "ClusterIp 10.96.0.7:80/TCP [1, 2]",
        "ClusterIp [fd00::7]:80/TCP []",
        "NodePort 0.0.0.0:30080/TCP [1]",
        "NodePort [::]:30080/TCP []",
        "ExternalIp 192.0.2.1:80/TCP [1]",
        "LoadBalancer 192.0.2.2:80/TCP [1]",
    ];
    assert_eq!(Vec::from_iter(short), expected);
    let balancer = all.iter().find(|each| each.kind == FrontendKind::LoadBalancer).unwrap();
    assert_eq!((numbers(&balancer.internal_backends), balancer.affinity), (vec![1, 2], Some(Duration::from_secs(60))));
    assert_eq!(balancer.source_ranges, ["198.51.100.0/24".parse().unwrap()]);
    assert_eq!(balancer.health_check.map(|check| (check.port, check.local_endpoints)), Some((30081, 1)));
}

#[test]
fn what_kube_proxy_skips_is_skipped() {
    let other_proxy = json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": ""}}});
    for more in [other_proxy.clone(), json!({"clusterIps": []}), json!({"type": "TYPE_EXTERNAL_NAME"})] {
        assert_eq!(frontends(&service(more), &[]), []);
    }
    let no_port = json!({"ports": [{"protocol": "PROTOCOL_TCP"}]});
    for more in [other_proxy, no_port, json!({"addressType": "ADDRESS_TYPE_FQDN"})] {
        let slice = harness::objects::with(slice(&["1"]), more);
        assert!(frontends(&service(json!({})), &[slice])[0].backends.is_empty());
    }
}

#[test]
fn the_changes_add_up_to_the_answer_for_the_last_state() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut backends, mut objects, mut programmed) = (Backends::new("here"), BTreeMap::new(), BTreeMap::new());
    let batch_for = |key: &str, old: Option<&Value>, new: Option<&Value>| match key {
        "here" => batch::<Node>(key, old, new),
        _ if key.contains('-') => batch::<EndpointSlice>(key, old, new),
        _ => batch::<Service>(key, old, new),
    };
    for _ in 0..500 {
        let mut pick = |all: &[&'static str]| all[random.usize(..all.len())];
        let key = pick(&["here", "shop/web", "shop/db", "shop/s-1", "shop/s-2", "shop/s-3"]);
        let endpoints = ["1 zone=a", "2 zone=b local", "2 unready", "3 draining"];
        let mut new = match key {
            "here" => node(pick(&["a", "b"])),
            _ if key.contains('-') => slice(&[pick(&endpoints), pick(&endpoints)]),
            _ => service(json!({"externalIps": [pick(&["192.0.2.1", "192.0.2.2"])]})),
        };
        new["service"] = pick(&["web", "db"]).into();
        let old = if random.u8(..4) == 0 { objects.remove(key) } else { objects.insert(key, new) };
        for change in backends.apply(&batch_for(key, old.as_ref(), objects.get(key))) {
            let name = format!("{} {}", change.key, change.new.as_ref().or(change.old.as_ref()).unwrap());
            assert_ne!(change.old, change.new);
            assert_eq!(programmed.remove(&name), change.old);
            programmed.extend(change.new.map(|new| (name, new)));
        }
        let mut afresh = Backends::new("here");
        objects.iter().for_each(|(key, object)| drop(afresh.apply(&batch_for(key, None, Some(object)))));
        assert_eq!(
            programmed,
            afresh.frontends().map(|each| (format!("{} {each}", each.service), each.clone())).collect()
        );
    }
}
