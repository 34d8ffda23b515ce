//! Decides which pod owns an IP address when the statuses of several pods show it.
//!
//! A pod gets its address when its sandbox is created, and its status still shows the address after the sandbox is
//! gone. After a node restarts, pods get new sandboxes in any order, so a pod's age does not identify the owner.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;

use super::values::is_ready;
use crate::reflector::fields::part;
use crate::source::slim;

const SANDBOX_CONDITION: &str = "PodReadyToStartContainers";

/// Summarises how strongly a pod's status suggests that the pod still has the addresses that it shows. Stronger
/// evidence compares as greater, and the fields are compared in the order of their declaration.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evidence {
    sandbox: Sandbox,
    is_staying: bool,
    is_ready: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sandbox {
    Down,
    /// Kubelets before 1.29 do not report the sandbox's condition.
    Unknown,
    /// The sandbox has been up since this time, which is in Unix seconds.
    UpSince(u32),
}

impl Evidence {
    pub fn of(pod: &slim::Pod) -> Self {
        let conditions = &part(&pod.status).conditions;
        let sandbox = match conditions.iter().find(|condition| condition.r#type == SANDBOX_CONDITION) {
            Some(condition) if condition.status == "False" => Sandbox::Down,
            Some(condition) if condition.status == "True" => {
                Sandbox::UpSince(part(&condition.last_transition_time).seconds.clamp(0, u32::MAX.into()) as u32)
            }
            _ => Sandbox::Unknown,
        };
        Self { sandbox, is_staying: part(&pod.metadata).deletion_timestamp.is_none(), is_ready: is_ready(conditions) }
    }

    /// Returns when the pod's sandbox came up, in Unix seconds, if its kubelet reports that.
    pub fn up_since(self) -> Option<i64> {
        if let Sandbox::UpSince(time) = self.sandbox { Some(time.into()) } else { None }
    }

    fn is_healthy(self) -> bool {
        self.is_staying && self.is_ready
    }
}

/// A claim is an address with the evidence and the id of a pod that shows it. `None` sorts first, and is used only as
/// the lower bound of a search. The two options take no more memory than what they hold.
type AddressClaim = (IpAddr, Option<Reverse<Evidence>>, Option<Rc<str>>);

#[derive(Default)]
pub struct AddressOwners(BTreeSet<AddressClaim>);

impl AddressOwners {
    pub fn insert(&mut self, pod: &Rc<str>, addresses: &[IpAddr], evidence: Evidence) {
        self.0.extend(addresses.iter().map(|address| claim(*address, pod, evidence)));
    }

    /// Removes a pod's claims. The arguments must be the same as those that were passed to [`Self::insert`].
    pub fn remove(&mut self, pod: &Rc<str>, addresses: &[IpAddr], evidence: Evidence) {
        for address in addresses {
            self.0.remove(&claim(*address, pod, evidence));
        }
    }

    /// Returns the id of the pod that owns the address. Returns `None` if no pod shows the address, or if the evidence
    /// is inconclusive.
    pub fn owner(&self, address: IpAddr) -> Option<&Rc<str>> {
        let mut strongest_first = self.claims(address).peekable();
        let (evidence, pod) = strongest_first.next()?;
        if strongest_first.peek().is_some_and(|(next, _)| *next == evidence) {
            return None;
        }
        // A sandbox's start time can be stale too, so a later start does not outweigh another pod that is ready and not
        // terminating.
        let is_contradicted = !evidence.is_healthy() && strongest_first.any(|(other, _)| other.is_healthy());
        (!is_contradicted).then_some(pod)
    }

    /// Returns the pods that may have the address, with the strongest evidence first.
    pub fn claims(&self, address: IpAddr) -> impl Iterator<Item = (Evidence, &Rc<str>)> {
        let claims = self.0.range((address, None, None)..).take_while(move |(claimed, ..)| *claimed == address);
        // A pod whose sandbox is down is never the owner, even if no other pod shows the address. The real owner's
        // status may not show the address yet.
        claims
            .filter_map(|(_, evidence, pod)| Some((evidence.as_ref()?.0, pod.as_ref()?)))
            .take_while(|(evidence, _)| evidence.sandbox != Sandbox::Down)
    }
}

fn claim(address: IpAddr, pod: &Rc<str>, evidence: Evidence) -> AddressClaim {
    (address, Some(Reverse(evidence)), Some(pod.clone()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Builds a pod's evidence from the words `down`, `up@<second>`, `terminating` and `ready`.
    fn evidence(words: &str) -> Evidence {
        let mut pod = json!({"status": {"conditions": []}});
        let mut conditions = Vec::new();
        for word in words.split_whitespace() {
            match word.split_once('@') {
                Some((_, second)) => {
                    let time = format!("2026-01-01T00:00:0{second}Z");
                    conditions.push(json!({"type": SANDBOX_CONDITION, "status": "True", "lastTransitionTime": time}));
                }
                None if word == "down" => conditions.push(json!({"type": SANDBOX_CONDITION, "status": "False"})),
                None if word == "ready" => conditions.push(json!({"type": "Ready", "status": "True"})),
                None => pod["metadata"] = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}),
            }
        }
        pod["status"]["conditions"] = conditions.into();
        Evidence::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn the_evidence_decides_the_owner_of_an_address_or_leaves_it_without_one() {
        let address = [IpAddr::from([10, 1, 0, 3])];
        for (pods, expected) in [
            (&[""][..], Some("")),
            (&["down ready"], None),
            (&["down", "up@1 ready"], Some("up@1 ready")),
            (&["down ready", "up@1 terminating"], Some("up@1 terminating")),
            (&["down ready", "down"], None),
            (&["up@1 ready", "up@2 ready"], Some("up@2 ready")),
            (&["up@1", "up@2"], Some("up@2")),
            (&["up@1 ready", "up@2"], None),
            (&["up@1 ready", "up@2", "up@3 terminating"], None),
            (&["up@1 ready terminating", "up@2"], Some("up@2")),
            (&["up@1", "up@2 terminating"], Some("up@2 terminating")),
            (&["up@1 ready", "up@2 terminating"], None),
            (&["up@1 ready terminating", "up@1"], Some("up@1")),
            (&["up@1 ready", "up@1 ready", "down"], None),
            (&["terminating ready", ""], Some("")),
            (&["ready", "", ""], Some("ready")),
            (&["", ""], None),
        ] {
            let mut owners = AddressOwners::default();
            for (number, words) in pods.iter().enumerate() {
                owners.insert(&number.to_string().into(), &address, evidence(words));
            }
            let owner = owners.owner(address[0]).map(|number| pods[number.parse::<usize>().unwrap()]);
            assert_eq!(owner, expected, "{pods:?}");
        }
    }
}
