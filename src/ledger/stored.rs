//! etcd's side of the ledger. Reads, watch events and the answers to writes race each other, so each
//! carries a revision, and a key keeps the newest.

use super::slot::Fingerprint;
use super::{Cause, Ledger};

/// Turns a stored value into the bytes that ksr would write for the same message, if it decodes.
pub type Canonical = fn(&[u8]) -> Option<Vec<u8>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Knowledge {
    /// What is stored is a guess: good enough to count the backlog, but not to write.
    #[default]
    Guessed,
    Read,
}

impl Ledger {
    pub fn is_read(&self) -> bool {
        self.knowledge == Knowledge::Read
    }

    /// The connection or the lead is lost. Writes under way may or may not have landed, and the
    /// store may come back with other contents and lower revisions.
    pub fn forget_store(&mut self) {
        self.knowledge = Knowledge::Guessed;
        self.reading = None;
        (self.in_flight, self.owed) = (0, 0);
        self.refused.clear();
        self.reassess_where(Cause::Change, |slot| {
            let unsettled = slot.in_flight || slot.refused || slot.awaits_echo || slot.wrong || slot.claims.is_empty();
            slot.revision = 0;
            (slot.in_flight, slot.refused, slot.awaits_echo, slot.owed) = (false, false, false, false);
            unsettled
        });
    }

    /// Starts the waits anew, so that a standby's time does not count as lag once it leads.
    pub fn restart_waits(&mut self) {
        self.queue.iter_mut().for_each(|(_, since)| *since = self.now);
    }

    /// A read of the whole prefix, as of `revision`, follows through [`Self::observe`].
    pub fn read_started(&mut self, revision: i64) {
        self.reading = Some(revision);
    }

    /// Whatever the read did not show is not there.
    pub fn read_finished(&mut self) {
        let Some(revision) = self.reading.take() else { return };
        let cause = if self.is_read() { Cause::Drift } else { Cause::Gap };
        self.knowledge = Knowledge::Read;
        self.reassess_where(cause, |slot| {
            let vanished = slot.revision < revision && slot.stored.take().is_some();
            if slot.revision <= revision {
                (slot.revision, slot.awaits_echo) = (revision, false);
            }
            vanished || slot.claims.is_empty() || (slot.wrong && cause == Cause::Gap)
        });
    }

    /// At `revision`, the key held `value`.
    pub fn observe(&mut self, key: &[u8], value: Option<&[u8]>, revision: i64) {
        let key = self.intern(key);
        let slot = self.slots.entry(key.clone()).or_default();
        if revision < slot.revision {
            return;
        }
        slot.awaits_echo = false;
        let mut cause = Cause::Change;
        if revision > slot.revision {
            let fingerprint = |value| {
                let as_is = Fingerprint::of(value);
                let canonical = self.canonical.filter(|_| slot.stored != Some(as_is));
                canonical.and_then(|canonical| canonical(value)).map_or(as_is, |bytes| Fingerprint::of(&bytes))
            };
            let stored = if value == slot.wanted() { slot.wanted_fingerprint() } else { value.map(fingerprint) };
            // With a write under way this may be its echo; the answer to the write will tell.
            if stored != slot.stored && !slot.in_flight && self.knowledge == Knowledge::Read {
                cause = Cause::Drift;
            }
            (slot.stored, slot.revision) = (stored, revision);
        }
        self.reassess(&key, cause);
    }

    /// Whether etcd is known to hold `value` at `key`.
    pub fn holds(&self, key: &str, value: &[u8]) -> bool {
        self.is_read() && self.slots.get(key.as_bytes()).is_some_and(|slot| slot.stored == Some(Fingerprint::of(value)))
    }

    pub fn is_stored(&self, key: &[u8]) -> bool {
        self.slots.get(key).is_some_and(|slot| slot.stored.is_some())
    }

    pub fn stored_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.slots.iter().filter(|(_, slot)| slot.stored.is_some()).map(|(key, _)| &**key)
    }
}
