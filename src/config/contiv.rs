//! Reads contiv-ksr's files and environment variables, which supply the settings that ksr's own settings leave unset.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::file::File;
use super::flags::{ContivFlags, non_empty};
use super::yaml::{self, Booleans, Period};
use crate::spelling::suggestion;

pub const DEFAULT_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

const ETCD_FIELDS: &[&str] = &[
    "endpoints",
    "insecure-transport",
    "insecure-skip-tls-verify",
    "cert-file",
    "key-file",
    "ca-file",
    "dial-timeout",
    "operation-timeout",
    "auto-compact",
    "session-ttl",
];
/// These fields have no effect. ksr always waits for etcd, reconnects at once and resyncs, and it never expands
/// environment variables in values.
const ETCD_NO_EFFECT: &[&str] =
    &["reconnect-interval", "allow-delayed-start", "resync-after-reconnect", "expand-env-variables"];
const HTTP_FIELDS: &[&str] =
    &["endpoint", "server-cert-file", "server-key-file", "client-cert-files", "client-basic-auth"];
/// These fields have no effect, because the admin port has fixed limits.
const HTTP_NO_EFFECT: &[&str] =
    &["read-timeout", "read-header-timeout", "write-timeout", "idle-timeout", "max-header-bytes"];
const HTTP_TOKEN_AUTH: &[&str] =
    &["enable-token-auth", "token-expiration", "users", "password-hash-cost", "token-signature"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct EtcdConf {
    endpoints: Vec<String>,
    insecure_transport: bool,
    insecure_skip_tls_verify: bool,
    cert_file: String,
    key_file: String,
    ca_file: String,
    dial_timeout: Nanoseconds,
    operation_timeout: Nanoseconds,
    auto_compact: Nanoseconds,
    session_ttl: u32,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct HttpConf {
    #[serde(alias = "Endpoint")]
    endpoint: String,
    server_cert_file: String,
    server_key_file: String,
    client_cert_files: Vec<PathBuf>,
    client_basic_auth: Vec<String>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

/// Go writes a duration as a number of nanoseconds, where 0 means the default. A duration with a unit is accepted too.
#[derive(Default)]
struct Nanoseconds(Option<Period>);

impl<'de> Deserialize<'de> for Nanoseconds {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(input)?;
        let value = value.as_str().and_then(|text| text.trim().parse().ok()).map_or(value, Value::Number);
        let period = match &value {
            Value::Number(number) if number.as_u64() == Some(0) => return Ok(Self(None)),
            Value::Number(number) => number.as_f64().and_then(|nanoseconds| format!("{nanoseconds:.0}ns").parse().ok()),
            other => other.as_str().and_then(|text| text.parse().ok()),
        };
        let advice = "write nanoseconds, such as 3000000000 for 3 s";
        let invalid = || D::Error::custom(format!("{value} is not a duration from 1ms to a year; {advice}"));
        period.map(|period| Self(Some(period))).ok_or_else(invalid)
    }
}

pub struct Files {
    pub etcd_path: Option<PathBuf>,
    pub http_path: Option<PathBuf>,
    kubeconfig: Option<PathBuf>,
    http_port: Option<u16>,
    etcd: EtcdConf,
    http: HttpConf,
}

impl Files {
    pub fn load(flags: &ContivFlags, warnings: &mut Vec<String>) -> Result<Self> {
        let folder = Path::new(flags.config_dir.as_deref().unwrap_or(""));
        // Like contiv-ksr, ksr looks for a file at the given path first, and then in the config folder.
        let locate = |name: &str| if Path::new(name).exists() { name.into() } else { folder.join(name) };
        let given = |flag: &Option<String>| flag.as_deref().filter(|name| !name.is_empty()).map(locate);
        let find = |flag, default| given(flag).or_else(|| Some(locate(default)).filter(|file| file.exists()));
        let etcd_path = find(&flags.etcd_config, "etcd.conf");
        let http_path = find(&flags.http_config, "http.conf");
        let etcd: EtcdConf = read(&etcd_path)?;
        let http: HttpConf = read(&http_path)?;
        if let Some(path) = &etcd_path {
            check_other_fields(path, &etcd.rest, ETCD_FIELDS, ETCD_NO_EFFECT, warnings)?;
        }
        if let Some(path) = &http_path {
            ensure!(
                http.rest.iter().all(|(name, value)| !name.eq_ignore_ascii_case("enable-token-auth") || value == false),
                "{}: enable-token-auth: ksr has no token login; use client-basic-auth or client-cert-files",
                path.display()
            );
            check_other_fields(path, &http.rest, HTTP_FIELDS, &[HTTP_NO_EFFECT, HTTP_TOKEN_AUTH].concat(), warnings)?;
        }
        Ok(Self {
            etcd_path,
            http_path,
            kubeconfig: given(&flags.kube_config).filter(|file| file != Path::new(DEFAULT_KUBECONFIG) || file.exists()),
            http_port: flags.http_port,
            etcd,
            http,
        })
    }

    pub fn fill_unset(self, file: &mut File) {
        fn fill<T>(field: &mut Option<T>, value: Option<T>) {
            *field = field.take().or(value);
        }
        let text = |text: String| Some(text).filter(|text| !text.trim().is_empty());
        let path = |name: String| text(name).map(PathBuf::from);
        let variable =
            |name| std::env::var(name).ok().and_then(text).map(|list| list.split(',').map(String::from).collect());

        fill(&mut file.kubernetes.kubeconfig, self.kubeconfig);
        let etcd = &mut file.etcd;
        let conf = self.etcd;
        fill(&mut etcd.endpoints, non_empty(conf.endpoints));
        fill(&mut etcd.endpoints, variable("ETCD_ENDPOINTS").or_else(|| variable("ETCDV3_ENDPOINTS")));
        // contiv-ksr turns on TLS only when it is given a file.
        let has_file = [&conf.ca_file, &conf.cert_file, &conf.key_file].iter().any(|name| !name.is_empty());
        if has_file && !conf.insecure_transport {
            fill(&mut etcd.insecure_skip_tls_verify, Some(conf.insecure_skip_tls_verify));
            fill(&mut etcd.ca_file, path(conf.ca_file));
            fill(&mut etcd.cert_file, path(conf.cert_file));
            fill(&mut etcd.key_file, path(conf.key_file));
        }
        fill(&mut etcd.dial_timeout, conf.dial_timeout.0);
        fill(&mut etcd.operation_timeout, conf.operation_timeout.0);
        fill(&mut etcd.auto_compact, conf.auto_compact.0);
        fill(&mut etcd.lease, (conf.session_ttl > 0).then(|| Period(Duration::from_secs(conf.session_ttl.into()))));

        let http = &mut file.http;
        let conf = self.http;
        fill(&mut http.listen, text(conf.endpoint).or(self.http_port.map(|port| format!(":{port}"))));
        fill(&mut http.cert_file, path(conf.server_cert_file));
        fill(&mut http.key_file, path(conf.server_key_file));
        fill(&mut http.client_ca_files, non_empty(conf.client_cert_files));
        fill(&mut http.basic_auth, non_empty(conf.client_basic_auth));
    }
}

fn read<T: DeserializeOwned + Default>(path: &Option<PathBuf>) -> Result<T> {
    Ok(path.as_deref().map(|path| yaml::read(path, Booleans::Yaml11)).transpose()?.unwrap_or_default())
}

fn check_other_fields(
    path: &Path,
    rest: &BTreeMap<String, Value>,
    fields: &[&str],
    no_effect: &[&str],
    warnings: &mut Vec<String>,
) -> Result<()> {
    // Go matches some of these fields by the names of its struct fields, such as ReadTimeout.
    let same = |a: &str, b: &str| a.replace('-', "").eq_ignore_ascii_case(&b.replace('-', ""));
    for name in rest.keys().filter(|name| !no_effect.iter().any(|known| same(known, name))) {
        // contiv-ksr would obey this field in any letter case. It may be a security setting, so ksr must not ignore it.
        if let Some(field) = fields.iter().find(|field| field.eq_ignore_ascii_case(name)) {
            bail!("{}: {name}: write it in lower case, as `{field}`", path.display());
        }
        let advice = suggestion(name, fields);
        warnings.push(format!("{}: the unknown field {name:?} is ignored; {advice}", path.display()));
    }
    Ok(())
}
