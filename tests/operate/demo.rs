//! Tests the program that `scripts/demo` runs.

use std::path::Path;
use std::process::Command;

use harness::{Process, eventually};
use tempfile::TempDir;

use crate::support::*;

#[tokio::test]
async fn its_hints_work_and_it_leaves_nothing_behind() {
    let temporary = TempDir::new().unwrap();
    let mut demo = Process::spawn(Command::new(Path::new(KSR).with_file_name("demo")).env("TMPDIR", temporary.path()));
    eventually("it waits for changes", async || demo.log().contains("Waiting for changes")).await;
    let shown = demo.log();
    assert_has(&shown, "pods/shop/web-0");
    assert_has(&shown, "Allowed: TCP 5432");
    assert_has(&shown, "10.1.1.5:8080");
    let hints: Vec<_> =
        shown.lines().filter(|line| line.contains("kubectl ") || line.contains(" --schema v1 --etcd")).collect();
    assert_eq!(hints.len(), 7);
    for hint in hints {
        // `ksr status` reads reports that are up to a second old.
        eventually(hint, async || Command::new("sh").args(["-c", hint]).output().unwrap().status.success()).await;
    }
    eventually("the changes are shown", async || demo.log()[shown.len()..].contains("services/shop/cache")).await;

    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", demo.id())).unwrap();
    assert_eq!(children.split_whitespace().count(), 4, "two etcds, the API server and ksr");
    assert!(demo.interrupt().await.success());
    assert!(children.split_whitespace().all(|child| !Path::new("/proc").join(child).exists()));
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}
