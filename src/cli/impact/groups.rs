//! Divides the pods and all other addresses into groups that no policy can tell apart, before or after the change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use serde::Serialize;

use crate::blocks::subtract;
use crate::client::Firewall;
use crate::messages::v1::firewall_entry::{NamedPort, Pod};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

pub struct Group<'a> {
    /// A group has either pods or a block.
    pub pods: Vec<&'a str>,
    pub block: Option<Block>,
    /// This member stands for the whole group, before and after the change. It is `None` while the pods do not exist.
    pub example: [Option<Example<'a>>; 2],
}

#[derive(Clone, Copy)]
pub struct Example<'a> {
    pub address: IpAddr,
    pub pod: Option<&'a Pod>,
}

/// A block stands for those of its addresses that no pod has.
#[derive(Clone, Serialize)]
pub struct Block {
    pub cidr: String,
    pub except: Vec<String>,
}

/// This is all that the rules can find out about a pod, and all that decides its own rules.
#[derive(PartialEq, Eq, Hash)]
struct Traits<'a> {
    policy_sets: &'a [String],
    defaults: [i32; 2],
    ports: Vec<&'a NamedPort>,
    peer_sets: Vec<(&'a str, &'a [NamedPort])>,
    range: IpNet,
}

/// Any two ranges are either disjoint or nested, so the smallest one around an address says which ones contain it.
struct Ranges {
    all: BTreeSet<IpNet>,
    lengths: BTreeSet<u8>,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    fn all_addresses(self) -> IpNet {
        if self == Self::V4 { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) }
    }
}

impl Ranges {
    /// Returns the smallest range that contains `inner` and has a prefix of at most `longest` bits.
    fn around(&self, inner: IpAddr, longest: u8) -> Option<IpNet> {
        let candidates = self.lengths.range(..=longest).rev().filter_map(|length| IpNet::new(inner, *length).ok());
        candidates.map(|range| range.trunc()).find(|range| self.all.contains(range))
    }
}

/// Returns no groups if no pod has an address of the family.
pub fn groups<'a>(firewalls: [&'a Firewall; 2], family: Family) -> Vec<Group<'a>> {
    let everywhere = family.all_addresses();
    let mut pods = BTreeMap::<&str, [Option<Example>; 2]>::new();
    for (state, firewall) in firewalls.iter().enumerate() {
        for pod in firewall.pods() {
            if let Some(address) = pod.ip_addrs().find(|address| everywhere.contains(address)) {
                pods.entry(&pod.name).or_default()[state] = Some(Example { address, pod: Some(pod) });
            }
        }
    }
    if pods.is_empty() {
        return Vec::new();
    }
    let pod_addresses = BTreeSet::from_iter(pods.values().flatten().flatten().map(|example| example.address));

    let mut peer_sets = [HashMap::<IpAddr, Vec<_>>::default(), HashMap::default()];
    let mut all = BTreeSet::from([everywhere]);
    let mut port_names = HashSet::default();
    for (firewall, peer_sets) in firewalls.iter().zip(&mut peer_sets) {
        for (set, member) in firewall.all_members() {
            for address in member.ips.iter().filter_map(|address| address.parse().ok()) {
                peer_sets.entry(address).or_default().push((set, &member.ports[..]));
            }
        }
        peer_sets.values_mut().for_each(|sets| sets.sort_by_key(|(set, _)| *set));
        // The other members are nodes.
        all.extend(peer_sets.keys().filter(|address| !pod_addresses.contains(address)).map(|each| IpNet::from(*each)));
        for rule in firewall.all_policies().flat_map(|policy| policy.ingress.iter().chain(&policy.egress)) {
            let ranges = rule.peers.iter().flat_map(|peer| peer.except.iter().chain([&peer.cidr]));
            all.extend(ranges.filter_map(|range| range.parse::<IpNet>().ok()).map(|range| range.trunc()));
            port_names.extend(rule.named_ports.iter().map(|port| &port.name));
        }
    }
    all.retain(|range| everywhere.contains(range));
    let ranges = Ranges { lengths: all.iter().map(IpNet::prefix_len).collect(), all };

    let mut groups = Vec::new();
    let mut numbers = HashMap::default();
    for (name, example) in pods {
        let traits = [0, 1].map(|state| {
            let Example { address, pod } = example[state]?;
            Some(Traits {
                policy_sets: &pod?.policy_sets,
                defaults: [pod?.ingress_default, pod?.egress_default],
                ports: pod?.ports.iter().filter(|port| port_names.contains(&port.name)).collect(),
                peer_sets: peer_sets[state].get(&address).cloned().unwrap_or_default(),
                range: ranges.around(address, u8::MAX)?,
            })
        });
        let number = *numbers.entry(traits).or_insert(groups.len());
        if number == groups.len() {
            groups.push(Group { pods: Vec::new(), block: None, example });
        }
        groups[number].pods.push(name);
    }
    groups.extend(outside_groups(&ranges, &pod_addresses));
    groups
}

/// Returns a group for each range, without the smaller ranges in it, unless the pods have all that is left.
fn outside_groups<'a>(ranges: &Ranges, pod_addresses: &BTreeSet<IpAddr>) -> Vec<Group<'a>> {
    let mut holes = BTreeMap::<IpNet, Vec<String>>::new();
    for range in ranges.all.iter().filter(|range| range.prefix_len() > 0) {
        let outer = ranges.around(range.network(), range.prefix_len() - 1);
        outer.into_iter().for_each(|outer| holes.entry(outer).or_default().push(range.to_string()));
    }
    let mut groups = Vec::new();
    for range in &ranges.all {
        let block = Block { cidr: range.to_string(), except: holes.remove(range).unwrap_or_default() };
        let parts = subtract(&block.cidr, &block.except).into_iter().flatten();
        let mut addresses = parts.flat_map(|part| match part {
            IpNet::V4(part) => ipnet::IpAddrRange::from(ipnet::Ipv4AddrRange::new(part.network(), part.broadcast())),
            IpNet::V6(part) => ipnet::Ipv6AddrRange::new(part.network(), part.broadcast()).into(),
        });
        if let Some(address) = addresses.find(|address| !pod_addresses.contains(address)) {
            let example = [Some(Example { address, pod: None }); 2];
            groups.push(Group { pods: Vec::new(), block: Some(block), example });
        }
    }
    groups
}
