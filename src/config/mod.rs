//! Gathers the settings. In order of precedence, they come from flags, `KSR_*` variables, ksr's own file, contiv-ksr's
//! files and variables, and the defaults.

mod contiv;
mod etcd;
mod file;
mod flags;
mod gateway;
mod http;
mod limits;
mod selection;
mod yaml;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
pub use file::{CustomEntry, Encoding, LogFormat, LogLevel, OnError, Schema};
pub use flags::{Flags, with_double_dashes, without_empty_variables};
pub use gateway::Gateway;
pub use http::Http;
pub use limits::FirewallLimits;
pub use selection::{Namespaces, ResourceChoice};
pub use yaml::{read_at_most, unreadable, value_at};

use crate::etcd::Etcd;
use crate::keyspace::{ClusterPrefix, DEFAULT_CLUSTER, DEFAULT_ROOT};
use crate::source::Cluster;

/// Every agent keeps these labels for every address.
const MAX_ADDRESS_LABELS: usize = 64;

pub struct Settings {
    origin: String,
    /// The caller logs these warnings once logging is set up.
    pub warnings: Vec<String>,

    pub schemas: Vec<Schema>,
    pub root: String,
    /// The prefix has the form `<root>/v1/<cluster>/`.
    pub cluster_prefix: ClusterPrefix,
    /// A rebuilt cluster with this identity may replace the cluster that etcd records.
    pub accepted_cluster: Option<String>,
    pub encoding: Encoding,
    pub annotations: Vec<String>,
    pub namespaces: Namespaces,
    pub resources: BTreeMap<String, ResourceChoice>,
    /// If `--resources` is given, exactly these built-in reflectors are on.
    pub only_resources: Option<Vec<String>>,
    pub custom: Vec<CustomEntry>,
    pub address_labels: Vec<String>,
    pub firewall_limits: FirewallLimits,
    pub cluster_policies: bool,

    pub kubernetes: Cluster,
    pub etcd: Etcd,
    pub lease: Duration,
    pub auto_compact: Option<Duration>,
    pub reclaims_space: bool,
    pub writes_per_second: Option<NonZeroU32>,
    pub resync_period: Duration,

    pub gateway: Option<Gateway>,
    pub http: Http,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
}

impl Settings {
    pub fn load(flags: Flags) -> Result<Self> {
        let mut warnings = Vec::new();
        let contiv = contiv::Files::load(&flags.contiv, &mut warnings)?;
        let mut file = flags.config.as_deref().map(file::File::load).transpose()?.unwrap_or_default();
        // An error names the files that the invalid value may have come from.
        let origins = |contiv: &Option<PathBuf>| {
            let files: Vec<_> = flags.config.iter().chain(contiv).map(|file| file.display().to_string()).collect();
            if files.is_empty() { "settings".to_owned() } else { files.join(" or ") }
        };
        let origin = origins(&None);
        let etcd_origin = origins(&contiv.etcd_path);
        let http_origin = origins(&contiv.http_path);
        let only_resources = flags.only_resources();
        flags.override_file(&mut file);
        contiv.fill_unset(&mut file);

        let root = file.root.unwrap_or_else(|| DEFAULT_ROOT.to_owned());
        let cluster = file.cluster.as_deref().unwrap_or(DEFAULT_CLUSTER);
        let mut schemas = file.schemas.unwrap_or_else(|| vec![Schema::Contiv]);
        schemas.sort_unstable();
        schemas.dedup();
        Ok(Self {
            warnings,
            schemas,
            cluster_prefix: ClusterPrefix::v1(&root, cluster).map_err(|why| anyhow!("{origin}: {why}"))?,
            root,
            accepted_cluster: file.accept_cluster_id.map(|id| id.trim().to_owned()),
            encoding: file.encoding.unwrap_or(Encoding::Protobuf),
            annotations: file.annotations,
            namespaces: file.namespaces,
            resources: file.resources,
            only_resources,
            custom: file.custom,
            address_labels: address_labels(file.addresses).with_context(|| origin.clone())?,
            firewall_limits: file.firewall.limits,
            cluster_policies: file.firewall.cluster_policies,
            kubernetes: kubernetes(file.kubernetes).with_context(|| origin.clone())?,
            lease: etcd::lease(&file.etcd).with_context(|| etcd_origin.clone())?,
            auto_compact: file.etcd.auto_compact.map(|period| period.0),
            reclaims_space: file.etcd.reclaim_space.unwrap_or(false),
            writes_per_second: file.etcd.writes_per_second.and_then(NonZeroU32::new),
            etcd: etcd::connection(file.etcd).context(etcd_origin)?,
            resync_period: file.resync_period.map_or(Duration::from_secs(300), |period| period.0),
            gateway: Gateway::new(file.gateway).with_context(|| origin.clone())?,
            http: Http::new(file.http).context(http_origin)?,
            log_level: file.log.level.unwrap_or(LogLevel::Info),
            log_format: file.log.format.unwrap_or(LogFormat::Text),
            origin,
        })
    }

    /// Returns the name of the config file for use in an error, or "settings" if there is no file.
    pub fn origin(&self) -> String {
        self.origin.clone()
    }
}

fn address_labels(section: file::Addresses) -> Result<Vec<String>> {
    ensure!(section.labels.len() <= MAX_ADDRESS_LABELS, "addresses.labels: give at most {MAX_ADDRESS_LABELS}");
    for key in &section.labels {
        let is_key = key.ends_with(|last: char| last.is_ascii_alphanumeric())
            && key.chars().all(|char| char.is_ascii_alphanumeric() || "-_./".contains(char));
        ensure!(
            is_key,
            "addresses.labels: {key:?} is not a label's key; list each in full, without patterns or values"
        );
    }
    Ok(section.labels)
}

fn kubernetes(section: file::Kubernetes) -> Result<Cluster> {
    let file::Kubernetes { kubeconfig, context, qps, burst } = section;
    ensure!(qps.is_none_or(|rate| (0.1..=1e6).contains(&rate)), "kubernetes.qps: give a rate from 0.1 to 1000000");
    ensure!(burst != Some(0), "kubernetes.burst: give 1 or more");
    let last_resort = contiv::DEFAULT_KUBECONFIG.into();
    Ok(Cluster { kubeconfig, last_resort, context, requests_per_second: qps, burst })
}
