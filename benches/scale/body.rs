//! Reads a reply in Kubernetes' protobuf framing as it arrives, and holds only one chunk in memory.

use harness::reqwest::Response;
use prost::bytes::{Buf, Bytes};

use crate::outcome::{Outcome, text};

pub struct Body {
    reply: Response,
    chunk: Bytes,
    pub position: usize,
}

impl Body {
    pub fn new(reply: Response) -> Self {
        Self { reply, chunk: Bytes::new(), position: 0 }
    }

    pub async fn skip(&mut self, count: usize) -> Outcome<()> {
        self.read(count, |_| {}).await
    }

    pub async fn take(&mut self, count: usize) -> Outcome<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        self.read(count, |piece| bytes.extend_from_slice(piece)).await?;
        Ok(bytes)
    }

    /// Reads the length of a watch's next event.
    pub async fn frame_length(&mut self) -> Outcome<usize> {
        Ok((&self.take(4).await?[..]).get_u32() as usize)
    }

    /// Reads the tag and the length of a length-delimited field.
    pub async fn field_length(&mut self) -> Outcome<usize> {
        self.skip(1).await?;
        let mut length = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let byte = self.take(1).await?[0];
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Ok(length)
    }

    pub async fn field(&mut self) -> Outcome<Vec<u8>> {
        let length = self.field_length().await?;
        self.take(length).await
    }

    /// Frees the connection for the next page.
    pub async fn finish(mut self) {
        while let Ok(Some(_)) = self.reply.chunk().await {}
    }

    async fn read(&mut self, count: usize, mut take: impl FnMut(&[u8])) -> Outcome<()> {
        let end = self.position + count;
        while self.position < end {
            if self.chunk.is_empty() {
                self.chunk = self.reply.chunk().await.map_err(text)?.ok_or("the reply ended early")?;
            }
            let step = self.chunk.len().min(end - self.position);
            take(&self.chunk[..step]);
            self.chunk.advance(step);
            self.position += step;
        }
        Ok(())
    }
}
