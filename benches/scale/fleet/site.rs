//! Runs the servers that agents read from: a leader, a standby, their etcd, and optionally etcd's gRPC proxy.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::ValueEnum;
use harness::{GrpcProxy, Ksr, Process, V1};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::firewall;
use crate::outcome::Outcome;
use crate::target::Target;
use crate::trial::Program;
use crate::wait::{bounded, while_running};

const FIREWALL: [&str; 1] = ["firewall"];
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Route {
    Direct,
    /// Through etcd's gRPC proxy
    Proxy,
}

pub struct Site {
    pub leader: Ksr,
    pub standby: Ksr,
    pub proxy: Option<GrpcProxy>,
    pub target: Target,
}

impl Site {
    pub async fn start(cluster: &Cluster, ksr: &Program, route: Route) -> Outcome<Self> {
        let (leader, target, _) = firewall::sync(ksr, &cluster.api, &FIREWALL).await?;
        let standby = start_standby(cluster, ksr, &target).await?;
        let proxy = if route == Route::Proxy { Some(GrpcProxy::to(&target.etcd).await) } else { None };
        Ok(Self { leader, standby, proxy, target })
    }

    /// Returns the endpoint that the agents connect to.
    pub fn endpoint(&self) -> String {
        self.proxy.as_ref().map_or_else(|| self.target.etcd.endpoint(), GrpcProxy::endpoint)
    }

    /// Returns the server processes that agents on informers would not need, with etcd first.
    pub fn processes(&self) -> Vec<&Process> {
        let mut all = vec![self.target.etcd.process(), &*self.leader, &*self.standby];
        all.extend(self.proxy.as_ref().map(|proxy| &proxy.process));
        all
    }

    /// Returns the leases of the leader and the standby.
    pub async fn leases(&self) -> Outcome<BTreeSet<i64>> {
        let read = async {
            let keys = self.target.etcd.store().await.all(&format!("{V1}election/")).await;
            Ok(keys.values().map(|key| key.lease()).collect())
        };
        bounded(read).await
    }
}

pub async fn start_standby(cluster: &Cluster, ksr: &Program, target: &Target) -> Outcome<Ksr> {
    let standby = firewall::spawn(ksr, &cluster.api, target, &FIREWALL);
    let ready = async {
        while standby.get("/readyz").await.0 != 200 {
            sleep(POLL).await;
        }
        Ok(())
    };
    while_running(&standby, ready).await?;
    Ok(standby)
}
