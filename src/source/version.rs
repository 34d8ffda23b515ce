//! Parses and compares resource versions. The API server's own versions are numbers, but an extension server may use
//! any text.

use std::fmt;

use super::failure::{Failure, malformed};

/// Stands for a resource version that is not known, and so may be ahead of any other version.
pub const UNKNOWN_VERSION: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Number(u64),
    /// A watch can start from an opaque version, but the version cannot be compared with another version.
    Opaque(Box<str>),
}

impl Version {
    pub fn parse(text: &str) -> Result<Self, Failure> {
        match text.parse() {
            Ok(number) if !text.starts_with(['0', '+']) || text == "0" => Ok(Self::Number(number)),
            // A watch with an empty version would start from the present, and miss deletes.
            _ if text.is_empty() => Err(malformed("a resource version is missing")),
            _ => Ok(Self::Opaque(text.into())),
        }
    }

    pub fn number(&self) -> u64 {
        match self {
            Self::Number(number) => *number,
            Self::Opaque(_) => UNKNOWN_VERSION,
        }
    }

    pub fn is_before(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Number(ours), Self::Number(theirs)) if ours < theirs)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(out),
            Self::Opaque(text) => text.fmt(out),
        }
    }
}
