//! Changes pods, one in each revision. The changes go straight to the API server's storage, so that the server's write
//! path is not the bottleneck. A change sets a label to the next serial number, which then shows in the pod's value in
//! etcd.

use std::cell::Cell;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use harness::{ApiServer, Store};

use crate::api::{self, wait_for_cache};
use crate::objects::{Place, Shape};
use crate::outcome::{Outcome, text};
use crate::serial::{serial_offset, serial_text};
use crate::wait::bounded;

const MOST_PODS: usize = 5_000;
const WRITERS: usize = 8;

pub struct Change {
    pub serial: u64,
    pub sent: Instant,
    pub written: Instant,
    revision: i64,
}

/// This is a pod in protobuf, as an API server stores it. With JSON, the server's decoding would be the bottleneck.
struct Template {
    place: Place,
    bytes: Vec<u8>,
    serial_offset: usize,
}

pub struct Changes {
    storage: Store,
    /// The pods are in reverse list order.
    pods: Vec<Template>,
    last_serial: Cell<u64>,
}

impl Changes {
    pub async fn prepare(api: &ApiServer, shape: Shape) -> Self {
        let fetch = async |index| {
            let place = shape.place(index);
            let path = format!("/api/v1/namespaces/{}/pods/{}", place.namespace, place.name);
            let bytes = api::get(&api.admin, &path).await?.bytes().await.map_err(text)?.to_vec();
            Ok(Template { place, serial_offset: serial_offset(&bytes).ok_or("a pod has no serial number")?, bytes })
        };
        let pods = stream::iter((0..shape.pods).rev().take(MOST_PODS)).map(fetch).buffered(WRITERS).try_collect();
        let pods = bounded(pods).await.expect("the API server gives the pods");
        let changes = Self { storage: api.storage.store().await, pods, last_serial: Cell::new(0) };
        // The server also decodes the value that a change replaces. Every pod is rewritten once here, so that the first
        // program measured does not pay more for that than the others.
        let written = bounded(changes.burst(changes.available())).await.expect("the storage takes the changes");
        wait_for_cache(api, "/api/v1/pods", written.iter().map(|change| change.revision).max().unwrap()).await;
        changes
    }

    /// Returns how many different pods can change. A measurement changes each pod only once, so no changes are merged.
    pub fn available(&self) -> usize {
        self.pods.len()
    }

    /// Returns the size of a pod in protobuf.
    pub fn pod_bytes(&self) -> usize {
        self.pods[0].bytes.len()
    }

    pub async fn make(&self, pod: usize) -> Outcome<Change> {
        let template = &self.pods[pod];
        let serial = self.last_serial.get() + 1;
        self.last_serial.set(serial);
        let mut bytes = template.bytes.clone();
        let label = serial_text(serial);
        bytes[template.serial_offset..][..label.len()].copy_from_slice(label.as_bytes());
        let key = format!("/registry/pods/{}/{}", template.place.namespace, template.place.name);
        let sent = Instant::now();
        let reply = self.storage.0.kv_client().put(key, bytes, None).await.map_err(text)?;
        Ok(Change {
            serial,
            sent,
            written: Instant::now(),
            revision: reply.header().map_or(0, |header| header.revision()),
        })
    }

    /// Changes the first `count` pods, and returns the changes in that order.
    pub async fn burst(&self, count: usize) -> Outcome<Vec<Change>> {
        stream::iter(0..count).map(|pod| self.make(pod)).buffered(WRITERS).try_collect().await
    }
}
