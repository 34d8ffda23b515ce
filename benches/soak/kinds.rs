//! Lists the kinds, and the keys that their objects should have. Every change carries an increasing stamp in a field
//! that both schemas keep, so a stored value shows its state without being decoded.

use std::collections::BTreeMap;

use harness::objects::{self, with};
use harness::{CONTIV, World};
use serde_json::{Value, json};

/// The replicas write the first cluster's keys. The survivor, which is never killed, writes the second cluster's.
pub const CLUSTERS: [&str; 2] = ["default", "survivor"];
/// The survivor lists these namespaces, and holds a Role in each. It can lose the second.
pub const NAMESPACES: [&str; 2] = ["default", "annex"];
/// This names the firewall's namespace and node. Their objects carry no stamps, and are checked separately.
pub const GUARDED: &str = "guarded";
const SFC: &str = "sfc-controller/v2/status/network-pod-to-node-map/";

pub struct Kind {
    pub plural: &'static str,
    contiv_folder: Option<&'static str>,
    pub base: fn(&str) -> Value,
    /// This returns the part of an object that carries a stamp.
    stamped: fn(&str) -> Value,
}

fn label(stamp: &str) -> Value {
    json!({"metadata": {"labels": {"stamp": stamp}}})
}

pub const POD: &Kind = &KINDS[0];
pub const ANNEX_POD: &Kind = &KINDS[1];
pub const KINDS: [Kind; 8] = [
    Kind { plural: "pods", contiv_folder: Some("pod"), base: |name| objects::pod("default", name), stamped: label },
    Kind { plural: "pods", contiv_folder: Some("pod"), base: |name| objects::pod(NAMESPACES[1], name), stamped: label },
    Kind { plural: "namespaces", contiv_folder: Some("namespace"), base: objects::namespace, stamped: label },
    Kind {
        plural: "networkpolicies",
        contiv_folder: Some("policy"),
        base: |name| objects::policy("default", name),
        stamped: label,
    },
    Kind {
        plural: "endpointslices",
        contiv_folder: None,
        base: |name| objects::endpoint_slice("default", name),
        stamped: label,
    },
    Kind {
        plural: "services",
        contiv_folder: Some("service"),
        base: |name| objects::service("default", name),
        stamped: |stamp| json!({"spec": {"selector": {"stamp": stamp}}}),
    },
    Kind {
        plural: "endpoints",
        contiv_folder: Some("endpoints"),
        base: |name| objects::endpoints("default", name),
        stamped: |stamp| json!({"subsets": [{"addresses": [{"ip": "10.1.1.1", "hostname": stamp}]}]}),
    },
    Kind {
        plural: "nodes",
        contiv_folder: Some("node"),
        base: objects::node,
        stamped: |stamp| json!({"status": {"addresses": [{"type": "Hostname", "address": stamp}]}}),
    },
];

impl Kind {
    pub fn patch(&self, stamp: u64) -> Value {
        (self.stamped)(&format!("stamp-{stamp:09}"))
    }

    /// Some pods are SFC pods. An SFC key stores only the node's name, so that name is a stamp too.
    pub fn object(&self, name: &str, stamp: u64) -> Value {
        let object = with((self.base)(name), self.patch(stamp));
        let sfc = json!({"metadata": {"labels": {"sfc": "true"}}, "spec": {"nodeName": format!("stamp-{stamp:09}")}});
        if self.plural == "pods" && stamp.is_multiple_of(3) { with(object, sfc) } else { object }
    }

    /// Returns all the keys that the object could have.
    pub fn keys(&self, object: &Value) -> Vec<String> {
        let name = object["metadata"]["name"].as_str().unwrap();
        let namespace = object["metadata"]["namespace"].as_str();
        let suffix = namespace.map(|namespace| format!("/namespace/{namespace}")).unwrap_or_default();
        self.prefixes()
            .into_iter()
            .map(|prefix| match prefix.strip_prefix(CONTIV) {
                Some(SFC) => format!("{prefix}{name}-namespace-{}", namespace.unwrap_or_default()),
                Some(_) => format!("{prefix}{name}{suffix}"),
                None => prefix + &objects::id(object),
            })
            .collect()
    }

    pub fn prefixes(&self) -> Vec<String> {
        // A list of namespaces would hide most Namespace objects from the survivor.
        let clusters = if self.plural == "namespaces" { &CLUSTERS[..1] } else { &CLUSTERS };
        let v1 = clusters.iter().map(|cluster| format!("/ksr/v1/{cluster}/{}/", self.plural));
        let contiv = self.contiv_folder.map(|folder| format!("{CONTIV}k8s/{folder}/"));
        v1.chain(contiv).chain((self.plural == "pods").then(|| format!("{CONTIV}{SFC}"))).collect()
    }
}

/// Returns the highest stamp in some text, or 0 for an object that the soak test did not create.
pub fn stamp_in(bytes: &[u8]) -> u64 {
    let text = String::from_utf8_lossy(bytes);
    text.split("stamp-").skip(1).filter_map(|rest| rest.get(..9)?.parse().ok()).max().unwrap_or(0)
}

/// Returns the expected keys with their stamps, and a line for each key that is wrong, missing or extra.
pub async fn compare(world: &World) -> (BTreeMap<String, u64>, Vec<String>) {
    let mut wanted = BTreeMap::<String, _>::new();
    let mut stored = BTreeMap::new();
    let kube = world.api.new_client();
    for kind in &KINDS {
        let path = objects::collection_path(&(kind.base)("any"));
        for object in kube.get(&path).await["items"].as_array().unwrap() {
            for key in kind.keys(object) {
                let source = if key.contains(SFC) { &object["spec"]["nodeName"] } else { object };
                if !source.is_null() {
                    wanted.insert(key, stamp_in(source.to_string().as_bytes()));
                }
            }
        }
        for prefix in kind.prefixes() {
            stored.extend(world.store.all(&prefix).await.into_iter().map(|(key, kv)| (key, stamp_in(kv.value()))));
        }
    }
    [&mut wanted, &mut stored].into_iter().for_each(|keys| keys.retain(|key, _| !key.contains(GUARDED)));
    let keys: std::collections::BTreeSet<_> = wanted.keys().chain(stored.keys()).collect();
    let differing = keys.into_iter().filter(|key| wanted.get(*key) != stored.get(*key));
    let describe = |key: &String| format!("{key} holds {:?}, and should hold {:?}", stored.get(key), wanted.get(key));
    let violations = differing.map(describe).collect();
    (wanted, violations)
}
