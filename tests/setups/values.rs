//! Tests values that the API server accepts and passes on as they were written.

use harness::objects::{self, namespaced, with};
use harness::reqwest::Method;
use harness::{CONTIV, Tenant, V1, eventually};
use serde_json::json;

use crate::support::*;

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, u8::try_from(bytes.len()).unwrap()], bytes].concat()
}

#[tokio::test]
async fn bytes_that_are_not_text_cost_no_key_and_are_replaced_where_they_are_stored() {
    let tenant = Tenant::start(KSR).await;
    let namespace = &tenant.namespace;
    let annotation = |name: &[u8]| field(12, &[field(1, name), field(2, b"caf\xc3")].concat());
    let policy = field(1, &[field(1, b"deny"), annotation(b"kept"), annotation(b"other")].concat());
    let kind = [field(1, b"networking.k8s.io/v1"), field(2, b"NetworkPolicy")].concat();
    let request =
        tenant.kube.http.post(tenant.kube.url.clone() + &objects::collection_path(&objects::policy(namespace, "")));
    let request = request.bearer_auth(&tenant.kube.token).header("content-type", "application/vnd.kubernetes.protobuf");
    request
        .body([b"k8s\0".to_vec(), field(1, &kind), field(2, &policy)].concat())
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();

    let _ksr = tenant.ksr_with("schemas: [contiv, v1]\nencoding: json\nannotations: [kept]").ready().await;
    let stored = tenant.store.json(&format!("{V1}networkpolicies/{namespace}/deny")).await;
    assert_eq!(stored["metadata"]["annotations"], json!({"kept": "caf\u{fffd}"}));
    assert_eq!(tenant.store.json(&format!("{CONTIV}k8s/policy/deny/namespace/{namespace}")).await["name"], "deny");
}

#[tokio::test]
async fn v1_has_every_address_in_canonical_form_and_contiv_has_it_as_written() {
    let world = harness::World::start(KSR).await;
    let ip = "10.96.020.030";
    let range = "10.096.20.30/16";
    let balancer =
        json!({"type": "LoadBalancer", "clusterIP": ip, "externalIPs": [ip], "loadBalancerSourceRanges": [range]});
    let container =
        json!({"name": "app", "image": "app", "ports": [{"containerPort": 1, "hostPort": 1, "hostIP": ip}]});
    for object in [
        with(
            objects::service("default", "it"),
            json!({"spec": balancer, "status": {"loadBalancer": {"ingress": [{"ip": ip}]}}}),
        ),
        with(
            objects::pod("default", "it"),
            json!({"spec": {"containers": [container]}, "status": {"podIP": ip, "hostIP": ip}}),
        ),
        with(objects::endpoints("default", "it"), json!({"subsets": [{"addresses": [{"ip": ip}]}]})),
        with(objects::endpoint_slice("default", "it"), json!({"endpoints": [{"addresses": [ip]}]})),
        with(
            objects::policy("default", "it"),
            json!({"spec": {"ingress": [{"from": [{"ipBlock": {"cidr": "010.0.0.0/8", "except": [range]}}]}]}}),
        ),
        with(
            objects::node("it"),
            json!({"spec": {"podCIDR": range}, "status": {"addresses": [{"type": "InternalIP", "address": ip}]}}),
        ),
    ] {
        world.kube.create(&object).await;
    }
    let _ksr = world.ksr().config("schemas: [contiv, v1]\nencoding: json\nresources: {endpoints: true}").ready().await;

    for (key, addresses, ranges) in [
        ("services/default/it", 3, 1),
        ("pods/default/it", 3, 0),
        ("endpoints/default/it", 1, 0),
        ("endpointslices/default/it", 1, 0),
        ("networkpolicies/default/it", 0, 1),
        ("nodes/it", 1, 1),
    ] {
        let value = world.store.json(&format!("{V1}{key}")).await.to_string();
        let counts = ["\"10.96.20.30\"", "\"10.96.0.0/16\"", "\"010."].map(|text| value.matches(text).count());
        assert_eq!(counts, [addresses, ranges, 0], "{key}: {value}");
    }
    assert_eq!(world.store.json(&format!("{CONTIV}k8s/service/it/namespace/default")).await["cluster_ip"], ip);
}

#[tokio::test]
async fn numbers_in_a_custom_resource_keep_their_value() {
    const NUMBERS: &str = "[99.08701741838819,9007199254740993,-9223372036854775808,5e-324]";
    let tenant = Tenant::start(KSR).await;
    let group = format!("{}.example.com", tenant.namespace);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": "Gauge", "plural": "gauges"}, "versions": [version]});
    let metadata = json!({"name": format!("gauges.{group}")});
    tenant.kube.create(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})).await;
    let numbers = json!([99.08701741838819, 9007199254740993_i64, i64::MIN, 5e-324]);
    let gauge = namespaced(&format!("{group}/v1"), "Gauge", &tenant.namespace, "it", json!({"numbers": numbers}));
    eventually("it is created", async || {
        tenant.kube.send(Method::POST, &objects::collection_path(&gauge), Some(&gauge)).await.is_ok()
    })
    .await;

    let entry = |name, rest| format!("{{name: {name}, resource: gauges.{group}, prefix: /{name}/, {rest}}}");
    let entries = [entry("whole", ""), entry("shaped", "entries: '{\"it\": object.numbers}'")].join(", ");
    let _ksr = tenant.ksr_with(&format!("schemas: []\ncustom: [{entries}]")).spawn();
    for key in [format!("/whole/{}/it", tenant.namespace), "/shaped/it".to_owned()] {
        tenant.store.wait_for(&key).await;
        let stored = tenant.store.get(&key).await.unwrap();
        assert!(stored.value_str().unwrap().contains(NUMBERS), "{:?}", stored.value_str());
    }
}
