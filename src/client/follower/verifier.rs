//! Asks etcd about its past, to learn without reading an object whether the mirrors are still right.

use super::mirror::{Detail, Fact, Mirror};
use crate::etcd::Question;

/// One probe in this many also moves the cursors of quiet key ranges, so that they stay within etcd's history.
const PROBES_PER_ADVANCE: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To go on from where the watchers were.
    Resume,
    /// To learn that the watchers have caught up behind the proxy.
    CatchUp,
    /// To find a store that was replaced, or has gone silent, behind an open stream.
    Probe,
    /// The same, when etcd has compacted the revision of the last probe.
    ProbeLatest,
    /// To believe deletes that came through the proxy, where the markers may be early or late.
    Confirm,
}

pub enum Verdict {
    Holds,
    /// It holds, and every key range has all changes up to this revision.
    Reached(i64),
    /// The mirrors differ from the store. Changes may still be on their way.
    Differs,
    /// The store's past is not what it was.
    Replaced,
}

#[derive(Default)]
pub struct Verifier {
    /// What held at the last probe. It is asked again, because later events may come from another store.
    checkpoint: Vec<Fact>,
    /// The store's revision at the last probe, resume or read.
    revision: i64,
    probes: u32,
    /// Asked after the checkpoint: first those for the next checkpoint, and then the others.
    lasting: Vec<Fact>,
    passing: Vec<Fact>,
    reaches: Option<i64>,
}

impl Verifier {
    /// The mirrors have just been read.
    pub fn loaded(&mut self, markers: &Mirror, objects: &Mirror, revision: i64) {
        (self.checkpoint, self.revision) = (probe(markers, objects, revision), revision);
    }

    /// Gives whether there was one.
    pub fn drop_checkpoint(&mut self) -> bool {
        !std::mem::take(&mut self.checkpoint).is_empty()
    }

    /// `deletes` are those that a confirmation is about.
    pub fn questions<'a>(
        &mut self,
        purpose: Purpose,
        markers: &Mirror,
        objects: &Mirror,
        deletes: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<(Question, i64)> {
        (self.lasting, self.passing, self.reaches) = Default::default();
        match purpose {
            Purpose::Resume => {
                self.passing = [markers.facts(Detail::AlsoValue, 0), objects.facts(Detail::AlsoCount, 0)].concat()
            }
            Purpose::CatchUp => self.reaches = Some(self.revision),
            Purpose::Probe => {
                // What had happened by the last probe has long arrived.
                self.lasting = probe(markers, objects, self.revision);
                self.reaches = ((self.probes + 1).is_multiple_of(PROBES_PER_ADVANCE)).then_some(self.revision);
            }
            Purpose::ProbeLatest => {
                self.lasting = probe(markers, objects, 0);
                self.lasting.iter_mut().for_each(|fact| fact.revision = 0);
            }
            Purpose::Confirm => {
                let revision = markers.revision().max(objects.revision());
                self.passing = markers.facts(Detail::AlsoValue, revision);
                self.passing.extend(deletes.map(|key| Fact::absent(key, revision)));
            }
        }
        if let Some(revision) = self.reaches {
            self.passing = [markers, objects].map(|each| each.facts_of_quiet(revision)).concat();
        }
        let facts = self.checkpoint.iter().chain(&self.lasting).chain(&self.passing);
        facts.map(|fact| (fact.question.clone(), fact.revision)).collect()
    }

    /// `revision` is the store's.
    pub fn verdict(&mut self, purpose: Purpose, answers: &[i64], revision: i64) -> Verdict {
        let (then, now) = answers.split_at(self.checkpoint.len().min(answers.len()));
        if self.checkpoint.iter().map(|fact| &fact.answer).ne(then) {
            return Verdict::Replaced;
        }
        if self.lasting.iter().chain(&self.passing).map(|fact| &fact.answer).ne(now) {
            return Verdict::Differs;
        }
        match purpose {
            Purpose::Resume => self.revision = revision,
            Purpose::Probe | Purpose::ProbeLatest => {
                self.lasting.iter_mut().filter(|fact| fact.revision == 0).for_each(|fact| fact.revision = revision);
                (self.checkpoint, self.revision) = (std::mem::take(&mut self.lasting), revision);
                self.probes += 1;
            }
            Purpose::CatchUp | Purpose::Confirm => {}
        }
        self.reaches.map_or(Verdict::Holds, Verdict::Reached)
    }
}

fn probe(markers: &Mirror, objects: &Mirror, at_least: i64) -> Vec<Fact> {
    [markers.facts(Detail::AlsoValue, at_least), objects.facts(Detail::LatestKey, at_least)].concat()
}
