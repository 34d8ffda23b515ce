//! Chooses the PTR record of each endpoint's address. CoreDNS's etcd plugin has room for only one.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;

use foldhash::HashMap;

use super::records::{Zone, pointer, pointer_key};
use crate::keyspace::Key;
use crate::reflector::index::{Changes, Flushed, SourceObject};

/// Of the claims on an address, the first in this order wins. Among equals, the oldest object wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// The entry for services writes this record.
    ClusterIp,
    Hostname,
    NoHostname,
    /// The slice has outlived its service, so the pod may be gone.
    NoService,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub rank: Rank,
    pub source: SourceObject,
    /// This is `<label>.<service>.<namespace>`.
    pub name: Box<str>,
}

#[derive(Default)]
pub struct Pointers {
    /// `None` sorts first, and is used only as the lower bound of a search.
    claims: BTreeSet<(IpAddr, Option<Claim>)>,
    changed: BTreeSet<IpAddr>,
    winners: HashMap<Key, SourceObject>,
}

impl Pointers {
    pub fn insert(&mut self, address: IpAddr, claim: Claim) {
        self.claims.insert((address, Some(claim)));
        self.changed.insert(address);
    }

    pub fn remove(&mut self, address: IpAddr, claim: Claim) {
        self.claims.remove(&(address, Some(claim)));
        self.changed.insert(address);
    }

    pub fn winner(&self, key: &[u8]) -> Option<&SourceObject> {
        self.winners.get(key)
    }

    pub fn flush(&mut self, zone: &Zone) -> Flushed {
        let mut changes = HashMap::<Rc<str>, Changes>::default();
        for address in std::mem::take(&mut self.changed) {
            let key: Key = pointer_key(address).as_bytes().into();
            let first = self.claims.range((address, None)..).next().filter(|(claimed, _)| *claimed == address);
            let new = first.and_then(|(_, claim)| claim.as_ref()).filter(|claim| claim.rank != Rank::ClusterIp);
            let old = match new {
                Some(claim) => self.winners.insert(key.clone(), claim.source.clone()),
                None => self.winners.remove(&key),
            };
            let old_id = old.map(|source| source.name.id);
            let new_id = new.map(|claim| claim.source.name.id.clone());
            if old_id != new_id {
                old_id.iter().for_each(|id| changes.entry(id.clone()).or_default().released.push(key.clone()));
                new_id.iter().for_each(|id| changes.entry(id.clone()).or_default().acquired.push(key.clone()));
            }
            if let Some(id) = new_id.or(old_id) {
                let value = new.map(|claim| pointer(address, &zone.full_name(&claim.name)).1);
                changes.entry(id).or_default().values.push((key, value));
            }
        }
        changes.into_iter().collect()
    }
}
