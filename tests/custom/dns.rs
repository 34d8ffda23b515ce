//! Tests the DNS recipe by querying the real CoreDNS.

use harness::objects::{endpoint_slice, endpoints, node, service, with};
use harness::{ApiServer, Etcd, World, eventually_eq, repository};
use serde_json::{Value, json};
use simple_dns::TYPE::{A, AAAA, CNAME, PTR, SRV, TXT};

use crate::coredns::{CoreDns, NO_SUCH_NAME, RECIPE, RELEASED_RECIPE, launch};
use crate::support::*;

/// Cluster 1 has the addresses 10.96.1.x and 10.1.0.x, and so on.
async fn fill(api: &ApiServer, number: u8) {
    let ports =
        json!([{"name": "http", "port": 80, "targetPort": "http"}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let addresses = [format!("10.96.{number}.10"), format!("fd00:96::{number}10")];
    let specs = [
        (
            "web",
            json!({"clusterIP": addresses[0], "clusterIPs": addresses, "ipFamilyPolicy": "RequireDualStack", "ports": ports}),
        ),
        ("db", json!({"clusterIP": "None", "selector": {"app": "db"}, "ports": [ports[0]]})),
        ("alias", json!({"type": "ExternalName", "externalName": "web.default.svc.cluster.local"})),
    ];
    api.admin.create(&node("node-1")).await;
    for (name, spec) in specs {
        api.admin.create(&with(service("default", name), json!({"spec": spec}))).await;
    }
    api.admin.create(&db(number)).await;
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    api.admin.create(&with(ready_pod("db", "starting", &format!("10.{number}.0.9")), not_ready)).await;
}

fn db(number: u8) -> Value {
    ready_pod("db", &format!("db-{number}"), &format!("10.{number}.0.5"))
}

#[tokio::test]
async fn one_name_answers_for_two_clusters_through_scaling_deletes_a_restart_and_a_wipe() {
    let (east, west, mut etcd) = tokio::join!(ApiServer::started(), ApiServer::started(), Etcd::started(&[]));
    let _controllers = [&east, &west].map(|api| api.start_controllers("endpointslice"));
    tokio::join!(fill(&east, 1), fill(&west, 2));
    let dns = CoreDns::on_etcd(&etcd);
    let endpoint = etcd.endpoint();
    let store = etcd.store().await;
    let launch = |api, cluster| launch(RECIPE, api, &endpoint, cluster);
    let mut east_ksr = launch(&east, "east").spawn();
    let mut west_ksr = launch(&west, "west").spawn();

    dns.expect(A, "web~", &["10.96.1.10", "10.96.2.10"]).await;
    dns.expect(AAAA, "web~", &["fd00:96::110", "fd00:96::210"]).await;
    dns.expect(SRV, "_http._tcp.web~", &["web~:80"]).await;
    dns.expect(SRV, "_dns._udp.web~", &["web~:53"]).await;
    dns.expect(PTR, "10.2.96.10.in-addr.arpa", &["web~"]).await;
    dns.expect(PTR, &format!("0.1.1.{}6.9.0.0.0.0.d.f.ip6.arpa", "0.".repeat(21)), &["web~"]).await;
    dns.expect(CNAME, "alias~", &["web~"]).await;
    dns.expect(A, "alias~", &["10.96.1.10", "10.96.2.10", "web~"]).await;
    dns.expect(TXT, "dns-version.cluster.local", &["1.1.0"]).await;
    dns.expect(A, "db~", &["10.1.0.5", "10.2.0.5"]).await;
    dns.expect(A, "db-2.db~", &["10.2.0.5"]).await;
    dns.expect(SRV, "_http._tcp.db~", &["db-1.db~:8080", "db-2.db~:8080"]).await;
    dns.expect(PTR, "5.0.1.10.in-addr.arpa", &["db-1.db~"]).await;
    dns.expect(A, "starting.db~", NO_SUCH_NAME).await;
    for ksr in [&east_ksr, &west_ksr] {
        ksr.wait_until_leading().await;
        assert_eq!((ksr.metric("ksr_key_conflicts").await, ksr.metric("ksr_objects_not_stored").await), (0.0, 0.0));
    }

    for pod in [db(1), ready_pod("db", "starting", "")] {
        east.admin.delete(&pod).await;
    }
    dns.expect(A, "db~", &["10.2.0.5"]).await;
    dns.expect(PTR, "5.0.1.10.in-addr.arpa", NO_SUCH_NAME).await;
    east.admin.delete(&service("default", "alias")).await;
    west.admin.delete(&service("default", "web")).await;
    dns.expect(A, "web~", &["10.96.1.10"]).await;
    dns.expect(A, "alias~", &["10.96.1.10", "web~"]).await;
    assert!(store.history("/skydns/local/cluster/svc/default/alias").await.iter().all(Option::is_some));

    east_ksr.terminate().await;
    east.admin.create(&ready_pod("db", "db-3", "10.1.0.6")).await;
    let untouched = store.revisions("/skydns/local/cluster/svc/default/web/").await;
    let _east_ksr = launch(&east, "east").ready().await;
    dns.expect(A, "db~", &["10.1.0.6", "10.2.0.5"]).await;
    assert_eq!(store.revisions("/skydns/local/cluster/svc/default/web/").await, untouched);

    let before = texts(&store, "/skydns/").await;
    etcd.wipe();
    etcd.start().await;
    eventually_eq("every record is back", async || texts(&store, "/skydns/").await, before).await;
    dns.expect(A, "db~", &["10.1.0.6", "10.2.0.5"]).await;
    for (api, cluster) in [(&east, "east"), (&west, "west")] {
        eventually_eq("diff finds nothing", async || launch(api, cluster).args(&["diff"]).run().await.code, 0).await;
    }

    west_ksr.terminate().await;
    let purge = launch(&west, "west").env("KSR_KUBECONFIG", "absent").args(&["purge", "--yes"]).run().await;
    assert_eq!(purge.code, 0, "{purge:?}");
    dns.expect(A, "db~", &["10.1.0.6"]).await;
    dns.expect(A, "alias~", NO_SUCH_NAME).await;
    dns.expect(A, "kubernetes~", &["10.96.0.1"]).await;
    assert!(store.keys("").await.iter().all(|key| !key.contains("west")));
}

#[tokio::test]
async fn clusters_move_from_the_released_recipe_one_at_a_time_and_no_name_is_lost() {
    let (east, west, etcd) = tokio::join!(ApiServer::started(), ApiServer::started(), Etcd::started(&[]));
    let _controllers = [&east, &west].map(|api| api.start_controllers("endpointslice"));
    tokio::join!(fill(&east, 1), fill(&west, 2));
    let dns = CoreDns::on_etcd(&etcd);
    let store = etcd.store().await;
    let all_answer = async || {
        dns.expect(A, "web~", &["10.96.1.10", "10.96.2.10"]).await;
        dns.expect(SRV, "_http._tcp.web~", &["web~:80"]).await;
        dns.expect(A, "alias~", &["10.96.1.10", "10.96.2.10", "web~"]).await;
        dns.expect(A, "db~", &["10.1.0.5", "10.2.0.5"]).await;
        dns.expect(SRV, "_http._tcp.db~", &["db-1.db~:8080", "db-2.db~:8080"]).await;
        dns.expect(PTR, "5.0.2.10.in-addr.arpa", &["db-2.db~"]).await;
    };
    let clusters = [(&east, "east"), (&west, "west")];
    let mut ksrs = clusters.map(|(api, cluster)| launch(RELEASED_RECIPE, api, &etcd.endpoint(), cluster).spawn());
    all_answer().await;
    let released_keys = store.keys("/skydns/").await;

    for (ksr, (api, cluster)) in ksrs.iter_mut().zip(clusters) {
        ksr.terminate().await;
        *ksr = launch(RECIPE, api, &etcd.endpoint(), cluster).ready().await;
        store.wait_for(&format!("/skydns/local/cluster/svc/default/kubernetes/{cluster}-10-96-0-1_443")).await;
        all_answer().await;
    }
    dns.expect(SRV, "db~", &["db-1.db~:8080", "db-2.db~:8080"]).await;
    dns.expect(SRV, "web~", &["web~:53", "web~:80"]).await;
    for key in released_keys {
        assert!(store.history(&key).await.iter().all(Option::is_some), "{key} was deleted");
    }
    for ksr in &ksrs {
        eventually_eq("no conflict is left", async || ksr.metric("ksr_key_conflicts").await, 0.0).await;
    }
}

fn headless(name: &str, spec: Value) -> Value {
    let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}]);
    with(service("default", name), json!({"spec": with(json!({"clusterIP": "None", "ports": ports}), spec)}))
}

#[tokio::test]
async fn an_endpoints_names_follow_from_its_service() {
    let world = World::start(KSR).await;
    let kube = &world.kube;
    let _controllers = world.api.start_controllers("endpointslice,endpointslicemirroring");
    let dns = CoreDns::on_etcd(&world.etcd);
    let launch = || launch(RECIPE, &world.api, &world.etcd.endpoint(), "eu.east");
    let _ksr = launch().ready().await;
    let selects_db = json!({"selector": {"app": "db"}});
    for object in [node("node-1"), headless("all", selects_db.clone()), ready_pod("db", "db-0", "10.1.0.2")] {
        kube.create(&object).await;
    }
    dns.expect(PTR, "2.0.1.10.in-addr.arpa", &["10-1-0-2.all~"]).await;
    let db = kube.create(&headless("db", selects_db)).await;
    dns.expect(PTR, "2.0.1.10.in-addr.arpa", &["db-0.db~"]).await;
    kube.create(&ready_pod("db", "db-1", "10.1.0.3")).await;
    dns.expect(SRV, "db~", &["db-0.db~:8080", "db-1.db~:8080"]).await;
    let explained = launch().args(&["explain", "svc", "db"]).run().await;
    assert!(explained.stdout.contains("/skydns/arpa/in-addr/10/1/0/3"), "{explained:?}");

    let alias =
        json!({"type": "ExternalName", "externalName": "db.example.invalid", "clusterIP": "", "clusterIPs": null});
    kube.patch(&db, json!({"spec": alias})).await;
    kube.delete(&ready_pod("db", "db-0", "")).await;
    dns.expect(A, "db~", &["db.example.invalid"]).await;
    dns.expect(A, "db-0.db~", NO_SUCH_NAME).await;
    dns.expect(PTR, "3.0.1.10.in-addr.arpa", &["10-1-0-3.all~"]).await;

    kube.create(&headless("outside", json!({}))).await;
    let subset =
        json!({"addresses": [{"ip": "192.0.2.1"}, {"ip": "2001:db8:5:6::"}], "ports": [{"name": "http", "port": 81}]});
    kube.create(&with(endpoints("default", "outside"), json!({"subsets": [subset]}))).await;
    dns.expect(A, "outside~", &["192.0.2.1"]).await;
    dns.expect(SRV, "outside~", &["192-0-2-1.outside~:81", "2001-db8-5-6--0.outside~:81"]).await;
    dns.expect(AAAA, "2001-db8-5-6--0.outside~", &["2001:db8:5:6::"]).await;
}

#[tokio::test]
async fn a_namespace_whose_services_cannot_be_read_keeps_its_keys_and_holds_up_no_other() {
    let world = World::start(KSR).await;
    let slice = |namespace, address: &str| {
        let labels = json!({"kubernetes.io/service-name": "db"});
        with(
            endpoint_slice(namespace, "db"),
            json!({"metadata": {"labels": labels}, "endpoints": [{"addresses": [address]}]}),
        )
    };
    for (namespace, address) in [("default", "10.1.0.2"), ("kube-public", "10.2.0.2")] {
        world.kube.create(&with(headless("db", json!({})), json!({"metadata": {"namespace": namespace}}))).await;
        world.kube.create(&slice(namespace, address)).await;
    }
    let recipe = std::fs::read_to_string(repository().join(RECIPE)).unwrap();
    let launch = || world.ksr().config(&format!("{recipe}namespaces: {{include: [default, kube-public]}}"));
    let folder = |namespace| format!("/skydns/local/cluster/svc/{namespace}/db/");
    let mut ksr = launch().ready().await;
    world.store.wait_for(&(folder("kube-public") + "10-2-0-2/default-10-2-0-2")).await;
    ksr.terminate().await;
    let before = world.store.revisions(&folder("kube-public")).await;

    let kubectl = |line: &str| world.api.kubectl(&Vec::from_iter(line.split(' ')), "").unwrap();
    let allow = |namespace: &str, resource: &str| {
        kubectl(&format!("create role {resource} -n {namespace} --verb list,watch --resource {resource}"));
        kubectl(&format!(
            "create rolebinding {resource} -n {namespace} --role {resource} --serviceaccount default:dns"
        ));
    };
    kubectl("create serviceaccount dns");
    kubectl("create role identity -n kube-system --verb get --resource namespaces");
    kubectl("create rolebinding identity -n kube-system --role identity --serviceaccount default:dns");
    for (namespace, resource) in
        [("default", "endpointslices"), ("default", "services"), ("kube-public", "endpointslices")]
    {
        allow(namespace, resource);
    }
    let token = world.api.token("default", "dns").await;
    let kubeconfig = world.api.kubeconfig_for(json!({"token": token}), world.api.port);
    let ksr = launch().env("KSR_KUBECONFIG", kubeconfig).spawn();
    world.kube.patch(&slice("default", ""), slice("default", "10.1.0.3")).await;
    world.store.wait_for(&(folder("default") + "10-1-0-3/default-10-1-0-3")).await;
    world.store.wait_until_gone(&(folder("default") + "10-1-0-2/default-10-1-0-2")).await;
    allow("kube-public", "services");
    ksr.wait_until_leading().await;
    assert_eq!(world.store.revisions(&folder("kube-public")).await, before);
}

#[tokio::test]
async fn a_slice_that_would_give_millions_of_keys_costs_no_other_its_names() {
    let world = World::start(KSR).await;
    let dns = CoreDns::on_etcd(&world.etcd);
    let ksr = launch(RECIPE, &world.api, &world.etcd.endpoint(), "east").ready().await;
    let slice = |name, addresses: u32, ports: u32| {
        let endpoint = |number| json!({"addresses": [std::net::Ipv4Addr::from_bits(0x0a01_0001 + number)]});
        let port = |number| json!({"name": format!("p{number}"), "port": number});
        let more = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "db"}},
            "endpoints": Vec::from_iter((0..addresses).map(endpoint)), "ports": Vec::from_iter((1..=ports).map(port)),
        });
        with(endpoint_slice("default", name), more)
    };
    for object in [headless("db", json!({})), slice("huge", 1000, 2000), slice("small", 1, 1)] {
        world.kube.create(&object).await;
    }
    dns.expect(SRV, "db~", &["10-1-0-1.db~:1"]).await;
    ksr.wait_for_log("max-growth-mib").await;
    world.kube.patch(&slice("huge", 0, 0), slice("huge", 2, 1)).await;
    dns.expect(A, "db~", &["10.1.0.1", "10.1.0.2"]).await;

    let full = with(slice("full", 1000, 10), json!({"metadata": {"labels": {"kubernetes.io/service-name": "other"}}}));
    world.kube.create(&full).await;
    dns.expect(PTR, "232.3.1.10.in-addr.arpa", &["10-1-3-232.other~"]).await;
}

#[tokio::test]
async fn settings_that_do_not_go_with_a_domain_are_refused() {
    for (fields, says) in [
        ("resource: pods, dns-domain: cluster.local", "give services or endpointslices.discovery.k8s.io"),
        ("resource: services, dns-domain: ''", "it is empty"),
        ("resource: services, dns-domain: a/b", "such as cluster.local"),
        ("resource: services, dns-domain: cluster.local, filter: 'true'", "remove those"),
    ] {
        let config = format!("custom: [{{name: dns, prefix: /skydns/, {fields}}}]");
        let ran = harness::Launch::new(KSR).config(&config).args(&["preview", "-f", "-"]).run().await;
        assert!(ran.code == 2 && ran.stderr.contains(says), "{ran:?}");
    }
}
