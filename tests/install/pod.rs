//! Stands in for the controller and the kubelet: makes a Deployment's pod, and runs its container as a process.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::reqwest::Method;
use harness::{ApiServer, Ksr, Launch, Process, free_port, tool};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::KSR;
use crate::chart::{items, text};

pub struct Pod<'a> {
    api: &'a ApiServer,
    namespace: &'a str,
    pub object: Value,
}

impl<'a> Pod<'a> {
    pub async fn of(api: &'a ApiServer, namespace: &'a str, deployment: &str) -> Self {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{deployment}");
        let mut object = api.admin.get(&path).await["spec"]["template"].take();
        object["metadata"]["generateName"] = json!(format!("{deployment}-"));
        Self { api, namespace, object }
    }

    /// This creates a pod, because Pod Security refuses a bad pod but only warns about a bad Deployment.
    pub async fn admit(&self) -> Result<Value, String> {
        self.api.admin.send(Method::POST, &self.path("pods"), Some(&self.object)).await
    }

    /// Only etcd's address, the admin port's address and the mount paths differ from the pod's.
    pub async fn run_ksr(&self, etcd: &str) -> Ksr {
        let ksr = self.launch_ksr(etcd).await.spawn();
        ksr.wait_until_leading().await;
        for probe in ["livenessProbe", "readinessProbe"] {
            assert_eq!(ksr.get(text(&self.container()[probe]["httpGet"]["path"])).await.0, 200, "{probe}");
        }
        ksr
    }

    pub async fn launch_ksr(&self, etcd: &str) -> Launch {
        let mut launch = Launch::new(KSR);
        let root = launch.folder.path().display().to_string();
        let mounts = items(&self.container()["volumeMounts"]);
        let mounts: Vec<_> = mounts.filter(|mount| mount["readOnly"] == true).collect();
        let redirect = |given: &str| {
            let paths = mounts.iter().map(|mount| format!("{}/", text(&mount["mountPath"])));
            paths.fold(given.to_owned(), |given, path| given.replace(&path, &format!("{root}{path}")))
        };
        for mount in &mounts {
            let folder = format!("{root}{}", text(&mount["mountPath"]));
            std::fs::create_dir_all(&folder).unwrap();
            for (name, contents) in self.files(&mount["name"]).await {
                std::fs::write(format!("{folder}/{name}"), redirect(&contents)).unwrap();
            }
        }
        for variable in items(&self.container()["env"]) {
            let value = match &variable["valueFrom"]["secretKeyRef"] {
                Value::Null => redirect(text(&variable["value"])),
                source => decode(&self.data("secrets", &source["name"]).await[text(&source["key"])]),
            };
            launch = launch.env(text(&variable["name"]), value);
        }
        let token = self.api.token(self.namespace, text(&self.object["spec"]["serviceAccountName"])).await;
        launch
            .args(&items(&self.container()["args"]).map(text).collect::<Vec<_>>())
            .env("KSR_KUBECONFIG", self.api.kubeconfig_for(json!({"token": token}), self.api.port))
            .env("KSR_ETCD_ENDPOINTS", etcd)
    }

    /// Runs etcd with the container's arguments, on loopback at `port` and with its volume in `folder`.
    pub async fn run_etcd(&self, port: u16, folder: &TempDir) -> Process {
        let volume = text(&self.container()["volumeMounts"][0]["mountPath"]);
        let tls = &self.container()["volumeMounts"][1];
        if !tls.is_null() {
            for (name, contents) in self.files(&tls["name"]).await {
                std::fs::write(folder.path().join(name), contents).unwrap();
            }
        }
        let args = items(&self.container()["args"]).map(|arg| {
            text(arg)
                .replace(tls["mountPath"].as_str().unwrap_or(volume), &folder.path().display().to_string())
                .replace("0.0.0.0:2381", &format!("127.0.0.1:{}", free_port()))
                .replace("0.0.0.0:2379", &format!("127.0.0.1:{port}"))
                .replace("127.0.0.1:2380", &format!("127.0.0.1:{}", free_port()))
                .replace(volume, &folder.path().display().to_string())
        });
        Process::spawn(Command::new(tool(text(&self.container()["command"][0]))).env_clear().args(args))
    }

    pub fn container(&self) -> &Value {
        &self.object["spec"]["containers"][0]
    }

    fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.namespace)
    }

    async fn data(&self, plural: &str, name: &Value) -> Value {
        self.api.admin.get(&self.path(&format!("{plural}/{}", text(name)))).await["data"].take()
    }

    async fn files(&self, volume: &Value) -> Vec<(String, String)> {
        let volume = items(&self.object["spec"]["volumes"]).find(|each| each["name"] == *volume).unwrap();
        let (data, read): (_, fn(&Value) -> String) = match (&volume["configMap"], &volume["secret"]) {
            (Value::Null, secret) => (self.data("secrets", &secret["secretName"]).await, decode),
            (map, _) => (self.data("configmaps", &map["name"]).await, |value| text(value).to_owned()),
        };
        data.as_object().unwrap().iter().map(|(name, value)| (name.clone(), read(value))).collect()
    }
}

fn decode(secret: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(secret)).unwrap()).unwrap()
}
