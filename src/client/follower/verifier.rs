//! Checks that the mirrors still match etcd, by asking about past revisions without reading any object.

use super::mirror::{Detail, Fact, Mirror};
use crate::etcd::Question;

/// One probe in this many also advances the cursors of unchanged key ranges, so that they stay ahead of compaction.
const PROBES_PER_ADVANCE: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Check that the watchers can resume from their cursors.
    Resume,
    /// Check that the watchers have caught up behind the proxy.
    CatchUp,
    /// Detect a store that was replaced, or has gone silent, behind an open stream.
    Probe,
    /// Probe at the latest revision, because etcd has compacted the revision of the last probe.
    ProbeLatest,
    /// Confirm deletes that came through the proxy, where marker events may arrive early or late.
    Confirm,
}

pub enum CheckResult {
    Holds,
    /// The facts hold, and every key range has all changes up to this revision.
    Reached(i64),
    /// The mirrors differ from the store. Changes may still be on their way.
    Differs,
    /// The store's history has changed, so the store was wiped or restored.
    Replaced,
}

#[derive(Default)]
pub struct Verifier {
    /// These facts held at the last probe. They are checked again, because later events may come from another store.
    checkpoint: Vec<Fact>,
    /// The store was at this revision at the last probe, resume or read.
    revision: i64,
    probes: u32,
    /// These two lists are checked after the checkpoint, in this order. The first becomes the next checkpoint.
    next_checkpoint: Vec<Fact>,
    one_off: Vec<Fact>,
    reaches: Option<i64>,
}

impl Verifier {
    /// Takes a checkpoint of mirrors that have just been read.
    pub fn loaded(&mut self, markers: &Mirror, objects: &Mirror, revision: i64) {
        (self.checkpoint, self.revision) = (probe(markers, objects, revision), revision);
    }

    /// Discards the checkpoint, and returns whether there was a checkpoint.
    pub fn drop_checkpoint(&mut self) -> bool {
        !std::mem::take(&mut self.checkpoint).is_empty()
    }

    /// Returns the questions to ask etcd. Only `Purpose::Confirm` uses `deletes`, which are the keys to confirm.
    pub fn questions<'a>(
        &mut self,
        purpose: Purpose,
        markers: &Mirror,
        objects: &Mirror,
        deletes: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<(Question, i64)> {
        (self.next_checkpoint, self.one_off, self.reaches) = Default::default();
        match purpose {
            Purpose::Resume => {
                self.one_off = [markers.facts(Detail::AlsoValue, 0), objects.facts(Detail::AlsoCount, 0)].concat()
            }
            Purpose::CatchUp => self.reaches = Some(self.revision),
            Purpose::Probe => {
                // The events up to the last probe's revision have had plenty of time to arrive.
                self.next_checkpoint = probe(markers, objects, self.revision);
                self.reaches = ((self.probes + 1).is_multiple_of(PROBES_PER_ADVANCE)).then_some(self.revision);
            }
            Purpose::ProbeLatest => {
                self.next_checkpoint = probe(markers, objects, 0);
                self.next_checkpoint.iter_mut().for_each(|fact| fact.revision = 0);
            }
            Purpose::Confirm => {
                let revision = markers.revision().max(objects.revision());
                self.one_off = markers.facts(Detail::AlsoValue, revision);
                self.one_off.extend(deletes.map(|key| Fact::absent(key, revision)));
            }
        }
        if let Some(revision) = self.reaches {
            self.one_off = [markers, objects].map(|each| each.facts_of_quiet(revision)).concat();
        }
        let facts = self.checkpoint.iter().chain(&self.next_checkpoint).chain(&self.one_off);
        facts.map(|fact| (fact.question.clone(), fact.revision)).collect()
    }

    /// Compares etcd's answers with the expected answers. `revision` is the store's current revision.
    pub fn evaluate(&mut self, purpose: Purpose, answers: &[i64], revision: i64) -> CheckResult {
        let (then, now) = answers.split_at(self.checkpoint.len().min(answers.len()));
        if self.checkpoint.iter().map(|fact| &fact.answer).ne(then) {
            return CheckResult::Replaced;
        }
        if self.next_checkpoint.iter().chain(&self.one_off).map(|fact| &fact.answer).ne(now) {
            return CheckResult::Differs;
        }
        match purpose {
            Purpose::Resume => self.revision = revision,
            Purpose::Probe | Purpose::ProbeLatest => {
                self.next_checkpoint
                    .iter_mut()
                    .filter(|fact| fact.revision == 0)
                    .for_each(|fact| fact.revision = revision);
                (self.checkpoint, self.revision) = (std::mem::take(&mut self.next_checkpoint), revision);
                self.probes += 1;
            }
            Purpose::CatchUp | Purpose::Confirm => {}
        }
        self.reaches.map_or(CheckResult::Holds, CheckResult::Reached)
    }
}

fn probe(markers: &Mirror, objects: &Mirror, at_least: i64) -> Vec<Fact> {
    [markers.facts(Detail::AlsoValue, at_least), objects.facts(Detail::LatestKey, at_least)].concat()
}
