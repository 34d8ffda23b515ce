//! Defines a range of etcd keys, which is either one key or all the keys with a prefix.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyRange {
    Key(String),
    Prefix(String),
}

impl KeyRange {
    /// Returns the key or the prefix.
    pub fn start(&self) -> &str {
        match self {
            Self::Key(start) | Self::Prefix(start) => start,
        }
    }

    /// Returns the first key after the range.
    pub fn end(&self) -> Vec<u8> {
        match self {
            Self::Key(key) => [key.as_bytes(), b"\0"].concat(),
            Self::Prefix(prefix) => range_end(prefix),
        }
    }

    pub fn bounds(&self) -> std::ops::Range<Vec<u8>> {
        self.start().into()..self.end()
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

/// Returns the first key after all the keys that start with `prefix`.
pub fn range_end(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    // The addition cannot overflow, because no byte of UTF-8 is 0xff.
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}
