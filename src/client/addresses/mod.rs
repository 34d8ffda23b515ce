//! Says who has an address, and who had it in the last two minutes. `docs/addresses.md` has the rules.

mod history;
mod map;
mod owner;
#[cfg(test)]
pub mod tests;

use std::net::IpAddr;
use std::ops::Range;
use std::time::SystemTime;

pub use history::Lookup;
use history::{History, arrival};
use imbl::{OrdMap, Vector};
use map::AddressMap;
pub use owner::{Owner, decode_address};

use super::batch::{Batch, Undecodable};
use super::follower::Edit;
use super::table::{AnyTable, TableSnapshot};
use crate::text::unix_millis;

/// An earlier owner is remembered for this long. All times in this module are in milliseconds.
const RETENTION: i64 = 120_000;
/// A change takes about this long to reach even a current view, so a shorter gap hides nothing more.
const SHORTEST_GAP: i64 = 1000;

/// This holds the owner of every address in the cluster. A clone shares all its contents.
#[derive(Clone, Debug)]
pub struct Addresses {
    prefix: String,
    /// Each owner comes with the time from which it is known to have had the address.
    owners: AddressMap<(Owner, i64)>,
    /// Only an address that has changed hands lately has a history.
    histories: OrdMap<IpAddr, History>,
    /// This has the time and the address of each change to a history, with the oldest first.
    expiries: Vector<(i64, IpAddr)>,
    /// The view may have missed owners in these times.
    gaps: Vector<Range<i64>>,
    /// Nothing is remembered from before this time.
    horizon: i64,
    /// The view is stale, and knows nothing from this time on.
    blind_since: Option<i64>,
    /// Until the first state, an owner may come from a read that failed, so it leaves no history.
    has_state: bool,
}

#[derive(Debug)]
enum ChangedAddresses {
    /// In the first state every address is new, and a list of them would cost memory.
    All(AddressMap<(Owner, i64)>),
    Listed(Vec<IpAddr>),
}

impl Addresses {
    pub(super) fn new(prefix: String) -> Self {
        Self {
            prefix,
            owners: AddressMap::new(),
            histories: OrdMap::new(),
            expiries: Vector::new(),
            gaps: Vector::new(),
            horizon: 0,
            blind_since: Some(0),
            has_state: false,
        }
    }

    /// Returns who had the address at `time`, which is normally when a flow was seen. It never allocates.
    pub fn lookup(&self, address: IpAddr, time: SystemTime) -> Lookup<'_> {
        let time = unix_millis(time);
        if self.blind_since.is_some_and(|since| time >= since) {
            return Lookup::Unknown;
        }
        let current = self.owners.get(address);
        let answer = match current {
            Some((owner, from)) if time >= *from => return owner.into(),
            _ if time < self.horizon => return Lookup::Unknown,
            _ => match (self.histories.get(&address.to_canonical()), current) {
                (Some(history), _) => history.at(time),
                (None, Some((owner, from))) if time >= arrival(owner, *from).start => Lookup::Unknown,
                (None, _) => Lookup::Nobody,
            },
        };
        let is_in_gap = || self.gaps.iter().any(|gap| gap.contains(&time));
        if matches!(answer, Lookup::Nobody) && is_in_gap() { Lookup::Unknown } else { answer }
    }

    /// Returns who has the address in this state, even if the state is stale. The answer is never `Unknown`.
    pub fn get(&self, address: IpAddr) -> Lookup<'_> {
        self.owners.get(address).map_or(Lookup::Nobody, |(owner, _)| owner.into())
    }

    /// Returns whether that changes anything.
    fn set(&mut self, address: IpAddr, new: Option<Owner>, span: &Range<i64>) -> bool {
        let old = self.owners.get(address).cloned();
        let from = match (&old, &new) {
            _ if old.as_ref().map(|(owner, _)| owner) == new.as_ref() => return false,
            (Some((old, from)), Some(new)) if new.continues(old) => *from,
            // `lookup` needs no history for an address that nobody has had lately.
            (None, Some(new)) if !self.histories.contains_key(&address) => arrival(new, span.end).end,
            _ => {
                let current = old.as_ref().map(|(owner, from)| (owner, *from));
                let history = self.histories.entry(address).or_insert_with(|| History::new(current));
                old.iter().for_each(|_| history.release(span));
                self.expiries.push_back((span.end, address));
                new.as_ref().map_or(0, |new| history.acquire(new, span))
            }
        };
        self.owners.set(address, new.map(|new| (new, from)));
        true
    }

    /// Returns whether the span is a gap.
    fn note_span(&mut self, span: &Range<i64>) -> bool {
        if span.end - span.start < SHORTEST_GAP {
            return false;
        }
        match self.gaps.back_mut() {
            Some(last) if span.start <= last.end => *last = last.start.min(span.start)..span.end,
            _ => self.gaps.push_back(span.clone()),
        }
        true
    }

    fn forget_before(&mut self, horizon: i64) {
        self.horizon = self.horizon.max(horizon);
        while self.gaps.front().is_some_and(|gap| gap.end < horizon) {
            self.gaps.pop_front();
        }
        while let Some((_, address)) = self.expiries.front().copied().filter(|(time, _)| *time < horizon) {
            self.expiries.pop_front();
            if self.histories.get(&address).is_some_and(|history| history.changed < horizon) {
                self.histories.remove(&address);
            }
        }
    }

    fn read(&self, key: &[u8], value: Option<Vec<u8>>) -> (Option<IpAddr>, Result<Option<Owner>, String>) {
        let address = str::from_utf8(&key[self.prefix.len()..]).ok().and_then(|text| text.parse().ok());
        let owner = value.map(|value| match address {
            Some(_) => Owner::new(&decode_address(&value)?),
            None => Err("its key is not an address".to_owned()),
        });
        (address, owner.transpose())
    }
}

impl AnyTable for Addresses {
    fn apply(&mut self, edits: &mut Vec<Edit>, batch: &mut Batch) {
        let Some(span) = &batch.span else { return };
        let span = unix_millis(span.start)..unix_millis(span.end);
        self.blind_since = batch.staleness.as_ref().map(|_| span.start);
        self.forget_before(span.end - RETENTION);
        let is_gap = self.note_span(&span);
        let prefix = self.prefix.clone();
        let mut changed = Vec::new();
        for (key, value) in edits.extract_if(.., |(key, _)| key.starts_with(prefix.as_bytes())) {
            let (address, owner) = self.read(&key, value);
            // The previous owner may have lost the address, so it is not kept.
            let owner = owner.unwrap_or_else(|reason| {
                batch.undecodable.push(Undecodable { key: String::from_utf8_lossy(&key).into(), reason });
                Some(Owner::undecodable())
            });
            let Some(address) = address else { continue };
            if !self.has_state {
                let from = owner.as_ref().map(|owner| arrival(owner, span.end).end);
                self.owners.set(address, owner.zip(from));
            } else if self.set(address.to_canonical(), owner, &span) {
                changed.push(address);
            }
        }
        if batch.is_first_state {
            self.has_state = true;
            batch.changes.push(Box::new(ChangedAddresses::All(self.owners.clone())));
        } else if !changed.is_empty() || (is_gap && batch.staleness.is_none()) {
            // A gap changes the answers too, and an agent takes a new snapshot only after a batch.
            batch.changes.push(Box::new(ChangedAddresses::Listed(changed)));
        }
    }

    fn snapshot(&self) -> TableSnapshot {
        Box::new(self.clone())
    }
}

impl Batch {
    /// Returns the addresses for which [`Addresses::get`] may have a new answer.
    pub fn changed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let (all, listed) = match self.changes.iter().find_map(|changes| changes.downcast_ref()) {
            Some(ChangedAddresses::All(owners)) => (Some(owners), &[][..]),
            Some(ChangedAddresses::Listed(addresses)) => (None, &addresses[..]),
            None => (None, &[][..]),
        };
        all.into_iter().flat_map(AddressMap::addresses).chain(listed.iter().copied())
    }
}
