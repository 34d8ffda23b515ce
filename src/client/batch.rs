//! What a view says has changed.

use std::any::Any;
use std::sync::Arc;

use super::resource::Resource;
use super::staleness::Staleness;

/// All that changed between one state of a view and the next.
#[derive(Debug)]
pub struct Batch {
    pub(super) is_first_state: bool,
    pub(super) staleness: Option<Staleness>,
    /// For each table that changed, a `Vec<Change<T>>` or a `FirewallChanges`.
    pub(super) changes: Vec<Box<dyn Any + Send + Sync>>,
    pub(super) undecodable: Vec<Undecodable>,
}

/// One thing that was added, changed or removed. `old` and `new` always differ.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Change<T> {
    /// `namespace/name`, or `name`. Under a custom prefix, the whole key.
    pub key: String,
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

/// A value that could not be decoded. Its object stays as it was, but in the firewall it closes what it is about.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Undecodable {
    /// The whole key in etcd.
    pub key: String,
    pub reason: String,
}

impl Batch {
    /// The changes to one kind, removals first. In the first state, every object is new.
    pub fn changes<R: Resource>(&self) -> &[Change<R>] {
        self.changes_of()
    }

    /// The changes under the custom prefixes.
    pub fn custom_changes(&self) -> &[Change<Vec<u8>>] {
        self.changes_of()
    }

    /// This batch gave the view its first state. Now is the time to remove what an earlier run left behind.
    pub fn is_first_state(&self) -> bool {
        self.is_first_state
    }

    /// Why the view is not current after this batch, if it is not.
    pub fn staleness(&self) -> Option<&Staleness> {
        self.staleness.as_ref()
    }

    pub fn undecodable(&self) -> &[Undecodable] {
        &self.undecodable
    }

    pub(super) fn changes_of<T: 'static>(&self) -> &[Change<T>] {
        self.changes.iter().find_map(|changes| changes.downcast_ref::<Vec<_>>()).map_or(&[], Vec::as_slice)
    }
}

impl<T> Clone for Change<T> {
    fn clone(&self) -> Self {
        Self { key: self.key.clone(), old: self.old.clone(), new: self.new.clone() }
    }
}
