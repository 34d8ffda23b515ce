//! Tests settings that stop ksr at startup. The kubeconfig is missing, so ksr connects to nothing.

use harness::Launch;
use harness::objects::with;
use serde_json::{Value, json};

use crate::support::KSR;

async fn assert_refused(yaml: &str, parts: &[&str]) {
    let ran = Launch::new(KSR).env("KUBECONFIG", "absent").config(yaml).run().await;
    assert!(ran.code == 2 && parts.iter().all(|part| ran.stderr.contains(part)), "{yaml}\n{parts:?}\n{ran:?}");
}

/// The second of two entries has the fault.
async fn assert_entry_refused(fault: Value, why: &str) {
    let first = json!({"name": "first", "resource": "configmaps", "prefix": "/first/deep/"});
    let second = with(json!({"name": "second", "resource": "configmaps", "prefix": "/second/"}), fault);
    let place = format!("ksr.yaml: custom[1] ({})", second["name"]);
    assert_refused(&format!("custom: [{first}, {second}]"), &[&place, why]).await;
}

#[tokio::test]
async fn a_syntax_error_has_its_position() {
    assert_entry_refused(json!({"filter": "object.spec.a == == 1"}), "filter: line 1, column 18").await;
    assert_entry_refused(json!({"entries": "{\n  'a': 1,\n  'b' 2\n}"}), "entries: line 3, column 7").await;
}

#[tokio::test]
async fn an_unknown_function_or_variable_stops_the_start_and_the_check() {
    let deleting = |filter| json!({"filter": filter, "on-error": "delete"});
    assert_entry_refused(deleting("isIP(object.data.one)"), "filter: there is no function `isIP`").await;
    assert_entry_refused(deleting("has(objet.data)"), "did you mean `object`?").await;
    let config = "custom: [{name: a, resource: pods, prefix: /a/, filter: isIP(cluster)}]";
    let ran = Launch::new(KSR).env("KUBECONFIG", "absent").config(config).args(&["check"]).run().await;
    assert!(ran.code == 2 && ran.stderr.contains("isIP"), "{ran:?}");
}

#[tokio::test]
async fn a_prefix_must_be_a_folder_of_its_own() {
    for (prefix, why) in [
        ("", "everything"),
        ("/", "everything"),
        ("/registry", "API server"),
        ("/registry/widgets/", "API server"),
        ("/second", "end it with '/'"),
        ("/second/../registry/", "has a part"),
        ("/first/", "belongs to custom/first"),
        ("/first/deep/", "belongs to custom/first"),
        ("/first/deep/er/", "belongs to custom/first"),
        ("/vnf-agent/", "overlaps"),
        ("/ksr/", "belongs to ksr"),
        ("/ksr/v1/another-cluster/", "belongs to ksr"),
        ("/contiv-ksr/election/", "belongs to ksr"),
    ] {
        assert_entry_refused(json!({"prefix": prefix}), why).await;
    }
}

#[tokio::test]
async fn a_prefix_is_shared_only_if_both_entries_say_so() {
    assert_entry_refused(json!({"prefix": "/first/deep/", "shared": true}), "set `shared: true` on both").await;
}

#[tokio::test]
async fn names_must_be_plain_and_distinct() {
    assert_entry_refused(json!({"name": "first"}), "an earlier entry has it").await;
    assert_entry_refused(json!({"name": "a/b"}), "lower-case letters").await;
    assert_entry_refused(json!({"version": "example.com/v1"}), "write it alone").await;
}

#[tokio::test]
async fn secrets_are_refused_however_they_are_spelt() {
    assert_entry_refused(json!({"resource": "secrets"}), "allow-secrets: true").await;
    assert_entry_refused(json!({"resource": "secrets", "version": "v1"}), "allow-secrets: true").await;
    for resource in ["Secrets", "secrets.", "configmaps/../secrets", "secrets?"] {
        assert_entry_refused(json!({"resource": resource}), "plural name").await;
    }
}

#[tokio::test]
async fn a_selection_that_cannot_work_is_refused() {
    assert_refused("resources: {pod: false}", &["did you mean `pods`?"]).await;
    assert_refused("namespaces: {include: [a], exclude: [b]}", &["not both"]).await;
    assert_refused("namespaces: {include: ['team-*']}", &["without patterns"]).await;
    assert_refused("resources: {pods-by-node: {label-selector: a=b}}", &["resources.pods"]).await;
    assert_refused("schemas: []", &["nothing is left"]).await;
}
