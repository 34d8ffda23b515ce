//! `ksr check`: tries all that `ksr run` will need, changes nothing, and gives the cure for each failure.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Progress, Table};
use crate::config::Settings;
use crate::etcd::{Connection, Error};
use crate::keyspace::{contiv, marker};
use crate::reflector::{Family, Reflector, homes};
use crate::source::{Api, Failure, Verb, try_access};

#[derive(Serialize)]
struct Check {
    result: Verdict,
    check: String,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Waiting,
    Failed,
}

#[derive(Default)]
struct Findings {
    checks: Vec<Check>,
    /// By namespace, where `None` is the whole cluster, and then by API group.
    missing_rules: BTreeMap<Option<String>, BTreeMap<String, BTreeSet<String>>>,
}

pub async fn check(settings: &Settings, reflectors: &[Reflector], output: Output) -> Result<Answer> {
    let mut findings = Findings::default();
    findings.add("settings", Ok(format!("{} reflectors", reflectors.len())));
    findings.cluster(&Api::new(settings.kubernetes.clone()).await?, reflectors).await;
    match settings.etcd.connect(&homes(reflectors)[0].election()).await {
        Ok(connection) => findings.store(&connection, reflectors).await,
        Err(Error::Denied) => {
            let prefixes = needed_prefixes(reflectors).join(" ");
            findings.add("etcd", Err(format!("denied; grant the user's role readwrite on these prefixes: {prefixes}")));
        }
        Err(error @ Error::Unavailable(_)) => {
            findings.add("etcd", Err(format!("{error}; check --etcd-endpoints and TLS")))
        }
        Err(error) => findings.add("etcd", Err(error.to_string())),
    }

    let (passed, rbac) = (findings.checks.iter().all(|check| check.result != Verdict::Failed), findings.rbac());
    if output.is_json() {
        output::json(&json!({"ok": passed, "checks": findings.checks, "missing_rbac": rbac}))?;
        return Ok(passed.into());
    }
    let row = |check: &Check| {
        let result = ["ok", "waiting", "FAILED"][check.result as usize];
        vec![result.to_owned(), check.check.clone(), check.detail.clone()]
    };
    Table::default().print(&["RESULT", "CHECK", "DETAIL"], findings.checks.iter().map(row))?;
    if let Some(rbac) = rbac {
        output::print(&format!(
            "\n# The missing RBAC rules. Apply them, and bind each role to ksr's account.\n{rbac}"
        ))?;
    }
    Ok(passed.into())
}

impl Findings {
    fn add(&mut self, check: impl Into<String>, outcome: Result<String, String>) {
        let result = if outcome.is_ok() { Verdict::Ok } else { Verdict::Failed };
        self.checks.push(Check { result, check: check.into(), detail: outcome.unwrap_or_else(|why| why) });
    }

    async fn cluster(&mut self, api: &Api, reflectors: &[Reflector]) {
        match api.version().await {
            Ok(version) => self.add("API server", Ok(format!("{version} at {}", api.address()))),
            Err(failure) => {
                return self.add("API server", Err(format!("{failure}; check the kubeconfig and its credentials")));
            }
        }
        let (mut tried, mut progress) = (Vec::new(), Progress::new());
        for (target, scope) in reflectors.iter().flat_map(|each| each.scopes.iter().map(|scope| (&each.target, scope)))
        {
            if tried.contains(&(target, scope)) {
                continue;
            }
            tried.push((target, scope));
            progress.show(|| format!("trying {target}"));
            let (namespaced, listed) = try_access(api, target, scope, Verb::List).await;
            let watched = try_access(api, target, scope, Verb::Watch).await.1;
            let namespace = scope.namespace.clone().filter(|_| namespaced);
            let check =
                namespace.as_ref().map_or_else(|| target.to_string(), |namespace| format!("{target} in {namespace}"));
            let forbidden = [&listed, &watched].into_iter().filter_map(|outcome| match outcome {
                Err(Failure::Forbidden { verb, .. }) => Some(*verb),
                _ => None,
            });
            match (forbidden.collect::<Vec<_>>().join(" and "), listed.and(watched)) {
                (_, Ok(())) => self.add(check, Ok("can list and watch".to_owned())),
                (_, Err(Failure::NotServed(_))) => {
                    let detail = "not served; its reflector starts when it is installed".to_owned();
                    self.checks.push(Check { result: Verdict::Waiting, check, detail });
                }
                (verbs, Err(failure)) if verbs.is_empty() => self.add(check, Err(failure.to_string())),
                (verbs, _) => {
                    self.add(check, Err(format!("forbidden to {verbs}; add the rule below")));
                    let group = self.missing_rules.entry(namespace).or_default().entry(target.group().to_owned());
                    group.or_default().insert(target.plural().to_owned());
                }
            }
        }
    }

    async fn store(&mut self, connection: &Connection, reflectors: &[Reflector]) {
        let outcome = match connection.health().await {
            Ok((_, alarms)) if !alarms.is_empty() => Err(super::status::describe_alarms(&alarms)),
            Ok((version, _)) => Ok(format!("{version} at {}", connection.endpoint)),
            // Some versions tell only root.
            Err(_) => Ok(format!("at {}", connection.endpoint)),
        };
        self.add("etcd", outcome);
        for prefix in needed_prefixes(reflectors) {
            let outcome = connection.try_access(&prefix).await.map(|()| "can read and write".to_owned());
            let cure = format!("denied; run `etcdctl role grant-permission ROLE --prefix=true readwrite {prefix}`");
            self.add(prefix, outcome.map_err(|error| if error == Error::Denied { cure } else { error.to_string() }));
        }
        for reflector in reflectors.iter().filter(|each| matches!(each.family, Family::Custom { adopt: false })) {
            let record = connection.get(reflector.status_prefix().unwrap_or_default() + marker::CLAIM).await;
            let owned = record.is_ok_and(|record| record.is_some_and(|kv| kv.value() == reflector.prefix.as_bytes()));
            if !owned && connection.count(&reflector.prefix).await.is_ok_and(|keys| keys > 0) {
                let why = format!(
                    "{} holds keys that ksr has never owned; choose another, or set `adopt: true`",
                    reflector.prefix
                );
                self.add(&reflector.name, Err(why));
            }
        }
    }

    fn rbac(&self) -> Option<String> {
        let mut yaml = String::new();
        for (namespace, groups) in &self.missing_rules {
            let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
            yaml += &format!(
                "---\napiVersion: rbac.authorization.k8s.io/v1\nkind: {kind}\nmetadata:\n  name: ksr-missing\n"
            );
            yaml.extend(namespace.iter().map(|namespace| format!("  namespace: {namespace:?}\n")));
            yaml += "rules:\n";
            for (group, resources) in groups {
                let resources = Vec::from_iter(resources);
                yaml +=
                    &format!("  - apiGroups: [{group:?}]\n    resources: {resources:?}\n    verbs: [list, watch]\n");
            }
        }
        Some(yaml).filter(|yaml| !yaml.is_empty())
    }
}

fn needed_prefixes(reflectors: &[Reflector]) -> Vec<String> {
    let mut prefixes: BTreeSet<_> = homes(reflectors).into_iter().map(|home| home.path().to_owned()).collect();
    for reflector in reflectors {
        prefixes.insert(reflector.prefix.clone());
        if let Family::Contiv { cleans_up_nodes, .. } = reflector.family {
            prefixes.insert(if cleans_up_nodes { contiv::AGENTS } else { contiv::GAUGES }.to_owned());
        }
    }
    // In order, a prefix comes just before those that it covers.
    let mut prefixes = Vec::from_iter(prefixes);
    prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
    prefixes
}
