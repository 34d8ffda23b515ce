//! Splits a reply into objects as its bytes arrive, so that a whole list is never held in memory. A length on the wire
//! is never trusted: the buffer grows only by bytes that were received, up to [`MAX_FRAME`].

use bytes::{Buf, Bytes, BytesMut};
use prost::encoding::decode_varint;

/// This limit is well above the largest object that etcd lets an API server store.
pub const MAX_FRAME: usize = 32 << 20;
pub const MAGIC: &[u8] = b"k8s\0";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum WireError {
    #[error("it ends in the middle")]
    Truncated,
    #[error("one object in it is larger than {MAX_FRAME} bytes")]
    Oversized,
    #[error("it is not Kubernetes' protobuf encoding")]
    Garbled,
    #[error("it is not a JSON object")]
    NotJson,
}

/// Splits a body into pieces, however its bytes are divided into chunks.
pub trait Frames<Piece> {
    fn push(&mut self, bytes: &[u8]);

    /// Returns the next piece, or `None` if the bytes so far hold no complete piece.
    fn next(&mut self) -> Result<Option<Piece>, WireError>;

    /// Checks that the body may end here.
    fn finish(&self) -> Result<(), WireError>;

    /// Adds `bytes` to the buffer, and returns the pieces that are now complete.
    fn cut(&mut self, bytes: &[u8]) -> Result<Vec<Piece>, WireError> {
        self.push(bytes);
        std::iter::from_fn(|| self.next().transpose()).collect()
    }
}

/// Splits the body of a watch into events.
pub struct WatchFrames {
    buffer: BytesMut,
    /// JSON has one event on each line, and this many bytes of the buffer are known to hold no line end. The field is
    /// `None` for protobuf.
    scanned: Option<usize>,
}

impl WatchFrames {
    pub fn length_prefixed() -> Self {
        Self { buffer: BytesMut::new(), scanned: None }
    }

    pub fn lines() -> Self {
        Self { buffer: BytesMut::new(), scanned: Some(0) }
    }
}

impl Frames<Bytes> for WatchFrames {
    fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    fn next(&mut self) -> Result<Option<Bytes>, WireError> {
        let Some(scanned) = self.scanned else {
            let Some(length) = self.buffer.first_chunk().map(|bytes| u32::from_be_bytes(*bytes)) else {
                return Ok(None);
            };
            return cut(&mut self.buffer, 4, length.into());
        };
        match self.buffer[scanned..].iter().position(|byte| *byte == b'\n') {
            Some(end) => {
                self.scanned = Some(0);
                cut(&mut self.buffer, 0, (scanned + end + 1) as u64)
            }
            None if self.buffer.len() > MAX_FRAME => Err(WireError::Oversized),
            None => {
                self.scanned = Some(self.buffer.len());
                Ok(None)
            }
        }
    }

    fn finish(&self) -> Result<(), WireError> {
        if self.buffer.is_empty() { Ok(()) } else { Err(WireError::Truncated) }
    }
}

#[derive(Debug, PartialEq)]
pub enum ListPiece {
    Metadata(Bytes),
    Item(Bytes),
}

/// Splits a protobuf list into pieces. The reply starts with the magic bytes, followed by an envelope whose field 2 is
/// the list. In the list, field 1 is the metadata and field 2 is an item.
#[derive(Default)]
pub struct ListFrames {
    buffer: BytesMut,
    state: ListState,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ListState {
    #[default]
    Start,
    Envelope,
    /// The parser is inside the list, and this many bytes of the list remain.
    List(u64),
}

impl Frames<ListPiece> for ListFrames {
    fn push(&mut self, bytes: &[u8]) {
        // ksr needs nothing that follows the list in the envelope.
        if self.state != ListState::List(0) {
            self.buffer.extend_from_slice(bytes);
        }
    }

    fn next(&mut self) -> Result<Option<ListPiece>, WireError> {
        loop {
            match self.state {
                ListState::List(0) => return Ok(None),
                ListState::Start if self.buffer.len() < MAGIC.len() => return Ok(None),
                ListState::Start if !self.buffer.starts_with(MAGIC) => return Err(WireError::Garbled),
                ListState::Start => {
                    self.buffer.advance(MAGIC.len());
                    self.state = ListState::Envelope;
                }
                ListState::Envelope => {
                    let Some((field, head, length)) = field_head(&self.buffer)? else { return Ok(None) };
                    if field == 2 {
                        self.buffer.advance(head);
                        self.state = ListState::List(length);
                    } else if cut(&mut self.buffer, head, length)?.is_none() {
                        return Ok(None);
                    }
                }
                ListState::List(left) => {
                    let Some((field, head, length)) = field_head(&self.buffer)? else { return Ok(None) };
                    let Some(bytes) = cut(&mut self.buffer, head, length)? else { return Ok(None) };
                    self.state = ListState::List(left.checked_sub(head as u64 + length).ok_or(WireError::Garbled)?);
                    match field {
                        1 => return Ok(Some(ListPiece::Metadata(bytes))),
                        2 => return Ok(Some(ListPiece::Item(bytes))),
                        _ => {}
                    }
                }
            }
        }
    }

    fn finish(&self) -> Result<(), WireError> {
        if self.state == ListState::List(0) { Ok(()) } else { Err(WireError::Truncated) }
    }
}

/// Returns the number, header size and length of the length-delimited field that `bytes` starts with, or `None` if the
/// header is incomplete.
fn field_head(bytes: &[u8]) -> Result<Option<(u64, usize, u64)>, WireError> {
    const TWO_VARINTS: usize = 20;
    let mut rest = bytes;
    match decode_varint(&mut rest).and_then(|tag| Ok((tag, decode_varint(&mut rest)?))) {
        Ok((tag, length)) if tag & 7 == 2 => Ok(Some((tag >> 3, bytes.len() - rest.len(), length))),
        Err(_) if bytes.len() < TWO_VARINTS => Ok(None),
        _ => Err(WireError::Garbled),
    }
}

fn cut(buffer: &mut BytesMut, head: usize, length: u64) -> Result<Option<Bytes>, WireError> {
    if length > MAX_FRAME as u64 {
        return Err(WireError::Oversized);
    }
    if buffer.len() < head + length as usize {
        return Ok(None);
    }
    buffer.advance(head);
    Ok(Some(buffer.split_to(length as usize).freeze()))
}
