//! Tests `ksr impact` and `ksr reach -f`.

use harness::objects::{cluster_policy, namespace, namespaced, node, policy, with};
use harness::{Launch, Ran};
use serde_json::{Value, json};

use crate::support::*;

const APP: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 3
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: db, image: db, ports: [{name: main, containerPort: 5432}]}]}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec: {jobTemplate: {spec: {template: {spec: {containers: [{name: report, image: report}]}}}}}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec: {clusterIP: 10.96.0.9, ports: [{port: 5432}]}
";

async fn ask(launch: Launch, change: &Value, line: &str, code: i32) -> Ran {
    let launch = launch.file("app.yaml", APP).file("change.json", change.to_string());
    let ran = launch.args(&line.split(' ').collect::<Vec<_>>()).run().await;
    println!("$ ksr {line}\n{}{}", ran.stdout, ran.stderr);
    assert_eq!(ran.code, code, "the exit code of `ksr {line}`");
    ran
}

fn only_web() -> Value {
    db_policy(json!({"ingress": [{"from": [{"podSelector": app("web")}], "ports": [{"port": "main"}]}]}))
}

#[tokio::test]
async fn files_need_no_server_and_workloads_count_as_pods() {
    let offline = async |change: &Value, line: &str, code| {
        ask(Launch::new(KSR), change, &format!("{line} --from app.yaml -f change.json"), code).await
    };
    let expected = "\
CHANGE   FROM                        TO        PORTS
closes   default/report, 0.0.0.0/0   shop/db   SCTP all; TCP all; UDP all
closes   shop/web, shop/web.2        shop/db   SCTP all; TCP 1-5431,5433-65535; UDP all
";
    let ran = offline(&only_web(), "impact", 1).await;
    assert_eq!((&*ran.stdout, &*ran.stderr), (expected, ""));
    offline(&only_web(), "reach shop/web shop/db 5432", 0).await;
    let denied = offline(&only_web(), "reach default/report shop/db 5432", 1).await.stdout;
    assert!(denied.ends_with("the peer is wrong: it may use no port, unlike shop/web (TCP 5432)\n"));
    assert!(offline(&only_web(), "reach shop/web 10.96.0.9", 2).await.stderr.contains("leads to the service shop/db"));
    assert!(offline(&only_web(), "impact --delete", 0).await.stderr.contains("there is no NetworkPolicy shop/db"));
    offline(&db_policy(json!({"ingress": [{}]})), "impact", 0).await;
    let emptied = offline(&namespace("shop"), "impact --delete", 1).await.stdout;
    assert!(emptied.contains("closes   shop/*") && !emptied.contains("opens"));

    // The replicas of one workload can lose each other.
    let web = json!({"pods": {"namespaceSelector": {}, "podSelector": app("web")}});
    let apart = json!({"tier": "Admin", "priority": 0, "subject": web, "egress": [{"action": "Deny", "to": [web]}]});
    let ran = offline(&cluster_policy("apart", apart.clone()), "impact -o json", 1).await;
    assert!(ran.stderr.contains("firewall.cluster-policies"));
    let all = json!({"SCTP": [[1, 65535]], "TCP": [[1, 65535]], "UDP": [[1, 65535]]});
    let change = json!({"family": "IPv4", "from": [0], "to": [0], "opens": {}, "closes": all});
    assert_eq!(
        ran.json(),
        json!({"groups": [{"pods": ["shop/web", "shop/web.2"], "blocks": []}], "changes": [change]})
    );
    let misspelt = cluster_policy("apart", with(apart, json!({"subject": {"pods": {"podSelector": {"app": "web"}}}})));
    let refusal = offline(&misspelt, "impact", 2).await.stderr;
    assert!(refusal.contains("change.json") && refusal.contains("spec.subject.pods.podSelector"));
}

#[tokio::test]
async fn a_file_that_would_give_a_false_all_clear_is_refused_or_warned_of() {
    let deny = policy("shop", "deny");
    let with_version = |version| with(deny.clone(), json!({"apiVersion": version}));
    let template = json!({"spec": {"template": {"metadata": {"label": {"app": "web"}}, "spec": {"containers": []}}}});
    let to_ipv6 = json!({"spec": {"policyTypes": ["Egress"], "egress": [{"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "fd00::/8"}}]}]}});
    for (change, flags, code, says) in [
        (with_version("v1"), "--from app.yaml -f change.json", 2, "write networking.k8s.io/v1"),
        (with_version("extensions/v1beta1"), "--from app.yaml -f change.json", 2, "write networking.k8s.io/v1"),
        (
            with_version("example.com/v1"),
            "--from app.yaml -f change.json",
            0,
            "ignores each NetworkPolicy of example.com",
        ),
        (policy("shpo", "deny"), "--from app.yaml -f change.json", 0, "the namespace shpo has no pods"),
        (deny.clone(), "--from change.json -f change.json", 2, "no pod and no workload"),
        (deny.clone(), "--from - -f -", 2, "only once"),
        (
            namespaced("apps/v1", "Deployment", "shop", "web", template),
            "--from app.yaml -f change.json",
            2,
            "metadata.label: unknown",
        ),
        (with(deny.clone(), to_ipv6), "--from app.yaml -f change.json", 1, "::/0 except fd00::/8"),
    ] {
        let ran = ask(Launch::new(KSR), &change, &format!("impact {flags}"), code).await;
        assert!(ran.stderr.contains(says) || ran.stdout.contains(says), "{says}");
    }
}

#[tokio::test]
async fn a_change_to_a_workload_or_a_node_applies_to_what_a_dump_has() {
    let web = |label: &str, replicas: u32| {
        let spec = json!({"containers": [{"name": "app", "image": "app"}]});
        let template = json!({"metadata": {"labels": {"app": label}}, "spec": spec});
        namespaced(
            "apps/v1",
            "Deployment",
            "shop",
            "web",
            json!({"spec": {"replicas": replicas, "template": template}}),
        )
    };
    let owner =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d", "uid": "1", "controller": true}]);
    let metadata = json!({"labels": {"app": "web", "pod-template-hash": "5d"}, "ownerReferences": owner});
    let no_nodes = json!({"tier": "Admin", "priority": 0, "subject": {"namespaces": {}}, "egress": [{"action": "Deny", "to": [{"nodes": {}}]}]});
    let common = [
        web("web", 2),
        only_web(),
        running("shop/db", "n1", &["10.1.0.1"], 5432),
        with(node("n1"), json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}})),
        cluster_policy("no-nodes", no_nodes),
    ];
    let real_pod = with(running("shop/web-5d-x", "n1", &["10.1.0.2"], 80), json!({"metadata": metadata}));
    for (pods, names) in [(vec![real_pod], "shop/web-5d-x"), (Vec::new(), "shop/web, shop/web.2")] {
        let dump = json!({"apiVersion": "v1", "kind": "List", "items": ([&common[..], &pods].concat())}).to_string();
        let impact = async |change: Value, flag: &str, code| {
            let launch = Launch::new(KSR).file("dump.json", &dump);
            ask(launch, &change, &format!("impact --from dump.json -f change.json{flag}"), code).await.stdout
        };
        impact(web("web", 2), "", 0).await;
        impact(node("n1"), "", 0).await;
        assert!(impact(web("other", 1), "", 1).await.ends_with(&format!("\ncloses   {names}   shop/db   TCP 5432\n")));
        assert!(impact(web("web", 1), " --delete", 1).await.contains(names));
    }
}

#[tokio::test]
async fn the_cluster_is_read_and_nothing_is_written() {
    let world = shop().await;
    let revisions = async || [world.store.revision().await as usize, world.store.count("/").await];
    let before = revisions().await;
    let from_cache =
        db_policy(json!({"ingress": [{"from": [{"podSelector": app("cache")}], "ports": [{"port": 5432}]}]}));
    let expected = "\
CHANGE   FROM         TO        PORTS      FAMILY
opens    shop/cache   shop/db   TCP 5432   IPv4
closes   shop/web     shop/db   TCP 5432   IPv4,IPv6
";
    assert_eq!(ask(world.ksr(), &from_cache, "impact -f change.json", 1).await.stdout, expected);
    ask(world.ksr(), &from_cache, "reach shop/cache shop/db 5432 -f change.json", 0).await;
    ask(world.ksr(), &from_cache, "reach shop/web shop/db 5432 -f change.json", 1).await;
    ask(world.ksr(), &from_cache, "reach shop/web shop/db 22 -f change.json --delete", 0).await;
    ask(world.ksr(), &only_web(), "impact -f change.json", 0).await;
    assert!(
        ask(world.ksr(), &only_web(), "impact -f app.yaml", 0).await.stderr.contains("workloads of -f are left out")
    );

    // A pod that is running keeps its addresses.
    let relabelled = with(harness::objects::pod("shop", "cache"), json!({"metadata": {"labels": {"app": "web"}}}));
    ask(world.ksr(), &relabelled, "reach 10.2.0.2 shop/db 5432 -f change.json", 0).await;
    assert_eq!(revisions().await, before);
    ask(world.ksr(), &only_web(), "impact -f change.json --delete", 1).await;
}
