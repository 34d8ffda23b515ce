//! Tests certificates as OpenSSL's commands make them, against both servers.

use std::path::Path;

use harness::{ApiServer, Etcd, Launch, free_port};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// Each row has a server's certificate, the CA file that is trusted for it, and the reason if it must be refused.
const SERVERS: &[(&str, &str, Option<&str>)] = &[
    ("plain", "ca.crt", None),
    ("p521", "ca.crt", None),
    ("self-signed", "self-signed.crt", None),
    ("plain", "plain.crt", None),
    ("wrong-name", "ca.crt", Some("mismatch")),
    ("subject-only", "ca.crt", Some("mismatch")),
    ("expired", "ca.crt", Some("certificate has expired")),
    ("expired", "expired.crt", Some("certificate has expired")),
    ("plain", "self-signed.crt", Some("unable to get local issuer certificate")),
    ("self-signed", "ca.crt", Some("self-signed certificate")),
];
/// Each row says how a client's key is made. The clients' certificates are of version 1.
const CLIENTS: &[(&str, &str)] = &[
    ("pkcs1", "genrsa -traditional -out KEY 2048"),
    ("small", "genrsa -out KEY 1024"),
    ("sec1", "ecparam -genkey -name secp521r1 -out KEY"),
    ("ed25519", "genpkey -algorithm ed25519 -out KEY"),
];

/// A server's certificate is for `localhost` and for `<its name>.test`.
fn make_all(folder: &Path) {
    let openssl = |args: &str| run("openssl", folder, args).unwrap();
    let names = |name| format!("subjectAltName=DNS:localhost,DNS:{name}.test");
    for name in ["ca", "self-signed"] {
        let files = format!("-keyout {name}.key -out {name}.crt");
        openssl(&format!("req -x509 -newkey rsa:2048 -nodes {files} -subj /CN={name} -addext {}", names(name)));
    }
    let issue = |name: &str, make_key: &str, subject: &str, options: &str| {
        openssl(&make_key.replace("KEY", &format!("{name}.key")));
        openssl(&format!("req -new -key {name}.key -subj {subject} -out request"));
        openssl(&format!("x509 -req -in request -CA ca.crt -CAkey ca.key -out {name}.crt {options}"));
    };
    for (name, curve, extension, days) in [
        ("plain", "prime256v1", names("plain"), 1),
        ("p521", "secp521r1", names("p521"), 1),
        ("expired", "prime256v1", names("expired"), -1),
        ("wrong-name", "prime256v1", "subjectAltName=DNS:other.test".to_owned(), 1),
        ("subject-only", "prime256v1", "basicConstraints=CA:FALSE".to_owned(), 1),
    ] {
        std::fs::write(folder.join("extensions"), extension).unwrap();
        let make_key = format!("ecparam -genkey -name {curve} -out KEY");
        let subject = format!("/CN=localhost/CN={name}.test");
        issue(name, &make_key, &subject, &format!("-extfile extensions -days {days}"));
    }
    for (name, make_key) in CLIENTS {
        issue(name, make_key, "/O=system:masters/CN=ksr", "");
    }
}

#[tokio::test]
async fn ksr_takes_what_kubectl_takes_and_says_why_it_refuses_the_rest() {
    let mut api = ApiServer::new().await;
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let mut names = Vec::from_iter(SERVERS.iter().map(|(name, ..)| name));
    make_all(folder);
    names.sort();
    names.dedup();
    let stem = |name: &str| folder.join(name).display().to_string();
    api.flags.extend(names.iter().map(|name| format!("--tls-sni-cert-key={0}.crt,{0}.key:{name}.test", stem(name))));
    api.flags.push(format!("--client-ca-file={}.crt", stem("ca")));
    api.start().await;
    let cluster = |name: &str, trusted: &str| json!({"server": api.admin.url, "tls-server-name": format!("{name}.test"), "certificate-authority": trusted});

    for (name, trusted, cause) in SERVERS {
        let outcomes = both_with(folder, cluster(name, trusted), json!({"token": api.admin.token})).await;
        assert_agree(&format!("{name} with {trusted}"), outcomes, *cause);
    }
    for (name, _) in CLIENTS {
        let user = json!({"client-certificate": format!("{name}.crt"), "client-key": format!("{name}.key")});
        assert_agree(name, both_with(folder, cluster("plain", "ca.crt"), user).await, None);
    }
    let absent =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/absent", "interactiveMode": "Never"});
    let user = json!({"client-certificate": "sec1.crt", "client-key": "sec1.key", "exec": absent});
    assert_agree("a certificate beside a plugin", both_with(folder, cluster("plain", "ca.crt"), user).await, None);
    let read = |file| std::fs::read_to_string(folder.join(file)).unwrap();
    let version = "client.authentication.k8s.io/v1";
    let status = json!({"clientCertificateData": read("sec1.crt"), "clientKeyData": read("sec1.key")});
    std::fs::write(
        folder.join("reply"),
        json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string(),
    )
    .unwrap();
    let plugin = json!({"exec": {"apiVersion": version, "command": "/bin/cat", "args": [folder.join("reply")], "interactiveMode": "Never"}});
    assert_agree("a plugin's certificate", both_with(folder, cluster("plain", "ca.crt"), plugin).await, None);
}

/// Starts an etcd that keeps a plain port for the harness. Returns it with its TLS endpoint.
async fn etcd_with(folder: &Path, flags: &str) -> (Etcd, String) {
    let mut etcd = Etcd::new(&[]);
    let port = free_port();
    etcd.flags.push(format!("--listen-client-urls=http://{},https://127.0.0.1:{port}", etcd.endpoint()));
    etcd.flags.extend(flags.split(' ').map(|flag| flag.replace('=', &format!("={}/", folder.display()))));
    etcd.start().await;
    (etcd, format!("https://localhost:{port}"))
}

/// Returns whether etcdctl can read, and whether ksr can.
async fn both_read(folder: &Path, endpoint: &str, etcdctl: &str, settings: &str) -> [Result<(), String>; 2] {
    let control = run("etcdctl", folder, &format!("--endpoints {endpoint} {etcdctl} --command-timeout 3s get key"));
    std::fs::write(
        folder.join("ksr.yaml"),
        format!("etcd: {{endpoints: ['{endpoint}'], dial-timeout: 30s, {settings}}}"),
    )
    .unwrap();
    let get = Launch::new(KSR).env("KSR_CONFIG", folder.join("ksr.yaml")).args(&["get", "pods"]).run().await;
    [control, if get.code == 0 { Ok(()) } else { Err(get.stderr) }]
}

#[tokio::test]
async fn ksr_takes_what_etcdctl_takes_and_says_why_it_refuses_the_rest() {
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    make_all(folder);
    for (name, trusted, cause) in SERVERS {
        let (_etcd, endpoint) = etcd_with(folder, &format!("--cert-file={name}.crt --key-file={name}.key")).await;
        let outcomes =
            both_read(folder, &endpoint, &format!("--cacert {trusted}"), &format!("ca-file: {trusted}")).await;
        assert_agree(&format!("{name} with {trusted}"), outcomes, *cause);
    }

    let mutual = "--cert-file=plain.crt --key-file=plain.key --trusted-ca-file=ca.crt --client-cert-auth";
    let (_etcd, endpoint) = etcd_with(folder, mutual).await;
    for (name, _) in CLIENTS {
        let control = format!("--cacert ca.crt --cert {name}.crt --key {name}.key");
        let settings = format!("ca-file: ca.crt, cert-file: {name}.crt, key-file: {name}.key");
        assert_agree(name, both_read(folder, &endpoint, &control, &settings).await, None);
    }
    assert_agree(
        "no certificate",
        both_read(folder, &endpoint, "--cacert ca.crt", "ca-file: ca.crt").await,
        Some("certificate"),
    );

    // Go accepts such a weak key from a server, and ksr does not.
    let (_etcd, endpoint) = etcd_with(folder, "--cert-file=small.crt --key-file=small.key").await;
    let [_, weak] = both_read(folder, &endpoint, "--cacert ca.crt", "ca-file: ca.crt").await;
    assert!(weak.as_ref().is_err_and(|why| why.contains("too weak")), "{weak:?}");

    let (_etcd, endpoint) = etcd_with(folder, "--auto-tls").await;
    let outcomes = both_read(
        folder,
        &endpoint,
        "--insecure-transport=false --insecure-skip-tls-verify",
        "insecure-skip-tls-verify: true",
    )
    .await;
    assert_agree("--auto-tls", outcomes, None);
}

#[tokio::test]
async fn an_agent_takes_them_too() {
    let folder = TempDir::new().unwrap();
    make_all(folder.path());
    let flags = "--cert-file=self-signed.crt --key-file=self-signed.key --trusted-ca-file=ca.crt --client-cert-auth";
    let (_etcd, endpoint) = etcd_with(folder.path(), flags).await;
    let file = |name| folder.path().join(name);
    let client = ksr::client::Client::new([endpoint]).unwrap().with_ca_file(file("self-signed.crt")).unwrap();
    let mut pods = client.with_identity(file("sec1.crt"), file("sec1.key")).unwrap().watch::<ksr::v1::Pod>();
    assert_eq!(pods.next().await, ksr::client::Event::Stale(ksr::client::Stale::Incomplete));
}
