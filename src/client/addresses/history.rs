//! Keeps who has had one address in the last minutes. Times are in Unix milliseconds.

use std::ops::Range;

use super::owner::Owner;
use crate::messages::v1::address::Kind;
use crate::text::unix_millis;

/// An address that changes more often than this forgets its oldest owners early.
const MAX_PERIODS: usize = 32;
/// Kubernetes rounds its times down to this.
const PRECISION: i64 = 1000;
const NEVER: i64 = i64::MAX;

/// This is the answer of a lookup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup<'a> {
    Owner(&'a Owner),
    /// Several objects showed the address, and nothing decided between them. A value that cannot be decoded gives this too.
    Contested,
    /// No pod, service or node had the address.
    Nobody,
    /// The view cannot know.
    Unknown,
}

#[derive(Clone, Debug)]
enum Held {
    By(Owner),
    Nobody,
    Unknown,
}

/// Each period starts at its time, and lasts until the next.
#[derive(Clone, Debug)]
pub struct History {
    periods: Vec<(i64, Held)>,
    /// The view showed an earlier owner until this time.
    released: i64,
    /// Some owner got the address at this time or later.
    last_arrival: i64,
    pub changed: i64,
}

impl<'a> From<&'a Owner> for Lookup<'a> {
    fn from(owner: &'a Owner) -> Self {
        if owner.kind() == Kind::Contested { Self::Contested } else { Self::Owner(owner) }
    }
}

/// Returns the time in which an owner got its address, given that the view saw it there at `seen`.
pub fn arrival(owner: &Owner, seen: i64) -> Range<i64> {
    // Only a pod can have an address before Kubernetes shows it.
    if matches!(owner.kind(), Kind::Service | Kind::Node) {
        return seen..seen;
    }
    let since = unix_millis(owner.since()).min(seen);
    since..if owner.since_is_exact() { seen.min(since + PRECISION) } else { seen }
}

impl History {
    /// Starts with an owner, if there is one, that is known to have had the address from `from` on.
    pub fn new(current: Option<(&Owner, i64)>) -> Self {
        let mut history = Self { periods: Vec::new(), released: 0, last_arrival: 0, changed: 0 };
        if let Some((owner, from)) = current {
            history.add(owner, from);
        }
        history
    }

    /// Records that the owner lost the address at some time in `span`.
    pub fn release(&mut self, span: &Range<i64>) {
        self.set(span.start, Held::Unknown);
        self.set(span.end, Held::Nobody);
        self.released = span.end;
        self.changed = span.end;
    }

    /// Records a new owner, and returns the time from which it is known to have had the address.
    ///
    /// A pod's status can show an address long after another pod has got it. So the new owner's time also ends the
    /// earlier owners' periods, and neither is named for the time in which both claim the address.
    pub fn acquire(&mut self, owner: &Owner, span: &Range<i64>) -> i64 {
        self.changed = span.end;
        // Another pod has had the address since this one got it, so this one's status is out of date.
        if owner.since_is_exact() && unix_millis(owner.since()) < self.last_arrival {
            self.set(span.end, Held::Unknown);
            return NEVER;
        }
        let from = arrival(owner, span.end).end.max(self.released);
        self.add(owner, from);
        from
    }

    pub fn at(&self, time: i64) -> Lookup<'_> {
        match self.periods.iter().rfind(|(start, _)| *start <= time) {
            Some((_, Held::By(owner))) => owner.into(),
            Some((_, Held::Unknown)) => Lookup::Unknown,
            Some((_, Held::Nobody)) | None => Lookup::Nobody,
        }
    }

    fn add(&mut self, owner: &Owner, from: i64) {
        self.last_arrival = self.last_arrival.max(unix_millis(owner.since()).min(from));
        self.set(arrival(owner, from).start, Held::Unknown);
        self.set(from, Held::By(owner.clone()));
    }

    /// Replaces all that is known from `start` on.
    fn set(&mut self, start: i64, held: Held) {
        self.periods.retain(|(earlier, _)| *earlier < start);
        self.periods.push((start, held));
        if self.periods.len() > MAX_PERIODS {
            self.periods.splice(..2, [(0, Held::Unknown)]);
        }
    }
}
