//! Measures what 20 cluster-wide policies add to the firewall's cold sync, and how long `ksr impact` takes.

use std::time::Instant;

use harness::objects::{cluster_policy, policy, policy_definition};
use harness::{Launch, V1};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::firewall::sync_with;
use crate::objects::namespace_name;
use crate::outcome::Outcome;
use crate::report::{Figure, repeat};
use crate::trial::Program;

const CONFIG: &str = "firewall: {cluster-policies: true}";
const GUARDED_NAMESPACES: usize = 14;

fn namespace(number: usize) -> Value {
    json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": namespace_name(number)}}})
}

fn all_pods() -> Value {
    json!({"namespaces": {}})
}

fn port(protocol: &str, number: u16) -> Value {
    json!({protocol: {"destinationPort": {"number": number}}})
}

fn for_all_pods(name: &str, tier: &str, direction: &str, rule: Value) -> Value {
    cluster_policy(name, json!({"tier": tier, "priority": 10, "subject": all_pods(), direction: [rule]}))
}

/// Six policies select every pod. The others each close one namespace to all other pods.
fn policies() -> Vec<Value> {
    let control_plane = json!({"nodes": {"matchLabels": {"topology.kubernetes.io/zone": "zone-0"}}});
    let egress = |action, peer, ports: &[Value]| json!({"action": action, "to": [peer], "protocols": ports});
    let mut all = vec![
        for_all_pods(
            "monitoring",
            "Admin",
            "ingress",
            json!({"action": "Accept", "from": [namespace(0)], "protocols": [port("tcp", 9090)]}),
        ),
        for_all_pods("dns", "Admin", "egress", egress("Accept", namespace(1), &[port("udp", 53), port("tcp", 53)])),
        for_all_pods("reserved", "Admin", "egress", json!({"action": "Deny", "to": [{"networks": ["192.0.2.0/24"]}]})),
        for_all_pods("control-plane", "Admin", "egress", egress("Deny", control_plane, &[port("tcp", 2379)])),
        for_all_pods("default-deny", "Baseline", "ingress", json!({"action": "Deny", "from": [all_pods()]})),
        for_all_pods(
            "no-mail",
            "Baseline",
            "egress",
            egress("Deny", json!({"networks": ["0.0.0.0/0"]}), &[port("tcp", 25)]),
        ),
    ];
    for number in 2..2 + GUARDED_NAMESPACES {
        let ingress =
            json!([{"action": "Pass", "from": [namespace(number)]}, {"action": "Deny", "from": [all_pods()]}]);
        let spec = json!({"tier": "Admin", "priority": 20, "subject": namespace(number), "ingress": ingress});
        all.push(cluster_policy(&format!("guard-{number}"), spec));
    }
    all
}

pub async fn measure(cluster: &Cluster, program: &Program, runs: u32) -> Outcome<Vec<Figure>> {
    let kube = &cluster.api.admin;
    kube.define(&policy_definition("ClusterNetworkPolicy", &["v1alpha2"])).await;
    for policy in policies() {
        kube.create(&policy).await;
    }
    let cold_syncs = async |_| {
        let mut figures = Vec::new();
        for (name, config) in [("off", ""), ("on", CONFIG)] {
            let (ksr, target, took) = sync_with(program, &cluster.api, &["firewall"], config).await?;
            let label = |what| format!("Cluster-wide policies {name}: {what}");
            figures.push(Figure::seconds(label("cold sync"), took));
            figures.push(Figure::seconds(label("CPU"), ksr.cpu()));
            figures.push(Figure::mib(label("peak memory"), ksr.peak_mib()));
            figures.push(Figure::count(label("keys"), target.store.count(&format!("{V1}firewall/")).await));
        }
        Ok(figures)
    };
    let mut figures = repeat(runs, cold_syncs).await?;

    let deny_all = for_all_pods("lockdown", "Admin", "egress", json!({"action": "Deny", "to": [all_pods()]}));
    let impacts = async |_| {
        Ok(vec![
            impact(cluster, program, "one namespace's default deny", &[policy(&namespace_name(0), "deny")], &[])
                .await?,
            impact(cluster, program, "a denial of all traffic between pods", std::slice::from_ref(&deny_all), &[])
                .await?,
            impact(cluster, program, "deleting the 20 policies", &policies(), &["--delete"]).await?,
        ])
    };
    figures.extend(repeat(runs, impacts).await?);
    Ok(figures)
}

async fn impact(
    cluster: &Cluster,
    program: &Program,
    name: &str,
    objects: &[Value],
    flags: &[&str],
) -> Outcome<Figure> {
    let file = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let launch = Launch::new(&program.path).env("KSR_KUBECONFIG", cluster.api.kubeconfig()).config(CONFIG);
    let started = Instant::now();
    let ran = launch.file("change.json", file).args(&["impact", "-f", "change.json"]).args(flags).run().await;
    if ran.code != 1 {
        return Err(format!("`ksr impact` found no change for {name}: {}", ran.stderr));
    }
    Ok(Figure::seconds(format!("ksr impact, {name}"), started.elapsed()))
}
