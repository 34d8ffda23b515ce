//! The kinds, and the keys that their objects should have. Every change carries a rising stamp, put
//! where both schemas keep it, so a stored value shows which state it is without being decoded.

use std::collections::BTreeMap;

use harness::objects::{self, with};
use harness::{CONTIV, World};
use serde_json::{Value, json};

/// The replicas write the first. The instance that is never killed writes the second.
pub const CLUSTERS: [&str; 2] = ["default", "survivor"];
/// The survivor lists these, and holds a Role in each. It can lose the second.
pub const NAMESPACES: [&str; 2] = ["default", "annex"];
/// The firewall's namespace and node. Its objects carry no stamps, and are checked on their own.
pub const GUARDED: &str = "guarded";
const SFC: &str = "sfc-controller/v2/status/network-pod-to-node-map/";

pub struct Kind {
    pub plural: &'static str,
    contiv_folder: Option<&'static str>,
    pub base: fn(&str) -> Value,
    /// The part of an object that carries a stamp.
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

    /// Some pods are SFC pods. Their node's name is all that such a key says, so it is a stamp too.
    pub fn object(&self, name: &str, stamp: u64) -> Value {
        let object = with((self.base)(name), self.patch(stamp));
        let sfc = json!({"metadata": {"labels": {"sfc": "true"}}, "spec": {"nodeName": format!("stamp-{stamp:09}")}});
        if self.plural == "pods" && stamp.is_multiple_of(3) { with(object, sfc) } else { object }
    }

    /// All the keys that the object could have.
    pub fn keys(&self, object: &Value) -> Vec<String> {
        let (name, namespace) =
            (object["metadata"]["name"].as_str().unwrap(), object["metadata"]["namespace"].as_str());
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

/// The highest stamp in some text; 0 for an object that the soak did not make.
pub fn stamp_in(bytes: &[u8]) -> u64 {
    let text = String::from_utf8_lossy(bytes);
    text.split("stamp-").skip(1).filter_map(|rest| rest.get(..9)?.parse().ok()).max().unwrap_or(0)
}

/// The keys that there should be with their stamps, and each that is wrong, missing or extra.
pub async fn compare(world: &World) -> (BTreeMap<String, u64>, Vec<String>) {
    let (mut wanted, mut stored, kube) = (BTreeMap::<String, _>::new(), BTreeMap::new(), world.api.new_client());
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
