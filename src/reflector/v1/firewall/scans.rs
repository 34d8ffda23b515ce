//! Queues the scans that fill or empty sets of peers, and gives each namespace an equal share of the time for them.
//!
//! A set of peers can have every pod of the cluster in it, so it is filled a slice at a time, between other events.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

/// A scan visits each pod that a set may contain, and brings that pod's key in the set up to date.
pub struct Scan {
    /// A policy of this namespace caused the scan.
    pub namespace: Rc<str>,
    pub set: u32,
    /// These pods have yet to be visited. The list is made when the scan starts.
    pub pods: Option<Vec<u32>>,
    /// Other changes have waited too long for this scan, so readers get its keys as they come, unless a missing member may
    /// allow more traffic.
    pub is_overdue: bool,
    since: Duration,
    serial: u64,
}

#[derive(Default)]
pub struct Scans {
    queue: BTreeMap<(Rc<str>, u64), Scan>,
    last_serial: u64,
    last_namespace: Rc<str>,
}

impl Scans {
    pub fn push(&mut self, namespace: &Rc<str>, set: u32, now: Duration) {
        self.last_serial += 1;
        let serial = self.last_serial;
        self.put_back(Scan { namespace: namespace.clone(), set, pods: None, is_overdue: false, since: now, serial });
    }

    /// Removes and returns the oldest scan of the next namespace. The scans of cluster-wide policies, which have no
    /// namespace, come first, because every other change may have to wait for them.
    pub fn pop(&mut self) -> Option<Scan> {
        let later = (Bound::Excluded((self.last_namespace.clone(), u64::MAX)), Bound::Unbounded);
        let first = self.queue.first_key_value()?.0;
        let key = self.queue.range(later).next().filter(|_| !first.0.is_empty()).map_or(first, |(key, _)| key).clone();
        self.last_namespace = key.0.clone();
        self.queue.remove(&key)
    }

    /// Returns an unfinished scan to its place.
    pub fn put_back(&mut self, scan: Scan) {
        self.queue.insert((scan.namespace.clone(), scan.serial), scan);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Scan> {
        self.queue.values()
    }

    pub fn mark_overdue(&mut self) {
        self.queue.values_mut().for_each(|scan| scan.is_overdue = true);
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Returns the time at which the oldest scan was queued.
    pub fn oldest(&self) -> Option<Duration> {
        self.queue.values().map(|scan| scan.since).min()
    }
}
