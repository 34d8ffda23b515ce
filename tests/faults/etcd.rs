//! Tests an etcd that fails or refuses requests.

use harness::etcd_client::{AlarmAction, AlarmOptions, AlarmType, CompactionOptions};
use harness::{Etcd, Relay, Tenant, V1, eventually, eventually_eq, free_port};

use crate::{KSR, PODS, Pods, steps};

#[tokio::test]
async fn an_outage_at_start_or_later_is_waited_out_with_one_entry_for_each_key() {
    let mut tenant = Tenant::start(KSR).await;
    tenant.add("busy").await;
    tenant.etcd.stop();
    let ksr = tenant.ksr().spawn();
    ksr.wait_for_state("contiv/pods", "listed").await;
    ksr.wait_for_log(&format!("cannot reach etcd at {}: Connection refused", tenant.etcd.endpoint())).await;
    tenant.etcd.start().await;
    tenant.store = tenant.etcd.store().await;
    tenant.arrives("busy", 0).await;

    tenant.etcd.stop();
    for step in 1..=20 {
        tenant.step("busy", step).await;
        tenant.add("fleeting").await;
        tenant.remove("fleeting").await;
    }
    for name in ["last", "very-last"] {
        tenant.add(name).await;
    }
    eventually_eq(
        "it has followed the cluster",
        async || ksr.metric("ksr_objects{reflector=\"contiv/pods\"}").await,
        3.0,
    )
    .await;
    assert_eq!(ksr.metric("ksr_pending_keys").await, 3.0);
    assert_eq!(
        (ksr.get("/livez").await.0, ksr.get("/readyz").await.0, ksr.metric("ksr_etcd_up").await),
        (200, 503, 0.0)
    );
    tenant.etcd.start().await;
    tenant.store = tenant.etcd.store().await;
    tenant.holds_exactly(&["busy", "last", "very-last"]).await;
    assert_eq!(steps(&tenant.store, &tenant.key("busy")).await, ["0", "20"]);
}

/// Returns the index of the member that ksr is connected to.
async fn member_in_use(ksr: &harness::Ksr, members: &[Etcd]) -> usize {
    let check = async || {
        let status = ksr.status().await;
        let index = members.iter().position(|member| status["etcd"]["address"] == member.endpoint());
        index.filter(|_| status["ready"] == true).ok_or_else(|| status["not_ready"].to_string())
    };
    harness::eventually_within(std::time::Duration::from_secs(90), "ksr is connected", check).await
}

#[tokio::test]
async fn it_carries_on_through_the_other_members() {
    let (mut tenant, mut members) = tokio::join!(Tenant::start(KSR), Etcd::cluster(3));
    tenant.add("web").await;
    let endpoints: Vec<_> =
        [format!("127.0.0.1:{}", free_port())].into_iter().chain(members.iter().map(Etcd::endpoint)).collect();
    let ksr = tenant.ksr().env("KSR_ETCD_ENDPOINTS", endpoints.join(",")).ready().await;

    // Every member takes its turn, so the test covers both etcd's leader and the member in use.
    for index in 0..3 {
        members[index].stop();
        let survivor = &members[(index + 1) % 3];
        tenant.step("web", index as u32 + 1).await;
        let step = async || {
            let kv = survivor.store().await.0.get(tenant.key("web"), None).await.ok()?.take_kvs().pop()?;
            serde_json::from_slice::<serde_json::Value>(kv.value()).ok()?["labels"]["step"]
                .as_str()?
                .parse::<usize>()
                .ok()
        };
        eventually_eq("the change lands", step, Some(index + 1)).await;
        members[index].start().await;
    }

    let lonely = member_in_use(&ksr, &members).await;
    let others = [&members[(lonely + 1) % 3], &members[(lonely + 2) % 3]];
    members[lonely].cut_off(&others).await;
    tenant.step("web", 4).await;
    eventually("ksr has moved", async || member_in_use(&ksr, &members).await != lonely).await;
    tenant.store = members[member_in_use(&ksr, &members).await].store().await;
    tenant.arrives("web", 4).await;
}

#[tokio::test]
async fn a_silent_connection_is_replaced_whether_idle_or_in_use() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let relay = Relay::to(tenant.etcd.port).await;
    let ksr = tenant.ksr().env("KSR_ETCD_ENDPOINTS", relay.endpoint()).ready().await;

    relay.silence();
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;

    ksr.wait_until_leading().await;
    let connections = relay.connections();
    relay.silence();
    eventually("it connects again unprompted", async || relay.connections() > connections).await;
    ksr.wait_until_leading().await;
}

/// The lease outlasts the test, so that only the fence stands between a late write and the store.
const SHORT_TIMEOUT: &str = "etcd: {lease: 300s, operation-timeout: 2s}";

#[tokio::test]
async fn a_write_that_lands_without_an_answer_is_put_right() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let relay = Relay::to(tenant.etcd.port).await;
    let _ksr = tenant.ksr_with(SHORT_TIMEOUT).env("KSR_ETCD_ENDPOINTS", relay.endpoint()).ready().await;

    relay.silence_replies();
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;
    // The pod goes back to the value that ksr last knew to be stored.
    tenant.step("web", 0).await;
    tenant.arrives("web", 0).await;
}

#[tokio::test]
async fn a_write_that_timed_out_cannot_land_after_a_newer_one() {
    let tenant = Tenant::start(KSR).await;
    tenant.add("web").await;
    let relay = Relay::to(tenant.etcd.port).await;
    let _ksr = tenant.ksr_with(SHORT_TIMEOUT).env("KSR_ETCD_ENDPOINTS", relay.endpoint()).ready().await;

    relay.silence();
    tenant.step("web", 1).await;
    tenant.arrives("web", 1).await;
    tenant.step("web", 2).await;
    tenant.arrives("web", 2).await;
    assert!(relay.held_request_bytes() > 0);
    relay.repair();
    eventually("the old write has reached etcd", async || relay.held_request_bytes() == 0).await;
    assert_eq!(steps(&tenant.store, &tenant.key("web")).await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_full_quota_is_named_and_waited_out() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--quota-backend-bytes=4000000"])).await;
    tenant.add("web").await;
    let ksr = tenant.ksr().args(&["--schema", "contiv,v1"]).ready().await;
    let mut client = tenant.store.0.clone();
    eventually("etcd is full", async || client.put("/ballast", vec![0; 500_000], None).await.is_err()).await;

    tenant.step("web", 1).await;
    ksr.wait_for_log("NOSPACE").await;
    eventually("/readyz names it", async || ksr.get("/readyz").await.1.contains("NOSPACE")).await;
    tenant.store.wait_until_gone(&format!("{V1}status/pods/live")).await;

    tenant.store.delete("/ballast").await;
    client.compact(tenant.store.revision().await, Some(CompactionOptions::new().with_physical())).await.unwrap();
    client.defragment().await.unwrap();
    let mut alarm = AlarmOptions::new();
    alarm.with_member(client.status().await.unwrap().header().unwrap().member_id());
    client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(alarm)).await.unwrap();
    tenant.arrives("web", 1).await;
    tenant.store.wait_for(&format!("{V1}status/pods/live")).await;
}

#[tokio::test]
async fn batches_shrink_to_what_etcd_takes() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--max-txn-ops=4", "--max-request-bytes=8000"])).await;
    for index in 0..30 {
        tenant.add_padded(&format!("pod-{index}"), if index % 2 == 0 { 10 } else { 5000 }).await;
    }
    let ksr = tenant.ksr().ready().await;
    assert_eq!(tenant.store.keys(PODS).await.iter().filter(|key| key.starts_with("pod-")).count(), 30);
    assert_eq!((tenant.store.count(PODS).await, ksr.metric("ksr_objects_not_stored").await), (30, 0.0));
}

#[tokio::test]
async fn a_value_too_large_for_any_request_is_named_and_holds_up_no_other() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--max-request-bytes=50000"])).await;
    tenant.add("before").await;
    tenant.add_padded("huge", 200_000).await;
    let ksr = tenant.ksr().ready().await;
    tenant.add("after").await;
    tenant.holds_exactly(&["before", "after"]).await;
    ksr.wait_for_log(&format!("{}/huge", tenant.namespace)).await;
    eventually_eq("it is counted", async || ksr.metric("ksr_objects_not_stored").await, 1.0).await;

    let slimmed = serde_json::json!({"metadata": {"annotations": null}});
    tenant.kube.patch(&harness::objects::pod(&tenant.namespace, "huge"), slimmed).await;
    tenant.arrives("huge", 0).await;
    eventually_eq("it is no longer counted", async || ksr.metric("ksr_objects_not_stored").await, 0.0).await;
}

#[tokio::test]
async fn reads_and_watch_replies_larger_than_4_mib_are_taken_whole() {
    let tenant = Tenant::with_etcd(KSR, Etcd::started(&["--max-request-bytes=10000000"])).await;
    tenant.add("web").await;
    for index in 0..70 {
        tenant.store.put(&tenant.key(&format!("stale-{index}")), vec![b'x'; 80_000]).await;
    }
    let ksr = tenant.ksr_with("etcd: {lease: 60s, operation-timeout: 30s}").ready().await;
    assert_eq!(tenant.store.count(PODS).await, 1);

    tenant.store.put(&tenant.key("web"), vec![b'x'; 5 << 20]).await;
    eventually("it is repaired", async || ksr.metric("ksr_writes_total{operation=\"update\"").await == 1.0).await;
    tenant.arrives("web", 0).await;
    assert_eq!(ksr.metric("ksr_resyncs_total{reflector=\"contiv/pods\"}").await, 1.0, "the watch carried it");
}
