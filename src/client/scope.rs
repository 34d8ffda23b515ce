//! What a reader follows: keys, and the markers that vouch for them.

use crate::etcd::KeyRange;
use crate::keyspace::ClusterPrefix;

#[derive(Clone, Debug)]
pub struct Scope {
    pub key_range: KeyRange,
    /// With none, etcd is taken at its word.
    pub writers: Vec<WriterName>,
    pub links: Option<Links>,
}

/// The scope's values name further key ranges, which are followed for as long as some value names them.
#[derive(Clone, Debug)]
pub struct Links {
    /// They all lie under this prefix.
    pub prefix: String,
    /// From that prefix, a key and its value. No two key ranges may overlap, unless they are the same.
    pub find: fn(&str, &[u8], &[u8]) -> Vec<KeyRange>,
}

/// A reflector: its cluster's cluster prefix, and what [`ClusterPrefix::status`] calls it.
pub type WriterName = (ClusterPrefix, String);

impl Scope {
    pub fn new(key_range: KeyRange, writers: impl IntoIterator<Item = WriterName>) -> Self {
        Self { key_range, writers: writers.into_iter().collect(), links: None }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.key_range.contains(key)
            || self.links.as_ref().is_some_and(|links| key.starts_with(links.prefix.as_bytes()))
    }

    /// The keys of a `v1` reflector that start with `start`.
    pub fn under(cluster_prefix: &ClusterPrefix, folder: &str, start: &str) -> Self {
        Self::new(
            KeyRange::Prefix(cluster_prefix.objects(folder) + start),
            [(cluster_prefix.clone(), folder.to_owned())],
        )
    }

    /// Scopes that cover the same keys, and of which no two overlap.
    pub fn merge(mut scopes: Vec<Self>) -> Vec<Self> {
        scopes.sort_by_key(|scope| (scope.key_range.start().to_owned(), matches!(scope.key_range, KeyRange::Key(_))));
        let mut merged: Vec<Self> = Vec::new();
        for scope in scopes {
            match merged.last_mut() {
                Some(outer) if outer.key_range.covers(&scope.key_range) => outer.writers.extend(scope.writers),
                _ => merged.push(scope),
            }
        }
        merged
    }
}
