//! Tests the counters in `status/gauges` and `/stats`.

use harness::objects::pod;
use harness::{Tenant, eventually_eq};

use crate::{KSR, key, key_in};

const GAUGES: [&str; 9] =
    ["adds", "updates", "deletes", "resyncs", "addErrors", "updateErrors", "deleteErrors", "resyncErrors", "argErrors"];
const REFLECTORS: [&str; 7] = ["Namespace", "Node", "Pod", "Service", "Endpoints", "NetworkPolicy", "SfcPod"];

#[tokio::test]
async fn writes_are_counted_in_etcd_and_in_stats() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let store = &tenant.store;
    let ksr = tenant.ksr_with("resources: {nodes: true, namespaces: true}").ready().await;
    for name in ["a", "b", "c"] {
        kube.create(&pod(&tenant.namespace, name)).await;
        store.wait_for(&key_in(&tenant, "pod", name)).await;
    }
    for name in ["a", "b"] {
        kube.label(&pod(&tenant.namespace, name), "seen", "yes").await;
        store.wait_for_field(&key_in(&tenant, "pod", name), "/labels/seen", "yes").await;
    }
    kube.delete(&pod(&tenant.namespace, "c")).await;

    let gauges = key("status/gauges");
    store.wait_for_field(&gauges, "/podStats/Deletes", "1").await;
    let stored = store.json(&gauges).await;
    let stats: ksr::contiv::Stats = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(stats).unwrap(), stored, "it is not canonical proto3 JSON");
    assert_eq!(stored.as_object().unwrap().len(), REFLECTORS.len());
    let pods = stats.pod_stats.unwrap();
    assert_eq!((pods.adds, pods.updates, pods.deletes, pods.resyncs), (3, 2, 1, 1));

    let read = async |gauge: &str, reflector: &str| {
        let series = format!("{gauge}{{node=\"contiv-ksr\",reflectorType=\"{reflector}\"}} ");
        ksr.get("/stats").await.1.lines().find_map(|line| line.strip_prefix(&series)?.parse::<u64>().ok())
    };
    for (gauge, count) in GAUGES.into_iter().zip([3, 2, 1, 1, 0, 0, 0, 0, 0]) {
        eventually_eq(gauge, async || read(gauge, "Pod").await, Some(count)).await;
        for reflector in REFLECTORS {
            assert!(read(gauge, reflector).await.is_some(), "{reflector} has no {gauge}");
        }
    }
    assert!(ksr.metric("process_resident_memory_bytes").await > 0.0);
}
