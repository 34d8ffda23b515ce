//! Tests `ksr get` and `ksr watch`.

use harness::objects::{endpoint_slice, pod, service, with};
use harness::{Tenant, V1, eventually};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn takes_what_kubectl_users_type() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let running = json!({"spec": {"nodeName": "n1"}, "status": {"phase": "Running", "podIP": "192.0.2.7"}});
    tenant.kube.create(&with(pod(namespace, "web"), running)).await;
    tenant.kube.create(&pod(namespace, "web-2")).await;
    let front = tenant.kube.create(&service(namespace, "front")).await;
    let launch = || tenant.ksr_with("schemas: [contiv, v1]");
    sync_once(launch()).await;
    let get = async |words: &str, code| run(launch(), &format!("get {words}").replace("NS", namespace), code).await;

    let table = rows(&get("pods -n NS", 0).await.stdout);
    assert_eq!(table, ["NAME READY PHASE IPS NODE", "web false RUNNING 192.0.2.7 n1", "web-2 false PENDING - -"]);
    for words in ["po web -n NS", "pod/web --namespace NS", "Pod web -n NS", "v1/pods web -n NS"] {
        assert_eq!(rows(&get(words, 0).await.stdout), table[..2]);
    }
    assert_row(&get("contiv/pods web -n NS", 0).await.stdout, "web 192.0.2.7 -");
    let address = front["spec"]["clusterIP"].as_str().unwrap();
    assert_row(&get("svc -A", 0).await.stdout, &format!("{namespace} front CLUSTER_IP {address} 80"));

    let items = &get("pod web -n NS -o json", 0).await.json()["items"];
    assert_eq!(column(items, "key"), json!([format!("{V1}pods/{namespace}/web")]));
    assert_eq!(items[0]["value"]["ips"], json!(["192.0.2.7"]));

    assert_has(&get("pods", 0).await.stderr, "-A looks in all");
    assert_eq!(get("pods nobody -n NS", 1).await.stdout, "");
    assert_has(&get("pods --cluster other", 0).await.stderr, "--cluster");
    assert_has(&get("servces", 2).await.stderr, "did you mean `services`?");

    tenant.store.put(&format!("{V1}pods/{namespace}/garbled"), [0xff; 4]).await;
    assert_has(&get("pods -n NS", 0).await.stdout, "undecodable");
}

#[tokio::test]
async fn selects_by_label_and_node_and_has_kubectls_formats() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let placed = |name, node, app| {
        with(pod(namespace, name), json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}}))
    };
    for pod in [placed("a", "n1", "web"), placed("b", "n2", "web"), placed("c", "n1", "db")] {
        tenant.kube.create(&pod).await;
    }
    let endpoint = |address, ready| json!({"addresses": [address], "conditions": {"ready": ready}, "nodeName": "n1"});
    let endpoints = json!({"endpoints": [endpoint("192.0.2.1", true), endpoint("192.0.2.2", false)]});
    tenant.kube.create(&with(endpoint_slice(namespace, "web"), endpoints)).await;
    let launch = || tenant.ksr_with("schemas: [contiv, v1]");
    let _ksr = leading(launch()).await;
    let get = async |words: &str, code| run(launch(), &format!("get {words} -n {namespace}"), code).await;

    for (words, names) in [
        ("pods -l app=web", "pods/a\npods/b\n"),
        ("contiv/pods -l app!=web", "pods/c\n"),
        ("pods --node n1", "pods/a\npods/c\n"),
        ("pods --node n1 -l app=web", "pods/a\n"),
        ("endpointslices --node n1", "endpointslices/web\n"),
        ("endpointslices --node n2", ""),
    ] {
        assert_eq!(get(&format!("{words} -o name"), 0).await.stdout, names);
    }
    assert_has(&get("contiv/pods --node n1", 2).await.stderr, "have no node");
    assert_has(&get("pods -l =web", 2).await.stderr, "not a label selector");
    assert_row(&get("pod a -o wide", 0).await.stdout, "a false PENDING - n1 - - app=web");
    assert_eq!(
        rows(&get("endpointslices", 0).await.stdout),
        ["NAME SERVICE PORTS READY NOT-READY", "web - - 192.0.2.1 192.0.2.2"]
    );
    let yaml: Value = serde_saphyr::from_str(&get("pods -o yaml", 0).await.stdout).unwrap();
    assert_eq!(yaml, get("pods -o json", 0).await.json());

    let watch = launch().args(&["watch", "pods", "-A", "-l", "app=db", "-o", "json"]).spawn();
    watch.wait_for_log("exists").await;
    tenant.kube.label(&pod(namespace, "a"), "other", "x").await;
    tenant.kube.label(&pod(namespace, "c"), "other", "x").await;
    watch.wait_for_log(r#""changed":["metadata.labels.other"]"#).await;
    tenant.kube.label(&pod(namespace, "c"), "app", "web").await;
    watch.wait_for_log("delete").await;
    assert_eq!(watch.log().lines().count(), 3);
}

#[tokio::test]
async fn finds_a_custom_reflectors_keys_by_their_start() {
    let tenant = Tenant::start(KSR).await;
    for (key, value) in [("a/1", "text"), ("a/2", r#"{"n": 2}"#), ("b/1", "other")] {
        tenant.store.put(&format!("/notes/{key}"), value).await;
    }
    for line in ["get notes a/", "get configmaps a/ -A"] {
        let table = run(tenant.ksr_with(WITH_NOTES), line, 0).await.stdout;
        assert_eq!(rows(&table), ["KEY VALUE", "a/1 text", r#"a/2 {"n":2}"#]);
    }
    assert_eq!(run(tenant.ksr_with(WITH_NOTES), "get notes c", 1).await.stderr, "None of the 3 keys matches.\n");
}

#[tokio::test]
async fn watch_shows_what_exists_then_each_change_and_when_it_may_be_stale() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let launch = || tenant.ksr_with("schemas: [v1]");
    let [old, new] = ["old", "new"].map(|name| pod(namespace, name));
    tenant.kube.create(&old).await;
    let mut ksr = leading(launch()).await;
    let table = launch().args(&["watch", "pods", "-n", namespace]).spawn();
    let lines = launch().args(&["watch", "pod/new", "-A", "-o", "json"]).spawn();
    table.wait_for_log("EXISTS").await;
    tenant.kube.create(&new).await;
    lines.wait_for_log("/new").await;
    tenant.kube.label(&old, "a", "b").await;
    eventually("both writes are shown", async || table.log().matches("PUT").count() == 2).await;
    tenant.kube.delete(&new).await;
    lines.wait_for_log("delete").await;
    table.wait_for_log("DELETE").await;

    let events: Value = lines.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    // Before the delete, the pod may be seen terminating.
    let events = events.as_array().unwrap();
    assert!(events.iter().all(|event| event["name"] == "new"));
    assert_eq!(events[0]["value"]["metadata"]["name"], "new");
    assert_eq!(events.last().unwrap()["event"], "delete");
    assert!(humantime::parse_rfc3339(events[0]["time"].as_str().unwrap()).is_ok());
    let without_time = |row: &String| {
        let (time, rest) = row.split_once(' ').unwrap();
        humantime::parse_rfc3339(time).map(|_| rest.to_owned()).unwrap()
    };
    let shown: Vec<_> = rows(&table.log())[1..].iter().map(without_time).collect();
    let changed = "PUT old false PENDING - - metadata.labels";
    assert_eq!(shown[..3], ["EXISTS old false PENDING - -", "PUT new false PENDING - -", changed]);
    assert_eq!(shown.last().unwrap(), "DELETE new");

    ksr.terminate().await;
    table.wait_for_log("may be out of date").await;
    let _ksr = launch().spawn();
    table.wait_for_log("up to date again").await;
    println!("$ ksr watch pods\n{}", table.log());
}

#[tokio::test]
async fn no_command_passes_on_terminal_escapes() {
    let tenant = Tenant::start(KSR).await;
    let launch = || tenant.ksr_with(WITH_NOTES);
    let hostile = note(&tenant.namespace, "hostile", "key", ESCAPES);
    tenant.kube.create(&hostile).await;
    tenant.kube.create(&note(&tenant.namespace, "refused", ESCAPES, "")).await;
    for format in ["text", "json"] {
        let mut ksr = leading(launch().args(&["--log-format", format])).await;
        tenant.store.put(&format!("/notes/{ESCAPES}"), "stray").await;
        ksr.wait_for_log("repairing").await;
        eventually("the repair is listed", async || ksr.status().await["recent_drift"] != json!([])).await;
        assert_defused(&ksr.get("/status").await.1);
        ksr.terminate().await;
        assert_defused(&ksr.log());
    }
    tenant.store.put(&format!("/notes/{ESCAPES}"), "stale").await;
    tenant.kube.patch(&hostile, json!({"data": {"value": "plain"}})).await;

    for format in ["table", "json"] {
        assert_defused(&run(launch(), &format!("get notes -o {format}"), 0).await.stdout);
        let diff = run(launch(), &format!("diff -o {format}"), 1).await;
        assert_defused(&(diff.stdout + &diff.stderr));
        let watch = launch().args(&["watch", "notes", "-o", format]).spawn();
        watch.wait_for_log("stale").await;
        assert_defused(&watch.log());
    }
    for line in ["get notes -o yaml", "get notes -o name", "get notes -o wide"] {
        assert_defused(&run(launch(), line, 0).await.stdout);
    }
    tenant.kube.patch(&hostile, json!({"data": {"value": ESCAPES}})).await;
    assert_defused(&run(launch(), "preview notes", 1).await.stdout);
    assert_defused(&run(launch(), &format!("explain notes refused -n {}", tenant.namespace), 1).await.stdout);
    assert_eq!(run(launch(), "get notes key -o json", 0).await.json()["items"][0]["value"], ESCAPES);
}
