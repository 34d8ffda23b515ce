//! Tests the DNS recipe in two clusters, by querying the real CoreDNS.

use std::process::Command;
use std::time::Duration;

use harness::objects::{node, service, with};
use harness::{ApiServer, Etcd, Launch, Process, eventually_eq, free_port, repository, tool};
use serde_json::{Value, json};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, TYPE};
use tempfile::NamedTempFile;
use tokio::net::UdpSocket;

use crate::support::*;

/// This CoreDNS forwards nothing, so it connects only to etcd.
struct CoreDns {
    process: Process,
    port: u16,
    _corefile: NamedTempFile,
}

impl CoreDns {
    fn start(etcd: &Etcd) -> Self {
        let port = free_port();
        let corefile = NamedTempFile::new().unwrap();
        let plugin = format!("etcd cluster.local in-addr.arpa ip6.arpa {{\n endpoint http://{}\n }}", etcd.endpoint());
        std::fs::write(&corefile, format!(".:{port} {{\n bind 127.0.0.1\n {plugin}\n}}\n")).unwrap();
        let process = Process::spawn(Command::new(tool("coredns")).env_clear().arg("-conf").arg(corefile.path()));
        Self { process, port, _corefile: corefile }
    }

    /// Returns the sorted answers, or the response code if it is an error. Returns `None` if CoreDNS does not reply.
    async fn ask(&self, kind: TYPE, name: &str) -> Option<Vec<String>> {
        assert!(!self.process.has_exited(), "CoreDNS has exited");
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut query = Packet::new_query(1);
        let mut buffer = [0; 4096];
        query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
        socket.send_to(&query.build_bytes_vec().unwrap(), ("127.0.0.1", self.port)).await.unwrap();
        let length = tokio::time::timeout(Duration::from_secs(1), socket.recv(&mut buffer)).await.ok()?.ok()?;
        let reply = Packet::parse(&buffer[..length]).unwrap();
        if reply.rcode() != simple_dns::RCODE::NoError {
            return Some(vec![format!("{:?}", reply.rcode())]);
        }
        let text = |data: &RData| match data {
            RData::A(a) => std::net::Ipv4Addr::from(a.address).to_string(),
            RData::AAAA(a) => std::net::Ipv6Addr::from(a.address).to_string(),
            RData::SRV(srv) => format!("{}:{}", srv.target, srv.port),
            RData::PTR(name) => name.to_string(),
            RData::CNAME(name) => name.to_string(),
            RData::TXT(text) => String::try_from(text.clone()).unwrap(),
            other => format!("{other:?}"),
        };
        let mut answers: Vec<_> = reply.answers.iter().map(|answer| text(&answer.rdata)).collect();
        answers.sort();
        Some(answers)
    }

    /// A `~` stands for the domain of the namespace default.
    async fn expect(&self, kind: TYPE, name: &str, answers: &[&str]) {
        let full = |name: &str| name.replace('~', ".default.svc.cluster.local");
        let expected = Some(answers.iter().map(|answer| full(answer)).collect::<Vec<_>>());
        eventually_eq(&format!("{kind:?} {name} is right"), async || self.ask(kind, &full(name)).await, expected).await;
    }
}

const NO_SUCH_NAME: &[&str] = &["NameError"];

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
    use TYPE::{A, AAAA, CNAME, PTR, SRV, TXT};
    let (east, west, mut etcd) = tokio::join!(ApiServer::started(), ApiServer::started(), Etcd::started(&[]));
    let _controllers = [&east, &west].map(|api| api.start_controllers("endpointslice"));
    tokio::join!(fill(&east, 1), fill(&west, 2));
    let dns = CoreDns::start(&etcd);
    let endpoint = etcd.endpoint();
    let store = etcd.store().await;
    let launch = |api: &ApiServer, cluster| {
        let launch = Launch::new(KSR).env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", &endpoint);
        launch.env("KSR_CONFIG", repository().join("config/recipes/coredns.yaml")).args(&["--cluster", cluster])
    };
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
