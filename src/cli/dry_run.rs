//! Computes the firewall in memory, before and after a change, for `ksr impact` and `ksr reach -f`. It writes nothing,
//! and does not use etcd.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::ignored_policies::{ADMIN_KINDS, ignored_policies};
use super::manifest::{self, Manifest, fill_in_namespaces};
use super::output;
use super::survey::Survey;
use crate::client::Firewall;
use crate::config::{Schema, Settings};
use crate::engine::Router;
use crate::keyspace::firewall::FOLDER;
use crate::keyspace::{is_dns_name, split_id};
use crate::reflector::{cluster_policy, every_built_in};
use crate::source::{Api, Event};

/// A pod that does not run yet gets an address from this reserved range, which few IP blocks include.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
const NO_NODE: &str = "unscheduled";
const KINDS: [&str; 6] = ["Pod", "Namespace", "Node", "Service", "NetworkPolicy", cluster_policy::KIND];

#[derive(Args)]
pub struct Files {
    /// Answer as if this YAML or JSON file, or folder of them, had been applied; - is standard input
    #[arg(short = 'f', long = "filename", alias = "file", value_name = "FILE")]
    changes: Vec<PathBuf>,
    /// Answer as if the objects of -f had been deleted instead
    #[arg(long, requires = "changes")]
    delete: bool,
    /// Take the cluster from these files or folders, and use no server; each workload counts as a pod
    #[arg(long = "from", value_name = "FILES", value_delimiter = ',')]
    base: Vec<PathBuf>,
    /// The namespace for objects in a file that have none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// With false, what the API server would refuse in a file is only a warning
    #[arg(long, default_value_t = true, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    validate: bool,
}

pub struct DryRun {
    /// This is `None` if the objects come from the API server.
    cluster: Option<Vec<Manifest>>,
    changes: Vec<Manifest>,
    deletes: bool,
}

pub struct Firewalls {
    pub before: Firewall,
    pub after: Firewall,
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.base.is_empty()
    }

    fn read(&self, settings: &Settings, paths: &[PathBuf]) -> Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        for path in paths {
            manifests.extend(manifest::read(path)?);
        }
        for kind in ADMIN_KINDS.iter().filter(|kind| manifests.iter().any(|each| each.kind == **kind)) {
            output::note(&format!("warning: ksr ignores each {kind}; write a ClusterNetworkPolicy instead"));
        }
        // A kind in the wrong case stays, so that it is refused and not skipped.
        manifests.retain(|each| each.is_workload() || KINDS.iter().any(|kind| kind.eq_ignore_ascii_case(&each.kind)));
        for (index, manifest) in manifests.iter_mut().enumerate() {
            manifest.ensure_name(index + 1)?;
        }
        fill_in_namespaces(settings, &mut manifests, Some(&self.namespace));
        Ok(manifests)
    }
}

impl DryRun {
    /// Reads the files, and computes the firewall. If they have a cluster-wide policy, `settings` takes those on.
    pub async fn new(settings: &mut Settings, files: &Files) -> Result<(Self, Firewalls)> {
        ensure!(is_dns_name(&files.namespace), "-n: {:?} is not a namespace's name", files.namespace);
        let has_server = files.base.is_empty();
        let mut cluster = files.read(settings, &files.base)?;
        let mut changes = files.read(settings, &files.changes)?;
        if has_server && changes.extract_if(.., |each| each.is_workload()).count() > 0 {
            output::note("warning: the workloads of -f are left out, because only --from takes templates for pods");
        }
        if changes.is_empty() && !files.changes.is_empty() {
            output::note("warning: -f has no policy, pod, namespace or node");
        }
        let has_cluster_policy = cluster.iter().chain(&changes).any(|each| each.is_of(&cluster_policy::target()));
        if has_cluster_policy && !std::mem::replace(&mut settings.cluster_policies, true) {
            output::note("This counts ClusterNetworkPolicies, which ksr enforces only with firewall.cluster-policies.");
        }
        take_templates_for_pods(&mut cluster, &mut changes);

        let mut addresses = BTreeMap::new();
        let mut prepare = |manifests: &mut Vec<Manifest>, running: Option<&Firewall>| {
            for manifest in manifests {
                if manifest.is_core("Pod") {
                    let next = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + addresses.len() as u32).to_string();
                    match running.and_then(|firewall| firewall.pod(&manifest.id())) {
                        Some(pod) => manifest.start_pod(&pod.node, &pod.ips),
                        None => manifest.start_pod(NO_NODE, &[addresses.entry(manifest.id()).or_insert(next).clone()]),
                    }
                }
                manifest.admit(files.validate)?.iter().for_each(|warning| output::note(warning));
            }
            anyhow::Ok(())
        };
        if !has_server {
            let namespaces = BTreeSet::from_iter(cluster.iter().chain(&changes).map(Manifest::namespace));
            let namespaces =
                Vec::from_iter(namespaces.into_iter().filter(|name| !name.is_empty()).map(Manifest::of_namespace));
            // These come first, so that a namespace's own manifest replaces its stand-in.
            cluster.splice(..0, namespaces);
        }
        prepare(&mut cluster, None)?;
        let mut dry_run =
            Self { cluster: (!has_server).then_some(cluster), changes: Vec::new(), deletes: files.delete };
        let mut router = dry_run.reflect(settings, FOLDER).await?;
        let before = firewall(&router);
        let earlier_problems = problems(&router);

        prepare(&mut changes, Some(&before))?;
        if files.delete {
            changes.extend(contents_of_namespaces(&changes, &before));
        }
        dry_run.changes = changes;
        dry_run.apply(&mut router)?.iter().for_each(|note| output::note(note));
        for problem in problems(&router).iter().filter(|each| !has_server || !earlier_problems.contains(*each)) {
            output::note(&format!("warning: {problem}"));
        }
        if has_server {
            let api = Api::new(settings.kubernetes.clone(), 1).await?;
            for ignored in ignored_policies(&api, settings).await.iter().filter(|each| each.are_found) {
                output::note(&format!("warning: {}", ignored.detail));
            }
        }
        Ok((dry_run, Firewalls { before, after: firewall(&router) }))
    }

    /// Runs the `v1` reflector of this name on the objects as they would be after the change.
    pub async fn reflect(&self, settings: &Settings, name: &str) -> Result<Router> {
        let all = every_built_in(Schema::V1, settings).into_iter();
        let reflectors: Vec<_> = all.filter(|reflector| reflector.short_name() == name).map(Rc::new).collect();
        let mut router = match &self.cluster {
            None => Survey::new(settings, &reflectors).await?.finish(),
            Some(manifests) => {
                let mut router = Router::new(&reflectors, settings.encoding);
                manifest::list(&mut router, manifests).with_context(|| settings.origin())?;
                router
            }
        };
        self.apply(&mut router)?;
        Ok(router)
    }

    /// Returns a note for each object that cannot be deleted, because it does not exist.
    fn apply(&self, router: &mut Router) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for (input, selection) in router.inputs.ids().zip(&router.inputs.selections.clone()) {
            for manifest in self.changes.iter().filter(|manifest| manifest.is_of(&selection.target)) {
                let item = manifest.item(&selection.target);
                let count = router.inputs.states[input].object_count();
                router.receive(input, &if self.deletes { Event::Delete(item) } else { Event::Apply(item) });
                if self.deletes && router.inputs.states[input].object_count() == count {
                    notes.push(format!("warning: there is no {} {} to delete", manifest.kind, manifest.id()));
                }
            }
        }
        router.finish_work();
        Ok(notes)
    }
}

/// Replaces each workload with its pods. A pod has its workload's name, followed by the kind if that name is not unique.
fn take_templates_for_pods(cluster: &mut Vec<Manifest>, changes: &mut Vec<Manifest>) {
    // A dump of a cluster has a workload's real pods and ReplicaSets too.
    let owner = |each: &Manifest| Some(format!("{}/{}", each.namespace(), each.controller()?));
    let controllers = BTreeSet::from_iter(cluster.iter().filter_map(owner));
    cluster.retain(|each| !each.is_workload() || !controllers.contains(&each.id()));
    let mut kinds = BTreeMap::<_, BTreeSet<_>>::new();
    for each in cluster.iter().chain(&*changes).filter(|each| each.is_workload() || each.is_core("Pod")) {
        kinds.entry(each.id()).or_default().insert(each.kind.to_lowercase());
    }
    for manifests in [cluster, changes] {
        for workload in Vec::from_iter(manifests.extract_if(.., |each| each.is_workload())) {
            let id = workload.id();
            let name = split_id(&id).1;
            let unique = format!("{name}-{}", workload.kind.to_lowercase());
            manifests.extend(workload.pods(if kinds[&id].len() > 1 { &unique } else { name }));
        }
    }
}

/// Returns the pods and policies that would be deleted together with the namespaces among `deleted`.
fn contents_of_namespaces(deleted: &[Manifest], firewall: &Firewall) -> Vec<Manifest> {
    let names = BTreeSet::from_iter(deleted.iter().filter(|each| each.is_core("Namespace")).map(Manifest::id));
    let pods = firewall.pods().map(|pod| Manifest::named("v1", "Pod", &pod.name));
    let policies =
        firewall.all_policies().map(|each| Manifest::named("networking.k8s.io/v1", "NetworkPolicy", &each.name));
    let is_listed = |each: &Manifest| deleted.iter().any(|other| other.kind == each.kind && other.id() == each.id());
    pods.chain(policies).filter(|each| names.contains(each.namespace()) && !is_listed(each)).collect()
}

fn firewall(router: &Router) -> Firewall {
    Firewall::of_cluster(router.reconcilers[0].objects.all_wanted().map(|(key, value)| (&**key, value)))
}

fn problems(router: &Router) -> BTreeSet<String> {
    let reconciler = &router.reconcilers[0];
    let over_limit = reconciler.over_limit.all().map(|(object, excess)| format!("{object} is over a limit: {excess}"));
    let others = reconciler.not_stored().chain(reconciler.lossy()).map(|(object, why)| format!("{object}: {why}"));
    over_limit.chain(others).collect()
}
