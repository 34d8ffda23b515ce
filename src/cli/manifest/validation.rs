//! Finds what the API server would refuse, where reading on would give keys for an object that cannot exist.

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use k8s_openapi::api::networking::v1::{self as networking, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use crate::spelling::suggestion;

/// Each starts with the path of its field.
#[derive(Default)]
pub struct Objections(pub Vec<String>);

/// `None` for a kind whose fields are not known here. An error is a field of the wrong type.
pub fn validate(group: &str, kind: &str, object: &Value) -> Result<Option<Objections>, String> {
    let mut found = Objections::default();
    match (group, kind) {
        ("", "ConfigMap") => _ = found.decode::<core::ConfigMap>(object)?,
        ("", "Endpoints") => _ = found.decode::<core::Endpoints>(object)?,
        ("", "Namespace") => _ = found.decode::<core::Namespace>(object)?,
        ("", "Node") => _ = found.decode::<core::Node>(object)?,
        ("", "Pod") => _ = found.decode::<core::Pod>(object)?,
        ("", "Secret") => _ = found.decode::<core::Secret>(object)?,
        ("", "Service") => found.service(object)?,
        ("discovery.k8s.io", "EndpointSlice") => _ = found.decode::<discovery::EndpointSlice>(object)?,
        ("networking.k8s.io", "Ingress") => _ = found.decode::<networking::Ingress>(object)?,
        ("networking.k8s.io", "NetworkPolicy") => found.network_policy(object)?,
        ("networking.k8s.io", "ServiceCIDR") => _ = found.decode::<networking::ServiceCIDR>(object)?,
        _ => return Ok(None),
    }
    Ok(Some(found))
}

impl Objections {
    fn decode<T: DeserializeOwned>(&mut self, object: &Value) -> Result<T, String> {
        // The caller has matched these two, and an item of a list may lack them.
        let mut object = object.clone();
        object
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|name, _| name != "apiVersion" && name != "kind"));
        let mut unknown =
            |path: Path| self.add(&field_name(&path), "unknown field; check its spelling and its indentation");
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&object, &mut unknown)).map_err(|error| {
            // The rest of the message quotes the value, which may be a secret.
            let wanted = match error.inner().to_string().rsplit_once(", expected ").map(|(_, wanted)| wanted) {
                Some("a string") => "text, in quotes if it looks like a number or a boolean",
                Some("a sequence") => "a list",
                Some("a boolean") => "true or false",
                Some("i32" | "i64") => "a whole number that fits, with no quotes",
                Some("IntOrString" | "a 32-bit integer") => "a whole number or a name",
                _ => "a value of the type that `kubectl explain` shows for it",
            };
            format!("{}: write {wanted}", error.path())
        })
    }

    fn service(&mut self, object: &Value) -> Result<(), String> {
        let spec = self.decode::<core::Service>(object)?.spec.unwrap_or_default();
        self.one_of("spec.type", &spec.type_, &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
        for (place, port) in numbered("spec.ports", &spec.ports) {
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

    fn network_policy(&mut self, object: &Value) -> Result<(), String> {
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
            for (place, hole) in numbered(&format!("{place}.ipBlock.except"), &block.except) {
                if !hole
                    .parse::<IpNet>()
                    .is_ok_and(|hole| range.contains(&hole) && hole.prefix_len() > range.prefix_len())
                {
                    self.add(&place, "write a smaller range that lies within `cidr`");
                }
            }
        }
    }

    fn selector(&mut self, place: &str, selector: &Option<LabelSelector>) {
        let Some(selector) = selector else { return };
        for (place, term) in numbered(&format!("{place}.matchExpressions"), &selector.match_expressions) {
            let has_values = term.values.as_ref().is_some_and(|values| !values.is_empty());
            match (term.operator.as_str(), has_values) {
                ("In" | "NotIn", true) | ("Exists" | "DoesNotExist", false) => {}
                ("In" | "NotIn", false) => {
                    self.add(&format!("{place}.values"), "this operator needs values; give some")
                }
                ("Exists" | "DoesNotExist", true) => {
                    self.add(&format!("{place}.values"), "this operator takes none; remove them")
                }
                (other, _) => self
                    .add(&format!("{place}.operator"), &suggestion(other, &["In", "NotIn", "Exists", "DoesNotExist"])),
            }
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

    fn add(&mut self, place: &str, cure: &str) {
        self.0.push(format!("{place}: {cure}"));
    }
}

fn is_port_name(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    name.len() <= 15 && name.split('-').all(is_word) && name.contains(|char: char| char.is_ascii_lowercase())
}

/// Each item with its path, such as `spec.ports[0]`.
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
