//! Stands in for the scheduler and the kubelets of one namespace. Each pod runs in a network namespace of its own.
//!
//! The test's own network namespace is the node [`NODE`], which has the pods of the pod network. A pod on the host's
//! network stands for a whole other node, so it is not on one of the interfaces that the firewall agent filters.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use harness::objects::{node, object_path};
use harness::reqwest::{self, Method};
use harness::{ApiServer, Process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::container::{self, fill_volume, items, text};
use crate::host::Host;
use crate::services::NODE;

const RESTART_AFTER: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Kubelet {
    api: Arc<ApiServer>,
    namespace: &'static str,
    pub pods: BTreeMap<String, Pod>,
}

pub struct Pod {
    containers: Vec<Container>,
    pub object: Value,
    pub host: Host,
    pub folder: TempDir,
    pub is_ready: bool,
    is_terminating: bool,
    next_probe: Instant,
}

struct Container {
    process: Option<Process>,
    starts_at: Instant,
}

impl Kubelet {
    pub fn new(api: Arc<ApiServer>, namespace: &'static str) -> Self {
        Self { api, namespace, pods: BTreeMap::new() }
    }

    /// Makes the processes match the pods once, and reports the pods' status.
    pub async fn sync(&mut self) {
        let list = self.api.admin.get(&format!("/api/v1/namespaces/{}/pods", self.namespace)).await;
        self.pods.retain(|name, _| items(&list["items"]).any(|pod| pod["metadata"]["name"] == *name));
        for object in items(&list["items"]) {
            let mut object = object.clone();
            (object["apiVersion"], object["kind"]) = (json!("v1"), json!("Pod"));
            let name = text(&object["metadata"]["name"]).to_owned();
            if object["spec"]["nodeName"].is_null() {
                let pod = self.admit(object.clone()).await;
                self.pods.insert(name.clone(), pod);
            }
            let Some(pod) = self.pods.get_mut(&name) else { continue };
            if object["metadata"]["deletionTimestamp"].is_null() {
                pod.keep_running(&self.api, self.namespace).await;
            } else if pod.terminate() {
                let path = format!("{}?gracePeriodSeconds=0", object_path(&object));
                let _ = self.api.admin.send(Method::DELETE, &path, None).await;
            }
        }
    }

    async fn admit(&self, object: Value) -> Pod {
        // Other tests have the low numbers.
        static NEXT_NUMBER: AtomicU8 = AtomicU8::new(100);
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        let kube = &self.api.admin;
        let (node_name, interface) = match object["spec"]["hostNetwork"] == true {
            true => (format!("node-{number}"), format!("node{number}")),
            false => (NODE.to_owned(), format!("pod{number}")),
        };
        if node_name != NODE {
            kube.create(&node(&node_name)).await;
        }
        let binding = json!({"metadata": {"name": object["metadata"]["name"]}, "target": {"name": node_name}});
        let _ = kube.send(Method::POST, &format!("{}/binding", object_path(&object)), Some(&binding)).await;

        let folder = TempDir::new().unwrap();
        let account = folder.path().join("account");
        std::fs::create_dir(&account).unwrap();
        if object["spec"]["automountServiceAccountToken"] == true {
            let token = self.api.token(self.namespace, text(&object["spec"]["serviceAccountName"])).await;
            std::fs::write(account.join("token"), token).unwrap();
            std::fs::write(account.join("namespace"), self.namespace).unwrap();
            std::fs::copy(self.api.folder().join("ca.crt"), account.join("ca.crt")).unwrap();
        }
        let stopped = |_| Container { process: None, starts_at: Instant::now() };
        let pod = Pod {
            containers: items(&object["spec"]["containers"]).map(stopped).collect(),
            object,
            host: Host::start(&interface, number).await,
            folder,
            is_ready: false,
            is_terminating: false,
            next_probe: Instant::now(),
        };
        pod.report(&self.api).await;
        pod
    }
}

impl Pod {
    /// Kills the container `etcd`, and deletes its data.
    pub fn wipe_etcd(&mut self) {
        let index = self.specs().position(|spec| spec["name"] == "etcd").unwrap();
        self.containers[index] = Container { process: None, starts_at: Instant::now() + RESTART_AFTER };
        std::fs::remove_dir_all(self.folder.path().join("data/data")).unwrap();
    }

    /// Returns the address of a port, which is a number or the name of a container's port.
    pub fn address(&self, port: &Value) -> SocketAddr {
        let named = self.specs().flat_map(|spec| items(&spec["ports"])).find(|each| each["name"] == *port);
        let number = named.map_or(port, |named| &named["containerPort"]).as_u64().unwrap();
        SocketAddr::new(self.host.addresses[0], number as u16)
    }

    pub fn specs(&self) -> impl Iterator<Item = &Value> {
        items(&self.object["spec"]["containers"])
    }

    /// Returns whether all containers run and pass their readiness probes.
    pub async fn passes_probes(&self) -> bool {
        for (container, spec) in self.containers.iter().zip(self.specs()) {
            let passes = timeout(PROBE_TIMEOUT, self.passes(&spec["readinessProbe"]));
            if container.process.is_none() || passes.await != Ok(true) {
                return false;
            }
        }
        true
    }

    async fn passes(&self, probe: &Value) -> bool {
        match (&probe["httpGet"], &probe["tcpSocket"]) {
            (Value::Null, Value::Null) => true,
            (Value::Null, tcp) => TcpStream::connect(self.address(&tcp["port"])).await.is_ok(),
            (http, _) => {
                let url = format!("http://{}{}", self.address(&http["port"]), text(&http["path"]));
                let client = reqwest::Client::builder().no_proxy().build().unwrap();
                client.get(url).send().await.is_ok_and(|reply| reply.status().is_success())
            }
        }
    }

    async fn keep_running(&mut self, api: &ApiServer, namespace: &str) {
        let is_probe_due = Instant::now() >= self.next_probe;
        if is_probe_due {
            for volume in items(&self.object["spec"]["volumes"]) {
                fill_volume(&api.admin, namespace, volume, &self.folder.path().join(text(&volume["name"]))).await;
            }
        }
        for (container, spec) in self.containers.iter_mut().zip(items(&self.object["spec"]["containers"])) {
            match &container.process {
                Some(process) => assert!(!process.has_exited(), "{} has exited: {}", spec["name"], process.log()),
                None if Instant::now() < container.starts_at => {}
                None => container.process = Some(container::start(spec, &self.host, self.folder.path(), api.port)),
            }
        }
        // A kubelet reports a container that has stopped at once, without waiting for the next probe.
        if is_probe_due || self.containers.iter().any(|container| container.process.is_none()) {
            let period = self.specs().filter_map(|spec| spec["readinessProbe"]["periodSeconds"].as_u64()).min();
            self.next_probe = Instant::now() + Duration::from_secs(period.unwrap());
            if self.passes_probes().await != self.is_ready {
                self.is_ready = !self.is_ready;
                self.report(api).await;
            }
        }
    }

    /// Sends SIGTERM at the first call. Returns whether all containers have exited.
    fn terminate(&mut self) -> bool {
        let mut running = self.containers.iter().filter_map(|container| container.process.as_ref());
        if !std::mem::replace(&mut self.is_terminating, true) {
            running.clone().for_each(Process::ask_to_terminate);
        }
        self.is_ready = false;
        running.all(Process::has_exited)
    }

    /// The report is lost if the pod has just been deleted.
    async fn report(&self, api: &ApiServer) {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let ready =
            json!({"type": "Ready", "status": if self.is_ready { "True" } else { "False" }, "lastTransitionTime": now});
        let addresses = self.host.addresses.map(|ip| json!({"ip": ip}));
        let status =
            json!({"phase": "Running", "podIP": self.host.addresses[0], "podIPs": addresses, "conditions": [ready]});
        let path = format!("{}/status", object_path(&self.object));
        let _ = api.admin.send(Method::PATCH, &path, Some(&json!({"status": status}))).await;
    }
}

/// Keeps the kubelet at work. The test locks it to look at its pods.
pub async fn run(kubelet: &tokio::sync::Mutex<Kubelet>) -> ! {
    loop {
        kubelet.lock().await.sync().await;
        sleep(Duration::from_millis(100)).await;
    }
}
