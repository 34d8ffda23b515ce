//! The types in which a view reports changes.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use super::applied::Receipt;
use super::resource::Resource;
use super::staleness::Staleness;

/// A batch holds everything that changed between one state of a view and the next.
#[derive(Debug)]
pub struct Batch {
    pub(super) is_first_state: bool,
    pub(super) staleness: Option<Staleness>,
    /// The changes happened at some time in this span, as `Update::span` explains.
    pub(super) span: Option<Range<SystemTime>>,
    /// Each table that changed adds an item of its own type, such as `Vec<Change<T>>`.
    pub(super) changes: Vec<Box<dyn Any + Send + Sync>>,
    pub(super) undecodable: Vec<Undecodable>,
    pub(super) receipt: Option<Receipt>,
}

/// A change describes one item that was added, modified or removed. `old` and `new` always differ.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Change<T> {
    /// The key is `namespace/name`, or `name` for a kind without namespaces. Under a custom prefix, it is the whole key
    /// in etcd.
    pub key: String,
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

/// This reports a value that could not be decoded. The view keeps the previous version of the object. The firewall
/// fails closed instead: it drops such a pod or peer, and takes such a policy to deny everything. Such an address
/// counts as contested.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Undecodable {
    /// This is the whole key in etcd.
    pub key: String,
    pub reason: String,
}

impl Batch {
    /// Returns the changes to one kind, with the removals first. In the first state, every object is new.
    pub fn changes<R: Resource>(&self) -> &[Change<R>] {
        self.changes_of()
    }

    /// Returns the changes under the custom prefixes.
    pub fn custom_changes(&self) -> &[Change<Vec<u8>>] {
        self.changes_of()
    }

    /// Returns whether this batch brought the view's first state. That is when an agent should remove whatever its
    /// previous run left behind.
    pub fn is_first_state(&self) -> bool {
        self.is_first_state
    }

    /// Returns why the view is stale after this batch, or `None` if the view is current.
    pub fn staleness(&self) -> Option<&Staleness> {
        self.staleness.as_ref()
    }

    pub fn undecodable(&self) -> &[Undecodable] {
        &self.undecodable
    }

    /// Reports that the data plane now enforces this batch and all earlier ones, for the view's
    /// [`Metrics`](super::Metrics). Any thread may call this method.
    pub fn mark_applied(&self) {
        self.receipt.iter().for_each(Receipt::mark_applied);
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
