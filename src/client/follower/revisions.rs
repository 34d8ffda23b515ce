//! Holds the revision at which each key was last written. A reader has this for every key, so it is kept small.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::etcd::KeyRange;

/// A short suffix, such as an IPv4 address, needs no allocation.
type Suffix = SmallVec<[u8; 16]>;

#[derive(Default)]
pub struct Revisions {
    /// Every key starts with this, so only the rest is stored.
    prefix: Vec<u8>,
    by_suffix: BTreeMap<Suffix, i64>,
}

impl Revisions {
    /// Each key and each key range that the methods are given must start with one of `starts`.
    pub fn new<'a>(starts: impl IntoIterator<Item = &'a str>) -> Self {
        let common = starts.into_iter().map(str::as_bytes).reduce(|one, other| {
            let length = one.iter().zip(other).take_while(|(left, right)| left == right).count();
            &one[..length]
        });
        Self { prefix: common.unwrap_or_default().to_vec(), by_suffix: BTreeMap::new() }
    }

    /// Returns whether the key is new.
    pub fn insert(&mut self, key: &[u8], revision: i64) -> bool {
        self.by_suffix.insert(self.suffix(key).into(), revision).is_none()
    }

    /// Returns whether the key was there.
    pub fn remove(&mut self, key: &[u8]) -> bool {
        let suffix = self.suffix(key);
        self.by_suffix.remove(suffix).is_some()
    }

    /// Removes the keys in a range, and returns them.
    pub fn remove_range(&mut self, key_range: &KeyRange) -> Vec<Vec<u8>> {
        let keys = Vec::from_iter(self.suffixes(key_range).map(|suffix| self.key(suffix)));
        keys.iter().for_each(|key| _ = self.remove(key));
        keys
    }

    /// Removes all keys, and returns them.
    pub fn remove_all(&mut self) -> impl Iterator<Item = Vec<u8>> {
        std::mem::take(&mut self.by_suffix).into_keys().map(|suffix| self.key(&suffix))
    }

    pub fn len(&self) -> usize {
        self.by_suffix.len()
    }

    pub fn count(&self, key_range: &KeyRange) -> usize {
        self.suffixes(key_range).count()
    }

    pub fn has_key_in(&self, key_range: &KeyRange) -> bool {
        self.suffixes(key_range).next().is_some()
    }

    /// Returns the key that was written last, with its revision.
    pub fn newest(&self) -> Option<(Vec<u8>, i64)> {
        let (suffix, revision) = self.by_suffix.iter().max_by_key(|(_, revision)| **revision)?;
        Some((self.key(suffix), *revision))
    }

    fn suffixes(&self, key_range: &KeyRange) -> impl Iterator<Item = &Suffix> {
        let Range { start, end } = key_range.bounds();
        let later = self.by_suffix.range(Suffix::from(self.suffix(&start))..).map(|(suffix, _)| suffix);
        // The end lacks the prefix only if the range is the whole prefix.
        later.take_while(move |suffix| end.strip_prefix(&self.prefix[..]).is_none_or(|end| &suffix[..] < end))
    }

    fn suffix<'a>(&self, key: &'a [u8]) -> &'a [u8] {
        debug_assert!(key.starts_with(&self.prefix), "a key is outside the scopes");
        key.get(self.prefix.len()..).unwrap_or_default()
    }

    fn key(&self, suffix: &[u8]) -> Vec<u8> {
        [&self.prefix, suffix].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_the_same_keys_whatever_their_common_prefix() {
        let long = "/a/b/a-key-that-is-too-long-to-be-inline";
        for starts in [&["/a/b"][..], &["/a/b", "/a/c"], &["/a/b", "other"]] {
            let mut revisions = Revisions::new(starts.iter().copied());
            for (revision, key) in ["/a/b", "/a/b/1", long, "/a/b0", "/a/b/2"].into_iter().enumerate() {
                assert!(revisions.insert(key.as_bytes(), revision as i64));
            }
            assert!(!revisions.insert(long.as_bytes(), 9));
            assert_eq!(revisions.newest(), Some((long.into(), 9)));
            let [whole, folder, missing] = ["/a/b", "/a/b/", "/a/b/3"].map(|start| KeyRange::Prefix(start.to_owned()));
            let one = KeyRange::Key("/a/b".to_owned());
            assert_eq!([&whole, &folder, &missing, &one].map(|each| revisions.count(each)), [5, 3, 0, 1]);
            assert!(revisions.remove(b"/a/b/1") && !revisions.remove(b"/a/b/1"));
            assert_eq!(revisions.remove_range(&folder), [&b"/a/b/2"[..], long.as_bytes()]);
            assert_eq!(Vec::from_iter(revisions.remove_all()), [&b"/a/b"[..], b"/a/b0"]);
            assert!(!revisions.has_key_in(&whole));
        }
    }
}
