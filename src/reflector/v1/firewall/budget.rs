//! Adds up what the policies of one namespace cost, and refuses a policy that would take the namespace over a limit.
//!
//! No other namespace has any effect on the result. Each selector is charged for the namespace's own pods that it may
//! match. What it may match in other namespaces is judged by its text alone.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::label_index::{self, LabelHash};
use super::pods::Pods;
use super::selector::{PodSelector, SetId};
use crate::config::FirewallLimits;
use crate::status::{Excess, Limit};

pub const BROAD: Limit = Limit {
    setting: "firewall.limits.broad-selectors",
    measure: "different selectors that may each match every pod of the cluster",
};
const PER_LABEL: Limit = Limit {
    setting: "firewall.limits.selectors-per-label",
    measure: "different selectors that reach other namespaces by one label, namespace or port name",
};
const MATCHES: Limit =
    Limit { setting: "firewall.limits.matches", measure: "matches between the namespace's selectors and its own pods" };
const RANGES: Limit = Limit { setting: "firewall.limits.ranges", measure: "address ranges in the namespace's rules" };

pub struct Budget<'a> {
    limits: &'a FirewallLimits,
    pods: &'a Pods,
    namespace: &'a str,
    /// A selector that several policies use is charged once.
    charged: HashSet<SetId>,
    /// This counts the selectors that reach other namespaces by what they require, and by whether they are broad.
    overlaps: HashMap<(LabelHash, bool), usize>,
    ranges: usize,
    /// These are the matches of the selectors that are confined to the namespace.
    pub local_matches: usize,
    /// These are the matches between all other selectors and the namespace's own pods.
    other_matches: usize,
    /// These are the charged selectors that reach other namespaces.
    pub cross_namespace: Vec<Rc<PodSelector>>,
}

impl<'a> Budget<'a> {
    pub fn new(limits: &'a FirewallLimits, pods: &'a Pods, namespace: &'a str) -> Self {
        Self {
            limits,
            pods,
            namespace,
            charged: HashSet::default(),
            overlaps: HashMap::default(),
            ranges: 0,
            other_matches: 0,
            local_matches: 0,
            cross_namespace: Vec::new(),
        }
    }

    /// Charges the namespace for these different selectors and this many ranges, unless that would exceed a limit.
    pub fn charge(&mut self, selectors: &[Rc<PodSelector>], ranges: usize) -> Result<(), Excess> {
        let mut other_matches = self.other_matches;
        let mut local_matches = self.local_matches;
        let (mut broad, mut per_label) = (0, 0);
        let mut cross_namespace = Vec::new();
        for selector in selectors.iter().filter(|selector| !self.charged.contains(&selector.id)) {
            if selector.only_namespace() == Some(self.namespace) {
                local_matches += self.pods.matches_of(selector);
                continue;
            }
            other_matches += self.pods.matches_in(self.namespace, selector);
            let is_broad = selector.is_broad();
            let count = |hash: &LabelHash| self.overlaps.get(&(*hash, is_broad)).copied();
            let highest = |hashes: &[_]| hashes.iter().filter_map(count).max().unwrap_or(0);
            let hashes = label_index::cheapest(selector, highest);
            let overlap = if is_broad { &mut broad } else { &mut per_label };
            *overlap = (*overlap).max(highest(&hashes) + selector.weight());
            hashes.iter().for_each(|hash| *self.overlaps.entry((*hash, is_broad)).or_default() += selector.weight());
            cross_namespace.push((selector, hashes));
        }

        let limits = self.limits;
        let max_matches = limits.matches + limits.matches_per_pod * self.pods.count_in(self.namespace);
        let remark = if ranges > ranges_to_count(limits) { "ksr stopped counting there" } else { "" };
        let outcome = BROAD
            .check(broad, limits.broad_selectors)
            .and(PER_LABEL.check(per_label, limits.selectors_per_label))
            .and(RANGES.check(self.ranges + ranges, limits.ranges).map_err(|excess| Excess { remark, ..excess }))
            .and(MATCHES.check(local_matches + other_matches, max_matches));
        if outcome.is_ok() {
            self.charged.extend(selectors.iter().map(|selector| selector.id));
            self.cross_namespace.extend(cross_namespace.into_iter().map(|(selector, _)| selector.clone()));
            self.ranges += ranges;
            self.other_matches = other_matches;
            self.local_matches = local_matches;
        } else {
            for (selector, hashes) in cross_namespace {
                for hash in hashes {
                    *self.overlaps.entry((hash, selector.is_broad())).or_default() -= selector.weight();
                }
            }
        }
        outcome
    }
}

/// A block can have millions of ranges, so a policy's are counted only until there are more than this.
pub fn ranges_to_count(limits: &FirewallLimits) -> usize {
    10 * limits.ranges
}
