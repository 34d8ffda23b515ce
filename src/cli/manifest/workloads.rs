//! Turns workloads into the pods that their controllers would make.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::object::Manifest;

/// Each workload is listed with its API version and the path of its pod template.
pub const WORKLOADS: [(&str, &str, &str); 7] = [
    ("Deployment", "apps/v1", "/spec/template"),
    ("StatefulSet", "apps/v1", "/spec/template"),
    ("DaemonSet", "apps/v1", "/spec/template"),
    ("ReplicaSet", "apps/v1", "/spec/template"),
    ("ReplicationController", "v1", "/spec/template"),
    ("Job", "batch/v1", "/spec/template"),
    ("CronJob", "batch/v1", "/spec/jobTemplate/spec/template"),
];
const TEMPLATE_HASH: &str = "pod-template-hash";
const JOB_NAMES: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";
const POD_INDEX: &str = "apps.kubernetes.io/pod-index";

/// These are a workload's namespace, name and kind.
type WorkloadId = (String, String, String);

/// Replaces each workload in a cluster, and in the changes to it, with its pods. If the cluster has a workload's real
/// pods, as a dump does, those count instead, and a change gives them its template.
pub fn take_templates_for_pods(cluster: &mut Vec<Manifest>, changes: &mut Vec<Manifest>) {
    let owners = BTreeMap::from_iter(cluster.iter().filter_map(|each| Some((each.workload_id(), each.controller()?))));
    let mut real_pods = BTreeMap::<WorkloadId, Vec<Value>>::new();
    for pod in cluster.iter().filter(|each| each.is_core("Pod")) {
        let Some(owner) = pod.controller() else { continue };
        // A Deployment's name follows from its ReplicaSet's, which the dump may lack.
        let hash = pod.object["metadata"]["labels"][TEMPLATE_HASH].as_str().map(|hash| format!("-{hash}"));
        let deployment = hash
            .and_then(|hash| owner.1.strip_suffix(&hash))
            .map(|name| (owner.0.clone(), name.to_owned(), "Deployment".to_owned()));
        for id in [owners.get(&owner).cloned().or(deployment), Some(owner)].into_iter().flatten() {
            real_pods.entry(id).or_default().push(pod.object["metadata"].clone());
        }
    }
    let ids = BTreeSet::from_iter(cluster.iter().map(Manifest::workload_id));
    let is_covered = |each: &Manifest| {
        real_pods.contains_key(&each.workload_id()) || each.controller().is_some_and(|owner| ids.contains(&owner))
    };
    cluster.retain(|each| !each.is_workload() || !is_covered(each));

    // A workload's pods must have the same names before and after the change.
    let mut kinds = BTreeMap::<_, BTreeSet<_>>::new();
    let mut with_several = BTreeSet::new();
    for each in cluster.iter().chain(&*changes).filter(|each| each.is_workload() || each.is_core("Pod")) {
        kinds.entry(each.id()).or_default().insert(each.kind.clone());
        with_several.extend(each.has_several_pods().then(|| each.workload_id()));
    }
    for manifests in [cluster, changes] {
        for workload in Vec::from_iter(manifests.extract_if(.., |each| each.is_workload())) {
            let id = workload.workload_id();
            let suffix =
                if kinds[&workload.id()].len() > 1 { format!("-{}", id.2.to_lowercase()) } else { String::new() };
            let names = [format!("{}{suffix}", id.1), format!("{}{suffix}.2", id.1)];
            let stand_ins = names.iter().enumerate().map(|(index, name)| workload.stand_in(name, index));
            let stand_ins = Vec::from_iter(stand_ins.take(1 + usize::from(with_several.contains(&id))));
            manifests.extend(real_pods.get(&id).unwrap_or(&stand_ins).iter().map(|metadata| workload.pod(metadata)));
        }
    }
}

impl Manifest {
    pub fn is_workload(&self) -> bool {
        self.template_path().is_some()
    }

    fn template_path(&self) -> Option<&'static str> {
        WORKLOADS.iter().find(|each| (each.0, each.1) == (&self.kind, &self.api_version)).map(|(.., path)| *path)
    }

    fn workload_id(&self) -> WorkloadId {
        (self.namespace().to_owned(), self.name().to_owned(), self.kind.clone())
    }

    fn controller(&self) -> Option<WorkloadId> {
        let owner =
            self.object["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["controller"] == true)?;
        Some((self.namespace().to_owned(), owner["name"].as_str()?.to_owned(), owner["kind"].as_str()?.to_owned()))
    }

    fn has_several_pods(&self) -> bool {
        self.kind == "DaemonSet"
            || ["replicas", "parallelism"].iter().any(|field| self.object["spec"][field].as_u64() > Some(1))
    }

    /// Returns a pod's name, and the labels that its controller would add and that can be known beforehand.
    fn stand_in(&self, name: &str, index: usize) -> Value {
        let labels = match self.kind.as_str() {
            "Job" => json!({JOB_NAMES[0]: self.name(), JOB_NAMES[1]: self.name()}),
            "StatefulSet" => json!({POD_NAME: format!("{}-{index}", self.name()), POD_INDEX: index.to_string()}),
            _ => json!({}),
        };
        json!({"name": name, "labels": labels})
    }

    /// Returns a pod of this workload's template, with the name and the controller's labels of `other`.
    fn pod(&self, other: &Value) -> Self {
        let template = self.template_path().and_then(|path| self.object.pointer(path));
        let mut object = Value::Object(template.and_then(Value::as_object).cloned().unwrap_or_default());
        let mut metadata = Value::Object(object["metadata"].as_object().cloned().unwrap_or_default());
        metadata["name"] = other["name"].clone();
        metadata["namespace"] = self.namespace().into();
        for key in [TEMPLATE_HASH, JOB_NAMES[0], JOB_NAMES[1], POD_NAME, POD_INDEX] {
            // Labels of any other type are left for the validation to refuse.
            if other["labels"][key].is_string() && matches!(metadata["labels"], Value::Null | Value::Object(_)) {
                metadata["labels"][key] = other["labels"][key].clone();
            }
        }
        object["metadata"] = metadata;
        let origin = format!("{}: the template of {} {}", self.origin, self.kind, self.name());
        Self { object, api_version: "v1".to_owned(), kind: "Pod".to_owned(), origin }
    }
}
