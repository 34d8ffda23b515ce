//! Runs the client's firewall for each node.

use std::collections::BTreeSet;

use super::evaluator::Flow;
use super::objects::{IDS, PORTS, addresses};
use crate::client::{Direction, Firewall, Rule};
use crate::keyspace::ClusterPrefix;

/// This holds the client's firewall for each node.
pub struct Agents(pub Vec<Firewall>);

impl Agents {
    pub fn new(cluster_prefix: &ClusterPrefix) -> Self {
        Self(IDS[3].iter().map(|node| Firewall::new(cluster_prefix, node)).collect())
    }

    pub fn receive(&mut self, key: &[u8], value: Option<&[u8]>) {
        for firewall in &mut self.0 {
            let mut undecodable = Vec::new();
            firewall.edit([(key.to_vec(), value.map(<[u8]>::to_vec))].into_iter(), &mut undecodable);
            assert_eq!(undecodable, []);
        }
    }

    /// Returns the flows that the agents allow, and that packets can take.
    pub fn open(&self) -> BTreeSet<Flow> {
        // A pod has one address in a family. While that is unconfirmed, no packet of the family is taken for the pod's.
        let is_unconfirmed = |(pod, _, peer, _): &Flow| {
            self.0
                .iter()
                .filter_map(|firewall| firewall.pod(pod))
                .any(|pod| pod.unconfirmed_ips.contains(&peer.to_string()))
        };
        self.admitted().into_iter().filter(|flow| !is_unconfirmed(flow)).collect()
    }

    pub fn admitted(&self) -> BTreeSet<Flow> {
        self.admitted_by(|rules| {
            let first_of_each_tier = rules.chunk_by(|one, other| one.tier == other.tier).map(|tier| tier[0]);
            first_of_each_tier.filter(|rule| !rule.passes).map(|rule| rule.allows).next().unwrap()
        })
    }

    /// Returns what an agent allows that was written before there were tiers.
    pub fn admitted_by_first_match(&self) -> BTreeSet<Flow> {
        self.admitted_by(|rules| rules[0].allows)
    }

    /// `allows` gets the rules that match a flow.
    fn admitted_by(&self, allows: impl Fn(&[&Rule]) -> bool) -> BTreeSet<Flow> {
        let mut flows = BTreeSet::new();
        for (firewall, pod) in self.0.iter().flat_map(|firewall| firewall.pods().map(move |pod| (firewall, pod))) {
            for direction in [Direction::Ingress, Direction::Egress] {
                let rules = firewall.rules(pod, direction);
                for address in addresses() {
                    let rules: Vec<_> = rules.iter().filter(|rule| firewall.has_peer(rule, address)).collect();
                    let allowed = PORTS.into_iter().filter(|(protocol, port)| {
                        allows(&Vec::from_iter(rules.iter().copied().filter(|rule| rule.has_port(*protocol, *port))))
                    });
                    flows
                        .extend(allowed.map(|port| (pod.name.clone(), direction == Direction::Ingress, address, port)));
                }
            }
        }
        flows
    }
}
