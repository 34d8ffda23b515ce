//! The example agent programs nftables, and real packets pass or not as the policies say.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures_util::future::join_all;
use harness::objects::{cluster_policy, node, pod, policy, policy_definition, with};
use harness::{Process, World, eventually, eventually_eq, free_port};
use serde_json::{Value, json};

use crate::host::{Host, PORTS};
use crate::network::{assert_is_own_namespace, run};

/// The first three are pods. `unknown` is on a pod's interface, but Kubernetes does not know it.
const NAMES: [&str; 5] = ["db", "web", "cache", "unknown", "outside"];

/// A flow is the source, the destination, whether it is IPv6, the protocol and the port.
type Flow = (&'static str, &'static str, bool, &'static str, u16);

fn flows() -> Vec<Flow> {
    let mut flows = Vec::new();
    for (from, to) in NAMES.iter().flat_map(|from| NAMES.map(|to| (*from, to))).filter(|(from, to)| from != to) {
        for (is_six, protocol) in [(false, "TCP"), (false, "UDP"), (true, "TCP"), (true, "UDP")] {
            flows.extend(PORTS.map(|port| (from, to, is_six, protocol, port)));
        }
    }
    flows
}

async fn until_packets_pass_as(hosts: &[Host], what: &str, is_allowed: impl Fn(Flow) -> bool) {
    let host = |name| &hosts[NAMES.iter().position(|each| *each == name).unwrap()];
    let try_flow = async |flow @ (from, to, is_six, protocol, port): Flow| {
        let passes = host(from).reaches(protocol, SocketAddr::new(host(to).addresses[usize::from(is_six)], port)).await;
        (passes != is_allowed(flow)).then_some((flow, passes))
    };
    let wrong =
        async || join_all(flows().into_iter().map(try_flow)).await.into_iter().flatten().collect::<BTreeSet<_>>();
    eventually_eq(what, wrong, BTreeSet::new()).await;
    println!(
        "{what}: {} of {} flows pass",
        flows().into_iter().filter(|flow| is_allowed(*flow)).count(),
        flows().len()
    );
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn start_agent(etcd: &str, interfaces: &str) -> Process {
    let program = Path::new(crate::KSR).with_file_name("examples/firewall");
    Process::spawn(Command::new(program).args([etcd, "n1", interfaces]))
}

#[tokio::test]
async fn the_agent_refuses_pods_on_a_bridge() {
    assert_is_own_namespace();
    run("ip link add switch0 type bridge; ip link add bridged0 master switch0 type veth peer name inside0");
    for interfaces in ["bridged", "switch"] {
        let agent = start_agent(&format!("127.0.0.1:{}", free_port()), interfaces);
        eventually("it exits", async || agent.has_exited()).await;
        assert!(agent.log().contains("bridged0 is on the bridge switch0"), "{}", agent.log());
    }
}

#[tokio::test]
async fn packets_pass_as_the_policies_say() {
    assert_is_own_namespace();
    run("echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    let world = World::start(crate::KSR).await;
    let mut hosts = Vec::new();
    for (number, name) in (1..).zip(NAMES) {
        hosts.push(
            Host::start(&if name == "outside" { "uplink".to_owned() } else { format!("pod{number}") }, number).await,
        );
    }
    until_packets_pass_as(&hosts, "with no agent", |_| true).await;
    let _agent = start_agent(&world.etcd.endpoint(), "pod");
    until_packets_pass_as(&hosts, "before any pod is known", |_| false).await;

    world.kube.define(&policy_definition("ClusterNetworkPolicy", &["v1alpha2"])).await;
    let launch = world.ksr().config("firewall: {cluster-policies: true}");
    let _ksr = launch.args(&["--schema", "v1", "--resources", "firewall"]).ready().await;
    for (name, host) in NAMES[..3].iter().zip(&hosts) {
        let port = json!({"name": "main", "containerPort": if *name == "db" { 80 } else { 81 }});
        let more = json!({
            "metadata": {"labels": {"app": name}},
            "spec": {"nodeName": "n1", "containers": [{"name": "app", "image": "app", "ports": [port]}]},
            "status": {"podIP": host.addresses[0], "podIPs": host.addresses.map(|ip| json!({"ip": ip}))},
        });
        world.kube.create(&with(pod("default", name), more)).await;
    }
    let are_known = |(from, to, ..): Flow| from != "unknown" && to != "unknown";
    until_packets_pass_as(&hosts, "with no policy", are_known).await;

    let block = json!({"ipBlock": {"cidr": "10.50.0.0/16", "except": ["10.50.2.0/24"]}});
    let ingress = json!([
        {"from": [{"podSelector": app("web")}], "ports": [{"port": "main"}]},
        {"from": [block], "ports": [{"protocol": "UDP", "port": 81, "endPort": 90}]},
    ]);
    let egress = json!([{"ports": [{"port": "main"}]}, {"to": [{"ipBlock": {"cidr": "fd00:50:5::/48"}}]}]);
    for (name, spec) in
        [("db", json!({"ingress": ingress})), ("web", json!({"policyTypes": ["Egress"], "egress": egress}))]
    {
        world
            .kube
            .create(&with(policy("default", name), json!({"spec": with(spec, json!({"podSelector": app(name)}))})))
            .await;
    }
    let with_web_label_on = |labelled: &'static str| {
        move |flow @ (from, to, is_six, protocol, port): Flow| {
            let is_main = protocol == "TCP" && to != "outside" && port == if to == "db" { 80 } else { 81 };
            let may_leave = from != labelled || is_main || (to == "outside" && is_six);
            let may_enter =
                (from == labelled && is_main) || (from != "web" && !is_six && (protocol, port) == ("UDP", 81));
            are_known(flow) && may_leave && (to != "db" || may_enter)
        }
    };
    until_packets_pass_as(&hosts, "with two policies", with_web_label_on("web")).await;
    // A pod needs egress to reach its node, and the node needs nothing to reach the pod.
    let _on_node = TcpListener::bind("10.50.2.1:81").unwrap();
    let node = "10.50.2.1:81".parse().unwrap();
    let db = SocketAddr::new(hosts[0].addresses[0], 81);
    assert!(!hosts[1].reaches("TCP", node).await);
    eventually("an open pod reaches its node", async || hosts[2].reaches("TCP", node).await).await;
    TcpStream::connect_timeout(&db, Duration::from_secs(30)).unwrap();

    let before = rules_for_the_database();
    world.kube.label(&pod("default", "web"), "app", "retired").await;
    world.kube.label(&pod("default", "cache"), "app", "web").await;
    until_packets_pass_as(&hosts, "after the label has moved", with_web_label_on("cache")).await;
    // nftables gives a new handle to a rule that is written again. Only the members of the database's set have changed.
    assert_eq!(rules_for_the_database(), before);

    for name in ["db", "web"] {
        world.kube.delete(&policy("default", name)).await;
    }
    obeys_the_tiers(&world, &hosts).await;
    world.kube.delete(&pod("default", "web")).await;
    let is_left = |(from, to, ..): Flow| ![from, to].contains(&"web") && ![from, to].contains(&"unknown");
    for name in ["admin", "baseline"] {
        world.kube.delete(&cluster_policy(name, json!({}))).await;
    }
    until_packets_pass_as(&hosts, "after a pod and the policies have gone", is_left).await;
    assert!(!run("nft list table inet ksr").contains("peers_"));
}

fn rules_for_the_database() -> Vec<String> {
    let table = run("nft --handle list table inet ksr");
    let rules = Vec::from_iter(table.lines().filter(|line| line.contains("saddr @peers_")).map(str::to_owned));
    assert!(!rules.is_empty(), "{table}");
    rules
}

/// The pod `cache` now has the label `web`, and the pod `web` has the label `retired`.
async fn obeys_the_tiers(world: &World, hosts: &[Host]) {
    let pods = |name| json!({"pods": {"namespaceSelector": {}, "podSelector": app(name)}});
    let everyone = json!({"namespaces": {}});
    let port = |protocol: &str, number| json!([{protocol: {"destinationPort": {"number": number}}}]);
    let admin = json!({
        "tier": "Admin", "priority": 1, "subject": everyone,
        "ingress": [
            {"action": "Pass", "from": [pods("retired")], "protocols": port("tcp", 80)},
            {"action": "Accept", "from": [pods("db")], "protocols": port("udp", 80)},
            {"action": "Deny", "from": [pods("retired")]},
        ],
        "egress": [{"action": "Deny", "to": [{"nodes": {}}], "protocols": port("tcp", 81)}],
    });
    let baseline = json!({"tier": "Baseline", "priority": 1, "subject": everyone, "ingress": [{"action": "Deny", "from": [everyone]}]});
    for object in [
        with(node("n1"), json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.50.2.1"}]}})),
        with(policy("default", "allow-all"), json!({"spec": {"podSelector": app("db"), "ingress": [{}]}})),
        cluster_policy("admin", admin),
        cluster_policy("baseline", baseline),
    ] {
        world.kube.create(&object).await;
    }
    let is_allowed = |(from, to, _, protocol, port): Flow| match (from, to, protocol, port) {
        ("unknown", ..) | (_, "unknown", ..) => false,
        ("outside", ..) | (_, "outside", ..) | ("db", _, "UDP", 80) => true,
        ("web", ..) => (to, protocol, port) == ("db", "TCP", 80),
        _ => to == "db",
    };
    until_packets_pass_as(hosts, "with an Admin and a Baseline policy", is_allowed).await;
    let _on_node = TcpListener::bind("10.50.2.1:80").unwrap();
    assert!(!hosts[1].reaches("TCP", "10.50.2.1:81".parse().unwrap()).await);
    eventually("another port of the node is open", async || {
        hosts[1].reaches("TCP", "10.50.2.1:80".parse().unwrap()).await
    })
    .await;
}
