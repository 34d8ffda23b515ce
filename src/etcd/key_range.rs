//! A part of the key space.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyRange {
    Key(String),
    Prefix(String),
}

impl KeyRange {
    /// The key, or the prefix.
    pub fn start(&self) -> &str {
        match self {
            Self::Key(start) | Self::Prefix(start) => start,
        }
    }

    /// The first key after it.
    pub fn end(&self) -> Vec<u8> {
        match self {
            Self::Key(key) => [key.as_bytes(), b"\0"].concat(),
            Self::Prefix(prefix) => range_end(prefix),
        }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        match self {
            Self::Key(only) => key == only.as_bytes(),
            Self::Prefix(prefix) => key.starts_with(prefix.as_bytes()),
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self == other || (matches!(self, Self::Prefix(_)) && self.contains(other.start().as_bytes()))
    }
}

/// The first key after all that start with `prefix`.
pub fn range_end(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    // No byte of UTF-8 is 0xff.
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}
