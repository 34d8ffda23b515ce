//! Tests the upgrade of a store that the first release wrote. `tests/data/released/` has that release's settings, the
//! objects as the API server stored them, and every key that the release left in etcd.

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::{ApiServer, Etcd, Launch, Store, repository};

use crate::KSR;

async fn load(store: &Store, file: &str) {
    for line in std::fs::read_to_string(repository().join("tests/data/released").join(file)).unwrap().lines() {
        let (key, value) = line.split_once(' ').unwrap();
        store.put(key, BASE64_STANDARD.decode(value).unwrap()).await;
    }
}

#[tokio::test]
async fn a_store_that_the_first_release_wrote_is_adopted_and_no_object_is_rewritten() {
    let (mut api, etcd) = tokio::join!(ApiServer::new(), Etcd::started(&[]));
    let store = etcd.store().await;
    load(&api.storage.store().await, "cluster.txt").await;
    load(&store, "store.txt").await;
    api.start().await;
    let before = store.revisions("").await;

    let launch = Launch::new(KSR).env("KSR_CONFIG", repository().join("tests/data/released/ksr.yaml"));
    let mut ksr =
        launch.env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint()).ready().await;
    ksr.wait_until_leading().await;
    assert_eq!(ksr.reflector("custom/sizes").await["not_stored"], 1);
    assert_eq!(ksr.metric("ksr_writes_total").await, 0.0);
    ksr.terminate().await;

    let mut changed = store.revisions("").await;
    assert!(before.keys().all(|key| changed.contains_key(key)));
    changed.retain(|key, revision| before.get(key) != Some(revision));
    let changed: Vec<_> = changed.into_keys().collect();
    assert_eq!(changed, ["/contiv-ksr/identity", "/ksr/v1/default/identity", "/vnf-agent/contiv-ksr/status/gauges"]);
}
