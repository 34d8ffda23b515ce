//! Runs commands that change the network.

use std::process::Command;

/// Runs a command line, and returns its output.
pub fn run(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn assert_is_own_namespace() {
    for (variable, namespace) in [("KSR_OUTER_NETWORK", "/proc/self/ns/net"), ("KSR_OUTER_MOUNTS", "/proc/self/ns/mnt")]
    {
        let outside = std::env::var(variable).expect("run scripts/conformance");
        assert_ne!(std::fs::read_link(namespace).unwrap(), std::path::Path::new(&outside));
    }
}
