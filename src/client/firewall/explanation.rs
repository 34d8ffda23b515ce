//! Works out which rule decides on a connection, and says why for people.

use std::fmt;
use std::net::IpAddr;

use super::rules::{Rule, Tier};
use crate::messages::v1::firewall_entry::PortRange;
use crate::ports::Ports;
use crate::text::printable;

/// This says why one end allows or denies a connection. `Firewall::explain` returns it, and it prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// This rule decides, and its `allows` is the verdict.
    pub rule: Rule,
    /// These rules passed the connection on to a later tier first.
    pub passed_by: Vec<Rule>,
    /// The peer may use these ports. So in a denial the port is wrong, unless the list is empty and the peer is wrong.
    pub allowed_ports: Vec<PortRange>,
    /// If the peer is wrong, these are a few pods, nodes or ranges that the rules allow, each with its ports.
    pub allowed_peers: Vec<(String, Vec<PortRange>)>,
}

/// A step is a rule that decides on some ports, or passes them on.
pub struct Step<'a> {
    pub rule: &'a Rule,
    pub ports: Ports,
}

/// Returns the steps that the `asked` ports go through, given the rules that match a peer.
pub fn steps<'a>(rules: impl IntoIterator<Item = &'a Rule>, asked: &Ports) -> Vec<Step<'a>> {
    let mut steps = Vec::new();
    let mut undecided = asked.clone();
    let mut passed = Ports::default();
    let mut tier = Tier::Admin;
    for rule in rules {
        if std::mem::replace(&mut tier, rule.tier) != rule.tier {
            undecided.add(&std::mem::take(&mut passed));
        }
        let ports = match &rule.ports {
            Some(ranges) => Ports::from(&ranges[..]).common_with(&undecided),
            None => undecided.clone(),
        };
        if !ports.is_empty() {
            undecided = undecided.without(&ports);
            if rule.passes {
                passed.add(&ports);
            }
            steps.push(Step { rule, ports });
        }
    }
    steps
}

pub fn allowed_ports(steps: &[Step]) -> Ports {
    let mut allowed = Ports::default();
    steps.iter().filter(|step| step.rule.allows).for_each(|step| allowed.add(&step.ports));
    allowed
}

/// An example is the name of a pod, a node or a range, with one of its addresses.
pub type Example = (String, IpAddr);

impl Rule {
    /// Returns the tier, the policy and the rule's place in it.
    pub(crate) fn origin(&self) -> String {
        let name = if self.name.is_empty() { String::new() } else { format!(" \"{}\"", printable(&self.name)) };
        let kind = match self.tier {
            Tier::Admin => "Admin policy",
            Tier::NetworkPolicy => "NetworkPolicy",
            Tier::Baseline => "Baseline policy",
            Tier::Default => return "the pod's default".to_owned(),
        };
        match &self.policy {
            Some(policy) => format!("{kind} {}, rule {}{name}", printable(policy), self.index),
            None => "the rule that a pod may reach itself".to_owned(),
        }
    }
}

impl Explanation {
    /// Says whether the peer or the port of a denial is wrong, and what would be allowed.
    pub(crate) fn advice(&self) -> String {
        let text = |ranges: &[PortRange]| Ports::from(ranges).to_string();
        let others = Vec::from_iter(
            self.allowed_peers.iter().map(|(peer, ports)| format!("{} ({})", printable(peer), text(ports))),
        );
        match (&self.allowed_ports[..], &others[..]) {
            ([_, ..], _) => format!("the port is wrong: this peer may use {}", text(&self.allowed_ports)),
            ([], []) => "the peer is wrong: it may use no port".to_owned(),
            ([], _) => format!("the peer is wrong: it may use no port, unlike {}", others.join(" and ")),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.passed_by.iter().try_for_each(|rule| write!(out, "passed on by {}; ", rule.origin()))?;
        match self.rule.allows {
            true => write!(out, "allowed by {}", self.rule.origin()),
            false => write!(out, "denied by {}; {}", self.rule.origin(), self.advice()),
        }
    }
}
