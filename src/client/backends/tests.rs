//! Tests that the changes from successive batches add up to the right front ends. The rules themselves have cases in
//! `tests/data/clients/`, and `scripts/conformance` compares them with kube-proxy.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Backends;
use crate::client::batch::{Batch, Change};
use crate::messages::v1::{EndpointSlice, Node, Service};

fn batch<T: DeserializeOwned + Send + Sync + 'static>(key: &str, old: Option<&Value>, new: Option<&Value>) -> Batch {
    let decode = |value: &Value| Arc::new(serde_json::from_value::<T>(value.clone()).unwrap());
    let changes = vec![Change { key: key.to_owned(), old: old.map(decode), new: new.map(decode) }];
    Batch {
        span: None,
        is_first_state: false,
        staleness: None,
        changes: vec![Box::new(changes)],
        undecodable: Vec::new(),
        receipt: None,
    }
}

fn service(external_ip: &str) -> Value {
    json!({"clusterIps": ["10.96.0.7"], "externalIps": [external_ip], "ports": [{"protocol": "PROTOCOL_TCP", "port": 80}]})
}

/// Builds a slice. Each endpoint is written as the last byte of its address, followed by flags such as `local`.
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

#[test]
fn the_changes_add_up_to_the_answer_for_the_last_state() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut backends = Backends::new("here");
    let mut objects = BTreeMap::new();
    let mut programmed = BTreeMap::new();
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
            _ => service(pick(&["192.0.2.1", "192.0.2.2"])),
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
