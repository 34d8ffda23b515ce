//! `ksr reach` shows which ports one pod or address may reach on another, and why. It evaluates the firewall's keys as
//! an agent would. They come from etcd, or from a dry run if files are given.

mod address_lookup;
mod end;
mod side;

use std::net::IpAddr;
use std::time::Duration;

use address_lookup::{Forwarding, Lookup, Objects};
use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
pub use end::End;
use end::{MatchingPods, find_pods};
use serde_json::json;
use side::Side;
use tokio::time::timeout;

use super::answer::Answer;
use super::dry_run::{DryRun, Files};
use super::output::{self, Output};
use super::store;
use super::stored_addresses::StoredAddresses;
use crate::client::{Direction, Firewall, Stale, View, ViewBuilder};
use crate::config::Settings;
use crate::keyspace::firewall::FOLDER;
use crate::ports::Ports;

/// A view has no state while a large change is being written.
const LONGEST_CHANGE: Duration = Duration::from_secs(30);
const UNFINISHED: &str = "a large change to the firewall is only partly written";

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
    files: Files,
    #[command(flatten)]
    output: Output,
}

pub async fn reach(mut settings: Settings, request: Request) -> Result<Answer> {
    if request.files.is_empty() {
        return reach_in_store(&settings, request).await;
    }
    let (dry_run, firewalls) = DryRun::new(&mut settings, &request.files).await?;
    let sides = [side_in(&firewalls.after, &request.from)?, side_in(&firewalls.after, &request.to)?];
    let lookup = Lookup { settings: &settings, objects: Objects::DryRun(&dry_run), index: None };
    answer(request, sides, [Some(&firewalls.after); 2], &lookup).await
}

async fn reach_in_store(settings: &Settings, request: Request) -> Result<Answer> {
    let connection = settings.etcd.connect(&settings.cluster_prefix.objects(FOLDER)).await?;
    let index = StoredAddresses::open(settings, &connection).await.ok().filter(|index| index.is_current);
    let [from, to] = find_pods(settings, &connection, index.as_ref(), [&request.from, &request.to]).await?;
    let mut sides = [Side::new(&request.from, from)?, Side::new(&request.to, to)?];
    let views = [view_of(settings, &mut sides[0]).await?, view_of(settings, &mut sides[1]).await?];
    let firewalls = views.each_ref().map(|view| Some(view.as_ref()?.state()?.firewall()));
    answer(request, sides, firewalls, &Lookup { settings, objects: Objects::Store(&connection), index }).await
}

/// Returns a view that has the state of the pod's node, or `None` if this end is no pod.
async fn view_of(settings: &Settings, side: &mut Side) -> Result<Option<View>> {
    let (Some(pod), Some(node)) = (&side.pod, &side.node) else { return Ok(None) };
    let mut view = ViewBuilder::new(store::source(settings)).firewall(node).start()?;
    let mut staleness = view.next().await.staleness().cloned();
    while let Some(stale) = staleness.as_ref().filter(|_| view.state().is_none()) {
        ensure!(matches!(stale.reason, Stale::Behind | Stale::NoReflector), "{stale}");
        ensure!(stale.reason == Stale::Behind, "{UNFINISHED}, and {stale}; start ksr, or see `ksr status`");
        output::note(&format!("waiting, because {UNFINISHED}"));
        staleness = timeout(LONGEST_CHANGE, view.next())
            .await
            .map_err(|_| anyhow!("{UNFINISHED}; try again"))?
            .staleness()
            .cloned();
    }
    side.stale = staleness.as_ref().map(ToString::to_string);
    side.stale.iter().for_each(|why| output::note(&format!("warning: {pod} may be out of date: {why}")));
    Ok(Some(view))
}

async fn answer(
    request: Request,
    [mut from, mut to]: [Side; 2],
    firewalls: [Option<&Firewall>; 2],
    lookup: &Lookup<'_>,
) -> Result<Answer> {
    let mut asked = request.port.unwrap_or_else(Ports::all);
    let mut caveats = Vec::new();
    if let Some(address) = to.outside_address() {
        caveats.extend(check_for_services(lookup, address, &mut asked).await?);
    }
    if let (Some(address), Some(node)) = (from.outside_address(), &to.node) {
        match lookup.nodes_at(address).await {
            Ok(nodes) => to.is_exempt = nodes.contains(node),
            Err(why) => caveats.push(format!(
                "ksr cannot tell whether {address} is the pod's own node, which may always reach it: {why:#}"
            )),
        }
    }
    let allowed = allowed_ports(&mut from, &mut to, firewalls, &asked);
    let has_common_family = allowed.is_some();
    let allowed = allowed.unwrap_or_default();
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

/// Returns what is allowed over any address family, or `None` if the two ends have none in common.
pub fn allowed_ports(
    from: &mut Side,
    to: &mut Side,
    firewalls: [Option<&Firewall>; 2],
    asked: &Ports,
) -> Option<Ports> {
    let mut allowed = None::<Ports>;
    for source in from.addresses.clone() {
        for destination in to.addresses.clone().into_iter().filter(|each| each.is_ipv4() == source.is_ipv4()) {
            let egress = from.allowed_ports(firewalls[0], Direction::Egress, destination, asked);
            let ingress = to.allowed_ports(firewalls[1], Direction::Ingress, source, asked);
            allowed.get_or_insert_default().add(&egress.common_with(&ingress));
        }
    }
    allowed
}

pub fn side_in(firewall: &Firewall, end: &End) -> Result<Side> {
    let mut found = MatchingPods::default();
    firewall.pods().for_each(|pod| found.offer(end, pod));
    Side::new(end, found)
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
