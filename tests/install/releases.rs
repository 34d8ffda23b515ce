//! Installs into a namespace that enforces the restricted level, and runs ksr as installed.

use harness::etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Certificate, Client, ConnectOptions, Identity, TlsOptions,
};
use harness::objects::{self, namespace, namespaced, with};
use harness::{ApiServer, Authority, CONTIV, Etcd, Store, V1, World, eventually, free_port, helm, repository, reqwest};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::KSR;
use crate::chart::{NAME, install, items, text};
use crate::pod::Pod;

const OWN_NAMESPACE: &str = "reflector";

async fn restrict(api: &ApiServer) {
    let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    api.admin.create(&with(namespace(OWN_NAMESPACE), labels)).await;
}

async fn installed(api: &ApiServer, values: Value) -> Pod<'_> {
    restrict(api).await;
    install(api, OWN_NAMESPACE, &with(json!({"etcd": {"endpoints": ["etcd.example:2379"]}}), values));
    let pod = Pod::of(api, OWN_NAMESPACE, NAME).await;
    pod.admit().await.unwrap();
    pod
}

#[tokio::test]
async fn the_plain_manifests_sync_and_a_laxer_pod_is_refused() {
    let world = World::start(KSR).await;
    let manifests = std::fs::read_to_string(repository().join("deploy/ksr.yaml")).unwrap();
    world.api.kubectl(&["apply", "-f", "-"], &manifests).unwrap();
    let mut pod = Pod::of(&world.api, "ksr-system", "ksr").await;
    pod.admit().await.unwrap();

    let _ksr = pod.run_ksr(&world.etcd.endpoint()).await;
    world.kube.create(&objects::pod("default", "web")).await;
    world.store.wait_for(&format!("{CONTIV}k8s/pod/web/namespace/default")).await;

    pod.object["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = json!(true);
    assert!(pod.admit().await.unwrap_err().contains("violates PodSecurity"));
}

#[tokio::test]
async fn with_no_values_it_syncs_into_the_bundled_etcd() {
    let api = ApiServer::started().await;
    restrict(&api).await;
    assert!(install(&api, OWN_NAMESPACE, &json!({})).contains("for trials only"));
    let bundled = format!("{NAME}-etcd");
    let ksr = Pod::of(&api, OWN_NAMESPACE, NAME).await;
    let etcd = Pod::of(&api, OWN_NAMESPACE, &bundled).await;
    for (name, pod) in [(NAME, &ksr), (&bundled, &etcd)] {
        let admitted = pod.admit().await.unwrap();
        let service = api.admin.get(&format!("/api/v1/namespaces/{OWN_NAMESPACE}/services/{name}")).await;
        assert_eq!(service["spec"]["selector"], admitted["metadata"]["labels"]);
        assert_eq!(service["spec"]["ports"][0]["targetPort"], admitted["spec"]["containers"][0]["ports"][0]["name"]);
    }
    let config = api.admin.get(&format!("/api/v1/namespaces/{OWN_NAMESPACE}/configmaps/{NAME}")).await;
    assert!(text(&config["data"]["ksr.yaml"]).contains(&format!("{bundled}.{OWN_NAMESPACE}.svc:2379")));

    let port = free_port();
    let volume = TempDir::new().unwrap();
    let _etcd = etcd.run_etcd(port, &volume).await;
    let endpoint = format!("127.0.0.1:{port}");
    let _ksr = ksr.run_ksr(&endpoint).await;
    let store = Store(Client::connect([endpoint], None).await.unwrap());
    store.wait_for(&format!("{CONTIV}k8s/namespace/{OWN_NAMESPACE}")).await;

    // A full etcd must stay in its Service, because it still serves reads.
    let mut member = AlarmOptions::new();
    member.with_member(1);
    store.0.maintenance_client().alarm(AlarmAction::Activate, AlarmType::Nospace, Some(member)).await.unwrap();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    for (path, code) in [("/health", 503), (text(&etcd.container()["readinessProbe"]["httpGet"]["path"]), 200)] {
        assert_eq!(http.get(format!("http://127.0.0.1:{port}{path}")).send().await.unwrap().status(), code);
    }
}

#[tokio::test]
async fn every_name_that_helm_takes_for_a_release_installs() {
    let api = ApiServer::started().await;
    restrict(&api).await;
    let longest = format!("1.{}", "a".repeat(51));
    for (release, has_own_etcds) in [("1st", false), ("a.b", true), ("123", true), (&longest, true)] {
        let values = json!({"etcd": {"perReplica": {"enabled": has_own_etcds}}});
        helm(&["install", release], OWN_NAMESPACE, &values, Some(&api)).unwrap();
    }
}

#[tokio::test]
async fn two_replicas_sync_v1_and_a_custom_reflector() {
    let world = World::start(KSR).await;
    let custom = json!({
        "name": "flags", "resource": "configmaps", "prefix": "/flags/", "label-selector": "flag",
        "entries": "{object.metadata.name: object.data}\n",
    });
    let values = json!({
        "replicas": 2,
        "config": {"schemas": ["v1"], "encoding": "json", "custom": [custom], "http": {"debug-routes": true}},
        "monitoring": {"dashboard": {"enabled": true}},
        "tolerations": [{"operator": "Exists"}], "podLabels": {"team": "net"}, "podAnnotations": {"a": "b"},
    });
    let pod = installed(&world.api, values).await;
    let _ksr = pod.run_ksr(&world.etcd.endpoint()).await;

    let flag = json!({"metadata": {"labels": {"flag": "1"}}, "data": {"fast": "yes"}});
    world.kube.create(&namespaced("v1", "ConfigMap", "default", "path", flag)).await;
    world.kube.create(&objects::endpoint_slice("default", "web")).await;
    world.store.wait_for_field("/flags/path", "/fast", "yes").await;
    world.store.wait_for_field(&format!("{V1}endpointslices/default/web"), "/metadata/name", "web").await;
    assert_eq!(world.store.count(CONTIV).await, 0);

    let budget =
        world.kube.get(&format!("/apis/policy/v1/namespaces/{OWN_NAMESPACE}/poddisruptionbudgets/{NAME}")).await;
    let spreads = items(&pod.object["spec"]["topologySpreadConstraints"]).map(|spread| &spread["labelSelector"]);
    let selectors: Vec<_> = spreads.chain([&budget["spec"]["selector"]]).collect();
    assert_eq!(selectors.len(), 3);
    let labels = &pod.object["metadata"]["labels"];
    for selector in selectors {
        assert_eq!(with(labels.clone(), selector["matchLabels"].clone()), *labels);
    }
}

#[tokio::test]
async fn a_namespace_list_syncs_with_roles_alone() {
    let world = World::start(KSR).await;
    for name in ["shop", "bank", "other"] {
        world.kube.create(&namespace(name)).await;
        world.kube.create(&objects::pod(name, "web")).await;
    }
    let config = json!({"schemas": ["v1"], "namespaces": {"include": ["shop", "bank"]}});
    let _ksr = installed(&world.api, json!({"config": config})).await.run_ksr(&world.etcd.endpoint()).await;
    assert_eq!(world.store.keys(&format!("{V1}pods/")).await, ["bank/web", "shop/web"]);

    let account = format!("--as=system:serviceaccount:{OWN_NAMESPACE}:{NAME}");
    for forbidden in [["pods", "--namespace=other"], ["nodes", "-A"], ["secrets", "--namespace=shop"]] {
        let error = world.api.kubectl(&["get", forbidden[0], forbidden[1], &account], "").unwrap_err();
        assert!(error.contains("Forbidden"), "{error}");
    }
}

#[tokio::test]
async fn certificates_and_a_login_come_from_secrets() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let read = |name: &str| std::fs::read_to_string(path(name)).unwrap();
    let authority = Authority::new(&folder.path().join("ca.crt"));
    // etcd treats a certificate's name as a user. "nobody" is not a user, so ksr needs the password too.
    for name in ["server", "root", "nobody"] {
        authority.issue(folder.path(), name);
    }
    let mut etcd = Etcd::new(&[
        "--client-cert-auth",
        &format!("--trusted-ca-file={}", path("ca.crt")),
        &format!("--cert-file={}", path("server.crt")),
        &format!("--key-file={}", path("server.key")),
    ]);
    let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read("ca.crt")));
    etcd.options = ConnectOptions::new().with_tls(tls.identity(Identity::from_pem(read("root.crt"), read("root.key"))));
    etcd.scheme = "https";
    let (api, ()) = tokio::join!(ApiServer::started(), etcd.start());
    let mut store = etcd.store().await;
    store.0.role_add("root").await.unwrap();
    store.0.user_add("root", "open sesame", None).await.unwrap();
    store.0.user_grant_role("root", "root").await.unwrap();
    store.0.auth_enable().await.unwrap();

    let pod = installed(&api, json!({"etcd": {"tls": {"secretName": "tls"}, "auth": {"secretName": "login"}}})).await;
    for (name, data) in [
        ("tls", json!({"ca.crt": read("ca.crt"), "tls.crt": read("nobody.crt"), "tls.key": read("nobody.key")})),
        ("login", json!({"username": "root", "password": "open sesame"})),
    ] {
        api.admin.create(&namespaced("v1", "Secret", OWN_NAMESPACE, name, json!({"stringData": data}))).await;
    }
    let _ksr = pod.run_ksr(&etcd.endpoint()).await;
    store.wait_for(&format!("{CONTIV}k8s/namespace/{OWN_NAMESPACE}")).await;
}

#[tokio::test]
async fn the_bundled_etcd_keeps_its_data_behind_tls_and_the_admin_port_has_tls_too() {
    let api = ApiServer::started().await;
    let folder = TempDir::new().unwrap();
    let volume = TempDir::new().unwrap();
    let authority = Authority::new(&folder.path().join("ca.crt"));
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    restrict(&api).await;
    for name in ["server", "client", "admin"] {
        authority.issue(folder.path(), name);
        let data = json!({"ca.crt": read("ca.crt"), "tls.crt": read(&format!("{name}.crt")), "tls.key": read(&format!("{name}.key"))});
        api.admin.create(&namespaced("v1", "Secret", OWN_NAMESPACE, name, json!({"stringData": data}))).await;
    }
    api.admin
        .create(&namespaced("v1", "ConfigMap", OWN_NAMESPACE, "more", json!({"data": {"other.yaml": "unused"}})))
        .await;
    let agents = json!({"namespaceSelector": {"matchLabels": {"agents": "yes"}}});
    let notes = install(
        &api,
        OWN_NAMESPACE,
        &json!({
            "etcd": {"tls": {"secretName": "client"}, "bundled": {"tls": {"secretName": "server"}, "persistence": {"enabled": true}}},
            "tls": {"secretName": "admin"},
            "networkPolicy": {"enabled": true, "etcdFrom": [agents]},
            "extraEnv": [{"name": "KSR_SCHEMA", "value": "v1,contiv"}, {"name": "KSR_RESOURCES", "value": "namespaces"}],
            "extraVolumes": [{"name": "more", "configMap": {"name": "more"}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more", "readOnly": true}],
        }),
    );
    assert!(!notes.contains("trials") && !notes.contains("goes with its pod"), "{notes}");
    let bundled = format!("{NAME}-etcd");
    let ksr = Pod::of(&api, OWN_NAMESPACE, NAME).await;
    let etcd = Pod::of(&api, OWN_NAMESPACE, &bundled).await;
    let labels = [ksr.admit().await, etcd.admit().await].map(|pod| pod.unwrap()["metadata"]["labels"].take());
    let claim = text(&etcd.object["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]);
    api.admin.get(&format!("/api/v1/namespaces/{OWN_NAMESPACE}/persistentvolumeclaims/{claim}")).await;

    let policy = async |name| {
        api.admin.get(&format!("/apis/networking.k8s.io/v1/namespaces/{OWN_NAMESPACE}/networkpolicies/{name}")).await["spec"]
            .take()
    };
    let policies = [policy(NAME).await, policy(&bundled).await];
    assert_eq!(policies.each_ref().map(|policy| &policy["podSelector"]["matchLabels"]), labels.each_ref());
    assert!(policies[0]["ingress"].is_null());
    assert_eq!(policies[1]["ingress"][0]["from"], json!([{"podSelector": {"matchLabels": labels[0]}}, agents]));

    let port = free_port();
    let admin_port = free_port();
    let server = etcd.run_etcd(port, &volume).await;
    let launch = ksr.launch_ksr(&format!("127.0.0.1:{port}")).await;
    assert!(launch.folder.path().join("more/other.yaml").exists());
    let process = launch.env("KSR_LISTEN", format!("127.0.0.1:{admin_port}")).spawn_as_is(admin_port, None);
    let probe = &ksr.container()["readinessProbe"]["httpGet"];
    let url = format!("{}://127.0.0.1:{admin_port}{}", text(&probe["scheme"]), text(&probe["path"]));
    let trusted = reqwest::Certificate::from_pem(read("ca.crt").as_bytes()).unwrap();
    let https = reqwest::Client::builder().no_proxy().add_root_certificate(trusted).build().unwrap();
    eventually("the probe passes", async || https.get(&url).send().await.is_ok_and(|reply| reply.status() == 200))
        .await;

    drop((process, server));
    let _server = etcd.run_etcd(port, &volume).await;
    let has_key = async |tls| {
        let mut client =
            Client::connect([format!("https://127.0.0.1:{port}")], Some(ConnectOptions::new().with_tls(tls)))
                .await
                .ok()?;
        Some(client.get(format!("{V1}namespaces/{OWN_NAMESPACE}"), None).await.ok()?.count() == 1)
    };
    let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read("ca.crt")));
    let identity = Identity::from_pem(read("client.crt"), read("client.key"));
    eventually("the key is still there", async || has_key(tls.clone().identity(identity.clone())).await == Some(true))
        .await;
    assert_eq!(has_key(tls).await, None);
}
