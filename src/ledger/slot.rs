//! One key: what it should hold, what etcd holds, and what is being done about the difference.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use crate::keyspace::Value;

/// Stands in for a stored value. The hash is keyed, so nobody can craft a collision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint(NonZeroU64);

impl Fingerprint {
    pub fn of(value: &[u8]) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(NonZeroU64::MIN | KEY.hash_one(value))
    }
}

/// Why a key differs. Of two causes, the later one here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// An ordinary change. The store is still a whole picture, though a moment old.
    Change,
    /// A list, a read or a failure has shown that the store missed something.
    Missed,
    /// The key was right, and something else changed it.
    Drift,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Add,
    Update,
    Delete,
}

/// Where a key that differs is on its way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The caller has yet to say whether it may be written.
    Unreviewed,
    /// The caller does not know yet what it should hold.
    Held,
    /// The caller leaves what is stored, on purpose.
    Kept,
    /// It is to be written, after another key.
    Blocked,
    Queued,
    Writing,
    /// Another writer keeps changing it back.
    BackingOff,
    /// etcd will not take the wanted value.
    TooLarge,
}

impl Stage {
    pub const COUNT: usize = Self::TooLarge as usize + 1;
    /// The stages that lead to a write without further news.
    pub const PENDING: [Self; 5] = [Self::Unreviewed, Self::Blocked, Self::Queued, Self::Writing, Self::BackingOff];
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Synced,
    Waiting(Stage, Cause),
    Writing {
        cause: Cause,
        /// Of whatever has changed since the write was handed out.
        next_cause: Cause,
    },
}

/// What can happen to a key.
#[derive(Clone, Copy)]
pub enum Step {
    /// The wanted or the stored value has changed.
    Changed(Cause),
    Reviewed(Stage),
    Reconsidered,
    Taken,
    Landed,
    /// etcd has said no, so the write cannot land later.
    Rejected(Cause),
    FoundTooLarge,
    /// Nothing that was known about the store still holds.
    Forgotten,
}

impl State {
    /// `differs` compares the two sides after the step.
    pub fn after(self, step: Step, differs: bool) -> Self {
        let unreviewed = |cause| if differs { Self::Waiting(Stage::Unreviewed, cause) } else { Self::Synced };
        // Drift is counted once, so a key that already differed has only missed something.
        let both = |old: Cause, new: Cause| old.max(new.min(Cause::Missed));
        match (self, step) {
            (_, Step::Forgotten) => unreviewed(Cause::Change),
            (Self::Synced, Step::Changed(cause)) => unreviewed(cause),

            (Self::Waiting(_, old), Step::Changed(new)) => unreviewed(both(old, new)),
            (Self::Waiting(_, cause), Step::Reconsidered) => unreviewed(cause),
            (Self::Waiting(..), Step::Reviewed(Stage::Kept)) => Self::Waiting(Stage::Kept, Cause::Change),
            (Self::Waiting(_, cause), Step::Reviewed(stage)) => Self::Waiting(stage, cause.min(Cause::Missed)),
            (Self::Waiting(_, cause), Step::Taken) => Self::Writing { cause, next_cause: Cause::Change },

            (Self::Writing { cause, next_cause }, Step::Changed(new)) => {
                Self::Writing { cause, next_cause: both(next_cause, new) }
            }
            (Self::Writing { .. }, Step::Landed) => Self::Synced,
            (Self::Writing { cause, next_cause }, Step::Rejected(new)) => unreviewed(both(cause.max(next_cause), new)),
            (Self::Writing { .. }, Step::FoundTooLarge) if differs => Self::Waiting(Stage::TooLarge, Cause::Change),
            (Self::Writing { .. }, Step::FoundTooLarge) => Self::Synced,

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

    /// Whether the store is known not to be a whole picture until this key is written.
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
    /// The etcd revision as of which `stored` is known. Older news is ignored.
    pub revision: i64,
    pub state: State,
    /// Its place in the backlog, unless it is synced.
    pub ticket: u64,
    /// It was wanted earlier, so it is no mere stray.
    pub was_wanted: bool,
    /// The watch has yet to report ksr's own last write, and may report earlier ones first.
    pub awaits_echo: bool,
}

impl Slot {
    pub fn wanted(&self) -> Option<&[u8]> {
        self.wanted.as_ref().map(|(value, _)| &**value)
    }

    pub fn wanted_fingerprint(&self) -> Option<Fingerprint> {
        self.wanted.as_ref().map(|(_, fingerprint)| *fingerprint)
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
        self.wanted.is_none() && self.state == State::Synced && !self.awaits_echo
    }
}
