//! Tests an API server that fails or refuses requests.

use futures_util::future::join_all;
use harness::objects::{namespaced, pod, policy, service, with};
use harness::{Launch, Relay, Tenant, World, eventually, eventually_eq};
use serde_json::json;

use crate::{KSR, PODS, Pods, key, steps};

pub fn through(launch: Launch, tenant: &Tenant, relay: &Relay) -> Launch {
    launch.env("KSR_KUBECONFIG", tenant.api.kubeconfig_for(json!({"token": tenant.kube.token}), relay.port))
}

#[tokio::test]
async fn nothing_is_deleted_while_it_is_down_at_start() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("live").await;
    tenant.store.put(&tenant.key("live"), "{}").await;
    tenant.store.put(&tenant.key("stale"), "{}").await;
    let relay = Relay::to(tenant.api.port).await;
    relay.cut();
    let ksr = through(tenant.ksr(), &tenant, &relay).args(&["--resync-period", "100ms"]).spawn();
    ksr.wait_for_log(&format!("cannot reach the API server at https://{}", relay.endpoint())).await;
    eventually("it has resynced", async || ksr.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await > 2.0)
        .await;
    assert_eq!((tenant.store.count(PODS).await, ksr.metric("ksr_api_server_up").await), (2, 0.0));

    relay.repair();
    tenant.holds_exactly(&["live"]).await;
    tenant.arrives("live", 0).await;
}

#[tokio::test]
async fn nothing_is_deleted_until_a_list_completes() {
    let tenant = Tenant::start(KSR).await;
    for name in ["a", "b", "c", "z"] {
        tenant.add_padded(name, 60_000).await;
    }
    tenant.store.put(&tenant.key("z"), "{}").await;
    tenant.store.put(&tenant.key("stale"), "{}").await;
    let relay = Relay::to(tenant.api.port).await;
    relay.cut_each_after(150_000);
    let ksr = through(tenant.ksr(), &tenant, &relay).args(&["--resources", "pods"]).spawn();
    tenant.arrives("a", 0).await;
    eventually("lists keep failing", async || {
        ksr.metric("ksr_errors_total{reflector=\"contiv/pods\",stage=\"source\"}").await > 2.0
    })
    .await;
    assert!(tenant.store.get(&tenant.key("stale")).await.is_some());

    relay.repair();
    tenant.holds_exactly(&["a", "b", "c", "z"]).await;
    assert_eq!(steps(&tenant.store, &tenant.key("z")).await, ["junk", "0"]);
}

/// ksr is paused through each restart, so it sees only a broken watch and tries to resume it.
#[tokio::test]
async fn an_expired_version_or_a_restored_server_leads_to_a_new_list() {
    let mut world = World::start(KSR).await;
    for name in ["kept", "deleted"] {
        world.kube.create(&pod("default", name)).await;
    }
    let ksr = world.ksr().args(&["--resources", "pods"]).ready().await;
    let backup = world.api.storage.back_up();
    let pods = async || world.store.keys(PODS).await;

    ksr.pause();
    world.api.stop();
    world.api.storage.store().await.delete("/registry/pods/default/deleted").await;
    world.api.start().await;
    ksr.resume();
    eventually_eq("the missed delete is made", pods, ["kept/namespace/default"]).await;

    // The revision moves so far ahead that the restored server does not catch up by itself.
    let storage = world.api.storage.store().await;
    for _ in 0..150 {
        storage.put("/elsewhere", "").await;
    }
    world.api.new_client().create(&pod("default", "later")).await;
    world.store.wait_for(&key("pod", "default", "later")).await;
    ksr.pause();
    world.api.stop();
    world.api.storage.restore(&backup);
    world.api.storage.start().await;
    world.api.start().await;
    ksr.resume();
    eventually_eq("the store goes back with it", pods, ["deleted/namespace/default", "kept/namespace/default"]).await;
    ksr.wait_for_log("gone back to an earlier state").await;
}

#[tokio::test]
async fn a_silent_watch_is_replaced() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let relay = Relay::to(tenant.api.port).await;
    let _ksr = through(tenant.ksr(), &tenant, &relay).ready().await;
    relay.silence();
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;
}

#[tokio::test]
async fn a_server_that_goes_silent_during_a_list_is_found_by_the_pings() {
    let tenant = Tenant::start(KSR).await;
    for name in ["a", "z"] {
        tenant.add_padded(name, 100_000).await;
    }
    let relay = Relay::to(tenant.api.port).await;
    relay.stall_each_after(Some(150_000));
    let ksr = through(tenant.ksr(), &tenant, &relay).args(&["--resources", "pods"]).spawn();
    tenant.arrives("a", 0).await;
    relay.silence();
    relay.stall_each_after(None);
    tenant.arrives("z", 0).await;
    ksr.wait_for_log("it has gone silent").await;
}

/// Lets the account `ksr` list and watch these core resources in the tenant's namespace.
async fn grant(tenant: &Tenant, resource: &str) {
    let object = |kind, rest| namespaced("rbac.authorization.k8s.io/v1", kind, &tenant.namespace, resource, rest);
    let rule = json!({"apiGroups": [""], "resources": [resource], "verbs": ["list", "watch"]});
    tenant.kube.create(&object("Role", json!({"rules": [rule]}))).await;
    let binding =
        json!({"roleRef": {"kind": "Role", "name": resource}, "subjects": [{"kind": "ServiceAccount", "name": "ksr"}]});
    tenant.kube.create(&object("RoleBinding", binding)).await;
}

async fn account_token(tenant: &Tenant) -> String {
    let account = namespaced("v1", "ServiceAccount", &tenant.namespace, "ksr", json!({}));
    tenant.kube.create(&account).await;
    let path = harness::objects::object_path(&account) + "/token";
    let reply = tenant.kube.send(harness::reqwest::Method::POST, &path, Some(&json!({"spec": {}}))).await.unwrap();
    reply["status"]["token"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_forbidden_kind_is_named_keeps_its_keys_and_holds_up_no_other() {
    let tenant = Tenant::start(KSR).await;
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": account_token(&tenant).await}), tenant.api.port);
    grant(&tenant, "pods").await;
    tenant.add("web").await;
    tenant.kube.create(&service(&tenant.namespace, "live")).await;
    let stale = key("service", &tenant.namespace, "stale");
    tenant.store.put(&stale, "{}").await;
    let ksr = tenant.ksr().env("KSR_KUBECONFIG", kubeconfig).args(&["--resources", "pods,services"]).spawn();

    ksr.wait_for_state("contiv/pods", "synced").await;
    ksr.wait_for_state("contiv/services", "failed").await;
    assert!(
        ksr.get("/readyz").await.1.contains(&format!("forbidden to list services in namespace {}", tenant.namespace))
    );
    tenant.arrives("web", 0).await;
    assert!(tenant.store.get(&stale).await.is_some());

    grant(&tenant, "services").await;
    ksr.wait_until_ready().await;
    assert!(tenant.store.get(&stale).await.is_none());
    assert!(tenant.store.get(&key("service", &tenant.namespace, "live")).await.is_some());
}

#[tokio::test]
async fn an_object_that_cannot_be_converted_is_named_and_keeps_its_last_good_value() {
    let tenant = Tenant::start(KSR).await;
    let odd = policy(&tenant.namespace, "odd");
    let odd_key = key("policy", &tenant.namespace, "odd");
    let created = tenant.kube.create(&odd).await;
    let mut ksr = tenant.ksr().ready().await;
    let good = tenant.store.json(&odd_key).await;

    let selector = json!({"matchExpressions": [{"key": "app", "operator": "Resembles"}]});
    let broken = with(created, json!({"metadata": {"resourceVersion": ""}, "spec": {"podSelector": selector}}));
    tenant.api.store_unvalidated("networkpolicies", &broken).await;
    tenant.kube.create(&policy(&tenant.namespace, "next")).await;
    tenant.store.wait_for(&key("policy", &tenant.namespace, "next")).await;
    ksr.wait_for_log(&format!("{}/odd", tenant.namespace)).await;

    ksr.terminate().await;
    let ksr = tenant.ksr().ready().await;
    eventually_eq("it is counted", async || ksr.metric("ksr_objects_not_stored").await, 1.0).await;
    assert_eq!(tenant.store.history(&odd_key).await, [Some(good)]);
    tenant.kube.delete(&odd).await;
    tenant.store.wait_until_gone(&odd_key).await;
}

#[tokio::test]
async fn a_token_file_that_is_replaced_is_used() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "expired-token").unwrap();
    let kubeconfig = tenant.api.kubeconfig_for(json!({"tokenFile": file.path()}), tenant.api.port);
    let ksr = tenant.ksr().env("KSR_KUBECONFIG", kubeconfig).spawn();
    ksr.wait_for_log("401").await;

    std::fs::write(&file, &tenant.kube.token).unwrap();
    tenant.arrives("web", 0).await;
    assert!(!ksr.log().contains("expired-token") && !ksr.log().contains(&tenant.kube.token));
}

#[tokio::test]
async fn a_credential_plugin_that_hangs_does_not_cost_the_lead() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    let folder = tempfile::TempDir::new().unwrap();
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": tenant.kube.token}});
    let script = format!("cd $0; while [ -e hang ]; do : >hung; /bin/sleep 0.1; done; echo '{credential}'");
    let args = json!(["-c", script, folder.path()]);
    let user = json!({"exec": {"apiVersion": version, "command": "/bin/sh", "args": args, "interactiveMode": "Never"}});
    let ksr = tenant.ksr().env("KSR_KUBECONFIG", tenant.api.kubeconfig_for(user, relay.port)).ready().await;
    tenant.add("web").await;
    tenant.arrives("web", 0).await;

    std::fs::write(folder.path().join("hang"), "").unwrap();
    relay.reset();
    eventually("the plugin hangs", async || folder.path().join("hung").exists()).await;
    tenant.store.delete(&tenant.key("web")).await;
    tenant.arrives("web", 0).await;
    std::fs::remove_file(folder.path().join("hang")).unwrap();
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;
    assert_eq!(ksr.log().matches("leading").count(), 1);
}

#[tokio::test]
async fn lists_that_are_cut_short_while_pods_come_and_go_do_not_pile_up_keys() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    // Every list breaks at this pod, which comes last.
    tenant.add_padded("z", 200_000).await;
    relay.cut_each_after(150_000);
    let ksr = through(tenant.ksr(), &tenant, &relay).args(&["--resources", "pods"]).spawn();
    let broken_lists = async || ksr.metric("ksr_errors_total{reflector=\"contiv/pods\",stage=\"source\"}").await;
    ksr.wait_for_state("contiv/pods", "failed").await;
    for round in 0..4 {
        let names: Vec<_> = (0..60).map(|index| format!("a{round}-{index}")).collect();
        join_all(names.iter().map(|name| tenant.add(name))).await;
        let before = broken_lists().await;
        eventually("a list has shown them", async || broken_lists().await > before + 1.0).await;
        join_all(names.iter().map(|name| tenant.remove(name))).await;
    }
    let keys = tenant.store.count(PODS).await;
    assert!((60..=175).contains(&keys), "{keys} keys");

    relay.repair();
    tenant.holds_exactly(&["z"]).await;
}

#[tokio::test]
async fn a_role_for_one_name_is_enough_to_watch_again() {
    let tenant = Tenant::start(KSR).await;
    let object = |version, kind, rest| namespaced(version, kind, &tenant.namespace, "motd", rest);
    let rule =
        json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["motd"], "verbs": ["list", "watch"]});
    let binding =
        json!({"roleRef": {"kind": "Role", "name": "motd"}, "subjects": [{"kind": "ServiceAccount", "name": "motd"}]});
    let motd = object("v1", "ConfigMap", json!({"data": {"step": "0"}}));
    for object in [
        object("v1", "ServiceAccount", json!({})),
        object("rbac.authorization.k8s.io/v1", "Role", json!({"rules": [rule]})),
        object("rbac.authorization.k8s.io/v1", "RoleBinding", binding),
        motd.clone(),
    ] {
        tenant.kube.create(&object).await;
    }
    let relay = Relay::to(tenant.api.port).await;
    let token = tenant.api.token(&tenant.namespace, "motd").await;
    let entry =
        "{name: motd, resource: configmaps, prefix: /motd/, field-selector: metadata.name=motd, entries: object.data}";
    let launch = tenant.ksr_with(&format!("schemas: []\ncustom: [{entry}]"));
    let ksr =
        launch.env("KSR_KUBECONFIG", tenant.api.kubeconfig_for(json!({"token": token}), relay.port)).ready().await;
    for step in 1..=2 {
        relay.reset();
        tenant.kube.patch(&motd, json!({"data": {"step": step.to_string()}})).await;
        eventually_eq("the key follows", async || tenant.store.json("/motd/step").await, step).await;
    }
    ksr.wait_for_state("custom/motd", "synced").await;
}
