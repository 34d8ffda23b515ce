//! A reader is notified whenever its data may be out of date, and learns why.

use std::time::SystemTime;

use harness::objects::{pod, policy};
use harness::{GrpcProxy, Tenant, V1, eventually};
use ksr::client::{Client, Event, Stale};
use ksr::v1::{NetworkPolicy, Pod};

use crate::support::*;

#[tokio::test]
async fn readers_and_status_report_when_the_store_is_behind() {
    let (tenant, ksr) = reflected("etcd: {writes-per-second: 5}").await;
    let client = Client::new([tenant.etcd.endpoint()]).unwrap();
    let mut view = client.view().all::<Pod>().all::<NetworkPolicy>().start().unwrap();
    until_current(&mut view, |_| true).await;
    let markers = async || tenant.store.revisions(&format!("{V1}status/networkpolicies/")).await;
    let before = markers().await;
    let started = SystemTime::now();

    let policies: Vec<_> = (0..60).map(|index| policy(&tenant.namespace, &format!("p{index}"))).collect();
    futures_util::future::join_all(policies.iter().map(|policy| tenant.kube.create(policy))).await;
    until_stale(&mut view, |reason| *reason == Stale::Behind).await;
    let staleness = view.state().unwrap().staleness().unwrap().clone();
    assert_eq!(staleness.prefix, Some(format!("{V1}networkpolicies/")));
    assert!(staleness.since < SystemTime::now() && staleness.since + std::time::Duration::from_secs(1) > started);
    assert_eq!(client.watch::<NetworkPolicy>().next().await, Event::Stale(Stale::Behind));
    let status = async || tenant.ksr().args(&["status", "--schema", "v1"]).run().await;
    eventually("ksr status says so", async || {
        let ran = status().await;
        ran.code == 1 && ran.stdout.contains("the store is behind")
    })
    .await;
    assert_eq!(ksr.get("/readyz").await.0, 200);

    until_current(&mut view, |state| state.objects::<NetworkPolicy>().len() == 60).await;
    eventually("ksr status is content", async || status().await.code == 0).await;
    // Any write there would make released agents read everything.
    assert_eq!(markers().await, before);
}

#[tokio::test]
async fn an_agent_that_starts_while_ksr_is_down_knows_before_it_acts() {
    let (tenant, mut ksr) = reflected("").await;
    ksr.terminate().await;
    let client = Client::new([tenant.etcd.endpoint()]).unwrap();
    let mut pods = client.watch::<Pod>();
    assert_eq!([pods.next().await, pods.next().await], [Event::Stale(Stale::NoReflector), Event::Snapshot([].into())]);
    let first = client.view().all::<Pod>().start().unwrap().next().await;
    assert!(first.is_first_state() && first.staleness().unwrap().reason == Stale::NoReflector);
}

#[tokio::test]
async fn a_misspelt_cluster_is_told_the_clusters_that_are_there() {
    let (tenant, _ksr) = reflected("cluster: prod").await;
    tenant.store.put("/ksr/v1/staging/identity", "").await;
    let client = Client::new([tenant.etcd.endpoint()]).unwrap().with_cluster("/ksr", "prd").unwrap();
    let Event::Stale(reason) = client.watch::<Pod>().next().await else { panic!("not stale") };
    assert!(reason.to_string().contains("/ksr/v1/prd/ in etcd, and found these clusters: prod, staging"), "{reason}");
    let watch = tenant.ksr().args(&["watch", "pods", "--schema", "v1", "--cluster", "prd"]).spawn();
    watch.wait_for_log("prod, staging").await;
}

#[tokio::test]
async fn behind_the_grpc_proxy_a_wipe_and_a_silence_are_noticed() {
    let (mut tenant, _ksr) = reflected("").await;
    let proxy = GrpcProxy::to(&tenant.etcd).await;
    let mut view = Client::new([proxy.endpoint()]).unwrap().view().all::<Pod>().start().unwrap();
    let namespace = tenant.namespace.clone();
    let has = |names: &'static [&str]| {
        let keys: Vec<_> = names.iter().map(|name| format!("{namespace}/{name}")).collect();
        move |state: &ksr::client::State| state.objects::<Pod>().keys().eq(&keys)
    };
    // These writes keep the new store's revision below the reader's.
    for _ in 0..200 {
        tenant.store.put("/other", "").await;
    }
    for name in ["a", "b"] {
        tenant.kube.create(&pod(&namespace, name)).await;
    }
    until_current(&mut view, has(&["a", "b"])).await;

    tenant.etcd.wipe();
    tenant.kube.delete(&pod(&namespace, "b")).await;
    tenant.kube.create(&pod(&namespace, "c")).await;
    tenant.etcd.start().await;
    assert_eq!(removed::<Pod>(&until_current(&mut view, has(&["a", "c"])).await), ["b"]);

    tenant.etcd.process().pause();
    until_stale(&mut view, |reason| matches!(reason, Stale::Disconnected(_))).await;
    tenant.etcd.process().resume();
    tenant.kube.create(&pod(&namespace, "d")).await;
    assert_eq!(removed::<Pod>(&until_current(&mut view, has(&["a", "c", "d"])).await), [""; 0]);

    tenant.store.delete_prefix(V1).await;
    tenant.kube.create(&pod(&namespace, "e")).await;
    assert_eq!(removed::<Pod>(&until_current(&mut view, has(&["a", "c", "d", "e"])).await), [""; 0]);
}

#[tokio::test]
async fn a_watch_of_the_contiv_schema_warns_before_it_shows_a_wipe() {
    let mut tenant = Tenant::start(KSR).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    tenant.ksr().ready().await.terminate().await;
    let watch = tenant.ksr().args(&["watch", "pods", "-A", "--schema", "contiv"]).spawn();
    watch.wait_for_log("EXISTS").await;
    tenant.etcd.wipe();
    tenant.etcd.start().await;
    watch.wait_for_log("DELETE").await;
    let log = watch.log();
    assert!(
        log.split("DELETE").next().unwrap().contains("live objects show as deleted") && !log.contains("up to date")
    );
}
