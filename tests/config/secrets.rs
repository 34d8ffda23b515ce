//! No password, token or key is ever shown, however it was mistyped.

use std::time::Duration;

use harness::Authority;
use tokio::io::AsyncReadExt;

use crate::support::{ksr, kubeconfig, refused, unused_address};

const SECRET: &str = "hunter2hunter2";

#[tokio::test]
async fn errors_in_settings_quote_no_secret() {
    let mut leaks = Vec::new();
    for (file, contents) in [
        ("ksr.yaml", "etcd:\n  password: \"SECRET\n"),
        ("ksr.yaml", "etcd:\n  password: *SECRET\n"),
        ("ksr.yaml", "etcd:\n  password: !SECRET x\n"),
        ("ksr.yaml", "etcd:\n  password: !a!SECRET\n"),
        ("ksr.yaml", "etcd:\n  password: !!int SECRET\n"),
        ("ksr.yaml", "etcd:\n  password: @SECRET\n"),
        ("ksr.yaml", "etcd:\n  password: [SECRET]\n"),
        ("ksr.yaml", "etcd:\n  password: SECRET\n  password: SECRET\n"),
        ("ksr.yaml", "etcd:\n  password:SECRET\n"),
        ("ksr.yaml", "etcd: {password:SECRET}"),
        ("ksr.yaml", "etcd: {pasword: SECRET}"),
        ("ksr.yaml", "etcd: {password: SECRET}"),
        ("ksr.yaml", "etcd: {endpoints: ['http://ann:SECRET@127.0.0.1:1']}"),
        (
            "ksr.yaml",
            "etcd: {cert-file: \"-----BEGIN CERTIFICATE-----\", key-file: \"-----BEGIN PRIVATE KEY-----\\nSECRET\"}",
        ),
        ("ksr.yaml", "http: {listen: 'ann:SECRET@127.0.0.1'}"),
        ("ksr.yaml", "http: {basic-auth: 'ann:SECRET'}"),
        ("http.conf", "client-basic-auth: [SECRET]"),
        ("http.conf", "client-basic-auth:\n- ann: SECRET"),
    ] {
        let launch = ksr().config("").file(file, contents.replace("SECRET", SECRET));
        let launch = if file == "http.conf" { launch.env("KSR_LISTEN", unused_address()) } else { launch };
        leaks.extend(Some(refused(launch, &[file]).await).filter(|message| message.contains(SECRET)));
    }
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[tokio::test]
async fn a_key_pasted_in_place_of_its_path_is_not_quoted() {
    let launch = ksr();
    Authority::new(&launch.folder.path().join("ca.crt")).issue(launch.folder.path(), "a");
    let key = std::fs::read_to_string(launch.folder.path().join("a.key")).unwrap();
    let launch = launch.config(&format!("etcd: {{cert-file: a.crt, key-file: {key:?}}}"));
    let message = refused(launch, &["ksr.yaml", "key-file", "path"]).await;
    assert!(!message.contains(key.lines().nth(1).unwrap()), "{message}");
}

#[tokio::test]
async fn errors_in_a_kubeconfig_quote_no_secret() {
    let mut leaks = Vec::new();
    for user in [
        "token: \"SECRET",
        "token: [SECRET]",
        "token: *SECRET",
        "token:SECRET",
        "token: SECRET\n   broken: [",
        "token: \"SECRET\\n\\x01\"",
        "client-certificate-data: SECRET!\n    client-key-data: SECRET!",
        "exec: SECRET",
        "as-groups: SECRET",
        "exec: {apiVersion: client.authentication.k8s.io/v1, command: /bin/sh, args: [-c, 'echo SECRET; exit 1']}",
        "exec: {apiVersion: client.authentication.k8s.io/v1, command: /bin/sh, args: [-c, 'echo \\\"SECRET\\\"']}",
    ] {
        let contents = kubeconfig(&[("a", &unused_address())], &user.replace("SECRET", SECRET));
        // Unlike `run`, `check` exits even if the file is accepted.
        let ran = ksr().file("cluster", contents).args(&["check"]).run().await;
        assert_ne!(ran.code, 0);
        leaks.extend(Some(ran.stdout + &ran.stderr).filter(|text| text.contains(SECRET)).map(|text| (user, text)));
    }
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[tokio::test]
async fn logs_pages_and_help_show_no_secret() {
    let launch = || {
        ksr()
            .file("cluster", kubeconfig(&[("a", &unused_address())], &format!("token: {SECRET}")))
            .file("etcd.conf", format!("password: {SECRET}"))
            .env("KSR_ETCD_USER", "ann")
            .env("KSR_ETCD_PASSWORD", SECRET)
    };
    let ksr = launch().args(&["--log-level", "debug"]).spawn();
    ksr.wait_for_log("cannot reach etcd").await;
    ksr.wait_for_log("held up").await;
    let mut shown = vec![ksr.log(), launch().args(&["--help"]).run().await.stdout];
    for path in ["/", "/status", "/readyz", "/metrics"] {
        shown.push(ksr.get(path).await.1);
    }
    for text in shown {
        assert!(!text.is_empty() && !text.contains(SECRET), "{text}");
    }
}

#[tokio::test]
async fn contents_pasted_into_a_variable_for_a_path_are_not_quoted() {
    let contents = kubeconfig(&[("a", &unused_address())], &format!("token: {SECRET}"));
    for name in ["KUBECONFIG", "KSR_KUBECONFIG", "KUBE_CONFIG", "KSR_ETCD_PASSWORD_FILE"] {
        let launch = || ksr().env("KSR_ETCD_USER", "ann").env("KSR_ETCD_PASSWORD", "x").env(name, &contents);
        let help = launch().args(&["--help"]).run().await.stdout;
        assert!(!(refused(launch(), &["path"]).await + &help).contains(SECRET), "{name}");
    }
}

#[tokio::test]
async fn a_proxy_is_used_and_its_password_is_not_quoted() {
    // As in kubectl, a loopback address would bypass the proxy. Only the proxy ever receives this name.
    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = "cluster.invalid";
    let through = |scheme| {
        let url = format!("{scheme}://ann:{SECRET}@{}", proxy.local_addr().unwrap());
        ksr().file("cluster", kubeconfig(&[("a", server)], "token: t")).env("HTTP_PROXY", url)
    };
    assert!(!refused(through("gopher"), &["proxy"]).await.contains(SECRET));

    let ksr = through("http").spawn();
    let mut request = [0; 7];
    let asked = tokio::time::timeout(Duration::from_secs(90), proxy.accept()).await;
    asked.unwrap().unwrap().0.read_exact(&mut request).await.unwrap();
    assert_eq!(&request, b"CONNECT");
    ksr.wait_for_log("held up").await;
    assert!(!ksr.log().contains(SECRET));
}
