//! Merges the groups that a change treats alike, and prints the result.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use indexmap::IndexMap;
use serde::Serialize;

use super::flows::Change;
use super::groups::{Block, Family, Group};
use crate::cli::output::{self, Table};
use crate::keyspace::split_id;
use crate::ports::Ports;

/// A cell of the table has this many names. The JSON has them all.
const NAMES_SHOWN: usize = 3;

#[derive(Default, Serialize)]
pub struct Report {
    groups: Vec<MergedGroup>,
    changes: Vec<ReportedChange>,
    /// For each family, this has the number of pods in each namespace.
    #[serde(skip)]
    namespaces: BTreeMap<Family, BTreeMap<String, usize>>,
}

#[derive(Default, Serialize)]
struct MergedGroup {
    pods: Vec<String>,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct ReportedChange {
    family: Family,
    /// These are indexes of groups.
    from: BTreeSet<usize>,
    to: BTreeSet<usize>,
    opens: Ports,
    closes: Ports,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn add(&mut self, family: Family, groups: &[Group], changes: Vec<Change>) {
        for pod in groups.iter().flat_map(|group| &group.pods) {
            *self.namespaces.entry(family).or_default().entry(split_id(pod).0.to_owned()).or_default() += 1;
        }
        // For each group, this has the positions of the lists that name it.
        let mut mentions = vec![Vec::new(); groups.len()];
        for (position, list) in changes.iter().flat_map(|change| [&change.from, &change.to]).enumerate() {
            list.iter().for_each(|group| mentions[*group].push(position));
        }
        let first = self.groups.len();
        let mut numbers = HashMap::default();
        let mut merged_into = vec![0; groups.len()];
        for (number, mentions) in mentions.into_iter().enumerate().filter(|(_, mentions)| !mentions.is_empty()) {
            merged_into[number] = *numbers.entry(mentions).or_insert_with(|| {
                self.groups.push(MergedGroup::default());
                self.groups.len() - 1
            });
            let merged = &mut self.groups[merged_into[number]];
            merged.pods.extend(groups[number].pods.iter().map(|pod| (*pod).to_owned()));
            merged.blocks.extend(groups[number].block.clone());
        }
        self.groups[first..].iter_mut().for_each(|group| group.pods.sort());
        for Change { from, to, opens, closes } in changes {
            let [from, to] = [from, to].map(|list| list.iter().map(|group| merged_into[*group]).collect());
            self.changes.push(ReportedChange { family, from, to, opens, closes });
        }
    }

    pub fn print(&self) -> std::io::Result<()> {
        if self.is_empty() {
            return output::line("No traffic would be opened or closed.");
        }
        let mut rows = IndexMap::<_, Vec<_>>::new();
        for verb in ["opens", "closes"] {
            for (number, change) in self.changes.iter().enumerate() {
                let ports = if verb == "opens" { &change.opens } else { &change.closes };
                if !ports.is_empty() {
                    let [from, to] = [&change.from, &change.to].map(|groups| self.describe(change.family, groups));
                    let family = if change.family == Family::V4 { "IPv4" } else { "IPv6" };
                    let row = vec![verb.to_owned(), from, to, ports.to_string()];
                    // Two changes of one family can look alike once their lists are cut short.
                    let is_repeated = rows.get(&(row.clone(), 0)).is_some_and(|families| families.contains(&family));
                    rows.entry((row, if is_repeated { number } else { 0 })).or_default().push(family);
                }
            }
        }
        let columns = if self.namespaces.len() > 1 { 5 } else { 4 };
        let with_family = |((mut row, _), families): ((Vec<_>, _), Vec<_>)| {
            row.push(families.join(","));
            row.truncate(columns);
            row
        };
        Table::default()
            .print(&["CHANGE", "FROM", "TO", "PORTS", "FAMILY"][..columns], rows.into_iter().map(with_family))
    }

    /// Returns a short list of names, in which `shop/*` stands for all the pods of a namespace.
    fn describe(&self, family: Family, groups: &BTreeSet<usize>) -> String {
        let groups = || groups.iter().map(|group| &self.groups[*group]);
        let namespaces = &self.namespaces[&family];
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for pod in groups().flat_map(|group| &group.pods) {
            by_namespace.entry(split_id(pod).0).or_default().push(pod);
        }
        let count: usize = by_namespace.values().map(Vec::len).sum();
        let mut pods = Vec::new();
        for (namespace, mut names) in by_namespace {
            names.sort();
            match names.len() {
                all @ 2.. if all == namespaces[namespace] => pods.push((format!("{namespace}/*"), all)),
                _ => pods.extend(names.into_iter().take(NAMES_SHOWN).map(|name| (name.clone(), 1))),
            }
        }
        if namespaces.len() > 1 && count == namespaces.values().sum::<usize>() {
            pods = vec![("all pods".to_owned(), count)];
        }
        pods.truncate(NAMES_SHOWN);
        let more_pods = count - pods.iter().map(|(_, count)| count).sum::<usize>();
        let mut parts = Vec::from_iter(pods.into_iter().map(|(name, _)| name));
        parts.extend((more_pods > 0).then(|| format!("{more_pods} more pods")));
        parts.extend(describe_blocks(groups().flat_map(|group| &group.blocks).collect()));
        parts.join(", ")
    }
}

/// A block that fills the hole of another is shown as a part of that one.
fn describe_blocks(blocks: Vec<&Block>) -> Vec<String> {
    let by_cidr = HashMap::from_iter(blocks.iter().map(|block| (&block.cidr, *block)));
    let holes = BTreeSet::from_iter(blocks.iter().flat_map(|block| &block.except));
    let mut texts = Vec::new();
    for block in blocks.iter().filter(|block| !holes.contains(&block.cidr)) {
        let mut except = Vec::new();
        let mut unseen = Vec::from_iter(block.except.iter().rev());
        while let Some(hole) = unseen.pop() {
            match by_cidr.get(hole) {
                Some(filling) => unseen.extend(filling.except.iter().rev()),
                None => except.push(hole.clone()),
            }
        }
        let except =
            if except.is_empty() { String::new() } else { format!(" except {}", shortened(except).join(" and ")) };
        texts.push(format!("{}{except}", block.cidr));
    }
    shortened(texts)
}

fn shortened(mut ranges: Vec<String>) -> Vec<String> {
    let more = ranges.len().saturating_sub(NAMES_SHOWN);
    ranges.truncate(NAMES_SHOWN);
    ranges.extend((more > 0).then(|| format!("{more} more ranges")));
    ranges
}
