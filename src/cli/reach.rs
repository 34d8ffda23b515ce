//! `ksr reach` shows which ports one pod or address may reach on another. It evaluates the firewall's keys in etcd, as
//! an agent would.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::address_lookup::{Forwarding, Lookup};
use super::answer::Answer;
use super::output::{self, Output};
use super::ports::Ports;
use crate::client::{Direction, Rule, View, ViewBuilder};
use crate::config::Settings;
use crate::etcd::Connection;
use crate::keyspace::firewall::{FOLDER, NODES};
use crate::keyspace::marker::COMPLETE;
use crate::messages::decode;
use crate::messages::v1::FirewallEntry;
use crate::messages::v1::firewall_entry::{Action, Entry, Pod};

#[derive(Args)]
pub struct Request {
    /// The source: namespace/pod, or an address
    from: End,
    /// The destination: namespace/pod, or an address
    to: End,
    /// Such as TCP/80, UDP, or 80 for TCP [default: all]
    #[arg(value_name = "PROTOCOL/PORT")]
    port: Option<Ports>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone)]
enum End {
    Pod(String),
    Address(IpAddr),
}

/// A `Side` describes one end of the connection, and what the policies of that end decide.
#[derive(Default, Serialize)]
struct Side {
    pod: Option<String>,
    addresses: Vec<IpAddr>,
    isolated_by: BTreeSet<String>,
    /// This maps each policy to the requested ports that it allows, considering only this end.
    allowed_by: BTreeMap<String, Ports>,
    denied_by: BTreeMap<String, Ports>,
    /// This says why the policies of this end may be out of date.
    stale: Option<String>,
    /// These pods show the address, but none of them is known to own it. Agents keep such an address closed.
    unconfirmed_pods: Vec<String>,
    #[serde(skip)]
    node: Option<String>,
    /// This is true if the other end is this pod's own node, from which Kubernetes allows all traffic.
    #[serde(skip)]
    is_exempt: bool,
    /// This is true if the pod's firewall entry denies traffic by default.
    #[serde(skip)]
    is_closed: bool,
    #[serde(skip)]
    view: Option<View>,
}

/// `MatchingPods` holds the firewall's pod entries that match one end.
#[derive(Default)]
struct MatchingPods {
    pods: Vec<Pod>,
    unconfirmed: Vec<String>,
}

pub async fn reach(settings: &Settings, request: Request) -> Result<Answer> {
    let connection = settings.etcd.connect(&settings.cluster_prefix.objects(FOLDER)).await?;
    let [from, to] = find_pods(settings, &connection, [&request.from, &request.to]).await?;
    let mut from = Side::new(settings, &request.from, from).await?;
    let mut to = Side::new(settings, &request.to, to).await?;
    let lookup = Lookup { settings, connection: &connection };
    let mut asked = request.port.unwrap_or_else(Ports::all);
    let mut caveats = Vec::new();
    if let Some(address) = to.outside_address() {
        caveats.extend(check_for_services(&lookup, address, &mut asked).await?);
    }
    if let (Some(address), Some(node)) = (from.outside_address(), &to.node) {
        match lookup.nodes_at(address).await {
            Ok(nodes) => to.is_exempt = nodes.contains(node),
            Err(why) => caveats.push(format!(
                "ksr cannot tell whether {address} is the pod's own node, which may always reach it: {why:#}"
            )),
        }
    }
    let mut allowed = Ports::default();
    let mut has_common_family = false;
    for source in from.addresses.clone() {
        for destination in to.addresses.clone().into_iter().filter(|each| each.is_ipv4() == source.is_ipv4()) {
            let egress = from.allowed_ports(Direction::Egress, destination, &asked);
            let ingress = to.allowed_ports(Direction::Ingress, source, &asked);
            allowed.add(&egress.common_with(&ingress));
            has_common_family = true;
        }
    }
    if !has_common_family && !from.addresses.is_empty() && !to.addresses.is_empty() {
        output::note("The two ends have no address family in common.");
    }
    if request.output.is_json() {
        output::json(&json!({"allowed": allowed, "from": from, "to": to, "caveats": caveats}))?;
    } else {
        output::line(&if allowed.is_empty() { "Denied".to_owned() } else { format!("Allowed: {allowed}") })?;
        if has_common_family {
            from.print("Egress of")?;
            to.print("Ingress of")?;
        }
        caveats.iter().try_for_each(|caveat| output::line(caveat))?;
    }
    Ok((!allowed.is_empty()).into())
}

/// Removes from `asked` the ports on which `address` leads to a service, and fails if no port is left. Returns caveats
/// that say what the verdict does not cover.
///
/// Policies apply to the back end that receives a service's traffic, so a verdict on the service's address would be
/// wrong.
async fn check_for_services(lookup: &Lookup<'_>, address: IpAddr, asked: &mut Ports) -> Result<Vec<String>> {
    let mut caveats = Vec::new();
    let nodes = lookup.nodes_at(address).await;
    let services = match lookup.services_at(address, nodes.as_ref().is_ok_and(|nodes| !nodes.is_empty())).await {
        Ok(services) => services,
        Err(why) => {
            return Ok(vec![format!(
                "ksr cannot tell whether {address} is a service's address, for which this verdict would not hold: {why:#}"
            )]);
        }
    };
    if let Err(why) = nodes {
        caveats.push(format!("ksr cannot tell whether {address} is a node's address, with node ports: {why:#}"));
    }
    for Forwarding { service, ports } in services {
        let advice = "policies apply to its back ends, so ask about those pods";
        if asked.without(&ports).is_empty() {
            bail!("ksr cannot tell: {address} leads to the service {service}; {advice}");
        }
        let common = asked.common_with(&ports);
        if !common.is_empty() {
            caveats.push(format!("ksr cannot tell for {common}, which leads to the service {service}; {advice}"));
        }
        *asked = asked.without(&ports);
    }
    Ok(caveats)
}

/// Finds the pods that match each end. The firewall's keys are grouped by node, so this scans all of them.
async fn find_pods(settings: &Settings, connection: &Connection, ends: [&End; 2]) -> Result<[MatchingPods; 2]> {
    let complete = settings.cluster_prefix.status(FOLDER) + COMPLETE;
    let (marker, revision) = connection.get_with_revision(complete.clone()).await?;
    ensure!(
        marker.is_some(),
        "etcd has no {complete}. Is ksr running with --schema v1 and `resources: {{firewall: true}}`, and has it synced?"
    );
    let mut pages = connection.pages(&(settings.cluster_prefix.objects(FOLDER) + NODES), revision);
    let mut found = [MatchingPods::default(), MatchingPods::default()];
    while let Some(page) = pages.next().await? {
        for entry in page.iter().filter_map(|kv| decode::<FirewallEntry>(kv.value()).ok()?.entry) {
            let Entry::Pod(pod) = entry else { continue };
            for (end, found) in ends.iter().zip(&mut found) {
                if end.matches(&pod) {
                    found.pods.push(pod.clone());
                } else if matches!(end, End::Address(address) if pod.unconfirmed_ips.contains(&address.to_string())) {
                    found.unconfirmed.push(pod.name.clone());
                }
            }
        }
    }
    Ok(found)
}

impl End {
    fn matches(&self, pod: &Pod) -> bool {
        match self {
            Self::Pod(name) => pod.name == *name,
            Self::Address(address) => pod.ip_addrs().any(|each| each == *address),
        }
    }
}

impl std::str::FromStr for End {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>();
        match text.split_once('/') {
            None => address(text).map(|address| Self::Address(address.to_canonical())).ok(),
            Some((namespace, name)) if address(namespace).is_err() && !name.is_empty() && !name.contains('/') => {
                Some(Self::Pod(text.to_owned()))
            }
            Some(_) => None,
        }
        .ok_or_else(|| "write namespace/pod, or one address such as 192.0.2.1".to_owned())
    }
}

impl Side {
    async fn new(settings: &Settings, end: &End, found: MatchingPods) -> Result<Self> {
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
        let mut view =
            ViewBuilder::new(settings.etcd.clone(), settings.cluster_prefix.clone()).firewall(&pod.node).start()?;
        let batch = view.next().await;
        let stale = batch.staleness().map(ToString::to_string);
        if let Some(why) = &stale {
            ensure!(view.state().is_some(), "{why}");
            output::note(&format!("warning: {} may be out of date: {why}", pod.name));
        }
        Ok(Self { pod: Some(pod.name), node: Some(pod.node), addresses, stale, view: Some(view), ..Self::default() })
    }

    /// Returns the address of this end, if no pod owns or shows that address.
    fn outside_address(&self) -> Option<IpAddr> {
        self.addresses.first().copied().filter(|_| self.pod.is_none() && self.unconfirmed_pods.is_empty())
    }

    /// Returns the ports of `asked` that this end allows, and records which policies decided.
    fn allowed_ports(&mut self, direction: Direction, peer: IpAddr, asked: &Ports) -> Ports {
        if !self.unconfirmed_pods.is_empty() {
            return Ports::default();
        }
        let state = self.view.as_ref().and_then(View::state).filter(|_| !self.is_exempt);
        let (Some(name), Some(state)) = (&self.pod, state) else { return asked.clone() };
        let firewall = state.firewall();
        let Some(pod) = firewall.pod(name) else { return Ports::default() };
        let default = if direction == Direction::Ingress { pod.ingress_default() } else { pod.egress_default() };
        self.is_closed = default != Action::Allow;
        let isolating = firewall.policies_of(pod).filter(|policy| match direction {
            Direction::Ingress => policy.isolates_ingress,
            Direction::Egress => policy.isolates_egress,
        });
        self.isolated_by.extend(isolating.map(|policy| policy.name.clone()));

        let mut allowed = Ports::default();
        let mut denied = Ports::default();
        for Rule { policy, allows, ports, .. } in
            firewall.rules(pod, direction).into_iter().filter(|rule| firewall.has_peer(rule, peer))
        {
            let matched = ports.map_or_else(|| asked.clone(), |ranges| Ports::from(&ranges[..]).common_with(asked));
            let (decided, others, names) = match allows {
                true => (&mut allowed, &denied, &mut self.allowed_by),
                false => (&mut denied, &allowed, &mut self.denied_by),
            };
            let matched = matched.without(others);
            decided.add(&matched);
            if let Some(policy) = policy.filter(|_| !matched.is_empty()) {
                names.entry(policy).or_default().add(&matched);
            }
        }
        allowed
    }

    fn print(&self, heading: &str) -> std::io::Result<()> {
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
        for (verb, policies) in [("allows", &self.allowed_by), ("denies", &self.denied_by)] {
            policies.iter().try_for_each(|(policy, ports)| output::line(&format!("  {policy} {verb} {ports}")))?;
        }
        Ok(())
    }
}
