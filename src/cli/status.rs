//! `ksr status` prints the reports that the leaders store in etcd, so it works wherever etcd can be reached.

use std::rc::Rc;

use anyhow::Result;
use serde_json::json;

use super::absent_owners::absent_owners;
use super::answer::Answer;
use super::output::{self, Output, Table};
use crate::config::Settings;
use crate::etcd::{Connection, Error, Member, unless_denied};
use crate::keyspace::{ClusterPrefix, is_dns_name};
use crate::leader::{Candidacy, candidates};
use crate::reflector::{Reflector, cluster_prefixes};
use crate::status::{Report, Summary};

const MAX_CLUSTERS_LISTED: usize = 100;

pub async fn status(settings: &Settings, reflectors: &[Rc<Reflector>], output: Output) -> Result<Answer> {
    let connection = settings.etcd.connect(&reflectors[0].storage.prefix).await?;
    let cluster_prefixes = cluster_prefixes(reflectors);
    let alarms = connection.alarms().await.unwrap_or_else(|error| {
        output::note(&format!("etcd's alarms cannot be read: {error}"));
        Vec::new()
    });
    let mut leaders = Vec::new();
    let mut standbys = Vec::new();
    let mut summaries = Vec::new();
    let (keys, _) = candidates(&connection, &cluster_prefixes).await?;
    for key in &keys {
        let names = if Candidacy::first_blocker(key, &keys).is_none() { &mut leaders } else { &mut standbys };
        names.push(Candidacy::name(key));
    }
    leaders.dedup();
    standbys.dedup();
    for cluster_prefix in &cluster_prefixes {
        summaries.extend(reported(&connection, cluster_prefix).await?);
    }
    let is_reported = |name: &&str| summaries.iter().any(|summary| summary.name == *name);
    let unreported: Vec<_> =
        reflectors.iter().map(|each| each.name.as_str()).filter(|name| !is_reported(name)).collect();
    let is_healthy =
        alarms.is_empty() && unreported.is_empty() && summaries.iter().all(|summary| summary.state.is_ready());

    let absent_owners = absent_owners(&connection, reflectors).await?;
    let other_clusters =
        if leaders.is_empty() { other_clusters(&connection, settings, &cluster_prefixes).await? } else { Vec::new() };

    if output.is_json() {
        output::json(&json!({
            "ok": is_healthy, "leaders": leaders, "standbys": standbys, "etcd_alarms": alarms,
            "reflectors": summaries, "unreported": unreported,
            "other_clusters": other_clusters, "absent_owners": absent_owners,
        }))?;
        return Ok(is_healthy.into());
    }
    let names = |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    output::line(&format!("Leader:   {}", names(&leaders)))?;
    output::line(&format!("Standby:  {}", names(&standbys)))?;
    if !alarms.is_empty() {
        output::line(&format!("etcd:     {}", describe_alarms(&alarms)))?;
    }
    if !other_clusters.is_empty() {
        let clusters = other_clusters.join(", ");
        output::line(&format!("Clusters: this etcd holds {clusters}; to see one, pass --schema v1 --cluster NAME"))?;
    }
    for owner in &absent_owners {
        output::line(&format!("Absent:   {owner}"))?;
    }
    output::line("")?;
    let row = |summary: &Summary| {
        let Summary { name, state, reason, objects, not_stored, pending_keys, lag_seconds, .. } = summary;
        let numbers = [objects, not_stored, pending_keys].map(ToString::to_string);
        let rest = [format!("{lag_seconds:.1}s"), reason.clone().unwrap_or_default()];
        [name.clone(), state.name().to_owned()].into_iter().chain(numbers).chain(rest).collect()
    };
    let unreported_row =
        |name: &&str| [*name, "-", "-", "-", "-", "-", "no leader reports on it"].map(str::to_owned).to_vec();
    let headings = ["REFLECTOR", "STATE", "OBJECTS", "NOT-STORED", "PENDING", "LAG", "REASON"];
    Table::default().print(&headings, summaries.iter().map(row).chain(unreported.iter().map(unreported_row)))?;
    Ok(is_healthy.into())
}

/// Returns the clusters that have keys under the root, except for the cluster of `cluster_prefixes`.
async fn other_clusters(
    connection: &Connection,
    settings: &Settings,
    cluster_prefixes: &[ClusterPrefix],
) -> Result<Vec<String>, Error> {
    let own = &settings.cluster_prefix;
    let mut clusters = unless_denied(connection.folders(own.siblings(), MAX_CLUSTERS_LISTED).await)?;
    clusters.retain(|name| is_dns_name(name) && !(name == own.cluster() && cluster_prefixes.contains(own)));
    Ok(clusters)
}

/// Returns the reflector summaries that the leaders of a cluster prefix have stored in etcd.
pub async fn reported(connection: &Connection, cluster_prefix: &ClusterPrefix) -> Result<Vec<Summary>, Error> {
    let (reports, _) = connection.read_all(&cluster_prefix.reports()).await?;
    let reports = reports.iter().filter_map(|kv| serde_json::from_slice::<Report>(kv.value()).ok());
    Ok(reports.flat_map(|report| report.reflectors).collect())
}

pub fn describe_alarms(alarms: &[String]) -> String {
    match alarms.iter().any(|alarm| alarm.contains("NOSPACE")) {
        true => Error::NoSpace.to_string(),
        false => format!("etcd reports: {}", alarms.join("; ")),
    }
}
