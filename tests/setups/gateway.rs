//! Tests the gateway in front of a real etcd. `tests/conformance` runs it as the chart installs it.

use std::time::{Duration, SystemTime};

use harness::etcd_client::{Client, GetOptions, Txn, TxnOp, WatchOptions};
use harness::objects::{namespaced, pod};
use harness::{Certificates, Etcd, Ksr, Launch, Relay, Tenant, V1};
use harness::{eventually, eventually_eq, free_port, tls_client, try_changes};
use serde_json::json;

use crate::support::{KSR, run};

const PODS: &str = "schemas: [v1]\n";
const WATCHERS: &str = "etcd_debugging_mvcc_watcher_total";

struct Guarded {
    tenant: Tenant,
    certificates: Certificates,
    port: u16,
}

impl Guarded {
    async fn start(etcd_flags: &[&str]) -> Self {
        let tenant = Tenant::with_etcd(KSR, Etcd::with_socket(etcd_flags)).await;
        Self { tenant, certificates: Certificates::issue(), port: free_port() }
    }

    fn ksr(&self, yaml: &str) -> Launch {
        let launch = self.tenant.ksr_with(&(self.certificates.gateway_settings(self.port) + yaml));
        launch.env("KSR_ETCD_ENDPOINTS", self.tenant.etcd.socket())
    }

    fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    async fn agent(&self) -> Client {
        tls_client(&self.address(), self.certificates.folder(), Some(self.certificates.folder())).await
    }

    async fn can_read(&self) -> bool {
        self.agent().await.get(V1, None).await.is_ok()
    }
}

async fn until_gateway_says(ksr: &Ksr, text: &str) {
    eventually(&format!("the gateway says {text:?}"), async || ksr.get("/readyz/gateway").await.1.contains(text)).await;
}

#[tokio::test]
async fn an_agent_can_read_and_can_change_nothing_and_a_stranger_cannot_read() {
    let unguarded = Etcd::started(&["--bcrypt-cost=4"]).await;
    for (change, outcome) in try_changes(&mut unguarded.store().await.0).await {
        assert_eq!(outcome, Ok(()), "{change}");
    }

    let guarded = Guarded::start(&[]).await;
    let ksr = guarded.ksr(PODS).spawn();
    until_gateway_says(&ksr, "ok").await;
    let mut agent = guarded.agent().await;
    let outcomes = try_changes(&mut agent).await;
    for (change, outcome) in &outcomes {
        assert!(outcome.as_ref().is_err_and(|why| why.contains("permission denied")), "{change}: {outcome:?}");
    }
    assert_eq!(ksr.metric("ksr_gateway_refusals_total{reason=\"call\"}").await, outcomes.len() as f64);
    assert!(agent.get(V1, Some(GetOptions::new().with_prefix())).await.unwrap().count() > 0);

    let own = guarded.certificates.folder();
    let other = Certificates::issue();
    for mut stranger in [
        tls_client(&guarded.address(), own, None).await,
        tls_client(&guarded.address(), own, Some(other.folder())).await,
        Client::connect([guarded.address()], None).await.unwrap(),
    ] {
        assert!(stranger.get(V1, None).await.is_err());
    }
    let handshakes = async || ksr.metric("ksr_gateway_refusals_total{reason=\"handshake\"}").await >= 3.0;
    eventually("the refusals are counted", handshakes).await;
    ksr.wait_for_log("peer did not return a certificate").await;
    assert!(ksr.log().contains("not a read: /etcdserverpb.KV/Put"), "{}", ksr.log());
}

#[tokio::test]
async fn it_admits_agents_only_to_a_complete_store_and_drops_them_with_it() {
    let mut guarded = Guarded::start(&[]).await;
    let api = &guarded.tenant.api;
    let relay = Relay::to(api.port).await;
    relay.cut();
    let kubeconfig = api.kubeconfig_for(json!({"token": api.admin.token}), relay.port);
    let ksr = guarded.ksr(PODS).env("KSR_KUBECONFIG", kubeconfig).spawn();
    until_gateway_says(&ksr, "not complete").await;
    assert!(!guarded.can_read().await);

    relay.repair();
    until_gateway_says(&ksr, "ok").await;
    let mut watch = guarded.agent().await.watch("/quiet", None).await.unwrap();
    assert!(watch.message().await.unwrap().unwrap().created());
    relay.cut();
    eventually("ksr has lost the API server", async || ksr.metric("ksr_api_server_up").await == 0.0).await;
    assert!(guarded.can_read().await);

    guarded.tenant.etcd.wipe();
    assert!(!matches!(watch.message().await, Ok(Some(_))));
    ksr.wait_for_log("the gateway has no etcd").await;
    guarded.tenant.etcd.start().await;
    assert!(!guarded.can_read().await);
    until_gateway_says(&ksr, "not complete").await;
    assert!(!guarded.can_read().await);
    relay.repair();
    eventually("agents can read again", async || guarded.can_read().await).await;
}

#[tokio::test]
async fn a_replica_that_is_cut_off_sends_away_only_the_clients_that_watch() {
    let guarded = Guarded::start(&[]).await;
    let api = &guarded.tenant.api;
    let relay = Relay::to(api.port).await;
    let kubeconfig = api.kubeconfig_for(json!({"token": api.admin.token}), relay.port);
    let ksr = guarded.ksr(PODS).env("KSR_KUBECONFIG", kubeconfig).spawn();
    until_gateway_says(&ksr, "ok").await;
    let mut reader = guarded.agent().await;
    reader.get(V1, None).await.unwrap();
    let mut watch = guarded.agent().await.watch("/quiet", None).await.unwrap();
    assert!(watch.message().await.unwrap().unwrap().created());

    relay.cut();
    until_gateway_says(&ksr, "out of reach").await;
    ksr.wait_for_log("try another replica").await;
    assert!(watch.message().await.is_err());
    eventually_eq("the reader is left", async || ksr.metric("ksr_gateway_connections").await, 1.0).await;
    reader.get(V1, None).await.unwrap();
}

#[tokio::test]
async fn new_certificates_need_no_restart_and_broken_files_do_no_harm() {
    let guarded = Guarded::start(&[]).await;
    let ksr = guarded.ksr(PODS).spawn();
    until_gateway_says(&ksr, "ok").await;
    let mut connected = guarded.agent().await;
    connected.get(V1, None).await.unwrap();
    let folder = guarded.certificates.folder();
    let series = format!("ksr_gateway_certificate_expiry_timestamp_seconds{{file=\"{}/ca.crt", folder.display());
    let expiry = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(ksr.metric(&series).await);
    // The test's certificates expire at the start of the year 4096.
    assert_eq!(humantime::format_rfc3339(expiry).to_string(), "4096-01-01T00:00:00Z");

    std::fs::write(folder.join("gateway.key"), "").unwrap();
    ksr.wait_for_log("gateway.key holds no usable private key").await;
    assert!(guarded.can_read().await);
    guarded.certificates.replace();
    eventually("the new certificates work", async || guarded.can_read().await).await;
    connected.get(V1, None).await.unwrap();
    assert_eq!(ksr.log().matches("admits agents").count(), 1);

    run("openssl", folder, "x509 -in gateway.crt -key gateway.key -days -1 -out gateway.crt").unwrap();
    ksr.wait_for_log("gateway.crt has expired").await;
    let check = guarded.ksr(PODS).args(&["check"]).run().await;
    assert!(check.code == 1 && check.stdout.contains("gateway.crt has expired"), "{check:?}");
}

#[tokio::test]
async fn an_agent_that_does_not_read_holds_up_no_other_and_leaves_nothing_behind() {
    let guarded = Guarded::start(&[]).await;
    let Tenant { store, etcd, .. } = &guarded.tenant;
    let launch = Launch::new(KSR).config(&guarded.certificates.gateway_settings(guarded.port));
    let _gateway = launch.env("KSR_ETCD_ENDPOINTS", etcd.socket()).args(&["gateway"]).spawn();
    eventually("agents can read", async || guarded.can_read().await).await;

    let relay = Relay::to(guarded.port).await;
    let folder = guarded.certificates.folder();
    let mut frozen = tls_client(&relay.endpoint(), folder, Some(folder)).await;
    let mut watches = Vec::new();
    for _ in 0..20 {
        watches.push(frozen.watch("/large/", Some(WatchOptions::new().with_prefix())).await.unwrap());
    }
    eventually_eq("etcd has the watchers", async || etcd.metric(WATCHERS).await, 20.0).await;
    relay.stall_each_after(Some(0));
    for number in 0..4 {
        store.put(&format!("/large/{number}"), vec![0; 500_000]).await;
    }
    let all = Some(GetOptions::new().with_prefix());
    assert_eq!(guarded.agent().await.get("/large/", all).await.unwrap().kvs().len(), 4);

    let read = |bytes| Txn::new().and_then([TxnOp::get(vec![b'k'; bytes], None)]);
    let agent = guarded.agent().await;
    let large_reads = (0..20).map(async |_| agent.kv_client().txn(read(1_000_000)).await);
    futures_util::future::try_join_all(large_reads).await.unwrap();
    assert!(agent.kv_client().txn(read(2_000_000)).await.is_err());

    drop(relay);
    eventually_eq("the watchers are gone", async || etcd.metric(WATCHERS).await, 0.0).await;
}

#[tokio::test]
async fn ksr_frees_a_full_etcd_by_itself() {
    let guarded = Guarded::start(&["--quota-backend-bytes=3000000"]).await;
    let Tenant { store, kube, namespace, .. } = &guarded.tenant;
    let custom = "custom: [{name: maps, resource: configmaps, prefix: /maps/}]\n";
    let ksr = guarded.ksr(&format!("{PODS}{custom}etcd: {{reclaim-space: true}}")).spawn();
    until_gateway_says(&ksr, "ok").await;
    let map = namespaced("v1", "ConfigMap", namespace, "large", json!({}));
    kube.create(&map).await;
    eventually("ksr has freed the space", async || {
        kube.patch(&map, json!({"data": {"text": format!("{:010}", fastrand::u32(..)).repeat(20_000)}})).await;
        ksr.log().contains("has dropped its history")
    })
    .await;
    kube.create(&pod(namespace, "web")).await;
    store.wait_for(&format!("{V1}pods/{namespace}/web")).await;
    assert_eq!(ksr.log().matches("admits agents").count(), 1);
}

#[tokio::test]
async fn settings_that_would_leave_a_way_around_it_are_refused() {
    let certificates = Certificates::issue();
    let whole = certificates.gateway_settings(free_port());
    for (yaml, message) in [
        (whole.clone(), "give one unix:// endpoint"),
        ("gateway: {listen: ':9192', cert-file: a, key-file: b}".to_owned(), "client-ca-files"),
        (whole.replace("gateway.key", "tls.key"), "are not a pair"),
        (whole.replace("127.0.0.1:", "port "), "gateway.listen"),
        (String::new(), "there is no `gateway` section"),
    ] {
        let ran = Launch::new(KSR).config(&yaml).args(&["gateway"]).run().await;
        assert!(ran.code == 2 && ran.stderr.contains(message), "{yaml}: {ran:?}");
    }
}
