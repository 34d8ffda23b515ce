//! Works out what the policies of one end of a connection decide, and prints that.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, bail};
use serde::{Serialize, Serializer};

use super::end::{End, MatchingPods};
use crate::cli::output;
use crate::client::{Direction, Firewall, Rule, Tier, allowed_ports, steps};
use crate::messages::v1::Protocol;
use crate::messages::v1::firewall_entry::Action;
use crate::ports::Ports;

/// A `Side` describes one end of the connection, and what the policies of that end decide.
#[derive(Default, Serialize)]
pub struct Side {
    pub pod: Option<String>,
    pub addresses: Vec<IpAddr>,
    isolated_by: BTreeSet<String>,
    /// This maps each policy to the requested ports that it allows, considering only this end.
    allowed_by: BTreeMap<String, Ports>,
    denied_by: BTreeMap<String, Ports>,
    /// These rules decide on the requested ports, or pass them on.
    rules: Vec<Decision>,
    /// This is set if this end allows none of the requested ports.
    denial: Option<Denial>,
    /// This says why the policies of this end may be out of date.
    pub stale: Option<String>,
    /// These pods show the address, but none of them is known to own it. Agents keep such an address closed.
    unconfirmed_pods: Vec<String>,
    #[serde(skip)]
    pub node: Option<String>,
    /// This is true if the other end is this pod's own node, from which Kubernetes allows all traffic.
    #[serde(skip)]
    pub is_exempt: bool,
    /// This is true if the pod's firewall entry denies traffic by default.
    #[serde(skip)]
    is_closed: bool,
}

#[derive(Serialize)]
struct Decision {
    #[serde(serialize_with = "tier_name")]
    tier: Tier,
    policy: Option<String>,
    index: Option<u32>,
    name: String,
    action: &'static str,
    ports: Ports,
    #[serde(skip)]
    origin: String,
}

#[derive(Serialize)]
struct Denial {
    /// This is `peer` or `port`.
    wrong: &'static str,
    allowed_ports: Ports,
    allowed_peers: BTreeMap<String, Ports>,
    #[serde(skip)]
    advice: String,
}

fn tier_name<S: Serializer>(tier: &Tier, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(match tier {
        Tier::Admin => "Admin",
        Tier::NetworkPolicy => "NetworkPolicy",
        Tier::Baseline => "Baseline",
        Tier::Default => "Default",
    })
}

impl Side {
    pub fn new(end: &End, found: MatchingPods) -> Result<Self> {
        let MatchingPods { mut pods, mut unconfirmed } = found;
        // While an address passes from one pod to another, the entries of both pods can list it.
        if matches!(end, End::Address(_)) && pods.len() > 1 {
            unconfirmed.extend(pods.drain(..).map(|pod| pod.name));
        }
        let pod = match (end, pods.pop()) {
            (_, Some(pod)) => pod,
            (End::Pod(name), None) => bail!(
                "the firewall has no pod {name}. It may be misspelt or not scheduled yet; \
                 for a pod on the host network, give its node's address"
            ),
            (End::Address(address), None) => {
                return Ok(Self { addresses: vec![*address], unconfirmed_pods: unconfirmed, ..Self::default() });
            }
        };
        let addresses = match end {
            End::Address(address) => vec![*address],
            End::Pod(_) => pod.ip_addrs().collect(),
        };
        // A pod that was found by its address has one, so these notes are about a pod that was given by name.
        if pod.ips.is_empty() {
            let name = &pod.name;
            output::note(&match pod.unconfirmed_ips.join(", ").as_str() {
                "" => format!("{name} has no address."),
                shown => format!(
                    "{name} shows {shown}, and is not known to have it: its sandbox is down, or another pod shows it too."
                ),
            });
        }
        Ok(Self { pod: Some(pod.name), node: Some(pod.node), addresses, ..Self::default() })
    }

    /// Returns the address of this end, if no pod owns or shows that address.
    pub fn outside_address(&self) -> Option<IpAddr> {
        self.addresses.first().copied().filter(|_| self.pod.is_none() && self.unconfirmed_pods.is_empty())
    }

    /// Returns the ports of `asked` that this end allows, and records which rules decided. `firewall` has this end's pod.
    pub fn allowed_ports(
        &mut self,
        firewall: Option<&Firewall>,
        direction: Direction,
        peer: IpAddr,
        asked: &Ports,
    ) -> Ports {
        if !self.unconfirmed_pods.is_empty() {
            return Ports::default();
        }
        let (Some(name), Some(firewall), false) = (&self.pod, firewall, self.is_exempt) else { return asked.clone() };
        let Some(pod) = firewall.pod(name) else { return Ports::default() };
        let default = if direction == Direction::Ingress { pod.ingress_default() } else { pod.egress_default() };
        self.is_closed = default != Action::Allow;
        let isolating = firewall.policies_of(pod).filter(|policy| match direction {
            Direction::Ingress => policy.isolates_ingress,
            Direction::Egress => policy.isolates_egress,
        });
        self.isolated_by.extend(isolating.map(|policy| policy.name.clone()));

        let rules = firewall.rules(pod, direction);
        let matching = Vec::from_iter(rules.iter().filter(|rule| firewall.has_peer(rule, peer)));
        let mut steps = steps(matching.iter().copied(), asked);
        let allowed = allowed_ports(&steps);
        let is_denied_so_far = self.rules.is_empty() || self.denial.is_some();
        if !allowed.is_empty() {
            self.denial = None;
        } else if is_denied_so_far && self.denial.as_ref().is_none_or(|denial| denial.allowed_ports.is_empty()) {
            // The advice is the same for each port that is denied.
            let explanation = firewall.explain(name, direction, peer, Protocol::Tcp, 0);
            let peers = explanation.allowed_peers.iter().map(|(peer, ports)| (peer.clone(), Ports::from(&ports[..])));
            self.denial = Some(Denial {
                wrong: if explanation.allowed_ports.is_empty() { "peer" } else { "port" },
                allowed_ports: Ports::from(&explanation.allowed_ports[..]),
                allowed_peers: peers.collect(),
                advice: explanation.advice(),
            });
        }
        steps.iter().for_each(|step| self.record(step.rule, &step.ports));
        // NetworkPolicies have no order, so each one that allows a port is named, and not only the first.
        steps.retain(|step| step.rule.tier == Tier::NetworkPolicy);
        let by_tier = allowed_ports(&steps);
        for rule in matching.iter().filter(|rule| rule.tier == Tier::NetworkPolicy && rule.allows) {
            let ports = rule.ports.as_deref().map_or_else(Ports::all, Ports::from).common_with(&by_tier);
            if !ports.is_empty() {
                self.record(rule, &ports);
            }
        }
        self.rules.sort_by_key(|decision| decision.tier);
        allowed
    }

    /// A rule can come again for the other address family.
    fn record(&mut self, rule: &Rule, ports: &Ports) {
        if let Some(policy) = rule.policy.clone().filter(|_| !rule.passes) {
            let policies = if rule.allows { &mut self.allowed_by } else { &mut self.denied_by };
            policies.entry(policy).or_default().add(ports);
        }
        let origin = rule.origin();
        match self.rules.iter_mut().find(|decision| decision.origin == origin) {
            Some(decision) => decision.ports.add(ports),
            None => self.rules.push(Decision {
                tier: rule.tier,
                policy: rule.policy.clone(),
                index: rule.policy.as_ref().map(|_| rule.index),
                name: rule.name.clone(),
                action: match (rule.allows, rule.passes) {
                    (true, _) => "allow",
                    (false, true) => "pass",
                    (false, false) => "deny",
                },
                ports: ports.clone(),
                origin,
            }),
        }
    }

    pub fn print(&self, heading: &str) -> std::io::Result<()> {
        let addresses = Vec::from_iter(self.addresses.iter().map(ToString::to_string)).join(", ");
        if !self.unconfirmed_pods.is_empty() {
            let pods = self.unconfirmed_pods.join(", ");
            return output::line(&format!(
                "{addresses} is closed: it is shown by {pods}, and no pod is known to have it"
            ));
        }
        let Some(pod) = &self.pod else {
            return output::line(&format!("{addresses} is no pod's address, so it has no policy"));
        };
        let isolation = match Vec::from_iter(self.isolated_by.iter().map(String::as_str)).join(", ") {
            _ if self.is_exempt => "its own node may always reach it".to_owned(),
            names if names.is_empty() && self.is_closed => "closed until ksr has written its policies".to_owned(),
            names if names.is_empty() => "no policy isolates it".to_owned(),
            names => format!("isolated by {names}"),
        };
        output::line(&format!("{heading} {pod} ({addresses}): {isolation}"))?;
        for Decision { tier, action, ports, origin, .. } in &self.rules {
            // The heading has said what the default is, so it gets a line only where it explains a denial.
            if *tier != Tier::Default || self.denial.is_some() {
                output::line(&format!("  {origin}: {action} {ports}"))?;
            }
        }
        self.denial.iter().try_for_each(|denial| output::line(&format!("  {}", denial.advice)))
    }
}
