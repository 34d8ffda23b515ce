//! Adds up what the policies of all namespaces cost together, and chooses which of them lose if that is over the limit.
//!
//! All namespaces are cut back to about the same cost, so one that costs less than the others loses nothing.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::pods::Pods;
use super::selector::{PodSelector, SetId};
use crate::config::FirewallLimits;
use crate::status::{Excess, Limit};

pub const TOTAL_MATCHES: Limit =
    Limit { setting: "firewall.limits.total-matches", measure: "matches between all selectors and all pods" };
/// A namespace is not blamed for this many matches for each of its own pods.
const USUAL_MATCHES_PER_POD: usize = 4;

/// These are the selectors of one policy that fit the limits of its namespace.
pub struct Demand<'a> {
    pub namespace: &'a str,
    pub subject: Option<&'a Rc<PodSelector>>,
    pub peers: &'a [Rc<PodSelector>],
}

/// Several namespaces can use the same selector if it reaches across namespaces. They then split its cost.
struct SharedSelector {
    matches: usize,
    namespaces: usize,
}

pub struct TotalBudget<'a> {
    pods: &'a Pods,
    shared: HashMap<SetId, SharedSelector>,
    total: usize,
    limit: usize,
}

impl<'a> TotalBudget<'a> {
    /// For each namespace, `costs` has the matches of the selectors that are confined to it, and its other selectors.
    pub fn new<'b>(
        limits: &FirewallLimits,
        pods: &'a Pods,
        costs: impl Iterator<Item = (usize, &'b [Rc<PodSelector>])>,
    ) -> Self {
        let mut shared = HashMap::default();
        let mut total = 0;
        for (local_matches, cross_namespace) in costs {
            total += local_matches;
            for selector in cross_namespace {
                let unused = || SharedSelector { matches: pods.matches_of(selector), namespaces: 0 };
                shared.entry(selector.id).or_insert_with(unused).namespaces += 1;
            }
        }
        total += shared.values().map(|selector| selector.matches).sum::<usize>();
        Self { pods, shared, total, limit: limits.total_matches + limits.total_matches_per_pod * pods.count() }
    }

    pub fn is_exceeded(&self) -> bool {
        self.total > self.limit
    }

    /// Returns a verdict for each demand. A namespace's demands must be next to each other, with the smallest first.
    pub fn admit(&self, demands: &[Demand]) -> Vec<Option<Excess>> {
        let mut verdicts = vec![None; demands.len()];
        if !self.is_exceeded() {
            return verdicts;
        }
        let mut charged = HashSet::default();
        let mut used = 0;
        for position in self.cheapest_first(demands) {
            let Demand { subject, peers, .. } = demands[position];
            // A policy isolates its pods even if it is refused, so its subject is always charged.
            used += subject.filter(|subject| charged.insert(subject.id)).map_or(0, |subject| self.matches(subject));
            let new_peers = peers.iter().filter(|peer| !charged.contains(&peer.id));
            let cost: usize = new_peers.map(|peer| self.matches(peer)).sum();
            match TOTAL_MATCHES.check(used + cost, self.limit) {
                Err(excess) if cost > 0 => verdicts[position] = Some(excess),
                _ => {
                    charged.extend(peers.iter().map(|peer| peer.id));
                    used += cost;
                }
            }
        }
        verdicts
    }

    /// Orders the demands by what their namespace costs up to and including each of them. Returns their positions.
    fn cheapest_first(&self, demands: &[Demand]) -> Vec<usize> {
        let mut ranked = Vec::with_capacity(demands.len());
        for demands in demands.chunk_by(|one, other| one.namespace == other.namespace) {
            let namespace = demands[0].namespace;
            let free = USUAL_MATCHES_PER_POD * self.pods.count_in(namespace);
            let mut counted = HashSet::default();
            let mut cost = 0;
            for Demand { subject, peers, .. } in demands {
                for selector in subject.iter().copied().chain(*peers).filter(|each| counted.insert(each.id)) {
                    let users = self.shared.get(&selector.id).map_or(1, |shared| shared.namespaces);
                    let is_local = selector.only_namespace() == Some(namespace);
                    cost += self.matches(selector) / if is_local { 1 } else { users };
                }
                ranked.push((cost.saturating_sub(free), namespace, ranked.len()));
            }
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, _, position)| position).collect()
    }

    fn matches(&self, selector: &PodSelector) -> usize {
        self.shared.get(&selector.id).map_or_else(|| self.pods.matches_of(selector), |shared| shared.matches)
    }
}
