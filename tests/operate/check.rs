//! Tests `ksr check`.

use harness::etcd_client::{ConnectOptions, Permission};
use harness::objects::{namespaced, with};
use harness::{Etcd, Tenant, eventually};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn passes_once_the_rules_that_it_prints_are_applied() {
    let tenant = Tenant::start(KSR).await;
    let name = &tenant.namespace;
    tenant.kube.create(&namespaced("v1", "ServiceAccount", name, "ksr", json!({}))).await;
    // These bindings refer to roles that are applied later.
    for (kind, role, metadata) in
        [("RoleBinding", "Role", json!({"namespace": name})), ("ClusterRoleBinding", "ClusterRole", json!({}))]
    {
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": with(metadata, json!({"name": name})),
            "roleRef": {"kind": role, "name": "ksr-missing"},
            "subjects": [{"kind": "ServiceAccount", "namespace": name, "name": "ksr"}],
        });
        tenant.kube.create(&binding).await;
    }
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": tenant.api.token(name, "ksr").await}), tenant.api.port);
    let launch = |nodes: bool| {
        tenant.ksr_with(&format!("{WITH_NOTES}resources: {{nodes: {nodes}}}")).env("KSR_KUBECONFIG", &kubeconfig)
    };
    let apply_until_it_passes = async |yaml: &str, nodes| {
        tenant.api.kubectl(&["apply", "--validate=false", "-f", "-"], yaml).unwrap();
        eventually("the check passes", async || launch(nodes).args(&["check"]).run().await.code == 0).await;
    };

    let table = run(launch(false), "check", 1).await.stdout;
    assert_row(&table, &format!("FAILED pods in {name} forbidden to list and watch; add the rule below"));
    let rules = &table[table.find("# ").unwrap()..];
    assert!(!rules.contains("ClusterRole"));
    apply_until_it_passes(rules, false).await;

    let report = run(launch(true), "check -o json", 1).await.json();
    let rules = report["missing_rbac"].as_str().unwrap();
    assert!(report["ok"] == false && rules.contains("ClusterRole") && !rules.contains("pods"), "{report}");
    apply_until_it_passes(rules, true).await;
    assert_eq!(tenant.store.revision().await, 1, "a check writes nothing");
    sync_once(launch(true)).await;
}

#[tokio::test]
async fn names_the_etcd_permissions_that_are_missing() {
    let mut tenant = Tenant::with_etcd(KSR, Etcd::started(&["--bcrypt-cost=4"])).await;
    let mut root = tenant.store.0.clone();
    for name in ["root", "ksr"] {
        root.user_add(name, "password", None).await.unwrap();
        root.role_add(name).await.unwrap();
        root.user_grant_role(name, name).await.unwrap();
    }
    root.auth_enable().await.unwrap();
    tenant.etcd.options = ConnectOptions::new().with_user("root", "password");
    let grant = async |permission: Permission| {
        tenant.etcd.store().await.0.role_grant_permission("ksr", permission.with_prefix()).await.unwrap();
    };
    let launch = |password| tenant.ksr_with(WITH_NOTES).env("KSR_ETCD_USER", "ksr").env("KSR_ETCD_PASSWORD", password);

    assert_has(&run(launch("wrong"), "check", 1).await.stdout, "check the etcd user and password");
    assert_has(&run(launch("password"), "check", 1).await.stdout, "these prefixes: /ksr/v1/default/ /notes/");

    grant(Permission::read_write("/ksr/v1/default/")).await;
    grant(Permission::read("/notes/")).await;
    let table = run(launch("password"), "check", 1).await.stdout;
    assert_row(&table, "ok /ksr/v1/default/ can read and write");
    assert_has(&table, "grant-permission ROLE --prefix=true readwrite /notes/");

    grant(Permission::read_write("/notes/")).await;
    run(launch("password"), "check", 0).await;
    sync_once(launch("password")).await;
}

#[tokio::test]
async fn reports_both_servers_when_neither_answers() {
    let tenant = Tenant::start(KSR).await;
    let report = run(without_etcd(without_cluster(&tenant)), "check -o json", 1).await.json();
    assert_eq!(column(&report["checks"], "check"), json!(["settings", "API server", "etcd"]));
    assert_eq!(column(&report["checks"], "result"), json!(["ok", "failed", "failed"]));
}

#[tokio::test]
async fn a_missing_definition_passes_and_a_foreign_prefix_does_not() {
    let tenant = Tenant::start(KSR).await;
    let launch = || tenant.ksr_with("schemas: []\ncustom: [{name: w, resource: widgets.example.com, prefix: /w/}]");
    let table = rows(&run(launch(), "check", 0).await.stdout).join("\n");
    assert_has(&table, &format!("waiting widgets.example.com in {} not served", tenant.namespace));
    tenant.store.put("/w/theirs", "x").await;
    assert_has(&run(launch(), "check", 1).await.stdout, "adopt: true");
    assert_eq!(tenant.store.keys("/w/").await, ["theirs"]);
}

#[tokio::test]
async fn names_the_rule_that_a_missing_definition_will_need() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&namespaced("v1", "ServiceAccount", &tenant.namespace, "ksr", json!({}))).await;
    let user = json!({"token": tenant.api.token(&tenant.namespace, "ksr").await});
    let launch = tenant.ksr_with("schemas: []\ncustom: [{name: w, resource: widgets.example.com, prefix: /w/}]");
    let launch = launch.env("KSR_KUBECONFIG", tenant.api.kubeconfig_for(user, tenant.api.port));
    assert_has(&run(launch, "check", 1).await.stdout, r#"resources: ["widgets"]"#);
}
