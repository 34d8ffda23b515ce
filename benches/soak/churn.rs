//! Creates, changes and deletes objects of every kind, one after another.

use std::time::Duration;

use harness::Kube;
use harness::objects::{collection_path, object_path};
use harness::reqwest::Method;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::kinds::{KINDS, Kind};
use crate::observer::Deletes;

const NAMES_PER_KIND: usize = 60;
const PAUSE: Duration = Duration::from_millis(40);

pub struct Churn {
    stop: watch::Sender<bool>,
    task: JoinHandle<usize>,
}

impl Churn {
    pub fn start(kube: Kube, mut random: fastrand::Rng, deletes: Deletes) -> Self {
        let (stop, stopped) = watch::channel(false);
        let task = tokio::spawn(async move {
            let mut stamp = 0;
            let mut changes = 0;
            while !*stopped.borrow() {
                stamp += 1;
                let kind = &KINDS[random.usize(..KINDS.len())];
                // Kinds do not share names, because deleting a Service deletes the Endpoints of the same name.
                let name = format!("{}-{}", kind.plural, random.usize(..NAMES_PER_KIND));
                // Some requests fail, because the object does not exist or the API server is down.
                let outcome = match random.u8(..5) {
                    0 => delete(&kube, kind, &name, stamp, &deletes).await,
                    _ => create_or_change(&kube, kind, &name, stamp).await,
                };
                changes += usize::from(outcome.is_ok());
                tokio::time::sleep(PAUSE).await;
            }
            changes
        });
        Self { stop, task }
    }

    /// Stops the churn, and returns the number of changes made.
    pub async fn stop(self) -> usize {
        self.stop.send_replace(true);
        self.task.await.unwrap()
    }
}

async fn create_or_change(kube: &Kube, kind: &Kind, name: &str, stamp: u64) -> Result<(), String> {
    let object = kind.object(name, stamp);
    let patch = kind.patch(stamp);
    let path = object_path(&object) + if patch["status"].is_null() { "" } else { "/status" };
    match kube.send(Method::PATCH, &path, Some(&patch)).await {
        Err(error) if error.starts_with("404") => {
            kube.send(Method::POST, &collection_path(&object), Some(&object)).await
        }
        outcome => outcome,
    }
    .map(drop)
}

async fn delete(kube: &Kube, kind: &Kind, name: &str, stamp: u64, deletes: &Deletes) -> Result<(), String> {
    let object = (kind.base)(name);
    deletes.announce(kind.keys(&object), stamp);
    let mut deleted = kube.send(Method::DELETE, &(object_path(&object) + "?gracePeriodSeconds=0"), None).await?;
    if deleted["kind"] == "Namespace" {
        deleted["spec"]["finalizers"] = json!([]);
        kube.send(Method::PUT, &(object_path(&object) + "/finalize"), Some(&deleted)).await?;
    }
    Ok(())
}
