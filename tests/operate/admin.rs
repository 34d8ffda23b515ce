//! Tests the admin port's machine-readable routes.

use std::collections::BTreeSet;

use harness::objects::pod;
use harness::reqwest::{Client, Method};
use harness::{Certificates, Etcd, Tenant, World, eventually, eventually_eq, free_port, repository};
use pprof::protos::{Message, Profile};
use serde_json::json;

use crate::support::*;

const DEBUG_ROUTES: [(Method, &str); 3] = [
    (Method::GET, "/debug/pprof/profile?seconds=1"),
    (Method::POST, "/debug/resync"),
    (Method::POST, "/debug/log-level?level=debug"),
];

#[tokio::test]
async fn status_reports_connections_problems_drift_and_an_outage() {
    let mut tenant = Tenant::start(KSR).await;
    tenant.kube.create(&note(&tenant.namespace, "good", "key", "value")).await;
    tenant.kube.create(&note(&tenant.namespace, "bad", "..", "")).await;
    let ksr = leading(tenant.ksr_with(WITH_NOTES)).await;
    tenant.store.put("/notes/key", "tampered").await;
    let drift = async || column(&ksr.status().await["recent_drift"], "message");
    eventually_eq("the drift is listed", drift, json!(["/notes/key"])).await;

    let status = ksr.status().await;
    assert_eq!(status["leader"], status["identity"]);
    assert_eq!(status["api_server"], json!({"connected": true, "address": tenant.kube.url, "error": null}));
    assert_eq!(status["etcd"], json!({"connected": true, "address": tenant.etcd.endpoint(), "error": null}));
    assert_eq!(column(&status["recent_errors"], "source"), json!(["custom/notes"]));
    let notes = ksr.reflector("custom/notes").await;
    assert_eq!([&notes["objects"], &notes["not_stored"]], [2, 1]);
    assert_eq!(column(&notes["problems"], "object"), json!([format!("{}/bad", tenant.namespace)]));

    tenant.etcd.stop();
    eventually("the outage is listed", async || ksr.status().await["recent_errors"][0]["source"] == "etcd").await;
    let status = ksr.status().await;
    assert_eq!([&status["ready"], &status["is_leader"], &status["etcd"]["connected"]], [false; 3]);
    assert_eq!([ksr.get("/readyz").await.0, ksr.get("/livez").await.0], [503, 200]);
    assert_has(&ksr.get("/").await.1, "not connected");
}

#[tokio::test]
async fn debug_routes_are_off_by_default() {
    let tenant = Tenant::start(KSR).await;
    let ksr = tenant.ksr().ready().await;
    for (method, path) in DEBUG_ROUTES {
        assert_eq!(ksr.request(method, path).await.0, 404, "{path}");
    }
}

#[tokio::test]
async fn debug_routes_change_the_log_level_resync_and_profile() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let ksr = leading(tenant.ksr().args(&["--debug-routes", "--resources=pods"])).await;
    let [(_, profile), (_, resync), (_, log_level)] = DEBUG_ROUTES;
    assert_eq!([ksr.get(resync).await.0, ksr.get(log_level).await.0], [405; 2]);
    assert_eq!(ksr.request(Method::POST, "/debug/log-level?level=loud").await.0, 400);
    assert_eq!(ksr.get("/debug/pprof/profile?seconds=121").await.0, 400);

    assert!(!ksr.log().contains("listing"));
    let reads = ksr.metric("ksr_resyncs_total").await;
    assert_eq!(ksr.request(Method::POST, log_level).await.0, 200);
    assert_eq!(ksr.request(Method::POST, resync).await.0, 202);
    ksr.wait_for_log("listing").await;
    eventually("etcd is read again", async || ksr.metric("ksr_resyncs_total").await > reads).await;

    let http = Client::builder().no_proxy().build().unwrap();
    let has_ksr_in_it = async || {
        let sample = async { http.get(format!("{}{profile}", ksr.url)).send().await.unwrap().bytes().await.unwrap() };
        let keep_busy = async {
            while ksr.get("/metrics").await.0 == 200 {}
            panic!("ksr stopped answering while it was profiled");
        };
        let bytes = tokio::select! { bytes = sample => bytes, never = keep_busy => never };
        Profile::decode(&*bytes).unwrap().string_table.iter().any(|name| name.contains("ksr::admin"))
    };
    eventually("a profile names ksr's functions", has_ksr_in_it).await;
}

#[tokio::test]
async fn the_manual_lists_exactly_the_metrics_that_are_served() {
    let world = World::with_etcd(KSR, Etcd::with_socket(&[])).await;
    let certificates = Certificates::issue();
    // Some metrics have series only while an object is over a limit, and every namespace has a label.
    let settings = "schemas: [v1]\nresources: {firewall: true}\nfirewall: {limits: {labels: 0}}";
    let launch = world.ksr().config(&(certificates.gateway_settings(free_port()) + settings));
    let launch = launch.env("KSR_ETCD_ENDPOINTS", world.etcd.socket());
    let ksr = leading(launch).await;
    eventually("an object is refused", async || ksr.get("/metrics").await.1.contains("ksr_over_limit_cost{")).await;
    let metrics = ksr.get("/metrics").await.1;
    let manual = std::fs::read_to_string(repository().join("docs/operating.md")).unwrap();
    let served: BTreeSet<_> =
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ksr_")?.split(' ').next()).collect();
    let listed: BTreeSet<_> =
        manual.lines().filter_map(|line| line.strip_prefix("| `ksr_")?.split('`').next()).collect();
    assert!(served.contains("ready"));
    assert_eq!(served, listed);
}
