//! Keeps every policy, and decides which of them fit the limits. `docs/firewall.md` states those limits.
//!
//! The result depends only on the objects that exist, and never on the order in which they arrived. Within a namespace,
//! the smallest policies are admitted first. A policy that is refused still isolates its pods, and has no rules.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use prost::Message;
use smallvec::SmallVec;

use super::budget::{Budget, ranges_to_count};
use super::entries::encode;
use super::pods::Pods;
use super::policy::{Compiled, size_of_port_names};
use super::selector::{PodSelector, SetId};
use super::sets::Sets;
use super::total_budget::{Demand, TOTAL_MATCHES, TotalBudget};
use crate::config::{Encoding, FirewallLimits};
use crate::keyspace::{Value, split_id};
use crate::messages::v1::NetworkPolicy;
use crate::messages::v1::firewall_entry::{self as message, Entry};
use crate::reflector::index::Verdict;
use crate::reflector::size_limits::{Cost, SizeLimits};
use crate::status::{Excess, Limit};

const SIZE: Limit = Limit { setting: "firewall.limits.size-mib", measure: "bytes in the namespace's policies" };
const TOTAL_SIZE: Limit = Limit { setting: "firewall.limits.total-size-mib", measure: "bytes in all policies" };

const SUBJECT_REFUSED: &str = "its own pod selector does not fit, so it isolates its whole namespace";

/// etcd takes a value of this size with its default settings.
const LARGEST_VALUE: usize = 1 << 20;
/// While a policy above this size is over a limit on size, only its encoded source stays in memory.
const LARGE_POLICY: usize = 4096;

/// Describes what a policy does once the limits have been applied.
#[derive(Clone, PartialEq)]
pub struct InForce {
    pub subject: Rc<PodSelector>,
    pub isolates_ingress: bool,
    pub isolates_egress: bool,
    pub peers: Vec<Rc<PodSelector>>,
    pub value: Value,
}

pub struct PolicyChange {
    pub id: Rc<str>,
    pub old: Option<Box<InForce>>,
    pub new: Option<InForce>,
}

struct Policy {
    id: Rc<str>,
    subject: Rc<PodSelector>,
    isolates_ingress: bool,
    isolates_egress: bool,
    /// The subject does not fit the limits, so the policy isolates its whole namespace.
    is_subject_refused: bool,
    size: u32,
    rules: Rules,
    /// A large policy keeps its encoded source, from which its rules can be compiled again.
    source: Option<Box<[u8]>>,
    excess: Option<Box<Excess>>,
}

enum Rules {
    Compiled {
        value: Value,
        peers: SmallVec<[Rc<PodSelector>; 2]>,
        ranges: u32,
    },
    /// The rules would exceed a limit even if the namespace had no pods and no other policy.
    NeverFit(Box<Excess>),
    /// The policy is over a limit on size.
    Dropped,
}

#[derive(Default)]
struct Namespace {
    /// The policies are sorted by id.
    policies: Vec<Policy>,
    /// These are the costs of the policies that fit the namespace's own limits. See [`Budget`].
    local_matches: usize,
    cross_namespace: Vec<Rc<PodSelector>>,
}

pub struct Policies {
    encoding: Encoding,
    limits: FirewallLimits,
    namespaces: HashMap<Rc<str>, Namespace>,
    sizes: SizeLimits,
    is_over_total: bool,
    /// These namespaces' policies have changed since the last admission.
    changed: BTreeSet<Rc<str>>,
    /// These namespaces' pods or labels have changed since the last admission that took pods into account.
    with_changed_pods: HashSet<Rc<str>>,
    /// For each policy that may have changed since the last admission, this holds what has been in force. That is
    /// boxed, because a list brings thousands of new policies at once, for which there is nothing to hold.
    before: BTreeMap<Rc<str>, Option<Box<InForce>>>,
    /// Policies that arrive together share these selectors, which are not in any set yet.
    new_selectors: HashMap<SetId, Rc<PodSelector>>,
}

impl Policy {
    fn in_force(&self, encoding: Encoding) -> InForce {
        let Self { isolates_ingress, isolates_egress, .. } = *self;
        let subject = if self.is_subject_refused { whole_namespace(&self.id) } else { self.subject.clone() };
        let (peers, value) = match &self.rules {
            Rules::Compiled { value, peers, .. } if self.excess.is_none() => (peers.to_vec(), value.clone()),
            _ => {
                let closed = without_rules(&self.id, isolates_ingress, isolates_egress);
                (Vec::new(), encode(encoding, Entry::Policy(closed)))
            }
        };
        InForce { subject, isolates_ingress, isolates_egress, peers, value }
    }

    fn peers(&self) -> &[Rc<PodSelector>] {
        if let Rules::Compiled { peers, .. } = &self.rules { peers } else { &[] }
    }
}

impl Namespace {
    /// Returns the policies in the order in which they are admitted.
    fn smallest_first(&mut self) -> Vec<&mut Policy> {
        let mut policies: Vec<_> = self.policies.iter_mut().collect();
        policies.sort_by_key(|policy| policy.size);
        policies
    }

    fn position(&self, id: &str) -> Result<usize, usize> {
        self.policies.binary_search_by(|policy| (*policy.id).cmp(id))
    }
}

impl Policies {
    pub fn new(encoding: Encoding, limits: FirewallLimits) -> Self {
        Self {
            encoding,
            limits,
            namespaces: HashMap::default(),
            sizes: SizeLimits::new((SIZE, limits.size_mib << 20), (TOTAL_SIZE, limits.total_size_mib << 20)),
            is_over_total: false,
            changed: BTreeSet::new(),
            with_changed_pods: HashSet::default(),
            before: BTreeMap::new(),
            new_selectors: HashMap::default(),
        }
    }

    /// Adds or replaces a policy. `source` is `None` if the policy cannot be read. Returns what was not understood.
    pub fn insert(&mut self, id: &Rc<str>, source: Option<&NetworkPolicy>, sets: &Sets) -> BTreeSet<&'static str> {
        self.take_out(id);
        let (policy, lost) = self.compile(id, source, sets);
        self.sizes.set(id, Some(Cost { in_namespace: policy.size, in_total: policy.size }));
        let namespace = self.namespaces.entry(split_id(id).0.into()).or_default();
        let (Ok(position) | Err(position)) = namespace.position(id);
        // Most namespaces have very few policies, and a vector would start with room for four.
        namespace.policies.reserve_exact(usize::from(namespace.policies.len() < 4));
        namespace.policies.insert(position, policy);
        lost
    }

    pub fn remove(&mut self, id: &Rc<str>) {
        self.take_out(id);
        self.sizes.set(id, None);
    }

    /// Removes a policy from its namespace, and notes what has been in force.
    fn take_out(&mut self, id: &Rc<str>) {
        let name = split_id(id).0;
        let remove = |namespace: &mut Namespace| Some(namespace.policies.remove(namespace.position(id).ok()?));
        let old = self.namespaces.get_mut(name).and_then(remove);
        self.before.entry(id.clone()).or_insert_with(|| old.map(|old| old.in_force(self.encoding).into()));
        self.changed.insert(name.into());
    }

    pub fn note_changed_pods(&mut self, namespace: &str) {
        if !self.with_changed_pods.contains(namespace) {
            self.with_changed_pods.insert(namespace.into());
        }
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Returns the number of selectors that have been compiled since the last admission, which may free them.
    pub fn new_selector_count(&self) -> usize {
        self.new_selectors.len()
    }

    pub fn in_force(&self, id: &str) -> Option<InForce> {
        Some(self.get(id)?.in_force(self.encoding))
    }

    /// Decides again wherever policies have changed, and with `recounts_pods`, also wherever pods have. Returns the
    /// changes to what is in force, sorted by id, and adds the verdicts that may have changed.
    pub fn admit(
        &mut self,
        recounts_pods: bool,
        pods: &Pods,
        sets: &Sets,
        verdicts: &mut Vec<Verdict>,
    ) -> Vec<PolicyChange> {
        let mut changed = std::mem::take(&mut self.changed);
        if recounts_pods {
            changed.extend(std::mem::take(&mut self.with_changed_pods));
        }
        if changed.is_empty() {
            return Vec::new();
        }
        changed.extend(self.sizes.check().iter().map(|id| split_id(id).0.into()));
        changed.iter().for_each(|namespace| self.admit_in_namespace(namespace, pods, sets));
        self.admit_in_total(pods);
        self.new_selectors = HashMap::default();

        let mut changes = Vec::new();
        for (id, old) in std::mem::take(&mut self.before) {
            let policy = self.get(&id);
            let excess = policy.and_then(|policy| policy.excess.as_deref().copied());
            // A new policy that fits has no earlier verdict to take back.
            if old.is_some() || excess.is_some() {
                verdicts.push(Verdict { kind: "networkpolicies", id: id.clone(), excess });
            }
            let new = policy.map(|policy| policy.in_force(self.encoding));
            changes.extend((new.as_ref() != old.as_deref()).then_some(PolicyChange { id, old, new }));
        }
        changes
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty() && self.before.is_empty() && self.sizes.is_empty()
    }

    fn get(&self, id: &str) -> Option<&Policy> {
        let namespace = self.namespaces.get(split_id(id).0)?;
        Some(&namespace.policies[namespace.position(id).ok()?])
    }

    fn compile(
        &mut self,
        id: &Rc<str>,
        source: Option<&NetworkPolicy>,
        sets: &Sets,
    ) -> (Policy, BTreeSet<&'static str>) {
        let too_many_names = SIZE.check(source.map_or(0, size_of_port_names), self.limits.size_mib << 20).err();
        let compiled = match source {
            None => Compiled::unreadable(id),
            Some(source) if too_many_names.is_some() => Compiled::without_rules(id, source),
            Some(source) => Compiled::new(id, source),
        };
        let mut ranges = compiled.ranges(ranges_to_count(&self.limits));
        let Compiled { subject, message, mut peers, mut lost } = compiled;
        let message::Policy { isolates_ingress, isolates_egress, .. } = message;
        let alone = Budget::new(&self.limits, &Pods::default(), split_id(id).0).charge(&peers, ranges);
        let never_fits = too_many_names.or(alone.err());
        let mut share = |selector: Rc<PodSelector>| match sets.get(selector.id) {
            Some(set) => set.selector.clone(),
            None => self.new_selectors.entry(selector.id).or_insert(selector).clone(),
        };

        let subject = share(subject);
        let mut size = subject.size();
        let rules = match never_fits {
            Some(excess) => Rules::NeverFit(Box::new(excess)),
            None => {
                let mut message_size = message.encoded_len();
                let mut value = encode(self.encoding, Entry::Policy(message));
                if value.len() > LARGEST_VALUE {
                    lost.insert("its rules take more than 1 MiB, so it allows nothing; split it");
                    let closed = without_rules(id, isolates_ingress, isolates_egress);
                    message_size = closed.encoded_len();
                    value = encode(self.encoding, Entry::Policy(closed));
                    peers.clear();
                    ranges = 0;
                }
                size += message_size;
                size += peers.iter().filter(|peer| peer.id != subject.id).map(|peer| peer.size()).sum::<usize>();
                Rules::Compiled { value, peers: peers.into_iter().map(share).collect(), ranges: ranges as u32 }
            }
        };
        let policy = Policy {
            id: id.clone(),
            subject,
            isolates_ingress,
            isolates_egress,
            is_subject_refused: false,
            size: size as u32,
            rules,
            source: source.filter(|_| size > LARGE_POLICY).map(|source| source.encode_to_vec().into()),
            excess: None,
        };
        (policy, lost)
    }

    fn admit_in_namespace(&mut self, name: &Rc<str>, pods: &Pods, sets: &Sets) {
        let Some(mut namespace) = self.namespaces.remove(name).filter(|each| !each.policies.is_empty()) else { return };
        namespace.policies.iter_mut().for_each(|policy| self.drop_or_restore_rules(policy, sets));
        let limits = self.limits;
        let mut budget = Budget::new(&limits, pods, name);
        let mut policies = namespace.smallest_first();
        // All subjects are charged before any rules, because a subject that is refused isolates more pods.
        let subjects: Vec<_> =
            policies.iter().map(|policy| budget.charge(std::slice::from_ref(&policy.subject), 0).err()).collect();
        for (policy, subject_excess) in policies.iter_mut().zip(subjects) {
            let subject_excess = subject_excess.map(|excess| Excess { remark: SUBJECT_REFUSED, ..excess });
            let excess = subject_excess.or(self.sizes.excess(&policy.id)).or_else(|| match &policy.rules {
                Rules::Compiled { peers, ranges, .. } => budget.charge(peers, *ranges as usize).err(),
                Rules::NeverFit(excess) => Some(**excess),
                Rules::Dropped => None,
            });
            if policy.is_subject_refused != subject_excess.is_some() || policy.excess.as_deref() != excess.as_ref() {
                self.note_before(policy);
                policy.is_subject_refused = subject_excess.is_some();
                policy.excess = excess.map(Box::new);
            }
        }
        namespace.local_matches = budget.local_matches;
        namespace.cross_namespace = budget.cross_namespace;
        self.namespaces.insert(name.clone(), namespace);
    }

    /// Frees the memory of a large policy that is over a limit on size, and compiles it again once it fits.
    fn drop_or_restore_rules(&mut self, policy: &mut Policy, sets: &Sets) {
        let Some(source) = &policy.source else { return };
        let must_drop = self.sizes.excess(&policy.id).is_some();
        if must_drop == matches!(policy.rules, Rules::Dropped) {
            return;
        }
        self.note_before(policy);
        if !must_drop {
            *policy = self.compile(&policy.id, NetworkPolicy::decode(&**source).ok().as_ref(), sets).0;
            return;
        }
        policy.rules = Rules::Dropped;
        if policy.subject.size() > LARGE_POLICY {
            policy.subject = whole_namespace(&policy.id);
        }
    }

    /// Keeps all namespaces together within the limit on matches.
    fn admit_in_total(&mut self, pods: &Pods) {
        let costs = self.namespaces.values().map(|namespace| (namespace.local_matches, &*namespace.cross_namespace));
        let budget = TotalBudget::new(&self.limits, pods, costs);
        let was_over_total = self.is_over_total;
        self.is_over_total = budget.is_exceeded();
        if !was_over_total && !self.is_over_total {
            return;
        }

        let mut namespaces = std::mem::take(&mut self.namespaces);
        let mut policies: Vec<_> = namespaces.values_mut().flat_map(Namespace::smallest_first).collect();
        let fits_its_namespace =
            |policy: &Policy| policy.excess.as_ref().is_none_or(|each| each.limit == TOTAL_MATCHES);
        let demands = policies.iter().map(|policy| Demand {
            namespace: split_id(&policy.id).0,
            subject: (!policy.is_subject_refused).then_some(&policy.subject),
            peers: if fits_its_namespace(policy) { policy.peers() } else { &[] },
        });
        let verdicts = budget.admit(&Vec::from_iter(demands));
        for (policy, excess) in policies.iter_mut().zip(verdicts) {
            if fits_its_namespace(policy) && policy.excess.as_deref() != excess.as_ref() {
                self.note_before(policy);
                policy.excess = excess.map(Box::new);
            }
        }
        self.namespaces = namespaces;
    }

    /// This must be called before each change to a policy.
    fn note_before(&mut self, policy: &Policy) {
        self.before.entry(policy.id.clone()).or_insert_with(|| Some(policy.in_force(self.encoding).into()));
    }
}

/// Returns the message of a policy that isolates its pods, and allows nothing.
fn without_rules(id: &str, isolates_ingress: bool, isolates_egress: bool) -> message::Policy {
    message::Policy { name: id.to_owned(), isolates_ingress, isolates_egress, ..Default::default() }
}

fn whole_namespace(policy_id: &str) -> Rc<PodSelector> {
    PodSelector::in_namespace(split_id(policy_id).0).finish()
}
