//! Tests the variables and files that Contiv-VPP's manifests give the pod.

use harness::etcd_client::GetOptions;
use harness::objects::pod;
use harness::{Tenant, eventually, free_port};

use crate::{KSR, key_in, without_own_settings};

#[tokio::test]
async fn a_stock_pods_variables_and_files_work_without_arguments_or_warnings() {
    let tenant = Tenant::start(KSR).await;
    let port = free_port();
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let etcd_conf = format!(
        "insecure-transport: true\ndial-timeout: 10000000000\nallow-delayed-start: true\nsession-ttl: 17\n\
         reconnect-interval: 2000000000\nresync-after-reconnect: true\nendpoints:\n  - \"{}\"\n",
        tenant.etcd.endpoint()
    );
    let launch = without_own_settings(&tenant).file("etcd.yaml", etcd_conf);
    let launch = launch.file("http.yaml", format!("endpoint: \"127.0.0.1:{port}\"\nread-timeout: 0\n"));
    let folder = launch.folder.path().to_owned();
    let launch = launch.env("ETCD_CONFIG", folder.join("etcd.yaml")).env("HTTP_CONFIG", folder.join("http.yaml"));
    let ksr = launch.env("MICROSERVICE_LABEL", "elsewhere").spawn_as_is(port, None);

    tenant.store.wait_for(&key_in(&tenant, "pod", "web")).await;
    assert_eq!(ksr.get("/readiness").await.0, 200);
    assert_eq!(tenant.store.count("/vnf-agent/elsewhere/").await, 0);
    assert!(!ksr.log().contains("check the settings"), "{}", ksr.log());
    let (_, vote) = tenant.store.all("/contiv-ksr/election/").await.pop_first().unwrap();
    assert_eq!(tenant.store.0.lease_client().time_to_live(vote.lease(), None).await.unwrap().granted_ttl(), 17);
}

#[tokio::test]
async fn auto_compact_drops_history_and_keeps_values() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    store.put("/other", "old").await;
    let old = store.revision().await;
    store.put("/other", "new").await;
    let read_old = async || store.0.kv_client().get("/other", Some(GetOptions::new().with_revision(old))).await;
    assert!(tenant.ksr().ready().await.terminate().await.success());
    assert_eq!(read_old().await.unwrap().kvs()[0].value(), b"old");

    let _ksr = tenant.ksr().file("etcd.conf", "auto-compact: 200000000").ready().await;
    let is_compacted = async || read_old().await.is_err_and(|error| error.to_string().contains("compacted"));
    eventually("the history is compacted", is_compacted).await;
    assert_eq!(store.get("/other").await.unwrap().value(), b"new");
    tenant.kube.create(&pod(&tenant.namespace, "after")).await;
    store.wait_for(&key_in(&tenant, "pod", "after")).await;
}
