//! Tests the files in `config/recipes`, each run unchanged.

use std::collections::BTreeSet;
use std::process::Command;

use harness::objects::{namespaced, node, service, with};
use harness::{Ksr, Process, Tenant, World, eventually_eq, free_port, repository, reqwest, tool};
use serde_json::{Value, json};

use crate::support::*;

async fn run_recipe(tenant: &Tenant, name: &str) -> Ksr {
    let ksr = tenant.ksr().env("KSR_CONFIG", repository().join(format!("config/recipes/{name}.yaml"))).spawn();
    ksr.wait_for_state(&format!("custom/{name}"), "synced").await;
    assert_eq!(ksr.reflector(&format!("custom/{name}")).await["problems"], json!([]));
    ksr
}

#[tokio::test]
async fn widgets() {
    let tenant = Tenant::start(KSR).await;
    install(&tenant.kube, &definition("example.com", "Widget", &["v1"])).await;
    for (name, spec) in [
        ("full", json!({"enabled": true, "colour": "red", "sizes": [1, 2]})),
        ("plain", json!({"enabled": true, "colour": "blue"})),
        ("off", json!({"colour": "grey"})),
    ] {
        tenant
            .kube
            .create(&namespaced("example.com/v1", "Widget", &tenant.namespace, name, json!({"spec": spec})))
            .await;
    }
    let _ksr = run_recipe(&tenant, "widgets").await;
    assert_eq!(
        texts(&tenant.store, &format!("/widgets/{}/", tenant.namespace)).await,
        json!({"full/colour": "red", "full/sizes": "[1,2]", "plain/colour": "blue", "plain/sizes": "[]"})
    );
}

#[tokio::test]
async fn httproutes() {
    let tenant = Tenant::start(KSR).await;
    // The API server requires this annotation for every group under k8s.io.
    let approval = json!({"metadata": {"annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}}});
    install(&tenant.kube, &with(definition("gateway.networking.k8s.io", "HTTPRoute", &["v1"]), approval)).await;
    let spec = json!({
        "parentRefs": [{"name": "edge"}], "hostnames": ["shop.example.com"],
        "rules": [{"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], "backendRefs": [{"name": "web", "port": 80}]}],
    });
    let route =
        namespaced("gateway.networking.k8s.io/v1", "HTTPRoute", &tenant.namespace, "shop", json!({"spec": spec}));
    tenant.kube.create(&route).await;
    let _ksr = run_recipe(&tenant, "httproutes").await;
    let key = format!("/gateway/httproutes/{}/shop", tenant.namespace);
    assert_eq!(tenant.store.json(&key).await, spec);
    tenant.kube.delete(&route).await;
    tenant.store.wait_until_gone(&key).await;
}

/// No request is routed through this Traefik, so it connects only to etcd.
struct Traefik {
    process: Process,
    port: u16,
}

impl Traefik {
    fn start(etcd: &str) -> Self {
        let port = free_port();
        let mut command = Command::new(tool("traefik"));
        command.env_clear().args([
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
            "--api.insecure=true",
            "--providers.providersthrottleduration=10ms",
            &format!("--providers.etcd.endpoints={etcd}"),
            &format!("--entrypoints.traefik.address=127.0.0.1:{port}"),
            &format!("--entrypoints.web.address=127.0.0.1:{}", free_port()),
        ]);
        Self { process: Process::spawn(&mut command), port }
    }

    /// Returns the rule and the sorted servers of each enabled router from etcd, or null while Traefik's API is not up.
    async fn routes(&self) -> Value {
        assert!(!self.process.has_exited(), "Traefik has exited");
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let Ok(reply) = http.get(format!("http://127.0.0.1:{}/api/rawdata", self.port)).send().await else {
            return Value::Null;
        };
        let all: Value = serde_json::from_str(&reply.text().await.unwrap()).unwrap_or_default();
        let Some(routers) = all["routers"].as_object() else { return Value::Null };
        let ours = routers.iter().filter(|(name, router)| name.ends_with("@etcd") && router["status"] == "enabled");
        ours.map(|(_, router)| {
            let service = &all["services"][format!("{}@etcd", router["service"].as_str().unwrap())];
            let servers = service["loadBalancer"]["servers"].as_array().into_iter().flatten();
            let urls: BTreeSet<_> = servers.map(|server| server["url"].as_str().unwrap()).collect();
            (router["rule"].as_str().unwrap(), Vec::from_iter(urls).join(" "))
        })
        .collect()
    }
}

#[tokio::test]
async fn traefik_routes_to_annotated_services() {
    let tenant = Tenant::start(KSR).await;
    let kube = &tenant.kube;
    let annotated = |name, host, spec| {
        let annotations = json!({"traefik.example.com/host": host});
        with(service(&tenant.namespace, name), json!({"metadata": {"annotations": annotations}, "spec": spec}))
    };
    kube.create(&service(&tenant.namespace, "private")).await;
    kube.create(&annotated("headless", "headless.example.com", json!({"clusterIP": "None"}))).await;
    kube.create(&annotated("greedy", "a`) || PathPrefix(`/", json!({}))).await;
    let _ksr = run_recipe(&tenant, "traefik").await;
    let traefik = Traefik::start(&tenant.etcd.endpoint());
    let expect = async |routes| eventually_eq("Traefik has the routes", async || traefik.routes().await, routes).await;
    expect(json!({})).await;

    let shop = kube.create(&annotated("shop", "shop.example.com", json!({}))).await;
    let six = kube.create(&annotated("six", "six.example.com", json!({"ipFamilies": ["IPv6"]}))).await;
    let [shop_ip, six_ip] = [&shop, &six].map(|service| service["spec"]["clusterIP"].as_str().unwrap());
    let six_route = json!({"Host(`six.example.com`)": format!("http://[{six_ip}]:80")});
    expect(with(six_route.clone(), json!({"Host(`shop.example.com`)": format!("http://{shop_ip}:80")}))).await;

    kube.delete(&shop).await;
    expect(six_route).await;
    kube.delete(&six).await;
    expect(json!({})).await;
}

#[tokio::test]
async fn traefik_routes_straight_to_ready_pods() {
    let world = World::start(KSR).await;
    let kube = &world.kube;
    let _controller = world.api.start_controllers("endpointslice");
    let spec = json!({
        "selector": {"app": "shop"}, "ipFamilyPolicy": "RequireDualStack",
        "ports": [{"name": "admin", "port": 81}, {"name": "http", "port": 80, "targetPort": "http"}],
    });
    let labels = json!({"traefik.example.com/host": "shop.example.com"});
    kube.create(&node("node-1")).await;
    kube.create(&with(service("default", "shop"), json!({"metadata": {"labels": labels}, "spec": spec}))).await;
    let ksr = world.ksr().env("KSR_CONFIG", repository().join("config/recipes/traefik-pods.yaml")).ready().await;
    let traefik = Traefik::start(&world.etcd.endpoint());
    let expect = async |routes| eventually_eq("Traefik has the routes", async || traefik.routes().await, routes).await;

    let pods = [ready_pod("shop", "four", "192.0.2.1"), ready_pod("shop", "six", "2001:db8::f")];
    for pod in &pods {
        kube.create(pod).await;
    }
    expect(json!({"Host(`shop.example.com`)": "http://192.0.2.1:8080 http://[2001:db8::f]:8080"})).await;
    kube.set_status(&pods[0], json!({"conditions": [{"type": "Ready", "status": "False"}]})).await;
    expect(json!({"Host(`shop.example.com`)": "http://[2001:db8::f]:8080"})).await;
    kube.delete(&pods[1]).await;
    expect(json!({})).await;
    assert_eq!(ksr.metric("ksr_errors_total").await, 0.0);
}
