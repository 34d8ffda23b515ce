//! Tests both clients with hundreds of sets, at a distance and after an outage. The tests write the keys themselves.

use std::time::Duration;

use harness::etcd_client::{PutOptions, Txn, TxnOp};
use harness::{Agent, Distance, Etcd, Relay, Store, V1};
use serde_json::json;

use crate::support::*;

async fn put_all(store: &Store, entries: impl Iterator<Item = (String, String)>) {
    for batch in Vec::from_iter(entries.map(|(key, value)| TxnOp::put(key, value, None))).chunks(128) {
        store.0.kv_client().txn(Txn::new().and_then(batch)).await.unwrap();
    }
}

/// Starts an etcd with one pod on `n1`, and with 500 sets of one peer each. The pod's policy names `named` of them.
async fn start_store(named: usize) -> (Etcd, Store) {
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let member = json!({"member": {"ips": ["10.0.0.1"]}}).to_string();
    put_all(&store, (0..500).map(|set| (format!("{V1}firewall/sets/peers/{set}/shop/web"), member.clone()))).await;
    name_sets(&store, named).await;
    let pod = json!({"pod": {"name": "shop/db", "policySets": ["db"]}});
    store.put(&format!("{V1}firewall/nodes/n1/shop/db"), pod.to_string()).await;
    store.put(&format!("{V1}status/firewall/complete"), "").await;
    let heartbeats = Heartbeats::of(&store).await;
    let leased = PutOptions::new().with_lease(heartbeats.lease);
    store.0.kv_client().put(format!("{V1}status/firewall/live"), "", Some(leased)).await.unwrap();
    tokio::spawn(heartbeats.run());
    (etcd, store)
}

async fn name_sets(store: &Store, count: usize) {
    let peers = Vec::from_iter((0..count).map(|set| json!({"set": set.to_string()})));
    let policy = json!({"policy": {"name": "shop/db", "ingress": [{"action": "ACTION_ALLOW", "peers": peers}]}});
    store.put(&format!("{V1}firewall/sets/policies/db/db"), policy.to_string()).await;
}

async fn revoke(store: &Store) {
    store.delete(&format!("{V1}firewall/sets/peers/0/shop/web")).await;
}

fn has_sets(count: usize) -> impl Fn(&Agent) -> bool {
    move |agent| agent.is_current() && agent.contents.sets.len() == count
}

#[tokio::test]
async fn a_fleet_recovers_from_an_outage_in_which_etcd_took_many_other_keys() {
    let (etcd, store) = start_store(200).await;
    let relay = Relay::to(etcd.port).await;
    let agents = fleets(&[relay.endpoint()], "", &vec!["n1".to_owned(); 100]);
    until_all(&agents, "have their sets", has_sets(200)).await;
    relay.cut();
    put_all(&store, (0..200_000).map(|number| (format!("/other/{number}"), String::new()))).await;
    revoke(&store).await;
    relay.repair();
    until_all(&agents, "have the revocation", has_sets(199)).await;
    // The first state came from a read. This change shows that the watchers have caught up too.
    store.delete(&format!("{V1}firewall/sets/peers/199/shop/web")).await;
    until_all(&agents, "have the next change", has_sets(198)).await;
}

/// The seeded histories check how soon a distant reader has its first state.
#[tokio::test]
async fn a_distant_reader_reads_new_sets_together_and_says_that_it_is_behind_meanwhile() {
    let (etcd, store) = start_store(1).await;
    let distance = Distance::to(etcd.port, Duration::from_millis(500)).await;
    let agents = fleets(std::slice::from_ref(&distance.endpoint), "", &["n1".to_owned()]);
    until_all(&agents, "have their set", has_sets(1)).await;

    name_sets(&store, 500).await;
    revoke(&store).await;
    // A request for each set would take longer than a test may wait.
    until_all(&agents, "have the new sets", has_sets(499)).await;
    let was_behind = |agent: &Agent| agent.statuses.ends_with(&["behind".to_owned(), "current".to_owned()]);
    until_all(&agents, "have said that they were behind", was_behind).await;
}
