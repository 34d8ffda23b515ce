//! Finds the cluster and its credentials.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::credentials::Credentials;
use crate::text::{check_is_path, error_chain};

const PLUGIN_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Cluster {
    pub kubeconfig: Option<PathBuf>,
    /// Tried when nothing else names a cluster.
    pub last_resort: PathBuf,
    pub context: Option<String>,
    /// `None` for a default that grows with the number of inputs.
    pub requests_per_second: Option<f64>,
    pub burst: Option<u32>,
}

impl Cluster {
    /// Reads the files anew, so that replaced credentials take effect.
    pub(super) async fn credentials(&self) -> Result<Credentials, String> {
        // Fails only if one is installed already.
        let _ = std::sync::Arc::unwrap_or_clone(crate::tls::provider()).install_default();
        let (origin, config) = match self.files()? {
            Some(files) => {
                let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
                (format!("kubeconfig {}", names.join(", ")), self.read(&files).await)
            }
            None => ("the pod's service account".to_owned(), Config::incluster().map_err(|error| describe(&error))),
        };
        let failed = |why| format!("cannot use {origin}: {why}. Mend it, or name another file with --kubeconfig");
        let config = config.map_err(failed)?;
        // It runs credential plugins and waits for them, which must not stop the lease from being renewed.
        let build = spawn_blocking(move || Credentials::new(&config).map_err(|error| describe(&*error)));
        match timeout(PLUGIN_PATIENCE, build).await {
            Ok(Ok(credentials)) => credentials.map_err(failed),
            _ => Err(failed("the credential plugin gave no answer; run kubectl to see why".to_owned())),
        }
    }

    /// `None` means the pod's service account.
    fn files(&self) -> Result<Option<Vec<PathBuf>>, String> {
        if let Some(file) = &self.kubeconfig {
            check_is_path("kubeconfig", file)?;
            return Ok(Some(vec![file.clone()]));
        }
        if let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            check_is_path("KUBECONFIG", Path::new(&list))?;
            // Like kubectl, pass over the ones that are missing, unless all are.
            let (found, missing): (Vec<_>, Vec<_>) = std::env::split_paths(&list).partition(|file| file.exists());
            return Ok(Some(if found.is_empty() { missing } else { found }));
        }
        if self.context.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            return Ok(None);
        }
        let home = std::env::home_dir().map(|home| home.join(".kube/config"));
        match home.into_iter().chain([self.last_resort.clone()]).find(|file| Path::exists(file)) {
            Some(file) => Ok(Some(vec![file])),
            None => Err("no cluster is named: pass --kubeconfig, set KUBECONFIG, create ~/.kube/config, \
                         or run ksr in a pod with a service account"
                .to_owned()),
        }
    }

    async fn read(&self, files: &[PathBuf]) -> Result<Config, String> {
        let mut merged = Kubeconfig::default();
        for file in files {
            merged =
                Kubeconfig::read_from(file).and_then(|next| merged.merge(next)).map_err(|error| describe(&error))?;
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let contexts: Vec<_> = merged.contexts.iter().map(|context| context.name.clone()).collect();
        if let Some(context) = self.context.as_ref().filter(|context| !contexts.contains(context)) {
            return Err(format!("it has no context {context:?}; choose one of {contexts:?} with --context"));
        }
        Config::from_custom_kubeconfig(merged, &options).await.map_err(|error| describe(&error))
    }
}

/// Leaves out what can hold credentials: a parser's quotation of the file, and a plugin's command and output.
pub(super) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let text = error_chain(error);
    let line = text.lines().next().unwrap_or_default();
    match line.split_once("auth exec command") {
        Some((before, _)) => format!("{before}the credential plugin failed; run kubectl to see why"),
        None => line.to_owned(),
    }
}
