//! Which pod has an address that several show. Kubernetes can give it to a new pod before the old one is gone.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;

use super::pod::{Newness, Pod};

/// `None` sorts first, and is only for searching.
type Claim = (IpAddr, Option<Reverse<(Newness, Rc<str>)>>);

#[derive(Default)]
pub struct Addresses(BTreeSet<Claim>);

impl Addresses {
    pub fn insert(&mut self, pod: &Pod) {
        self.0.extend(claims(pod));
    }

    pub fn remove(&mut self, pod: &Pod) {
        claims(pod).for_each(|claim| _ = self.0.remove(&claim));
    }

    /// The id of the newest pod that shows it.
    pub fn owner(&self, address: IpAddr) -> Option<&Rc<str>> {
        let (_, claim) = self.0.range((address, None)..).next().filter(|(claimed, _)| *claimed == address)?;
        claim.as_ref().map(|Reverse((_, id))| id)
    }

    pub fn owned_by(&self, pod: &Pod) -> Vec<String> {
        let owned = pod.addresses.iter().filter(|address| self.owner(**address) == Some(&pod.id));
        owned.map(ToString::to_string).collect()
    }
}

fn claims(pod: &Pod) -> impl Iterator<Item = Claim> {
    pod.addresses.iter().map(|address| (*address, Some(Reverse((pod.newness, pod.id.clone())))))
}
