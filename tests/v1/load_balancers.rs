//! Sends connections through the example load balancers while their back ends, etcd and clusters come and go.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use harness::objects::{endpoint_slice, service, with};
use harness::{ApiServer, Balancer, World, eventually};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::support::*;

/// With two back ends, this many answers in a row are all from one only if the other gets no connections.
const IN_A_ROW: usize = 40;

/// A back end answers each connection with its name, and adds a full stop once the client has finished sending.
struct Backend {
    name: &'static str,
    port: u16,
    task: JoinHandle<()>,
}

impl Backend {
    async fn start(name: &'static str, api: &ApiServer) -> Self {
        let port = harness::free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let task = tokio::spawn(async move {
            loop {
                let (mut stream, _) = listener.accept().await.unwrap();
                tokio::spawn(async move {
                    stream.write_all(name.as_bytes()).await?;
                    stream.read_to_end(&mut Vec::new()).await?;
                    stream.write_all(b".").await
                });
            }
        });
        let backend = Self { name, port, task };
        backend.publish(api, json!({"ready": true})).await;
        backend
    }

    /// The API server would refuse a loopback address.
    async fn publish(&self, api: &ApiServer, conditions: Value) {
        let more = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "web"}}, "ports": [{"name": "", "port": self.port}],
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": conditions}],
        });
        api.store_unvalidated("endpointslices", &with(endpoint_slice("default", self.name), more)).await;
    }

    async fn drain(&self, api: &ApiServer) {
        self.publish(api, json!({"ready": false, "serving": true, "terminating": true})).await;
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// This opens one connection after another through each load balancer, and keeps the answers.
struct Traffic(Vec<(&'static str, Arc<Mutex<Vec<String>>>)>);

impl Traffic {
    fn start(balancers: &[Balancer]) -> Self {
        let start = |&Balancer { language, port, .. }: &Balancer| {
            let answers = Arc::new(Mutex::new(Vec::new()));
            let kept = answers.clone();
            tokio::spawn(async move {
                loop {
                    let answer = ask(port).await.unwrap_or_default();
                    answers.lock().unwrap().push(answer);
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            });
            (language, kept)
        };
        Self(balancers.iter().map(start).collect())
    }

    /// Waits until new connections go only to this back end. No connection so far may have failed.
    async fn wait_until_all_goes_to(&self, backend: &Backend) {
        for (language, answers) in &self.0 {
            let earlier = answers.lock().unwrap().len();
            eventually(&format!("in {language}, all goes to {}", backend.name), async || {
                let answers = answers.lock().unwrap();
                assert!(!answers.contains(&String::new()), "in {language}, a connection was dropped");
                answers[earlier..].iter().rev().take_while(|name| *name == backend.name).count() >= IN_A_ROW
            })
            .await;
        }
    }
}

async fn ask(port: u16) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.write_all(b"who?").await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok(answer.strip_suffix('.').unwrap_or_default().to_owned())
}

#[tokio::test]
async fn no_connection_is_dropped_in_a_roll_an_outage_with_a_restart_or_the_draining_of_a_cluster() {
    let (mut east, west) = tokio::join!(World::start(KSR), ApiServer::started());
    let mut local = Backend::start("east-0", &east.api).await;
    let remote = Backend::start("west-0", &west).await;
    for kube in [&east.kube, &west.admin] {
        kube.create(&service("default", "web")).await;
    }
    let ksr = |cluster| east.ksr().args(&["--schema=v1", "--resources=services,endpointslices", "--cluster", cluster]);
    let _ksrs = tokio::join!(ksr("east").ready(), ksr("west").env("KSR_KUBECONFIG", west.kubeconfig()).ready());
    let balancers = Balancer::both(KSR, &[("ETCD", &east.etcd.endpoint()), ("CLUSTERS", "east,west")]);
    let mut processes = balancers.each_ref().map(Balancer::start);
    let wait_for_staleness = async |reason| {
        for balancer in &balancers {
            balancer.wait_for_staleness("east", reason).await;
            balancer.wait_for_staleness("west", reason).await;
        }
    };
    wait_for_staleness(None).await;
    let traffic = Traffic::start(&balancers);
    traffic.wait_until_all_goes_to(&local).await;

    for name in ["east-1", "east-2", "east-3"] {
        let new = Backend::start(name, &east.api).await;
        local.drain(&east.api).await;
        traffic.wait_until_all_goes_to(&new).await;
        east.kube.delete(&endpoint_slice("default", local.name)).await;
        local = new;
    }

    east.etcd.stop();
    wait_for_staleness(Some("disconnected")).await;
    for (balancer, process) in balancers.iter().zip(&mut processes) {
        balancer.wait_until_saved("east", local.name).await;
        assert!(process.terminate().await.success());
        *process = balancer.start();
    }
    wait_for_staleness(Some("disconnected")).await;
    traffic.wait_until_all_goes_to(&local).await;
    assert!(processes.iter().all(|process| process.log().contains("comes from a file")));
    east.etcd.start().await;
    wait_for_staleness(None).await;

    local.drain(&east.api).await;
    traffic.wait_until_all_goes_to(&remote).await;
    drop(local);
    traffic.wait_until_all_goes_to(&remote).await;
}

#[tokio::test]
async fn a_balancer_that_stops_frees_its_ports_and_finishes_its_connections() {
    let world = World::start(KSR).await;
    let backend = Backend::start("a", &world.api).await;
    world.kube.create(&service("default", "web")).await;
    let _ksr = world.ksr().args(&["--schema=v1"]).ready().await;
    for balancer in Balancer::both(KSR, &[("ETCD", &world.etcd.endpoint())]) {
        let port = harness::free_port();
        let forwards = async || ask(port).await.is_ok_and(|answer| answer == backend.name);
        let mut old = balancer.start_on(port);
        eventually("it forwards", forwards).await;
        let mut open = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        assert_eq!(open.read_u8().await.unwrap(), b'a');
        old.ask_to_terminate();
        eventually("its ports are closed", async || !forwards().await && balancer.metrics().await.is_empty()).await;
        let _new = balancer.start_on(port);
        eventually("its successor forwards", forwards).await;
        open.shutdown().await.unwrap();
        assert_eq!(open.read_u8().await.unwrap(), b'.');
        assert!(old.exit().await.success());
    }
}
