//! Has the API server send lists as uncompressed protobuf, and only counts the items.

use std::time::Instant;

use harness::Kube;
use harness::reqwest::Response;
use prost::bytes::{Buf, Bytes};

use crate::api::get;
use crate::cluster::Cluster;
use crate::outcome::Outcome;
use crate::report::{Figure, medians, show_run};
use crate::wait::bounded;

const PODS: &str = "/api/v1/pods";
const PAGE: usize = 10_000;
const MAGIC_BYTES: usize = 4;

pub async fn compare(cluster: &Cluster, runs: u32) -> Outcome<Vec<Figure>> {
    let (kube, pods) = (&cluster.api.admin, cluster.shape.pods);
    let mut all = Vec::new();
    for run in 1..=runs {
        let figures = vec![
            timed("Sending the pods in one list", drain(kube, PODS, None, pods)).await?,
            timed(&format!("Sending the pods in pages of {PAGE}"), drain(kube, PODS, Some(PAGE), pods)).await?,
            timed("Sending the pods as a streaming list", drain_stream(kube, PODS, pods)).await?,
        ];
        show_run(run, runs, &figures);
        all.push(figures);
    }
    Ok(medians(&all))
}

async fn timed(label: &str, work: impl Future<Output = Outcome<()>>) -> Outcome<Figure> {
    let started = Instant::now();
    bounded(work).await?;
    Ok(Figure::seconds(label, started.elapsed()))
}

pub async fn drain(kube: &Kube, path: &str, page: Option<usize>, expected: usize) -> Outcome<()> {
    let (mut items, mut token) = (0, String::new());
    loop {
        let query = page.map(|limit| format!("?limit={limit}&continue={token}")).unwrap_or_default();
        let mut body = Body::new(get(kube, &format!("{path}{query}")).await?);
        body.skip(MAGIC_BYTES).await?;
        // The envelope is the type and then the list, which is its metadata and then the items.
        let type_bytes = body.field_length().await?;
        body.skip(type_bytes).await?;
        let list_bytes = body.field_length().await?;
        let end = body.position + list_bytes;
        let metadata: ListMetadata =
            prost::Message::decode(&*body.field().await?).map_err(|error| error.to_string())?;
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
    let (mut body, mut items) = (Body::new(get(kube, &format!("{path}?{query}")).await?), 0);
    loop {
        let mut frame_bytes = 0;
        for _ in 0..4 {
            frame_bytes = (frame_bytes << 8) | usize::from(body.byte().await?);
        }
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

/// Reads a reply as it arrives, and holds one chunk.
struct Body {
    reply: Response,
    chunk: Bytes,
    position: usize,
}

impl Body {
    fn new(reply: Response) -> Self {
        Self { reply, chunk: Bytes::new(), position: 0 }
    }

    async fn fill(&mut self) -> Outcome<()> {
        while self.chunk.is_empty() {
            self.chunk = self.reply.chunk().await.map_err(|error| error.to_string())?.ok_or("the reply ended early")?;
        }
        Ok(())
    }

    async fn byte(&mut self) -> Outcome<u8> {
        self.fill().await?;
        self.position += 1;
        Ok(self.chunk.get_u8())
    }

    async fn skip(&mut self, count: usize) -> Outcome<()> {
        let end = self.position + count;
        while self.position < end {
            self.fill().await?;
            let step = self.chunk.len().min(end - self.position);
            self.chunk.advance(step);
            self.position += step;
        }
        Ok(())
    }

    /// Reads the tag and the length of a length-delimited field.
    async fn field_length(&mut self) -> Outcome<usize> {
        self.byte().await?;
        let mut length = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let byte = self.byte().await?;
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Ok(length)
    }

    async fn field(&mut self) -> Outcome<Vec<u8>> {
        let mut bytes = Vec::new();
        for _ in 0..self.field_length().await? {
            bytes.push(self.byte().await?);
        }
        Ok(bytes)
    }

    /// Frees the connection for the next page.
    async fn finish(mut self) {
        while let Ok(Some(_)) = self.reply.chunk().await {}
    }
}
