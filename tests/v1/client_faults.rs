//! Tests the agent client when etcd fails.

use harness::objects::pod;
use harness::{Ksr, Relay, Tenant, V1, eventually_eq};
use ksr::client::{Client, Event, Stale, Watch};
use ksr::v1::Pod;

use crate::support::*;

/// ksr then writes one key in each transaction, so that an agent can see a half-filled store.
const SLOWLY: &str = "etcd: {writes-per-second: 10}";

struct Scene {
    tenant: Tenant,
    ksr: Ksr,
    relay: Relay,
    pods: Watch<Pod>,
}

impl Scene {
    /// Starts an agent behind a relay, and waits until it has seen pods `a` to `d`.
    async fn new() -> Self {
        let (tenant, ksr) = reflected(SLOWLY).await;
        let relay = Relay::to(tenant.etcd.port).await;
        let pods = Client::new([relay.endpoint()]).unwrap().watch();
        let mut scene = Self { tenant, ksr, relay, pods };
        scene.change(&["a", "b", "c", "d"], &[]).await;
        until_fresh_with(&mut scene.pods, &["a", "b", "c", "d"]).await;
        scene
    }

    async fn change(&self, created: &[&str], deleted: &[&str]) {
        for name in created {
            self.tenant.kube.create(&pod(&self.tenant.namespace, name)).await;
        }
        for name in deleted {
            self.tenant.kube.delete(&pod(&self.tenant.namespace, name)).await;
        }
    }

    /// Waits until the agent equals the cluster. Returns the events that it received on the way, sorted.
    async fn catch_up(&mut self, expected: &[&str]) -> Vec<String> {
        let mut events = summaries(&until_fresh_with(&mut self.pods, expected).await);
        events.sort();
        events
    }

    async fn until_stale(&mut self, stale: Stale) {
        let events = events_until(&mut self.pods, |_, event| *event == Event::Stale(stale.clone())).await;
        assert_eq!(summaries(&events), [""; 0]);
    }
}

#[tokio::test]
async fn a_wipe_deletes_no_live_object() {
    let mut scene = Scene::new().await;
    scene.tenant.etcd.wipe();
    scene.change(&["e"], &["b"]).await;
    scene.tenant.etcd.start().await;
    assert_eq!(scene.catch_up(&["a", "c", "d", "e"]).await, ["delete b", "put e"]);
}

#[tokio::test]
async fn an_emptied_store_is_incomplete_until_a_reflector_has_filled_it() {
    let mut scene = Scene::new().await;
    scene.ksr.terminate().await;
    scene.tenant.store.delete_prefix("/ksr/").await;
    scene.until_stale(Stale::Incomplete).await;
    scene.change(&[], &["b"]).await;

    let mut newcomer = Client::new([scene.relay.endpoint()]).unwrap().watch::<Pod>();
    scene.ksr = start(&scene.tenant, SLOWLY).await;
    assert_eq!(scene.catch_up(&["a", "c", "d"]).await, ["delete b"]);
    assert_eq!(summaries(&until_fresh_with(&mut newcomer, &["a", "c", "d"]).await), ["snapshot of 3"]);
}

#[tokio::test]
async fn deletes_that_were_compacted_away_during_a_disconnect_are_reported() {
    let mut scene = Scene::new().await;
    scene.relay.cut();
    assert!(matches!(scene.pods.next().await, Event::Stale(Stale::Disconnected(_))));
    scene.change(&["e"], &["a", "b"]).await;
    let store = &scene.tenant.store;
    let folder = format!("{V1}pods/{}/", scene.tenant.namespace);
    eventually_eq("etcd has the changes", async || store.keys(&folder).await, ["c", "d", "e"]).await;
    store.0.kv_client().compact(store.revision().await, None).await.unwrap();
    scene.relay.repair();
    assert_eq!(scene.catch_up(&["c", "d", "e"]).await, ["delete a", "delete b", "put e"]);
}

#[tokio::test]
async fn a_silent_connection_is_replaced() {
    let mut scene = Scene::new().await;
    scene.relay.silence();
    scene.change(&["e"], &[]).await;
    assert_eq!(scene.catch_up(&["a", "b", "c", "d", "e"]).await, ["put e"]);
}

/// etcd loses the changes. `writes` by others follow before the agent is back, so the revision may not go down.
async fn an_old_backup_is_not_believed(created: &[&str], deleted: &[&str], now: &[&str], writes: usize) {
    let mut scene = Scene::new().await;
    let backup = scene.tenant.etcd.back_up();
    scene.change(created, deleted).await;
    scene.catch_up(now).await;
    scene.relay.cut();
    scene.ksr.terminate().await;

    scene.tenant.etcd.restore(&backup);
    scene.tenant.etcd.start().await;
    let store = scene.tenant.etcd.store().await;
    for _ in 0..writes {
        store.put("/other", "").await;
    }
    scene.relay.repair();
    scene.until_stale(Stale::Incomplete).await;
    scene.ksr = start(&scene.tenant, SLOWLY).await;
    assert_eq!(scene.catch_up(now).await, [""; 0]);
}

#[tokio::test]
async fn a_restore_that_lowers_the_revision_is_noticed() {
    an_old_backup_is_not_believed(&["e"], &["a"], &["b", "c", "d", "e"], 0).await;
}

#[tokio::test]
async fn a_restore_that_brings_back_a_deleted_object_is_noticed() {
    an_old_backup_is_not_believed(&[], &["a"], &["b", "c", "d"], 50).await;
}

#[tokio::test]
async fn a_restore_that_loses_a_new_object_is_noticed() {
    an_old_backup_is_not_believed(&["e"], &[], &["a", "b", "c", "d", "e"], 50).await;
}
