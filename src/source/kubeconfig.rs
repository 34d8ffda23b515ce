//! Reads kubeconfig files, following client-go's rules where kube's rules differ.

use std::path::PathBuf;

use hyper_util::client::proxy::matcher::Intercept;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use super::proxy;
use crate::text::error_chain;

/// Returns the settings of the chosen context, and the proxy through which to reach its server.
pub async fn read(files: &[PathBuf], context: Option<&String>) -> Result<(Config, Option<Intercept>), String> {
    let mut merged = Kubeconfig::default();
    for file in files {
        let next = tidy(Kubeconfig::read_from(file).map_err(|error| describe(&error))?)?;
        merged = merged.merge(next).map_err(|error| describe(&error))?;
    }
    let names: Vec<_> = merged.contexts.iter().map(|context| context.name.clone()).collect();
    let name = context.or(merged.current_context.as_ref());
    let Some(chosen) = merged.contexts.iter().find(|context| Some(&context.name) == name) else {
        let missing = name.map_or("no current context".to_owned(), |name| format!("no context {name:?}"));
        return Err(format!("it has {missing}; choose one of {names:?} with --context"));
    };
    let cluster =
        merged.clusters.iter_mut().find(|each| chosen.context.as_ref().is_some_and(|it| it.cluster == each.name));
    // The cluster's own `proxy-url` is kept apart, because kube combines it with the environment by different rules
    // from Go's. If this field has any value, kube ignores the environment's proxy, which it might fail to
    // parse.
    let proxy_url = cluster.and_then(|cluster| cluster.cluster.as_mut()?.proxy_url.replace("unused".to_owned()));
    let options = KubeConfigOptions { context: name.cloned(), ..KubeConfigOptions::default() };
    let mut config = Config::from_custom_kubeconfig(merged, &options).await.map_err(|error| describe(&error))?;
    if let Some(plugin_cluster) = config.auth_info.exec.as_mut().and_then(|plugin| plugin.cluster.as_mut()) {
        plugin_cluster.proxy_url.clone_from(&proxy_url);
    }
    let proxy = proxy::choose(&config.cluster_url, proxy_url.as_deref(), |name| std::env::var(name).ok())?;
    Ok((config, proxy))
}

fn tidy(kubeconfig: Kubeconfig) -> Result<Kubeconfig, String> {
    let mut fields = serde_json::to_value(kubeconfig).map_err(|error| describe(&error))?;
    tidy_fields(&mut fields);
    for (list, section) in [("clusters", "cluster"), ("users", "user")] {
        for entry in fields.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            entry.get_mut(section).into_iter().for_each(tidy_fields);
        }
    }
    serde_json::from_value(fields).map_err(|_| "one of its fields has the wrong form".to_owned())
}

fn tidy_fields(section: &mut Value) {
    let Some(fields) = section.as_object_mut() else { return };
    fields.retain(|name, value| {
        let Value::String(text) = value else { return true };
        match name.as_str() {
            // kube has resolved an empty path to the kubeconfig's folder, so the path is made empty again.
            "certificate-authority" | "client-certificate" | "client-key" | "tokenFile" if text.ends_with('/') => {
                text.clear()
            }
            "certificate-authority-data" | "client-certificate-data" | "client-key-data" => {
                text.retain(|char| !char.is_whitespace())
            }
            "server" | "proxy-url" | "tls-server-name" | "token" => *text = text.trim().to_owned(),
            _ => {}
        }
        if name == "server" && !text.is_empty() && !text.contains("://") {
            text.insert_str(0, "https://");
        }
        !text.is_empty()
    });
}

/// Describes an error without the parts that can hold credentials: a parser's quotation of the file, and a plugin's
/// command and output.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let text = error_chain(error);
    let line = text.lines().next().unwrap_or_default();
    match line.split_once("auth exec command") {
        Some((before, _)) => format!("{before}the credential plugin failed; run kubectl to see why"),
        None => line.to_owned(),
    }
}
