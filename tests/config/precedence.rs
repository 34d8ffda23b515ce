//! Tests the precedence of flags, variables and files.

use harness::{Launch, free_port};

use crate::support::{etcd_of, first_status, ksr, status_of, unused_address};

#[tokio::test]
async fn each_source_of_endpoints_overrides_all_weaker_ones() {
    let weakest_first: [fn(Launch, &str) -> Launch; 6] = [
        |launch, address| launch.env("ETCDV3_ENDPOINTS", address),
        |launch, address| launch.env("ETCD_ENDPOINTS", address),
        |launch, address| launch.file("etcd.conf", format!("endpoints: [{address}]")),
        |launch, address| launch.config(&format!("etcd: {{endpoints: [{address}]}}")),
        |launch, address| launch.env("KSR_ETCD_ENDPOINTS", address),
        |launch, address| launch.args(&["--etcd-endpoints", address]),
    ];
    let addresses = weakest_first.map(|_| unused_address());
    for strongest in 0..addresses.len() {
        let sources = weakest_first.iter().zip(&addresses).take(strongest + 1);
        let launch = sources.fold(ksr(), |launch, (source, address)| source(launch, address));
        assert_eq!(etcd_of(launch).await, addresses[strongest], "source {strongest}");
    }
}

#[tokio::test]
async fn sources_are_merged_field_by_field() {
    let launch = ksr().config("schemas: [v1]\nroot: /file\ncluster: file").env("KSR_CLUSTER", "variable");
    let status = status_of(launch.args(&["run", "--resources", "pods"])).await;
    assert_eq!(status["reflectors"][0]["prefix"], "/file/v1/variable/pods/");
}

#[tokio::test]
async fn a_bare_ksr_runs_the_contiv_schema() {
    let status = status_of(ksr()).await;
    let reflectors = status["reflectors"].as_array().unwrap();
    assert_eq!(reflectors.len(), 7);
    assert!(reflectors.iter().all(|each| each["prefix"].as_str().unwrap().starts_with(harness::CONTIV)));
}

#[tokio::test]
async fn contiv_flags_take_one_dash_or_two_and_override_their_variables() {
    for (dashes, joined) in [("-", true), ("-", false), ("--", true), ("--", false)] {
        let etcd = unused_address();
        let cluster = unused_address();
        let port = free_port();
        let mut launch = ksr();
        std::fs::create_dir(launch.folder.path().join("conf")).unwrap();
        launch = launch
            .file("conf/e", format!("endpoints: [{etcd}]"))
            .file("conf/h", format!("endpoint: 127.0.0.1:{port}"))
            .file("conf/k", crate::support::kubeconfig(&[("a", &cluster)], "token: t"));
        for (flag, value) in [
            ("etcd-config", "e"),
            ("http-config", "h"),
            ("kube-config", "k"),
            ("config-dir", "conf"),
            ("http-port", &free_port().to_string()),
            ("microservice-label", "any"),
        ] {
            launch = launch.env(&flag.replace('-', "_").to_uppercase(), "missing");
            launch = match joined {
                true => launch.args(&[&format!("{dashes}{flag}={value}")]),
                false => launch.args(&[&format!("{dashes}{flag}"), value]),
            };
        }
        let status = first_status(&launch.spawn_as_is(port, None)).await;
        assert_eq!(status["etcd"]["address"], etcd);
        assert_eq!(status["api_server"]["address"], format!("http://{cluster}"));
    }
}

#[tokio::test]
async fn default_files_are_found_in_config_dir_and_an_empty_variable_names_none() {
    let launch = ksr().env("CONFIG_DIR", "conf").env("ETCD_CONFIG", "");
    let etcd = unused_address();
    std::fs::create_dir(launch.folder.path().join("conf")).unwrap();
    assert_eq!(etcd_of(launch.file("conf/etcd.conf", format!("endpoints: [{etcd}]"))).await, etcd);
}

#[tokio::test]
async fn paths_in_ksrs_own_file_start_at_its_folder() {
    let launch = ksr().args(&["--config", "conf/ksr.yaml"]);
    let cluster = unused_address();
    std::fs::create_dir(launch.folder.path().join("conf")).unwrap();
    let launch = launch
        .file("conf/ksr.yaml", "kubernetes: {kubeconfig: cluster}")
        .file("conf/cluster", crate::support::kubeconfig(&[("a", &cluster)], "token: t"));
    assert_eq!(status_of(launch).await["api_server"]["address"], format!("http://{cluster}"));
}
