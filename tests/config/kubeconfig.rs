//! Tests how ksr finds its kubeconfig and chooses a context.

use harness::Launch;

use crate::support::{kubeconfig, refused, status_of, unused_address, without_cluster};

async fn cluster_of(launch: Launch) -> String {
    status_of(launch).await["api_server"]["address"].as_str().unwrap().replace("http://", "")
}

fn with_home_config(address: &str) -> Launch {
    let launch = without_cluster();
    std::fs::create_dir(launch.folder.path().join(".kube")).unwrap();
    launch.file(".kube/config", kubeconfig(&[("home", address)], "token: t"))
}

#[tokio::test]
async fn each_way_to_name_the_cluster_overrides_all_weaker_ones() {
    let weakest_first: [fn(Launch, &str) -> Launch; 4] = [
        |launch, file| launch.env("KUBECONFIG", file),
        |launch, file| launch.env("KUBE_CONFIG", file),
        |launch, file| launch.env("KSR_KUBECONFIG", file),
        |launch, file| launch.args(&["--kubeconfig", file]),
    ];
    for count in 0..=weakest_first.len() {
        let mut address = unused_address();
        let mut launch = with_home_config(&address);
        for (index, source) in weakest_first.iter().enumerate().take(count) {
            address = unused_address();
            let file = format!("cluster-{index}");
            launch = source(launch.file(&file, kubeconfig(&[("a", &address)], "token: t")), &file);
        }
        assert_eq!(cluster_of(launch).await, address, "with {count} sources");
    }
}

#[tokio::test]
async fn a_pods_service_account_comes_after_kubeconfig_and_before_the_home_folder() {
    // Without KUBERNETES_SERVICE_PORT, ksr stops before it reads any real service account.
    let in_pod = || with_home_config(&unused_address()).env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    refused(in_pod(), &["the pod's service account", "--kubeconfig"]).await;
    let address = unused_address();
    let named = in_pod().file("named", kubeconfig(&[("a", &address)], "token: t")).env("KUBECONFIG", "named");
    assert_eq!(cluster_of(named).await, address);
}

#[tokio::test]
async fn a_context_is_chosen_among_the_merged_files() {
    let first = unused_address();
    let second = unused_address();
    let launch = || {
        without_cluster()
            .file("one", kubeconfig(&[("first", &first)], "token: t"))
            .file("two", kubeconfig(&[("second", &second)], "token: t"))
            .env("KUBECONFIG", "one:missing:two")
    };
    assert_eq!(cluster_of(launch()).await, first);
    assert_eq!(cluster_of(launch().args(&["--context", "second"])).await, second);
    refused(launch().args(&["--context", "third"]), &["one, two", "third", "\"second\"", "--context"]).await;
}

#[tokio::test]
async fn a_missing_or_empty_kubeconfig_is_named() {
    for flag in ["--kubeconfig", "--kube-config"] {
        refused(without_cluster().args(&[flag, "absent"]), &["absent", "No such file", "--kubeconfig"]).await;
    }
    refused(without_cluster().env("KUBECONFIG", "absent"), &["absent", "No such file"]).await;
    refused(without_cluster().file("blank", "").env("KUBECONFIG", "blank"), &["blank", "context"]).await;
}
