//! Finds mistakes that the API server would refuse, so that `ksr preview` shows no keys for an object that cannot
//! exist.

use std::collections::HashSet;

use ipnet::IpNet;
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use k8s_openapi::api::networking::v1::{self as networking, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_ignored::Path;
use serde_json::{Value, json};

use crate::config::value_at;
use crate::keyspace::is_dns_name;
use crate::reflector::cluster_policy::{self, ClusterPolicy};
use crate::spelling::suggestion;

const LABEL_FORM: &str = "write up to 63 letters, digits, '-', '_' and '.', with a letter or a digit at each end";

/// Each message starts with the path of the field that is wrong.
#[derive(Default)]
struct Violations(Vec<String>);

type Validator = fn(&mut Violations, &mut Value) -> Result<(), String>;

struct KnownKind {
    api_version: &'static str,
    name: &'static str,
    check: Validator,
}

const KINDS: [KnownKind; 11] = [
    fields_of::<core::ConfigMap>(),
    fields_of::<core::Endpoints>(),
    fields_of::<core::Namespace>(),
    fields_of::<core::Node>(),
    fields_of::<core::Pod>(),
    fields_of::<core::Secret>(),
    KnownKind { check: Violations::service, ..fields_of::<core::Service>() },
    fields_of::<discovery::EndpointSlice>(),
    fields_of::<networking::Ingress>(),
    KnownKind { check: Violations::network_policy, ..fields_of::<networking::NetworkPolicy>() },
    fields_of::<networking::ServiceCIDR>(),
];

/// Describes a kind for which only the names and types of the fields are checked.
const fn fields_of<T: Resource + DeserializeOwned>() -> KnownKind {
    KnownKind { api_version: T::API_VERSION, name: T::KIND, check: |found, object| found.decode::<T>(object).map(drop) }
}

/// Validates the object. Returns `None` for a kind that is not in `KINDS`, and an error if a field has the wrong type.
/// A null in a list or a map is replaced by an empty value, as it is on the API server.
pub fn validate(api_version: &str, kind: &str, object: &mut Value) -> Result<Option<Vec<String>>, String> {
    if group(api_version) == cluster_policy::GROUP && kind.eq_ignore_ascii_case(cluster_policy::KIND) {
        let mut problems = ClusterPolicy::read(&without_nulls(object.clone())).problems();
        // The API server takes these, and the firewall reports them.
        problems.retain(|problem| !problem.ends_with(cluster_policy::NO_DOMAIN_NAMES));
        problems.extend((kind != cluster_policy::KIND).then(|| format!("kind: write {}", cluster_policy::KIND)));
        return Ok(Some(problems));
    }
    let is_meant =
        |known: &&KnownKind| known.name.eq_ignore_ascii_case(kind) && group(known.api_version) == group(api_version);
    let Some(known) = KINDS.iter().find(is_meant) else { return Ok(None) };
    let mut found = Violations::default();
    if (known.api_version, known.name) != (api_version, kind) {
        found.add("apiVersion and kind", &format!("write {} and {}", known.api_version, known.name));
    }
    if !is_dns_name(object["metadata"]["name"].as_str().unwrap_or_default()) {
        found.add("metadata.name", "use lower-case letters, digits, '-' and '.'");
    }
    (known.check)(&mut found, object)?;
    Ok(Some(found.0))
}

impl Violations {
    fn decode<T: DeserializeOwned>(&mut self, object: &mut Value) -> Result<T, String> {
        loop {
            let mut unknown = Vec::new();
            let mut note = |path: Path| unknown.push(field_name(&path));
            // The caller has checked `apiVersion` and `kind`, and an item of a list may lack them.
            let fields = object.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
            let fields = fields.filter(|(name, _)| !["apiVersion", "kind"].contains(name));
            let input = MapDeserializer::<_, serde_json::Error>::new(fields);
            let error = match serde_path_to_error::deserialize(serde_ignored::Deserializer::new(input, &mut note)) {
                Ok(decoded) => {
                    for field in &unknown {
                        self.add(field, "unknown field; check its spelling and its indentation");
                    }
                    return Ok(decoded);
                }
                Err(error) => error,
            };
            // Only the expected type is used, because the rest of the message quotes the value, which may be a secret.
            let message = error.inner().to_string();
            let (wanted, empty) = match message.rsplit_once(", expected ").map_or("", |(_, wanted)| wanted) {
                "a string" => ("text, in quotes if it looks like a number or a boolean", json!("")),
                "Quantity" => ("a quantity, such as 100m", json!("0")),
                "a sequence" => ("a list", json!([])),
                "a boolean" => ("true or false", json!(false)),
                "i32" | "i64" => ("a whole number that fits, with no quotes", json!(0)),
                "IntOrString" | "a 32-bit integer" => ("a whole number or a name", json!(0)),
                _ => ("a value of the type that `kubectl explain` shows for it", json!({})),
            };
            match value_at(object, error.path()) {
                Some(null @ Value::Null) => *null = empty,
                _ => return Err(format!("{}: write {wanted}", error.path())),
            }
        }
    }

    fn service(&mut self, object: &mut Value) -> Result<(), String> {
        let spec = self.decode::<core::Service>(object)?.spec.unwrap_or_default();
        self.one_of("spec.type", &spec.type_, &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
        let mut names = HashSet::new();
        for (place, port) in numbered("spec.ports", &spec.ports) {
            let name = port.name.as_deref().unwrap_or_default();
            let has_several = spec.ports.as_ref().is_some_and(|ports| ports.len() > 1);
            if !names.insert(name) || ((has_several || !name.is_empty()) && !is_dns_name(name)) {
                self.add(&format!("{place}.name"), "give each port a name of its own, in lower case");
            }
            self.protocol(&place, &port.protocol);
            self.port(&format!("{place}.port"), &IntOrString::Int(port.port));
            let is_unset =
                |target: &&IntOrString| [IntOrString::Int(0), IntOrString::String(String::new())].contains(target);
            if let Some(target) = port.target_port.as_ref().filter(|target| !is_unset(target)) {
                self.port(&format!("{place}.targetPort"), target);
            }
        }
        Ok(())
    }

    fn network_policy(&mut self, object: &mut Value) -> Result<(), String> {
        let spec = self.decode::<networking::NetworkPolicy>(object)?.spec.unwrap_or_default();
        self.selector("spec.podSelector", &spec.pod_selector);
        for (place, name) in numbered("spec.policyTypes", &spec.policy_types) {
            self.one_of(&place, &Some(name.clone()), &["Ingress", "Egress"]);
        }
        for (place, rule) in numbered("spec.ingress", &spec.ingress) {
            self.policy_ports(&place, &rule.ports);
            self.peers(&format!("{place}.from"), &rule.from);
        }
        for (place, rule) in numbered("spec.egress", &spec.egress) {
            self.policy_ports(&place, &rule.ports);
            self.peers(&format!("{place}.to"), &rule.to);
        }
        Ok(())
    }

    fn policy_ports(&mut self, rule: &str, ports: &Option<Vec<NetworkPolicyPort>>) {
        for (place, port) in numbered(&format!("{rule}.ports"), ports) {
            self.protocol(&place, &port.protocol);
            port.port.iter().for_each(|port| self.port(&format!("{place}.port"), port));
            if let Some(last) = port.end_port
                && !matches!(port.port, Some(IntOrString::Int(first)) if (first..=65535).contains(&last))
            {
                self.add(&format!("{place}.endPort"), "give `port` as a number, and this from that number to 65535");
            }
        }
    }

    fn peers(&mut self, list: &str, peers: &Option<Vec<NetworkPolicyPeer>>) {
        for (place, peer) in numbered(list, peers) {
            self.selector(&format!("{place}.podSelector"), &peer.pod_selector);
            self.selector(&format!("{place}.namespaceSelector"), &peer.namespace_selector);
            if peer.ip_block.is_some() == (peer.pod_selector.is_some() || peer.namespace_selector.is_some()) {
                self.add(&place, "give a peer either selectors or an `ipBlock`");
            }
            let Some(block) = &peer.ip_block else { continue };
            let Ok(range) = block.cidr.parse::<IpNet>() else {
                self.add(&format!("{place}.ipBlock.cidr"), "write a range, such as 192.0.2.0/24");
                continue;
            };
            let is_within = |inner: IpNet| range.contains(&inner) && inner.prefix_len() > range.prefix_len();
            for (place, excepted) in numbered(&format!("{place}.ipBlock.except"), &block.except) {
                if !excepted.parse().is_ok_and(is_within) {
                    self.add(&place, "write a smaller range that lies within `cidr`");
                }
            }
        }
    }

    fn selector(&mut self, place: &str, selector: &Option<LabelSelector>) {
        let Some(selector) = selector else { return };
        for (key, value) in selector.match_labels.iter().flatten() {
            if !is_label_key(key) || !(value.is_empty() || is_label_word(value)) {
                self.add(&format!("{place}.matchLabels.{key}"), LABEL_FORM);
            }
        }
        for (place, term) in numbered(&format!("{place}.matchExpressions"), &selector.match_expressions) {
            if !is_label_key(&term.key) {
                self.add(&format!("{place}.key"), LABEL_FORM);
            }
            let has_values = term.values.as_ref().is_some_and(|values| !values.is_empty());
            let (field, advice) = match (term.operator.as_str(), has_values) {
                ("In" | "NotIn", true) | ("Exists" | "DoesNotExist", false) => continue,
                ("In" | "NotIn", false) => ("values", "this operator needs values; give some"),
                ("Exists" | "DoesNotExist", true) => ("values", "this operator takes none; remove them"),
                (other, _) => ("operator", &*suggestion(other, &["In", "NotIn", "Exists", "DoesNotExist"])),
            };
            self.add(&format!("{place}.{field}"), advice);
        }
    }

    fn port(&mut self, place: &str, port: &IntOrString) {
        match port {
            IntOrString::Int(1..=65535) => {}
            IntOrString::Int(_) => self.add(place, "write a port from 1 to 65535"),
            IntOrString::String(name) if is_port_name(name) => {}
            IntOrString::String(_) => self.add(
                place,
                "write a number with no quotes, or a name of up to 15 lower-case letters, digits and '-' with a letter in it",
            ),
        }
    }

    fn protocol(&mut self, port: &str, protocol: &Option<String>) {
        self.one_of(&format!("{port}.protocol"), protocol, &["TCP", "UDP", "SCTP"]);
    }

    fn one_of(&mut self, place: &str, word: &Option<String>, known: &[&str]) {
        if let Some(word) = word.as_deref().filter(|word| !word.is_empty() && !known.contains(word)) {
            self.add(place, &format!("unknown value {word:?}; {}", suggestion(word, known)));
        }
    }

    fn add(&mut self, place: &str, advice: &str) {
        self.0.push(format!("{place}: {advice}"));
    }
}

fn is_label_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && is_label_word(name),
        None => is_label_word(key),
    }
}

fn is_label_word(word: &str) -> bool {
    let is_alphanumeric = |char: char| char.is_ascii_alphanumeric();
    let is_allowed = word.chars().all(|char| is_alphanumeric(char) || "-_.".contains(char));
    is_allowed && word.len() <= 63 && word.starts_with(is_alphanumeric) && word.ends_with(is_alphanumeric)
}

fn is_port_name(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    name.len() <= 15 && name.split('-').all(is_word) && name.contains(|char: char| char.is_ascii_lowercase())
}

/// Returns each item with its path, such as `spec.ports[0]`.
fn numbered<'a, T>(place: &str, items: &'a Option<Vec<T>>) -> Vec<(String, &'a T)> {
    items.iter().flatten().enumerate().map(|(index, item)| (format!("{place}[{index}]"), item)).collect()
}

fn field_name(path: &Path) -> String {
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", field_name(parent)),
        Path::Map { parent: Path::Root, key } => key.clone(),
        Path::Map { parent, key } => format!("{}.{key}", field_name(parent)),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => field_name(parent),
    }
}

pub fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(mut fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.into_iter().map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
