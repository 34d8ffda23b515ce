//! Defines the fields of ksr's own config file. `config/ksr.yaml` explains each field.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use serde::Deserialize;

use super::limits::FirewallLimits;
use super::selection::{Namespaces, ResourceChoice};
use super::yaml::{self, Booleans, Period};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct File {
    pub schemas: Option<Vec<Schema>>,
    pub cluster: Option<String>,
    pub accept_cluster_id: Option<String>,
    pub root: Option<String>,
    pub encoding: Option<Encoding>,
    pub annotations: Vec<String>,
    pub resync_period: Option<Period>,
    pub namespaces: Namespaces,
    pub resources: BTreeMap<String, ResourceChoice>,
    pub custom: Vec<CustomEntry>,
    pub addresses: Addresses,
    pub firewall: Firewall,
    pub kubernetes: Kubernetes,
    pub etcd: Etcd,
    pub gateway: Gateway,
    pub http: Http,
    pub log: Log,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Schema {
    Contiv,
    V1,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Protobuf,
    Json,
}

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct CustomEntry {
    pub name: String,
    pub resource: String,
    pub prefix: String,
    pub version: Option<String>,
    pub filter: Option<String>,
    pub entries: Option<String>,
    pub dns_domain: Option<String>,
    pub namespaces: Option<Namespaces>,
    #[serde(default)]
    pub label_selector: String,
    #[serde(default)]
    pub field_selector: String,
    #[serde(default)]
    pub adopt: bool,
    #[serde(default)]
    pub shared: bool,
    #[serde(default)]
    pub on_error: OnError,
    #[serde(default)]
    pub allow_secrets: bool,
    max_size_mib: Option<u32>,
    max_growth_mib: Option<u32>,
}

impl CustomEntry {
    pub fn max_size_mib(&self) -> usize {
        self.max_size_mib.unwrap_or(256) as usize
    }

    pub fn max_growth_mib(&self) -> usize {
        self.max_growth_mib.unwrap_or(24) as usize
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Addresses {
    pub labels: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Firewall {
    pub cluster_policies: bool,
    pub limits: FirewallLimits,
}

/// Says what happens to the keys of an object that cannot be converted.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    #[default]
    Keep,
    Delete,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Kubernetes {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub qps: Option<f64>,
    pub burst: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Etcd {
    pub endpoints: Option<Vec<String>>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
    pub dial_timeout: Option<Period>,
    pub operation_timeout: Option<Period>,
    pub lease: Option<Period>,
    pub auto_compact: Option<Period>,
    pub reclaim_space: Option<bool>,
    pub writes_per_second: Option<u32>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Gateway {
    pub listen: Option<String>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub client_ca_files: Vec<PathBuf>,
    pub writer_cert_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Http {
    pub listen: Option<String>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub client_ca_files: Option<Vec<PathBuf>>,
    pub basic_auth: Option<Vec<String>>,
    pub debug_routes: Option<bool>,
    pub stall_timeout: Option<Period>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: Option<LogLevel>,
    pub format: Option<LogFormat>,
}

impl File {
    /// Reads the file, and resolves its relative paths against the folder that holds it.
    pub fn load(path: &Path) -> Result<Self> {
        let mut file: Self = yaml::read(path, Booleans::TrueAndFalse)?;
        let etcd = &mut file.etcd;
        let http = &mut file.http;
        let gateway = &mut file.gateway;
        let single = [
            &mut file.kubernetes.kubeconfig,
            &mut etcd.ca_file,
            &mut etcd.cert_file,
            &mut etcd.key_file,
            &mut etcd.password_file,
            &mut http.cert_file,
            &mut http.key_file,
            &mut gateway.cert_file,
            &mut gateway.key_file,
            &mut gateway.writer_cert_file,
        ];
        let listed = http.client_ca_files.iter_mut().flatten().chain(&mut gateway.client_ca_files);
        for named in single.into_iter().flatten().chain(listed) {
            *named = path.parent().unwrap_or(Path::new("")).join(&named);
        }
        Ok(file)
    }
}
