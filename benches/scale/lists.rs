//! Requests lists from the API server as uncompressed protobuf, and only counts the items.

use std::time::Instant;

use harness::Kube;

use crate::api::get;
use crate::body::Body;
use crate::cluster::Cluster;
use crate::outcome::{Outcome, text};
use crate::report::{Figure, repeat};
use crate::wait::bounded;

const PODS: &str = "/api/v1/pods";
const PAGE: usize = 10_000;
const MAGIC_BYTES: usize = 4;

pub async fn compare(cluster: &Cluster, runs: u32) -> Outcome<Vec<Figure>> {
    let kube = &cluster.api.admin;
    let pods = cluster.shape.pods;
    let send = async |_| {
        Ok(vec![
            timed("Sending the pods in one list", drain(kube, PODS, None, pods)).await?,
            timed(&format!("Sending the pods in pages of {PAGE}"), drain(kube, PODS, Some(PAGE), pods)).await?,
            timed("Sending the pods as a streaming list", drain_stream(kube, PODS, pods)).await?,
        ])
    };
    repeat(runs, send).await
}

async fn timed(label: &str, work: impl Future<Output = Outcome<()>>) -> Outcome<Figure> {
    let started = Instant::now();
    bounded(work).await?;
    Ok(Figure::seconds(label, started.elapsed()))
}

pub async fn drain(kube: &Kube, path: &str, page: Option<usize>, expected: usize) -> Outcome<()> {
    let mut items = 0;
    let mut token = String::new();
    loop {
        let query = page.map(|limit| format!("?limit={limit}&continue={token}")).unwrap_or_default();
        let mut body = Body::new(get(kube, &format!("{path}{query}")).await?);
        body.skip(MAGIC_BYTES).await?;
        // The envelope holds the type and then the list. The list holds its metadata and then the items.
        let type_bytes = body.field_length().await?;
        body.skip(type_bytes).await?;
        let list_bytes = body.field_length().await?;
        let end = body.position + list_bytes;
        let metadata: ListMetadata = prost::Message::decode(&*body.field().await?).map_err(text)?;
        while body.position < end {
            let item_bytes = body.field_length().await?;
            body.skip(item_bytes).await?;
            items += 1;
        }
        body.finish().await;
        token = metadata.next_page;
        if token.is_empty() {
            return verify(path, items, expected);
        }
    }
}

async fn drain_stream(kube: &Kube, path: &str, expected: usize) -> Outcome<()> {
    let query = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut body = Body::new(get(kube, &format!("{path}?{query}")).await?);
    let mut items = 0;
    loop {
        let frame_bytes = body.frame_length().await?;
        let end = body.position + frame_bytes;
        match &*body.field().await? {
            b"ADDED" => items += 1,
            b"BOOKMARK" => return verify(path, items, expected),
            other => return Err(format!("the streaming list gave an event of type {}", other.escape_ascii())),
        }
        body.skip(end - body.position).await?;
    }
}

fn verify(path: &str, items: usize, expected: usize) -> Outcome<()> {
    if items == expected { Ok(()) } else { Err(format!("{path} gave {items} items, not {expected}")) }
}

#[derive(prost::Message)]
struct ListMetadata {
    #[prost(string, tag = "3")]
    next_page: String,
}
