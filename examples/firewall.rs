//! This firewall keeps an nftables table on one node equal to the cluster's network policy, in all its tiers. For each
//! batch, it changes only the chains and the sets that the batch touches, in one transaction.
//!
//! It filters the traffic that the node routes to and from the interfaces whose names start with a prefix, and the
//! traffic from those interfaces to the node itself. It needs root. It refuses to run if pods are on a bridge, because
//! bridged packets bypass these rules.
//!
//!     cargo run --no-default-features --example firewall -- 127.0.0.1:2379 node-1 veth
//!
//! A fourth argument names the folder of the agents' Secret, for TLS.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};

use ksr::client::{Client, Direction, Firewall, Rule, Tier};
use ksr::v1::firewall_entry::{Pod, PortRange};

const DIRECTIONS: [(Direction, &str); 2] = [(Direction::Egress, "egress"), (Direction::Ingress, "ingress")];
const TIERS: [Tier; 4] = [Tier::Admin, Tier::NetworkPolicy, Tier::Baseline, Tier::Default];
const FAMILIES: [(&str, &str); 2] = [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, endpoint, node, interfaces, rest @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: firewall ETCD-ENDPOINT NODE INTERFACE-PREFIX [SECRET-FOLDER]".into());
    };
    refuse_bridges(interfaces)?;
    let mut view = Client::dial(endpoint, rest.first().map_or("", String::as_str))?.view().firewall(node).start()?;
    // Until the view has a state, the rules of an earlier run stay. If there are none, all pod traffic is dropped.
    if !Command::new("nft").args(["list", "table", "inet", "ksr"]).output()?.status.success() {
        run_nft(&empty_table(interfaces))?;
    }
    let mut table = Table::default();
    loop {
        let batch = view.next().await;
        let Some(state) = view.state() else { continue };
        let mut script = if batch.is_first_state() { empty_table(interfaces) } else { String::new() };
        if let Some(changes) = batch.firewall_changes() {
            script += &table.update(state.firewall(), &changes.pods, &changes.sets);
        }
        if !script.is_empty() {
            run_nft(&script)?;
            // Check again, because the node's first pod can appear after the start.
            refuse_bridges(interfaces)?;
            println!("{} pods at revision {}", state.firewall().pods().count(), state.revision());
        }
    }
}

fn refuse_bridges(interfaces: &str) -> Result<(), Box<dyn Error>> {
    let links: Vec<serde_json::Value> =
        serde_json::from_slice(&Command::new("ip").args(["-json", "link"]).output()?.stdout)?;
    for link in links {
        if let (Some(name), Some(bridge)) = (link["ifname"].as_str(), link["master"].as_str())
            && (name.starts_with(interfaces) || bridge.starts_with(interfaces))
        {
            return Err(format!(
                "{name} is on the bridge {bridge}, where no policy would hold; use routed pod interfaces"
            )
            .into());
        }
    }
    Ok(())
}

/// nft applies the whole script atomically.
fn run_nft(script: &str) -> Result<(), Box<dyn Error>> {
    let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).spawn()?;
    nft.stdin.take().ok_or("no pipe")?.write_all(script.as_bytes())?;
    if nft.wait()?.success() { Ok(()) } else { Err("nft refused the rules".into()) }
}

/// Returns a script that replaces the table with one that knows no pod. Its maps lead from an address to a pod's chains.
fn empty_table(interfaces: &str) -> String {
    // The rules match on addresses, so a pod must not be able to forge its source address.
    let forged = format!("iifname \"{interfaces}*\" fib saddr . iif oif missing drop");
    let mut table = format!("chain forged {{\ntype filter hook prerouting priority 0\n{forged}\n}}\n");
    for (name, interface, own) in [("egress", "iifname", "saddr"), ("ingress", "oifname", "daddr")] {
        // A packet that the egress or the ingress chain accepts must still pass the other chain.
        let mut verdicts = format!("ct state established,related accept\n{interface} != \"{interfaces}*\" accept\n");
        for (ip, kind) in FAMILIES {
            table += &format!("map {name}_{ip} {{\ntype {kind} : verdict\n}}\n");
            verdicts += &format!("{ip} {own} vmap @{name}_{ip}\n");
        }
        // Packets of an unknown pod reach the final drop.
        table += &format!("chain pod_{name} {{\ntype filter hook forward priority 0\n{verdicts}drop\n}}\n");
        // Traffic from the node to its pods is not filtered. Traffic from a pod to the node counts as egress, except
        // for IPv6 neighbour and router discovery.
        if name == "egress" {
            let discovery = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit } accept";
            table +=
                &format!("chain pod_to_node {{\ntype filter hook input priority 0\n{discovery}\n{verdicts}drop\n}}\n");
        }
    }
    format!("add table inet ksr\ndelete table inet ksr\ntable inet ksr {{\n{table}}}\n")
}

/// This is what nftables has. Pods and sets get numbers for names, so that no object can inject text into a script.
#[derive(Default)]
struct Table {
    /// Each pod has its number, and the sets that its rules name.
    pods: BTreeMap<String, (usize, BTreeSet<String>)>,
    /// Each set has its number and its members.
    sets: BTreeMap<String, (usize, BTreeSet<IpAddr>)>,
    /// This has the number of the pod at each address.
    owners: BTreeMap<IpAddr, usize>,
    last_number: usize,
    script: String,
}

impl Table {
    /// Returns a script that brings these pods and sets up to date. Nothing is deleted while something refers to it.
    fn update(&mut self, firewall: &Firewall, pods: &BTreeSet<String>, sets: &BTreeSet<String>) -> String {
        sets.iter().for_each(|set| self.update_members(firewall, set));
        pods.iter().filter_map(|name| firewall.pod(name)).for_each(|pod| self.write_pod(firewall, pod));
        self.update_owners(firewall);
        for (_, (number, _)) in self.pods.extract_if(.., |name, _| firewall.pod(name).is_none()) {
            for (_, direction) in DIRECTIONS {
                self.script.extend(
                    (0..TIERS.len()).map(|tier| format!("delete chain inet ksr {direction}_{number}_{tier}\n")),
                );
            }
        }
        let is_unused = |set: &String| !self.pods.values().any(|(_, sets)| sets.contains(set));
        for (_, (number, _)) in self.sets.extract_if(.., |set, _| is_unused(set)) {
            self.script.extend(FAMILIES.map(|(ip, _)| format!("delete set inet ksr peers_{number}_{ip}\n")));
        }
        std::mem::take(&mut self.script)
    }

    /// A pod has a chain for each direction and tier. Traffic that a tier passes on, or does not match, goes to the next.
    fn write_pod(&mut self, firewall: &Firewall, pod: &Pod) {
        self.last_number += 1;
        let number = self.pods.get(&pod.name).map_or(self.last_number, |(number, _)| *number);
        let mut sets = BTreeSet::new();
        for (direction, name) in DIRECTIONS {
            let rules = firewall.rules(pod, direction);
            let peer = if direction == Direction::Egress { "daddr" } else { "saddr" };
            for (position, tier) in TIERS.into_iter().enumerate().rev() {
                let chain = format!("inet ksr {name}_{number}_{position}");
                let next = if tier == Tier::Default {
                    "drop".to_owned()
                } else {
                    format!("goto {name}_{number}_{}", position + 1)
                };
                self.script += &format!("add chain {chain}\nflush chain {chain}\n");
                for rule in rules.iter().filter(|rule| rule.tier == tier) {
                    let verdict = match (rule.allows, rule.passes) {
                        (true, _) => "accept",
                        (false, true) => &next,
                        (false, false) => "drop",
                    };
                    for condition in self.conditions(firewall, rule, peer) {
                        self.script += &format!("add rule {chain} {condition} {verdict}\n");
                    }
                    sets.extend(rule.sets.iter().cloned());
                }
                self.script += &format!("add rule {chain} {next}\n");
            }
        }
        self.pods.insert(pod.name.clone(), (number, sets));
    }

    /// Returns conditions, of which the rule's traffic meets at least one.
    fn conditions(&mut self, firewall: &Firewall, rule: &Rule, peer: &str) -> Vec<String> {
        let mut peers = Vec::new();
        for (ip, _) in FAMILIES {
            let ranges = rule.ranges.iter().filter(|range| family(range.addr()) == ip);
            peers.extend(list(ranges).map(|list| format!("{ip} {peer} {list}")));
            for set in &rule.sets {
                peers.push(format!("{ip} {peer} @peers_{}_{ip}", self.set_number(firewall, set)));
            }
        }
        let ports = rule.ports.as_ref().map_or(vec![String::new()], |ranges| {
            let protocol = |range: &PortRange| range.protocol().short_name().to_lowercase();
            ranges.iter().map(|range| format!("{} dport {}-{}", protocol(range), range.first, range.last)).collect()
        });
        peers.iter().flat_map(|peer| ports.iter().map(move |ports| format!("{peer} {ports}"))).collect()
    }

    /// Creates the set if it is new.
    fn set_number(&mut self, firewall: &Firewall, set: &str) -> usize {
        if !self.sets.contains_key(set) {
            self.last_number += 1;
            let number = self.last_number;
            self.script.extend(
                FAMILIES.map(|(ip, kind)| format!("add set inet ksr peers_{number}_{ip} {{ type {kind}; }}\n")),
            );
            self.sets.insert(set.to_owned(), (number, BTreeSet::new()));
            self.update_members(firewall, set);
        }
        self.sets[set].0
    }

    fn update_members(&mut self, firewall: &Firewall, set: &str) {
        let Some((number, members)) = self.sets.get_mut(set) else { return };
        let old = std::mem::replace(members, firewall.members(set).collect());
        for (verb, these, others) in [("delete", &old, &*members), ("add", &*members, &old)] {
            for (ip, _) in FAMILIES {
                let elements = list(these.difference(others).filter(|address| family(**address) == ip));
                self.script
                    .extend(elements.map(|list| format!("{verb} element inet ksr peers_{number}_{ip} {list}\n")));
            }
        }
    }

    fn update_owners(&mut self, firewall: &Firewall) {
        let owner = |address| Some((address, self.pods.get(&firewall.pod_at(address)?.name)?.0));
        let new = BTreeMap::from_iter(firewall.pods().flat_map(Pod::ip_addrs).filter_map(owner));
        for (verb, these, others) in [("delete", &self.owners, &new), ("add", &new, &self.owners)] {
            for (address, number) in these.iter().filter(|(address, number)| others.get(address) != Some(number)) {
                for (_, name) in DIRECTIONS {
                    let map = format!("inet ksr {name}_{}", family(*address));
                    self.script += &format!("{verb} element {map} {{ {address} : goto {name}_{number}_0 }}\n");
                }
            }
        }
        self.owners = new;
    }
}

/// Formats the items as an nftables set. Returns `None` if there are no items, because nft rejects an empty set.
fn list(items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}
