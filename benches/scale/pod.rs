//! Builds a pod as a Deployment and a kubelet leave it, which is about 8 KB of JSON.

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use crate::objects::{CREATED, Place, Shape, uid};
use crate::serial::{SERIAL_LABEL, serial_text};

const CONTAINERS: [(&str, u16); 2] = [("app", 8080), ("proxy", 9090)];

pub fn pod(shape: Shape, index: usize) -> Value {
    static MANAGED_FIELDS: OnceLock<Value> = OnceLock::new();
    let place = shape.place(index);
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
    pod["metadata"] = metadata(&place, index);
    pod["spec"] = spec(&place);
    pod["status"] = status(&place);
    pod["metadata"]["managedFields"] = MANAGED_FIELDS.get_or_init(|| managed_fields(&pod)).clone();
    pod
}

fn metadata(place: &Place, index: usize) -> Value {
    let owner = format!("{}-7d9f8b6c5d", place.service);
    json!({
        "name": place.name, "generateName": format!("{owner}-"), "namespace": place.namespace,
        "uid": place.uid, "creationTimestamp": CREATED,
        "labels": {"app": place.service, "tier": "backend", "pod-template-hash": "7d9f8b6c5d", SERIAL_LABEL: serial_text(0)},
        "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
        "ownerReferences": [{
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": uid("owner", index),
            "controller": true, "blockOwnerDeletion": true,
        }],
    })
}

fn image(container: &str) -> String {
    format!("images.example/shop/{container}:2.14.1")
}

fn container((name, port): (&str, u16)) -> Value {
    let probe = |path| {
        json!({
            "httpGet": {"path": path, "port": port, "scheme": "HTTP"},
            "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3,
        })
    };
    json!({
        "name": name, "image": image(name), "imagePullPolicy": "IfNotPresent",
        "ports": [{"name": if name == "app" { "http" } else { "metrics" }, "containerPort": port, "protocol": "TCP"}],
        "env": [
            {"name": "LOG_LEVEL", "value": "info"},
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}},
        ],
        "resources": {"limits": {"memory": "512Mi"}, "requests": {"cpu": "100m", "memory": "256Mi"}},
        "volumeMounts": [{"name": "config", "readOnly": true, "mountPath": "/etc/app"}],
        "livenessProbe": probe("/healthz"), "readinessProbe": probe("/readyz"),
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
    })
}

fn spec(place: &Place) -> Value {
    let toleration = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    let tolerations = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].map(toleration);
    json!({
        "nodeName": place.node, "containers": CONTAINERS.map(container), "tolerations": tolerations,
        "volumes": [{"name": "config", "configMap": {"name": place.service, "defaultMode": 420}}],
        "restartPolicy": "Always", "terminationGracePeriodSeconds": 30, "dnsPolicy": "ClusterFirst",
        "serviceAccountName": "default", "schedulerName": "default-scheduler", "enableServiceLinks": true,
    })
}

fn status(place: &Place) -> Value {
    let condition =
        |kind| json!({"type": kind, "status": "True", "lastProbeTime": null, "lastTransitionTime": CREATED});
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"].map(condition);
    let digest = place.uid.replace('-', "").repeat(2);
    let running = |(name, _): (&str, u16)| {
        json!({
            "name": name, "state": {"running": {"startedAt": CREATED}}, "lastState": {},
            "ready": true, "started": true, "restartCount": 0, "image": image(name),
            "imageID": format!("images.example/shop/{name}@sha256:{digest}"), "containerID": format!("containerd://{digest}"),
        })
    };
    json!({
        "phase": "Running", "qosClass": "Burstable", "startTime": CREATED,
        "hostIP": place.host_ip, "hostIPs": [{"ip": place.host_ip}], "podIP": place.ip, "podIPs": [{"ip": place.ip}],
        "conditions": conditions, "containerStatuses": CONTAINERS.map(running),
    })
}

fn managed_fields(pod: &Value) -> Value {
    let entry = |manager, owned: Value| {
        json!({
            "manager": manager, "operation": "Update", "apiVersion": "v1", "time": CREATED,
            "fieldsType": "FieldsV1", "fieldsV1": field_set(&owned),
        })
    };
    let metadata = &pod["metadata"];
    let metadata = json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "ownerReferences": metadata["ownerReferences"]});
    let mut kubelet = entry("kubelet", json!({"status": pod["status"]}));
    kubelet["subresource"] = "status".into();
    json!([entry("kube-controller-manager", json!({"metadata": metadata, "spec": pod["spec"]})), kubelet])
}

/// Returns a managed-fields set that names every field, and names the items of a list by their key.
fn field_set(value: &Value) -> Value {
    let keyed = |item: &Value| {
        let key = ["name", "type"].into_iter().find(|key| item[key].is_string())?;
        Some((format!("k:{}", json!({key: item[key]})), field_set(item)))
    };
    Value::Object(match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (format!("f:{name}"), field_set(field))).collect(),
        Value::Array(items) => items.iter().filter_map(keyed).collect(),
        _ => Map::new(),
    })
}
