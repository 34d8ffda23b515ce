//! Keeps the sets of pods that the policies in force select, and counts what the policies use each set for.

use std::ops::{Index, IndexMut};
use std::rc::Rc;

use foldhash::HashMap;
use slab::Slab;

use super::label_index::{LabelHash, LabelHashes, LabelIndex};
use super::selector::{PodSelector, SetId};

pub struct Set {
    pub selector: Rc<PodSelector>,
    pub uses: Uses,
    /// Keys under `sets/peers/` may be wanted for this set. That stays true until a scan has deleted the last of them.
    pub has_member_keys: bool,
    /// If this is false, no pod needs to be taken out of the set when its last use ends.
    pub has_had_members: bool,
    /// This many scans of the set are queued or running.
    pub scans: u32,
    /// A scan of the set has yet to start, so a further change needs no scan of its own.
    pub is_scan_queued: bool,
    indexed_by: LabelHashes,
}

/// Each field counts the policies that use a set in one way.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Uses {
    pub subject: i32,
    pub ingress: i32,
    pub egress: i32,
    pub peers: i32,
    /// Of the policies that `peers` counts, this many are cluster-wide.
    pub cluster_wide_peers: i32,
}

impl Uses {
    pub fn plus(self, other: Self, times: i32) -> Self {
        Self {
            subject: self.subject + times * other.subject,
            ingress: self.ingress + times * other.ingress,
            egress: self.egress + times * other.egress,
            peers: self.peers + times * other.peers,
            cluster_wide_peers: self.cluster_wide_peers + times * other.cluster_wide_peers,
        }
    }

    /// Returns the facts about a set that the entries of its pods depend on.
    pub fn subject_flags(self) -> [bool; 3] {
        [self.subject > 0, self.ingress > 0, self.egress > 0]
    }
}

impl Set {
    pub fn is_used(&self) -> bool {
        self.uses != Uses::default()
    }

    /// Returns whether a missing member may allow more traffic.
    pub fn may_deny(&self) -> bool {
        self.selector.purpose.may_deny() || (self.selector.has_all_pods() && self.uses.cluster_wide_peers > 0)
    }
}

#[derive(Default)]
pub struct Sets {
    sets: Slab<Set>,
    numbers: HashMap<SetId, u32>,
    by_label: LabelIndex,
}

impl Sets {
    pub fn get(&self, id: SetId) -> Option<&Set> {
        self.numbers.get(&id).map(|number| &self[*number])
    }

    /// Returns the number of the selector's set, which is created if there is none.
    pub fn find_or_insert(&mut self, selector: &Rc<PodSelector>) -> u32 {
        *self.numbers.entry(selector.id).or_insert_with(|| {
            let indexed_by = self.by_label.insert_selector(selector, self.sets.vacant_key() as u32);
            let selector = selector.clone();
            let uses = Uses::default();
            let set = Set {
                selector,
                uses,
                has_member_keys: false,
                has_had_members: false,
                scans: 0,
                is_scan_queued: false,
                indexed_by,
            };
            self.sets.insert(set) as u32
        })
    }

    /// Removes the set if nothing needs it. The caller must have taken every pod out of an unused set, or queued a scan.
    pub fn remove_if_unused(&mut self, number: u32) {
        if !self[number].is_used() && self[number].scans == 0 {
            let set = self.sets.remove(number as usize);
            self.by_label.remove(&set.indexed_by, number);
            self.numbers.remove(&set.selector.id);
        }
    }

    /// Returns the sorted numbers of the sets that are indexed by any of the hashes.
    pub fn candidates(&self, hashes: &[LabelHash]) -> Vec<u32> {
        self.by_label.find(hashes)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.sets.is_empty() && self.numbers.is_empty() && self.by_label.is_empty()
    }
}

impl Index<u32> for Sets {
    type Output = Set;

    fn index(&self, number: u32) -> &Set {
        &self.sets[number as usize]
    }
}

impl IndexMut<u32> for Sets {
    fn index_mut(&mut self, number: u32) -> &mut Set {
        &mut self.sets[number as usize]
    }
}
