//! `ksr backends` shows where one node sends the traffic of each service. It computes that from etcd, as an agent
//! would.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use clap::Args;
use serde_json::{Value, json};

use super::answer::Answer;
use super::columns;
use super::freshness::Freshness;
use super::output::{self, Output, Table};
use super::store;
use crate::client::{
    Backend, Backends, Change, Frontend, FrontendKind, HealthCheck, Refusal, Resource, View, ViewBuilder,
};
use crate::config::Settings;
use crate::keyspace::marker::COMPLETE;
use crate::keyspace::object_id;
use crate::messages::v1::service::IpFamily;
use crate::messages::v1::{EndpointSlice, Node, Service};

const HEADINGS: [&str; 5] = ["SERVICE", "KIND", "FRONT-END", "BACK-ENDS", "NOTES"];

#[derive(Args)]
pub struct Request {
    /// The node whose back ends to show
    #[arg(long)]
    node: String,
    /// Only this service, as namespace/name or as name
    service: Option<String>,
    /// Only this namespace [default: all, or "default" for a service given by name]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Keep running, and show each change
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

impl Request {
    fn service(&self) -> Option<String> {
        let name = self.service.as_ref()?;
        let namespace = self.namespace.as_deref().unwrap_or("default");
        Some(if name.contains('/') { name.clone() } else { object_id(namespace, name) })
    }

    fn asks_for(&self, service: &str) -> bool {
        match (self.service(), &self.namespace) {
            (Some(only), _) => only == service,
            (None, Some(namespace)) => service.strip_prefix(namespace).is_some_and(|rest| rest.starts_with('/')),
            (None, None) => true,
        }
    }
}

pub async fn backends(settings: &Settings, request: Request) -> Result<Answer> {
    let (mut view, has_nodes) = start(settings, &request.node).await?;
    let mut backends = Backends::new(&request.node);
    let mut freshness = Freshness::default();
    let mut table = Table::default();
    while output::has_reader() {
        let batch = view.next().await;
        let mut changes = backends.apply(&batch);
        changes.retain(|change| request.asks_for(&change.key));
        if let (None, Some(staleness), false) = (view.state(), batch.staleness(), request.watch) {
            bail!("{staleness}. It needs a ksr with --schema v1 that reflects services and endpointslices");
        }
        freshness.notify_batch(&batch);
        let Some(state) = view.state().filter(|_| batch.is_first_state() || !changes.is_empty()) else { continue };
        if batch.is_first_state() && has_nodes && state.objects::<Node>().is_empty() {
            output::note(&format!("warning: there is no node {:?}, so it has no zone", request.node));
        }

        let shown: Vec<_> = backends.frontends().filter(|frontend| request.asks_for(&frontend.service)).collect();
        let document = || shown.iter().map(|frontend| to_json(frontend)).collect::<Vec<_>>();
        match (request.output.is_json(), request.watch) {
            (true, true) => output::json_line(&document())?,
            (true, false) => output::json(&document())?,
            (false, _) if batch.is_first_state() => table.print(&HEADINGS, shown.iter().map(|each| row(each)))?,
            (false, _) => table.print(&[], changes.iter().filter_map(changed_row))?,
        }
        if !request.watch {
            let Some(service) = request.service().filter(|_| shown.is_empty()) else { break };
            let why = "it is headless, an ExternalName, or left to another proxy";
            output::note(&match state.objects::<Service>().contains_key(&service) {
                true => format!("{service} has no front end: {why}."),
                false => format!("There is no service {service}."),
            });
            return Ok(Answer::No);
        }
    }
    Ok(Answer::Yes)
}

/// Starts the view, and also returns whether etcd has the nodes. A ksr that is limited to a list of namespaces does not
/// reflect nodes.
async fn start(settings: &Settings, node: &str) -> Result<(View, bool)> {
    // Connect first, so that a wrong etcd address causes an error instead of an endless wait.
    let connection = settings.etcd.connect(&settings.cluster_prefix.objects(Service::PLURAL)).await?;
    let has_nodes = connection.get(settings.cluster_prefix.status(Node::PLURAL) + COMPLETE).await?.is_some()
        || connection.count(&settings.cluster_prefix.objects(Node::PLURAL)).await? > 0;
    let view = ViewBuilder::new(store::source(settings));
    if !has_nodes {
        output::note("warning: etcd does not have the nodes, so hints for zones are not followed");
    }
    let view = if has_nodes { view.backends(node) } else { view.all::<Service>().all::<EndpointSlice>() };
    Ok((view.start()?, has_nodes))
}

fn kind(frontend: &Frontend) -> &'static str {
    match frontend.kind {
        FrontendKind::ClusterIp => "ClusterIP",
        FrontendKind::NodePort => "NodePort",
        FrontendKind::ExternalIp => "ExternalIP",
        FrontendKind::LoadBalancer => "LoadBalancer",
    }
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn refusal(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::Reject => "reject",
        Refusal::Drop => "drop",
    }
}

fn details(backend: &Backend) -> Value {
    let Backend { address, pod, node, zone, is_draining } = backend;
    json!({"address": address, "pod": pod, "node": node, "zone": zone, "draining": is_draining})
}

fn to_json(frontend: &Frontend) -> Value {
    let health_check = |check: HealthCheck| json!({"port": check.port, "local_endpoints": check.local_endpoints});
    json!({
        "service": frontend.service,
        "port_name": frontend.port_name,
        "kind": kind(frontend),
        "family": if frontend.family == IpFamily::Ipv4 { "IPv4" } else { "IPv6" },
        "address": frontend.address,
        "protocol": frontend.protocol.short_name(),
        "port": frontend.port,
        "backends": texts(&frontend.backends),
        "internal_backends": texts(&frontend.internal_backends),
        "backend_details": Vec::from_iter(frontend.backend_details.iter().map(details)),
        "refusal": frontend.refusal.map(refusal),
        "local": frontend.is_local,
        "affinity_seconds": frontend.affinity.map(|time| time.as_secs()),
        "source_ranges": texts(&frontend.source_ranges),
        "health_check": frontend.health_check.map(health_check),
    })
}

fn list(backends: &[SocketAddr]) -> String {
    if backends.is_empty() { "none".to_owned() } else { texts(backends).join(",") }
}

fn row(frontend: &Frontend) -> Vec<String> {
    let mut notes = Vec::from_iter(frontend.is_local.then(|| "local".to_owned()));
    notes.extend(frontend.backend_details.iter().any(|each| each.is_draining).then(|| "draining".to_owned()));
    notes.extend(frontend.refusal.map(|each| refusal(each).to_owned()));
    notes.extend(frontend.affinity.map(|time| format!("affinity {}s", time.as_secs())));
    notes.extend(frontend.health_check.map(|check| format!("health check on {}", check.port)));
    if !frontend.source_ranges.is_empty() {
        notes.push(columns::shorten(format!("from {}", texts(&frontend.source_ranges).join(",")), columns::WIDTH));
    }
    let kind = kind(frontend).to_owned();
    vec![frontend.service.clone(), kind, frontend.to_string(), list(&frontend.backends), notes.join("; ")]
}

fn changed_row(change: &Change<Frontend>) -> Option<Vec<String>> {
    let removed = |old| [&row(old)[..3], &["(removed)".to_owned()]].concat();
    change.new.as_deref().map(row).or_else(|| change.old.as_deref().map(removed))
}
