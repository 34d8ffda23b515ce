use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use crate::{ApiServer, Etcd, Kube, Launch, Store};

/// Where each schema's keys start, with default settings.
pub const CONTIV: &str = "/vnf-agent/contiv-ksr/";
pub const V1: &str = "/ksr/v1/default/";

/// A cluster, the etcd that it is reflected into, and the ksr to do it with.
pub struct World {
    pub api: ApiServer,
    pub kube: Kube,
    pub etcd: Etcd,
    /// It reconnects by itself when `etcd` is started again.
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

    /// ksr, pointed at both servers by `KSR_KUBECONFIG` and `KSR_ETCD_ENDPOINTS`, as the cluster's administrator.
    pub fn ksr(&self) -> Launch {
        launch(&self.program, &self.api, &self.etcd)
    }
}

/// A namespace of its own in an API server that tests share, and an etcd of its own. Starting an
/// API server is most of a test's cost, so prefer this where namespaced objects are enough.
pub struct Tenant {
    pub api: Arc<ApiServer>,
    pub kube: Kube,
    pub namespace: String,
    pub etcd: Etcd,
    /// It reconnects by itself when `etcd` is started again.
    pub store: Store,
    program: PathBuf,
}

impl Tenant {
    pub async fn start(program: &str) -> Self {
        Self::with_etcd(program, Etcd::started(&[])).await
    }

    pub async fn with_etcd(program: &str, etcd: impl Future<Output = Etcd>) -> Self {
        // Weak, so that the server stops when its last tenant ends.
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
        let (kube, namespace) = (api.new_client(), format!("tenant-{:x}", fastrand::u32(..)));
        kube.create(&crate::objects::namespace(&namespace)).await;
        Self { api, kube, namespace, store: etcd.store().await, etcd, program: program.into() }
    }

    /// As [`World::ksr`], for this namespace only.
    pub fn ksr(&self) -> Launch {
        self.ksr_with("")
    }

    /// With more lines in its configuration file.
    pub fn ksr_with(&self, yaml: &str) -> Launch {
        launch(&self.program, &self.api, &self.etcd)
            .config(&format!("namespaces: {{include: [{}]}}\n{yaml}", self.namespace))
    }
}

fn launch(program: &Path, api: &ApiServer, etcd: &Etcd) -> Launch {
    Launch::new(program).env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", etcd.endpoint())
}
