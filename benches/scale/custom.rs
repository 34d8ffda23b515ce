//! Measures the cold sync of a custom reflector with a CEL filter and CEL entries.

use harness::reqwest::Method;
use serde_json::{Value, json};

use crate::api::wait_for_cache;
use crate::cluster::Cluster;
use crate::objects::Shape;
use crate::outcome::Outcome;
use crate::report::{Figure, repeat};
use crate::target::{Expected, spread};
use crate::trial::{Program, Trial};
use crate::widgets::{count, is_enabled};

const CONFIG: &str = r#"
schemas: []
custom:
  - name: widgets
    resource: widgets.example.com
    prefix: /widgets/
    filter: object.spec.enabled
    entries: >-
      {object.metadata.namespace + "/" + object.metadata.name:
        {"address": object.spec.address, "ports": object.spec.ports.map(each, each.port)}}
"#;

/// Defines a resource in the group example.com, unless it is already defined.
pub async fn install(cluster: &Cluster, plural: &str, kind: &str) {
    let path = format!("/apis/example.com/v1/{plural}");
    if cluster.api.admin.send(Method::GET, &format!("{path}?limit=1"), None).await.is_err() {
        cluster.api.admin.create(&definition(plural, kind)).await;
        wait_for_cache(&cluster.api, &path, 0).await;
    }
}

fn definition(plural: &str, kind: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.example.com")},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

fn expected(shape: Shape) -> Expected {
    let key = |index| {
        let place = shape.place(index);
        format!("/widgets/{}/{}", place.namespace, place.name)
    };
    let enabled: Vec<_> = (0..count(shape)).filter(|&index| is_enabled(index)).collect();
    Expected {
        samples: spread(enabled.len()).map(|position| key(enabled[position])).collect(),
        counts: vec![("/widgets/".to_owned(), enabled.len())],
    }
}

pub async fn cold_sync(cluster: &Cluster, ksr: &Program, runs: u32) -> Outcome<Vec<Figure>> {
    install(cluster, "widgets", "Widget").await;
    let label = format!("{} custom resources", count(cluster.shape));
    let sync = async |_| {
        let (trial, cost) = Trial::sync(cluster, ksr, Some(CONFIG), expected(cluster.shape)).await?;
        Ok(cost.figures(&label, &trial.process))
    };
    repeat(runs, sync).await
}
