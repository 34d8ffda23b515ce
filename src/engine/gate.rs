//! Decides whether the inputs allow a difference between the cluster and etcd to be written yet.
//!
//! A key waits only for the inputs that could produce it, so one input that is stuck holds back no other's keys.

use super::dependencies::Dependencies;
use super::inputs::Inputs;
use super::problems::Problems;
use super::restriction::Restriction;
use crate::ledger::{Change, Decision, Difference};
use crate::reflector::{ErrorPolicy, Index, Reflector};

pub struct Gate<'a> {
    pub reflector: &'a Reflector,
    pub index: &'a dyn Index,
    pub problems: &'a Problems,
    pub restriction: &'a Restriction,
    pub inputs: &'a Inputs,
    pub dependencies: &'a mut Dependencies,
}

/// What must be true of an input before a key that it could produce is written.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// The input is not older than etcd. It may still be in the middle of its first list.
    NotBehind,
    /// The input is not older than etcd, and has been listed to the end.
    Listed,
}

impl Gate<'_> {
    /// `object_ids` returns the objects that produce the key or may have produced it, or nothing if that is unknown.
    pub fn decide_key(&mut self, difference: &Difference, object_ids: impl FnOnce() -> Vec<String>) -> Decision {
        let storage = &self.reflector.storage;
        let overview = self.dependencies.overview;
        // While a watch is broken, a policy may be missing, so any write that could allow more traffic is held back.
        if storage.on_error == ErrorPolicy::FailClosed && !overview.all_following && self.may_allow_more(difference) {
            return Decision::Hold;
        }
        if difference.is_stray && self.index.may_yet_produce(difference.key) {
            return Decision::Hold;
        }
        if overview.all_current && !self.problems.keeps_any_keys() {
            return Decision::Write;
        }
        let need = match difference.change {
            Change::Add => Need::NotBehind,
            Change::Update if !storage.layout.keys_can_clash() => Need::NotBehind,
            // The object that produces the key, or an older one that has the right to it, may come later in a list.
            Change::Update | Change::Delete => Need::Listed,
        };
        let ids = object_ids();
        if !self.inputs_allow(&ids, need) {
            Decision::Hold
        } else if self.is_kept(difference.key, &ids) {
            Decision::Keep
        } else {
            Decision::Write
        }
    }

    /// Decides on an owner record of the object `id`.
    pub fn decide_record(&mut self, id: &str, change: Change) -> Decision {
        let need = if change == Change::Delete { Need::Listed } else { Need::NotBehind };
        if !self.inputs_allow(&[id.to_owned()], need) {
            Decision::Hold
        } else if self.problems.kept_object(id).is_some() {
            Decision::Keep
        } else {
            Decision::Write
        }
    }

    /// Returns whether the reflector knows what each of its keys should hold.
    pub fn knows_every_value(&self) -> bool {
        let overview = self.dependencies.overview;
        overview.all_listed && overview.first_failed.is_none() && !self.problems.keeps_any_keys()
    }

    fn may_allow_more(&self, difference: &Difference) -> bool {
        match difference.change {
            Change::Add => true,
            Change::Update => !self.restriction.is_restricted(difference.key),
            Change::Delete => self.index.may_deny(difference.key),
        }
    }

    /// Also notes each input that holds the key back by being behind, so that it is listed again.
    fn inputs_allow(&mut self, ids: &[String], need: Need) -> bool {
        let dependencies = &mut *self.dependencies;
        if ids.is_empty() {
            dependencies.awaits_all |= !dependencies.overview.all_current;
            return dependencies.overview.all_current;
        }
        let mut inputs: Vec<_> = ids.iter().filter_map(|id| Some((dependencies.input_of(id)?, need))).collect();
        // An object that has not been listed yet could change any key that is computed with it.
        inputs.extend(ids.iter().flat_map(|id| dependencies.joined_inputs_of(id)).map(|input| (input, Need::Listed)));
        // The keys of excluded namespaces are deleted after the first successful list, which shows that the settings work.
        let mut is_allowed = !inputs.is_empty() || dependencies.overview.any_listed;
        for (id, need) in inputs {
            let input = &self.inputs.states[id];
            if input.is_behind() {
                dependencies.awaited.insert(id);
                is_allowed = false;
            }
            is_allowed &= need == Need::NotBehind || dependencies.is_listed(input);
        }
        is_allowed
    }

    /// Returns whether the key may hold the last good value of an object that now fails to convert.
    fn is_kept(&self, key: &[u8], ids: &[String]) -> bool {
        let Some(kept_object) = ids.iter().filter_map(|id| self.problems.kept_object(id)).min() else { return false };
        self.index.source_objects(key).next().is_none_or(|winner| kept_object < *winner)
    }
}
