//! What a reader follows: keys, and the markers that vouch for them.

use crate::etcd::Span;
use crate::keyspace::Home;

#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub span: Span,
    /// With none, etcd is taken at its word.
    pub writers: Vec<WriterName>,
}

/// A reflector: its cluster's home, and what [`Home::status`] calls it.
pub type WriterName = (Home, String);

impl Scope {
    /// The keys of a `v1` reflector that start with `start`.
    pub fn under(home: &Home, folder: &str, start: &str) -> Self {
        Self { span: Span::Prefix(home.objects(folder) + start), writers: vec![(home.clone(), folder.to_owned())] }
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
