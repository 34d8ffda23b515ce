//! Finds the pods that one end of a connection stands for.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;

use crate::cli::store::complete_revision;
use crate::cli::stored_addresses::StoredAddresses;
use crate::config::Settings;
use crate::etcd::Connection;
use crate::keyspace::firewall::{FOLDER, NODES};
use crate::messages::decode;
use crate::messages::v1::FirewallEntry;
use crate::messages::v1::firewall_entry::{Entry, Pod};

#[derive(Clone)]
pub enum End {
    Pod(String),
    Address(IpAddr),
}

/// `MatchingPods` holds the firewall's pod entries that match one end.
#[derive(Default)]
pub struct MatchingPods {
    pub pods: Vec<Pod>,
    pub unconfirmed: Vec<String>,
}

impl MatchingPods {
    pub fn offer(&mut self, end: &End, pod: &Pod) {
        match end {
            End::Pod(name) if pod.name == *name => self.pods.push(pod.clone()),
            End::Address(address) if pod.ip_addrs().any(|each| each == *address) => self.pods.push(pod.clone()),
            End::Address(address) if pod.unconfirmed_ips.contains(&address.to_string()) => {
                self.unconfirmed.push(pod.name.clone());
            }
            _ => {}
        }
    }
}

/// Finds the pods that match each end. The firewall's keys are grouped by node, so this scans all of them, unless the
/// index says which nodes have both ends.
pub async fn find_pods(
    settings: &Settings,
    connection: &Connection,
    index: Option<&StoredAddresses<'_>>,
    ends: [&End; 2],
) -> Result<[MatchingPods; 2]> {
    let revision = complete_revision(settings, connection, FOLDER).await?;
    let all_nodes = settings.cluster_prefix.objects(FOLDER) + NODES;
    if let (Some(index), [End::Address(from), End::Address(to)]) = (index, ends)
        && let (Some(from), Some(to)) = (index.get(*from).await?, index.get(*to).await?)
    {
        let prefixes = BTreeSet::from([from, to].map(|owner| format!("{all_nodes}{}/", owner.node)));
        let found = scan(connection, prefixes, revision, ends).await?;
        if found.iter().all(|found| !found.pods.is_empty()) {
            return Ok(found);
        }
    }
    scan(connection, [all_nodes], revision, ends).await
}

async fn scan(
    connection: &Connection,
    prefixes: impl IntoIterator<Item = String>,
    revision: i64,
    ends: [&End; 2],
) -> Result<[MatchingPods; 2]> {
    let mut found = [MatchingPods::default(), MatchingPods::default()];
    for prefix in prefixes {
        let mut pages = connection.pages(&prefix, revision);
        while let Some(page) = pages.next().await? {
            for entry in page.iter().filter_map(|kv| decode::<FirewallEntry>(kv.value()).ok()?.entry) {
                let Entry::Pod(pod) = entry else { continue };
                ends.iter().zip(&mut found).for_each(|(end, found)| found.offer(end, &pod));
            }
        }
    }
    Ok(found)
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
