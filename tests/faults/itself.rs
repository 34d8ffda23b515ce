//! Tests a ksr that dies, stalls, or runs beside another instance.

use std::process::Command;

use harness::objects::{namespaced, node, pod, with};
use harness::{CONTIV, Relay, Tenant, World, eventually, eventually_eq};
use serde_json::json;

use crate::api_server::through;
use crate::{KSR, PODS, Pods, key, steps};

const SHORT_LEASE: &str = "etcd: {lease: 2s}";

#[tokio::test]
async fn killed_halfway_it_converges_without_dropping_or_rewriting_a_right_key() {
    let world = World::start(KSR).await;
    let at_step = |name: &str, step: &str| with(pod("default", name), json!({"metadata": {"labels": {"step": step}}}));
    for index in 0..20 {
        world.kube.create(&at_step(&format!("pod-{index}"), "0")).await;
    }
    world.kube.create(&node("worker")).await;
    world.store.put("/vnf-agent/worker/config", "").await;
    let slow = world.ksr().config(SHORT_LEASE).args(&["--etcd-writes-per-second", "10"]).spawn();
    world.store.wait_for(&format!("{CONTIV}k8s/node/worker")).await;
    world.store.wait_for(&key("pod", "default", "pod-0")).await;
    drop(slow);

    world.kube.delete(&node("worker")).await;
    world.kube.delete(&pod("default", "pod-0")).await;
    world.kube.create(&at_step("pod-0", "1")).await;
    let ksr = world.ksr().spawn();
    ksr.wait_until_leading().await;

    assert_eq!(steps(&world.store, &key("pod", "default", "pod-0")).await, ["0", "1"]);
    let versions: Vec<_> = world.store.all(PODS).await.values().map(|kv| kv.version()).collect();
    assert_eq!(versions, [vec![2], vec![1; 19]].concat());
    assert_eq!(
        world.store.count("/vnf-agent/worker/").await + world.store.count(&format!("{CONTIV}k8s/node/")).await,
        0
    );
}

#[tokio::test]
async fn no_write_of_a_deposed_leader_lands() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let relay = Relay::to(tenant.etcd.port).await;
    let first = tenant.ksr().env("KSR_ETCD_ENDPOINTS", relay.endpoint()).ready().await;
    let second = tenant.ksr().ready().await;

    relay.silence();
    tenant.step("web", 1).await;
    eventually("the first has sent its write", async || relay.held_request_bytes() > 300).await;
    first.pause();
    second.wait_until_leading().await;
    tenant.step("web", 2).await;
    tenant.arrives("web", 2).await;
    relay.repair();
    first.resume();

    eventually("the old write has reached etcd", async || relay.held_request_bytes() == 0).await;
    eventually_eq(
        "the first stands by",
        async || first.status().await["leader"].clone(),
        second.status().await["identity"].clone(),
    )
    .await;
    assert_eq!(steps(&tenant.store, &tenant.key("web")).await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_standby_takes_over_without_listing_again() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let leader = tenant.ksr_with(SHORT_LEASE).args(&["--resources", "pods"]).ready().await;
    let standby = tenant.ksr().args(&["--resources", "pods", "--log-level", "debug"]).ready().await;
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;

    drop(leader);
    tenant.step("web", 2).await;
    tenant.arrives("web", 2).await;
    assert_eq!(steps(&tenant.store, &tenant.key("web")).await, ["0", "1", "2"]);
    assert_eq!(standby.log().matches("listing").count(), 1);
}

#[tokio::test]
async fn a_standby_that_lags_catches_up_before_it_writes() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let mut leader = tenant.ksr_with("etcd: {lease: 60s}").ready().await;
    let relay = Relay::to(tenant.api.port).await;
    let standby = through(tenant.ksr(), &tenant, &relay).args(&["--resources", "pods"]).ready().await;

    relay.silence();
    tenant.step("web", 1).await;
    tenant.add("new").await;
    tenant.arrives("new", 0).await;
    leader.terminate().await;
    standby.wait_for_log("leading").await;
    tenant.step("web", 2).await;
    tenant.arrives("web", 2).await;
    assert_eq!(steps(&tenant.store, &tenant.key("web")).await, ["0", "1", "2"]);
    assert_eq!(steps(&tenant.store, &tenant.key("new")).await, ["0"]);
}

#[tokio::test]
async fn on_sigterm_it_flushes_resigns_and_exits_0_also_without_etcd() {
    let mut tenant = Tenant::start(KSR).await;
    let slow_with_long_lease = "etcd: {lease: 300s, writes-per-second: 10}";
    for index in 0..10 {
        tenant.add(&format!("pod-{index}")).await;
    }
    let mut first = tenant.ksr_with(slow_with_long_lease).spawn();
    eventually("it has listed and begun", async || {
        first.reflector("contiv/pods").await["objects"] == 10 && tenant.store.count(PODS).await > 0
    })
    .await;
    assert!(first.terminate().await.success());
    assert_eq!((tenant.store.count(PODS).await, tenant.store.count("/contiv-ksr/election/").await), (10, 0));

    let mut leader = tenant.ksr_with(slow_with_long_lease).ready().await;
    let mut standby = tenant.ksr().ready().await;
    assert!(leader.terminate().await.success());
    standby.wait_until_leading().await;

    tenant.etcd.process().pause();
    tenant.step("pod-0", 1).await;
    assert!(standby.terminate().await.success());
    tenant.etcd.stop();
    let mut stranded = tenant.ksr().spawn();
    stranded.wait_for_log("cannot reach etcd").await;
    assert!(stranded.terminate().await.success());
}

/// The exit after a panic is tested beside `pass_on_panic`.
#[tokio::test]
async fn a_stalled_engine_fails_its_probes() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    let kubeconfig = tenant.api.kubeconfig_for(json!({"token": tenant.kube.token}), relay.port);
    let ksr = tenant.ksr_with("http: {stall-timeout: 2s}").env("KSR_KUBECONFIG", &kubeconfig).ready().await;

    // This imitates a file system that hangs. Opening the pipe blocks until something opens its other end.
    std::fs::remove_file(&kubeconfig).unwrap();
    assert!(Command::new("mkfifo").arg(&kubeconfig).status().unwrap().success());
    relay.reset();
    eventually_eq(
        "it fails its probes",
        async || (ksr.get("/livez").await.0, ksr.get("/liveness").await.0),
        (503, 500),
    )
    .await;
    assert!(ksr.get("/readyz").await.1.contains("stalled"));
    let other_end = std::fs::File::create(&kubeconfig).unwrap();
    std::fs::remove_file(&kubeconfig).unwrap();
    drop(other_end);
    eventually_eq("it recovers", async || ksr.get("/livez").await.0, 200).await;
}

#[tokio::test]
async fn when_nothing_changes_it_writes_no_object_and_logs_nothing() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let launch = tenant.ksr_with("etcd: {lease: 60s, operation-timeout: 30s}");
    let ksr = launch.args(&["--schema", "contiv,v1", "--resync-period", "1s"]).ready().await;
    ksr.wait_for_log("synced").await;
    let keys =
        async || (tenant.store.revisions(PODS).await, tenant.store.revisions("/ksr/v1/default/status/pods/").await);
    let log = ksr.log();
    let before = keys().await;

    // This wait is also long enough for many pings on each connection.
    eventually("it has resynced often", async || ksr.metric("ksr_resyncs_total{reflector=\"v1/pods\"}").await > 33.0)
        .await;
    assert_eq!((ksr.log(), keys().await), (log, before));
    assert_eq!(ksr.metric("ksr_writes_total").await, 2.0);
}

#[tokio::test]
async fn an_election_key_that_has_lost_its_lease_blocks_nobody() {
    let tenant = Tenant::start(KSR).await;
    let ksr = tenant.ksr().spawn();
    ksr.wait_until_leading().await;
    let (election_key, _) = tenant.store.all("/contiv-ksr/election/").await.pop_first().unwrap();
    tenant.store.put(&election_key, "junk").await;
    tenant.add("web").await;
    tenant.arrives("web", 0).await;
}

#[tokio::test]
async fn a_leader_that_cannot_reach_the_cluster_lets_a_standby_lead() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    let leader = through(tenant.ksr_with(SHORT_LEASE), &tenant, &relay).ready().await;
    let _standby = tenant.ksr().ready().await;
    relay.cut();
    tenant.add("web").await;
    tenant.arrives("web", 0).await;
    leader.wait_for_log("lets a standby lead").await;
}

#[tokio::test]
async fn a_leader_whose_token_file_is_gone_says_so_and_lets_a_standby_lead() {
    let tenant = Tenant::start(KSR).await;
    let relay = Relay::to(tenant.api.port).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &tenant.kube.token).unwrap();
    let kubeconfig = tenant.api.kubeconfig_for(json!({"tokenFile": file.path()}), relay.port);
    let leader = tenant.ksr_with(SHORT_LEASE).env("KSR_KUBECONFIG", kubeconfig).ready().await;
    let standby = tenant.ksr().ready().await;
    drop(file);
    relay.reset();
    standby.wait_until_leading().await;
    assert_eq!(leader.metric("ksr_api_server_up").await, 0.0);
}

#[tokio::test]
async fn a_leader_that_is_forbidden_everything_yields_only_to_a_standby_that_is_not() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&namespaced("v1", "ServiceAccount", &tenant.namespace, "powerless", json!({}))).await;
    let user = json!({"token": tenant.api.token(&tenant.namespace, "powerless").await});
    let kubeconfig = tenant.api.kubeconfig_for(user, tenant.api.port);
    let powerless =
        || tenant.ksr_with(SHORT_LEASE).env("KSR_KUBECONFIG", &kubeconfig).args(&["--resync-period", "1s"]).spawn();
    let leader = powerless();
    leader.wait_for_log("leading").await;
    let no_better = powerless();
    no_better.wait_for_log("standing by").await;
    let reads = async || leader.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await;
    let before = reads().await;
    eventually("it has led for over three lease times", async || reads().await > before + 8.0).await;
    assert!(!leader.log().contains("lets a standby lead"));

    tenant.ksr().spawn().wait_until_leading().await;
}
