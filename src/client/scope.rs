//! Describes what a reader follows: a key range, and the reflectors whose markers say whether that range is complete.

use crate::etcd::KeyRange;
use crate::keyspace::ClusterPrefix;

#[derive(Clone, Debug)]
pub struct Scope {
    pub key_range: KeyRange,
    /// These reflectors write the key range. If the list is empty, the keys always count as complete and current.
    pub writers: Vec<WriterName>,
    pub links: Option<Links>,
    /// The keys only make sense together, so the reader gets none of them while they are being changed or repaired.
    pub is_atomic: bool,
    /// The first read reaches the view's table page by page, to save memory. The agent is not told of a page's changes, so
    /// the table must report all its contents with the first state.
    pub is_paged: bool,
    /// The keys are those of this node, so its name may be misspelt if there are none.
    pub node: Option<String>,
}

/// Links let a scope's values name further key ranges. The reader follows such a range for as long as some value names
/// it.
#[derive(Clone, Debug)]
pub struct Links {
    /// Every linked key range is under this prefix.
    pub prefix: String,
    /// This function takes `prefix`, a key and its value, and returns the key ranges that the value names. Any two
    /// ranges must be either equal or disjoint.
    pub find: fn(&str, &[u8], &[u8]) -> Vec<KeyRange>,
}

/// A reflector is identified by its cluster prefix and by the name that [`ClusterPrefix::status`] takes.
pub type WriterName = (ClusterPrefix, String);

impl Scope {
    pub fn new(key_range: KeyRange, writers: impl IntoIterator<Item = WriterName>) -> Self {
        let writers = writers.into_iter().collect();
        Self { key_range, writers, links: None, is_atomic: false, is_paged: false, node: None }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.key_range.contains(key)
            || self.links.as_ref().is_some_and(|links| key.starts_with(links.prefix.as_bytes()))
    }

    /// Returns the scope of those keys in a `v1` reflector's folder that begin with `start`.
    pub fn under(cluster_prefix: &ClusterPrefix, folder: &str, start: &str) -> Self {
        Self::new(
            KeyRange::Prefix(cluster_prefix.objects(folder) + start),
            [(cluster_prefix.clone(), folder.to_owned())],
        )
    }

    pub fn of_node(self, node: &str) -> Self {
        Self { node: Some(node.to_owned()), ..self }
    }

    /// Merges nested scopes, so that the result covers the same keys without overlaps.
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
