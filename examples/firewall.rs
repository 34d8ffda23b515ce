//! This firewall keeps an nftables table on one node equal to the cluster's network policy. To stay short, it rewrites
//! the whole table for each change.
//!
//! It filters the traffic that the node routes to and from the interfaces whose names start with a prefix, and the
//! traffic from those interfaces to the node itself. It needs root. It refuses to run if pods are on a bridge, because
//! bridged packets bypass these rules.
//!
//!     cargo run --no-default-features --example firewall -- 127.0.0.1:2379 node-1 veth
//!
//! A fourth argument names the folder of the agents' Secret, for TLS.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use ksr::client::{Client, Direction, Firewall, Rule};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, endpoint, node, interfaces, rest @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: firewall ETCD-ENDPOINT NODE INTERFACE-PREFIX [SECRET-FOLDER]".into());
    };
    refuse_bridges(interfaces)?;
    let mut client = Client::new([endpoint])?;
    if let Some(secret) = rest.first().map(Path::new) {
        client = client
            .with_ca_file(secret.join("ca.crt"))?
            .with_identity(secret.join("tls.crt"), secret.join("tls.key"))?;
    }
    let mut view = client.view().firewall(node).start()?;
    // Until the view has a state, the rules of an earlier run stay. If there are none, all pod traffic is dropped.
    if !Command::new("nft").args(["list", "table", "inet", "ksr"]).output()?.status.success() {
        install(&table(None, interfaces))?;
    }
    loop {
        let batch = view.next().await;
        if let Some(staleness) = batch.staleness() {
            eprintln!("may be out of date: {staleness}");
        }
        if let Some(state) = view.state().filter(|_| batch.is_first_state() || batch.firewall_changes().is_some()) {
            install(&table(Some(state.firewall()), interfaces))?;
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

/// Replaces the nftables table atomically.
fn install(table: &str) -> Result<(), Box<dyn Error>> {
    let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).spawn()?;
    write!(
        nft.stdin.take().ok_or("no pipe")?,
        "add table inet ksr\ndelete table inet ksr\ntable inet ksr {{\n{table}}}\n"
    )?;
    if nft.wait()?.success() { Ok(()) } else { Err("nft refused the rules".into()) }
}

/// Returns the table's contents. They contain only addresses and numbers from the cluster, so that no object can inject
/// text into the rules.
fn table(firewall: Option<&Firewall>, interfaces: &str) -> String {
    // The rules match on addresses, so a pod must not be able to forge its source address.
    let forged = format!("iifname \"{interfaces}*\" fib saddr . iif oif missing drop");
    let mut chains = format!("chain forged {{\ntype filter hook prerouting priority 0\n{forged}\n}}\n");
    let mut sets = BTreeMap::new();
    for (direction, name, interface, own, peer) in [
        (Direction::Egress, "egress", "iifname", "saddr", "daddr"),
        (Direction::Ingress, "ingress", "oifname", "daddr", "saddr"),
    ] {
        let mut jumps = String::new();
        for (number, (firewall, pod)) in
            firewall.iter().flat_map(|each| each.pods().map(move |pod| (each, pod))).enumerate()
        {
            let rules = firewall.rules(pod, direction);
            let lines: String = rules.iter().flat_map(|rule| lines(rule, peer, &mut sets)).collect();
            chains += &format!("chain {name}_{number} {{\n{lines}}}\n");
            let addresses = pod.ip_addrs().filter(|address| firewall.pod_at(*address).is_some());
            jumps
                .extend(addresses.map(|address| format!("{} {own} {address} goto {name}_{number}\n", family(address))));
        }
        // A packet that the egress or the ingress chain accepts must still pass the other chain. Packets of an unknown
        // pod reach the final drop.
        let verdicts =
            format!("ct state established,related accept\n{interface} != \"{interfaces}*\" accept\n{jumps}drop");
        chains += &format!("chain pod_{name} {{\ntype filter hook forward priority 0\n{verdicts}\n}}\n");
        // Traffic from the node to its pods is not filtered. Traffic from a pod to the node counts as egress, except
        // for IPv6 neighbour and router discovery.
        if direction == Direction::Egress {
            let discovery = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit } accept";
            chains +=
                &format!("chain pod_to_node {{\ntype filter hook input priority 0\n{discovery}\n{verdicts}\n}}\n");
        }
    }
    let mut declarations = String::new();
    for (set, number) in sets {
        for (ip, kind) in [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")] {
            let members = firewall.iter().flat_map(|each| each.members(&set)).filter(|address| family(*address) == ip);
            let elements = list(members).map(|list| format!("elements = {list}")).unwrap_or_default();
            declarations += &format!("set peers_{number}_{ip} {{\ntype {kind}\n{elements}\n}}\n");
        }
    }
    declarations + &chains
}

/// Returns the nftables lines for a rule. Each set gets a number in `sets` when it first appears.
fn lines(rule: &Rule, peer: &str, sets: &mut BTreeMap<String, usize>) -> Vec<String> {
    let mut peers = Vec::new();
    for ip in ["ip", "ip6"] {
        let ranges = rule.ranges.iter().filter(|range| family(range.addr()) == ip);
        peers.extend(list(ranges).map(|list| format!("{ip} {peer} {list}")));
        for set in &rule.sets {
            let next = sets.len();
            peers.push(format!("{ip} {peer} @peers_{}_{ip}", sets.entry(set.clone()).or_insert(next)));
        }
    }
    let ports = rule.ports.as_ref().map_or(vec![String::new()], |ranges| {
        let protocol = |range: &ksr::v1::firewall_entry::PortRange| range.protocol().short_name().to_lowercase();
        ranges.iter().map(|range| format!("{} dport {}-{}", protocol(range), range.first, range.last)).collect()
    });
    let verdict = if rule.allows { "accept" } else { "drop" };
    peers.iter().flat_map(|peer| ports.iter().map(move |ports| format!("{peer} {ports} {verdict}\n"))).collect()
}

/// Formats the items as an nftables set. Returns `None` if there are no items, because nft rejects an empty set.
fn list(items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}
