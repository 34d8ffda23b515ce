//! Installs the chart, runs its pods, and takes them through faults. The agents have only the agents' Secret.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use harness::etcd_client::Client;
use harness::objects::{namespaced, pod, with};
use harness::{Authority, Fleet, INTRUDER_KEY, Process, V1, eventually, eventually_eq, tls_client, tool, try_changes};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::KSR;
use crate::cluster::{Cluster, NAME, NAMESPACE, NODE_ADDRESS};
use crate::container::{items, text};
use crate::host::Host;
use crate::network::run;
use crate::services::NODE;

const AGENTS_PER_LANGUAGE: usize = 4;
const RECOVERY_LIMIT: Duration = Duration::from_secs(15);

fn firewall(etcd: Value) -> Value {
    json!({"etcd": etcd, "config": {"resources": {"firewall": true}}})
}

struct Agents<'a> {
    cluster: &'a Cluster,
    fleets: [Fleet; 2],
    pods_made: Cell<u8>,
}

impl<'a> Agents<'a> {
    async fn start(cluster: &'a Cluster, endpoint: &str, secret: &Path) -> Self {
        let nodes = vec![NODE.to_owned(); AGENTS_PER_LANGUAGE];
        let programs = [Path::new(KSR).with_file_name("examples/fleet"), tool("go-fleet")];
        let fleets = programs.map(|program| Fleet::with_tls(&program, endpoint, secret, &nodes));
        let agents = Self { cluster, fleets, pods_made: Cell::new(0) };
        agents.catch_up().await;
        agents
    }

    /// Creates a pod, and waits until every agent has it and is current. No agent may have lost an earlier one.
    async fn catch_up(&self) {
        let number = self.pods_made.replace(self.pods_made.get() + 1);
        let name = format!("web-{number}");
        let placed = json!({"spec": {"nodeName": NODE}, "status": {"podIP": format!("10.60.0.{}", number + 1)}});
        self.cluster.api.admin.create(&with(pod("default", &name), placed)).await;
        let id = format!("default/{name}");
        for fleet in &self.fleets {
            fleet
                .until("have the new pod", |agent| agent.is_current() && agent.contents.pods.get(&id) == Some(&1))
                .await;
            let lost = fleet.each(|agent| agent.removed_pods().any(|pod| pod.starts_with("default/")));
            assert!(!lost.contains(&true), "an agent lost a live pod");
        }
    }

    /// Returns the time from the start of the fault until all agents have caught up.
    async fn recover_from(&self, fault: impl Future<Output = ()>) -> Duration {
        let started = Instant::now();
        fault.await;
        self.catch_up().await;
        let took = started.elapsed();
        assert!(took < RECOVERY_LIMIT, "it took {took:?}");
        took
    }

    /// Replaces the pods by a change to their settings. The Service must have an endpoint throughout.
    async fn upgrade(&self, values: Value) {
        let old = self.cluster.each_pod(|pod| pod.object.clone()).await;
        eventually_eq("both are in the Service", async || self.cluster.ready_endpoints().await, 2).await;
        self.cluster.apply(with(values, json!({"config": {"resync-period": "6m"}}))).await;
        let roll = async {
            let mut longest = Duration::ZERO;
            while !self.cluster.has_two_pods_but(&old).await {
                longest = longest.max(self.recover_from(sleep(Duration::from_secs(1))).await);
            }
            println!("an upgrade: current within {:.1?}", longest.max(self.recover_from(async {}).await));
        };
        let has_store = async {
            while self.cluster.ready_endpoints().await > 0 {
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            outcome = timeout(Duration::from_secs(180), roll) => outcome.expect("the upgrade did not end"),
            () = has_store => panic!("the Service had no endpoint"),
        }
    }
}

/// Keeps trying to change the store with the agents' Secret, and to read it without. It tries the Service, and also each
/// pod, whether that is ready or not. Counts the changes that were denied, as opposed to those that reached no server.
async fn intrude(cluster: &Cluster, secret: &Path, denials: &Cell<usize>) {
    let try_to_change = async |address: &str| {
        let mut client = tls_client(address, secret, Some(secret)).await;
        // This would show a change from an earlier round whose answer never came.
        assert_eq!(client.get(INTRUDER_KEY, None).await.map_or(0, |reply| reply.count()), 0);
        for (change, outcome) in try_changes(&mut client).await {
            denials.set(denials.get() + usize::from(outcome.expect_err(change).contains("permission denied")));
        }
    };
    let try_to_read = async |address: &str| {
        for mut stranger in [tls_client(address, secret, None).await, Client::connect([address], None).await.unwrap()] {
            assert!(stranger.get(V1, None).await.is_err(), "{address} needs no certificate");
        }
    };
    loop {
        let mut addresses = cluster.each_pod(|pod| pod.address(&json!("client")).to_string()).await;
        addresses.push(format!("{NAME}-etcd.{NAMESPACE}.svc:2379"));
        // A pod that has gone does not answer at all.
        let both = async |address| tokio::join!(try_to_change(address), try_to_read(address));
        join_all(addresses.iter().map(|address| timeout(Duration::from_secs(1), both(address)))).await;
        sleep(Duration::from_millis(250)).await;
    }
}

async fn read_secret(cluster: &Cluster) -> (TempDir, String) {
    let secret = TempDir::new().unwrap();
    cluster.copy_secret(&format!("{NAME}-agent"), secret.path()).await;
    let endpoint = std::fs::read_to_string(secret.path().join("endpoint")).unwrap();
    (secret, endpoint)
}

/// Checks what the docs tell an operator to run. `kubectl port-forward` connects from inside the pod, as this does.
async fn check_from_outside(cluster: &Cluster, secret: &Path) {
    let mut kubelet = cluster.kubelet.lock().await;
    let pod = kubelet.pods.values_mut().next().unwrap();
    let port = pod.address(&json!("client")).port();
    for (arguments, expected) in
        [("status", "v1/firewall"), ("get pods -n default", "web-1"), ("reach default/web-0 default/web-1", "Allowed")]
    {
        let mut command = Command::new(KSR);
        command
            .env_clear()
            .current_dir(secret)
            .env("KSR_SCHEMA", "v1")
            .env("KSR_ETCD_ENDPOINTS", format!("127.0.0.1:{port}"));
        command.envs([
            ("KSR_ETCD_CA_FILE", "ca.crt"),
            ("KSR_ETCD_CERT_FILE", "tls.crt"),
            ("KSR_ETCD_KEY_FILE", "tls.key"),
        ]);
        let output = pod.host.process.in_its_network(|| command.args(arguments.split(' ')).output().unwrap());
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected) && output.stderr.is_empty(), "{output:?}");
    }

    let listening = pod.host.process.in_its_network(|| run("ss --listening --tcp --numeric --no-header"));
    let ports = listening.lines().map(|line| line.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap());
    let ports: BTreeSet<u16> =
        ports.map(|port| port.parse().unwrap()).filter(|port| !crate::host::PORTS.contains(port)).collect();
    assert_eq!(ports, [port - 1, port].into(), "etcd must have no port");

    let probe = &pod.specs().find(|spec| spec["name"] == "etcd").unwrap()["livenessProbe"]["exec"]["command"];
    let mut command = Command::new(tool(text(&probe[0])));
    command.current_dir(pod.folder.path().join("socket")).args(items(probe).skip(1).map(text));
    assert!(command.output().unwrap().status.success());
}

#[tokio::test]
async fn agents_read_through_a_kill_a_wipe_and_an_upgrade_and_can_never_write() {
    let cluster = Cluster::start("restricted").await;
    let values = with(firewall(json!({"perReplica": {"enabled": true}})), json!({"hostNetwork": false}));
    assert!(cluster.apply(values.clone()).await.contains("can lock out the store"));
    let (secret, endpoint) = read_secret(&cluster).await;
    let pods = async || cluster.each_pod(|pod| pod.object.clone()).await;
    let denials = Cell::new(0);
    let faults = async {
        cluster.until_two_pods_but(&[]).await;
        let agents = Agents::start(&cluster, &endpoint, secret.path()).await;
        agents.catch_up().await;
        check_from_outside(&cluster, secret.path()).await;

        // Each fault strikes both replicas in turn, so that it reaches every agent.
        for pod in pods().await {
            let took = agents.recover_from(cluster.kill(std::slice::from_ref(&pod))).await;
            println!("a replica is killed: current after {took:.1?}");
            cluster.until_two_pods_but(&[pod]).await;
        }
        for index in 0..2 {
            let wipe = async { cluster.kubelet.lock().await.pods.values_mut().nth(index).unwrap().wipe_etcd() };
            println!("an etcd comes back empty: current after {:.1?}", agents.recover_from(wipe).await);
            cluster.until_two_pods_but(&[]).await;
            eventually_eq("both are in the Service", async || cluster.ready_endpoints().await, 2).await;
        }

        // The upgrade also renews the certificates, and the agents keep their old ones.
        let renew = ["annotate", "secret", "-n", NAMESPACE, &format!("{NAME}-ca"), "ksr/renew-after-"];
        cluster.api.kubectl(&renew, "").unwrap();
        agents.upgrade(values).await;
        let (renewed, _) = read_secret(&cluster).await;
        let certificate = |folder: &TempDir| std::fs::read(folder.path().join("tls.crt")).unwrap();
        assert_ne!(certificate(&renewed), certificate(&secret));
    };
    cluster
        .run(async {
            tokio::select! {
                () = faults => {}
                () = intrude(&cluster, secret.path(), &denials) => {}
            }
        })
        .await;
    println!("{} changes were denied", denials.get());
    assert!(denials.get() > 100);
}

/// Starts the example agent, and checks that it keeps an unknown pod from the API server.
async fn close_unknown_pods(cluster: &Cluster, endpoint: &str, secret: &Path, number: u8) -> Process {
    let api = SocketAddr::new(NODE_ADDRESS.parse().unwrap(), cluster.api.port);
    let unknown = Host::start(&format!("pod{number}"), number).await;
    eventually("a pod reaches the API server", async || unknown.reaches("TCP", api).await).await;
    let mut command = Command::new(Path::new(KSR).with_file_name("examples/firewall"));
    let agent = Process::spawn(command.args([endpoint, NODE, "pod"]).arg(secret));
    eventually("an unknown pod is closed", async || !unknown.reaches("TCP", api).await).await;
    agent
}

#[tokio::test]
async fn the_firewall_cannot_lock_out_its_own_store() {
    let cluster = Cluster::start("privileged").await;
    let values = firewall(json!({"perReplica": {"enabled": true, "clusterIP": "10.96.0.79"}}));
    assert!(!cluster.apply(values.clone()).await.contains("WARNING"));
    let (secret, endpoint) = read_secret(&cluster).await;
    assert_eq!(endpoint, "https://10.96.0.79:2379");
    let firewall = close_unknown_pods(&cluster, &endpoint, secret.path(), 90).await;
    let test = async {
        cluster.until_two_pods_but(&[]).await;
        let agents = Agents::start(&cluster, &endpoint, secret.path()).await;
        for count in [1, 2] {
            let pods = cluster.each_pod(|pod| pod.object.clone()).await;
            cluster.kill(&pods[..count]).await;
            cluster.until_two_pods_but(&pods[..count]).await;
            agents.catch_up().await;
        }
        eventually("the firewall has every pod", async || firewall.log().contains("3 pods at revision")).await;
        agents.upgrade(values).await;
    };
    cluster.run(test).await;
}

#[tokio::test]
async fn the_bundled_etcd_with_tls_is_read_only_and_on_the_host_network_it_is_not_locked_out() {
    let cluster = Cluster::start("privileged").await;
    let folder = TempDir::new().unwrap();
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let authority = Authority::new(&folder.path().join("ca.crt"));
    let service = format!("{NAME}-etcd.{NAMESPACE}.svc");
    for name in ["server", "writer", "agent"] {
        authority.issue_for(folder.path(), name, &[&service, "localhost"]);
        let data = json!({"ca.crt": read("ca.crt"), "tls.crt": read(&format!("{name}.crt")), "tls.key": read(&format!("{name}.key"))});
        cluster.api.admin.create(&namespaced("v1", "Secret", NAMESPACE, name, json!({"stringData": data}))).await;
    }
    let secret = TempDir::new().unwrap();
    cluster.copy_secret("agent", secret.path()).await;
    let etcd = json!({"tls": {"secretName": "writer"}, "bundled": {"tls": {"secretName": "server"}}});
    cluster.apply(with(firewall(etcd), json!({"hostNetwork": true, "config": {"schemas": ["v1"]}}))).await;
    let endpoint = format!("{service}:2379");
    let _firewall = close_unknown_pods(&cluster, &endpoint, secret.path(), 91).await;
    let test = async {
        cluster.until_two_pods_but(&[]).await;
        let agents = Agents::start(&cluster, &endpoint, secret.path()).await;
        for pod in cluster.each_pod(|pod| pod.object.clone()).await {
            cluster.kill(std::slice::from_ref(&pod)).await;
            cluster.until_two_pods_but(&[pod]).await;
            agents.catch_up().await;
        }
        let mut agent = tls_client(&endpoint, secret.path(), Some(secret.path())).await;
        for (change, outcome) in try_changes(&mut agent).await {
            assert!(outcome.expect_err(change).contains("permission denied"), "{change}");
        }
    };
    cluster.run(test).await;
}
