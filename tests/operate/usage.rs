//! Tests what all the commands share: help, completions and exit codes.

use std::process::Command;

use harness::Launch;

use crate::support::*;

#[tokio::test]
async fn completions_need_no_settings_and_work_in_bash() {
    let launch = || Launch::new(KSR).config("not: [valid");
    for shell in ["zsh", "fish"] {
        assert_has(&run(launch(), &format!("completions {shell}"), 0).await.stdout, "etcd-endpoints");
    }
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, run(launch(), "completions bash", 0).await.stdout).unwrap();
    let complete = r#". "$0"; COMP_WORDS=(ksr purge --y); COMP_CWORD=2; _ksr ksr --y purge; echo "${COMPREPLY[@]}""#;
    let offered = Command::new("bash").args(["-c", complete]).arg(script.path()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "--yes\n");
}

#[tokio::test]
async fn errors_exit_with_2_and_keep_standard_output_empty() {
    assert_has(&run(Launch::new(KSR), "--help", 0).await.stdout, "Exit codes:");
    for line in ["get pods", "watch pods", "status", "purge --yes"] {
        let unreachable = run(without_etcd(Launch::new(KSR)), line, 2).await;
        assert_has(&unreachable.stderr, "127.0.0.1");
        assert_eq!(unreachable.stdout, "");
    }
    assert_has(&run(without_etcd(Launch::new(KSR)).config("shemas: [v1]"), "check", 2).await.stderr, "shemas");
    assert_has(&run(without_etcd(Launch::new(KSR)), "status -o xml", 2).await.stderr, "table, json");
}
