//! One key: who wants it, what etcd holds, and whether that calls for a write.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use smallvec::SmallVec;

use super::Owner;

/// Stands in for a stored value. The hash is keyed, so nobody can craft a collision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint(NonZeroU64);

impl Fingerprint {
    pub fn of(value: &[u8]) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(NonZeroU64::MIN | KEY.hash_one(value))
    }
}

pub struct Claim {
    pub owner: Owner,
    /// `None` leaves whatever is stored.
    pub value: Option<(Box<[u8]>, Fingerprint)>,
}

#[derive(Default)]
pub struct Slot {
    /// Sorted by owner; the first wins.
    pub claims: SmallVec<[Claim; 1]>,
    pub stored: Option<Fingerprint>,
    /// The etcd revision as of which `stored` is known. Older news is ignored.
    pub revision: i64,
    pub wrong: bool,
    pub queued: bool,
    pub in_flight: bool,
    /// The store is not whole until this key is written.
    pub owed: bool,
    /// Its last object was seen to go, so deleting it is no guess.
    pub released: bool,
    /// etcd will not take the wanted value.
    pub refused: bool,
    /// The watch has yet to report ksr's own last write, and may report earlier ones first.
    pub awaits_echo: bool,
}

impl Slot {
    pub fn wanted(&self) -> Option<&[u8]> {
        Some(&self.claims.first()?.value.as_ref()?.0)
    }

    pub fn wanted_fingerprint(&self) -> Option<Fingerprint> {
        Some(self.claims.first()?.value.as_ref()?.1)
    }

    pub fn needs_write(&self, listed: bool, keys_can_clash: bool) -> bool {
        match (self.claims.first(), self.stored) {
            (None, None) | (Some(Claim { value: None, .. }), _) => false,
            (None, Some(_)) => listed || (self.released && !keys_can_clash),
            (Some(_), _) if self.refused => false,
            (Some(_), None) => true,
            (Some(Claim { value: Some((_, wanted)), .. }), Some(stored)) => {
                (listed || !keys_can_clash) && stored != *wanted
            }
        }
    }

    /// Nothing is left to remember. A read under way may still show a key deleted since it began.
    pub fn is_spent(&self, reading: bool) -> bool {
        let unused = self.claims.is_empty() && self.stored.is_none();
        unused && !self.queued && !self.in_flight && !self.awaits_echo && !reading
    }
}
