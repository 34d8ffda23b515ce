//! Runs a kube-apiserver, and provides a JSON client for it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::objects::{collection_path, object_path};
use crate::{Authority, Etcd, Process, eventually_within, free_port, tool};

/// This is a dual-stack kube-apiserver with RBAC, and the etcd that it stores into. No controller runs.
pub struct ApiServer {
    pub port: u16,
    /// These extra flags apply at the next start.
    pub flags: Vec<String>,
    /// This client has every permission.
    pub admin: Kube,
    process: Option<Process>,
    pub storage: Etcd,
    folder: TempDir,
}

impl ApiServer {
    /// Pods know the server by this name.
    pub const NAME: &str = "kubernetes.default.svc";

    /// Starts the server's etcd but not the server, so that objects can be written to the storage first.
    pub async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let port = free_port();
        let token = format!("{:x}", fastrand::u128(..));
        let authority = Authority::new(&folder.path().join("ca.crt"));
        authority.issue_for(folder.path(), "server", &["127.0.0.1", "localhost", Self::NAME]);
        authority.issue(folder.path(), "accounts");
        std::fs::write(folder.path().join("tokens.csv"), format!("{token},admin,admin,system:masters\n")).unwrap();
        let admin = Kube::new(folder.path(), format!("https://127.0.0.1:{port}"), token);
        let storage =
            Etcd::started(&["--quota-backend-bytes=8000000000", "--heartbeat-interval=20", "--election-timeout=100"]);
        Self { port, flags: Vec::new(), admin, process: None, storage: storage.await, folder }
    }

    pub async fn started() -> Self {
        let mut server = Self::new().await;
        server.start().await;
        server
    }

    pub async fn start(&mut self) {
        let mut command = Command::new(tool("kube-apiserver"));
        command.current_dir(self.folder.path()).args([
            &format!("--etcd-servers=http://{}", self.storage.endpoint()),
            &format!("--secure-port={}", self.port),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.crt",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=ksr-harness",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
            "--disable-admission-plugins=ServiceAccount",
        ]);
        self.process = Some(Process::spawn(command.args(&self.flags)));
        let ready = async || {
            assert!(!self.process().has_exited(), "kube-apiserver has exited");
            // The server creates these objects a moment after it reports that it is ready.
            for path in
                ["/readyz", "/api/v1/namespaces/kube-node-lease", "/api/v1/namespaces/default/services/kubernetes"]
            {
                self.admin.send(Method::GET, path, None).await?;
            }
            Ok(())
        };
        eventually_within(Duration::from_secs(900), "kube-apiserver is ready", ready).await;
    }

    /// Starts some of Kubernetes' own controllers, such as `endpointslice`. The names are separated by commas.
    pub fn start_controllers(&self, names: &str) -> Process {
        let mut command = Command::new(tool("kube-controller-manager"));
        command.args(["--controllers", names, "--leader-elect=false", "--secure-port=0", "--kubeconfig"]);
        Process::spawn(command.arg(self.kubeconfig()))
    }

    /// Returns a client like `admin`, with its own connections. Connections die with the runtime that made them.
    pub fn new_client(&self) -> Kube {
        Kube::new(self.folder(), self.admin.url.clone(), self.admin.token.clone())
    }

    /// Kills the server.
    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("kube-apiserver is stopped")
    }

    /// Returns a folder that lasts as long as this value, and holds `ca.crt`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a kubeconfig for a `user` such as `{"token": …}`. `port` is the server's or a relay's.
    pub fn kubeconfig_for(&self, user: Value, port: u16) -> PathBuf {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.folder().join("ca.crt")});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": user}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
        });
        let file = self.folder().join(format!("kubeconfig-{:x}", fastrand::u32(..)));
        std::fs::write(&file, config.to_string()).unwrap();
        file
    }

    /// Writes a kubeconfig that has every permission.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_for(json!({"token": self.admin.token}), self.port)
    }

    /// Returns a token for an existing service account.
    pub async fn token(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let a_day = json!({"spec": {"expirationSeconds": 86_400}});
        let reply = self.admin.send(Method::POST, &path, Some(&a_day)).await.unwrap();
        reply["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Runs kubectl as the administrator, with `input` on standard input. Returns its output, or its errors if it
    /// fails.
    pub fn kubectl(&self, args: &[&str], input: &str) -> Result<String, String> {
        let file = self.folder().join(format!("input-{:x}", fastrand::u32(..)));
        std::fs::write(&file, input).unwrap();
        let mut command = Command::new(tool("kubectl"));
        command.env("KUBECONFIG", self.kubeconfig()).arg("--cache-dir").arg(self.folder().join("cache"));
        let output = command.args(args).stdin(std::fs::File::open(file).unwrap()).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Writes an object straight into the storage, which skips validation. The key is under `/registry/<folder>/`.
    pub async fn store_unvalidated(&self, folder: &str, object: &Value) {
        let key = format!("/registry/{folder}/{}", crate::objects::id(object));
        self.storage.store().await.put(&key, object.to_string()).await;
    }
}

/// This is a JSON client of the API server. An object's `apiVersion`, `kind` and `metadata` determine its URL.
#[derive(Clone)]
pub struct Kube {
    pub http: reqwest::Client,
    pub url: String,
    pub token: String,
}

impl Kube {
    fn new(folder: &Path, url: String, token: String) -> Self {
        let trusted = reqwest::Certificate::from_pem(&std::fs::read(folder.join("ca.crt")).unwrap()).unwrap();
        Self { http: reqwest::Client::builder().no_proxy().add_root_certificate(trusted).build().unwrap(), url, token }
    }

    /// A PATCH is a merge patch. An error starts with the status code, if there was an answer.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, String> {
        let media = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let mut request = self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token);
        if let Some(body) = body {
            request = request.header("content-type", media).body(body.to_string());
        }
        let reply = request.send().await.map_err(|error| error.to_string())?;
        let status = reply.status();
        let text = reply.text().await.map_err(|error| error.to_string())?;
        if status.is_success() {
            Ok(serde_json::from_str(&text).unwrap_or_default())
        } else {
            Err(format!("{status} {path}: {text}"))
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.send(Method::GET, path, None).await.unwrap()
    }

    /// Creates the object, and sets its `status` if it has one. Returns the object as the server has it.
    pub async fn create(&self, object: &Value) -> Value {
        let created = self.send(Method::POST, &collection_path(object), Some(object)).await.unwrap();
        if object["status"].is_null() { created } else { self.set_status(object, object["status"].clone()).await }
    }

    /// Creates a CustomResourceDefinition, and waits until its objects can be listed.
    pub async fn define(&self, definition: &Value) {
        self.send(Method::POST, &collection_path(definition), Some(definition)).await.unwrap();
        let spec = &definition["spec"];
        let parts = [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["plural"]];
        let path = format!("/apis/{}", parts.map(|part| part.as_str().unwrap()).join("/"));
        crate::eventually("the resource is served", async || self.send(Method::GET, &path, None).await.is_ok()).await;
    }

    pub async fn patch(&self, object: &Value, patch: Value) -> Value {
        self.send(Method::PATCH, &object_path(object), Some(&patch)).await.unwrap()
    }

    pub async fn set_status(&self, object: &Value, status: Value) -> Value {
        self.send(Method::PATCH, &(object_path(object) + "/status"), Some(&json!({"status": status}))).await.unwrap()
    }

    pub async fn label(&self, object: &Value, key: &str, value: &str) -> Value {
        self.patch(object, json!({"metadata": {"labels": {key: value}}})).await
    }

    /// Deletes the object at once, by doing the work of a kubelet or the namespace controller.
    pub async fn delete(&self, object: &Value) {
        let path = object_path(object);
        let mut deleted = self.send(Method::DELETE, &format!("{path}?gracePeriodSeconds=0"), None).await.unwrap();
        if object["kind"] == "Namespace" {
            deleted["spec"]["finalizers"] = json!([]);
            self.send(Method::PUT, &format!("{path}/finalize"), Some(&deleted)).await.unwrap();
        }
    }
}
