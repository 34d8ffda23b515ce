//! Tests `ksr status`.

use harness::objects::pod;
use harness::{Tenant, eventually};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn shows_the_leader_its_standby_and_each_reflector() {
    let tenant = Tenant::start(KSR).await;
    let launch = || tenant.ksr_with(WITH_NOTES).env("KSR_RESOURCES", "pods");
    assert_row(&run(launch(), "status", 1).await.stdout, "Leader: none");
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    tenant.kube.create(&note(&tenant.namespace, "bad", "..", "")).await;
    let mut leader = leading(launch()).await;
    let mut standby = launch().ready().await;
    eventually("the leader has reported", async || launch().args(&["status"]).run().await.code == 0).await;

    let identities = [leader.status().await["identity"].clone(), standby.status().await["identity"].clone()];
    let table = run(launch(), "status", 0).await.stdout;
    assert_row(&table, &format!("Leader: {}", identities[0].as_str().unwrap()));
    assert_row(&table, "v1/pods synced 1 0 0 0.0s");
    assert_row(&table, "custom/notes synced 1 1 0 0.0s");
    let report = run(launch(), "status -o json", 0).await.json();
    assert_eq!([&report["leaders"], &report["standbys"]], [&json!([identities[0]]), &json!([identities[1]])]);

    let report = run(launch(), "status -o json --resources pods,services", 1).await.json();
    assert_eq!(report["unreported"], json!(["v1/services"]));

    standby.terminate().await;
    leader.terminate().await;
    assert_row(&run(launch(), "status", 1).await.stdout, "v1/pods - - - - - no leader reports on it");
}

#[tokio::test]
async fn says_why_a_reflector_has_failed() {
    let tenant = Tenant::start(KSR).await;
    tenant.store.put("/notes/theirs", "x").await;
    let _ksr = tenant.ksr_with(WITH_NOTES).spawn();
    let status = async || tenant.ksr_with(WITH_NOTES).args(&["status"]).run().await;
    eventually("the failure is reported", async || status().await.stdout.contains("failed")).await;
    assert_has(&run(tenant.ksr_with(WITH_NOTES), "status", 1).await.stdout, "adopt: true");
}

#[tokio::test]
async fn names_a_leader_that_is_not_ksr() {
    let tenant = Tenant::start(KSR).await;
    let lease = lead_as_contiv_ksr(&tenant.store).await;
    let table = run(tenant.ksr(), "status", 1).await.stdout;
    assert_row(&table, &format!("Leader: another program, with lease {lease:x}"));
}

#[tokio::test]
async fn names_the_clusters_that_etcd_holds_when_this_one_has_no_leader() {
    let tenant = Tenant::start(KSR).await;
    let cluster = |name| tenant.ksr().args(&["--schema", "v1", "--resources", "pods", "--cluster", name]);
    let _both = (leading(cluster("east")).await, leading(cluster("west")).await);
    for launch in [tenant.ksr(), cluster("default")] {
        assert_has(&run(launch, "status", 1).await.stdout, "this etcd holds east, west;");
    }
    assert_eq!(run(cluster("north"), "status -o json", 1).await.json()["other_clusters"], json!(["east", "west"]));
}
