//! Tests network policies in the `v1` schema.

use harness::objects::{policy, with};
use ksr::v1::NetworkPolicy;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn nothing_of_a_policy_is_lost() {
    let (tenant, _ksr) = reflected("").await;
    let expressions = |operators: [&str; 4]| {
        json!([
            {"key": "a", "operator": operators[0], "values": ["1", "2"]},
            {"key": "b", "operator": operators[1], "values": ["3"]},
            {"key": "c", "operator": operators[2]},
            {"key": "d", "operator": operators[3]},
        ])
    };
    let peers = json!([
        {"podSelector": {"matchLabels": {"app": "web"}}, "namespaceSelector": {"matchLabels": {"team": "shop"}}},
        {"podSelector": {}},
        {"namespaceSelector": {}},
        {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}},
    ]);
    let ports = json!([{"port": 8000, "endPort": 8999}, {"port": "dns", "protocol": "UDP"}, {"protocol": "SCTP"}]);
    let spec = json!({
        "podSelector": {"matchExpressions": expressions(["In", "NotIn", "Exists", "DoesNotExist"])},
        "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers}],
    });
    let db = with(policy(&tenant.namespace, "db"), json!({"spec": spec}));
    tenant.kube.create(&db).await;
    let operators = ["OPERATOR_IN", "OPERATOR_NOT_IN", "OPERATOR_EXISTS", "OPERATOR_DOES_NOT_EXIST"];
    let ports = json!([
        {"protocol": "PROTOCOL_TCP", "number": 8000, "endPort": 8999},
        {"protocol": "PROTOCOL_UDP", "name": "dns"},
        {"protocol": "PROTOCOL_SCTP"},
    ]);
    let expected = json!({
        "podSelector": {"matchExpressions": expressions(operators)}, "policyTypes": ["TYPE_INGRESS", "TYPE_EGRESS"],
        "ingress": [{"peers": peers, "ports": ports}], "egress": [{"peers": peers}],
    });
    becomes::<NetworkPolicy>(&tenant.store, &db, expected).await;
}

#[tokio::test]
async fn no_rule_differs_from_an_empty_rule() {
    let (tenant, _ksr) = reflected("").await;
    let deny = policy(&tenant.namespace, "deny-all");
    let allow = with(policy(&tenant.namespace, "allow-all"), json!({"spec": {"ingress": [{}]}}));
    tenant.kube.create(&deny).await;
    tenant.kube.create(&allow).await;
    let isolating = json!({"podSelector": {}, "policyTypes": ["TYPE_INGRESS"]});
    becomes::<NetworkPolicy>(&tenant.store, &deny, isolating.clone()).await;
    becomes::<NetworkPolicy>(&tenant.store, &allow, with(isolating, json!({"ingress": [{}]}))).await;
}
