//! Finds the cluster and its credentials.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::config::Config;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::credentials::Credentials;
use super::kubeconfig::{self, describe};
use crate::text::check_is_path;

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Cluster {
    pub kubeconfig: Option<PathBuf>,
    /// This kubeconfig is tried when nothing else names a cluster.
    pub last_resort: PathBuf,
    pub context: Option<String>,
    /// `None` selects a default that grows with the number of inputs.
    pub requests_per_second: Option<f64>,
    pub burst: Option<u32>,
}

impl Cluster {
    /// Reads the files again on each call, so that replaced credentials take effect.
    pub(super) async fn credentials(&self) -> Result<Credentials, String> {
        let files = self.files()?;
        let origin = files.as_ref().map_or("the pod's service account".to_owned(), |files| {
            let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
            format!("kubeconfig {}", names.join(", "))
        });
        let load = self.load(files).await;
        load.map_err(|why| format!("cannot use {origin}: {why}. Fix it, or name another file with --kubeconfig"))
    }

    async fn load(&self, files: Option<Vec<PathBuf>>) -> Result<Credentials, String> {
        let (config, proxy) = match files {
            Some(files) => kubeconfig::read(&files, self.context.as_ref()).await?,
            // In a pod, ksr uses no proxy, because a proxy that is set for all pods can seldom reach the cluster's own
            // address.
            None => (Config::incluster().map_err(|error| describe(&error))?, None),
        };
        // `Credentials::new` blocks while credential plugins run, and that must not stop the etcd lease from being
        // renewed.
        let build = spawn_blocking(move || Credentials::new(config, proxy).map_err(|error| describe(&*error)));
        match timeout(PLUGIN_TIMEOUT, build).await {
            Ok(Ok(credentials)) => credentials,
            _ => Err("the credential plugin gave no usable answer; run kubectl to see why".to_owned()),
        }
    }

    /// Returns the kubeconfig files to read, or `None` to use the pod's service account.
    fn files(&self) -> Result<Option<Vec<PathBuf>>, String> {
        if let Some(file) = &self.kubeconfig {
            check_is_path("kubeconfig", file)?;
            return Ok(Some(vec![file.clone()]));
        }
        let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
        check_is_path("KUBECONFIG", Path::new(&list))?;
        let listed: Vec<_> = std::env::split_paths(&list).filter(|file| file != Path::new("")).collect();
        if !listed.is_empty() {
            // Like kubectl, ksr skips the files that are missing, unless all of them are missing.
            let (found, missing): (Vec<_>, Vec<_>) = listed.into_iter().partition(|file| file.exists());
            return Ok(Some(if found.is_empty() { missing } else { found }));
        }
        if self.context.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|host| !host.is_empty()) {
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
}
