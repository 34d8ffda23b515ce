//! Tests services in the `v1` schema.

use harness::objects::{namespaced, service, with};
use ksr::v1::Service;
use serde_json::{Value, json};

use crate::support::*;

/// Returns the defaults of a service's unset fields, merged with `more`.
fn defaults(more: Value) -> Value {
    let defaults = json!({
        "internalTrafficPolicy": "TRAFFIC_POLICY_CLUSTER", "externalTrafficPolicy": "TRAFFIC_POLICY_CLUSTER",
        "trafficDistribution": "TRAFFIC_DISTRIBUTION_NO_PREFERENCE", "sessionAffinity": "SESSION_AFFINITY_NONE",
    });
    with(defaults, more)
}

#[tokio::test]
async fn a_dual_stack_load_balancer() {
    let (tenant, _ksr) = reflected("").await;
    let spec = json!({
        "type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"],
        "selector": {"app": "web"}, "externalIPs": ["198.51.100.7"], "publishNotReadyAddresses": true,
        "internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local", "trafficDistribution": "PreferClose",
        "sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 60}},
        "loadBalancerSourceRanges": ["203.0.113.0/24"], "loadBalancerClass": "example.com/edge",
        "ports": [
            {"name": "grpc", "port": 443, "targetPort": "api", "appProtocol": "kubernetes.io/h2c"},
            {"name": "diameter", "port": 3868, "targetPort": 3869, "protocol": "SCTP"},
        ],
    });
    let ingress =
        json!([{"ip": "198.51.100.1"}, {"ip": "198.51.100.2", "ipMode": "Proxy"}, {"hostname": "lb.example.com"}]);
    let status = json!({"loadBalancer": {"ingress": ingress}});
    let web = with(service(&tenant.namespace, "web"), json!({"spec": spec, "status": status}));
    let given = tenant.kube.create(&web).await["spec"].clone();
    let minor = minor_version(&tenant.kube).await;
    let expected = json!({
        "type": "TYPE_LOAD_BALANCER", "clusterIps": [given["clusterIPs"][0], given["clusterIPs"][1]],
        "ipFamilies": ["IP_FAMILY_IPV6", "IP_FAMILY_IPV4"],
        "selector": {"app": "web"}, "externalIps": ["198.51.100.7"], "publishNotReadyAddresses": true,
        "internalTrafficPolicy": "TRAFFIC_POLICY_LOCAL", "externalTrafficPolicy": "TRAFFIC_POLICY_LOCAL",
        "trafficDistribution":
            if minor >= 31 { "TRAFFIC_DISTRIBUTION_PREFER_SAME_ZONE" } else { "TRAFFIC_DISTRIBUTION_NO_PREFERENCE" },
        "sessionAffinity": "SESSION_AFFINITY_CLIENT_IP", "sessionAffinitySeconds": 60,
        "healthCheckNodePort": given["healthCheckNodePort"],
        "loadBalancerSourceRanges": ["203.0.113.0/24"], "loadBalancerClass": "example.com/edge",
        "ports": [
            {"name": "grpc", "protocol": "PROTOCOL_TCP", "port": 443, "targetPortName": "api",
             "nodePort": given["ports"][0]["nodePort"], "appProtocol": "kubernetes.io/h2c"},
            {"name": "diameter", "protocol": "PROTOCOL_SCTP", "port": 3868, "targetPort": 3869,
             "nodePort": given["ports"][1]["nodePort"]},
        ],
        "loadBalancerIngress": [
            {"ip": "198.51.100.1", "ipMode": "IP_MODE_VIP"},
            {"ip": "198.51.100.2", "ipMode": if minor >= 30 { "IP_MODE_PROXY" } else { "IP_MODE_VIP" }},
            {"hostname": "lb.example.com", "ipMode": "IP_MODE_NONE"},
        ],
    });
    becomes::<Service>(&tenant.store, &web, expected).await;
}

#[tokio::test]
async fn headless_and_external_name_services_have_no_cluster_address() {
    let (tenant, _ksr) = reflected("").await;
    let with_spec = |name, spec| namespaced("v1", "Service", &tenant.namespace, name, json!({"spec": spec}));
    let headless = with_spec("db", json!({"clusterIP": "None", "selector": {"app": "db"}}));
    let alias = with_spec("mail", json!({"type": "ExternalName", "externalName": "mail.example.com"}));
    tenant.kube.create(&headless).await;
    tenant.kube.create(&alias).await;
    let expected = json!({"type": "TYPE_CLUSTER_IP", "headless": true, "ipFamilies": ["IP_FAMILY_IPV4"], "selector": {"app": "db"}});
    becomes::<Service>(&tenant.store, &headless, defaults(expected)).await;
    let expected = json!({"type": "TYPE_EXTERNAL_NAME", "externalName": "mail.example.com"});
    becomes::<Service>(&tenant.store, &alias, defaults(expected)).await;
}
