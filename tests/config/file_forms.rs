//! The same settings, as people and their editors write them.

use harness::{Etcd, eventually_eq, free_port};

use crate::support::{first_status, ksr, kubeconfig, unused_address};

#[tokio::test]
async fn files_saved_on_windows_read_like_clean_ones() {
    let windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let (etcd, cluster, port) = (unused_address(), unused_address(), free_port());
    let launch = ksr()
        .config(&windows("cluster: east\nschemas:\n  - v1\n".to_owned()))
        .file("etcd.conf", windows(format!("endpoints:\n  - {etcd}\n")))
        .file("http.conf", windows(format!("endpoint: 127.0.0.1:{port}\n")))
        .file("cluster", windows(kubeconfig(&[("a", &cluster)], "token: t")));
    let ksr = launch.spawn_as_is(port, None);
    let status = first_status(&ksr).await;
    assert_eq!(status["reflectors"][0]["prefix"], "/ksr/v1/east/namespaces/");
    assert_eq!(status["etcd"]["address"], etcd);
    assert_eq!(status["api_server"]["address"], format!("http://{cluster}"));
    assert!(!ksr.log().contains("check the settings"), "{}", ksr.log());
}

#[tokio::test]
async fn endpoints_work_with_or_without_a_scheme() {
    let etcd = Etcd::started(&[]).await;
    let (live, dead) = (etcd.endpoint(), unused_address());
    for list in [live.clone(), format!("http://{live}"), format!("HTTP://{live}/"), format!("{dead}, {live},")] {
        let ksr = ksr().args(&["--etcd-endpoints", &list]).spawn();
        eventually_eq(&list, async || ksr.status().await["etcd"]["connected"].clone(), true).await;
    }
}

#[tokio::test]
async fn contiv_ksrs_files_take_the_booleans_that_go_takes() {
    let etcd = Etcd::started(&[]).await;
    // With insecure-transport on, the certificate is never read.
    let conf = format!("endpoints: [{}]\ninsecure-transport: yes\nca-file: absent.pem", etcd.endpoint());
    let ksr = ksr().file("etcd.conf", conf).file("http.conf", "enable-token-auth: no").spawn();
    eventually_eq("etcd is reached", async || ksr.status().await["etcd"]["connected"].clone(), true).await;
}

#[tokio::test]
async fn empty_files_and_sections_mean_the_defaults() {
    for yaml in ["", "# nothing\n", "---\n", "etcd:\n  # user: ann\nlog:\n"] {
        let status = first_status(&ksr().config(yaml).file("etcd.conf", "").spawn()).await;
        assert_eq!(status["reflectors"][0]["name"], "contiv/namespaces");
    }
}
