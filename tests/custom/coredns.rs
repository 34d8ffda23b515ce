//! Runs the real CoreDNS, on etcd or on a cluster, and asks it questions.

use std::process::Command;

use harness::{ApiServer, Etcd, Launch, Process, eventually_eq, free_port, repository, tool};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, TYPE};
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::KSR;

pub const NO_SUCH_NAME: &[&str] = &["NameError"];
pub const RECIPE: &str = "config/recipes/coredns.yaml";
pub const RELEASED_RECIPE: &str = "tests/data/released/coredns.yaml";

/// This CoreDNS forwards nothing, so it connects only to the server that it reads.
pub struct CoreDns {
    process: Process,
    port: u16,
    _corefile: NamedTempFile,
}

pub fn launch(recipe: &str, api: &ApiServer, endpoint: &str, cluster: &str) -> Launch {
    let launch = Launch::new(KSR).env("KSR_KUBECONFIG", api.kubeconfig()).env("KSR_ETCD_ENDPOINTS", endpoint);
    launch.env("KSR_CONFIG", repository().join(recipe)).args(&["--cluster", cluster])
}

/// A `~` stands for the domain of the namespace default.
pub fn full(name: &str) -> String {
    name.replace('~', ".default.svc.cluster.local")
}

impl CoreDns {
    pub fn on_etcd(etcd: &Etcd) -> Self {
        Self::start("etcd", &format!("endpoint http://{}", etcd.endpoint()))
    }

    pub fn on_cluster(api: &ApiServer) -> Self {
        Self::start("kubernetes", &format!("kubeconfig {} local", api.kubeconfig().display()))
    }

    fn start(plugin: &str, setting: &str) -> Self {
        let port = free_port();
        let corefile = NamedTempFile::new().unwrap();
        let plugin = format!("{plugin} cluster.local in-addr.arpa ip6.arpa {{\n {setting}\n }}");
        std::fs::write(&corefile, format!(".:{port} {{\n bind 127.0.0.1\n {plugin}\n}}\n")).unwrap();
        let process = Process::spawn(Command::new(tool("coredns")).env_clear().arg("-conf").arg(corefile.path()));
        Self { process, port, _corefile: corefile }
    }

    /// Returns the sorted answers, or the response code if it is an error. Returns `None` if CoreDNS does not reply.
    pub async fn ask(&self, kind: TYPE, name: &str) -> Option<Vec<String>> {
        assert!(!self.process.has_exited(), "CoreDNS has exited: {}", self.process.log());
        let name = full(name);
        let mut query = Packet::new_query(1);
        query.questions.push(Question::new(Name::new_unchecked(&name), kind.into(), CLASS::IN.into(), false));
        let query = query.build_bytes_vec().unwrap();
        // An answer over UDP would be cut off at 512 bytes.
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).await.ok()?;
        stream.set_zero_linger().unwrap();
        stream.write_all(&[&(query.len() as u16).to_be_bytes()[..], &query].concat()).await.ok()?;
        let mut buffer = vec![0; stream.read_u16().await.ok()?.into()];
        stream.read_exact(&mut buffer).await.ok()?;
        let reply = Packet::parse(&buffer).unwrap();
        if reply.rcode() != simple_dns::RCODE::NoError {
            return Some(vec![format!("{:?}", reply.rcode())]);
        }
        let mut answers: Vec<_> = reply.answers.iter().map(|answer| text(&answer.rdata)).collect();
        answers.sort();
        Some(answers)
    }

    pub async fn expect(&self, kind: TYPE, name: &str, answers: &[&str]) {
        let expected = Some(answers.iter().map(|answer| full(answer)).collect::<Vec<_>>());
        eventually_eq(&format!("{kind:?} {name} is right"), async || self.ask(kind, name).await, expected).await;
    }
}

fn text(data: &RData) -> String {
    match data {
        RData::A(a) => std::net::Ipv4Addr::from(a.address).to_string(),
        RData::AAAA(a) => std::net::Ipv6Addr::from(a.address).to_string(),
        RData::SRV(srv) => format!("{}:{}", srv.target, srv.port),
        RData::PTR(name) => name.to_string(),
        RData::CNAME(name) => name.to_string(),
        RData::TXT(text) => String::try_from(text.clone()).unwrap(),
        other => format!("{other:?}"),
    }
}
