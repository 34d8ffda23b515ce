//! Decides when the gateway admits agents, and when it sends them to another replica.

use std::convert::Infallible;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::state::{GatewayState, Readiness};
use super::store::Store;
use crate::etcd::{Error, Etcd};
use crate::status::{Coverage, Status};

const RECONNECT_AFTER: Duration = Duration::from_millis(200);
/// A restart of the API server, which all replicas see at once, fits into this time. So does an evicted agent's reconnect.
const GRACE: Duration = Duration::from_secs(15);
/// Kubernetes needs up to this long to take a pod out of its Service, if the pod's node is cut off too.
const EVICT_AFTER: Duration = Duration::from_secs(45);

pub type Statuses = watch::Receiver<(Status, Instant)>;

/// Offers each run of etcd to the server through `open_store`, from when it is complete until it ends.
pub async fn keep_open(
    etcd: &Etcd,
    socket: &Path,
    mut statuses: Option<Statuses>,
    open_store: watch::Sender<Option<Arc<Store>>>,
    state: &GatewayState,
) -> Infallible {
    let mut last_error = None;
    loop {
        let error = match Store::connect(etcd, socket).await {
            Ok(store) => {
                last_error = None;
                offer(Arc::new(store), statuses.as_mut(), &open_store, state).await
            }
            Err(error) => error,
        };
        open_store.send_replace(None);
        state.readiness.send_replace(Readiness::NoEtcd);
        if last_error.replace(error.clone()).as_ref() != Some(&error) {
            tracing::warn!(reason = %error, "the gateway has no etcd, and admits no agents");
        }
        sleep(RECONNECT_AFTER).await;
    }
}

/// Returns the error that has ended this run of etcd.
async fn offer(
    store: Arc<Store>,
    statuses: Option<&mut Statuses>,
    open_store: &watch::Sender<Option<Arc<Store>>>,
    state: &GatewayState,
) -> Error {
    let open = || {
        tracing::info!("the gateway admits agents");
        open_store.send_replace(Some(store.clone()));
        state.readiness.send_replace(Readiness::Ready);
    };
    let manage = async {
        match statuses {
            Some(statuses) => follow_reflector(statuses, state, open, || store.evict_watchers()).await,
            None => open(),
        }
        pending().await
    };
    tokio::select! {
        error = store.lost() => error,
        never = manage => never,
    }
}

/// Calls `open` once the reflector has filled the store. A later failure of one kind does not close it again, because
/// that failure would strike every replica, and leave the agents of the other kinds with no store.
async fn follow_reflector(statuses: &mut Statuses, state: &GatewayState, open: impl FnOnce(), evict: impl Fn()) {
    let connected = Instant::now();
    state.readiness.send_replace(Readiness::Incomplete);
    if statuses.wait_for(|(status, taken)| status.is_leader && status.ready && *taken >= connected).await.is_err() {
        return;
    }
    open();
    while statuses.wait_for(|(status, _)| is_cut_off(status)).await.is_ok() {
        if recovers_within(GRACE, statuses).await {
            continue;
        }
        state.readiness.send_replace(Readiness::CutOff);
        if !recovers_within(EVICT_AFTER, statuses).await {
            tracing::warn!("the API server is out of reach, so the gateway lets its agents try another replica");
            evict();
            recovers_within(GRACE, statuses).await;
        }
        // The other replicas may be no better off, and a stale store is better than none.
        state.readiness.send_replace(Readiness::Ready);
    }
}

fn is_cut_off(status: &Status) -> bool {
    let mut freshness = status.reflectors.iter().filter_map(|reflector| reflector.freshness.as_ref());
    !status.api_server.connected && freshness.all(|each| each.coverage == Coverage::None)
}

async fn recovers_within(time: Duration, statuses: &mut Statuses) -> bool {
    timeout(time, statuses.wait_for(|(status, _)| !is_cut_off(status))).await.is_ok()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn status(is_ready: bool, is_connected: bool) -> (Status, Instant) {
        let mut status = Status { is_leader: true, ready: is_ready, ..Status::default() };
        status.api_server.connected = is_connected;
        (status, Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn it_opens_once_for_a_complete_store_and_sends_agents_away_while_it_is_cut_off() {
        // This status describes the previous run of etcd.
        let (publisher, mut statuses) = watch::channel(status(true, true));
        sleep(Duration::from_secs(1)).await;
        let state = GatewayState::default();
        let evictions = Cell::new(0);
        let open = || _ = state.readiness.send_replace(Readiness::Ready);
        let script = async {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(*state.readiness.borrow(), Readiness::Incomplete);
            for (is_ready, is_connected, seconds, expected) in [
                (false, true, 100, (Readiness::Incomplete, 0)),
                (true, true, 1, (Readiness::Ready, 0)),
                (false, true, 100, (Readiness::Ready, 0)),
                (false, false, 14, (Readiness::Ready, 0)),
                (true, true, 1, (Readiness::Ready, 0)),
                (false, false, 59, (Readiness::CutOff, 0)),
                (false, false, 15, (Readiness::CutOff, 1)),
                (false, false, 15, (Readiness::Ready, 1)),
                (false, false, 50, (Readiness::CutOff, 2)),
                (false, true, 1, (Readiness::Ready, 2)),
            ] {
                publisher.send_replace(status(is_ready, is_connected));
                sleep(Duration::from_secs(seconds)).await;
                assert_eq!((*state.readiness.borrow(), evictions.get()), expected);
            }
        };
        tokio::select! {
            () = follow_reflector(&mut statuses, &state, open, || evictions.set(evictions.get() + 1)) => panic!("it ended"),
            () = script => {}
        }
    }
}
