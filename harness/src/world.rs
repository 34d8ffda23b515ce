//! Starts the servers that a test needs: a whole cluster, or a namespace in a shared cluster.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use crate::{ApiServer, Etcd, Kube, Launch, Store};

/// Each schema's keys start with these prefixes, with default settings.
pub const CONTIV: &str = "/vnf-agent/contiv-ksr/";
pub const V1: &str = "/ksr/v1/default/";

/// This holds a cluster, the etcd that the cluster is reflected into, and the path of the ksr program.
pub struct World {
    pub api: ApiServer,
    pub kube: Kube,
    pub etcd: Etcd,
    /// The client reconnects by itself when `etcd` is restarted.
    pub store: Store,
    program: PathBuf,
}

impl World {
    /// `program` is `env!("CARGO_BIN_EXE_ksr")`.
    pub async fn start(program: &str) -> Self {
        Self::with_etcd(program, Etcd::started(&[])).await
    }

    pub async fn with_etcd(program: &str, etcd: impl Future<Output = Etcd>) -> Self {
        let (api, etcd) = tokio::join!(ApiServer::started(), etcd);
        Self { kube: api.admin.clone(), api, store: etcd.store().await, etcd, program: program.into() }
    }

    /// Returns a command line that points ksr at both servers, through `KSR_KUBECONFIG` and `KSR_ETCD_ENDPOINTS`. ksr
    /// runs as the cluster's administrator.
    pub fn ksr(&self) -> Launch {
        launch(&self.program, &self.api, &self.etcd)
    }
}

/// A tenant has its own namespace in an API server that tests share, and its own etcd. Starting an API server is most
/// of a test's cost, so prefer a tenant where namespaced objects are enough.
pub struct Tenant {
    pub api: Arc<ApiServer>,
    pub kube: Kube,
    pub namespace: String,
    pub etcd: Etcd,
    /// The client reconnects by itself when `etcd` is restarted.
    pub store: Store,
    program: PathBuf,
}

impl Tenant {
    pub async fn start(program: &str) -> Self {
        Self::with_etcd(program, Etcd::started(&[])).await
    }

    pub async fn with_etcd(program: &str, etcd: impl Future<Output = Etcd>) -> Self {
        // The reference is weak, so that the server stops when its last tenant is dropped.
        static SHARED: Mutex<Weak<ApiServer>> = Mutex::const_new(Weak::new());
        let shared = async {
            let mut shared = SHARED.lock().await;
            let api = match shared.upgrade() {
                Some(api) => api,
                None => Arc::new(ApiServer::started().await),
            };
            *shared = Arc::downgrade(&api);
            api
        };
        let (api, etcd) = tokio::join!(shared, etcd);
        let kube = api.new_client();
        let namespace = format!("tenant-{:x}", fastrand::u32(..));
        kube.create(&crate::objects::namespace(&namespace)).await;
        Self { api, kube, namespace, store: etcd.store().await, etcd, program: program.into() }
    }

    /// Works like [`World::ksr`], but ksr reflects only this namespace.
    pub fn ksr(&self) -> Launch {
        self.ksr_with("")
    }

    /// Works like [`Self::ksr`], and adds `yaml` to the configuration file.
    pub fn ksr_with(&self, yaml: &str) -> Launch {
        launch(&self.program, &self.api, &self.etcd)
            .config(&format!("namespaces: {{include: [{}]}}\n{yaml}", self.namespace))
    }
}

fn launch(program: &Path, api: &ApiServer, etcd: &Etcd) -> Launch {
    Launch::new(program).env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint())
}
