//! Tests a ksr that is pointed at a different cluster from the one that the keys belong to.

use harness::objects::{namespaced, node, pod};
use harness::{ApiServer, Kube, Launch, Relay, Tenant, V1, World, eventually, eventually_eq};
use serde_json::json;

use crate::{KSR, PODS, Pods, key};

const RECORDS: [&str; 2] = ["/contiv-ksr/identity", "/ksr/v1/default/identity"];

async fn uid(kube: &Kube) -> String {
    kube.get("/api/v1/namespaces/kube-system").await["metadata"]["uid"].as_str().unwrap().to_owned()
}

async fn recorded(world: &World) -> Vec<String> {
    let mut uids = Vec::new();
    for key in RECORDS {
        uids.push(world.store.get(key).await.unwrap().value_str().unwrap().to_owned());
    }
    uids
}

/// Returns two clusters. The first has a pod, and a node whose agent has a key. The second is empty.
async fn two_clusters() -> (World, ApiServer) {
    let (world, other) = tokio::join!(World::start(KSR), ApiServer::started());
    world.kube.create(&pod("default", "web")).await;
    world.kube.create(&node("worker")).await;
    world.store.put("/vnf-agent/worker/config", "").await;
    (world, other)
}

fn both_schemas(world: &World) -> Launch {
    world.ksr().args(&["--schema", "contiv,v1"])
}

#[tokio::test]
async fn another_cluster_writes_nothing_and_never_leads_until_it_is_accepted() {
    let (world, other) = two_clusters().await;
    let ours = uid(&world.kube).await;
    let theirs = uid(&other.admin).await;
    let misdirected = || both_schemas(&world).env("KSR_KUBECONFIG", other.kubeconfig());
    let mut leader = both_schemas(&world).ready().await;
    assert_eq!(recorded(&world).await, [ours.as_str(); 2]);

    let standby = misdirected().spawn();
    standby.wait_for_state("v1/pods", "failed").await;
    leader.terminate().await;
    let revision = world.store.revision().await;
    let latecomer = misdirected().args(&["--accept-cluster-id", &ours]).spawn();
    let says_all = |text: &str| [&ours, &theirs, "--accept-cluster-id"].iter().all(|part| text.contains(part));
    for ksr in [&standby, &latecomer] {
        eventually_eq("it has listed", async || ksr.reflector("v1/services").await["objects"].clone(), 1).await;
        ksr.wait_for_state("v1/pods", "failed").await;
        let (code, why) = ksr.get("/readyz").await;
        assert!(code == 503 && says_all(&why), "{why}");
        eventually("it logs why", async || says_all(&ksr.log())).await;
    }
    let check = misdirected().args(&["check"]).run().await;
    assert!(check.code == 1 && says_all(&check.stdout), "{check:?}");
    assert_eq!(world.store.revision().await, revision);
    drop((standby, latecomer));

    let accepting = || misdirected().args(&["--accept-cluster-id", &theirs]);
    assert_eq!(accepting().args(&["check"]).run().await.code, 0);
    accepting().ready().await.terminate().await;
    assert_eq!(recorded(&world).await, [theirs.as_str(); 2]);
    assert_eq!(world.store.count(PODS).await + world.store.count(&format!("{V1}pods/")).await, 0);
    misdirected().spawn().wait_until_leading().await;
}

#[tokio::test]
async fn a_leader_whose_kubeconfig_comes_to_name_another_cluster_stops_writing() {
    let (world, other) = two_clusters().await;
    let relay = Relay::to(world.api.port).await;
    let kubeconfig = world.api.kubeconfig_for(json!({"token": world.kube.token}), relay.port);
    let ksr = both_schemas(&world).env("KSR_KUBECONFIG", &kubeconfig).ready().await;
    let objects = async || {
        (world.store.revisions("/vnf-agent/contiv-ksr/k8s/").await, world.store.revisions(&format!("{V1}pods/")).await)
    };
    let before = objects().await;

    std::fs::rename(other.kubeconfig(), &kubeconfig).unwrap();
    relay.cut();
    ksr.wait_for_log(&uid(&other.admin).await).await;
    eventually_eq("it has listed", async || ksr.reflector("v1/services").await["objects"].clone(), 1).await;
    eventually_eq("it has resigned", async || world.store.count(&format!("{V1}election/")).await, 0).await;
    assert_eq!(objects().await, before);
    assert!(before.0.contains_key(&key("pod", "default", "web")));
    assert_eq!(world.store.count("/vnf-agent/worker/").await, 1);
}

#[tokio::test]
async fn a_role_that_is_granted_after_the_start_is_guarded_before_its_first_list() {
    let world = World::start(KSR).await;
    world.kube.create(&namespaced("v1", "ServiceAccount", "default", "ksr", json!({}))).await;
    let kubeconfig =
        world.api.kubeconfig_for(json!({"token": world.api.token("default", "ksr").await}), world.api.port);
    let theirs = key("pod", "shop", "web");
    world.store.put(RECORDS[0], "another").await;
    world.store.put(&theirs, "{}").await;
    let mut ksr = world.ksr().env("KSR_KUBECONFIG", kubeconfig).spawn();
    ksr.wait_for_log("forbidden to list").await;

    let binding =
        ["create", "clusterrolebinding", "ksr", "--clusterrole=cluster-admin", "--serviceaccount=default:ksr"];
    world.api.kubectl(&binding, "").unwrap();
    ksr.wait_for_log("belong to cluster another").await;
    ksr.terminate().await;
    assert!(world.store.get(&theirs).await.is_some());
}

#[tokio::test]
async fn a_record_that_is_deleted_comes_back_and_one_that_is_replaced_ends_the_lead() {
    let tenant = Tenant::start(KSR).await;
    let ksr = tenant.ksr().ready().await;
    tenant.store.delete(RECORDS[0]).await;
    tenant.store.wait_for(RECORDS[0]).await;

    tenant.store.put(RECORDS[0], "another").await;
    eventually_eq("it has resigned", async || tenant.store.count("/contiv-ksr/election/").await, 0).await;
    tenant.store.delete(RECORDS[0]).await;
    ksr.wait_until_leading().await;
}

#[tokio::test]
async fn a_role_that_cannot_read_the_identity_runs_unguarded_and_check_gives_the_fix() {
    let tenant = Tenant::start(KSR).await;
    let name = &tenant.namespace;
    tenant.kube.create(&namespaced("v1", "ServiceAccount", name, "ksr", json!({}))).await;
    let grant = async |namespace: &str, rule| {
        let rbac = |kind, rest| namespaced("rbac.authorization.k8s.io/v1", kind, namespace, name, rest);
        let subject = json!({"kind": "ServiceAccount", "namespace": name, "name": "ksr"});
        tenant.kube.create(&rbac("Role", json!({"rules": [rule]}))).await;
        tenant
            .kube
            .create(&rbac("RoleBinding", json!({"roleRef": {"kind": "Role", "name": name}, "subjects": [subject]})))
            .await;
    };
    grant(name, json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]})).await;
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": tenant.api.token(name, "ksr").await}), tenant.api.port);
    let launch = || tenant.ksr().env("KSR_KUBECONFIG", &kubeconfig).args(&["--resources", "pods"]);
    tenant.store.put(RECORDS[0], "another").await;
    tenant.add("web").await;

    let _ksr = launch().ready().await;
    tenant.arrives("web", 0).await;
    let check = launch().args(&["check"]).run().await;
    assert!(check.code == 0 && check.stdout.contains("unguarded"), "{check:?}");

    grant("kube-system", json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]})).await;
    eventually("the guard holds", async || launch().args(&["check"]).run().await.stdout.contains("cluster another"))
        .await;
}
