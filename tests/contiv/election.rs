//! Tests the election against a rival that uses etcd's standard election, as contiv-ksr does.

use harness::objects::pod;
use harness::{CONTIV, Tenant, eventually, eventually_eq};

use crate::{KSR, key_in};

const ELECTION: &str = "/contiv-ksr/election";

async fn lease(tenant: &Tenant) -> i64 {
    tenant.store.0.lease_client().grant(600, None).await.unwrap().id()
}

#[tokio::test]
async fn ksr_writes_nothing_until_a_standard_leader_resigns() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    let lease = lease(&tenant).await;
    store.0.election_client().campaign(ELECTION, "contiv-ksr", lease).await.unwrap();
    store.put(&key_in(&tenant, "pod", "stale"), "{}").await;
    let before = store.revisions(CONTIV).await;

    let ksr = tenant.ksr().ready().await;
    tenant.kube.create(&pod(&tenant.namespace, "new")).await;
    eventually_eq("the standby has the pod", async || ksr.reflector("contiv/pods").await["objects"].clone(), 1).await;
    assert_eq!(ksr.status().await["is_leader"], false);
    assert_eq!(store.revisions(CONTIV).await, before);

    store.0.lease_client().revoke(lease).await.unwrap();
    store.wait_for(&key_in(&tenant, "pod", "new")).await;
    store.wait_until_gone(&key_in(&tenant, "pod", "stale")).await;
}

#[tokio::test]
async fn a_standard_candidate_waits_until_ksr_stops() {
    let tenant = Tenant::start(KSR).await;
    let store = &tenant.store;
    let mut ksr = tenant.ksr().ready().await;
    let mut election = store.0.election_client();
    let lease = lease(&tenant).await;
    let campaign = tokio::spawn(async move { election.campaign(ELECTION, "contiv-ksr", lease).await });
    store.wait_for(&format!("{ELECTION}/{lease:x}")).await;

    tenant.kube.create(&pod(&tenant.namespace, "new")).await;
    store.wait_for(&key_in(&tenant, "pod", "new")).await;
    let leader = store.0.election_client().leader(ELECTION).await.unwrap().take_kv().unwrap();
    assert_ne!(leader.lease(), lease);
    assert_eq!(leader.key_str().unwrap(), format!("{ELECTION}/{:x}", leader.lease()));
    assert!(!campaign.is_finished());

    assert!(ksr.terminate().await.success());
    eventually("the rival has won", async || campaign.is_finished()).await;
    assert_eq!(campaign.await.unwrap().unwrap().leader().unwrap().lease(), lease);
}
