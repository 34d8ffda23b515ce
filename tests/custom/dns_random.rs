//! Compares the DNS recipe with CoreDNS's `kubernetes` plugin, on seeded random services that real controllers look after.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fastrand::Rng;
use harness::objects::{endpoint_slice, endpoints, id, node, pod, service, with};
use harness::{Kube, World, eventually_eq};
use serde_json::{Value, json};
use simple_dns::TYPE::{self, A, AAAA, CNAME, PTR, SRV};

use crate::coredns::{CoreDns, NO_SUCH_NAME, RECIPE, full, launch};
use crate::support::*;

const SERVICES: usize = 8;
const PODS: usize = 10;
const HOSTNAMES: [&str; 3] = ["a", "b", "c"];
const CHANGES_PER_ROUND: usize = 14;

/// These are the objects that the test has made, by kind and name.
#[derive(Default)]
struct Objects(BTreeMap<String, Value>);

fn pod_addresses(number: usize) -> [String; 2] {
    [format!("10.1.0.{}", number + 1), format!("fd00:1::{}", number + 1)]
}

fn cluster_ips(number: usize) -> [String; 2] {
    [format!("10.96.1.{}", number + 1), format!("fd00:96::10{}", number + 1)]
}

fn pick<T: Clone>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())].clone()
}

fn service_name(random: &mut Rng) -> String {
    format!("s{}", random.usize(..SERVICES))
}

fn ports(random: &mut Rng) -> Value {
    let choices = [
        json!([{"port": 80}]),
        json!([{"name": "http", "port": 81}]),
        json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "http", "port": 53}]),
        json!([{"name": "http", "port": 80}, {"name": "dns", "port": 53}]),
    ];
    pick(random, &choices)
}

fn external_name(random: &mut Rng) -> Value {
    let names = [full(&(service_name(random) + "~")), "outside.invalid".to_owned(), "192.0.2.9".to_owned()];
    json!({"type": "ExternalName", "externalName": pick(random, &names), "clusterIP": "", "clusterIPs": null, "ipFamilyPolicy": null, "ipFamilies": null})
}

fn random_service(random: &mut Rng) -> Value {
    let number = random.usize(..SERVICES);
    let families = random.usize(1..=2);
    let mut spec = json!({
        "ports": ports(random), "publishNotReadyAddresses": random.u8(..4) == 0,
        "ipFamilyPolicy": if families == 1 { "SingleStack" } else { "RequireDualStack" },
    });
    if random.bool() {
        spec["ports"][0]["targetPort"] = pick(random, &[json!(8080), json!("main")]);
    }
    if random.u8(..4) > 0 {
        spec["selector"] = json!({"app": pick(random, &["x", "y"])});
    }
    let addresses = cluster_ips(number);
    let kind = match random.u8(..8) {
        0 => external_name(random),
        1 => json!({"clusterIP": "None", "ports": []}),
        2..5 => json!({"clusterIP": "None"}),
        _ => json!({"clusterIP": addresses[0], "clusterIPs": addresses[..families]}),
    };
    with(service("default", &format!("s{number}")), json!({"spec": with(spec, kind)}))
}

fn random_pod(random: &mut Rng) -> Value {
    let number = random.usize(..PODS);
    let ips = pod_addresses(number).map(|ip| json!({"ip": ip}));
    let ready = json!({"type": "Ready", "status": if random.u8(..5) > 0 { "True" } else { "False" }});
    let port = json!({"name": pick(random, &["main", "other"]), "containerPort": random.u16(9000..9002)});
    let mut spec = json!({"nodeName": "node-1", "containers": [{"name": "app", "image": "app", "ports": [port]}]});
    if random.bool() {
        spec = with(spec, json!({"hostname": pick(random, &HOSTNAMES), "subdomain": service_name(random)}));
    }
    let status = json!({"phase": "Running", "podIP": ips[0]["ip"], "podIPs": ips, "conditions": [ready]});
    let labels = json!({"app": pick(random, &["x", "y"])});
    with(pod("default", &format!("p{number}")), json!({"metadata": {"labels": labels}, "spec": spec, "status": status}))
}

fn random_endpoints(random: &mut Rng) -> Value {
    let subset = |random: &mut Rng| {
        let [one, other] = [(); 2].map(|()| pod_addresses(random.usize(..PODS)));
        let addresses = json!([{"ip": one[0], "hostname": pick(random, &HOSTNAMES)}, {"ip": other[1]}]);
        json!({"addresses": addresses, "notReadyAddresses": [{"ip": "10.1.0.99"}], "ports": ports(random)})
    };
    with(endpoints("default", &service_name(random)), json!({"subsets": [subset(random), subset(random)]}))
}

/// Its service may not exist, and an endpoint may have a service's address.
fn random_slice(random: &mut Rng) -> Value {
    let endpoint = |random: &mut Rng| {
        let number = random.usize(..SERVICES);
        let [address, _] = if random.u8(..4) > 0 { pod_addresses(number) } else { cluster_ips(number) };
        let hostname = pick(random, &[None, Some(HOSTNAMES[0])]);
        let ready = pick(random, &[None, Some(true), Some(false)]);
        json!({"addresses": [address], "hostname": hostname, "conditions": {"ready": ready}})
    };
    let more = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service_name(random)}},
        "endpoints": [endpoint(random), endpoint(random)], "ports": if random.bool() { ports(random) } else { json!([]) },
    });
    with(endpoint_slice("default", &format!("manual-{}", random.u8(..3))), more)
}

impl Objects {
    async fn change(&mut self, kube: &Kube, random: &mut Rng) {
        let make = pick(
            random,
            &[random_service, random_service, random_pod, random_pod, random_pod, random_endpoints, random_slice],
        );
        let new = make(random);
        let name = format!("{}/{}", new["kind"], id(&new));
        match self.0.remove(&name) {
            Some(old) if old["kind"] == "Service" && random.u8(..4) == 0 => {
                self.0.insert(name, kube.patch(&old, json!({"spec": external_name(random)})).await);
                return;
            }
            // The API server deletes an Endpoints object together with its service.
            Some(old) => _ = kube.send(harness::reqwest::Method::DELETE, &delete_path(&old), None).await,
            None => {}
        }
        if random.u8(..6) > 0 {
            self.0.insert(name, kube.create(&new).await);
        }
    }

    fn is_external_name(&self, service: &str) -> bool {
        self.0.values().any(|each| each["metadata"]["name"] == service && each["spec"]["type"] == "ExternalName")
    }
}

fn delete_path(object: &Value) -> String {
    harness::objects::object_path(object) + "?gracePeriodSeconds=0"
}

fn reverse_name(address: &str) -> String {
    let (parts, zone) = match address.parse().unwrap() {
        IpAddr::V4(address) => (address.octets().map(|part| part.to_string()).to_vec(), "in-addr"),
        IpAddr::V6(address) => (format!("{:032x}", address.to_bits()).chars().map(String::from).collect(), "ip6"),
    };
    format!("{}.{zone}.arpa", Vec::from_iter(parts.into_iter().rev()).join("."))
}

fn questions() -> Vec<(TYPE, String)> {
    let addresses = Vec::from_iter((0..PODS).flat_map(pod_addresses).chain((0..SERVICES).flat_map(cluster_ips)));
    let labels = addresses.iter().map(|address| address.replace(['.', ':'], "-")).chain(HOSTNAMES.map(String::from));
    let mut questions = Vec::from_iter(addresses.iter().map(|address| (PTR, reverse_name(address))));
    for service in (0..SERVICES).map(|number| format!("s{number}~")) {
        questions.extend([A, AAAA, SRV, CNAME].map(|kind| (kind, service.clone())));
        questions.extend(["_http._tcp", "_dns._udp", "_dns._tcp"].map(|port| (SRV, format!("{port}.{service}"))));
        for label in labels.clone() {
            questions.extend([A, AAAA, SRV].map(|kind| (kind, format!("{label}.{service}"))));
        }
    }
    questions
}

/// Returns the first answer that differs in a way that `docs/dns.md` does not list, and counts the answers with records.
async fn compare(servers: [&CoreDns; 2], objects: &Objects, counts: &mut BTreeMap<String, usize>) -> Option<String> {
    let mut answered = Vec::new();
    for (kind, name) in questions() {
        let (ours, mut right) = tokio::join!(servers[0].ask(kind, &name), servers[1].ask(kind, &name));
        // This release of the plugin also gives the CNAME for any name below an external name. Later ones do not.
        if name.rsplit_once('.').is_some_and(|(_, last)| objects.is_external_name(last.trim_end_matches('~'))) {
            right = Some(vec![NO_SUCH_NAME[0].to_owned()]);
        }
        let agree = match (&ours, &right) {
            (Some(ours), Some(right)) if kind == PTR => ours.len() == 1 && right.contains(&ours[0]),
            _ => ours.is_some() && ours == right,
        };
        if !agree {
            return Some(format!("{kind:?} {name}: {ours:?}, where the kubernetes plugin gives {right:?}"));
        }
        answered.extend(ours.filter(|ours| !ours.is_empty() && ours != NO_SUCH_NAME).map(|_| format!("{kind:?}")));
    }
    answered.into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
    None
}

/// `KSR_DNS_ROUNDS` makes the test longer.
#[tokio::test]
async fn random_services_get_the_same_answers_from_both_plugins() {
    let world = World::start(KSR).await;
    let _controllers = world.api.start_controllers("endpointslice,endpointslicemirroring");
    world.kube.create(&node("node-1")).await;
    let last = json!({"spec": {"clusterIP": "None", "selector": {"app": "last"}}});
    world.kube.create(&with(service("default", "last"), last)).await;
    let servers = [CoreDns::on_etcd(&world.etcd), CoreDns::on_cluster(&world.api)];
    let launch = || launch(RECIPE, &world.api, &world.etcd.endpoint(), "east");
    let mut ksr = launch().ready().await;
    let mut objects = Objects::default();
    let mut counts = BTreeMap::new();
    for round in 0..std::env::var("KSR_DNS_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap()) {
        let mut random = Rng::with_seed(round);
        let restarts = round % 4 == 3;
        if restarts {
            ksr.terminate().await;
        }
        for _ in 0..CHANGES_PER_ROUND {
            objects.change(&world.kube, &mut random).await;
        }
        if restarts {
            ksr = launch().spawn();
        }
        // Once this pod has a name, both servers have had the changes of the round, so their agreement is about those.
        let address = format!("10.2.{}.{}", round / 250, round % 250 + 1);
        world.kube.create(&ready_pod("last", &format!("r{round}"), &address)).await;
        for server in &servers {
            server.expect(A, &format!("r{round}.last~"), &[&address]).await;
        }
        let difference = async || compare(servers.each_ref(), &objects, &mut counts).await;
        eventually_eq(&format!("the answers agree in round {round}"), difference, None).await;
    }
    println!("answers with records: {counts:?}");
    assert!(counts.len() == 5 && counts.values().all(|count| *count >= 3), "{counts:?}");
    assert_eq!(ksr.metric("ksr_key_conflicts").await, 0.0);
}
