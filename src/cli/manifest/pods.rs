//! Makes running pods out of manifests, for the commands that ask about a cluster that does not exist yet.

use serde_json::{Value, json};

use super::{Manifest, validation};

/// Each workload is listed with its API group and the path of its pod template.
const WORKLOADS: [(&str, &str, &str); 7] = [
    ("Deployment", "apps", "/spec/template"),
    ("StatefulSet", "apps", "/spec/template"),
    ("DaemonSet", "apps", "/spec/template"),
    ("ReplicaSet", "apps", "/spec/template"),
    ("ReplicationController", "", "/spec/template"),
    ("Job", "batch", "/spec/template"),
    ("CronJob", "batch", "/spec/jobTemplate/spec/template"),
];

impl Manifest {
    pub fn of_namespace(name: &str) -> Self {
        Self::core("Namespace", json!({"metadata": {"name": name}}), String::new())
    }

    /// Returns an object that has only a name, which is enough to delete it.
    pub fn named(api_version: &str, kind: &str, id: &str) -> Self {
        let (namespace, name) = crate::keyspace::split_id(id);
        let object = json!({"metadata": {"namespace": namespace, "name": name}});
        Self { api_version: api_version.to_owned(), ..Self::core(kind, object, String::new()) }
    }

    fn core(kind: &str, object: Value, origin: String) -> Self {
        Self { object, api_version: "v1".to_owned(), kind: kind.to_owned(), origin }
    }

    pub fn is_core(&self, kind: &str) -> bool {
        self.kind == kind && self.api_version == "v1"
    }

    pub fn is_workload(&self) -> bool {
        self.template_path().is_some()
    }

    /// Returns the name of the workload that controls this object, if it has one.
    pub fn controller(&self) -> Option<&str> {
        let owners = self.object["metadata"]["ownerReferences"].as_array()?;
        owners.iter().find(|owner| owner["controller"] == true)?["name"].as_str()
    }

    /// Returns a workload's pod under the given name. If the workload runs several, a second pod stands for the others.
    pub fn pods(&self, name: &str) -> Vec<Self> {
        let template = self.template_path().and_then(|path| self.object.pointer(path)).unwrap_or(&Value::Null);
        let spec = &self.object["spec"];
        let has_several =
            self.kind == "DaemonSet" || ["replicas", "parallelism"].iter().any(|field| spec[field].as_u64() > Some(1));
        let names = [name.to_owned(), format!("{name}.2")].into_iter().take(1 + usize::from(has_several));
        let pod = |name| {
            let metadata =
                json!({"name": name, "namespace": self.namespace(), "labels": template["metadata"]["labels"]});
            let origin = format!("{}: the template of {} {}", self.origin, self.kind, self.name());
            Self::core("Pod", json!({"metadata": metadata, "spec": template["spec"]}), origin)
        };
        names.map(pod).collect()
    }

    /// Lets a pod run on a node with these addresses, unless its manifest has a status that says otherwise.
    pub fn start_pod(&mut self, node: &str, addresses: &[String]) {
        if self.object["status"].as_object().is_none_or(|status| status.is_empty()) {
            let addresses = Vec::from_iter(addresses.iter().map(|address| json!({"ip": address})));
            self.object["status"] = json!({"phase": "Running", "podIPs": addresses});
        }
        if let Some(spec) = self.object["spec"].as_object_mut().filter(|spec| !spec.contains_key("nodeName")) {
            spec.insert("nodeName".to_owned(), node.into());
        }
    }

    fn template_path(&self) -> Option<&'static str> {
        let group = validation::group(&self.api_version);
        WORKLOADS.iter().find(|each| (each.0, each.1) == (&self.kind, group)).map(|(.., path)| *path)
    }
}
