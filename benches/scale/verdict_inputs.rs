//! Makes the objects and the packets for measuring a firewall's verdicts.

use std::net::{IpAddr, Ipv4Addr};

use harness::objects::{namespace, pod, policy, with};
use serde::Serialize;
use serde_json::{Value, json};

pub const NODE: &str = "node-0";
const PODS: usize = 15_000;
const LOCAL_PODS: usize = 100;
const POLICIES: usize = 50;
const PACKETS: usize = 100_000;
const PORTS: [(&str, u16); 6] = [("TCP", 8080), ("TCP", 5432), ("TCP", 443), ("UDP", 53), ("TCP", 9000), ("TCP", 22)];

#[derive(Clone, Copy)]
pub enum Layout {
    /// Each policy selects two of the node's pods, and has five rules.
    Spread,
    /// Every policy selects every pod of the node, and all but one admit another client to the same port.
    Stacked,
}

#[derive(Serialize)]
pub struct Packet {
    pub local: IpAddr,
    pub is_egress: bool,
    pub peer: IpAddr,
    pub protocol: &'static str,
    pub port: u16,
}

fn address(pod: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + pod as u32).into()
}

fn running_pod(number: usize) -> Value {
    let group = number % POLICIES;
    let (namespace, app) = match number < LOCAL_PODS {
        true => ("shop".to_owned(), format!("server-{group}")),
        false => (format!("team-{group}"), format!("client-{group}")),
    };
    let container =
        json!({"name": "app", "image": "app", "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}]});
    let more = json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"nodeName": format!("node-{}", number / LOCAL_PODS), "containers": [container]},
        "status": {"phase": "Running", "podIP": address(number), "podIPs": [{"ip": address(number)}]},
    });
    with(pod(&namespace, &format!("pod-{number}")), more)
}

fn policy_spec(layout: Layout, number: usize) -> Value {
    let everyone = json!({"namespaceSelector": {}});
    let client = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": format!("client-{number}")}}});
    let outside = json!({"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.128/26"]}});
    let rule = |side: &str, peer: &Value, protocol: &str, port: Value| json!({side: [peer], "ports": [{"protocol": protocol, "port": port}]});
    let from_everyone = rule("from", &everyone, "TCP", json!("http"));
    let from_client = rule("from", &client, "TCP", json!(5432));
    let to_everyone = rule("to", &everyone, "UDP", json!(53));
    let to_client = rule("to", &client, "TCP", json!(9000));
    let spec = match layout {
        Layout::Spread => json!({
            "podSelector": {"matchLabels": {"app": format!("server-{number}")}},
            "ingress": [from_everyone, from_client, rule("from", &outside, "TCP", json!(443))],
            "egress": [to_everyone, to_client],
        }),
        Layout::Stacked if number == 0 => json!({"ingress": [from_everyone], "egress": [to_everyone]}),
        Layout::Stacked => json!({"ingress": [from_client], "egress": [to_client]}),
    };
    with(spec, json!({"policyTypes": ["Ingress", "Egress"]}))
}

pub fn objects(layout: Layout) -> Value {
    let mut items = vec![namespace("shop")];
    for number in 0..POLICIES {
        items.push(namespace(&format!("team-{number}")));
        items.push(with(policy("shop", &format!("policy-{number}")), json!({"spec": policy_spec(layout, number)})));
    }
    items.extend((0..PODS).map(running_pod));
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// No peer is on the node, so the verdict of the local end is that of the whole flow.
pub fn packets() -> Vec<Packet> {
    let mut random = fastrand::Rng::with_seed(1);
    let packet = |_| {
        let is_outside = random.u8(..5) == 0;
        let peer = if is_outside { [192, 0, 2, random.u8(..)].into() } else { address(random.usize(LOCAL_PODS..PODS)) };
        let (protocol, port) = PORTS[random.usize(..PORTS.len())];
        Packet { local: address(random.usize(..LOCAL_PODS)), is_egress: random.bool(), peer, protocol, port }
    };
    (0..PACKETS).map(packet).collect()
}
