//! Tests how values change the rendered objects. A bad value stops Helm, with a message that names it.

use harness::objects::with;
use serde_json::json;

use crate::chart::{NAME, find, render, text};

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
    let config: serde_json::Value =
        serde_saphyr::from_str(text(&find(&objects, "ConfigMap", NAME)["data"]["ksr.yaml"])).unwrap();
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
