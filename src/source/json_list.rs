//! Splits a JSON list into its metadata and its items as the bytes arrive. It only follows brackets and quotes, and the
//! caller parses each piece.

use bytes::{Buf, BytesMut};

use super::wire::{Frames, ListPiece, MAX_FRAME, WireError};

/// This is longer than `metadata` and `items`, the only field names that matter.
const NAME_BYTES: usize = 16;

#[derive(Default)]
pub struct JsonListFrames {
    /// While a piece is being read, the buffer starts with that piece.
    buffer: BytesMut,
    scanned: usize,
    state: Scan,
    /// The depth is the number of open brackets.
    depth: usize,
    /// Holds the start of the last string in the list's top-level object. That string is the name of the field whose
    /// bracket opens next.
    name: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Scan {
    #[default]
    Start,
    BetweenStrings,
    InString,
    AfterBackslash,
    End,
}

impl Frames<ListPiece> for JsonListFrames {
    fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    fn next(&mut self) -> Result<Option<ListPiece>, WireError> {
        while let Some(&byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            match (self.state, byte) {
                (Scan::InString, b'"') => self.state = Scan::BetweenStrings,
                (Scan::InString, b'\\') => self.state = Scan::AfterBackslash,
                (Scan::InString, _) if self.depth == 1 && self.name.len() < NAME_BYTES => self.name.push(byte),
                (Scan::InString | Scan::AfterBackslash, _) => self.state = Scan::InString,
                (Scan::Start, b'{') => {
                    self.state = Scan::BetweenStrings;
                    self.depth = 1;
                }
                (Scan::Start | Scan::End, _) if !byte.is_ascii_whitespace() => return Err(WireError::NotJson),
                (_, b'"') => {
                    self.state = Scan::InString;
                    if self.depth == 1 {
                        self.name.clear();
                    }
                }
                (_, b'{' | b'[') => {
                    self.depth += 1;
                    if self.depth == self.depth_of_pieces() {
                        self.buffer.advance(std::mem::replace(&mut self.scanned, 1) - 1);
                    }
                }
                (_, b'}' | b']') => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        self.state = Scan::End;
                    } else if self.depth + 1 == self.depth_of_pieces() {
                        let bytes = self.buffer.split_to(std::mem::take(&mut self.scanned)).freeze();
                        let piece = if self.depth == 1 { ListPiece::Metadata(bytes) } else { ListPiece::Item(bytes) };
                        return Ok(Some(piece));
                    }
                }
                _ => {}
            }
        }
        if self.depth < self.depth_of_pieces() {
            self.buffer.advance(std::mem::take(&mut self.scanned));
        }
        if self.buffer.len() > MAX_FRAME { Err(WireError::Oversized) } else { Ok(None) }
    }

    fn finish(&self) -> Result<(), WireError> {
        if self.state == Scan::End { Ok(()) } else { Err(WireError::Truncated) }
    }
}

impl JsonListFrames {
    fn depth_of_pieces(&self) -> usize {
        match &self.name[..] {
            b"metadata" => 2,
            b"items" => 3,
            _ => usize::MAX,
        }
    }
}
