//! Runs the chart on a small cluster: a real API server with its controllers, kube-proxy, and the stand-in kubelet.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use harness::objects::{namespace, node, with};
use harness::{ApiServer, Process, eventually_within, helm};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::sync::Mutex;

use crate::container::{fill_volume, items, text};
use crate::kube_proxy;
use crate::kubelet::{self, Kubelet, Pod};
use crate::network::{assert_is_own_namespace, run};
use crate::services::NODE;

pub const NAMESPACE: &str = "store";
pub const RELEASE: &str = "blue";
pub const NAME: &str = "blue-ksr";
/// This is the address of the test's own node.
pub const NODE_ADDRESS: &str = "10.50.0.1";

pub struct Cluster {
    pub kubelet: Mutex<Kubelet>,
    _controllers: [Process; 2],
    pub api: Arc<ApiServer>,
    /// This file is mounted as `/etc/hosts`, in place of the cluster's DNS.
    hosts: NamedTempFile,
}

impl Cluster {
    /// `level` is the Pod Security level of the release's namespace.
    pub async fn start(level: &str) -> Self {
        assert_is_own_namespace();
        run("nft flush ruleset; echo 1 >/proc/sys/net/ipv4/ip_forward");
        run(&format!(
            "ip address replace {NODE_ADDRESS} dev lo; ip route replace 10.96.0.0/16 dev lo src {NODE_ADDRESS}"
        ));
        let mut hosts = NamedTempFile::new().unwrap();
        writeln!(hosts, "127.0.0.1 localhost\n{NODE_ADDRESS} {}", ApiServer::NAME).unwrap();
        run(&format!("mount --bind {} /etc/hosts", hosts.path().display()));

        let mut api = ApiServer::new().await;
        api.flags.push("--bind-address=0.0.0.0".to_owned());
        api.start().await;
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        api.admin.create(&with(namespace(NAMESPACE), labels)).await;
        let addresses = json!({"status": {"addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}]}});
        api.admin.create(&with(node(NODE), addresses)).await;
        let controllers = [api.start_controllers("deployment,replicaset,endpointslice"), kube_proxy::start(&api).await];
        let api = Arc::new(api);
        Self { kubelet: Mutex::new(Kubelet::new(api.clone(), NAMESPACE)), _controllers: controllers, api, hosts }
    }

    /// Runs `test` while the kubelet works.
    pub async fn run(&self, test: impl Future<Output = ()>) {
        tokio::select! {
            () = test => {}
            _ = kubelet::run(&self.kubelet) => {}
        }
    }

    /// Installs or upgrades the release, and returns its notes.
    pub async fn apply(&self, values: Value) -> String {
        let api = self.api.clone();
        let apply = move || helm(&["upgrade", "--install", RELEASE], NAMESPACE, &values, Some(&api));
        let notes = tokio::task::spawn_blocking(apply).await.unwrap().unwrap();
        let service = self.get("services", &format!("{NAME}-etcd")).await;
        writeln!(self.hosts.as_file(), "{} {NAME}-etcd.{NAMESPACE}.svc", text(&service["spec"]["clusterIP"])).unwrap();
        notes
    }

    pub async fn get(&self, plural: &str, name: &str) -> Value {
        self.api.admin.get(&format!("/api/v1/namespaces/{NAMESPACE}/{plural}/{name}")).await
    }

    pub async fn copy_secret(&self, name: &str, folder: &Path) {
        fill_volume(&self.api.admin, NAMESPACE, &json!({"secret": {"secretName": name}}), folder).await;
    }

    /// Returns one value for each pod.
    pub async fn each_pod<T>(&self, value: impl FnMut(&mut Pod) -> T) -> Vec<T> {
        self.kubelet.lock().await.pods.values_mut().map(value).collect()
    }

    /// Returns the number of ready endpoints of the agents' Service.
    pub async fn ready_endpoints(&self) -> usize {
        let query = format!("labelSelector=kubernetes.io/service-name={NAME}-etcd");
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices?{query}");
        let slices = self.api.admin.get(&path).await;
        let slices = items(&slices["items"]).filter(|slice| slice["addressType"] == "IPv4");
        slices.flat_map(|slice| items(&slice["endpoints"])).filter(|each| each["conditions"]["ready"] == true).count()
    }

    /// Returns whether exactly two pods run, both are ready, and neither is among `old`.
    pub async fn has_two_pods_but(&self, old: &[Value]) -> bool {
        let is_old = |pod: &Pod| old.iter().any(|each| each["metadata"]["uid"] == pod.object["metadata"]["uid"]);
        self.each_pod(|pod| pod.is_ready && !is_old(pod)).await == [true, true]
    }

    pub async fn until_two_pods_but(&self, old: &[Value]) {
        let check = async || self.has_two_pods_but(old).await.then_some(()).ok_or("they are not".to_owned());
        eventually_within(Duration::from_secs(120), "two pods are ready", check).await;
    }

    /// Deletes the pods at once, so that their processes get SIGKILL.
    pub async fn kill(&self, pods: &[Value]) {
        let mut kubelet = self.kubelet.lock().await;
        for pod in pods {
            kubelet.pods.remove(text(&pod["metadata"]["name"]));
            self.api.admin.delete(pod).await;
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["--lazy", "/etc/hosts"]).status();
    }
}
