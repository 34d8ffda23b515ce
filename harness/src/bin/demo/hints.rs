//! Prints commands for the user to paste. Each command names the demo's servers, so none can reach a real cluster.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use harness::{ApiServer, World, tool};

pub fn print(world: &World, program: &str, status_page: &str) {
    let kubectl = quoted(&write_kubectl(&world.api));
    let ksr = format!("{} --schema v1 --etcd-endpoints {}", quoted(Path::new(program)), world.etcd.endpoint());
    println!(
        "
In another terminal, change an object, and see its key follow here:

  {kubectl} -n shop label pod web-0 track=canary
  {kubectl} -n shop create service clusterip cache --tcp=6379
  {kubectl} -n shop delete networkpolicy db

Read etcd with ksr:

  {ksr} get pods -n shop
  {ksr} status
  {ksr} reach shop/web-0 shop/db-0
  {ksr} backends --node worker-1 shop/web

The status page is at {status_page}/

Ctrl-C stops everything. Waiting for changes...
"
    );
}

/// Writes a kubectl wrapper that knows only the demo's cluster, and keeps its cache out of the home folder.
fn write_kubectl(api: &ApiServer) -> PathBuf {
    let [kubectl, config, cache] =
        [tool("kubectl"), api.kubeconfig(), api.folder().join("cache")].map(|path| quoted(&path));
    let script = api.folder().join("kubectl");
    std::fs::write(&script, format!("#!/bin/sh\nexec {kubectl} --kubeconfig {config} --cache-dir {cache} \"$@\"\n"))
        .unwrap();
    std::fs::set_permissions(&script, Permissions::from_mode(0o700)).unwrap();
    script
}

fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let is_plain = text.chars().all(|char| char.is_ascii_alphanumeric() || "/._-".contains(char));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
