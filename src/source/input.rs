//! Tracks the state of one input, which is a resource in a scope: which objects it has, which resource version it has
//! reached, and whether that version is recent enough to write from. This module has no I/O and no clock.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;

use super::event::Event;
use super::failure::Failure;
use super::version::UNKNOWN_VERSION;

/// An input still counts as following for this long while it opens its next watch.
const PAUSE_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Phase {
    /// The input is listing, or is waiting to list or watch.
    #[default]
    Listing,
    Following,
    /// The input has been between two watches since this time.
    Paused(Duration),
    Failed(Failure),
    NotServed,
    Idle,
}

/// Says what an event does to the input's objects.
pub enum Effect {
    Nothing,
    /// The event's object, which has this id, must be applied.
    Apply(Rc<str>),
    Delete(Vec<Rc<str>>),
}

/// Tracks a list that began after this instance became the leader. Such a list is newer than everything that any
/// earlier leader has written.
#[derive(Clone, Copy, Default, PartialEq)]
enum FreshList {
    #[default]
    None,
    Wanted,
    Requested,
    Applied,
}

/// Tracks whether the watch has broken since the last list. A watch that is resumed after a break replays what it
/// missed, and nothing signals the end of the replay.
#[derive(Clone, Copy, Default, PartialEq)]
enum SinceLastList {
    #[default]
    Unbroken,
    Broken,
    /// The watch has broken, and another list has been requested.
    ListWanted,
}

/// Describes a list that has not delivered every object yet.
struct List {
    version: u64,
    received: usize,
    /// This is the largest number of objects that the input is known to have had at one time.
    known_size: usize,
    follows_broken_list: bool,
    intake: Intake,
}

#[derive(Clone, Copy, PartialEq)]
enum Intake {
    All,
    /// The list has ignored a new object, to bound memory.
    Partial,
    /// The list ignored an object and then reached its end, so another list is needed.
    Discarded,
}

#[derive(Default)]
pub struct Input {
    phase: Phase,
    /// Maps each object's id to the number of the last list that contained the object.
    objects: HashMap<Rc<str>, u32>,
    lists: u32,
    unfinished: Option<List>,
    is_listed: bool,
    was_served: bool,
    /// All the input's objects are at least as new as this resource version.
    version: u64,
    /// Earlier leaders have written from resource versions up to this one.
    inherited: u64,
    fresh_list: FreshList,
    since_last_list: SinceLastList,
}

impl Input {
    pub fn step(&mut self, event: &Event, now: Duration) -> Effect {
        match event {
            Event::Listing if self.fresh_list != FreshList::Applied => self.fresh_list = FreshList::Requested,
            Event::Listing => {}
            Event::Init(version) => self.start_list(*version),
            Event::InitApply(item) => return self.receive_listed(&item.id()),
            Event::InitDone => return self.finish_list(),
            // Until a list has been accepted in full, the watch that follows it proves nothing.
            Event::Following if self.unfinished.is_some() => {}
            Event::Following => self.phase = Phase::Following,
            Event::Apply(item) => {
                self.reach(item.version.number());
                return Effect::Apply(self.remember(&item.id()));
            }
            Event::Delete(item) => {
                self.reach(item.version.number());
                return Effect::Delete(self.objects.remove_entry(&*item.id()).map(|(id, _)| id).into_iter().collect());
            }
            Event::Bookmark(version) => self.reach(*version),
            Event::Paused if self.phase == Phase::Following => self.phase = Phase::Paused(now),
            Event::Paused => {}
            Event::Failed(failure) if failure.is_expiry() => self.phase = Phase::Listing,
            Event::Failed(failure) => {
                self.phase = Phase::Failed(failure.clone());
                self.since_last_list = SinceLastList::Broken;
            }
            Event::NotServed => return self.become_empty(Phase::NotServed),
            Event::Idle => {
                self.was_served = true;
                return self.become_empty(Phase::Idle);
            }
        }
        Effect::Nothing
    }

    /// Ends a pause that has lasted too long. Returns whether it ended a pause.
    pub fn tick(&mut self, now: Duration) -> bool {
        let is_over = matches!(self.phase, Phase::Paused(since) if now >= since + PAUSE_GRACE);
        if is_over {
            self.phase = Phase::Listing;
            self.since_last_list = SinceLastList::Broken;
        }
        is_over
    }

    /// Records, when this instance becomes the leader, that earlier leaders have written from resource versions up to
    /// `version`.
    pub fn inherit(&mut self, version: u64) {
        // Nothing records which versions another program wrote from. If a term ends before its fresh list is applied,
        // the inherited version therefore stays unknown in the next term.
        if self.inherited != UNKNOWN_VERSION || self.fresh_list == FreshList::Applied {
            self.inherited = version;
        }
        self.fresh_list = FreshList::None;
    }

    /// Returns whether the caller must request a list. That happens once in each term for an input that is behind.
    pub fn want_fresh_list(&mut self) -> bool {
        let is_needed = self.is_behind() && self.fresh_list == FreshList::None;
        if is_needed {
            self.fresh_list = FreshList::Wanted;
        }
        is_needed
    }

    /// Returns whether the watch has broken since the last list, in which case it may still be replaying what it
    /// missed.
    pub fn may_be_replaying(&self) -> bool {
        self.since_last_list != SinceLastList::Unbroken
    }

    /// Returns whether the caller must request a list. That happens once after each break of the watch.
    pub fn want_list_after_break(&mut self) -> bool {
        let is_needed = self.since_last_list == SinceLastList::Broken;
        if is_needed {
            self.since_last_list = SinceLastList::ListWanted;
        }
        is_needed
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn is_following(&self) -> bool {
        matches!(self.phase, Phase::Following | Phase::Paused(_))
    }

    /// Returns whether the input has been listed to the end at least once. A resource that is not served counts as
    /// listed and empty.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn was_served(&self) -> bool {
        self.was_served
    }

    pub fn has_unfinished_list(&self) -> bool {
        self.unfinished.is_some()
    }

    /// Returns whether a list has reached its end but cannot be used.
    pub fn needs_another_list(&self) -> bool {
        self.unfinished.as_ref().is_some_and(|list| list.intake == Intake::Discarded)
    }

    /// Returns whether the input may be older than what etcd holds, so that writing from it could revert a key to an
    /// older value.
    pub fn is_behind(&self) -> bool {
        match self.phase {
            _ if self.fresh_list == FreshList::Applied || self.lists == 0 => false,
            Phase::Idle => false,
            Phase::NotServed => self.inherited > 0,
            _ => self.version < self.inherited || self.inherited_unknown_version(),
        }
    }

    /// Returns whether the inherited version is unknown, in which case no watch can show that the input has caught up.
    pub fn inherited_unknown_version(&self) -> bool {
        self.inherited == UNKNOWN_VERSION
    }

    /// Returns the resource version to record with each write, for the next leader to inherit.
    pub fn progress(&self) -> u64 {
        let reached = self.version.max(self.unfinished.as_ref().map_or(0, |list| list.version));
        match self.phase {
            // The removal of a resource has no version.
            Phase::NotServed => UNKNOWN_VERSION,
            _ if self.is_behind() && !self.inherited_unknown_version() => reached.max(self.inherited),
            _ => reached,
        }
    }

    pub fn object_count(&self) -> usize {
        self.objects.len()
    }

    fn start_list(&mut self, version: u64) {
        if self.lists == 0 {
            // The first list has no older objects to replace, so each object may be written as it arrives.
            self.listed_at(version);
        }
        let broken = self.unfinished.take().filter(|list| list.intake != Intake::Discarded);
        let known_size = broken.as_ref().map_or(self.objects.len(), |list| list.known_size.max(list.received));
        let follows_broken_list = broken.is_some();
        self.unfinished = Some(List { version, received: 0, known_size, follows_broken_list, intake: Intake::All });
        self.lists = self.lists.wrapping_add(1).max(1);
        self.was_served = true;
        if !self.is_following() {
            self.phase = Phase::Listing;
        }
    }

    fn receive_listed(&mut self, id: &str) -> Effect {
        let Some(list) = &mut self.unfinished else { return Effect::Nothing };
        list.received += 1;
        // Only a complete list can remove objects, so without a limit, lists that keep breaking would pile up objects.
        let limit = list.known_size.max(list.received) * 5 / 4 + 100;
        if list.follows_broken_list && self.objects.len() >= limit && !self.objects.contains_key(id) {
            list.intake = Intake::Partial;
            return Effect::Nothing;
        }
        Effect::Apply(self.remember(id))
    }

    fn finish_list(&mut self) -> Effect {
        match self.unfinished.take() {
            Some(list) if list.intake == Intake::All => {
                self.is_listed = true;
                self.listed_at(list.version);
            }
            Some(list) => {
                self.phase = Phase::Listing;
                self.unfinished = Some(List { intake: Intake::Discarded, ..list });
            }
            None => return Effect::Nothing,
        }
        self.remove_unseen()
    }

    fn become_empty(&mut self, phase: Phase) -> Effect {
        self.phase = phase;
        self.unfinished = None;
        self.is_listed = true;
        self.listed_at(0);
        self.lists = self.lists.wrapping_add(1).max(1);
        self.remove_unseen()
    }

    /// Records the version of a list. The version may go down, because a restored API server starts again from a lower
    /// version.
    fn listed_at(&mut self, version: u64) {
        self.version = version;
        self.since_last_list = SinceLastList::Unbroken;
        if self.fresh_list == FreshList::Requested {
            self.fresh_list = FreshList::Applied;
        }
    }

    fn reach(&mut self, version: u64) {
        match &mut self.unfinished {
            Some(list) => list.version = version,
            None => self.version = version,
        }
    }

    fn remember(&mut self, id: &str) -> Rc<str> {
        let id = self.objects.get_key_value(id).map_or_else(|| id.into(), |(id, _)| id.clone());
        self.objects.insert(id.clone(), self.lists);
        id
    }

    fn remove_unseen(&mut self) -> Effect {
        let latest = self.lists;
        let mut ids: Vec<_> = self.objects.extract_if(|_, list| *list != latest).map(|(id, _)| id).collect();
        ids.sort_unstable();
        Effect::Delete(ids)
    }
}
