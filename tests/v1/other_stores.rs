//! Tests both clients when their address leads to another store: another replica's, or a restored backup.

use harness::etcd_client::{ConnectOptions, Permission};
use harness::{Agent, Etcd, Fleet, Relay, V1, World, eventually_within};

use crate::support::*;

async fn with_pods(names: &[&str]) -> World {
    let world = World::with_etcd(KSR, Etcd::started(&["--bcrypt-cost=4"])).await;
    for name in names {
        world.kube.create(&on_n1(name)).await;
    }
    world
}

/// Checks that each agent has lost only the pod `revoked`, and has never had it back.
fn assert_no_step_back(agents: &[Fleet]) {
    let changes = |agent: &mut Agent| {
        let of_revoked = agent.pod_changes.iter().filter(|change| change.pod.ends_with("/revoked")).count();
        (of_revoked, agent.removed_pods().count())
    };
    assert_eq!(Vec::from_iter(agents.iter().flat_map(|fleet| fleet.each(changes))), [(2, 1); 2]);
}

#[tokio::test]
async fn another_replica_that_is_a_moment_behind_does_not_undo_a_revocation() {
    let (world, other_etcd) = tokio::join!(with_pods(&["kept", "revoked"]), Etcd::started(&[]));
    // The other replica starts first, so its term is the older one.
    let other =
        world.ksr().config("etcd: {lease: 120s}").args(&FIREWALL).env("KSR_ETCD_ENDPOINTS", other_etcd.endpoint());
    let other = other.ready().await;
    let _ksr = world.ksr().args(&FIREWALL).ready().await;
    let relays = [Relay::to(world.etcd.port).await, Relay::to(other_etcd.port).await];
    relays[1].cut();
    let agents = fleets(&relays.each_ref().map(Relay::endpoint), "", &["n1".to_owned()]);
    until_all_have(&agents, &["kept", "revoked"]).await;

    other.pause();
    world.kube.delete(&on_n1("revoked")).await;
    world.kube.create(&on_n1("new")).await;
    until_all_have(&agents, &["kept", "new"]).await;
    relays[0].cut();
    relays[1].repair();
    until_all(&agents, "wait for the other replica", |agent| agent.says("incomplete")).await;
    other.resume();
    world.kube.create(&on_n1("newer")).await;
    until_all_have(&agents, &["kept", "new", "newer"]).await;
    assert_no_step_back(&agents);
}

#[tokio::test]
async fn a_backup_is_not_trusted_however_long_its_lease_lasts() {
    let mut world = with_pods(&["kept", "revoked"]).await;
    let ksr = world.ksr().config("etcd: {lease: 120s}").args(&FIREWALL).ready().await;
    let agents = fleets(&[world.etcd.endpoint()], "", &["n1".to_owned()]);
    until_all_have(&agents, &["kept", "revoked"]).await;
    let backup = world.etcd.back_up();
    world.kube.delete(&on_n1("revoked")).await;
    world.kube.create(&on_n1("new")).await;
    until_all_have(&agents, &["kept", "new"]).await;
    drop(ksr);
    world.etcd.restore(&backup);
    world.etcd.start().await;

    let store = world.etcd.store().await;
    let lease = store.get(&format!("{V1}status/firewall/live")).await.unwrap().lease();
    let has_lasted = async || match store.0.lease_client().time_to_live(lease, None).await.unwrap().ttl() {
        ..50 => Ok(()),
        left => Err(format!("{left} s are left")),
    };
    eventually_within(std::time::Duration::from_secs(120), "the lease has lasted for over a minute", has_lasted).await;
    until_all(&agents, "distrust the backup", |agent| agent.says("incomplete")).await;

    store.0.lease_client().revoke(lease).await.unwrap();
    let _ksr = world.ksr().args(&FIREWALL).spawn();
    until_all_have(&agents, &["kept", "new"]).await;
    assert_no_step_back(&agents);
}

/// The agents' role has these prefixes for the markers. Their tokens are from the future of the restored etcd.
async fn agents_with_a_password_get_through_a_restore(markers: &[&str]) {
    let mut world = with_pods(&["kept", "revoked"]).await;
    let mut admin = world.store.0.clone();
    for name in ["root", "agent"] {
        admin.user_add(name, "secret", None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    for prefix in [&["firewall/nodes/n1/", "firewall/sets/"], markers].concat() {
        admin.role_grant_permission("agent", Permission::read(format!("{V1}{prefix}")).with_prefix()).await.unwrap();
    }
    admin.auth_enable().await.unwrap();
    world.etcd.options = ConnectOptions::new().with_user("root", "secret");
    let _ksr = world.ksr().config("etcd: {user: root, password: secret}").args(&FIREWALL).ready().await;
    let backup = world.etcd.back_up();
    let store = world.etcd.store().await;
    for _ in 0..1000 {
        store.put("/other", "").await;
    }
    let agents = fleets(&[world.etcd.endpoint()], "agent:secret", &["n1".to_owned()]);
    until_all_have(&agents, &["kept", "revoked"]).await;
    world.kube.delete(&on_n1("revoked")).await;
    until_all_have(&agents, &["kept"]).await;

    world.etcd.restore(&backup);
    world.kube.create(&on_n1("new")).await;
    world.etcd.start().await;
    until_all_have(&agents, &["kept", "new"]).await;
    assert_no_step_back(&agents);
}

#[tokio::test]
async fn agents_log_in_again_after_a_restore() {
    agents_with_a_password_get_through_a_restore(&["status/"]).await;
}

#[tokio::test]
async fn agents_on_a_role_without_the_heartbeats_get_through_a_restore() {
    agents_with_a_password_get_through_a_restore(&["status/firewall/", "status/behind/"]).await;
}
