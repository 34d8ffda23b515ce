//! Generates seeded random services and their slices.

use fastrand::Rng;
use harness::objects::{endpoint_slice, service, with};
use serde_json::{Value, json};

pub const NODE: &str = "here";
const PORTS: [(&str, &str); 4] = [("http", "TCP"), ("dns", "UDP"), ("admin", "TCP"), ("signal", "SCTP")];

fn pick<T: Clone>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())].clone()
}

fn rarely(random: &mut Rng) -> bool {
    random.u8(..15) == 0
}

fn hiding_labels(random: &mut Rng) -> Value {
    let label = pick(random, &["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"]);
    if rarely(random) { json!({label: "other"}) } else { json!({}) }
}

/// The service's external addresses contain `number`, so no two services share an address.
pub fn random_service(random: &mut Rng, number: u8) -> Value {
    let ports: Vec<_> = (0..random.usize(1..=PORTS.len()))
        .map(|index| json!({"name": PORTS[index].0, "protocol": PORTS[index].1, "port": 80 + index}))
        .collect();
    let kind = pick(random, &["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]);
    let mut spec = json!({
        "type": kind, "ports": ports,
        "ipFamilyPolicy": pick(random, &["SingleStack", "RequireDualStack"]), "ipFamilies": [pick(random, &["IPv4", "IPv6"])],
        "internalTrafficPolicy": pick(random, &["Cluster", "Cluster", "Local"]),
    });
    let has_external_ips = random.u8(..3) == 0;
    if has_external_ips {
        spec["externalIPs"] = json!([format!("198.51.100.{number}"), format!("2001:db8:1::1:{number}")]);
    }
    if has_external_ips || kind != "ClusterIP" {
        spec["externalTrafficPolicy"] = pick(random, &["Cluster", "Local"]).into();
    } else if rarely(random) {
        spec["clusterIP"] = "None".into();
    } else if rarely(random) {
        spec = json!({"type": "ExternalName", "externalName": "example.com", "ports": ports});
    }
    if random.u8(..5) == 0 && spec["type"] == kind {
        spec["sessionAffinity"] = "ClientIP".into();
        spec["sessionAffinityConfig"] = json!({"clientIP": {"timeoutSeconds": random.u32(1..5000)}});
    }
    let mut status = Value::Null;
    if kind == "LoadBalancer" {
        spec["allocateLoadBalancerNodePorts"] = (random.u8(..4) > 0).into();
        let ranges = [
            &[][..],
            &["172.16.0.0/12"],
            &["172.16.0.0/12", "100.64.0.0/10", "fd01::/32"],
            &["0.0.0.0/0", "172.16.0.0/12"],
        ];
        spec["loadBalancerSourceRanges"] = json!(pick(random, &ranges));
        let mut entrance = |ip: String| json!({"ip": ip, "ipMode": pick(random, &["VIP", "VIP", "Proxy"])});
        let four = entrance(format!("203.0.113.{number}"));
        let six = entrance(format!("2001:db8:2::1:{number}"));
        status = json!({"loadBalancer": {"ingress": [four, six, {"hostname": "lb.example.com"}]}});
    }
    let more = json!({"metadata": {"labels": hiding_labels(random)}, "spec": spec, "status": status});
    with(service("default", &format!("s{number}")), more)
}

#[derive(Clone, Copy)]
enum Hints {
    None,
    Zones,
    NodesAndZones,
}

fn random_endpoint(random: &mut Rng, address: &str, hints: Hints, readiness: u8) -> Value {
    let mut flag = |chance: u8| if random.u8(..8) == 0 { Value::Null } else { (random.u8(..4) < chance).into() };
    let conditions = json!({"ready": flag(readiness), "serving": flag(3), "terminating": flag(2)});
    let mut endpoint = json!({"addresses": [address], "conditions": conditions});
    endpoint["nodeName"] = pick(random, &[json!(NODE), json!("there"), json!("there"), Value::Null]);
    let mut hint = |names: &[&str]| if rarely(random) { json!([]) } else { json!([{"name": pick(random, names)}]) };
    endpoint["hints"] = match hints {
        Hints::None => Value::Null,
        Hints::Zones => json!({"forZones": hint(&["a", "b"])}),
        Hints::NodesAndZones => json!({"forZones": hint(&["a", "b"]), "forNodes": hint(&[NODE, "there", "yonder"])}),
    };
    endpoint
}

/// Of two entries for one address, kube-proxy 1.34 prefers a local one, and later versions one that is not
/// terminating. This makes an entry that wins or loses under both rules.
fn wins_or_loses(wins: bool) -> Value {
    json!({"nodeName": if wins { NODE } else { "there" }, "conditions": {"terminating": !wins}})
}

/// The slices always have the same names for the same `number`.
pub fn random_slices(random: &mut Rng, number: u8) -> Vec<Value> {
    let hints = pick(random, &[Hints::None, Hints::Zones, Hints::NodesAndZones]);
    let readiness = random.u8(..=4);
    let mut slices = Vec::new();
    for (family, stem) in [("IPv4", format!("10.1.{number}.")), ("IPv6", format!("fd00:1::1:{number}:"))] {
        let endpoint = |random: &mut Rng, last: u8| random_endpoint(random, &format!("{stem}{last}"), hints, readiness);
        let mut first: Vec<_> = (1..random.u8(1..5)).map(|last| endpoint(random, last)).collect();
        let mut second: Vec<Value> = Vec::new();
        for _ in 0..random.u8(..4) {
            let last = random.u8(10..13);
            let next = endpoint(random, last);
            let is_repeat = second.iter().any(|earlier| earlier["addresses"] == next["addresses"]);
            second.push(if is_repeat { with(next, wins_or_loses(random.bool())) } else { next });
        }
        // kube-proxy reads slices in any order. An endpoint that is repeated in another slice must therefore be an
        // exact copy, or one of the two must clearly lose.
        if let Some(again) = first.first_mut().filter(|_| random.bool()) {
            if random.bool() {
                *again = with(again.clone(), wins_or_loses(false));
                second.push(with(endpoint(random, 1), wins_or_loses(true)));
            } else {
                second.push(again.clone());
            }
        }
        for (index, endpoints) in [first, second].into_iter().enumerate() {
            let mut ports = Vec::new();
            for (name, protocol) in PORTS {
                let number = if rarely(random) { Value::Null } else { pick(random, &[8080, 8080, 9090]).into() };
                ports.push(
                    json!({"name": name, "protocol": if rarely(random) { "UDP" } else { protocol }, "port": number}),
                );
            }
            let labels = with(hiding_labels(random), json!({"kubernetes.io/service-name": format!("s{number}")}));
            let more =
                json!({"metadata": {"labels": labels}, "addressType": family, "ports": ports, "endpoints": endpoints});
            slices.push(with(endpoint_slice("default", &format!("s{number}-{}-{index}", family.to_lowercase())), more));
        }
    }
    slices
}
