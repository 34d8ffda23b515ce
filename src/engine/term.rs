//! One spell as the leader on one connection: cuts the ledgers' differences into transactions, and
//! takes in their answers.

use std::num::NonZeroU32;
use std::time::Duration;

use prometheus::{Histogram, HistogramVec};

use super::bids::Bids;
use super::markers::Signature;
use super::reconciler::{Folder, Reconciler};
use super::router::{FolderId, Router};
use crate::etcd::{self, Condition};
use crate::keyspace::marker::LIVE;
use crate::leader::{Error, KeyRevision, Operation, Ownership};
use crate::ledger::{BatchLimits, Cause, Change, Stage, Write};
use crate::source::{Input, UNKNOWN_VERSION};
use crate::status::ByChange;

/// etcd's defaults, less room for the framing. They shrink if etcd objects.
const LIMITS: BatchLimits = BatchLimits { writes: 128, bytes: 1 << 20 };
/// etcd limits comparisons as it does operations, and a write to a shared prefix has up to two.
const SHARED_WRITES: usize = 60;
/// Transactions in flight for one folder.
const LANES: usize = 4;
const RETRY_WHEN_OVERTAKEN: Duration = Duration::from_millis(100);
pub const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// One fenced write.
pub struct Transaction {
    pub lane: LaneId,
    pub claim: Option<KeyRevision>,
    pub conditions: Vec<Condition>,
    pub operations: Vec<Operation>,
    /// How many of its keys count against the limit on writes per second.
    pub paced_keys: u32,
    /// The nodes whose agents' keys must be removed first.
    pub clean_up: Option<NodeCleanUp>,
}

pub struct NodeCleanUp {
    pub prefix: String,
    /// Each with whether it was seen to go.
    pub nodes: Vec<(String, bool)>,
}

#[derive(Clone, Copy)]
pub struct LaneId {
    queue: usize,
    lane: usize,
}

pub struct Term {
    pub signature: Signature,
    queues: Vec<WriteQueue>,
    limits: BatchLimits,
}

/// The way out for one folder's writes.
struct WriteQueue {
    id: FolderId,
    prefix: String,
    lanes: [Lane; LANES],
    paused_until: Duration,
    /// How many transactions in a row have failed on a condition.
    times_overtaken: usize,
    commit_seconds: Histogram,
}

#[derive(Default)]
struct Lane {
    /// Empty while it is free.
    writes: Vec<Write>,
    /// The resource versions in its progress keys. Lanes land in any order, so each has its own.
    progress: Vec<u64>,
}

/// With a limit on writes per second, batches of a tenth of a second's worth keep the pace even.
pub fn burst(writes_per_second: NonZeroU32) -> NonZeroU32 {
    NonZeroU32::new(writes_per_second.get() / 10).unwrap_or(NonZeroU32::MIN)
}

impl Term {
    pub fn new(
        router: &Router,
        signature: Signature,
        writes_per_second: Option<NonZeroU32>,
        commit_seconds: &HistogramVec,
    ) -> Self {
        let queue = |(id, prefix): (FolderId, String)| {
            let commit_seconds = commit_seconds.with_label_values(&[&router.all[id.reconciler].reflector.name]);
            WriteQueue {
                id,
                prefix,
                lanes: Default::default(),
                paused_until: Duration::ZERO,
                times_overtaken: 0,
                commit_seconds,
            }
        };
        // Each resource has a progress key in the transaction.
        let resources = router.all.iter().map(|each| each.reflector.resources.len()).max().unwrap_or(0);
        let paced = writes_per_second.map_or(usize::MAX, |rate| burst(rate).get() as usize);
        let limits = BatchLimits { writes: paced.min(LIMITS.writes - resources), ..LIMITS };
        Self { signature, queues: router.folders().into_iter().map(queue).collect(), limits }
    }

    /// Every transaction that can start. An idle folder writes at once; a busy one gathers changes
    /// until its write is answered, and takes another lane only for a full batch.
    pub fn start_writes(&mut self, router: &mut Router, now: Duration) -> Vec<Transaction> {
        let mut transactions = Vec::new();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let reconciler = &mut router.all[queue.id.reconciler];
            if now < queue.paused_until || !reconciler.may_write(queue.id.folder) {
                continue;
            }
            let most_writes = if reconciler.reflector.sharer.is_some() { SHARED_WRITES } else { usize::MAX };
            let limits = BatchLimits { writes: self.limits.writes.min(most_writes), ..self.limits };
            while let Some(lane) = queue.lanes.iter().position(|lane| lane.writes.is_empty()) {
                let is_idle = queue.lanes.iter().all(|lane| lane.writes.is_empty());
                let ledger = reconciler.ledger(queue.id.folder);
                if ledger.count(Stage::Queued) < if is_idle { 1 } else { limits.writes } {
                    break;
                }
                queue.lanes[lane].writes = ledger.take(limits);
                let lane = LaneId { queue: index, lane };
                transactions.push(queue.transaction(lane, reconciler, &router.inputs.states));
            }
        }
        transactions
    }

    /// An error ends the term.
    pub fn written(
        &mut self,
        lane: LaneId,
        outcome: Result<i64, Error>,
        router: &mut Router,
        now: Duration,
    ) -> Result<(), Error> {
        let queue = &mut self.queues[lane.queue];
        let (folder, reconciler) = (queue.id.folder, &mut router.all[queue.id.reconciler]);
        let writes = std::mem::take(&mut queue.lanes[lane.lane].writes);
        let counted = if folder == Folder::Objects { &writes[..] } else { &[] };
        let error = match outcome {
            Ok(revision) => {
                tracing::debug!(prefix = queue.prefix, keys = writes.len(), revision, "wrote");
                reconciler.ledger(folder).committed(&writes, revision);
                for write in &writes {
                    reconciler.unblock(folder, &write.key);
                    reconciler.touch(folder, &write.key);
                }
                reconciler.store_errors[folder as usize] = None;
                queue.times_overtaken = 0;
                count(&mut reconciler.counters.writes, counted);
                counted
                    .iter()
                    .for_each(|write| queue.commit_seconds.observe(now.saturating_sub(write.since).as_secs_f64()));
                return Ok(());
            }
            Err(error) => error,
        };
        queue.lanes[lane.lane].progress.clear();
        match (&error, &writes[..]) {
            // Another sharer wrote first, or the lead is lost. Either news is on its way through a watch.
            (Error::Overtaken, _) => {
                queue.times_overtaken += 1;
                if queue.times_overtaken > LANES {
                    queue.paused_until = now + RETRY_WHEN_OVERTAKEN;
                }
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Error::Etcd(etcd::Error::TooManyOperations), [_, _, ..]) => {
                self.limits.writes = self.limits.writes.min(writes.len() / 2);
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Error::Etcd(etcd::Error::TooLarge), [_, _, ..]) => {
                self.limits.bytes = self.limits.bytes.min(writes.iter().map(Write::bytes).sum::<usize>() / 2);
                reconciler.ledger(folder).rejected(&writes, Cause::Change);
            }
            (Error::Etcd(etcd::Error::TooLarge), [write]) => {
                count(&mut reconciler.counters.write_errors, counted);
                reconciler.ledger(folder).too_large(write);
                reconciler.found_too_large(&write.key, &mut router.journal);
            }
            (Error::Etcd(etcd::Error::Denied | etcd::Error::TooManyOperations), _) => {
                count(&mut reconciler.counters.write_errors, counted);
                queue.paused_until = now + RETRY_AFTER_REFUSAL;
                reconciler.store_errors[folder as usize] = Some(format!("writing {}: {error}", queue.prefix));
                reconciler.ledger(folder).rejected(&writes, Cause::Missed);
            }
            _ => {
                count(&mut reconciler.counters.write_errors, counted);
                return Err(error);
            }
        }
        writes.iter().for_each(|write| reconciler.touch(folder, &write.key));
        Ok(())
    }
}

impl WriteQueue {
    fn transaction(&mut self, id: LaneId, reconciler: &Reconciler, inputs: &[Input]) -> Transaction {
        let (lane, folder, reflector) = (&mut self.lanes[id.lane], self.id.folder, &reconciler.reflector);
        let leased = match (folder, &reflector.sharer) {
            (Folder::Markers, _) => Some(LIVE.into()),
            (Folder::Owners, Some(sharer)) => Some(sharer.presence()),
            _ => None,
        };
        let operation = |write: &Write| {
            let key = [self.prefix.as_bytes(), &write.key].concat();
            match &write.value {
                Some(value) if leased.as_deref() == Some(&write.key) => Operation::PutLeased(key, value.to_vec()),
                Some(value) => Operation::Put(key, value.to_vec()),
                None => Operation::Delete(key),
            }
        };
        let mut operations: Vec<_> = lane.writes.iter().map(operation).collect();
        let mut clean_up = None;
        // In a shared prefix, to withdraw a bid can be all that a change takes.
        if folder == Folder::Objects || (folder == Folder::Owners && reflector.sharer.is_some()) {
            let first_lane = if folder == Folder::Objects { 0 } else { LANES };
            let progress = progress(reconciler, inputs);
            for (resource, version) in progress.iter().enumerate() {
                if lane.progress.get(resource) != Some(version) {
                    // Only the first lane's key is sure to be written again, which ends the doubt.
                    let lane = if *version == UNKNOWN_VERSION { 0 } else { first_lane + id.lane };
                    let key = format!("{}{lane}", reflector.progress_prefix(resource));
                    operations.push(Operation::Put(key.into(), version.to_string().into()));
                }
            }
            lane.progress = progress;
            if reflector.cleans_up_nodes {
                let deletes = lane.writes.iter().filter(|write| write.change == Change::Delete);
                let nodes =
                    deletes.map(|write| (String::from_utf8_lossy(&write.key).into(), write.was_wanted)).collect();
                clean_up = Some(NodeCleanUp { prefix: self.prefix.clone(), nodes });
            }
        }
        let claim = if let Ownership::Ours(claim) = &reconciler.ownership { claim.clone() } else { None };
        let paced_keys = if folder == Folder::Markers { 0 } else { lane.writes.len() as u32 };
        Transaction {
            lane: id,
            claim,
            conditions: conditions(reconciler, folder, &lane.writes),
            operations,
            paced_keys,
            clean_up,
        }
    }
}

fn conditions(reconciler: &Reconciler, folder: Folder, writes: &[Write]) -> Vec<Condition> {
    let Some(bids) = Bids::of(&reconciler.reflector, reconciler.owners.as_ref()) else { return Vec::new() };
    let mut conditions = Vec::new();
    for write in writes {
        let name = String::from_utf8_lossy(&write.key);
        match (folder, reconciler.reflector.split_owner_record(&name), write.change) {
            (Folder::Objects, ..) => conditions.extend(bids.conditions_of_write(&name)),
            (Folder::Owners, Some((key, _)), Change::Delete) => {
                conditions.extend(bids.conditions_of_withdrawal(key, &write.key))
            }
            _ => {}
        }
    }
    conditions
}

/// For each resource, the highest version that anything wanted comes from.
fn progress(reconciler: &Reconciler, inputs: &[Input]) -> Vec<u64> {
    let highest = |resource| {
        let numbers = reconciler.dependencies.of_resource(resource);
        numbers.iter().map(|number| inputs[*number].progress()).max().unwrap_or(0)
    };
    (0..reconciler.reflector.resources.len()).map(highest).collect()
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
