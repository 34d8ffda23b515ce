//! A reflector's keys under `status/`. They have a small ledger of their own, so they are written,
//! withdrawn and repaired like any others.

use crate::config::Encoding;
use crate::keyspace::marker::{CLAIM, COMPLETE, LIVE, RESOURCE, SHARED_CLAIM};
use crate::ledger::{Cause, Decision, Ledger, Stage};
use crate::messages::v1::{Complete, Live};
use crate::reflector::{PrefixKind, Reflector};

/// What a reflector knows of its keys at one moment.
#[derive(Clone, Copy, PartialEq)]
pub enum Completeness {
    /// Every input is listed, and the store lacks nothing but the latest changes.
    Complete,
    /// The store has missed something, which is being repaired.
    MissedUpdates,
    /// Something else has changed keys that cannot be repaired yet.
    Damaged,
    /// A list or a read has yet to show whether the store has missed something.
    Checking,
    /// Nothing is known to be wrong, and the inputs that might say more are stuck.
    Stuck,
}

/// What `complete` should say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Picture {
    /// Whatever an earlier leader said stands.
    #[default]
    Inherited,
    Whole,
    /// It was whole, and is again when the gaps that were found are repaired.
    Repairing,
    /// It is not whole until every input has been listed.
    Broken,
}

impl Picture {
    fn after(self, completeness: Completeness, is_marked_complete: bool) -> Self {
        match (self, completeness) {
            (_, Completeness::Complete) => Self::Whole,
            (_, Completeness::Damaged) => Self::Broken,
            (Self::Whole | Self::Repairing, Completeness::MissedUpdates) => Self::Repairing,
            (Self::Inherited, Completeness::MissedUpdates) if is_marked_complete => Self::Repairing,
            (_, Completeness::MissedUpdates) => Self::Broken,
            // Otherwise one lost namespace would make agents hold back the deletes of all others.
            (Self::Repairing, Completeness::Stuck) => Self::Whole,
            (picture, Completeness::Checking | Completeness::Stuck) => picture,
        }
    }
}

pub struct Facts {
    pub completeness: Completeness,
    pub is_following: bool,
    pub was_served: bool,
    pub skipped_objects: usize,
}

/// The leader, as `live` names it.
pub struct Signature {
    pub leader: String,
    pub since_unix_ms: i64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Wish<T> {
    #[default]
    Leave,
    Delete,
    Put(T),
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Wishes {
    /// With the number of skipped objects.
    complete: Wish<usize>,
    live: Wish<()>,
    resource: Wish<()>,
}

pub struct Markers {
    pub ledger: Ledger,
    encoding: Encoding,
    picture: Picture,
    wishes: Wishes,
    /// Each rewrite of `complete` makes agents read again, so its count follows only on a tick.
    may_recount: bool,
}

impl Markers {
    pub fn new(encoding: Encoding) -> Self {
        Self {
            ledger: Ledger::new(None),
            encoding,
            picture: Picture::default(),
            wishes: Wishes::default(),
            may_recount: false,
        }
    }

    pub fn forget_store(&mut self) {
        self.ledger.forget_store();
        (self.picture, self.wishes) = Default::default();
    }

    pub fn tick(&mut self) {
        self.may_recount = true;
    }

    pub fn update(&mut self, facts: &Facts, reflector: &Reflector, signature: &Signature) {
        if !self.ledger.is_read() {
            return;
        }
        self.picture = self.picture.after(facts.completeness, self.ledger.is_stored(COMPLETE.as_bytes()));
        let may_recount = std::mem::take(&mut self.may_recount);
        let wishes = Wishes {
            complete: match (self.picture, self.wishes.complete) {
                (Picture::Inherited, _) => Wish::Leave,
                (Picture::Repairing | Picture::Broken, _) => Wish::Delete,
                (Picture::Whole, counted @ Wish::Put(_)) if !may_recount => counted,
                (Picture::Whole, _) => Wish::Put(facts.skipped_objects),
            },
            live: match facts.completeness {
                _ if !facts.is_following => Wish::Delete,
                Completeness::Complete => Wish::Put(()),
                Completeness::MissedUpdates | Completeness::Damaged => Wish::Delete,
                // All inputs are following, so whatever a key waits for is about to come.
                Completeness::Checking | Completeness::Stuck => self.wishes.live,
            },
            resource: if facts.was_served && reflector.storage.prefix_kind != PrefixKind::BuiltIn {
                Wish::Put(())
            } else {
                Wish::Leave
            },
        };
        if std::mem::replace(&mut self.wishes, wishes) != wishes {
            self.want(reflector, signature);
        }
        self.ledger.review(|difference| match str::from_utf8(difference.key) {
            Ok(COMPLETE) if wishes.complete == Wish::Leave => Decision::Keep,
            Ok(LIVE) if wishes.live == Wish::Leave => Decision::Keep,
            Ok(RESOURCE) if wishes.resource == Wish::Leave => Decision::Keep,
            // The claim is written before the reflector may write anything.
            Ok(CLAIM | SHARED_CLAIM) => Decision::Keep,
            _ => Decision::Write,
        });
    }

    pub fn records_resource(&self, reflector: &Reflector) -> bool {
        reflector.storage.prefix_kind != PrefixKind::BuiltIn
            && self.ledger.holds(RESOURCE, reflector.target().to_string().as_bytes())
    }

    fn want(&mut self, reflector: &Reflector, signature: &Signature) {
        let complete = match self.wishes.complete {
            Wish::Put(skipped) => {
                let marker = Complete { prefix: reflector.storage.prefix.clone(), skipped_objects: skipped as u32 };
                self.encoding.encode(&marker).ok()
            }
            Wish::Leave | Wish::Delete => None,
        };
        let live = Live { leader: signature.leader.clone(), since_unix_ms: signature.since_unix_ms };
        let live = self.encoding.encode(&live).ok().filter(|_| self.wishes.live == Wish::Put(()));
        let resource = (self.wishes.resource == Wish::Put(())).then(|| reflector.target().to_string().into_bytes());
        // In case they land apart: `live` comes after `complete`, and goes before it.
        let order = if live.is_some() {
            [(RESOURCE, resource), (COMPLETE, complete), (LIVE, live)]
        } else {
            [(RESOURCE, resource), (LIVE, live), (COMPLETE, complete)]
        };
        for (key, value) in order {
            self.ledger.want(&key.as_bytes().into(), value.map(Into::into), Cause::Change);
        }
        self.ledger.reconsider(Stage::Kept);
    }
}
