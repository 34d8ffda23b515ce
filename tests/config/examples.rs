//! Tests the files in `config/`.

use harness::{Authority, Launch, repository};

use crate::support::{first_status, ksr, kubeconfig, refused, unused_address};

fn example(name: &str) -> String {
    std::fs::read_to_string(repository().join("config").join(name)).unwrap()
}

/// In the examples, prose has a space after its `#` and a setting has none.
fn uncommented(text: &str) -> String {
    let is_setting = |line: &str| line.trim_start().strip_prefix('#').is_some_and(|rest| !rest.starts_with(' '));
    text.lines().map(|line| if is_setting(line) { line.replacen('#', "", 1) } else { line.to_owned() } + "\n").collect()
}

fn with_examples(names: &[&str], edit: fn(&str) -> String) -> Launch {
    let launch = ksr().config("").args(&["--etcd-endpoints", &unused_address()]);
    let authority = Authority::new(&launch.folder.path().join("ca.crt"));
    authority.issue(launch.folder.path(), "client");
    authority.issue(launch.folder.path(), "server");
    let launch = launch.file("kubeconfig", kubeconfig(&[("production", &unused_address())], "token: t"));
    names.iter().fold(launch.file("etcd-password", "word"), |launch, name| launch.file(name, edit(&example(name))))
}

#[tokio::test]
async fn the_examples_run_as_they_are() {
    let ksr = with_examples(&["ksr.yaml", "etcd.conf", "http.conf"], str::to_owned).spawn();
    assert_eq!(first_status(&ksr).await["reflectors"].as_array().unwrap().len(), 7);
    assert!(!ksr.log().contains("check the settings"), "{}", ksr.log());
}

#[tokio::test]
async fn the_examples_run_with_every_setting_uncommented() {
    for name in ["ksr.yaml", "etcd.conf", "http.conf"] {
        assert_ne!(uncommented(&example(name)), example(name));
        let ksr = with_examples(&[name], uncommented).spawn();
        harness::eventually("it starts or ends", async || ksr.has_exited() || ksr.log().contains("starting")).await;
        assert!(!ksr.has_exited() && !ksr.log().contains("check the settings"), "{name}: {}", ksr.log());
    }
}

#[tokio::test]
async fn the_gateways_example_is_valid() {
    let launch = with_examples(&["gateway.yaml"], uncommented).env("KSR_CONFIG", "gateway.yaml");
    let ran = launch.args(&["grant", "reflector", "--print"]).run().await;
    assert!(ran.code == 0 && ran.stdout.contains("/ksr/v1/default/"), "{ran:?}");
}

#[tokio::test]
async fn ksr_yaml_explains_every_field() {
    let example = example("ksr.yaml") + &example("gateway.yaml");
    let sections = ["addresses", "kubernetes", "etcd", "gateway", "http", "log", "namespaces"]
        .map(|name| format!("{name}: {{0: 0}}"));
    let others = ["0: 0", "custom: [{0: 0}]", "resources: {pods: {0: 0}}", "firewall: {limits: {0: 0}}"];
    for yaml in sections.iter().map(String::as_str).chain(others) {
        // A name that resembles no field makes ksr list all the fields.
        let message = refused(ksr().config(yaml), &["use one of: "]).await;
        for field in message.split("use one of: ").nth(1).unwrap().trim().split(", ") {
            assert!(example.contains(&format!("{field}:")), "config/ksr.yaml leaves out {field}");
        }
    }
}
