//! Runs the programs that ksr is compared with.

use std::path::Path;
use std::process::Command;

use harness::{Launch, tool};
use serde_json::{Value, json};

pub const KSR: &str = env!("CARGO_BIN_EXE_ksr");

/// Runs the program, and returns its errors if it fails.
pub fn run(program: &str, folder: &Path, args: &str) -> Result<(), String> {
    let mut command = Command::new(tool(program));
    let output =
        command.env_clear().env("HOME", folder).current_dir(folder).args(args.split_whitespace()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

/// Returns whether kubectl can list namespaces, and whether ksr can, with these parts of a kubeconfig in `folder`.
pub async fn both_with(folder: &Path, cluster: Value, user: Value) -> [Result<(), String>; 2] {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "it",
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    });
    std::fs::write(folder.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let kubectl = run("kubectl", folder, "--kubeconfig kubeconfig get --raw /api/v1/namespaces");

    let launch = Launch::new(KSR).env("KSR_KUBECONFIG", folder.join("kubeconfig"));
    let check = launch.args(&["check", "--resources", "namespaces"]).run().await;
    assert!(!check.stderr.contains("panicked"), "{check:?}");
    [kubectl, if check.stdout.contains("can list and watch") { Ok(()) } else { Err(check.stdout + &check.stderr) }]
}

/// Asserts that both programs accept the case, or that both refuse it and ksr reports `cause`.
#[track_caller]
pub fn assert_agree(case: &str, [control, ksr]: [Result<(), String>; 2], cause: Option<&str>) {
    match cause {
        None => assert_eq!((control, ksr), (Ok(()), Ok(())), "{case}"),
        Some(cause) => {
            assert!(control.is_err(), "the control takes {case}");
            assert!(ksr.as_ref().is_err_and(|why| why.contains(cause)), "{case}: {ksr:?}");
        }
    }
}
