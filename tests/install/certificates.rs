//! Tests the certificates that the chart makes, or has cert-manager make.

use harness::objects::{namespace, with};
use harness::{ApiServer, helm};
use serde_json::{Value, json};

use crate::chart::{NAME, RELEASE, find, items, render, text};

const OWN_NAMESPACE: &str = "reflector";

fn per_replica(more: Value) -> Value {
    json!({"etcd": {"perReplica": with(json!({"enabled": true}), more)}})
}

#[tokio::test]
async fn an_upgrade_keeps_them_until_they_are_due_and_then_keeps_the_authority() {
    let api = ApiServer::started().await;
    for name in [OWN_NAMESPACE, "agents"] {
        api.admin.create(&namespace(name)).await;
    }
    let secret = async |namespace: &str, suffix: &str| {
        api.admin.get(&format!("/api/v1/namespaces/{namespace}/secrets/{NAME}-{suffix}")).await["data"].take()
    };
    let upgrade = async || {
        let values = per_replica(json!({"agentNamespaces": ["agents", OWN_NAMESPACE]}));
        helm(&["upgrade", "--install", RELEASE], OWN_NAMESPACE, &values, Some(&api)).unwrap();
        assert_eq!(secret("agents", "agent").await, secret(OWN_NAMESPACE, "agent").await);
        [secret(OWN_NAMESPACE, "agent").await, secret(OWN_NAMESPACE, "gateway").await]
    };
    let kubectl =
        |line: String| api.kubectl(&Vec::from_iter(line.split(' ').chain(["-n", OWN_NAMESPACE])), "").unwrap();

    let first = upgrade().await;
    assert_eq!(Vec::from_iter(first[0].as_object().unwrap().keys()), ["ca.crt", "endpoint", "tls.crt", "tls.key"]);
    assert_ne!(first[0]["tls.key"], first[1]["tls.key"]);
    kubectl(format!("delete secret {NAME}-agent"));
    assert_eq!(upgrade().await, first);

    kubectl(format!("annotate secret {NAME}-ca ksr/renew-after-"));
    let renewed = upgrade().await;
    for (old, new) in first.iter().zip(&renewed) {
        assert!(old["ca.crt"] == new["ca.crt"] && old["tls.crt"] != new["tls.crt"] && old["tls.key"] != new["tls.key"]);
    }
    assert_eq!(upgrade().await, renewed);

    kubectl(format!("delete secret {NAME}-ca"));
    assert_ne!(upgrade().await[0]["ca.crt"], first[0]["ca.crt"]);
}

#[test]
fn with_an_issuer_cert_manager_fills_every_secret_that_the_pods_mount() {
    let issuer = json!({"name": "internal", "kind": "ClusterIssuer"});
    let objects =
        render(OWN_NAMESPACE, &per_replica(json!({"issuer": issuer, "agentNamespaces": ["agents"]}))).unwrap();
    let volumes = &find(&objects, "Deployment", NAME)["spec"]["template"]["spec"]["volumes"];
    let mounted = Vec::from_iter(items(volumes).filter_map(|volume| volume["secret"]["secretName"].as_str()));
    assert_eq!(mounted.len(), 2);
    for name in mounted {
        let spec = &find(&objects, "Certificate", name)["spec"];
        assert_eq!([&spec["secretName"], &spec["issuerRef"]["name"]], [name, "internal"]);
    }
    let of_kind = |kind| objects.iter().filter(move |object| object["kind"] == kind);
    assert_eq!(of_kind("Certificate").filter(|each| each["metadata"]["namespace"] == "agents").count(), 1);
    let keys = of_kind("Secret").flat_map(|secret| secret["data"].as_object().unwrap().keys());
    assert_eq!(Vec::from_iter(keys), ["endpoint", "endpoint"]);
}

#[tokio::test]
async fn an_upgrade_can_name_the_services_address_and_is_refused_where_it_would_cut_off_agents() {
    let api = ApiServer::started().await;
    api.admin.create(&namespace(OWN_NAMESPACE)).await;
    let upgrade = |values: Value| helm(&["upgrade", "--install", RELEASE], OWN_NAMESPACE, &values, Some(&api));
    let get = async |rest: &str| api.admin.get(&format!("/api/v1/namespaces/{OWN_NAMESPACE}/{rest}")).await;
    upgrade(json!({})).unwrap();
    assert!(upgrade(per_replica(json!({}))).unwrap_err().contains("install a second release"));
    api.kubectl(&["delete", "deployment", "-n", OWN_NAMESPACE, &format!("{NAME}-etcd")], "").unwrap();
    let firewall = json!({"config": {"resources": {"firewall": true}}});
    assert!(upgrade(with(per_replica(json!({})), firewall)).unwrap().contains("cannot resolve the store's name"));

    let gateway = format!("secrets/{NAME}-gateway");
    let before = get(&gateway).await["data"].take();
    let address = get(&format!("services/{NAME}-etcd")).await["spec"]["clusterIP"].take();
    assert!(upgrade(per_replica(json!({"clusterIP": "10.96.0.77"}))).unwrap_err().contains(text(&address)));
    upgrade(per_replica(json!({"clusterIP": address}))).unwrap();
    let after = get(&gateway).await["data"].take();
    assert!(before["ca.crt"] == after["ca.crt"] && before["tls.crt"] != after["tls.crt"]);
}
