//! Tests the probes through an outage of etcd.

use std::time::{SystemTime, UNIX_EPOCH};

use harness::objects::pod;
use harness::{Ksr, Tenant, eventually};
use serde_json::Value;

use crate::{KSR, key_in};

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

async fn assert_stock_probes_pass(ksr: &Ksr, started: u64) {
    for path in ["/liveness", "/readiness"] {
        let (code, body) = ksr.get(path).await;
        let body: Value = serde_json::from_str(&body).unwrap();
        assert_eq!((code, &body["state"]), (200, &1.into()), "{path}: {body}");
        assert_eq!(body["build_version"], env!("CARGO_PKG_VERSION"));
        for field in ["start_time", "last_change", "last_update"] {
            assert!((started..=now()).contains(&body[field].as_u64().unwrap()), "{path}: {field} in {body}");
        }
    }
    for path in ["/livez", "/stats", "/metrics"] {
        assert_eq!(ksr.get(path).await.0, 200, "{path}");
    }
}

#[tokio::test]
async fn an_outage_of_etcd_fails_only_readyz_which_says_why() {
    let mut tenant = Tenant::start(KSR).await;
    let started = now();
    let ksr = tenant.ksr().ready().await;
    assert_stock_probes_pass(&ksr, started).await;

    tenant.etcd.stop();
    let cause = format!("etcd: cannot reach etcd at {}", tenant.etcd.endpoint());
    eventually("/readyz names etcd", async || {
        let (code, body) = ksr.get("/readyz").await;
        code == 503 && body.starts_with(&cause) && body.contains("refused")
    })
    .await;
    assert_stock_probes_pass(&ksr, started).await;
    tenant.kube.create(&pod(&tenant.namespace, "meanwhile")).await;

    tenant.etcd.start().await;
    ksr.wait_until_ready().await;
    tenant.etcd.store().await.wait_for(&key_in(&tenant, "pod", "meanwhile")).await;
    assert_stock_probes_pass(&ksr, started).await;
}
