//! Keeps a reflector that fails closed from allowing more while one of its inputs is broken.
//!
//! A value that is computed from an old input can allow what the cluster forbids. But to hold back every write would
//! keep revocations from the agents too. So a changed key gets only the part of its change that takes access away,
//! and its whole value is postponed until the input is back.

use std::collections::BTreeMap;

use super::dependencies::Overview;
use crate::keyspace::{Key, Value};
use crate::ledger::{Cause, Ledger, Stage};
use crate::reflector::Index;

#[derive(Default)]
pub struct Restriction {
    state: RestrictionState,
    /// This holds the whole value of each key for which the ledger wants a restricted one.
    postponed: BTreeMap<Key, Value>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum RestrictionState {
    /// An input is not being watched. That is also so at the start.
    #[default]
    InputBroken,
    /// The watches are back, but one may still be replaying what it missed. Only a new list shows when it has all.
    AwaitingLists,
    Lifted,
}

impl Restriction {
    /// Follows a change in the inputs. Returns whether all of them can be trusted to be current. `queued` keys are on
    /// their way to the ledger.
    pub fn update(&mut self, overview: &Overview, ledger: &mut Ledger, queued: usize) -> bool {
        let was_lifted = self.is_lifted();
        let undecided = ledger.count(Stage::Held) + ledger.count(Stage::Unreviewed) + queued;
        let has_waiting_keys = ledger.is_read() && (undecided > 0 || !self.postponed.is_empty());
        self.state = if !overview.all_following {
            RestrictionState::InputBroken
        } else if !was_lifted && overview.any_replaying && has_waiting_keys {
            RestrictionState::AwaitingLists
        } else {
            RestrictionState::Lifted
        };
        if self.is_lifted() {
            self.want_whole_values(ledger);
        }
        self.is_lifted()
    }

    pub fn is_lifted(&self) -> bool {
        self.state == RestrictionState::Lifted
    }

    pub fn has_postponed_values(&self) -> bool {
        !self.postponed.is_empty()
    }

    pub fn awaits_lists(&self) -> bool {
        self.state == RestrictionState::AwaitingLists
    }

    /// Unless the restriction is lifted, this restricts each unreviewed update whose stored value is known.
    pub fn restrict(&mut self, ledger: &mut Ledger, index: &dyn Index) {
        if self.is_lifted() {
            return;
        }
        for key in Vec::from_iter(ledger.unreviewed_updates().filter(|key| !index.may_deny(key)).cloned()) {
            let Some(whole) = self.take_postponed(&key).or_else(|| ledger.wanted(&key).map(Value::from)) else {
                continue;
            };
            match ledger.stored_value(&key).and_then(|stored| index.restrict(stored, &whole)) {
                Some(restricted) => {
                    ledger.want(&key, Some(restricted), Cause::Change);
                    self.postponed.insert(key, whole);
                }
                None => ledger.want(&key, Some(whole), Cause::Change),
            }
        }
    }

    /// Returns whether the value that the ledger wants for the key allows no more than the stored one.
    pub fn is_restricted(&self, key: &[u8]) -> bool {
        self.postponed.contains_key(key)
    }

    /// Removes and returns the key's postponed value. The caller must then give the ledger a new value for the key.
    pub fn take_postponed(&mut self, key: &[u8]) -> Option<Value> {
        self.postponed.remove(key)
    }

    pub fn want_whole_values(&mut self, ledger: &mut Ledger) {
        for (key, whole) in std::mem::take(&mut self.postponed) {
            ledger.want(&key, Some(whole), Cause::Missed);
        }
    }
}
