//! Tests the store in memory, and with it snapshots and metrics. `go/ksrtest/ksrtest_test.go` has the same tests.

use std::net::IpAddr;

use futures_util::FutureExt;
use harness::{Launch, repository};
use ksr::client::{Batch, Direction, Event, Metrics, Snapshot, Stale, View};
use ksr::testing::Store;
use ksr::v1::{Metadata, Pod, Protocol};

use crate::support::*;

fn pod(name: &str, node: &str) -> Pod {
    let metadata = Metadata { namespace: "shop".into(), name: name.into(), ..Metadata::default() };
    Pod { metadata: Some(metadata), node: node.into(), ..Pod::default() }
}

fn next(view: &mut View) -> Batch {
    view.next().now_or_never().expect("a batch is waiting")
}

fn changes(batch: &Batch) -> Vec<(&str, bool)> {
    batch.changes::<Pod>().iter().map(|change| (&*change.key, change.new.is_some())).collect()
}

async fn preview(schema: &str, manifests: &str) -> String {
    let launch = Launch::new(KSR).file("shop.yaml", manifests);
    let resources = if schema == "v1" { "firewall" } else { "pods" };
    let ran = launch
        .args(&["preview", "--schema", schema, "--resources", resources, "-f", "shop.yaml", "-o", "json"])
        .run()
        .await;
    assert_eq!(ran.code, 0, "{ran:?}");
    ran.stdout
}

#[test]
fn views_get_each_write_at_once_and_nothing_while_they_are_stale() {
    let store = Store::new();
    store.put(&pod("web", "n1"));
    let mut all = store.client().view().all::<Pod>().start().unwrap();
    let mut on_n1 = store.client().view().pods_on_node("n1").start().unwrap();
    for view in [&mut all, &mut on_n1] {
        let batch = next(view);
        assert!(batch.is_first_state() && batch.staleness().is_none());
        assert_eq!(changes(&batch), [("shop/web", true)]);
    }
    store.put(&pod("web", "n2"));
    assert_eq!(changes(&next(&mut on_n1)), [("shop/web", false)]);
    assert_eq!(changes(&next(&mut all)), [("shop/web", true)]);

    store.make_stale(Stale::Behind);
    store.delete(&pod("web", ""));
    store.put(&pod("db", "n1"));
    let batch = next(&mut all);
    assert!(changes(&batch).is_empty() && batch.staleness().unwrap().reason == Stale::Behind);
    let mut late = store.client().watch::<Pod>();
    assert_eq!(late.next().now_or_never(), Some(Event::Stale(Stale::Behind)));
    assert_eq!(late.objects(), None);
    store.make_current();
    assert_eq!(changes(&next(&mut all)), [("shop/web", false), ("shop/db", true)]);
    assert!(matches!(late.next().now_or_never(), Some(Event::Snapshot(pods)) if pods.len() == 1));

    store.with_cluster("/ksr", "west").unwrap().put(&pod("far", ""));
    assert!(all.next().now_or_never().is_none());
    assert_eq!(store.client().clusters().now_or_never().unwrap().unwrap(), ["default", "west"]);
}

#[test]
fn a_snapshot_keeps_its_objects_on_another_thread() {
    let store = Store::new();
    let mut view = store.client().view().all::<Pod>().custom("notes", "/notes/").start().unwrap();
    let mut snapshots = Vec::new();
    for round in 0..3 {
        store.delete(&pod("brief", ""));
        store.put(&pod(if round == 1 { "brief" } else { "web" }, &format!("n{round}")));
        store.set_key("/notes/a", Some(&[round]));
        next(&mut view);
        snapshots.push(view.state().unwrap().snapshot());
    }
    let describe = |snapshot: &Snapshot| {
        let note = snapshot.get_custom("/notes/a").unwrap()[0];
        (snapshot.objects::<Pod>().count(), snapshot.get::<Pod>("shop/web").unwrap().node.clone(), note)
    };
    let seen = std::thread::spawn(move || Vec::from_iter(snapshots.iter().map(describe))).join().unwrap();
    assert_eq!(seen, [(1, "n0".to_owned(), 0), (2, "n0".to_owned(), 1), (1, "n2".to_owned(), 2)]);
}

#[tokio::test]
async fn a_firewall_from_manifests_gives_verdicts_without_an_allocation() {
    let manifests = std::fs::read_to_string(repository().join("tests/data/clients/shop.yaml")).unwrap();
    let store = Store::new();
    let mut view = store.client().view().firewall("n1").start().unwrap();
    let mut snapshots = Vec::new();
    for manifests in [&manifests, manifests.rsplit_once("---").unwrap().0] {
        store.with_cluster("/ksr", "default").unwrap().load_preview(preview("v1", manifests).await).unwrap();
        next(&mut view);
        snapshots.push(view.state().unwrap().snapshot());
    }
    let [db, web, stranger] = [6, 5, 9].map(|last| IpAddr::from([10, 1, 1, last]));
    let verdicts = |snapshot: &Snapshot| {
        [(db, web, 5432), (db, web, 22), (db, stranger, 5432), (stranger, web, 5432)].map(|(local, peer, port)| {
            snapshot.firewall().allows_packet(local, Direction::Ingress, peer, Protocol::Tcp, port)
        })
    };
    let allocations = allocation_counter::measure(|| {
        assert_eq!(verdicts(&snapshots[0]), [true, false, false, false]);
        assert_eq!(verdicts(&snapshots[1]), [true, true, true, false]);
    });
    assert_eq!(allocations.count_total, 0);

    let refusal = |store: &Store, text: &str| store.load_preview(text).unwrap_err().to_string();
    assert!(refusal(&store, &manifests).contains("not the output"));
    assert!(refusal(&store, &preview("contiv", &manifests).await).contains("--schema v1"));
    let west = store.with_cluster("/ksr", "west").unwrap();
    assert!(refusal(&west, &preview("v1", &manifests).await).contains("the preview's cluster"));
}

#[test]
fn the_applied_time_waits_for_the_agent() {
    let store = Store::new();
    let metrics = Metrics::default();
    let start = |name| store.client().view().pods_on_node("n1").metrics(&metrics, name).start();
    let mut view = start("pods").unwrap();
    assert!(start("pods").unwrap_err().to_string().contains("its own name"));
    assert!(start("a\"b").unwrap_err().to_string().contains("cannot name"));
    let applied = || {
        let page = metrics.to_string();
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix("ksr_client_applied_until_timestamp_seconds{view=\"pods\"} "));
        value.unwrap().replace('.', "").parse::<u128>().unwrap()
    };
    let millis = |view: &View| {
        view.state().unwrap().current_until().unwrap().duration_since(std::time::UNIX_EPOCH).unwrap().as_millis()
    };
    // A write on another node advances the view's time, and causes no batch.
    let advance = |view: &mut View| {
        let before = millis(view);
        while millis(view) == before {
            store.put(&pod("other", "n2"));
            assert!(view.next().now_or_never().is_none());
        }
    };

    let first = next(&mut view);
    let first_time = millis(&view);
    advance(&mut view);
    store.put(&pod("web", "n1"));
    let second = next(&mut view);
    assert_eq!(applied(), 0);
    first.mark_applied();
    advance(&mut view);
    assert_eq!(applied(), first_time);
    second.mark_applied();
    first.mark_applied();
    assert_eq!(applied(), millis(&view));
    advance(&mut view);
    assert_eq!(applied(), millis(&view));

    store.make_stale(Stale::NoReflector);
    let page = metrics.to_string();
    assert_eq!(
        Vec::from_iter(page.lines().filter(|line| line.ends_with("} 1"))),
        ["ksr_client_stale{view=\"pods\",reason=\"no_reflector\"} 1"]
    );
    drop(view);
    assert!(!metrics.to_string().contains("pods") && start("pods").is_ok());
}
