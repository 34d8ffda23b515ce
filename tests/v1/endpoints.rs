//! Tests EndpointSlices and Endpoints in the `v1` schema.

use harness::World;
use harness::objects::{endpoint_slice, endpoints, node, pod, service, with};
use ksr::client::{Client, Watch};
use ksr::v1::{EndpointSlice, Endpoints};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn unset_conditions_have_kubernetes_meaning() {
    let (tenant, _ksr) = reflected("").await;
    let target = json!({"kind": "Pod", "namespace": "shop", "name": "web-0", "uid": "0a"});
    let more = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "web"}}, "addressType": "IPv6",
        "ports": [{"name": "dns", "port": 53, "protocol": "UDP", "appProtocol": "dns"}, {"name": "any"}],
        "endpoints": [
            {"addresses": ["fd00:1::5"]},
            {
                "addresses": ["fd00:1::6"], "conditions": {"ready": false, "serving": false, "terminating": true},
                "hostname": "web-0", "nodeName": "node-1", "zone": "a", "targetRef": target,
                "hints": {"forZones": [{"name": "b"}], "forNodes": [{"name": "node-2"}]},
            },
        ],
    });
    let slice = with(endpoint_slice(&tenant.namespace, "web-x"), more);
    tenant.kube.create(&slice).await;
    let mut leaving = json!({
        "addresses": ["fd00:1::6"], "terminating": true, "hostname": "web-0", "node": "node-1", "zone": "a",
        "forZones": ["b"], "target": target,
    });
    if minor_version(&tenant.kube).await >= 34 {
        leaving["forNodes"] = json!(["node-2"]);
    }
    let expected = json!({
        "service": "web", "addressType": "ADDRESS_TYPE_IPV6",
        "endpoints": [{"addresses": ["fd00:1::5"], "ready": true, "serving": true}, leaving],
        "ports": [
            {"name": "dns", "protocol": "PROTOCOL_UDP", "port": 53, "appProtocol": "dns"},
            {"name": "any", "protocol": "PROTOCOL_TCP"},
        ],
    });
    becomes::<EndpointSlice>(&tenant.store, &slice, expected).await;
}

#[tokio::test]
async fn endpoints_are_off_until_turned_on() {
    let (tenant, mut ksr) = reflected("").await;
    let subset = json!({
        "addresses": [{"ip": "10.1.0.5", "hostname": "web-0", "nodeName": "node-1"}],
        "notReadyAddresses": [{"ip": "10.1.0.6"}], "ports": [{"port": 80}],
    });
    let web = with(endpoints(&tenant.namespace, "web"), json!({"subsets": [subset]}));
    tenant.kube.create(&web).await;
    assert!(ksr.reflector("v1/endpoints").await.is_null() && ksr.reflector("v1/endpointslices").await.is_object());
    ksr.terminate().await;

    let _ksr = start(&tenant, "resources: {endpoints: true}").await;
    let addresses =
        json!([{"ip": "10.1.0.5", "ready": true, "hostname": "web-0", "node": "node-1"}, {"ip": "10.1.0.6"}]);
    let expected = json!({"subsets": [{"addresses": addresses, "ports": [{"protocol": "PROTOCOL_TCP", "port": 80}]}]});
    becomes::<Endpoints>(&tenant.store, &web, expected).await;
}

/// Returns the address, port, zone and readiness of each endpoint of the service `web`.
fn backends(slices: &Watch<EndpointSlice>) -> Vec<(&str, Option<u32>, &str, bool)> {
    let of_web = slices.objects().into_iter().flat_map(|all| all.values()).filter(|slice| slice.service == "web");
    let mut all: Vec<_> = of_web
        .flat_map(|slice| {
            slice.endpoints.iter().map(|end| (&*end.addresses[0], slice.ports[0].port, &*end.zone, end.ready))
        })
        .collect();
    all.sort_unstable();
    all
}

#[tokio::test]
async fn the_real_controller_manager_makes_the_slices() {
    let world = World::start(KSR).await;
    let _controller = world.api.start_controllers("endpointslice");
    let _ksr = world.ksr().args(&["--schema", "v1"]).spawn();

    let zoned = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "a"}}});
    world.kube.create(&with(node("node-1"), zoned)).await;
    let spec = json!({
        "selector": {"app": "web"}, "ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 80, "targetPort": "http"}],
    });
    world.kube.create(&with(service("default", "web"), json!({"spec": spec}))).await;
    let containers = json!([{"name": "app", "image": "app", "ports": [{"name": "http", "containerPort": 8080}]}]);
    let more = json!({
        "metadata": {"labels": {"app": "web"}}, "spec": {"nodeName": "node-1", "containers": containers},
        "status": {"phase": "Running", "podIP": "10.1.0.5", "podIPs": [{"ip": "10.1.0.5"}, {"ip": "fd00:1::5"}]},
    });
    let web = with(pod("default", "web-0"), more);
    world.kube.create(&web).await;

    let mut slices = Client::new([world.etcd.endpoint()]).unwrap().watch::<EndpointSlice>();
    let both = |ready| [("10.1.0.5", Some(8080), "a", ready), ("fd00:1::5", Some(8080), "a", ready)];
    events_until(&mut slices, |slices, _| backends(slices) == both(false)).await;
    world.kube.set_status(&web, json!({"conditions": [{"type": "Ready", "status": "True"}]})).await;
    events_until(&mut slices, |slices, _| backends(slices) == both(true)).await;
    world.kube.delete(&web).await;
    events_until(&mut slices, |slices, _| backends(slices).is_empty()).await;
}
