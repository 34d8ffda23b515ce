//! Defines what a careless tenant creates, for the step `tenants`.

use std::net::Ipv6Addr;
use std::ops::Range;

use harness::objects::{namespace, namespaced, pod, policy, with};
use serde_json::{Value, json};

pub const HOSTILE: &str = "hostile";
/// The victim's pods and the hostile pods are all on this node.
pub const NODE: &str = "shared-node";
pub const CONFIG: &str = r#"
schemas: [v1]
resources: {firewall: true, namespaces: false, nodes: false, pods: false, services: false, endpointslices: false, networkpolicies: false, servicecidrs: false}
custom:
  - name: flags
    resource: configmaps
    prefix: /flags/
    label-selector: flags
    entries: 'object.?data.orValue({}).map(field, {object.metadata.name + "/" + field: object.data[field]})'
  - name: costly
    resource: configmaps
    prefix: /costly/
    label-selector: costly
    filter: 'lists.range(int(object.?data.?rounds.orValue("0"))).all(a, lists.range(400).all(b, a + b >= 0))'
  - {name: plain, resource: configmaps, prefix: /plain/, label-selector: costly}
"#;
const FIREWALL: &str = "v1/firewall";

pub struct Input {
    pub name: String,
    /// The input is this many times its usual size.
    pub times: usize,
    pub objects: usize,
    /// This makes an object from `times` and the object's number.
    pub object: fn(usize, usize) -> Value,
    /// The first pod is then relabelled this often.
    pub relabels: usize,
    /// This reflector must report at least `refused` objects as over a limit.
    pub reflector: &'static str,
    pub refused: u64,
}

pub fn inputs() -> Vec<Input> {
    let mut inputs = Vec::new();
    for times in [1, 10] {
        let mut add = |name, objects, object, relabels, reflector, refused: usize| {
            let name = format!("{times} × {name}");
            inputs.push(Input { name, times, objects, object, relabels, reflector, refused: refused as u64 });
        };
        add("1,000 wide peers", 1, |times, _| admitting(0, everywhere(0..1000 * times, None)), 0, FIREWALL, 1);
        add("8,000 ports and 1,600 peers", times + 1, ports_then_peers, 0, FIREWALL, usize::from(times > 1));
        add("2 policies of 5,000 idle peers", 2 * times, |_, number| idle_peers(number), 0, FIREWALL, 2 * times);
        add("10 of those, and 1,000 relabels", 10 * times + 1, pod_then_idle_peers, 1000 * times, FIREWALL, 10 * times);
        add("10,000 holes over ten pods", 10 + times, pods_then_holes, 0, FIREWALL, times);
        add("300 costly ConfigMaps", 300 * times, |_, number| costly(number), 0, "custom/costly", 0);
        add("50 ConfigMaps of 120 KB", 50 * times, |_, number| flags(number), 0, "custom/flags", 50 * times - 5);
    }
    let name = "12 wide peers, which fit".to_owned();
    let object = |_, _| admitting(0, everywhere(0..12, None));
    inputs.push(Input { name, times: 1, objects: 1, object, relabels: 0, reflector: FIREWALL, refused: 0 });
    // This comes last, because only the namespace `HOSTILE` is emptied after each input.
    let name = "20 tenants, over both total limits".to_owned();
    let object = |_, number| many_tenants(number);
    inputs.push(Input { name, times: 1, objects: 60, object, relabels: 0, reflector: FIREWALL, refused: 29 });
    inputs
}

/// Each tenant has a namespace, a policy with as many wide peers as it may, and one that is almost as large as it may be.
fn many_tenants(number: usize) -> Value {
    let tenant = number / 3;
    let name = format!("tenant-{tenant}");
    let policy = match number % 3 {
        0 => return namespace(&name),
        1 => admitting(0, everywhere(12 * tenant..12 * tenant + 12, None)),
        _ => {
            let values: Vec<_> = (0..150_000).map(|value| format!("{value:x}")).collect();
            let selector = json!({"matchExpressions": [{"key": name, "operator": "In", "values": values}]});
            admitting(1, vec![json!({"namespaceSelector": {}, "podSelector": selector})])
        }
    };
    with(policy, json!({"metadata": {"namespace": name}}))
}

pub fn running(namespace: &str, name: &str, address: &str) -> Value {
    let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]});
    with(
        pod(namespace, name),
        json!({"metadata": {"labels": {"app": name}}, "spec": {"nodeName": NODE}, "status": status}),
    )
}

fn hostile_pod(number: usize) -> Value {
    running(HOSTILE, &format!("pod-{number}"), &format!("10.99.1.{number}"))
}

fn admitting(number: usize, peers: Vec<Value>) -> Value {
    with(policy(HOSTILE, &format!("policy-{number}")), json!({"spec": {"ingress": [{"from": peers}]}}))
}

/// Returns a different selector for each number. It matches the pods that lack the label `also`.
fn selector(number: usize, also: Option<&str>) -> Value {
    let keys = also.map(str::to_owned).into_iter().chain([format!("k{number}")]);
    json!({"matchExpressions": Vec::from_iter(keys.map(|key| json!({"key": key, "operator": "DoesNotExist"})))})
}

fn everywhere(numbers: Range<usize>, also: Option<&str>) -> Vec<Value> {
    numbers.map(|number| json!({"namespaceSelector": {}, "podSelector": selector(number, also)})).collect()
}

fn ports_then_peers(times: usize, number: usize) -> Value {
    if number == times {
        return admitting(0, (0..1600 * times).map(|each| json!({"podSelector": selector(each, None)})).collect());
    }
    let ports: Vec<_> = (1..=8000).map(|port| json!({"name": format!("port-{port}"), "containerPort": port})).collect();
    with(hostile_pod(number), json!({"spec": {"containers": [{"name": "app", "image": "app", "ports": ports}]}}))
}

/// Every pod has the label `app`, so these peers match nothing.
fn idle_peers(number: usize) -> Value {
    admitting(number, everywhere(5000 * number..5000 * (number + 1), Some("app")))
}

fn pod_then_idle_peers(_: usize, number: usize) -> Value {
    if number == 0 { hostile_pod(0) } else { idle_peers(number) }
}

fn pods_then_holes(_: usize, number: usize) -> Value {
    if number < 10 {
        return hostile_pod(number);
    }
    let mut random = fastrand::Rng::with_seed(number as u64);
    let holes: Vec<_> = (0..10_000).map(|_| format!("{}/128", Ipv6Addr::from_bits(random.u128(..)))).collect();
    admitting(number, vec![json!({"ipBlock": {"cidr": "::/0", "except": holes}})])
}

fn config_map(label: &str, number: usize, data: Value) -> Value {
    let more = json!({"metadata": {"labels": {label: ""}}, "data": data});
    namespaced("v1", "ConfigMap", HOSTILE, &format!("{label}-{number}"), more)
}

/// This many rounds are just within an object's budget of work.
fn costly(number: usize) -> Value {
    config_map("costly", number, json!({"rounds": "700"}))
}

fn flags(number: usize) -> Value {
    config_map("flags", number, (0..10_000).map(|field| (format!("f{field:05}"), "")).collect())
}
