//! Defines the state of one key: its wanted value, its stored value, and the progress of the write that reconciles
//! them.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use super::write_queues::QueueId;
use crate::keyspace::Value;

/// The ledger keeps this hash in place of a stored value. The hash is keyed, so nobody can craft a collision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint(NonZeroU64);

impl Fingerprint {
    pub fn of(value: &[u8]) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(NonZeroU64::MIN | KEY.hash_one(value))
    }
}

/// States why a key differs. If two causes apply, the one that is declared later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// An object has changed in the ordinary way. etcd's contents are still complete, though slightly out of date.
    Change,
    /// A list, a read or a failure has shown that etcd missed an update.
    Missed,
    /// The key was in sync, and another writer changed it.
    Drift,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Add,
    Update,
    Delete,
}

/// States how far a key that differs has got on its way to being written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The caller has not yet decided whether the key may be written.
    Unreviewed,
    /// The caller does not know yet what value the key should have.
    Held,
    /// The caller has chosen to keep the stored value.
    Kept,
    /// The key will be written, but another key must be written first.
    Blocked,
    Queued,
    Writing,
    /// Another writer keeps changing the key back, so its repair is delayed.
    BackingOff,
    /// etcd has rejected the wanted value as too large.
    TooLarge,
}

impl Stage {
    pub const COUNT: usize = Self::TooLarge as usize + 1;
    /// A key in one of these stages will be written without any further event from the cluster.
    pub const PENDING: [Self; 5] = [Self::Unreviewed, Self::Blocked, Self::Queued, Self::Writing, Self::BackingOff];
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SlotState {
    #[default]
    Synced,
    Waiting(Stage, Cause),
    Writing {
        cause: Cause,
        /// This is the cause of any change that has happened since the write was handed out.
        next_cause: Cause,
    },
}

/// Lists the events that can change a key's state.
#[derive(Clone, Copy)]
pub enum KeyEvent {
    /// The wanted or the stored value has changed.
    Changed(Cause),
    Reviewed(Stage),
    Reconsidered,
    Taken,
    Committed,
    /// etcd has rejected the write, so it cannot be committed later.
    Rejected(Cause),
    FoundTooLarge,
    /// Everything that was known about etcd's contents may be out of date.
    Forgotten,
}

impl SlotState {
    /// Returns the next state. `differs` is true if the wanted and the stored value differ after the event.
    pub fn after(self, event: KeyEvent, differs: bool) -> Self {
        let unreviewed = |cause| if differs { Self::Waiting(Stage::Unreviewed, cause) } else { Self::Synced };
        // Drift is counted only once, so drift on a key that already differed counts as a missed update.
        let both = |old: Cause, new: Cause| old.max(new.min(Cause::Missed));
        match (self, event) {
            (_, KeyEvent::Forgotten) => unreviewed(Cause::Change),
            (Self::Synced, KeyEvent::Changed(cause)) => unreviewed(cause),

            (Self::Waiting(_, old), KeyEvent::Changed(new)) => unreviewed(both(old, new)),
            (Self::Waiting(_, cause), KeyEvent::Reconsidered) => unreviewed(cause),
            (Self::Waiting(..), KeyEvent::Reviewed(Stage::Kept)) => Self::Waiting(Stage::Kept, Cause::Change),
            (Self::Waiting(_, cause), KeyEvent::Reviewed(stage)) => Self::Waiting(stage, cause.min(Cause::Missed)),
            (Self::Waiting(_, cause), KeyEvent::Taken) => Self::Writing { cause, next_cause: Cause::Change },

            (Self::Writing { cause, next_cause }, KeyEvent::Changed(new)) => {
                Self::Writing { cause, next_cause: both(next_cause, new) }
            }
            (Self::Writing { .. }, KeyEvent::Committed) => Self::Synced,
            (Self::Writing { cause, next_cause }, KeyEvent::Rejected(new)) => {
                unreviewed(both(cause.max(next_cause), new))
            }
            (Self::Writing { .. }, KeyEvent::FoundTooLarge) if differs => Self::Waiting(Stage::TooLarge, Cause::Change),
            (Self::Writing { .. }, KeyEvent::FoundTooLarge) => Self::Synced,

            (state, _) => state,
        }
    }

    pub fn stage(self) -> Option<Stage> {
        match self {
            Self::Synced => None,
            Self::Waiting(stage, _) => Some(stage),
            Self::Writing { .. } => Some(Stage::Writing),
        }
    }

    /// Returns true if etcd is known to have missed an update, and stays incomplete until this key is written.
    pub fn is_missed_update(self) -> bool {
        match self {
            Self::Waiting(Stage::Blocked | Stage::Queued | Stage::BackingOff, cause) => cause != Cause::Change,
            Self::Writing { cause, next_cause } => cause.max(next_cause) != Cause::Change,
            Self::Synced | Self::Waiting(..) => false,
        }
    }
}

#[derive(Default)]
pub struct Slot {
    pub wanted: Option<(Value, Fingerprint)>,
    pub stored: Option<Fingerprint>,
    /// `stored` is known as of this etcd revision. Reads and events with an older revision are ignored.
    pub revision: i64,
    pub state: SlotState,
    /// This is the key's position in the backlog. It has no meaning while the key is in sync.
    pub ticket: u64,
    /// This is the queue of the namespace that last changed the wanted value. It is `None` for a stray key, which
    /// was only found in etcd.
    pub queue: Option<QueueId>,
    /// This is true until the watch reports ksr's own last write. The watch may report earlier writes first.
    pub awaits_own_write: bool,
}

impl Slot {
    pub fn wanted(&self) -> Option<&[u8]> {
        self.wanted.as_ref().map(|(value, _)| &**value)
    }

    pub fn wanted_fingerprint(&self) -> Option<Fingerprint> {
        self.wanted.as_ref().map(|(_, fingerprint)| *fingerprint)
    }

    /// Returns the queue in which the key waits to be written.
    pub fn write_queue(&self) -> QueueId {
        self.queue.unwrap_or_default()
    }

    pub fn differs(&self) -> bool {
        self.wanted_fingerprint() != self.stored
    }

    pub fn change(&self) -> Change {
        match (&self.wanted, self.stored) {
            (None, _) => Change::Delete,
            (Some(_), None) => Change::Add,
            (Some(_), Some(_)) => Change::Update,
        }
    }

    pub fn is_unused(&self) -> bool {
        self.wanted.is_none() && self.state == SlotState::Synced && !self.awaits_own_write
    }
}
