//! Injects the faults, and measures how long ksr takes to recover from each. ksr runs with its default timings.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use harness::objects::{namespace, namespaced};
use harness::{Etcd, Ksr, Relay, World, eventually};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::etcd_path::EtcdPath;
use crate::kinds::{ANNEX_POD, CLUSTERS, NAMESPACES, POD, stamp_in};
use crate::observer::{Observer, VICTIM};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Drift,
    EtcdRestart,
    EtcdWipe,
    EtcdCut,
    EtcdSilent,
    EtcdSilentIdle,
    MemberKilled,
    MemberCutOff,
    MemberLags,
    ApiCut,
    ApiSilent,
    ApiRestart,
    LeaderKilled,
    LeaderPaused,
    LeaderStopped,
    PermissionLost,
}

use Fault::*;

impl Fault {
    pub const ALL: [Self; 16] = [
        Drift,
        EtcdRestart,
        EtcdWipe,
        EtcdCut,
        EtcdSilent,
        EtcdSilentIdle,
        MemberKilled,
        MemberCutOff,
        MemberLags,
        ApiCut,
        ApiSilent,
        ApiRestart,
        LeaderKilled,
        LeaderPaused,
        LeaderStopped,
        PermissionLost,
    ];

    /// Returns a description of what is measured, and the target in seconds if there is one.
    pub fn describe(self) -> (&'static str, Option<u32>) {
        match self {
            Drift => ("junk, delete and stray key", Some(1)),
            EtcdRestart => ("etcd killed; from its return", Some(1)),
            EtcdWipe => ("etcd wiped; from its return", Some(1)),
            EtcdCut => ("etcd cut off; from its return", Some(1)),
            EtcdSilent => ("etcd silent, with a change waiting", Some(4)),
            EtcdSilentIdle => ("etcd silent, idle; until replaced", Some(15)),
            MemberKilled => ("its etcd member killed", Some(1)),
            MemberCutOff => ("its etcd member cut from its peers", Some(6)),
            MemberLags => ("its etcd member lagging", Some(6)),
            ApiCut => ("API server cut off; from its return", None),
            ApiSilent => ("API server silent", Some(10)),
            ApiRestart => ("API server killed; from its return", None),
            LeaderKilled => ("leader killed", Some(6)),
            LeaderPaused => ("leader paused past its lease", Some(6)),
            LeaderStopped => ("leader sent SIGTERM", Some(1)),
            PermissionLost => ("a namespace lost; a change in another", Some(1)),
        }
    }
}

pub struct Rig {
    /// The world has the first of etcd's three members.
    pub world: World,
    /// The faults of one member strike the last.
    other_members: [Etcd; 2],
    pub observer: Observer,
    /// This instance has its own cluster name. It goes through every fault but is never killed, so its memory can be
    /// compared over the whole run.
    pub survivor: Ksr,
    replicas: Vec<Ksr>,
    /// There is a path for each replica, then the survivor's, and then the agents'.
    to_etcd: Vec<EtcdPath>,
    to_api: Relay,
    canary: u64,
}

fn launch(world: &World, to_etcd: &EtcdPath, to_api: &Relay) -> Ksr {
    let kubeconfig = world.api.kubeconfig_for(json!({"token": world.kube.token}), to_api.port);
    let launch = world.ksr().config("resources: {endpoints: true, firewall: true}").env("KSR_KUBECONFIG", kubeconfig);
    launch.env("KSR_ETCD_ENDPOINTS", to_etcd.endpoints().join(",")).args(&["--schema", "contiv,v1"]).spawn()
}

const RBAC: &str = "rbac.authorization.k8s.io/v1";

fn role_binding(namespace: &str) -> Value {
    let subject = json!({"kind": "ServiceAccount", "namespace": NAMESPACES[0], "name": "survivor"});
    namespaced(
        RBAC,
        "RoleBinding",
        namespace,
        "survivor",
        json!({"roleRef": {"kind": "Role", "name": "survivor"}, "subjects": [subject]}),
    )
}

/// Starts the survivor with a list of namespaces, a Role in each, and the right to read nodes and the cluster's
/// identity.
async fn launch_survivor(world: &World, to_etcd: &EtcdPath, to_api: &Relay) -> Ksr {
    let rules = |resources: &[&str]| json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]}]);
    world.kube.create(&namespaced("v1", "ServiceAccount", NAMESPACES[0], "survivor", json!({}))).await;
    for namespace in NAMESPACES {
        world.kube.create(&namespaced(RBAC, "Role", namespace, "survivor", json!({"rules": rules(&["*"])}))).await;
        world.kube.create(&role_binding(namespace)).await;
    }
    let metadata = json!({"name": "survivor"});
    let subjects = &role_binding("")["subjects"];
    for object in [
        json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": metadata, "rules": rules(&["nodes", "namespaces"])}),
        json!({
            "apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": metadata, "subjects": subjects,
            "roleRef": {"kind": "ClusterRole", "name": "survivor"},
        }),
    ] {
        world.kube.create(&object).await;
    }
    let user = json!({"token": world.api.token(NAMESPACES[0], "survivor").await});
    let config = format!("resources: {{endpoints: true, nodes: true}}\nnamespaces: {{include: {NAMESPACES:?}}}");
    let launch = world.ksr().config(&config).env("KSR_KUBECONFIG", world.api.kubeconfig_for(user, to_api.port));
    launch
        .env("KSR_ETCD_ENDPOINTS", to_etcd.endpoints().join(","))
        .args(&["--schema", "v1", "--cluster", CLUSTERS[1]])
        .spawn()
}

impl Rig {
    pub async fn start() -> Self {
        let [first, second, third] = Etcd::cluster_with_follower().await;
        let world = World::with_etcd(env!("CARGO_BIN_EXE_ksr"), async { first }).await;
        world.kube.create(&namespace(NAMESPACES[1])).await;
        world.kube.create(&ANNEX_POD.object("canary", 1)).await;
        for name in ["canary", VICTIM] {
            world.kube.create(&POD.object(name, 1)).await;
        }
        let to_api = Relay::to(world.api.port).await;
        let mut to_etcd = Vec::new();
        for _ in 0..4 {
            to_etcd.push(EtcdPath::to([&world.etcd, &second, &third]).await);
        }
        let replicas = to_etcd[..2].iter().map(|relay| launch(&world, relay, &to_api)).collect();
        let survivor = launch_survivor(&world, &to_etcd[2], &to_api).await;
        let mut observer = Observer::new(world.etcd.endpoint());
        observer.watch_afresh();
        Self { world, other_members: [second, third], observer, survivor, replicas, to_etcd, to_api, canary: 1 }
    }

    pub fn endpoints_for_agents(&self) -> Vec<String> {
        self.to_etcd[3].endpoints()
    }

    fn members(&mut self) -> [&mut Etcd; 3] {
        let [second, third] = &mut self.other_members;
        [&mut self.world.etcd, second, third]
    }

    /// Makes ksr and the agents connect to the last member. Returns the leader's index.
    async fn gather_on_last_member(&mut self) -> usize {
        self.to_etcd.iter().for_each(EtcdPath::cut_all_but_last);
        for (ksr, path) in self.replicas.iter().chain([&self.survivor]).zip(&self.to_etcd) {
            let is_there = async || {
                let etcd = &ksr.status().await["etcd"];
                etcd["connected"] == true && etcd["address"] == path.endpoints()[2]
            };
            eventually("ksr has moved to the last member", is_there).await;
        }
        self.settle().await
    }

    /// Returns the time until the replicas' keys are complete, and include a change that was made during the fault.
    pub async fn inject(&mut self, fault: Fault, random: &mut fastrand::Rng) -> Duration {
        let is_of_member = matches!(fault, MemberKilled | MemberCutOff | MemberLags);
        let leader = if is_of_member { self.gather_on_last_member().await } else { self.settle().await };
        sleep(Duration::from_millis(random.u64(500..1500))).await;
        // Some outages are shorter than the lease, and some longer.
        let outage = Duration::from_millis(random.u64(0..7000));
        let mut since = Instant::now();
        match fault {
            Drift => return self.spoil().await,
            PermissionLost => return self.lose_namespace(outage).await,
            EtcdSilentIdle => {
                let [relay, ..] = self.to_etcd[1 - leader].relays();
                let connections = relay.connections();
                self.to_etcd[1 - leader].relays().iter().for_each(Relay::silence);
                eventually("the standby connects again", async || relay.connections() > connections).await;
                return since.elapsed();
            }
            MemberKilled => self.other_members[1].stop(),
            MemberCutOff => self.other_members[1].cut_off(&[&self.world.etcd, &self.other_members[0]]).await,
            MemberLags => self.other_members[1].lag(&[&self.world.etcd, &self.other_members[0]]).await,
            EtcdRestart => self.members().into_iter().for_each(Etcd::stop),
            EtcdWipe => {
                self.members().into_iter().for_each(Etcd::wipe);
                self.observer.watch_afresh();
            }
            EtcdCut => self.to_etcd.iter().flat_map(EtcdPath::relays).for_each(Relay::cut),
            EtcdSilent => self.to_etcd.iter().flat_map(EtcdPath::relays).for_each(Relay::silence),
            ApiCut => self.to_api.cut(),
            ApiSilent => self.to_api.silence(),
            ApiRestart => {
                self.world.api.stop();
                self.world.api.start().await;
                (self.world.kube, since) = (self.world.api.new_client(), Instant::now());
            }
            LeaderKilled => self.replace(leader),
            LeaderPaused => self.replicas[leader].pause(),
            LeaderStopped => {
                assert!(self.replicas[leader].terminate().await.success());
                self.replace(leader);
            }
        }
        self.change_canary().await;
        if matches!(fault, EtcdRestart | EtcdWipe | EtcdCut | ApiCut) {
            sleep(outage).await;
            if matches!(fault, EtcdRestart | EtcdWipe) {
                join_all(self.members().map(Etcd::start)).await;
                self.world.store = self.world.etcd.store().await;
            }
            self.repair();
            since = Instant::now();
        }
        self.canary_arrives(CLUSTERS[0]).await;
        let took = since.elapsed();
        if fault == LeaderPaused {
            self.replicas[leader].resume();
        }
        if is_of_member {
            // The agents need longer than ksr to notice, and must sometimes have to move.
            sleep(outage * 3).await;
            self.members().into_iter().for_each(|member| member.repair());
        }
        if fault == MemberKilled {
            self.other_members[1].start().await;
        }
        took
    }

    /// Waits until all three instances are ready and have caught up. Returns the leader's index.
    pub async fn settle(&mut self) -> usize {
        self.repair();
        let mut leaders = Vec::new();
        eventually("all are ready, and one replica leads", async || {
            let statuses =
                [self.replicas[0].status().await, self.replicas[1].status().await, self.survivor.status().await];
            leaders = (0..2).filter(|index| statuses[*index]["is_leader"] == true).collect();
            leaders.len() == 1 && statuses.iter().all(|status| status["ready"] == true)
        })
        .await;
        self.change_canary().await;
        for cluster in CLUSTERS {
            self.canary_arrives(cluster).await;
        }
        leaders[0]
    }

    fn repair(&self) {
        self.to_etcd.iter().flat_map(EtcdPath::relays).chain([&self.to_api]).for_each(Relay::repair);
    }

    fn replace(&mut self, index: usize) {
        self.replicas[index] = launch(&self.world, &self.to_etcd[index], &self.to_api);
    }

    async fn change_canary(&mut self) {
        self.canary += 1;
        self.world.kube.patch(&(POD.base)("canary"), POD.patch(self.canary)).await;
    }

    async fn canary_arrives(&self, cluster: &str) {
        let store = &self.world.store;
        let root = format!("/ksr/v1/{cluster}/");
        let is_whole = async || {
            let markers = store.keys(&format!("{root}status/")).await;
            let mut kinds = crate::kinds::KINDS
                .iter()
                .filter(|kind| kind.prefixes().iter().any(|prefix| prefix.starts_with(&root)));
            kinds.all(|kind| markers.contains(&format!("{}/live", kind.plural)))
        };
        eventually("the canary's change lands, and all is whole", async || {
            self.has_canary(cluster).await && is_whole().await
        })
        .await;
    }

    async fn has_canary(&self, cluster: &str) -> bool {
        let stored = self.world.store.get(&format!("/ksr/v1/{cluster}/pods/default/canary")).await;
        stored.is_some_and(|kv| stamp_in(kv.value()) == self.canary)
    }

    /// The survivor loses its second namespace and then its connection to etcd. Changes in the first namespace must
    /// still be written.
    async fn lose_namespace(&mut self, outage: Duration) -> Duration {
        let binding = role_binding(NAMESPACES[1]);
        self.world.kube.delete(&binding).await;
        eventually("the survivor is forbidden", async || {
            let (code, why) = self.survivor.get("/readyz").await;
            if code == 200 {
                // An open watch keeps working after its permission is removed.
                self.to_api.reset();
            }
            why.contains("forbidden to")
        })
        .await;
        self.change_canary().await;
        eventually("the first namespace is followed again", async || self.has_canary(CLUSTERS[1]).await).await;

        self.to_etcd[2].relays().iter().for_each(Relay::reset);
        let since = Instant::now();
        self.change_canary().await;
        eventually("the canary's change lands", async || self.has_canary(CLUSTERS[1]).await).await;
        let took = since.elapsed();
        sleep(outage).await;
        self.world.kube.create(&binding).await;
        took
    }

    async fn spoil(&self) -> Duration {
        let store = &self.world.store;
        let keys = POD.keys(&(POD.base)(VICTIM));
        let stray = format!("{}-stray", keys[0]);
        let since = Instant::now();
        store.put(&keys[2], "junk").await;
        store.delete(&keys[0]).await;
        store.put(&stray, "junk").await;
        let is_right = async |key: &str| store.get(key).await.is_some_and(|kv| stamp_in(kv.value()) == 1);
        eventually("all three are repaired", async || {
            is_right(&keys[2]).await && is_right(&keys[0]).await && store.get(&stray).await.is_none()
        })
        .await;
        since.elapsed()
    }
}
