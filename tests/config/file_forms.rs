//! Tests the same settings in the forms that people and their editors write.

use harness::{Etcd, eventually_eq, free_port};

use crate::support::{first_status, ksr, kubeconfig, unused_address};

#[tokio::test]
async fn files_saved_on_windows_read_like_clean_ones() {
    let windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let etcd = unused_address();
    let cluster = unused_address();
    let port = free_port();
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
async fn a_long_section_can_be_commented_out() {
    let config = format!("schemas: [v1]\ncustom:\n{}cluster: east\n", "  #- name: old\n".repeat(1000));
    assert_eq!(
        first_status(&ksr().config(&config).spawn()).await["reflectors"][0]["prefix"],
        "/ksr/v1/east/namespaces/"
    );
}

#[tokio::test]
async fn endpoints_work_with_or_without_a_scheme() {
    let etcd = Etcd::started(&[]).await;
    let live = etcd.endpoint();
    let dead = unused_address();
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

#[tokio::test]
async fn letter_case_quotes_and_empty_values_in_a_file_make_no_difference() {
    let yaml = r#"
        schemas: [V1]
        cluster: ""
        encoding: JSON
        log: {level: INFO, format: " Json "}
        resources: {namespaces: "False"}
        kubernetes: {qps: "50", burst: "100", context: ""}
        etcd: {ca-file: "", user: "", password: "", lease: "", writes-per-second: "0", insecure-skip-tls-verify: FALSE}
    "#;
    let ksr = ksr().config(yaml).file("etcd.conf", "dial-timeout: '1000000000'\nsession-ttl: '5'").spawn();
    assert_eq!(first_status(&ksr).await["reflectors"][0]["prefix"], "/ksr/v1/default/nodes/");
    ksr.wait_for_log("\"message\":\"starting\"").await;
}

#[tokio::test]
async fn every_variable_may_be_empty() {
    let help = ksr().args(&["--help"]).run().await.stdout.split_whitespace().collect::<String>();
    let names: Vec<_> = help.split("[env:").skip(1).map(|rest| rest.split(['=', ']']).next().unwrap()).collect();
    assert!(names.contains(&"KSR_CONTEXT") && names.len() > 20, "{names:?}");
    let names =
        names.into_iter().chain(["KSR_ETCD_PASSWORD", "KUBERNETES_SERVICE_HOST", "HTTPS_PROXY", "ETCD_ENDPOINTS"]);
    let ksr = names.fold(ksr(), |launch, name| launch.env(name, "")).spawn();
    assert_eq!(first_status(&ksr).await["reflectors"][0]["name"], "contiv/namespaces");
}

#[tokio::test]
async fn lists_in_variables_take_spare_separators_spaces_and_capitals() {
    let launch = ksr().env("KSR_SCHEMA", ",V1, contiv,").env("KSR_RESOURCES", " Pods,,").env("KSR_LOG_LEVEL", "DEBUG");
    let status = first_status(&launch.env("KUBECONFIG", ":cluster::").env("HTTPS_PROXY", " ").spawn()).await;
    let names: Vec<_> = status["reflectors"].as_array().unwrap().iter().map(|each| &each["name"]).collect();
    assert_eq!(names, ["contiv/pods", "v1/pods"]);
}
