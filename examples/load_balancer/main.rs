//! This load balancer forwards TCP to one port of a service, in the first cluster that has a ready back end.
//! `docs/production-agents.md` describes its environment variables.

use std::os::fd::AsFd;
use std::time::Duration;

use axum::{routing::get, serve::Listener};
use ksr::client::{Backend, Backends, BackendsSnapshot, Client, FrontendKind, Metrics, View};
use ksr::v1::{EndpointSlice, Service};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[cfg(test)]
mod tests;

type Cluster = watch::Receiver<BackendsSnapshot>;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let setting = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
    let (service, port) = (std::env::var("SERVICE").or(Err("set SERVICE"))?, setting("PORT_NAME", ""));
    let client = Client::dial(&setting("ETCD", ""), setting("SECRET_FOLDER", ""))?;
    let metrics = Metrics::default();
    let mut clusters = Vec::new();
    for name in setting("CLUSTERS", "default").split(',') {
        let file = format!("{}/{name}.state", setting("STATE_FOLDER", "."));
        let view = client.clone().with_cluster("/ksr", name)?.view().all::<Service>().all::<EndpointSlice>();
        clusters.push(follow(view.state_file(file).metrics(&metrics, name).start()?).await);
    }
    let routes = axum::Router::new().route("/metrics", get(async move || metrics.to_string()));
    let scrapes = TcpListener::bind(setting("METRICS", "127.0.0.1:9193")).await?;
    let scrapes = tokio::spawn(axum::serve(scrapes, routes).into_future());

    // A socket on standard input outlives this process, so new connections wait there during a restart.
    let mut listener = std::net::TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    if listener.local_addr().is_err() {
        listener = std::net::TcpListener::bind(setting("LISTEN", "127.0.0.1:8080"))?;
    }
    listener.set_nonblocking(true)?;
    let mut listener = TcpListener::from_std(listener)?;
    let mut stop = signal(SignalKind::terminate())?;
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            (client, _) = Listener::accept(&mut listener) => open.spawn(forward(client, choose(&clusters, &service, &port))),
            Some(_) = open.join_next() => continue,
            _ = stop.recv() => break,
        };
    }
    drop(listener);
    scrapes.abort();
    open.join_all().await;
    Ok(())
}

/// Returns after the first batch, which has the saved state if there is one.
async fn follow(mut view: View) -> Cluster {
    let (sender, mut latest) = watch::channel(BackendsSnapshot::default());
    let mut backends = Backends::without_node();
    tokio::spawn(async move {
        loop {
            let batch = view.next().await;
            backends.apply(&batch);
            sender.send_replace(backends.snapshot());
            batch.mark_applied();
        }
    });
    latest.changed().await.expect("the task never ends");
    latest
}

/// Returns the back ends to try: each cluster's ready ones in random order, and then the draining ones.
fn choose(clusters: &[Cluster], service: &str, port_name: &str) -> Vec<Backend> {
    let mut backends = Vec::new();
    for cluster in clusters {
        let start = backends.len();
        for frontend in cluster.borrow().of_service(service) {
            if frontend.kind == FrontendKind::ClusterIp && frontend.port_name == port_name {
                backends.extend_from_slice(&frontend.backend_details);
            }
        }
        fastrand::shuffle(&mut backends[start..]);
    }
    backends.sort_by_key(|backend| backend.is_draining);
    backends
}

async fn forward(mut client: TcpStream, backends: Vec<Backend>) {
    for Backend { address, .. } in &backends {
        if let Ok(Ok(mut server)) = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect(address)).await {
            let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            return;
        }
    }
    eprintln!("SERVICE (as namespace/name) and PORT_NAME give {} back ends, and none answers", backends.len());
}
