//! Finds the pods that a selection may match, and the selections that a pod may match, without trying all.
//!
//! This is an inverted index. A token is the hash of a label, or of just a label's key. A pod is indexed by all of its
//! tokens, and a selection by the tokens of one of its requirements. A hash collision only adds a candidate to try.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::selection::{NAME_LABEL, PodFacts, PodSelector, Subject};
use crate::messages::v1::selector::Operator;

pub type LabelHash = u32;

/// Every pod has this token.
const ANY: LabelHash = 0;

fn token(subject: Subject, key: &str, value: Option<&str>) -> LabelHash {
    FixedState::default().hash_one((subject, key, value)) as LabelHash
}

pub fn of_namespace(name: &str) -> LabelHash {
    token(Subject::Namespace, NAME_LABEL, Some(name))
}

pub fn of_pod(pod: &PodFacts) -> Vec<LabelHash> {
    let mut tokens = vec![ANY, of_namespace(pod.namespace)];
    for (subject, labels) in [(Subject::Pod, Some(pod.labels)), (Subject::Namespace, pod.namespace_labels)] {
        for (key, value) in labels.iter().flat_map(|labels| labels.iter()) {
            tokens.extend([token(subject, key, Some(value)), token(subject, key, None)]);
        }
    }
    tokens
}

/// Returns lists of tokens. A pod that matches the selection has a token from each list.
fn choices(selection: &PodSelector) -> Vec<Vec<LabelHash>> {
    let mut choices = Vec::new();
    for each in &selection.requirements {
        match each.operator {
            Operator::In => {
                choices.push(each.values.iter().map(|value| token(each.subject, &each.key, Some(value))).collect())
            }
            Operator::Exists if &*each.key != NAME_LABEL => choices.push(vec![token(each.subject, &each.key, None)]),
            _ => {}
        }
    }
    if choices.is_empty() { vec![vec![ANY]] } else { choices }
}

/// Maps tokens to the numbers of pods, or of selections.
#[derive(Default)]
pub struct TokenIndex(BTreeSet<(LabelHash, u32)>);

impl TokenIndex {
    pub fn insert(&mut self, tokens: &[LabelHash], number: usize) {
        self.0.extend(tokens.iter().map(|token| (*token, number as u32)));
    }

    pub fn remove(&mut self, tokens: &[LabelHash], number: usize) {
        tokens.iter().for_each(|token| _ = self.0.remove(&(*token, number as u32)));
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns each number that is indexed by any of the tokens, once.
    pub fn find(&self, tokens: &[LabelHash]) -> Vec<usize> {
        let mut numbers: Vec<_> = self.indexed_by(tokens).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// Returns the tokens of the selection's requirement that has the fewest entries in the index.
    pub fn rarest(&self, selection: &PodSelector) -> Vec<LabelHash> {
        let mut choices = choices(selection);
        if choices.len() == 1 {
            return choices.swap_remove(0);
        }
        // The lists are walked in step, so that the cost depends only on the shortest.
        let mut walks: Vec<_> = choices.iter().map(|tokens| self.indexed_by(tokens)).collect();
        loop {
            if let Some(ended) = walks.iter_mut().position(|walk| walk.next().is_none()) {
                return choices[ended].clone();
            }
        }
    }

    fn indexed_by(&self, tokens: &[LabelHash]) -> impl Iterator<Item = usize> {
        let entries = tokens.iter().flat_map(|token| self.0.range((*token, 0)..=(*token, u32::MAX)));
        entries.map(|(_, number)| *number as usize)
    }
}
