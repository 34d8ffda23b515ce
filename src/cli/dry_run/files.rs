//! Reads the files of a dry run. Nothing that may be a policy is skipped in silence, because the answer would be wrong.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use crate::cli::manifest::{self, Manifest, WORKLOADS, fill_in_namespaces};
use crate::cli::output;
use crate::config::Settings;
use crate::keyspace::is_dns_name;
use crate::reflector::cluster_policy;

/// Each kind that is read, apart from the workloads, is listed with its API version.
const KINDS: [(&str, &str); 6] = [
    ("Pod", "v1"),
    ("Namespace", "v1"),
    ("Node", "v1"),
    ("Service", "v1"),
    ("NetworkPolicy", "networking.k8s.io/v1"),
    (cluster_policy::KIND, "policy.networking.k8s.io/v1beta1"),
];
const OLDER_CLUSTER_POLICY: &str = "policy.networking.k8s.io/v1alpha2";

#[derive(Args)]
pub struct Files {
    /// Answer as if this YAML or JSON file, or folder of them, had been applied; - is standard input
    #[arg(short = 'f', long = "filename", alias = "file", value_name = "FILE")]
    pub(super) changes: Vec<PathBuf>,
    /// Answer as if the objects of -f had been deleted instead
    #[arg(long, requires = "changes")]
    pub(super) delete: bool,
    /// Take the cluster from these files or folders, and use no server; each workload counts as a pod
    #[arg(long = "from", value_name = "FILES", value_delimiter = ',')]
    pub(super) base: Vec<PathBuf>,
    /// The namespace for objects in a file that have none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// With false, what the API server would refuse in a file is only a warning
    #[arg(long, default_value_t = true, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    pub(super) validate: bool,
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.base.is_empty()
    }

    /// Returns the objects of `--from` and those of `-f`.
    pub(super) fn read(&self, settings: &Settings) -> Result<[Vec<Manifest>; 2]> {
        ensure!(is_dns_name(&self.namespace), "-n: {:?} is not a namespace's name", self.namespace);
        let from_input = self.base.iter().chain(&self.changes).filter(|path| *path == Path::new("-"));
        ensure!(from_input.count() < 2, "standard input can be read only once; save one of the inputs in a file");
        Ok([self.read_paths(settings, &self.base)?, self.read_paths(settings, &self.changes)?])
    }

    fn read_paths(&self, settings: &Settings, paths: &[PathBuf]) -> Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        let mut ignored = BTreeSet::new();
        for path in paths {
            for mut manifest in manifest::read(path)? {
                if is_read(&manifest)? {
                    manifest.ensure_name(manifests.len() + 1)?;
                    manifests.push(manifest);
                } else if manifest.kind.to_lowercase().ends_with("networkpolicy") {
                    ignored.insert(format!("{} of {}", manifest.kind, manifest.api_version));
                }
            }
        }
        ignored.iter().for_each(|kind| output::note(&format!("warning: ksr ignores each {kind}")));
        fill_in_namespaces(settings, &mut manifests, Some(&self.namespace));
        Ok(manifests)
    }
}

/// Fails for an object that means one of the kinds, and that an API server would not find.
fn is_read(manifest: &Manifest) -> Result<bool> {
    let mut kinds = KINDS.into_iter().chain(WORKLOADS.map(|(kind, api_version, _)| (kind, api_version)));
    let Some((kind, api_version)) = kinds.find(|(kind, _)| kind.eq_ignore_ascii_case(&manifest.kind)) else {
        return Ok(false);
    };
    let group = manifest.api_version.split_once('/').map_or("", |(group, _)| group);
    // Other projects have kinds of the same names.
    if group.contains('.') && !group.ends_with(".k8s.io") {
        return Ok(false);
    }
    let is_older = kind == cluster_policy::KIND && manifest.api_version == OLDER_CLUSTER_POLICY;
    let is_known = manifest.kind == kind && (manifest.api_version == api_version || is_older);
    ensure!(is_known, "{}: apiVersion and kind: write {api_version} and {kind}", manifest.origin);
    Ok(true)
}
