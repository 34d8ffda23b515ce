//! Tests that both clients, and ksr itself, get past the failed member of a three-member etcd.

use harness::{Etcd, Fleet, Ksr, Relay, World, eventually};

use crate::support::*;

/// Everything here is connected to the third member, and could also reach the other two.
struct Scene {
    /// The world has the first member.
    world: World,
    second: Etcd,
    third: Etcd,
    /// These lead to the first two members.
    relays: [Relay; 2],
    instances: Vec<Ksr>,
    agents: [Fleet; 2],
}

impl Scene {
    async fn new() -> Self {
        let [first, second, third] = Etcd::cluster_with_follower().await;
        let relays = [Relay::to(first.port).await, Relay::to(second.port).await];
        relays.iter().for_each(Relay::cut);
        let endpoints = [relays[0].endpoint(), relays[1].endpoint(), third.endpoint()];
        let world = World::with_etcd(KSR, async { first }).await;
        for name in ["kept", "revoked"] {
            world.kube.create(&on_n1(name)).await;
        }
        let mut instances = Vec::new();
        for _ in ["leader", "standby"] {
            instances.push(world.ksr().args(&FIREWALL).env("KSR_ETCD_ENDPOINTS", endpoints.join(",")).ready().await);
        }
        let agents = fleets(&endpoints, "", &vec!["n1".to_owned(); 5]);
        until_all_have(&agents, &["kept", "revoked"]).await;
        relays.iter().for_each(Relay::repair);
        Self { world, second, third, relays, instances, agents }
    }

    async fn all_move_on(&self) {
        self.world.kube.delete(&on_n1("revoked")).await;
        until_all_have(&self.agents, &["kept"]).await;
        until_all(&self.agents, "have lost one pod", |agent| agent.removed_pods().count() == 1).await;
        for ksr in &self.instances {
            let has_moved = async || {
                let etcd = &ksr.status().await["etcd"];
                etcd["connected"] == true && etcd["address"] != self.third.endpoint()
            };
            eventually("ksr has another member", has_moved).await;
        }
        let endpoints = [self.third.endpoint(), self.relays[0].endpoint(), self.relays[1].endpoint()];
        until_all_have(&fleets(&endpoints, "", &vec!["n1".to_owned(); 10]), &["kept"]).await;
    }
}

#[tokio::test]
async fn a_lagging_member_is_left_and_those_who_have_no_other_say_behind() {
    let scene = Scene::new().await;
    let confined = fleets(&[scene.third.endpoint()], "", &["n1".to_owned()]);
    until_all_have(&confined, &["kept", "revoked"]).await;
    scene.third.lag(&[&scene.world.etcd, &scene.second]).await;
    scene.all_move_on().await;
    until_all(&confined, "are behind", |agent| agent.says("behind") && agent.contents.pods.len() == 2).await;

    scene.world.etcd.repair();
    scene.second.repair();
    until_all_have(&confined, &["kept"]).await;
}

#[tokio::test]
async fn a_member_that_is_cut_from_its_peers_is_left() {
    let scene = Scene::new().await;
    scene.third.cut_off(&[&scene.world.etcd, &scene.second]).await;
    scene.all_move_on().await;
}

#[tokio::test]
async fn a_member_that_has_frozen_is_left() {
    let scene = Scene::new().await;
    scene.third.process().pause();
    scene.all_move_on().await;
}

#[tokio::test]
async fn a_dead_member_is_left() {
    let mut scene = Scene::new().await;
    scene.third.stop();
    scene.all_move_on().await;
}
