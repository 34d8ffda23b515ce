//! `ksr check` tries everything that `ksr run` will need, and says how to fix each failure. It changes nothing.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::rc::Rc;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::absent_owners::absent_owners;
use super::answer::Answer;
use super::ignored_policies::{Ignored, ignored_policies};
use super::output::{self, Output, Progress, Table};
use super::permissions::written_prefixes;
use crate::config::Settings;
use crate::engine::input_count;
use crate::etcd::{Connection, Error};
use crate::keyspace::firewall;
use crate::leader::{COMPACTION_DENIED, Claimant, IdentityGuard};
use crate::reflector::{Reflector, cluster_prefixes};
use crate::source::{Api, Failure, Identity, Verb, try_access};

/// An etcd that has kept this many revisions is no longer being compacted. Heartbeats alone add them in 23 days.
const LONGEST_HISTORY: i64 = 1_000_000;
const HAS_COMPACTED: &str = "etcd has compacted its history before; if that was by hand, make it automatic";
const NO_COMPACTION: &str = "etcd has not compacted its history, and ksr adds a revision every 2 s; \
    unless etcd is new and has --auto-compaction-retention, set that, or set ksr's etcd.auto-compact";

#[derive(Serialize)]
struct Check {
    result: Finding,
    check: String,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Finding {
    Ok,
    Waiting,
    Warning,
    Failed,
}

#[derive(Default)]
struct Findings {
    checks: Vec<Check>,
    /// This holds the resources that lack an RBAC rule, by namespace and then by API group. The namespace `None` means
    /// the whole cluster.
    missing_rules: BTreeMap<Option<String>, BTreeMap<String, BTreeSet<String>>>,
}

pub async fn check(settings: &Settings, reflectors: &[Rc<Reflector>], output: Output) -> Result<Answer> {
    let mut findings = Findings::default();
    findings.add("settings", Ok(format!("{} reflectors", reflectors.len())));
    if let Some(gateway) = &settings.gateway {
        let valid = "its certificates have not expired".to_owned();
        findings.add("gateway", gateway.read_files().and_then(|files| files.expired().map_or(Ok(valid), Err)));
    }
    let api = Api::new(settings.kubernetes.clone(), input_count(reflectors)).await?;
    let is_reached = findings.check_cluster(&api, reflectors).await;
    if is_reached && reflectors.iter().any(|reflector| reflector.status_folder() == Some(firewall::FOLDER)) {
        for Ignored { resource, detail } in ignored_policies(&api, settings).await {
            findings.checks.push(Check { result: Finding::Warning, check: resource, detail });
        }
    }
    match settings.etcd.connect(&cluster_prefixes(reflectors)[0].election()).await {
        Ok(connection) => {
            findings.check_etcd(&connection, reflectors).await;
            if settings.auto_compact.is_some() {
                let outcome = connection.try_compaction().await.map(|()| "can compact".to_owned());
                findings.add("auto-compact", outcome.map_err(|error| describe(error, COMPACTION_DENIED)));
            } else if reflectors.iter().any(|reflector| reflector.status_folder().is_some()) {
                findings.check_compaction(&connection, &cluster_prefixes(reflectors)[0].election()).await;
            }
            if is_reached {
                findings.add("cluster identity", check_identity(settings, reflectors, &api, &connection).await);
            }
        }
        Err(error @ Error::Unavailable(_)) => {
            findings.add("etcd", Err(format!("{error}; check --etcd-endpoints and TLS")))
        }
        Err(error) => {
            let prefixes = written_prefixes(reflectors).join(" ");
            let advice = format!("denied; grant the user's role readwrite on these prefixes: {prefixes}");
            findings.add("etcd", Err(describe(error, &advice)));
        }
    }

    let passed = findings.checks.iter().all(|check| check.result != Finding::Failed);
    let rbac = findings.rbac();
    if output.is_json() {
        output::json(&json!({"ok": passed, "checks": findings.checks, "missing_rbac": rbac}))?;
        return Ok(passed.into());
    }
    let row = |check: &Check| {
        let result = ["ok", "waiting", "warning", "FAILED"][check.result as usize];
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
        let result = if outcome.is_ok() { Finding::Ok } else { Finding::Failed };
        self.checks.push(Check { result, check: check.into(), detail: outcome.unwrap_or_else(|why| why) });
    }

    /// Checks access to the API server and to each resource. Returns whether the API server was reached.
    async fn check_cluster(&mut self, api: &Api, reflectors: &[Rc<Reflector>]) -> bool {
        match api.version().await {
            Ok(version) => self.add("API server", Ok(format!("{version} at {}", api.address()))),
            Err(failure) => {
                self.add("API server", Err(format!("{failure}; check the kubeconfig and its credentials")));
                return false;
            }
        }
        let mut tried = HashSet::new();
        let mut progress = Progress::new();
        let resources = reflectors.iter().flat_map(|reflector| &reflector.reads.resources);
        for (resource, scope) in resources.flat_map(|each| each.scopes.iter().map(move |scope| (each, scope))) {
            let target = &resource.target;
            if !tried.insert((target, scope)) {
                continue;
            }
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
                (_, Err(Failure::NotServed(_))) if resource.is_optional => {
                    self.add(check, Ok("not served; its objects count once it is installed".to_owned()));
                }
                (_, Err(Failure::NotServed(_))) => {
                    let detail = "not served; its reflector starts when it is installed".to_owned();
                    self.checks.push(Check { result: Finding::Waiting, check, detail });
                }
                (verbs, Err(failure)) if verbs.is_empty() => self.add(check, Err(failure.to_string())),
                (verbs, _) => {
                    self.add(check, Err(format!("forbidden to {verbs}; add the rule below")));
                    let group = self.missing_rules.entry(namespace).or_default().entry(target.group().to_owned());
                    group.or_default().insert(target.plural().to_owned());
                }
            }
        }
        true
    }

    async fn check_etcd(&mut self, connection: &Connection, reflectors: &[Rc<Reflector>]) {
        let place = format!("at {}", connection.endpoint);
        let place = connection.version().await.map_or(place.clone(), |version| format!("{version} {place}"));
        let outcome = match connection.alarms().await {
            Ok(alarms) if alarms.is_empty() => Ok(place),
            Ok(alarms) => Err(super::status::describe_alarms(&alarms)),
            Err(error) => Ok(format!("{place}; its alarms cannot be read: {error}")),
        };
        self.add("etcd", outcome);
        for prefix in written_prefixes(reflectors) {
            let outcome = connection.try_access(&prefix).await.map(|()| "can read and write".to_owned());
            let advice = format!(
                "denied; run `ksr grant reflector`, or `etcdctl role grant-permission ROLE --prefix=true readwrite {prefix}`. \
                 A gateway denies every write, so run this check in its pod"
            );
            self.add(prefix, outcome.map_err(|error| describe(error, &advice)));
        }
        for reflector in reflectors {
            let Some(claimant) = Claimant::of(reflector) else { continue };
            match claimant.refusal(connection).await {
                Ok(Some(why)) => self.add(&reflector.name, Err(why)),
                // A denial has been reported above.
                Ok(None) | Err(Error::Denied) => {}
                Err(error) => self.add(&reflector.name, Err(error.to_string())),
            }
        }
        // An absent owner is not a failure, because another cluster's ksr being down must not fail this check.
        match absent_owners(connection, reflectors).await {
            Ok(owners) => self.checks.extend(owners.iter().map(|owner| Check {
                result: Finding::Waiting,
                check: format!("owners of {}", owner.prefix),
                detail: owner.to_string(),
            })),
            Err(error) => self.add("shared prefixes", Err(error.to_string())),
        }
    }

    /// Heartbeats add revisions even to an idle store, so an etcd that keeps its whole history fills up.
    async fn check_compaction(&mut self, connection: &Connection, readable: &str) {
        let read_old_revision = async {
            let (_, revision) = connection.get_with_revision(readable.to_owned()).await?;
            connection.get_at(readable, (revision - LONGEST_HISTORY).max(1)).await
        };
        match read_old_revision.await {
            Err(Error::Compacted) => self.add("compaction", Ok(HAS_COMPACTED.to_owned())),
            Ok(_) => self.checks.push(Check {
                result: Finding::Warning,
                check: "compaction".to_owned(),
                detail: NO_COMPACTION.to_owned(),
            }),
            // The other checks of etcd report such an error.
            Err(_) => {}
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

/// Returns `advice` for a denial, and the error's own text otherwise.
fn describe(error: Error, advice: &str) -> String {
    if error == Error::Denied { advice.to_owned() } else { error.to_string() }
}

async fn check_identity(
    settings: &Settings,
    reflectors: &[Rc<Reflector>],
    api: &Api,
    connection: &Connection,
) -> Result<String, String> {
    let identity = Identity::read(api).await.map_err(|failure| failure.to_string())?;
    let guard = IdentityGuard {
        cluster_prefixes: cluster_prefixes(reflectors),
        identity,
        accepted: settings.accepted_cluster.clone(),
    };
    if let Some(refusal) = guard.refusal(&guard.read(connection).await.map_err(|error| error.to_string())?) {
        return Err(refusal);
    }
    Ok(match guard.identity {
        Identity::Uid(uid) => uid,
        Identity::Forbidden => "unguarded: a wrong kubeconfig would go unnoticed; \
                                to guard against it, let the role `get` the namespace kube-system"
            .to_owned(),
        Identity::Missing | Identity::Unknown => "unguarded: the cluster has no namespace kube-system".to_owned(),
    })
}
