//! Tests that each error message names the file, the field and the fix.

use harness::{Authority, Launch};

use crate::support::{first_status, ksr, refused, unused_address};

fn with_file(name: &str, contents: impl AsRef<[u8]>) -> Launch {
    let launch = if name == "ksr.yaml" { ksr().args(&["--config", name]) } else { ksr() };
    let authority = Authority::new(&launch.folder.path().join("ca.crt"));
    authority.issue(launch.folder.path(), "a");
    authority.issue(launch.folder.path(), "b");
    launch.file("junk.pem", "junk").file(name, contents)
}

async fn each_is_refused(file: &str, cases: &[(&str, &[&str])]) {
    for (contents, words) in cases {
        // If ksr starts after all, it listens only on loopback.
        let listen =
            if contents.contains("listen:") || contents.contains("endpoint:") { None } else { Some(unused_address()) };
        let launch = listen.into_iter().fold(with_file(file, contents), |launch, at| launch.env("KSR_LISTEN", at));
        refused(launch, &[&[file], *words].concat()).await;
    }
}

#[tokio::test]
async fn a_named_file_must_exist() {
    for flag in ["--config", "--etcd-config", "--http-config"] {
        refused(ksr().args(&[flag, "absent.yaml"]), &["absent.yaml", "No such file", "check the path"]).await;
        refused(ksr().args(&[flag, "/"]), &["directory", "check the path"]).await;
    }
}

#[tokio::test]
async fn a_malformed_file_is_refused() {
    for file in ["ksr.yaml", "etcd.conf", "http.conf"] {
        let cases: &[(&str, &[&str])] = &[
            ("a: 1\nb: [2\n", &["not valid YAML", "line", "fix"]),
            ("a: 1\na: 2\n", &["not valid YAML", "line 2"]),
            ("just words", &["`field: value`"]),
            ("a: {b:1}", &["space after the colon"]),
        ];
        each_is_refused(file, cases).await;
        for (contents, advice) in [(b"a: \xe9".to_vec(), "save it as UTF-8"), (vec![b'#'; 2 << 20], "1 MiB")] {
            refused(with_file(file, contents).env("KSR_LISTEN", unused_address()), &[file, advice]).await;
        }
    }
}

#[tokio::test]
async fn bad_values_in_ksrs_own_file_are_refused() {
    let cases: &[(&str, &[&str])] = &[
        ("resync-perod: 5m", &["resync-perod", "did you mean `resync-period`?"]),
        ("etcd: {endpoint: [a]}", &["etcd.endpoint", "did you mean `endpoints`?"]),
        ("resources: {pod: true}", &["resources", "did you mean `pods`?"]),
        ("schemas: [contif]", &["schemas[0]", "did you mean `contiv`?"]),
        ("resync-period: 30", &["resync-period", "such as 30s"]),
        ("resync-period: 0s", &["resync-period", "from 1ms"]),
        ("etcd: {dial-timeout: soon}", &["etcd.dial-timeout", "such as 30s"]),
        ("etcd: {lease: 1500ms}", &["lease", "whole seconds"]),
        ("etcd: {endpoints: 5}", &["etcd.endpoints", "a list"]),
        ("etcd: {endpoints: []}", &["endpoints", "at least one"]),
        ("etcd: {endpoints: ['ftp://127.0.0.1:1']}", &["endpoints", "write host:port"]),
        ("etcd: {endpoints: ['127.0.0.1:99999']}", &["endpoints", "write host:port"]),
        ("etcd: {writes-per-second: -1}", &["etcd.writes-per-second", "whole number"]),
        ("etcd: {user: ann}", &["user", "password-file"]),
        ("etcd: {user: ann, password-file: absent}", &["password-file", "absent", "check the path"]),
        ("etcd: {ca-file: absent.pem}", &["ca-file", "absent.pem", "check the path"]),
        ("etcd: {ca-file: junk.pem}", &["ca-file", "junk.pem", "PEM"]),
        ("etcd: {cert-file: a.crt}", &["key-file", "both or neither"]),
        ("etcd: {cert-file: a.crt, key-file: b.key}", &["a.crt", "b.key", "its own key"]),
        ("etcd: {ca-file: ca.crt, endpoints: ['http://127.0.0.1:1']}", &["endpoints", "write https://"]),
        ("http: {listen: nowhere}", &["listen", "such as 0.0.0.0:9191"]),
        ("http: {client-ca-files: [ca.crt]}", &["client-ca-files", "need TLS"]),
        ("http: {basic-auth: [ann]}", &["basic-auth", "user:password"]),
        ("kubernetes: {qps: 0}", &["kubernetes.qps", "from 0.1"]),
        ("namespaces: {include: [a], exclude: [b]}", &["namespaces", "not both"]),
        ("cluster: a/b", &["cluster", "lower-case letters"]),
    ];
    each_is_refused("ksr.yaml", cases).await;
}

#[tokio::test]
async fn bad_values_in_contiv_ksrs_files_are_refused() {
    let etcd: &[(&str, &[&str])] = &[
        ("dial-timeout: 5", &["dial-timeout", "nanoseconds"]),
        ("auto-compact: -1", &["auto-compact", "nanoseconds"]),
        ("insecure-transport: maybe", &["insecure-transport", "true or false"]),
        ("ca-file: absent.pem", &["ca-file", "absent.pem", "check the path"]),
        ("CA-File: ca.crt", &["CA-File", "`ca-file`"]),
    ];
    each_is_refused("etcd.conf", etcd).await;
    let http: &[(&str, &[&str])] = &[
        ("endpoint: nowhere", &["endpoint", "host:port"]),
        ("enable-token-auth: true", &["enable-token-auth", "client-basic-auth"]),
        ("server-cert-file: a.crt", &["server-key-file", "both or neither"]),
        ("server-cert-file: absent.pem\nserver-key-file: a.key", &["server-cert-file", "absent.pem", "check the path"]),
        ("server-cert-file: a.crt\nserver-key-file: junk.pem", &["server-key-file", "junk.pem", "PEM"]),
        ("client-cert-files: [ca.crt]", &["client-cert-files", "need TLS"]),
        ("client-basic-auth: [ann]", &["client-basic-auth", "user:password"]),
    ];
    each_is_refused("http.conf", http).await;
}

#[tokio::test]
async fn a_bad_duration_in_a_flag_or_a_variable_is_refused() {
    for launch in [ksr().args(&["--resync-period", "5"]), ksr().env("KSR_RESYNC_PERIOD", "5")] {
        let ran = launch.run().await;
        assert!(ran.code == 2 && ran.stderr.contains("--resync-period") && ran.stderr.contains("30s"), "{ran:?}");
    }
}

#[tokio::test]
async fn a_busy_admin_port_is_named() {
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap().to_string();
    refused(ksr().args(&["--listen", &address]), &[&address, "--listen"]).await;
}

#[tokio::test]
async fn an_unknown_field_in_contiv_ksrs_files_is_only_a_warning() {
    let ksr = ksr().file("etcd.conf", "dial-timout: 1").file("http.conf", "endpont: x").spawn();
    first_status(&ksr).await;
    for (file, advice) in [("etcd.conf", "`dial-timeout`"), ("http.conf", "`endpoint`")] {
        let warns = |line: &str| line.contains("WARN") && line.contains(file) && line.contains(advice);
        assert!(ksr.log().lines().any(warns), "{}", ksr.log());
    }
}
