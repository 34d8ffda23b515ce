//! Cuts a JSON list into its metadata and its items as the bytes arrive. It only follows brackets and
//! quotes; whoever takes a piece parses it.

use bytes::{Buf, BytesMut};

use super::wire::{ListPiece, MAX_FRAME, WireError};

/// Longer than the names that matter.
const NAME_BYTES: usize = 16;

#[derive(Default)]
pub struct JsonListFrames {
    /// Starts with the piece that is being read, if one is.
    buffer: BytesMut,
    scanned: usize,
    place: Place,
    /// How many brackets are open.
    depth: usize,
    /// The start of the last string in the list's own object, which names the bracket that opens next.
    name: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Start,
    BetweenStrings,
    InString,
    AfterBackslash,
    End,
}

impl JsonListFrames {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    pub fn next(&mut self) -> Result<Option<ListPiece>, WireError> {
        while let Some(&byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            match (self.place, byte) {
                (Place::InString, b'"') => self.place = Place::BetweenStrings,
                (Place::InString, b'\\') => self.place = Place::AfterBackslash,
                (Place::InString, _) if self.depth == 1 && self.name.len() < NAME_BYTES => self.name.push(byte),
                (Place::InString | Place::AfterBackslash, _) => self.place = Place::InString,
                (Place::Start, b'{') => (self.place, self.depth) = (Place::BetweenStrings, 1),
                (Place::Start | Place::End, _) if !byte.is_ascii_whitespace() => return Err(WireError::NotJson),
                (_, b'"') => {
                    self.place = Place::InString;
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
                        self.place = Place::End;
                    } else if self.depth + 1 == self.depth_of_pieces() {
                        let bytes = self.buffer.split_to(std::mem::take(&mut self.scanned)).freeze();
                        return Ok(Some(if self.depth == 1 {
                            ListPiece::Metadata(bytes)
                        } else {
                            ListPiece::Item(bytes)
                        }));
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

    pub fn finish(&self) -> Result<(), WireError> {
        if self.place == Place::End { Ok(()) } else { Err(WireError::Truncated) }
    }

    fn depth_of_pieces(&self) -> usize {
        match &self.name[..] {
            b"metadata" => 2,
            b"items" => 3,
            _ => usize::MAX,
        }
    }
}
