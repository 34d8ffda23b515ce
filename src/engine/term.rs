//! Gathers the ledgers' queued keys into etcd transactions, and handles etcd's answers.
//!
//! A term is the time for which this instance leads on one connection to etcd. It ends when that connection fails.

use std::num::NonZeroU32;
use std::time::Duration;

use prometheus::Histogram;

use super::ids::{Folder, FolderId, InputId};
use super::inputs::Inputs;
use super::markers::LeaderInfo;
use super::options::Options;
use super::reconciler::Reconciler;
use super::router::Router;
use crate::etcd::{self, Condition};
use crate::keyspace::marker::LIVE;
use crate::leader::{Error, KeyRevision, Operation, PrefixAccess};
use crate::ledger::{BatchLimits, Cause, Change, Stage, Write};
use crate::reflector::{BeforeDelete, DeletedKey};
use crate::source::UNKNOWN_VERSION;
use crate::status::ByChange;

/// These are etcd's default limits, less room for the framing. A term lowers them if etcd refuses a transaction.
const LIMITS: BatchLimits = BatchLimits { writes: 128, bytes: 1 << 20 };
/// A folder can have this many transactions in flight. Each takes a numbered lane, which has its own progress key.
const LANES: usize = 4;
const RETRY_AFTER_FAILED_CONDITION: Duration = Duration::from_millis(100);
pub const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// A transaction that takes effect only while this instance leads.
pub struct Transaction {
    pub lane: LaneId,
    pub claim: Option<KeyRevision>,
    pub conditions: Vec<Condition>,
    pub operations: Vec<Operation>,
    /// This many of its keys count against the limit on writes per second.
    pub paced_keys: u32,
    /// The hook finds other keys that must be deleted before these are.
    pub before_delete: Option<(BeforeDelete, Vec<DeletedKey>)>,
}

#[derive(Clone, Copy)]
pub struct LaneId {
    queue: usize,
    lane: usize,
}

pub struct Term {
    pub leader: LeaderInfo,
    queues: Vec<WriteQueue>,
    pub limits: BatchLimits,
}

/// The state of the writes to one folder.
struct WriteQueue {
    id: FolderId,
    prefix: String,
    lanes: [Lane; LANES],
    paused_until: Duration,
    /// This many transactions in a row have failed on a condition.
    failed_conditions: usize,
    commit_seconds: Histogram,
}

#[derive(Default)]
struct Lane {
    /// This list is empty while the lane is free.
    writes: Vec<Write>,
    /// The lane's progress keys hold these resource versions. Transactions land in any order, so if lanes shared a
    /// key, its version could go backwards.
    progress: Vec<u64>,
}

/// With a limit on writes per second, batches of a tenth of a second's worth keep the pace even.
pub fn burst(writes_per_second: NonZeroU32) -> NonZeroU32 {
    NonZeroU32::new(writes_per_second.get() / 10).unwrap_or(NonZeroU32::MIN)
}

impl Term {
    pub fn new(router: &Router, leader: LeaderInfo, options: &Options) -> Self {
        let queue = |(id, prefix): (FolderId, String)| {
            let name = &router.reconcilers[id.reflector].reflector.name;
            WriteQueue {
                id,
                prefix,
                lanes: Default::default(),
                paused_until: Duration::ZERO,
                failed_conditions: 0,
                commit_seconds: options.commit_seconds.with_label_values(&[name]),
            }
        };
        // Each resource has a progress key in the transaction.
        let resources = router.reconcilers.iter().map(|each| each.reflector.reads.resources.len()).max().unwrap_or(0);
        let paced = options.writes_per_second.map_or(usize::MAX, |rate| burst(rate).get() as usize);
        let limits = BatchLimits { writes: paced.min(LIMITS.writes - resources), ..LIMITS };
        Self { leader, queues: router.folders().into_iter().map(queue).collect(), limits }
    }

    /// Returns every transaction that can start. An idle folder writes at once. A busy folder gathers changes until its
    /// write is answered, and starts a second transaction only for a full batch.
    pub fn start_writes(&mut self, router: &mut Router) -> Vec<Transaction> {
        let mut transactions = Vec::new();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let reconciler = &mut router.reconcilers[queue.id.reflector];
            if router.now < queue.paused_until || !reconciler.may_write(queue.id.folder) {
                continue;
            }
            let limits =
                BatchLimits { writes: self.limits.writes.min(reconciler.ownership.max_writes()), ..self.limits };
            while let Some(lane) = queue.lanes.iter().position(|lane| lane.writes.is_empty()) {
                let is_idle = queue.lanes.iter().all(|lane| lane.writes.is_empty());
                let ledger = reconciler.ledger(queue.id.folder);
                if ledger.count(Stage::Queued) < if is_idle { 1 } else { limits.writes } {
                    break;
                }
                queue.lanes[lane].writes = ledger.take(limits);
                let lane = LaneId { queue: index, lane };
                transactions.push(queue.transaction(lane, reconciler, &router.inputs));
            }
        }
        transactions
    }

    /// Handles etcd's answer to a transaction. If this returns an error, the term ends.
    pub fn written(&mut self, lane: LaneId, outcome: Result<i64, Error>, router: &mut Router) -> Result<(), Error> {
        let now = router.now;
        let queue = &mut self.queues[lane.queue];
        let folder = queue.id.folder;
        let reconciler = &mut router.reconcilers[queue.id.reflector];
        let writes = std::mem::take(&mut queue.lanes[lane.lane].writes);
        let counted = if folder == Folder::Objects { &writes[..] } else { &[] };
        if outcome.is_err() {
            queue.lanes[lane.lane].progress.clear();
        }
        match (outcome, &writes[..]) {
            (Ok(revision), _) => {
                tracing::debug!(prefix = queue.prefix, keys = writes.len(), revision, "wrote");
                reconciler.ledger(folder).committed(&writes, revision);
                reconciler.store.write_errors[folder as usize] = None;
                queue.failed_conditions = 0;
                count(&mut reconciler.counters.writes, counted);
                for write in counted {
                    queue.commit_seconds.observe(now.saturating_sub(write.since).as_secs_f64());
                }
            }
            // Another sharer wrote first, or this instance no longer leads. A watch will soon report which.
            (Err(Error::Conflict), _) => {
                queue.failed_conditions += 1;
                if queue.failed_conditions > LANES {
                    queue.paused_until = now + RETRY_AFTER_FAILED_CONDITION;
                }
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Err(Error::Etcd(etcd::Error::TooManyOperations)), [_, _, ..]) => {
                self.limits.writes = self.limits.writes.min(writes.len() / 2);
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Err(Error::Etcd(etcd::Error::TooLarge)), [_, _, ..]) => {
                self.limits.bytes = self.limits.bytes.min(writes.iter().map(Write::bytes).sum::<usize>() / 2);
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Err(Error::Etcd(etcd::Error::TooLarge)), [write]) => {
                count(&mut reconciler.counters.write_errors, counted);
                reconciler.ledger(folder).too_large(write);
                reconciler.found_too_large(&write.key, &mut router.journal);
            }
            (Err(error @ Error::Etcd(etcd::Error::Denied | etcd::Error::TooManyOperations)), _) => {
                count(&mut reconciler.counters.write_errors, counted);
                queue.paused_until = now + RETRY_AFTER_REFUSAL;
                reconciler.store.write_errors[folder as usize] = Some(format!("writing {}: {error}", queue.prefix));
                reconciler.ledger(folder).rejected(&writes, Cause::Missed);
            }
            (Err(error), _) => {
                count(&mut reconciler.counters.write_errors, counted);
                return Err(error);
            }
        }
        writes.iter().for_each(|write| reconciler.ownership.key_changed(&mut reconciler.objects, folder, &write.key));
        Ok(())
    }
}

impl WriteQueue {
    fn transaction(&mut self, id: LaneId, reconciler: &Reconciler, inputs: &Inputs) -> Transaction {
        let lane = &mut self.lanes[id.lane];
        let folder = self.id.folder;
        let Reconciler { reflector, ownership, .. } = reconciler;
        let leased = match folder {
            Folder::Markers => Some(LIVE.into()),
            Folder::Owners => ownership.leased_record(),
            Folder::Objects => None,
        };
        let full_key = |write: &Write| [self.prefix.as_bytes(), &write.key].concat();
        let operation = |write: &Write| match &write.value {
            Some(value) if leased.as_deref() == Some(&write.key) => {
                Operation::PutLeased(full_key(write), value.to_vec())
            }
            Some(value) => Operation::Put(full_key(write), value.to_vec()),
            None => Operation::Delete(full_key(write)),
        };
        let mut operations: Vec<_> = lane.writes.iter().map(operation).collect();
        if folder == Folder::Objects || (folder == Folder::Owners && ownership.records_carry_progress()) {
            let first_lane = if folder == Folder::Objects { 0 } else { LANES };
            let progress = progress(reconciler, inputs);
            for (resource, version) in progress.iter().enumerate() {
                if lane.progress.get(resource) != Some(version) {
                    // An unknown version must be overwritten later, and only the first lane is sure to be used again.
                    let lane = if *version == UNKNOWN_VERSION { 0 } else { first_lane + id.lane };
                    let key = format!("{}{lane}", reflector.progress_prefix(resource));
                    operations.push(Operation::Put(key.into(), version.to_string().into()));
                }
            }
            lane.progress = progress;
        }
        let deletes = lane.writes.iter().filter(|write| folder == Folder::Objects && write.change == Change::Delete);
        let deleted =
            deletes.map(|write| DeletedKey { key: reconciler.full_key(&write.key), had_object: write.was_wanted });
        let before_delete = reflector.storage.hooks.before_delete.map(|hook| (hook, Vec::from_iter(deleted)));
        Transaction {
            lane: id,
            claim: if let PrefixAccess::Granted(claim) = &reconciler.store.access { claim.clone() } else { None },
            conditions: ownership.conditions(folder, &lane.writes),
            operations,
            paced_keys: if folder == Folder::Markers { 0 } else { lane.writes.len() as u32 },
            before_delete: before_delete.filter(|(_, deleted)| !deleted.is_empty()),
        }
    }
}

/// Returns, for each resource, the highest resource version that any wanted value comes from.
fn progress(reconciler: &Reconciler, inputs: &Inputs) -> Vec<u64> {
    let highest = |ids: &Vec<InputId>| ids.iter().map(|id| inputs.states[*id].progress()).max().unwrap_or(0);
    reconciler.dependencies.by_resource.iter().map(highest).collect()
}

fn count(counts: &mut ByChange, writes: &[Write]) {
    for write in writes {
        *match write.change {
            Change::Add => &mut counts.add,
            Change::Update => &mut counts.update,
            Change::Delete => &mut counts.delete,
        } += 1;
    }
}
