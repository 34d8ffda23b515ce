//! What a reader follows: keys, and the markers that vouch for them.

use crate::etcd::Span;
use crate::keyspace::Home;

#[derive(Clone, Debug)]
pub struct Scope {
    pub span: Span,
    /// With none, etcd is taken at its word.
    pub writers: Vec<WriterName>,
    pub links: Option<Links>,
}

/// The scope's values name further spans, which are followed for as long as some value names them.
#[derive(Clone, Debug)]
pub struct Links {
    /// They all lie under this prefix.
    pub prefix: String,
    /// From that prefix, a key and its value. No two spans may overlap, unless they are the same.
    pub find: fn(&str, &[u8], &[u8]) -> Vec<Span>,
}

/// A reflector: its cluster's home, and what [`Home::status`] calls it.
pub type WriterName = (Home, String);

impl Scope {
    pub fn new(span: Span, writers: impl IntoIterator<Item = WriterName>) -> Self {
        Self { span, writers: writers.into_iter().collect(), links: None }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.span.contains(key) || self.links.as_ref().is_some_and(|links| key.starts_with(links.prefix.as_bytes()))
    }

    /// The keys of a `v1` reflector that start with `start`.
    pub fn under(home: &Home, folder: &str, start: &str) -> Self {
        Self::new(Span::Prefix(home.objects(folder) + start), [(home.clone(), folder.to_owned())])
    }

    /// Scopes that cover the same keys, and of which no two overlap.
    pub fn merge(mut scopes: Vec<Self>) -> Vec<Self> {
        scopes.sort_by_key(|scope| (scope.span.start().to_owned(), matches!(scope.span, Span::Key(_))));
        let mut merged: Vec<Self> = Vec::new();
        for scope in scopes {
            match merged.last_mut() {
                Some(outer) if outer.span.covers(&scope.span) => outer.writers.extend(scope.writers),
                _ => merged.push(scope),
            }
        }
        merged
    }
}
