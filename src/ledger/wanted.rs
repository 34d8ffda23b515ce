//! The cluster's side of the ledger.

use smallvec::SmallVec;

use super::slot::{Claim, Fingerprint};
use super::{Cause, Key, Ledger, ObjectId};

/// An object that gives keys. Where two give the same key the lesser wins: the older, then by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub created: i64,
    pub id: ObjectId,
}

/// A key and its value. `None` claims the key and leaves whatever is stored there.
pub type Entry = (String, Option<Vec<u8>>);

/// What an operator should know about one object.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// It could not be converted, and keeps its last good keys.
    Failed(String),
    /// It is stored, without something that the schema cannot say.
    Lossy(String),
}

pub(super) struct Object {
    keys: SmallVec<[Key; 1]>,
    part: u32,
    /// The list that last showed it.
    list: u32,
}

/// The share of the objects that one watch covers.
#[derive(Clone, Default)]
pub(super) struct Part {
    list: u32,
    listed: bool,
    /// The version of the list under way.
    listing: Option<u64>,
    /// All its objects are at least as new as this resource version.
    version: u64,
    /// Its latest list began after this instance took the lead, so no leader has seen anything newer.
    list_is_fresh: bool,
    is_fresh: bool,
}

impl Ledger {
    /// A list has been asked for. Called before the request is sent.
    pub fn list_requested(&mut self, part: usize) {
        self.parts[part].list_is_fresh = true;
    }

    pub fn list_started(&mut self, part: usize, version: u64) {
        let part = &mut self.parts[part];
        if part.list == 0 {
            // There are no older objects, so each may be written as it arrives.
            (part.version, part.is_fresh) = (version, part.list_is_fresh);
        }
        part.list = part.list.wrapping_add(1);
        part.listing = Some(version);
        self.newest_version = self.newest_version.max(version);
    }

    /// Whatever the list did not show is gone.
    pub fn list_finished(&mut self, part: usize) {
        let list = self.parts[part].list;
        let unseen = self.objects.iter().filter(|(_, object)| object.part as usize == part && object.list != list);
        for id in unseen.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.remove(&id);
        }
        let was_listed = self.is_listed();
        let part = &mut self.parts[part];
        part.version = part.listing.take().unwrap_or(part.version);
        part.is_fresh |= part.list_is_fresh;
        part.listed = true;
        // Not a running maximum: a restored API server starts again from a lower version.
        let versions = self.parts.iter().map(|part| part.version.max(part.listing.unwrap_or(0)));
        self.newest_version = versions.max().unwrap_or(0);
        if !was_listed && self.is_listed() {
            let can_clash = self.keys_can_clash;
            self.reassess_where(Cause::Gap, |slot| can_clash || slot.claims.is_empty());
        }
    }

    /// The watch has delivered everything up to `version`. `changed` is false for a bookmark.
    pub fn reached(&mut self, part: usize, version: u64, changed: bool) {
        // The objects of a list come with their own, older, versions.
        if self.parts[part].listing.is_some() {
            return;
        }
        self.parts[part].version = version;
        if changed {
            self.newest_version = self.newest_version.max(version);
        }
    }

    /// Replaces the keys that an object gives.
    pub fn apply(&mut self, part: usize, owner: &Owner, entries: Vec<Entry>) {
        // Share the id that is already held, rather than keep two copies.
        let (id, old_keys) = match self.objects.remove_entry(&owner.id) {
            Some((id, old)) => (id, old.keys),
            None => (owner.id.clone(), SmallVec::new()),
        };
        let owner = Owner { created: owner.created, id };
        let mut keys: SmallVec<[Key; 1]> =
            entries.into_iter().map(|(key, value)| self.claim(&owner, &key, value)).collect();
        keys.sort_unstable();
        for key in old_keys.iter().filter(|key| keys.binary_search(key).is_err()) {
            self.release(&owner.id, key);
        }
        self.objects.insert(owner.id, Object { keys, part: part as u32, list: self.parts[part].list });
    }

    /// The object exists but cannot be converted. It keeps its keys, or if it is new, shields `key`.
    pub fn keep(&mut self, part: usize, owner: &Owner, key: Option<String>) {
        match self.objects.get_mut(&owner.id) {
            Some(object) => object.list = self.parts[part].list,
            None => self.apply(part, owner, key.map(|key| (key, None)).into_iter().collect()),
        }
    }

    /// Adds a key to those of an object, and leaves whatever is stored there.
    pub fn shield(&mut self, owner: &Owner, key: &str) {
        let Some(mut object) = self.objects.remove(&owner.id) else { return };
        object.keys.push(self.claim(owner, key, None));
        self.objects.insert(owner.id.clone(), object);
    }

    pub fn has_object(&self, id: &str) -> bool {
        self.objects.contains_key(id)
    }

    pub fn remove(&mut self, id: &str) {
        self.notes.remove(id);
        for key in self.objects.remove(id).into_iter().flat_map(|object| object.keys) {
            self.release(id, &key);
        }
    }

    /// Returns whether this is news.
    pub fn set_note(&mut self, id: &ObjectId, note: Option<Note>) -> bool {
        match note {
            Some(note) => self.notes.insert(id.clone(), note.clone()) != Some(note),
            None => {
                self.notes.remove(id);
                false
            }
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = (&ObjectId, &Note)> {
        self.notes.iter()
    }

    /// Each key that several objects give, with those objects, the winner first.
    pub fn clashes(&self) -> impl Iterator<Item = (&Key, Vec<&ObjectId>)> {
        self.clashes.iter().map(|key| (key, self.owners(key).collect()))
    }

    pub fn owners<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a ObjectId> + use<'a> {
        self.slots.get(key).into_iter().flat_map(|slot| &slot.claims).map(|claim| &claim.owner.id)
    }

    /// Every part has been listed to its end, at least once.
    pub fn is_listed(&self) -> bool {
        self.parts.iter().all(|part| part.listed)
    }

    pub fn is_listing(&self) -> bool {
        self.parts.iter().any(|part| part.listing.is_some())
    }

    /// On taking the lead: earlier leaders have written from resource versions up to `version`.
    pub fn inherit(&mut self, version: u64) {
        // A term can end before it has caught up with what it inherited.
        let unmet = self.parts.iter().any(|part| !part.is_fresh && part.version < self.inherited_version);
        self.inherited_version = if unmet { version.max(self.inherited_version) } else { version };
        for part in &mut self.parts {
            (part.is_fresh, part.list_is_fresh) = (false, false);
        }
    }

    /// The parts that may be older than the store. Writing from them could take a key backwards.
    pub fn parts_behind(&self) -> impl Iterator<Item = usize> {
        let behind = |part: &Part| part.list != 0 && !part.is_fresh && part.version < self.inherited_version;
        self.parts.iter().enumerate().filter(move |(_, part)| behind(part)).map(|(index, _)| index)
    }

    pub fn is_behind(&self) -> bool {
        self.parts_behind().next().is_some()
    }

    /// What to record with each write, for the next leader to inherit.
    pub fn newest_version(&self) -> u64 {
        self.newest_version
    }

    fn cause(&self) -> Cause {
        if self.is_listing() { Cause::Gap } else { Cause::Change }
    }

    fn claim(&mut self, owner: &Owner, key: &str, value: Option<Vec<u8>>) -> Key {
        let key = self.intern(key.as_bytes());
        let slot = self.slots.entry(key.clone()).or_default();
        if slot.refused && slot.wanted() != value.as_deref() {
            slot.refused = false;
            self.refused.remove(&key);
        }
        slot.released = false;
        slot.claims.retain(|claim| claim.owner.id != owner.id);
        let place = slot.claims.partition_point(|claim| claim.owner < *owner);
        // A copy of the exact size: shrinking the encoder's buffer would leave a hole behind each value.
        let value = value.as_deref().map(|value| (value.into(), Fingerprint::of(value)));
        slot.claims.insert(place, Claim { owner: owner.clone(), value });
        if slot.claims.len() > 1 {
            self.clashes.insert(key.clone());
        }
        self.reassess(&key, self.cause());
        key
    }

    fn release(&mut self, id: &str, key: &Key) {
        let Some(slot) = self.slots.get_mut(key) else { return };
        slot.claims.retain(|claim| &*claim.owner.id != id);
        slot.released = slot.claims.is_empty();
        if slot.claims.len() < 2 {
            self.clashes.remove(key);
        }
        slot.refused = false;
        self.refused.remove(key);
        self.reassess(key, self.cause());
    }

    pub(super) fn intern(&self, key: &[u8]) -> Key {
        self.slots.get_key_value(key).map_or_else(|| key.into(), |(key, _)| key.clone())
    }
}
