//! Tests how values change the rendered objects. A bad value stops Helm, with a message that names it.

use harness::objects::with;
use serde_json::{Value, json};

use crate::chart::{NAME, find, render, text};

fn own_etcds(more: Value) -> Value {
    with(json!({"etcd": {"perReplica": {"enabled": true}}}), more)
}

#[test]
fn mistakes_are_refused_by_name() {
    let tls = json!({"secretName": "tls", "keyKey": ""});
    let no_files = json!({"secretName": "tls", "caKey": "", "certKey": "", "keyKey": ""});
    let firewall = |more| json!({"config": with(json!({"schemas": ["v1"], "resources": {"firewall": true}}), more)});
    for (values, named) in [
        (json!({"replica": 2}), "'replica'"),
        (json!({"etcd": {"endpoint": ["etcd.example:2379"]}}), "'endpoint'"),
        (json!({"config": {"resyncPeriod": "5m"}}), "'resyncPeriod'"),
        (json!({"config": {"resync-period": "5"}}), "/config/resync-period"),
        (json!({"config": {"schemas": ["v2"]}}), "/config/schemas/0"),
        (json!({"config": {"resources": {"pod": false}}}), "'pod'"),
        (json!({"config": {"custom": [{"name": "a", "resource": "*", "prefix": "/a/"}]}}), "/config/custom/0/resource"),
        (json!({"config": {"etcd": {"password": "plain"}}}), "'password'"),
        (json!({"config": {"schemas": []}}), "nothing is left to reflect"),
        (json!({"etcd": {"auth": {"secretName": "login"}}}), "set etcd.endpoints too"),
        (json!({"etcd": {"endpoints": ["etcd.example:2379"], "tls": tls}}), "both or neither"),
        (json!({"etcd": {"endpoints": ["etcd.example:2379"], "tls": no_files}}), "write https://"),
        (json!({"etcd": {"bundled": {"tls": {"secretName": "server"}}}}), "etcd.tls.secretName"),
        (json!({"hostNetwork": true, "networkPolicy": {"enabled": true}}), "add an ipBlock"),
        (firewall(json!({"namespaces": {"exclude": ["shop"]}})), "would hide objects from the firewall"),
        (firewall(json!({"resources": {"networkpolicies": {"label-selector": "a"}}})), "on networkpolicies"),
        (own_etcds(json!({"etcd": {"endpoints": ["etcd.example:2379"]}})), "remove etcd.endpoints"),
        (own_etcds(json!({"resources": {"limits": {"memory": "2Gi"}}})), "etcd.perReplica.resources.ksr"),
        (own_etcds(json!({"config": {"schemas": ["contiv", "v1"]}})), "remove contiv"),
        (own_etcds(json!({"port": 65535})), "needs the next port"),
        (
            own_etcds(json!({"etcd": {"perReplica": {"issuer": {"name": "a"}, "agentNamespaces": ["b"]}}})),
            "ClusterIssuer",
        ),
        (json!({"dnsPolicy": "default"}), "/dnsPolicy"),
        (json!({"serviceAccount": {"create": false}}), "serviceAccount.name"),
    ] {
        let error = render("reflector", &values).unwrap_err();
        assert!(error.contains(named), "{values}: {error}");
    }
}

#[test]
fn the_defaults_suit_either_family_and_any_runtime() {
    let objects = render("reflector", &json!({})).unwrap();
    let config: Value = serde_saphyr::from_str(text(&find(&objects, "ConfigMap", NAME)["data"]["ksr.yaml"])).unwrap();
    assert_eq!(config["http"]["listen"], ":9191");
    // CRI-O refuses a name that does not start with a host.
    let pod = &find(&objects, "Deployment", &format!("{NAME}-etcd"))["spec"]["template"]["spec"];
    assert!(text(&pod["containers"][0]["image"]).split('/').next().unwrap().contains('.'));
}

#[test]
fn the_dns_policy_follows_the_host_network_unless_it_is_given() {
    for (values, policy) in [
        (json!({}), json!(null)),
        (json!({"hostNetwork": true}), json!("ClusterFirstWithHostNet")),
        (json!({"hostNetwork": true, "dnsPolicy": "Default"}), json!("Default")),
    ] {
        let objects = render("reflector", &values).unwrap();
        assert_eq!(find(&objects, "Deployment", NAME)["spec"]["template"]["spec"]["dnsPolicy"], policy);
    }
}

#[test]
fn prometheus_is_told_of_tls_on_the_admin_port() {
    let values = json!({"tls": {"secretName": "admin"}, "monitoring": {"serviceMonitor": {"enabled": true}}});
    let objects = render("reflector", &values).unwrap();
    let endpoint = &find(&objects, "ServiceMonitor", NAME)["spec"]["endpoints"][0];
    assert_eq!([&endpoint["scheme"], &endpoint["tlsConfig"]["ca"]["secret"]["name"]], ["https", "admin"]);
}

#[test]
fn the_host_network_is_the_default_only_where_the_firewall_could_lock_out_the_replicas() {
    let firewall = json!({"config": {"schemas": ["v1"], "resources": {"firewall": true}}});
    for (values, expected) in [
        (own_etcds(json!({})), json!(null)),
        (own_etcds(firewall.clone()), json!(true)),
        (own_etcds(with(firewall.clone(), json!({"hostNetwork": false}))), json!(null)),
        (firewall, json!(null)),
    ] {
        let objects = render("reflector", &values).unwrap();
        assert_eq!(find(&objects, "Deployment", NAME)["spec"]["template"]["spec"]["hostNetwork"], expected, "{values}");
    }
}

#[test]
fn the_bundled_etcd_gets_the_priority_and_a_gateway_unless_agents_must_write() {
    let tls = json!({"tls": {"secretName": "client"}, "bundled": {"tls": {"secretName": "server"}}});
    for (schemas, may_write, containers) in [(&["v1"][..], false, 2), (&["v1"], true, 1), (&["contiv", "v1"], false, 1)]
    {
        let etcd = with(tls.clone(), json!({"bundled": {"agentsMayWrite": may_write}}));
        let values = json!({"etcd": etcd, "config": {"schemas": schemas}, "priorityClassName": "high"});
        let objects = render("reflector", &values).unwrap();
        let pod = &find(&objects, "Deployment", &format!("{NAME}-etcd"))["spec"]["template"]["spec"];
        assert_eq!(
            (pod["containers"].as_array().unwrap().len(), text(&pod["priorityClassName"])),
            (containers, "high")
        );
    }
}

#[test]
fn the_network_policy_admits_agents_to_the_replicas() {
    let agents = json!([{"ipBlock": {"cidr": "192.0.2.0/24"}}]);
    let objects =
        render("reflector", &own_etcds(json!({"networkPolicy": {"enabled": true, "etcdFrom": agents}}))).unwrap();
    let port = &find(&objects, "Deployment", NAME)["spec"]["template"]["spec"]["containers"][0]["ports"][1];
    let expected = json!([{"from": agents, "ports": [{"port": port["containerPort"]}]}]);
    assert_eq!(find(&objects, "NetworkPolicy", NAME)["spec"]["ingress"], expected);
}
