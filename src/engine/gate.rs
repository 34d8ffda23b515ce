//! Decides whether one difference may be written. A key waits only for the inputs that could give
//! it, so an input that is stuck holds up no other's keys.

use std::collections::BTreeSet;

use super::bids::{Bids, Holder};
use super::dependencies::{Dependencies, Overview, is_listed};
use super::problems::Problems;
use super::restriction::Restriction;
use crate::keyspace::Key;
use crate::ledger::{Change, Decision, Difference, Ledger, Stage};
use crate::reflector::{Index, Reflector};
use crate::source::Input;

pub struct Gate<'a> {
    pub reflector: &'a Reflector,
    pub index: &'a dyn Index,
    pub problems: &'a Problems,
    pub restriction: &'a Restriction,
    pub inputs: &'a [Input],
    pub dependencies: &'a Dependencies,
    pub overview: Overview,
    pub was_ever_served: bool,
    /// Collects the inputs that hold up a key by being behind.
    pub awaited: &'a mut Awaited,
    /// Collects the keys of a shared prefix that are wanted, and that somebody else has.
    pub yielded: &'a mut BTreeSet<Key>,
}

#[derive(Default)]
pub struct Awaited {
    pub some: BTreeSet<usize>,
    pub all: bool,
}

/// How much must be known of an input before a key that it could give is written.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// What has arrived so far is enough.
    NotBehind,
    Listed,
}

impl Gate<'_> {
    /// `owners` is the ledger of the records that say which object gives which key.
    pub fn key(&mut self, difference: &Difference, owners: Option<&Ledger>) -> Decision {
        let Some(bids) = Bids::of(self.reflector, owners) else { return self.own_key(difference, owners) };
        let Ok(key) = str::from_utf8(difference.key) else { return Decision::Keep };
        let is_delete = difference.change == Change::Delete;
        if is_delete && !bids.has_own(key) {
            return Decision::Keep;
        }
        if bids.holder(key, difference.change).is_some() {
            self.yielded.extend((!is_delete).then(|| difference.key.into()));
            return Decision::Keep;
        }
        match self.own_key(difference, owners) {
            // The successor overwrites it, so that no reader finds it missing.
            Decision::Write if is_delete && bids.successor(key).is_some() => Decision::Keep,
            Decision::Write if !bids.has_own(key) => Decision::Block,
            decision => decision,
        }
    }

    fn own_key(&mut self, difference: &Difference, owners: Option<&Ledger>) -> Decision {
        let key = || String::from_utf8_lossy(difference.key);
        // A pod could be written open, for lack of a policy that is known not to be arriving.
        if self.reflector.is_join() && !self.overview.all_following && self.may_allow_more(difference) {
            return Decision::Hold;
        }
        if !self.overview.all_current || self.problems.keeps_any_keys() {
            let ids = self.possible_source_objects(&key(), owners);
            let need = match difference.change {
                Change::Add => Need::NotBehind,
                // Its rightful owner may be further down a list.
                Change::Update if !self.reflector.layout.keys_can_clash() => Need::NotBehind,
                Change::Update | Change::Delete => Need::Listed,
            };
            if !self.inputs_allow(&ids, need) {
                return Decision::Hold;
            }
            if self.is_kept(difference.key, &ids) {
                return Decision::Keep;
            }
        }
        // The record goes first, so that no later leader finds the key without it.
        if let Some(owners) = owners
            && let Some(winner) = self.index.source_objects(difference.key).next()
            && owners.is_pending(self.reflector.owner_record(difference.key, &winner.name.id).as_bytes())
        {
            return Decision::Block;
        }
        Decision::Write
    }

    pub fn owner_record(&mut self, difference: &Difference, objects: &Ledger) -> Decision {
        let record = String::from_utf8_lossy(difference.key);
        let Some((key, id)) = self.reflector.split_owner_record(&record) else {
            let is_own = self.reflector.sharer.as_ref().is_none_or(|sharer| sharer.presence() == difference.key);
            return if is_own { Decision::Write } else { Decision::Keep };
        };
        let is_delete = difference.change == Change::Delete;
        if !self.inputs_allow(&[id.to_owned()], if is_delete { Need::Listed } else { Need::NotBehind }) {
            return Decision::Hold;
        }
        if self.problems.keeper(id).is_some() {
            return Decision::Keep;
        }
        if let Some(bids) = Bids::of(self.reflector, Some(difference.ledger)) {
            return match objects.change(key.as_bytes()).and_then(|change| bids.holder(key, change)) {
                _ if is_delete => bids.withdrawal(key, difference.key, objects),
                Some(Holder::Outsider) => Decision::Keep,
                _ => Decision::Write,
            };
        }
        // The record goes last, for the same reason that it is written first.
        match objects.stage(key.as_bytes()) {
            _ if !is_delete || objects.wanted(key.as_bytes()).is_some() => Decision::Write,
            Some(Stage::Held) => Decision::Hold,
            _ if objects.is_pending(key.as_bytes()) => Decision::Block,
            _ => Decision::Write,
        }
    }

    fn may_allow_more(&self, difference: &Difference) -> bool {
        match difference.change {
            Change::Add => true,
            Change::Update => !self.restriction.is_restricted(difference.key),
            Change::Delete => false,
        }
    }

    /// The ids of the objects that give the key or may have given it. Empty if nothing says.
    fn possible_source_objects(&self, key: &str, owners: Option<&Ledger>) -> Vec<String> {
        if self.reflector.is_join() {
            return Vec::new();
        }
        let Some(owners) = owners else { return self.reflector.layout.object_ids(key) };
        let prefix = self.reflector.owner_record(key.as_bytes(), "");
        let length = prefix.len();
        owners.keys_under(prefix).map(|record| String::from_utf8_lossy(&record[length..]).into()).collect()
    }

    fn inputs_allow(&mut self, ids: &[String], need: Need) -> bool {
        if ids.is_empty() {
            self.awaited.all |= !self.overview.all_current;
            return self.overview.all_current;
        }
        let (mut is_covered, mut is_allowed) = (false, true);
        for number in ids.iter().filter_map(|id| self.dependencies.input_of(id)) {
            let input = &self.inputs[number];
            is_covered = true;
            if input.is_behind() {
                self.awaited.some.insert(number);
                is_allowed = false;
            }
            is_allowed &= need == Need::NotBehind || is_listed(input, self.was_ever_served);
        }
        // A key of a namespace that is not included goes once a list has shown that the settings work.
        if is_covered { is_allowed } else { self.overview.any_listed }
    }

    /// Whether the key may hold the last good value of an object that now fails.
    fn is_kept(&self, key: &[u8], ids: &[String]) -> bool {
        let Some(keeper) = ids.iter().filter_map(|id| self.problems.keeper(id)).min() else { return false };
        self.index.source_objects(key).next().is_none_or(|winner| keeper < *winner)
    }
}
