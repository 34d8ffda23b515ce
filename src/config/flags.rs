//! Defines the flags and environment variables that every command takes.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, Command, ValueEnum};

use super::file::{Encoding, File, LogFormat, LogLevel, Schema};
use super::yaml::Period;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// ksr's YAML file; flags and KSR_* variables override it
    #[arg(long, global = true, env = "KSR_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The layout to write, contiv or v1; give it twice for both [default: contiv]
    #[arg(long, global = true, env = "KSR_SCHEMA", value_delimiter = ',', value_parser = list_item::<Schema>)]
    schema: Vec<Option<Schema>>,
    /// This cluster's name in v1 keys [default: default]
    #[arg(long, global = true, env = "KSR_CLUSTER", value_name = "NAME")]
    cluster: Option<String>,
    /// Let a rebuilt cluster, with this uid of kube-system, replace the keys of the cluster that etcd records
    #[arg(long, global = true, env = "KSR_ACCEPT_CLUSTER_ID", value_name = "UID")]
    accept_cluster_id: Option<String>,
    /// Where v1 keys start [default: /ksr]
    #[arg(long, global = true, env = "KSR_ROOT", value_name = "PATH")]
    root: Option<String>,
    /// The encoding of v1 values [default: protobuf]
    #[arg(long, global = true, env = "KSR_ENCODING", ignore_case = true)]
    encoding: Option<Encoding>,
    /// Turn on exactly these built-in reflectors, such as pods,services
    #[arg(long, global = true, env = "KSR_RESOURCES", value_delimiter = ',', value_name = "LIST")]
    resources: Option<Vec<String>>,
    /// How often to compare with a fresh read of etcd [default: 5m]
    #[arg(long, global = true, env = "KSR_RESYNC_PERIOD", value_name = "DURATION")]
    resync_period: Option<Period>,

    /// The cluster's kubeconfig [default: KUBECONFIG, the pod's service account, ~/.kube/config]
    #[arg(long, global = true, env = "KSR_KUBECONFIG", hide_env_values = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, env = "KSR_CONTEXT", value_name = "NAME")]
    context: Option<String>,
    /// Requests per second toward the API server [default: 50, or more for over 500 watches]
    #[arg(long, global = true, env = "KSR_KUBE_QPS", value_name = "RATE")]
    kube_qps: Option<f64>,
    /// The size of a burst of requests to the API server [default: 100, or 3 for each watch if that is more]
    #[arg(long, global = true, env = "KSR_KUBE_BURST", value_name = "COUNT")]
    kube_burst: Option<u32>,

    /// etcd's members, separated by commas [default: 127.0.0.1:2379]
    #[arg(long, global = true, env = "KSR_ETCD_ENDPOINTS", hide_env_values = true)]
    #[arg(value_delimiter = ',', value_name = "LIST")]
    etcd_endpoints: Option<Vec<String>>,
    /// The authority that signed etcd's certificate; turns on TLS
    #[arg(long, global = true, env = "KSR_ETCD_CA_FILE", value_name = "FILE")]
    etcd_ca_file: Option<PathBuf>,
    /// A client certificate for etcd
    #[arg(long, global = true, env = "KSR_ETCD_CERT_FILE", value_name = "FILE")]
    etcd_cert_file: Option<PathBuf>,
    /// The key of the etcd client certificate
    #[arg(long, global = true, env = "KSR_ETCD_KEY_FILE", hide_env_values = true, value_name = "FILE")]
    etcd_key_file: Option<PathBuf>,
    /// The etcd user; the password comes from KSR_ETCD_PASSWORD or --etcd-password-file
    #[arg(long, global = true, env = "KSR_ETCD_USER", hide_env_values = true, value_name = "NAME")]
    etcd_user: Option<String>,
    /// A file that holds the etcd user's password
    #[arg(long, global = true, env = "KSR_ETCD_PASSWORD_FILE", hide_env_values = true, value_name = "FILE")]
    etcd_password_file: Option<PathBuf>,
    /// Keys written per second; 0 for no limit [default: 0]
    #[arg(long, global = true, env = "KSR_ETCD_WRITES_PER_SECOND", value_name = "RATE")]
    etcd_writes_per_second: Option<u32>,

    /// The address of the admin port [default: :9191, which is all addresses]
    #[arg(long, global = true, env = "KSR_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Serve /debug/: CPU profile, forced resync, change of log level
    #[arg(long, global = true, env = "KSR_DEBUG_ROUTES", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    debug_routes: Option<bool>,
    /// The least severe messages to log [default: info]
    #[arg(long, global = true, env = "KSR_LOG_LEVEL", ignore_case = true, value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// The form of log lines [default: text]
    #[arg(long, global = true, env = "KSR_LOG_FORMAT", ignore_case = true, value_name = "FORMAT")]
    log_format: Option<LogFormat>,

    #[command(flatten)]
    pub contiv: ContivFlags,
}

/// The paths are strings, because contiv-ksr treats an empty value as unset.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "contiv-ksr's flags (one dash or two)", about = None, long_about = None)]
pub struct ContivFlags {
    /// contiv-ksr's etcd file [default: etcd.conf]
    #[arg(long, global = true, env = "ETCD_CONFIG", value_name = "FILE")]
    pub etcd_config: Option<String>,
    /// contiv-ksr's HTTP file [default: http.conf]
    #[arg(long, global = true, env = "HTTP_CONFIG", value_name = "FILE")]
    pub http_config: Option<String>,
    /// Like --kubeconfig
    #[arg(long, global = true, env = "KUBE_CONFIG", hide_env_values = true, value_name = "FILE")]
    pub kube_config: Option<String>,
    /// The folder in which to look for the three files above [default: .]
    #[arg(long, global = true, env = "CONFIG_DIR", value_name = "FOLDER")]
    pub config_dir: Option<String>,
    /// The admin port, on all addresses, unless a file names an address
    #[arg(long, global = true, value_name = "PORT")]
    pub http_port: Option<u16>,
    /// Accepted and ignored
    #[arg(long, global = true, env = "MICROSERVICE_LABEL", value_name = "LABEL")]
    microservice_label: Option<String>,
}

const CONTIV_FLAGS: [&str; 6] =
    ["etcd-config", "http-config", "kube-config", "config-dir", "http-port", "microservice-label"];

/// Adds a second dash to contiv-ksr's flags, because Go programs also accept a long flag with one dash.
pub fn with_double_dashes(args: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    args.map(|arg| {
        let flag = arg.to_str().and_then(|arg| arg.strip_prefix('-')?.split('=').next());
        let needs_dash = flag.is_some_and(|flag| CONTIV_FLAGS.contains(&flag));
        if needs_dash { [OsString::from("-"), arg].into_iter().collect() } else { arg }
    })
}

/// Makes `command` treat an empty environment variable as unset.
pub fn without_empty_variables(command: Command) -> Command {
    command.mut_args(|arg| {
        let value = arg.get_env().and_then(std::env::var_os);
        if value.is_some_and(|value| value.to_string_lossy().trim().is_empty()) { arg.env(None) } else { arg }
    })
}

/// Parses one item of a list. Returns `None` for the empty item that an extra comma leaves.
fn list_item<T: ValueEnum>(text: &str) -> Result<Option<T>, String> {
    let known = || T::value_variants().iter().filter_map(|each| Some(each.to_possible_value()?.get_name().to_owned()));
    let item = Some(text.trim()).filter(|text| !text.is_empty()).map(|text| T::from_str(text, true));
    item.transpose().map_err(|_| format!("write {}", Vec::from_iter(known()).join(" or ")))
}

pub fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    Some(list).filter(|list| !list.is_empty())
}

impl Flags {
    /// Returns the reflectors that `--resources` names, or `None` if it names none.
    pub(super) fn only_resources(&self) -> Option<Vec<String>> {
        let names = self.resources.iter().flatten().map(|name| name.trim().to_lowercase());
        non_empty(names.filter(|name| !name.is_empty()).collect())
    }

    pub(super) fn override_file(self, file: &mut File) {
        fn set<T>(field: &mut Option<T>, flag: Option<T>) {
            *field = flag.or(field.take());
        }
        let schemas = Vec::from_iter(self.schema.into_iter().flatten());
        set(&mut file.schemas, non_empty(schemas));
        let text = |flag: Option<String>| flag.filter(|text| !text.is_empty());
        set(&mut file.cluster, self.cluster);
        set(&mut file.accept_cluster_id, self.accept_cluster_id);
        set(&mut file.root, self.root);
        set(&mut file.encoding, self.encoding);
        set(&mut file.resync_period, self.resync_period);
        set(&mut file.kubernetes.kubeconfig, self.kubeconfig);
        set(&mut file.kubernetes.context, text(self.context));
        set(&mut file.kubernetes.qps, self.kube_qps);
        set(&mut file.kubernetes.burst, self.kube_burst);
        set(&mut file.etcd.endpoints, self.etcd_endpoints);
        set(&mut file.etcd.ca_file, self.etcd_ca_file);
        set(&mut file.etcd.cert_file, self.etcd_cert_file);
        set(&mut file.etcd.key_file, self.etcd_key_file);
        set(&mut file.etcd.user, text(self.etcd_user));
        set(&mut file.etcd.writes_per_second, self.etcd_writes_per_second);
        set(&mut file.http.listen, text(self.listen));
        set(&mut file.http.debug_routes, self.debug_routes);
        set(&mut file.log.level, self.log_level);
        set(&mut file.log.format, self.log_format);
        // The password has no flag, because anyone on the machine can read a command line.
        let password = std::env::var("KSR_ETCD_PASSWORD").ok().filter(|_| self.etcd_password_file.is_none());
        let has_another = file.etcd.password.is_some() || file.etcd.password_file.is_some();
        let password = password.filter(|password| !password.is_empty() || !has_another);
        if password.is_some() || self.etcd_password_file.is_some() {
            file.etcd.password = password;
            file.etcd.password_file = self.etcd_password_file;
        }
    }
}
