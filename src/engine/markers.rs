//! A reflector's keys under `status/`. They have a small ledger of their own, so they are written,
//! withdrawn and repaired like any others.

use crate::config::Encoding;
use crate::keyspace::marker::{CLAIM, COMPLETE, LIVE, RESOURCE};
use crate::ledger::{Entry, Ledger, Owner};
use crate::messages::v1::{Complete, Live};
use crate::reflector::{Family, Reflector};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Completeness {
    /// Whatever an earlier leader said stands.
    #[default]
    Unknown,
    Partial,
    Whole {
        skipped_objects: usize,
    },
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Verdict {
    pub completeness: Completeness,
    /// When the term began, if the keys are whole and the cluster is being followed.
    pub live_since: Option<i64>,
    pub owns_prefix: bool,
    pub was_served: bool,
}

pub struct Markers {
    pub ledger: Ledger,
    pub prefix: String,
    encoding: Encoding,
    verdict: Option<Verdict>,
}

impl Markers {
    pub fn new(prefix: String, encoding: Encoding) -> Self {
        let mut ledger = Ledger::new(1, false, None);
        ledger.list_started(0, 0);
        ledger.list_finished(0);
        Self { ledger, prefix, encoding, verdict: None }
    }

    pub fn update(&mut self, verdict: Verdict, reflector: &Reflector, leader: &str) {
        if self.verdict.replace(verdict) == Some(verdict) {
            return;
        }
        let mut entries: Vec<Entry> = Vec::new();
        match verdict.completeness {
            Completeness::Unknown => entries.push((COMPLETE.into(), None)),
            Completeness::Partial => {}
            Completeness::Whole { skipped_objects } => {
                let marker = Complete { prefix: reflector.prefix.clone(), skipped_objects: skipped_objects as u32 };
                entries.push((COMPLETE.into(), self.encoding.encode(&marker).ok()));
            }
        }
        if let Some(since_unix_ms) = verdict.live_since {
            entries.push((LIVE.into(), self.encoding.encode(&Live { leader: leader.to_owned(), since_unix_ms }).ok()));
        }
        if let Family::Custom { .. } = reflector.family {
            entries.push((CLAIM.into(), verdict.owns_prefix.then(|| reflector.prefix.clone().into())));
            let resource = (verdict.owns_prefix && verdict.was_served).then(|| reflector.target.to_string().into());
            entries.push((RESOURCE.into(), resource));
        }
        self.ledger.apply(0, &Owner { created: 0, id: "markers".into() }, entries);
    }

    pub fn says_whole(&self) -> bool {
        self.verdict.is_some_and(|verdict| matches!(verdict.completeness, Completeness::Whole { .. }))
    }

    pub fn records_prefix(&self, reflector: &Reflector) -> bool {
        self.ledger.holds(CLAIM, reflector.prefix.as_bytes())
    }

    pub fn records_resource(&self, reflector: &Reflector) -> bool {
        self.ledger.holds(RESOURCE, reflector.target.to_string().as_bytes())
    }
}
