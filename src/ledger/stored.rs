//! etcd's side of the ledger. Reads, watch events and the answers to writes race each other, so each
//! carries a revision, and a key keeps the newest.

use super::book::{Knowledge, Ledger};
use super::slot::{Cause, Fingerprint, Stage, Step};
use crate::keyspace::Key;

impl Ledger {
    /// The connection or the lead is lost. Writes under way may or may not have landed, and the
    /// store may come back with other contents and lower revisions.
    pub fn forget_store(&mut self) {
        self.knowledge = Knowledge::Guessed;
        self.drift.touched_held_key = false;
        let mut unsettled = Vec::new();
        for (key, slot) in &mut self.slots {
            (slot.revision, slot.awaits_echo) = (0, false);
            if slot.state.stage().is_some() || slot.is_unused() {
                unsettled.push(key.clone());
            }
        }
        unsettled.iter().for_each(|key| self.step(key, Step::Forgotten));
    }

    /// A read of the whole prefix, as of `revision`, follows through [`Self::observe`].
    pub fn read_started(&mut self, revision: i64) {
        self.knowledge = if self.is_read() { Knowledge::ReadAgain(revision) } else { Knowledge::FirstRead(revision) };
    }

    /// Whatever the read did not show is not there.
    pub fn read_finished(&mut self) {
        let (Knowledge::FirstRead(revision) | Knowledge::ReadAgain(revision)) = self.knowledge else { return };
        let is_first = !self.is_read();
        self.knowledge = Knowledge::Read;
        let (mut vanished, mut others) = (Vec::new(), Vec::new());
        for (key, slot) in &mut self.slots {
            let has_vanished = slot.revision < revision && slot.stored.take().is_some();
            if slot.revision <= revision {
                (slot.revision, slot.awaits_echo) = (revision, false);
            }
            if has_vanished && !is_first {
                vanished.push(key.clone());
            } else if slot.is_unused() || (is_first && (has_vanished || slot.differs())) {
                others.push(key.clone());
            }
        }
        vanished.iter().for_each(|key| self.stored_changed(key));
        others.iter().for_each(|key| self.step(key, Step::Changed(Cause::Missed)));
    }

    /// At `revision`, the key held `value`.
    pub fn observe(&mut self, key: &[u8], value: Option<&[u8]>, revision: i64) {
        let canonical = self.canonical;
        let (key, slot) = self.slot(key, || key.into());
        if revision < slot.revision {
            return;
        }
        slot.awaits_echo = false;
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
        let (has_changed, is_unused) = (slot.stored != before, slot.is_unused());
        if let Some(value) = value.filter(|_| slot.wanted.is_some() && slot.differs()) {
            self.note_stored_value(&key, value);
        }
        if has_changed {
            self.stored_changed(&key);
        } else if is_unused {
            self.step(&key, Step::Reconsidered);
        }
    }

    /// Whether etcd is known to hold `value` at `key`.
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

    fn stored_changed(&mut self, key: &Key) {
        let stage = self.stage(key);
        // With a write under way this may be its echo; the answer to the write will tell.
        let is_foreign = self.is_read() && stage != Some(Stage::Writing);
        self.drift.touched_held_key |= is_foreign && stage == Some(Stage::Held);
        self.step(key, Step::Changed(if is_foreign { Cause::Drift } else { Cause::Change }));
    }
}
