//! Tests `ksr explain`.

use harness::objects::{pod, with};
use harness::{Tenant, V1};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn gives_the_keys_or_the_exact_reason_for_none() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let config = "
schemas: []
custom:
  - name: notes
    resource: configmaps
    prefix: /notes/
    label-selector: '!hidden'
    field-selector: metadata.name!=skipped
    filter: object.data.value != 'draft'
    entries: \"object.data.key == '' ? {} : {object.data.key: object.data.value}\"
  - {name: later, resource: laters.example.com, prefix: /later/}";
    for (name, key, value) in [
        ("a", "k", "1"),
        ("b", "k", "2"),
        ("draft", "d", "draft"),
        ("empty", "", ""),
        ("skipped", "s", ""),
        ("hidden", "h", ""),
        ("long", &"l".repeat(1025), ""),
        ("broken", "kept", "1"),
    ] {
        tenant.kube.create(&note(namespace, name, key, value)).await;
    }
    tenant.kube.label(&note(namespace, "hidden", "", ""), "hidden", "yes").await;
    sync_once(tenant.ksr_with(config)).await;
    tenant.kube.patch(&note(namespace, "broken", "", ""), json!({"data": {"value": null}})).await;
    tenant.kube.create(&note(namespace, "new", "n", "1")).await;

    let explain =
        async |words: &str, code| run(tenant.ksr_with(config), &format!("explain -n {namespace} {words}"), code).await;
    for (words, code, said) in [
        ("notes a", 0, "custom/notes stored /notes/k"),
        ("configmap/a", 0, "custom/notes stored /notes/k"),
        ("notes b", 1, &format!("conflict /notes/k is given by {namespace}/a and {namespace}/b")),
        ("notes new", 1, "missing /notes/n is not in etcd; no leader"),
        ("notes nobody", 1, "no key it is not in the cluster"),
        ("notes a,b=c", 1, "no key it is not in the cluster"),
        ("notes a -n other", 1, "the namespace other is not in `namespaces.include`"),
        ("notes hidden", 1, "label-selector `!hidden`"),
        ("notes skipped", 1, "field-selector `metadata.name!=skipped`"),
        ("notes draft", 1, "the filter `object.data.value != 'draft'` is false"),
        ("notes empty", 1, "`entries` gives no key"),
        ("notes long", 1, "longer than 1024 bytes"),
        ("notes broken", 1, "filter: No such key: value"),
        ("notes broken", 1, "left over /notes/kept"),
        ("later x", 1, "does not serve laters.example.com"),
        ("pods x", 1, "v1/pods no key the reflector is off; add its schema"),
    ] {
        assert_has(&rows(&explain(words, code).await.stdout).join("\n"), said);
    }
    assert_has(&explain("notes", 2).await.stderr, "name too");
    assert_has(&explain("ntoes a", 2).await.stderr, "did you mean `notes`?");
}

#[tokio::test]
async fn follows_a_pod_through_each_built_in_reflector() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let launch = || tenant.ksr_with("schemas: [contiv, v1]");
    let web = with(pod(namespace, "web"), json!({"metadata": {"labels": {"a": "1"}}}));
    tenant.kube.create(&web).await;
    sync_once(launch()).await;
    let explain = async |code| {
        run(launch(), &format!("explain po web -n {namespace} -o json"), code).await.json()["reflectors"].take()
    };

    let found = explain(0).await;
    assert_eq!(
        column(&found, "reflector"),
        json!(["contiv/pods", "contiv/sfc-pods", "v1/pods", "v1/pods-by-node", "v1/firewall", "v1/addresses"])
    );
    assert_eq!(column(&found, "reason"), json!([null, "no_entries", null, "off", "off", "off"]));
    assert_eq!(
        found[2]["keys"],
        json!([{"key": format!("{V1}pods/{namespace}/web"), "state": "stored", "detail": ""}])
    );
    assert_eq!(found[0]["keys"][0]["state"], "stored");

    tenant.kube.label(&web, "a", "2").await;
    assert_eq!(explain(0).await[2]["keys"][0]["state"], "differs");
    tenant.kube.delete(&web).await;
    let found = explain(1).await;
    assert_eq!((&found[2]["reason"], &found[2]["keys"][0]["state"]), (&json!("not_in_cluster"), &json!("left_over")));
}
