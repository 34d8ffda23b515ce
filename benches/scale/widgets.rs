//! Generates the cluster's custom resources.

use harness::objects::namespaced;
use serde_json::{Value, json};

use crate::objects::{Shape, stored};

pub const STORAGE_FOLDER: &str = "example.com/widgets";
const MOST_WIDGETS: usize = 15_000;

pub fn count(shape: Shape) -> usize {
    shape.pods.min(MOST_WIDGETS)
}

pub fn is_enabled(index: usize) -> bool {
    index % 10 != 9
}

pub fn widget(shape: Shape, index: usize) -> Value {
    let place = shape.place(index);
    let rest = json!({
        "metadata": {"generation": 1, "labels": {"app": place.service}},
        "spec": {
            "enabled": is_enabled(index), "address": place.ip, "node": place.node,
            "ports": [{"name": "http", "port": 8080}, {"name": "metrics", "port": 9090}],
        },
    });
    stored(namespaced("example.com/v1", "Widget", &place.namespace, &place.name, json!({})), index, rest)
}
