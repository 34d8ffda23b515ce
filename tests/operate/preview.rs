//! Tests `ksr preview`.

use harness::objects::pod;
use harness::{Launch, Tenant, World, repository};
use serde_json::{Value, json};

use crate::support::*;

/// Returns a ksr that has no server to reach.
fn offline(config: &str, file: impl AsRef<[u8]>) -> Launch {
    Launch::new(KSR).env("KUBECONFIG", "absent").config(config).file("objects", file)
}

#[tokio::test]
async fn reads_a_file_as_people_save_it_with_no_server() {
    let [a, b] = [note("shop", "a", "one", "1"), note("shop", "b", "two", "2")];
    let yaml = "\u{feff}# Two.\r\n---\r\napiVersion: v1\r\nkind: ConfigMap\r\nmetadata: {name: a, creationTimestamp: null}\r\n\
                data:\r\n  key: one\r\n  value: '1'\r\n---\r\n---\r\n";
    let bare = |object: &Value| json!({"metadata": object["metadata"], "data": object["data"]});
    for file in [
        format!("{yaml}{b}\n"),
        format!("{a}\n{b:#}"),
        json!({"apiVersion": "v1", "kind": "List", "items": [a, b]}).to_string(),
        json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [bare(&a), bare(&b)]}).to_string(),
    ] {
        let table = run(offline(WITH_NOTES, file), "preview -f objects", 0).await.stdout;
        assert_eq!(rows(&table), ["KEY VALUE", "/notes/one 1", "/notes/two 2"]);
    }
    for (file, why) in [
        ("a: [", "objects: it is not valid YAML or JSON"),
        ("a: 1", "objects: document 1: it is not a Kubernetes object"),
        ("{apiVersion: v1, kind: List, items: [{kind: Pod, metadata: 1}]}", "items[0]: the Pod has no name"),
        ("\0", "save it as UTF-8"),
    ] {
        assert_has(&run(offline(WITH_NOTES, file), "preview -f objects", 2).await.stderr, why);
    }
}

#[tokio::test]
async fn says_what_is_left_out_and_what_fails() {
    let config =
        format!("{WITH_NOTES}namespaces: {{exclude: [private]}}\nresources: {{pods: {{label-selector: app}}}}");
    let objects = [
        note("shop", "a", "key", "1"),
        note("shop", "b", "key", "2"),
        note("shop", "bad", "..", ""),
        note("private", "c", "c", ""),
        pod("shop", "unlabelled"),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}),
    ];
    let ran = run(offline(&config, objects.map(|object| object.to_string()).concat()), "preview -f objects", 1).await;
    assert_eq!(rows(&ran.stdout), ["KEY VALUE", "/notes/key 1"]);
    for part in [
        "shop/bad: the key",
        "given by shop/a and shop/b",
        "private/c is left out",
        "shop/unlabelled is left out",
        "kind Deployment",
    ] {
        assert_has(&ran.stderr, part);
    }
}

#[tokio::test]
async fn a_file_the_cluster_and_etcd_give_the_same_keys_and_values() {
    let world = World::start(KSR).await;
    let cases: Value =
        serde_json::from_slice(&std::fs::read(repository().join("tests/data/contiv/cases.json")).unwrap()).unwrap();
    for object in cases["items"].as_array().unwrap() {
        world.kube.create(object).await;
    }
    let config = "{schemas: [contiv, v1], custom: [{name: whole, resource: services, prefix: /whole/}]}";
    let live = run(world.ksr().config(config), "preview -o json", 0).await.json();
    assert_eq!(world.store.count("").await, 0);

    let kinds = "namespaces,nodes,pods,services,endpoints,endpointslices,networkpolicies,servicecidrs";
    let file = world.api.kubectl(&["get", kinds, "-A", "-o", "yaml"], "").unwrap();
    assert_eq!(run(offline(config, file), "preview -f objects -o json", 0).await.json(), live);

    sync_once(world.ksr().config(config)).await;
    let items = live["items"].as_array().unwrap();
    assert!(items.len() > 40);
    for item in items {
        let stored = world.store.json(item["key"].as_str().unwrap()).await;
        assert!(stored == item["value"] || item["reflector"].as_str().unwrap().starts_with("v1/"), "{item}");
    }
}

#[tokio::test]
async fn the_cluster_is_previewed_without_etcd() {
    let tenant = Tenant::start(KSR).await;
    tenant.kube.create(&note(&tenant.namespace, "a", "key", "1")).await;
    tenant.kube.create(&pod(&tenant.namespace, "web")).await;
    let table = run(without_etcd(tenant.ksr_with(WITH_NOTES)), "preview notes", 0).await.stdout;
    assert_eq!(rows(&table), ["KEY VALUE", "/notes/key 1"]);
}

#[tokio::test]
async fn the_manuals_first_entry_gives_what_the_manual_shows() {
    let manual = std::fs::read_to_string(repository().join("docs/custom.md")).unwrap();
    let blocks: Vec<_> =
        manual.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1).collect();
    let shown = |block: usize| blocks[block].split_once('\n').unwrap().1;
    let config = blocks[0];
    let object = blocks[1];
    assert_eq!(run(offline(config, object), "preview -f objects", 0).await.stdout, shown(2));

    let world = World::start(KSR).await;
    world.api.kubectl(&["apply", "-f", "-"], object).unwrap();
    let _ksr = leading(world.ksr().config(config)).await;
    world.store.wait_for("/flags/web/theme").await;
    assert_eq!(run(world.ksr().config(config), "explain configmaps web", 0).await.stdout, shown(3));
    world.api.kubectl(&["label", "configmap", "web", "flags-"], "").unwrap();
    world.store.wait_until_gone("/flags/web/theme").await;
    assert_eq!(run(world.ksr().config(config), "explain configmaps web", 1).await.stdout, shown(4));
}

#[tokio::test]
async fn of_entries_that_share_a_key_it_shows_the_winner() {
    let entry = |name| json!({"name": name, "resource": "pods", "prefix": "/t/", "shared": true, "entries": format!("{{'k': '{name}'}}")});
    let config = json!({"schemas": [], "custom": [entry("b"), entry("a")]}).to_string();
    let ran = run(offline(&config, pod("shop", "web").to_string()), "preview -f objects", 0).await;
    assert_eq!(rows(&ran.stdout), ["KEY VALUE", "/t/k a"]);
    assert_has(&ran.stderr, "custom/b: /t/k: it is also given by custom/a");
}
