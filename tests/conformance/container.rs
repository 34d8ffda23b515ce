//! Runs a pod's container as a process. It sees its volumes at their real paths, in a root that is otherwise read-only.

use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::{ApiServer, Kube, Process, tool};
use serde_json::Value;

use crate::host::Host;

const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// Starts the container of a pod whose volumes are in `folder`.
pub fn start(container: &Value, host: &Host, folder: &Path, api_port: u16) -> Process {
    let root = folder.join(format!("root-{}", text(&container["name"])));
    let mut script = format!("mkdir -p {0}; mount --bind {0} {0}; cd {0}\n", root.display());
    let mut bind = |source: PathBuf, target: &str, is_read_only: bool| {
        let create = if source.is_dir() { "mkdir -p" } else { "touch" };
        script += &format!("mkdir -p $(dirname .{target}); {create} .{target}\n");
        script += &format!("mount --rbind {} .{target}\n", source.display());
        if is_read_only {
            script += &format!("mount -o remount,bind,ro .{target}\n");
        }
    };
    for system in ["/usr", "/lib", "/lib64", "/proc", "/dev", "/etc/hosts"] {
        bind(system.into(), system, false);
    }
    // This release of etcd is the one in the chart's default image.
    let is_etcd = text(&container["image"]).contains("etcd");
    bind(
        if is_etcd { tool("etcd-strict") } else { crate::KSR.into() },
        if is_etcd { "/image/etcd" } else { "/image/ksr" },
        false,
    );
    bind(folder.join("account"), ACCOUNT_FOLDER, true);
    for mount in items(&container["volumeMounts"]) {
        bind(folder.join(text(&mount["name"])), text(&mount["mountPath"]), mount["readOnly"] == true);
    }
    let directory = container["workingDir"].as_str().unwrap_or("/");
    script += &format!("mount -o remount,bind,ro .; exec unshare --root . --wd {directory} \"$@\"");

    let program = items(&container["command"]).next().map_or("ksr", text);
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &script, "-", &format!("/image/{program}")]);
    command.args(items(&container["args"]).map(text));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("KUBERNETES_SERVICE_HOST", ApiServer::NAME).env("KUBERNETES_SERVICE_PORT", api_port.to_string());
    command.envs(items(&container["env"]).map(|variable| (text(&variable["name"]), text(&variable["value"]))));
    host.process.in_its_network(|| Process::spawn(&mut command))
}

/// Brings the files of a volume up to date. A volume that is neither a Secret nor a ConfigMap starts empty.
pub async fn fill_volume(kube: &Kube, namespace: &str, volume: &Value, folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    let (plural, name) = match (&volume["secret"]["secretName"], &volume["configMap"]["name"]) {
        (Value::String(name), _) => ("secrets", name),
        (_, Value::String(name)) => ("configmaps", name),
        _ => return,
    };
    let object = kube.get(&format!("/api/v1/namespaces/{namespace}/{plural}/{name}")).await;
    let chosen = &volume["secret"]["items"];
    for (key, value) in object["data"].as_object().unwrap() {
        let path = items(chosen).find(|item| item["key"] == *key).map(|item| text(&item["path"]));
        let Some(path) = path.or(chosen.is_null().then_some(key)) else { continue };
        let contents =
            if plural == "secrets" { BASE64_STANDARD.decode(text(value)).unwrap() } else { text(value).into() };
        if std::fs::read(folder.join(path)).ok().as_ref() != Some(&contents) {
            std::fs::write(folder.join(".new"), contents).unwrap();
            std::fs::rename(folder.join(".new"), folder.join(path)).unwrap();
        }
    }
}
