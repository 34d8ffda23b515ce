//! Records what etcd holds for each key of the ledger.
//!
//! Reads, watch events and responses to writes can arrive in any order. So each of them carries a revision, and the
//! ledger keeps the newest information about each key.

use super::slot::{Cause, Fingerprint, KeyEvent, Stage};
use super::wanted::{Ledger, ReadState};

impl Ledger {
    /// Records that the connection or the leadership is lost. Writes in flight may or may not have been committed, and
    /// etcd may come back with other contents and lower revisions.
    pub fn forget_store(&mut self) {
        self.read_state = ReadState::Unread;
        self.drift.touched_held_key = false;
        let mut unsettled = Vec::new();
        for (key, slot) in &mut self.slots {
            slot.revision = 0;
            slot.awaits_own_write = false;
            if slot.state.stage().is_some() || slot.is_unused() {
                unsettled.push(key.clone());
            }
        }
        unsettled.iter().for_each(|key| self.transition(key, KeyEvent::Forgotten));
    }

    /// Starts a read of the whole prefix at `revision`. The caller passes each key that it reads to [`Self::observe`].
    pub fn read_started(&mut self, revision: i64) {
        self.read_state = if self.is_read() { ReadState::ReadAgain(revision) } else { ReadState::FirstRead(revision) };
    }

    /// Ends the read. A key that the read did not return did not exist at the read's revision.
    pub fn read_finished(&mut self) {
        let (ReadState::FirstRead(revision) | ReadState::ReadAgain(revision)) = self.read_state else { return };
        let is_first = !self.is_read();
        self.read_state = ReadState::Read;
        let mut vanished = Vec::new();
        let mut others = Vec::new();
        for (key, slot) in &mut self.slots {
            let has_vanished = slot.revision < revision && slot.stored.take().is_some();
            if slot.revision <= revision {
                slot.revision = revision;
                slot.awaits_own_write = false;
            }
            if has_vanished && !is_first {
                vanished.push(key.clone());
            } else if slot.is_unused() || (is_first && (has_vanished || slot.differs())) {
                others.push(key.clone());
            }
        }
        vanished.iter().for_each(|key| self.stored_changed(key));
        others.iter().for_each(|key| self.transition(key, KeyEvent::Changed(Cause::Missed)));
    }

    /// Records that the key held `value` at `revision`. `None` means that the key did not exist.
    pub fn observe(&mut self, key: &[u8], value: Option<&[u8]>, revision: i64) {
        let canonical = self.canonical;
        let index = self.slots.get_index_of(key).unwrap_or_else(|| self.add_slot(key.into()));
        let slot = &mut self.slots[index];
        if revision < slot.revision {
            return;
        }
        slot.awaits_own_write = false;
        let before = slot.stored;
        if revision > slot.revision {
            let fingerprint = |value| {
                let as_is = Fingerprint::of(value);
                let canonical = canonical.filter(|_| before != Some(as_is));
                canonical.and_then(|canonical| canonical(value)).map_or(as_is, |bytes| Fingerprint::of(&bytes))
            };
            slot.stored = if value == slot.wanted() { slot.wanted_fingerprint() } else { value.map(fingerprint) };
            slot.revision = revision;
        }
        let has_changed = slot.stored != before;
        let is_unused = slot.is_unused();
        if let Some(value) = value.filter(|_| slot.wanted.is_some() && slot.differs()) {
            self.note_stored_value(&self.at(index).0.clone(), value);
        }
        if has_changed {
            self.stored_changed(key);
        } else if is_unused {
            self.transition_at(index, KeyEvent::Reconsidered);
        }
    }

    /// Returns true if etcd is known to hold `value` at `key`.
    pub fn holds(&self, key: &str, value: &[u8]) -> bool {
        self.is_read() && self.slots.get(key.as_bytes()).is_some_and(|slot| slot.stored == Some(Fingerprint::of(value)))
    }

    pub fn is_stored(&self, key: &[u8]) -> bool {
        self.slots.get(key).is_some_and(|slot| slot.stored.is_some())
    }

    #[cfg(test)]
    pub fn stored_count(&self) -> usize {
        self.slots.values().filter(|slot| slot.stored.is_some()).count()
    }

    fn stored_changed(&mut self, key: &[u8]) {
        let stage = self.stage(key);
        // If a write is in flight, that write may have caused this change. The response to the write will show whether
        // it did.
        let is_foreign = self.is_read() && stage != Some(Stage::Writing);
        self.drift.touched_held_key |= is_foreign && stage == Some(Stage::Held);
        self.transition(key, KeyEvent::Changed(if is_foreign { Cause::Drift } else { Cause::Change }));
    }
}
