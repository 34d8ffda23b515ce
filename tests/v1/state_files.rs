//! Tests how views save their state and start from it. `go/saver_test.go` has more tests of the Go client.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use harness::etcd_client::{PutOptions, Txn, TxnOp};
use harness::objects::service;
use harness::{Balancer, Etcd, V1, eventually, free_port, repository};
use ksr::client::{Client, Direction, Stale, View};
use ksr::v1::{EndpointSlice, Protocol, Service};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// This view has the scope of the example load balancers.
fn view(endpoint: &str, file: &Path) -> View {
    Client::new([endpoint]).unwrap().view().all::<Service>().all::<EndpointSlice>().state_file(file).start().unwrap()
}

fn no_etcd() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// Starts a view from a copy of the file, and returns the age of its state if it has one.
async fn saved_age(file: &Path) -> Option<Option<Duration>> {
    let folder = TempDir::new().unwrap();
    std::fs::copy(file, folder.path().join("copy")).ok()?;
    match view(&no_etcd(), &folder.path().join("copy")).next().await.staleness()?.reason {
        Stale::Saved { age } => Some(age),
        _ => None,
    }
}

fn service_names(view: &View) -> Vec<&str> {
    view.state().unwrap().objects::<Service>().keys().filter_map(|key| key.rsplit('/').next()).collect()
}

#[tokio::test]
async fn a_view_starts_from_its_file_and_resumes_without_a_read() {
    let (tenant, _ksr) = reflected("").await;
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("state");
    let old = tenant.kube.create(&service(&tenant.namespace, "old")).await;
    tenant.store.wait_for(&key::<Service>(&old)).await;
    let started = SystemTime::now() - Duration::from_millis(1);
    let mut first = view(&tenant.etcd.endpoint(), &file);
    until_current(&mut first, |_| true).await;
    eventually("the saved state has an age", async || saved_age(&file).await.flatten().is_some()).await;
    drop(first);
    let stopped = SystemTime::now();
    tenant.kube.delete(&old).await;
    tenant.kube.create(&service(&tenant.namespace, "new")).await;

    let mut second = view(&tenant.etcd.endpoint(), &file);
    let batch = second.next().await;
    let staleness = batch.staleness().unwrap();
    assert!(batch.is_first_state() && matches!(staleness.reason, Stale::Saved { .. }), "{batch:?}");
    assert!((started..stopped).contains(&staleness.since));
    assert_eq!(service_names(&second), ["old"]);
    let batches =
        until_current(&mut second, |state| state.objects::<Service>().keys().all(|key| key.ends_with("/new"))).await;
    assert_eq!(removed::<Service>(&batches), ["old"]);
    assert_eq!(second.full_reads(), 0);
}

#[tokio::test]
async fn a_store_that_is_older_than_the_file_is_not_trusted() {
    let (mut tenant, mut ksr) = reflected("").await;
    let revoked = tenant.kube.create(&service(&tenant.namespace, "revoked")).await;
    tenant.store.wait_for(&key::<Service>(&revoked)).await;
    let backup = tenant.etcd.back_up();
    tenant.kube.delete(&revoked).await;
    let web = tenant.kube.create(&service(&tenant.namespace, "web")).await;
    tenant.store.wait_for(&key::<Service>(&web)).await;
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("state");
    let first = view(&tenant.etcd.endpoint(), &file);
    eventually("it is saved", async || saved_age(&file).await.is_some()).await;
    drop(first);
    ksr.terminate().await;
    tenant.etcd.restore(&backup);
    tenant.etcd.start().await;

    let mut second = view(&tenant.etcd.endpoint(), &file);
    until_stale(&mut second, |reason| *reason == Stale::Incomplete).await;
    let _ksr = start(&tenant, "").await;
    let batches = until_current(&mut second, |_| true).await;
    assert!(batches.iter().all(|batch| batch.changes::<Service>().is_empty()), "{batches:?}");
    assert_eq!(service_names(&second), ["web"]);
}

#[tokio::test]
async fn a_state_that_was_never_current_has_no_age() {
    let (tenant, mut ksr) = reflected("").await;
    ksr.terminate().await;
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("state");
    let _view = view(&tenant.etcd.endpoint(), &file);
    eventually("it is saved", async || file.exists()).await;
    assert_eq!(saved_age(&file).await, Some(None));
}

#[tokio::test]
async fn a_file_of_the_first_format_is_read() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("state");
    std::fs::copy(repository().join("tests/data/clients/saved-state-1.bin"), &file).unwrap();
    let mut view = Client::new([no_etcd()]).unwrap().view().firewall("n1").state_file(file).start().unwrap();
    assert!(view.next().await.is_first_state());
    let firewall = view.state().unwrap().firewall();
    let admits = |last| {
        firewall.allows_packet([10, 1, 1, 6].into(), Direction::Ingress, [10, 1, 1, last].into(), Protocol::Tcp, 5432)
    };
    assert_eq!([admits(5), admits(9)], [true, false]);
}

#[tokio::test]
async fn a_file_that_is_of_no_use_is_set_aside_with_a_warning() {
    let firewall = std::fs::read(repository().join("tests/data/clients/saved-state-1.bin")).unwrap();
    let mut flipped = firewall.clone();
    flipped[firewall.len() / 2] ^= 1;
    for (contents, reason) in [
        (&firewall[..], "another cluster, node or kind"),
        (&firewall[..firewall.len() - 1], "damaged"),
        (&flipped, "damaged"),
        (b"", "damaged"),
        (b"ksr saved state 1\n", "damaged"),
        (b"ksr saved state 2\nand so on", "later release"),
    ] {
        for balancer in Balancer::both(KSR, &[("ETCD", &no_etcd())]) {
            std::fs::write(balancer.state_file("default"), contents).unwrap();
            let process = balancer.start();
            balancer.wait_for_staleness("default", Some("disconnected")).await;
            let log = process.log();
            assert!(
                log.contains("default.state") && log.contains(reason) && !log.contains("comes from a file"),
                "{log}"
            );
            assert_eq!(std::fs::read(balancer.folder().join("default.state.ignored")).unwrap(), contents);
        }
    }
}

#[tokio::test]
async fn a_path_that_cannot_be_saved_to_is_refused() {
    let folder = TempDir::new().unwrap();
    for (path, says) in
        [(folder.path().to_owned(), "not a regular file"), (folder.path().join("no/state"), "its folder")]
    {
        let error = Client::new([no_etcd()]).unwrap().view().all::<Service>().state_file(&path).start().unwrap_err();
        assert!(error.to_string().contains(says) && error.to_string().contains(path.to_str().unwrap()), "{error}");
    }
}

fn is_saving(balancer: &Balancer) -> bool {
    balancer.folder().read_dir().unwrap().any(|entry| entry.unwrap().file_name().to_string_lossy().contains(".saving-"))
}

/// Each round changes every service in one transaction, so all services of a whole state have the same round.
#[tokio::test]
async fn a_process_that_is_killed_while_it_saves_leaves_a_whole_state() {
    const SERVICES: usize = 10;
    let etcd = Etcd::started(&[]).await;
    let store = etcd.store().await;
    let lease = PutOptions::new().with_lease(store.0.lease_client().grant(3600, None).await.unwrap().id());
    for kind in ["services", "endpointslices"] {
        store.put(&format!("{V1}status/{kind}/complete"), "{}").await;
        store.0.kv_client().put(format!("{V1}status/{kind}/live"), "{}", Some(lease.clone())).await.unwrap();
    }
    let write_round = async |round: usize| {
        let put = |number| {
            let metadata = json!({"name": format!("s{number}"), "uid": format!("round-{round}.")});
            let value = json!({"metadata": metadata, "externalName": "x".repeat(50_000)});
            TxnOp::put(format!("{V1}services/default/s{number}"), value.to_string(), None)
        };
        store.0.kv_client().txn(Txn::new().and_then(Vec::from_iter((0..SERVICES).map(put)))).await.unwrap();
    };
    let mut random = fastrand::Rng::with_seed(1);
    for balancer in Balancer::both(KSR, &[("ETCD", &etcd.endpoint())]) {
        write_round(0).await;
        let first = balancer.start();
        balancer.wait_until_saved("default", "round-0.").await;
        drop(first);
        let mut saves_cut_short = 0;
        let mut longest_delay = 4000;
        for round in 1.. {
            assert!(round < 300, "in {}, only {saves_cut_short} kills came during a save", balancer.language);
            let file = balancer.state_file("default");
            let mut reader = view(&no_etcd(), &file);
            assert!(reader.next().await.is_first_state(), "in {}, round {round} has no state", balancer.language);
            let services = reader.state().unwrap().objects::<Service>();
            let rounds = Vec::from_iter(services.values().map(|each| &each.metadata.as_ref().unwrap().uid));
            assert_eq!(rounds, [rounds[0]; SERVICES]);
            assert!(!is_saving(&balancer), "a start removes what a save has left behind");
            if saves_cut_short == 10 {
                break;
            }

            write_round(round).await;
            let modified = || file.metadata().unwrap().modified().unwrap();
            let before = modified();
            let process = balancer.start();
            // A save takes only a moment, so this loop must not sleep.
            let deadline = Instant::now() + Duration::from_secs(90);
            while !is_saving(&balancer) && modified() == before {
                assert!(Instant::now() < deadline, "it does not save: {}", process.log());
            }
            std::thread::sleep(Duration::from_micros(random.u64(..=longest_delay)));
            process.pause();
            assert!(process.log().contains("comes from a file"), "{}", process.log());
            drop(process);
            // The delays shrink until they fit the time that this file system takes for a save.
            match is_saving(&balancer) {
                true => saves_cut_short += 1,
                false => longest_delay /= 2,
            }
        }
    }
}
