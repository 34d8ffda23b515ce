//! Tests the agent client when nothing fails.

use harness::etcd_client::{ConnectOptions, Permission};
use harness::objects::{pod, with};
use harness::{Tenant, V1};
use ksr::client::{Client, Event, Stale};
use ksr::v1::{NetworkPolicy, Pod};
use serde_json::{Value, json};

use crate::support::*;

fn on_node(tenant: &Tenant, name: &str, node: &str) -> Value {
    with(pod(&tenant.namespace, name), json!({"spec": {"nodeName": node}}))
}

#[tokio::test]
async fn no_policies_differs_from_not_synced_and_quiet_from_dead() {
    let tenant = Tenant::start(KSR).await;
    let mut policies = Client::new([tenant.etcd.endpoint()]).unwrap().watch::<NetworkPolicy>();
    assert_eq!(policies.next().await, Event::Stale(Stale::Incomplete));
    assert!(policies.objects().is_none());

    let mut ksr = start(&tenant, "").await;
    assert_eq!(summaries(&until_fresh_with(&mut policies, &[]).await), ["snapshot of 0"]);
    ksr.terminate().await;
    assert_eq!(policies.next().await, Event::Stale(Stale::NoReflector));
}

#[tokio::test]
async fn gives_a_snapshot_and_then_changes_of_one_namespace() {
    let (tenant, _ksr) = reflected("").await;
    let old = tenant.kube.create(&pod(&tenant.namespace, "old")).await;
    tenant.store.wait_for(&key::<Pod>(&old)).await;
    let client = Client::new([tenant.etcd.endpoint()]).unwrap();
    let mut look_alike = client.watch_namespace::<Pod>(&tenant.namespace[..8]);
    assert_eq!(summaries(&until_fresh_with(&mut look_alike, &[]).await), ["snapshot of 0"]);
    let mut pods = client.watch_namespace::<Pod>(&tenant.namespace);
    assert_eq!(summaries(&until_fresh_with(&mut pods, &["old"]).await), ["snapshot of 1"]);

    tenant.kube.label(&old, "app", "web").await;
    let Event::Put { key, object } = pods.next().await else { panic!("not a put") };
    assert_eq!(
        (&key, &*object.metadata.as_ref().unwrap().labels["app"]),
        (&format!("{}/old", tenant.namespace), "web")
    );
    tenant.kube.delete(&old).await;
    assert_eq!(summaries(&until_fresh_with(&mut pods, &[]).await).last().unwrap(), "delete old");
}

#[tokio::test]
async fn an_etcd_role_confines_an_agent_to_its_node() {
    let mut tenant = Tenant::start(KSR).await;
    let mut admin = tenant.store.0.clone();
    for name in ["root", "agent"] {
        admin.user_add(name, "secret", None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    for prefix in ["pods-by-node/node-1/", "status/pods-by-node/"] {
        admin.role_grant_permission("agent", Permission::read(format!("{V1}{prefix}")).with_prefix()).await.unwrap();
    }
    admin.auth_enable().await.unwrap();
    tenant.etcd.options = ConnectOptions::new().with_user("root", "secret");
    let _ksr = start(&tenant, "resources: {pods-by-node: true}\netcd: {user: root, password: secret}").await;
    let mine = tenant.kube.create(&on_node(&tenant, "mine", "node-1")).await;
    tenant.kube.create(&on_node(&tenant, "theirs", "node-10")).await;

    let client = Client::new([tenant.etcd.endpoint()]).unwrap().with_user("agent", "secret");
    let mut pods = client.watch_node("node-1");
    until_fresh_with(&mut pods, &["mine"]).await;
    assert!(pods.objects().unwrap().contains_key(&format!("{}/mine", tenant.namespace)));
    tenant.kube.delete(&mine).await;
    until_fresh_with(&mut pods, &[]).await;
    for mut forbidden in [client.watch_node("node-10"), client.watch()] {
        let denied =
            |event: &Event<Pod>| matches!(event, Event::Stale(why) if why.to_string().contains("denies access"));
        assert_eq!(summaries(&events_until(&mut forbidden, |_, event| denied(event)).await), [""; 0]);
    }
}

#[tokio::test]
async fn a_value_that_cannot_be_decoded_is_reported_and_the_stream_goes_on() {
    let (tenant, mut ksr) = reflected("").await;
    let web = tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let mut pods = Client::new([tenant.etcd.endpoint()]).unwrap().watch::<Pod>();
    until_fresh_with(&mut pods, &["web"]).await;
    // A running ksr might repair a value before the agent has seen it.
    ksr.terminate().await;
    for junk in [&b"\xff\xff"[..], b"{not json", b""] {
        tenant.store.put(&key::<Pod>(&web), junk).await;
        let events = events_until(&mut pods, |_, event| matches!(event, Event::Undecodable { .. })).await;
        assert_eq!((summaries(&events), names(&pods)), (vec!["undecodable web".to_owned()], vec!["web"]));
    }
    tenant.kube.create(&pod(&tenant.namespace, "zoo")).await;
    let _ksr = start(&tenant, "").await;
    assert_eq!(summaries(&until_fresh_with(&mut pods, &["web", "zoo"]).await), ["put zoo"]);
}
