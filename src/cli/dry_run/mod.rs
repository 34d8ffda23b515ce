//! Computes the firewall in memory, before and after a change, for `ksr impact` and `ksr reach -f`. It writes nothing,
//! and does not use etcd.

mod files;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
pub use files::Files;

use super::ignored_policies::ignored_policies;
use super::manifest::{self, Manifest, take_templates_for_pods};
use super::output;
use super::survey::Survey;
use crate::client::{Firewall, Resource};
use crate::config::{Schema, Settings};
use crate::engine::Router;
use crate::keyspace::firewall::FOLDER;
use crate::keyspace::split_id;
use crate::messages::decode;
use crate::messages::v1::Node;
use crate::reflector::{cluster_policy, every_built_in};
use crate::source::{Api, Event};

/// A pod that does not run yet gets addresses from these reserved ranges, which few IP blocks include.
const FIRST_IPV4: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
const FIRST_IPV6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1);
const NO_NODE: &str = "unscheduled";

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

/// Does to objects what the API server and the kubelets would.
struct Admission {
    is_strict: bool,
    /// New pods get an IPv6 address only if that can matter, since it would repeat much of the answer.
    has_ipv6: bool,
    /// Each new pod has a number, from which its addresses follow.
    numbers: BTreeMap<String, u32>,
}

impl Admission {
    /// A pod that is `running` keeps its node and its addresses.
    fn admit(&mut self, manifests: &mut [Manifest], running: Option<&Firewall>) -> Result<()> {
        for manifest in manifests {
            if manifest.is_core("Pod") {
                match running.and_then(|firewall| firewall.pod(&manifest.id())) {
                    Some(pod) => manifest.start_pod(&pod.node, &pod.ips),
                    None => manifest.start_pod(NO_NODE, &self.addresses(manifest.id())),
                }
            }
            manifest.admit(self.is_strict)?.iter().for_each(|warning| output::note(warning));
        }
        Ok(())
    }

    fn addresses(&mut self, pod: String) -> Vec<String> {
        let next = self.numbers.len() as u32;
        let number = *self.numbers.entry(pod).or_insert(next);
        let mut addresses = vec![Ipv4Addr::from_bits(FIRST_IPV4.to_bits() + number).to_string()];
        addresses
            .extend(self.has_ipv6.then(|| Ipv6Addr::from_bits(FIRST_IPV6.to_bits() + u128::from(number)).to_string()));
        addresses
    }
}

impl DryRun {
    /// Reads the files, and computes the firewall. If they have a cluster-wide policy, `settings` takes those on.
    pub async fn new(settings: &mut Settings, files: &Files) -> Result<(Self, Firewalls)> {
        let has_server = files.base.is_empty();
        let [mut cluster, mut changes] = files.read(settings)?;
        if has_server && changes.extract_if(.., |each| each.is_workload()).count() > 0 {
            output::note("warning: the workloads of -f are left out, because only --from takes templates for pods");
        }
        if changes.iter().all(|each| each.is_core("Service")) && !files.changes.is_empty() {
            output::note("warning: -f has no policy, pod, namespace or node");
        }
        take_templates_for_pods(&mut cluster, &mut changes);
        let all = || cluster.iter().chain(&changes);
        ensure!(
            has_server || all().any(|each| each.is_core("Pod")),
            "--from: the files have no pod and no workload; name each folder that has some, since subfolders are not read"
        );
        if all().any(|each| each.is_of(&cluster_policy::target()))
            && !std::mem::replace(&mut settings.cluster_policies, true)
        {
            output::note("This counts ClusterNetworkPolicies, which ksr enforces only with firewall.cluster-policies.");
        }
        let has_ipv6 = all().any(Manifest::has_ipv6_range);
        if !has_server {
            let namespaces = BTreeSet::from_iter(all().map(Manifest::namespace).filter(|name| !name.is_empty()));
            let stand_ins = Vec::from_iter(namespaces.into_iter().map(|name| Manifest::named("v1", "Namespace", name)));
            // These come first, so that a namespace's own manifest replaces its stand-in.
            cluster.splice(..0, stand_ins);
        }

        let mut admission = Admission { is_strict: files.validate, has_ipv6, numbers: BTreeMap::new() };
        admission.admit(&mut cluster, None)?;
        let mut dry_run =
            Self { cluster: (!has_server).then_some(cluster), changes: Vec::new(), deletes: files.delete };
        let mut router = dry_run.reflect(settings, FOLDER).await?;
        let before = firewall(&router);
        let earlier_problems = if has_server { problems(&router) } else { BTreeSet::new() };

        if files.delete {
            changes.extend(contents_of_namespaces(&changes, &before));
        } else {
            dry_run.keep_node_addresses(settings, &mut changes).await?;
            admission.admit(&mut changes, Some(&before))?;
        }
        dry_run.changes = changes;
        let mut warnings = dry_run.apply(&mut router)?;
        let firewalls = Firewalls { before, after: firewall(&router) };
        warnings.extend(problems(&router).difference(&earlier_problems).cloned());
        warnings.extend(empty_namespaces(&dry_run.changes, &firewalls));
        if has_server {
            let api = Api::new(settings.kubernetes.clone(), 1).await?;
            warnings.extend(ignored_policies(&api, settings).await.into_iter().map(|ignored| ignored.detail));
        }
        warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
        Ok((dry_run, firewalls))
    }

    /// Returns the objects of one kind, as they would be after the change.
    pub async fn objects<R: Resource>(&self, settings: &Settings) -> Result<Vec<R>> {
        let router = self.reflect(settings, R::PLURAL).await?;
        Ok(router.reconcilers[0].objects.all_wanted().filter_map(|(_, value)| decode(value).ok()).collect())
    }

    /// A node's status is not part of what is applied, so a node with none in its manifest keeps its addresses.
    async fn keep_node_addresses(&self, settings: &Settings, changes: &mut [Manifest]) -> Result<()> {
        let without_status =
            Vec::from_iter(changes.iter_mut().filter(|each| each.is_core("Node") && !each.has_status()));
        if !without_status.is_empty() {
            let nodes = self.objects::<Node>(settings).await?;
            for manifest in without_status {
                let name = manifest.id();
                let is_same = |node: &&Node| node.metadata.as_ref().is_some_and(|metadata| metadata.name == name);
                manifest.start_node(nodes.iter().filter(is_same).flat_map(Node::ip_addrs));
            }
        }
        Ok(())
    }

    /// Runs the `v1` reflector of this name on the objects as they would be after the change.
    async fn reflect(&self, settings: &Settings, name: &str) -> Result<Router> {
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

    /// Returns a warning for each object that cannot be deleted, because it does not exist.
    fn apply(&self, router: &mut Router) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for (input, selection) in router.inputs.ids().zip(&router.inputs.selections.clone()) {
            for manifest in self.changes.iter().filter(|manifest| manifest.is_of(&selection.target)) {
                let item = manifest.item(&selection.target);
                let count = router.inputs.states[input].object_count();
                router.receive(input, &if self.deletes { Event::Delete(item) } else { Event::Apply(item) });
                if self.deletes && router.inputs.states[input].object_count() == count {
                    warnings.push(format!("there is no {} {} to delete", manifest.kind, manifest.id()));
                }
            }
        }
        router.finish_work();
        Ok(warnings)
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

/// Returns a warning for each namespace that has one of the policies and no pod, since its name may be wrong.
fn empty_namespaces(changes: &[Manifest], Firewalls { before, after }: &Firewalls) -> BTreeSet<String> {
    let with_pods = BTreeSet::from_iter(before.pods().chain(after.pods()).map(|pod| split_id(&pod.name).0));
    let namespaces = changes.iter().filter(|each| each.kind == "NetworkPolicy").map(Manifest::namespace);
    let empty = namespaces.filter(|name| !with_pods.contains(name));
    empty.map(|name| format!("the namespace {name} has no pods; check the policy's namespace, or -n")).collect()
}
