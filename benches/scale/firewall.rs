//! Measures the firewall on clusters that are hard for it, beside a plain sync of the three kinds that it reads.

use std::time::{Duration, Instant};

use harness::etcd_client::WatchOptions;
use harness::objects::{self, with};
use harness::{ApiServer, Ksr, Launch, V1};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api::wait_for_cache;
use crate::cluster::seed;
use crate::objects::Shape;
use crate::outcome::{Outcome, text};
use crate::report::{Figure, Report, Runs};
use crate::step::Step;
use crate::target::Target;
use crate::trial::Program;
use crate::wait::{bounded, while_running};

const PLAIN: [&str; 3] = ["pods", "namespaces", "networkpolicies"];
const PODS_PER_NODE: usize = 30;

type Make = fn(Shape, usize) -> Value;

struct Case {
    name: String,
    /// For each kind in [`PLAIN`], this holds the number of objects and the function that makes them.
    objects: [(usize, Make); 3],
}

fn pod(namespace: &str, index: usize, labels: Value) -> Value {
    let address = std::net::Ipv4Addr::from_bits(0x0a00_0001 + index as u32);
    let more = json!({
        "metadata": {"labels": labels, "uid": format!("{index:036}")},
        "spec": {"nodeName": format!("node-{}", index / PODS_PER_NODE)},
        "status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]},
    });
    with(objects::pod(namespace, &format!("pod-{index}")), more)
}

/// Returns a policy that lets the pods with these labels talk to each other, and to nothing else.
fn among(namespace: &str, index: usize, labels: Value) -> Value {
    let selector = json!({"matchLabels": labels});
    let port = json!([{"port": 1 + index % 60_000}]);
    let spec = json!({
        "podSelector": selector, "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [{"podSelector": selector}], "ports": port}], "egress": [{"to": [{"podSelector": selector}]}],
    });
    with(objects::policy(namespace, &format!("policy-{index}")), json!({"spec": spec}))
}

fn small_namespaces(count: usize) -> Case {
    let policy: Make = |_, index| match index % 3 {
        0 => with(
            objects::policy(&format!("team-{}", index / 3), "deny-all"),
            json!({"spec": {"policyTypes": ["Ingress", "Egress"]}}),
        ),
        pair => among(&format!("team-{}", index / 3), index, json!({"app": format!("pair-{}", pair - 1)})),
    };
    let pod: Make =
        |_, index| pod(&format!("team-{}", index / 4), index, json!({"app": format!("pair-{}", index % 2)}));
    let namespace: Make = |_, index| objects::namespace(&format!("team-{index}"));
    Case { name: format!("{count} namespaces"), objects: [(4 * count, pod), (count, namespace), (3 * count, policy)] }
}

fn one_namespace(name: &str, count: usize, policy: Make) -> Case {
    let pod: Make = |_, index| pod("team", index, json!({"app": "all", "number": index.to_string()}));
    Case {
        name: format!("{count} pods, {name}"),
        objects: [(count, pod), (1, |_, _| objects::namespace("team")), (count, policy)],
    }
}

pub async fn measure(mut programs: Vec<Program>, runs: u32, report: &mut Report) {
    programs.retain(|program| !program.is_peer);
    // Two sizes show how the cost grows.
    for count in [5_000, 10_000] {
        let case = one_namespace("each in every policy", count, |_, index| among("team", index, json!({"app": "all"})));
        compare(&programs, &start(&case).await, &case, runs).await.record(Step::Firewall, report);
        for program in &programs {
            let api = start(&case).await;
            report.record(&program.name, Step::Firewall, bounded(single_changes(program, &api, count)).await);
        }
        let own: Make = |_, index| among("team", index, json!({"app": "all", "number": index.to_string()}));
        let case = one_namespace("a policy for each", count, own);
        compare(&programs, &start(&case).await, &case, runs).await.record(Step::Firewall, report);
    }
    let case = small_namespaces(25_000);
    compare(&programs, &start(&case).await, &case, runs).await.record(Step::Firewall, report);
}

async fn start(case: &Case) -> ApiServer {
    eprintln!("  seeding {}", case.name);
    let mut api = ApiServer::new().await;
    let storage = api.storage.store().await;
    for (folder, (count, make)) in PLAIN.into_iter().zip(case.objects) {
        seed(&storage, folder, Shape::new(0), count, make).await;
    }
    api.start().await;
    for path in ["/api/v1/pods", "/api/v1/namespaces", "/apis/networking.k8s.io/v1/networkpolicies"] {
        wait_for_cache(&api, path, 0).await;
    }
    api
}

/// Starts ksr with these reflectors of the `v1` schema.
pub fn spawn(program: &Program, api: &ApiServer, target: &Target, reflectors: &[&str]) -> Ksr {
    launch(program, api, target, reflectors).spawn()
}

fn launch(program: &Program, api: &ApiServer, target: &Target, reflectors: &[&str]) -> Launch {
    let launch = Launch::new(&program.path).env("KSR_KUBECONFIG", api.kubeconfig());
    let launch = launch.env("KSR_ETCD_ENDPOINTS", target.etcd.endpoint());
    launch.args(&["--schema", "v1", "--resources", &reflectors.join(",")])
}

/// Fills an empty etcd, and measures how long that takes.
pub async fn sync(program: &Program, api: &ApiServer, reflectors: &[&str]) -> Outcome<(Ksr, Target, Duration)> {
    sync_with(program, api, reflectors, "").await
}

pub async fn sync_with(
    program: &Program,
    api: &ApiServer,
    reflectors: &[&str],
    config: &str,
) -> Outcome<(Ksr, Target, Duration)> {
    let target = Target::empty().await;
    let started = Instant::now();
    let ksr = launch(program, api, &target, reflectors).config(config).spawn();
    let live = async {
        for name in reflectors {
            while target.store.get(&format!("{V1}status/{name}/live")).await.is_none() {
                sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(started.elapsed())
    };
    let took = while_running(&ksr, live).await?;
    Ok((ksr, target, took))
}

/// The programs run alternately, so that a drift in the machine's speed affects them all alike.
async fn compare(programs: &[Program], api: &ApiServer, case: &Case, count: u32) -> Runs {
    let mut runs = Runs::default();
    for _ in 0..count {
        for program in programs {
            runs.add(&program.name, sync_both(program, api, case).await);
        }
    }
    runs
}

async fn sync_both(program: &Program, api: &ApiServer, case: &Case) -> Outcome<Vec<Figure>> {
    let plain = sync(program, api, &PLAIN).await?.2;
    let (ksr, target, took) = sync(program, api, &["firewall"]).await?;
    let label = |what| format!("Firewall, {}: {what}", case.name);
    Ok(vec![
        Figure::seconds(label("a plain sync"), plain),
        Figure::seconds(label("cold sync"), took),
        Figure::seconds(label("CPU"), ksr.cpu()),
        Figure::mib(label("peak memory"), ksr.peak_mib()),
        Figure::count(label("keys"), target.store.count(&format!("{V1}firewall/")).await),
    ])
}

/// Measures the cost of single changes in a cluster where every pod is a peer of the pods on every node.
async fn single_changes(program: &Program, api: &ApiServer, pods: usize) -> Outcome<Vec<Figure>> {
    let (_ksr, target, _) = sync(program, api, &["firewall"]).await?;
    let options = WatchOptions::new().with_prefix().with_start_revision(target.store.revision().await + 1);
    let mut watch = target.store.0.watch_client().watch(V1, Some(options)).await.map_err(text)?;
    // Changes are written in order, so the count ends when the key of one last pod appears. That pod's transactions are
    // not counted.
    let mut written_until = async |last: &str| {
        let mut sizes = Vec::new();
        api.admin.create(&with(objects::pod("default", last), json!({"spec": {"nodeName": "node-0"}}))).await;
        loop {
            let reply = watch.message().await.unwrap().unwrap();
            let keys = reply.events().iter().filter_map(|event| event.kv()).map(|kv| (kv.key_str().unwrap(), kv));
            let keys: Vec<_> = keys.filter(|(key, _)| key.contains("/firewall/")).collect();
            let end = keys.iter().find(|(key, _)| key.ends_with(last)).map(|(_, kv)| kv.mod_revision());
            let counted = keys.iter().filter(|(key, kv)| Some(kv.mod_revision()) != end || key.contains("/team/"));
            sizes.extend(counted.map(|(key, kv)| key.len() + kv.value().len()));
            if end.is_some() {
                return sizes;
            }
        }
    };
    let added = api.admin.create(&pod("team", pods, json!({"app": "all"}))).await;
    let for_a_peer = written_until("first-end").await;
    api.admin.label(&added, "unseen", "by-any-policy").await;
    api.admin.set_status(&added, json!({"conditions": [{"type": "Ready", "status": "True"}]})).await;
    let for_nothing = written_until("second-end").await;
    let label = |what| format!("Firewall, {pods} pods: {what}");
    Ok(vec![
        Figure::count(label("writes for a new peer of all"), for_a_peer.len()),
        Figure::count(label("bytes for a new peer of all"), for_a_peer.iter().sum()),
        Figure::count(label("writes for changes that no policy sees"), for_nothing.len()),
    ])
}
