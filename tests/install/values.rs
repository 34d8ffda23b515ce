//! Bad values stop Helm, with a message that names them.

use serde_json::json;

use crate::chart::render;

#[test]
fn mistakes_are_refused_by_name() {
    let tls = json!({"secretName": "tls", "keyKey": ""});
    let no_files = json!({"secretName": "tls", "caKey": "", "certKey": "", "keyKey": ""});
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
        (json!({"serviceAccount": {"create": false}}), "serviceAccount.name"),
    ] {
        let error = render("reflector", &values).unwrap_err();
        assert!(error.contains(named), "{values}: {error}");
    }
}
