//! Measures how deliberately costly objects affect other kinds, memory and the lease.

use std::cell::Cell;
use std::time::{Duration, Instant};

use harness::objects::namespaced;
use harness::reqwest::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::commits::Commits;
use crate::custom::install;
use crate::outcome::Outcome;
use crate::report::Figure;
use crate::target::Expected;
use crate::trial::{Program, Trial};

const CONFIG: &str = r#"
custom:
  - {name: probes, resource: configmaps, prefix: /probes/, entries: "object.?data.orValue({})", field-selector: metadata.namespace=default}
  - name: sites
    resource: sites.example.com
    prefix: /sites/
    filter: >-
      !has(object.spec.unique) || object.spec.hosts.all(a, object.spec.hosts.exists_one(b, a == b))
    entries: >-
      object.spec.hosts.map(host, {
        string(host): has(object.spec.copied) ? object.spec : object.spec.?text.orValue("").replace("a", string(host))
      })
"#;
/// The API server needs seconds to store each of the nested objects.
const ROUNDS: usize = 8;
const ALIKE: usize = 400;
const PAUSE: Duration = Duration::from_millis(10);

/// Returns four specs, each over one limit: work, the result's size, memory during evaluation, and memory during
/// reading.
fn specs() -> [Value; 4] {
    let nested: Vec<_> = (0..150_000).map(|_| json!([[[]]])).collect();
    [
        json!({"hosts": hosts(5000), "unique": true}),
        json!({"hosts": hosts(5000), "copied": true}),
        json!({"hosts": hosts(5000), "text": "a".repeat(20_000)}),
        json!({"hosts": nested}),
    ]
}

fn hosts(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("host-{index}.example.com")).collect()
}

fn site(name: &str, spec: &Value) -> Value {
    namespaced("example.com/v1", "Site", "default", name, json!({"spec": spec}))
}

pub async fn measure(cluster: &Cluster, program: &Program) -> Outcome<Vec<Figure>> {
    let kube = &cluster.api.admin;
    install(cluster, "sites", "Site").await;
    kube.send(Method::DELETE, "/apis/example.com/v1/namespaces/default/sites", None).await?;
    let (trial, _) = Trial::sync(cluster, program, Some(CONFIG), Expected::contiv(cluster.shape)).await?;
    let ksr = &trial.process;
    let commits = trial.rest().await?;
    let before = ksr.resident_mib();
    let is_over = Cell::new(false);
    let started = Instant::now();
    let wait_until = async |reported: usize, keys: usize| {
        eprintln!("  waiting for {reported} objects to be reported, and {keys} keys (at {:.0?})", started.elapsed());
        while ksr.reflector("custom/sites").await["not_stored"] != reported
            || trial.target.store.count("/sites/").await != keys
        {
            sleep(10 * PAUSE).await;
        }
    };
    let attack = async {
        let specs = specs();
        for number in 0..ROUNDS * specs.len() {
            kube.create(&site(&format!("costly-{number}"), &specs[number % specs.len()])).await;
        }
        // This object is near the most that one object may store.
        let largest = site("largest", &json!({"hosts": hosts(15_000)}));
        kube.create(&largest).await;
        wait_until(ROUNDS * specs.len(), 15_000).await;
        kube.delete(&largest).await;
        wait_until(ROUNDS * specs.len(), 0).await;
        // These objects all produce the same keys.
        let alike = |number| site(&format!("alike-{number}"), &json!({"hosts": hosts(50)}));
        for number in 0..ALIKE {
            kube.create(&alike(number)).await;
        }
        wait_until(ROUNDS * specs.len(), 50).await;
        // A relist delivers all the objects at once.
        let errors = r#"ksr_errors_total{reflector="custom/sites",stage="convert"}"#;
        let failed_again = ksr.metric(errors).await + (ROUNDS * specs.len()) as f64;
        ksr.request(Method::POST, "/debug/resync").await;
        while ksr.metric(errors).await < failed_again {
            sleep(10 * PAUSE).await;
        }
        for number in 0..ALIKE {
            kube.delete(&alike(number)).await;
        }
        wait_until(ROUNDS * specs.len(), 0).await;
        is_over.set(true);
        Ok(())
    };
    let work = async {
        tokio::try_join!(attack, slowest_pod(cluster, &commits, &is_over), slowest_probe(cluster, &trial, &is_over))
    };
    let ((), pod, probe) = trial.run(work).await?;
    if ksr.log().matches("leading").count() != 1 {
        return Err("beside costly objects, ksr did not lead just once".to_owned());
    }
    Ok(vec![
        Figure::millis("Beside costly objects, the slowest change to a pod", pod),
        Figure::millis("Beside costly objects, the slowest change to another custom resource", probe),
        Figure::mib("Beside costly objects, the rise in memory", ksr.peak_mib() - before),
    ])
}

async fn slowest_pod(cluster: &Cluster, commits: &Commits, is_over: &Cell<bool>) -> Outcome<Duration> {
    let mut slowest = Duration::ZERO;
    while !is_over.get() {
        let change = cluster.changes.make(0).await?;
        slowest = slowest.max(commits.of(&change).await?.saturating_duration_since(change.written));
        sleep(PAUSE).await;
    }
    Ok(slowest)
}

async fn slowest_probe(cluster: &Cluster, trial: &Trial, is_over: &Cell<bool>) -> Outcome<Duration> {
    let probe = namespaced("v1", "ConfigMap", "default", &format!("probe-{}", trial.process.id()), json!({}));
    let mut slowest = Duration::ZERO;
    let mut serial = 0;
    cluster.api.admin.create(&probe).await;
    while !is_over.get() {
        serial += 1;
        cluster.api.admin.patch(&probe, json!({"data": {"serial": serial.to_string()}})).await;
        let written = Instant::now();
        while trial.target.store.json("/probes/serial").await != serial {
            sleep(PAUSE / 2).await;
        }
        slowest = slowest.max(written.elapsed());
        sleep(5 * PAUSE).await;
    }
    cluster.api.admin.delete(&probe).await;
    Ok(slowest)
}
