//! `ksr whois` shows who has an address, or adds a name after each address in a stream of lines.

mod filter;
mod scan;

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::answer::Answer;
use super::output::{self, Output, Table};
use super::stored_addresses::StoredAddresses;
use crate::config::Settings;
use crate::keyspace::{ADDRESSES, object_id};
use crate::messages::v1::Address;
use crate::messages::v1::address::Kind;

const HEADINGS: [&str; 7] = ["ADDRESS", "KIND", "NAME", "WORKLOAD", "NODE", "ZONE", "SINCE"];

#[derive(Args)]
pub struct Request {
    /// Without any, it copies standard input, and adds a name after each address that it knows
    #[arg(value_name = "ADDRESS", value_parser = scan::parse)]
    addresses: Vec<IpAddr>,
    #[command(flatten)]
    output: Output,
}

pub async fn whois(settings: &Settings, request: Request) -> Result<Answer> {
    let is_filter = request.addresses.is_empty();
    ensure!(!is_filter || !request.output.is_json(), "-o json: give the addresses as arguments");
    let connection = settings.etcd.connect(&settings.cluster_prefix.objects(ADDRESSES)).await?;
    let index = StoredAddresses::open(settings, &connection).await?;
    if is_filter {
        return filter::add_names(settings).await.map(|()| Answer::Yes);
    }
    if !index.is_current {
        output::note("warning: the addresses may be out of date, because no reflector is keeping them current");
    }
    let mut found = Vec::new();
    for address in request.addresses {
        found.push((address, index.get(address).await?));
    }
    if request.output.is_json() {
        output::json(&json!({"current": index.is_current, "addresses": Vec::from_iter(found.iter().map(to_json))}))?;
    } else {
        Table::default().print(&HEADINGS, found.iter().map(row))?;
    }
    Ok(found.iter().all(|(_, value)| value.as_ref().is_some_and(|value| value.kind() != Kind::Contested)).into())
}

fn since(value: &Address) -> Option<String> {
    let seconds = u32::try_from(value.since_unix).ok().filter(|seconds| *seconds > 0)?;
    Some(humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.into())).to_string())
}

fn to_json((address, value): &(IpAddr, Option<Address>)) -> Value {
    let Some(value) = value else { return json!({"address": address, "kind": null}) };
    json!({
        "address": address,
        "kind": value.kind().short_name(),
        "namespace": value.namespace,
        "name": value.name,
        "uid": value.uid,
        "node": value.node,
        "zone": value.zone,
        "workload_kind": value.workload_kind,
        "workload_name": value.workload_name,
        "service_account": value.service_account,
        "labels": value.labels,
        "since": since(value),
        "since_is_exact": value.since_is_exact,
        "external": value.external,
        "claimants": value.claimants,
    })
}

fn row((address, value): &(IpAddr, Option<Address>)) -> Vec<String> {
    let Some(value) = value else { return vec![address.to_string(), "nobody".to_owned()] };
    let kind = value.kind().short_name().to_owned() + if value.external { " (external)" } else { "" };
    let name =
        if value.claimants.is_empty() { object_id(&value.namespace, &value.name) } else { value.claimants.join(",") };
    let workload = object_id(&value.workload_kind, &value.workload_name);
    let since = since(value).map(|time| if value.since_is_exact { time } else { time + " or later" });
    vec![address.to_string(), kind, name, workload, value.node.clone(), value.zone.clone(), since.unwrap_or_default()]
}
