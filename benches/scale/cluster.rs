//! Runs an API server that starts with its storage already full.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use harness::etcd_client::{Txn, TxnOp};
use harness::{ApiServer, Store};
use serde_json::Value;

use crate::api::{self, wait_for_cache};
use crate::changes::Changes;
use crate::objects::{self, Shape};
use crate::outcome::{Outcome, text};
use crate::target::{FULL_TRANSACTION, IN_FLIGHT};
use crate::{pod, widgets};

pub struct Cluster {
    pub api: ApiServer,
    pub shape: Shape,
    pub changes: Changes,
    pub description: String,
}

impl Cluster {
    pub async fn start(shape: Shape, with_custom_resources: bool) -> Self {
        let mut api = ApiServer::new().await;
        let started = Instant::now();
        let progress = |what| eprintln!("{what} (at {:.0?})", started.elapsed());
        let description = describe(shape);
        eprintln!("seeding {description}");
        let storage = api.storage.store().await;
        for kind in shape.kinds() {
            seed(&storage, kind.storage_folder, shape, kind.seeded, kind.make).await;
        }
        seed(&storage, "ipaddresses", shape, shape.services(), objects::ip_address).await;
        if with_custom_resources {
            seed(&storage, widgets::STORAGE_FOLDER, shape, widgets::count(shape), widgets::widget).await;
        }
        progress("starting the API server");
        api.start().await;
        for kind in shape.kinds() {
            wait_for_cache(&api, kind.path, 0).await;
        }
        progress("preparing the pods that will change");
        let changes = Changes::prepare(&api, shape).await;
        progress("the cluster is ready");
        Self { api, shape, changes, description }
    }

    /// Returns the total since the API server started, from the server's own metrics.
    pub async fn bytes_of_pods_listed(&self) -> Outcome<f64> {
        self.metric(&["apiserver_response_sizes_sum{", r#"resource="pods""#, r#"verb="LIST""#]).await
    }

    /// Returns how many watches of pods the API server has ended because they fell behind.
    pub async fn watches_cut(&self) -> Outcome<f64> {
        self.metric(&["apiserver_terminated_watchers_total{", r#"resource="pods""#]).await
    }

    /// Returns the sum of the metric lines that contain all of `parts`.
    async fn metric(&self, parts: &[&str]) -> Outcome<f64> {
        let metrics = api::get(&self.api.admin, "/metrics").await?.text().await.map_err(text)?;
        let lines = metrics.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
        Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
    }
}

fn describe(shape: Shape) -> String {
    let counts = shape.kinds().map(|kind| format!("{} {}", kind.count(), kind.path.rsplit('/').next().unwrap()));
    format!("{}; a pod is {} bytes of JSON; {} cores", counts.join(", "), pod::pod(shape, 0).to_string().len(), cores())
}

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

pub async fn seed(storage: &Store, folder: &'static str, shape: Shape, count: usize, make: fn(Shape, usize) -> Value) {
    let write_from = |first: usize| {
        let mut kv = storage.0.kv_client();
        tokio::spawn(async move {
            let put = |index| {
                let object = make(shape, index);
                let key = format!("/registry/{folder}/{}", harness::objects::id(&object));
                TxnOp::put(key, serde_json::to_vec(&object).unwrap(), None)
            };
            let puts: Vec<_> = (first..count.min(first + FULL_TRANSACTION)).map(put).collect();
            kv.txn(Txn::new().and_then(puts)).await.expect("the API server's storage takes the objects");
        })
    };
    let writes = stream::iter((0..count).step_by(FULL_TRANSACTION)).map(write_from);
    writes.buffer_unordered(IN_FLIGHT).for_each(async |written| written.unwrap()).await;
}
