//! The tasks that speak to etcd during one term: a mirror of each folder, the claims, the writes and
//! the reports. Dropping it stops them all, so no answer from an earlier term reaches the engine.

use std::num::NonZeroU32;
use std::rc::Rc;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::feeds::pass_on_panic;
use super::ids::{FolderId, ReflectorId};
use super::machine::StoreEvent;
use super::term::{RETRY_AFTER_REFUSAL, Transaction, burst};
use crate::config::Encoding;
use crate::etcd::{self, KeyRange};
use crate::leader::{self, Claimant, Error, Lead, Operation};
use crate::reflector::StatusReport;
use crate::status::Status;

pub struct Session {
    lead: Lead,
    limiter: Option<Rc<DefaultDirectRateLimiter>>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<StoreEvent>,
    events: mpsc::Receiver<StoreEvent>,
    read_again: watch::Sender<()>,
}

impl Session {
    pub fn new(lead: Lead, writes_per_second: Option<NonZeroU32>) -> Self {
        // Short, because a page of a read is large.
        let (sender, events) = mpsc::channel(2);
        let limiter = |rate| Rc::new(RateLimiter::direct(Quota::per_second(rate).allow_burst(burst(rate))));
        let (limiter, read_again) = (writes_per_second.map(limiter), watch::Sender::new(()));
        Self { lead, limiter, tasks: JoinSet::new(), sender, events, read_again }
    }

    /// Reads a folder, watches it, and reads it again each `period`.
    pub fn mirror(&mut self, id: FolderId, prefix: String, period: Duration) {
        let (leadership, sender) = (self.lead.leadership.clone(), self.sender.clone());
        let mut read_again = self.read_again.subscribe();
        self.tasks.spawn_local(async move {
            loop {
                let notify = async |observation| drop(sender.send(StoreEvent::Observed(id, observation)).await);
                let error = etcd::mirror(&leadership.connection, &prefix, period, &mut read_again, notify).await;
                drop(sender.send(StoreEvent::CannotRead(id, error)).await);
                sleep(RETRY_AFTER_REFUSAL).await;
            }
        });
    }

    pub fn claim(&mut self, reconciler: ReflectorId, claimant: Rc<Claimant>) {
        let (leadership, sender) = (self.lead.leadership.clone(), self.sender.clone());
        self.tasks.spawn_local(async move {
            let notify = async |ownership| drop(sender.send(StoreEvent::PrefixAccess(reconciler, ownership)).await);
            let Err(error) = claimant.keep(&leadership, notify).await;
            drop(sender.send(StoreEvent::Failed(error)).await);
        });
    }

    pub fn report(&mut self, reports: Vec<StatusReport>, status: watch::Receiver<(Status, Instant)>) {
        let (leadership, sender) = (self.lead.leadership.clone(), self.sender.clone());
        self.tasks.spawn_local(async move {
            let Err(error) = leader::keep_reporting(&leadership, &reports, || status.borrow().0.clone()).await;
            drop(sender.send(StoreEvent::Failed(error)).await);
        });
    }

    pub fn mark_lag(&mut self, encoding: Encoding, status: watch::Receiver<(Status, Instant)>) {
        let (leadership, sender) = (self.lead.leadership.clone(), self.sender.clone());
        self.tasks.spawn_local(async move {
            let Err(error) = leader::keep_lag_markers(&leadership, encoding, status).await;
            drop(sender.send(StoreEvent::Failed(error)).await);
        });
    }

    pub fn write(&mut self, transaction: Transaction) {
        let (leadership, sender, limiter) = (self.lead.leadership.clone(), self.sender.clone(), self.limiter.clone());
        let Transaction { lane, claim, conditions, operations, paced_keys, before_delete } = transaction;
        self.tasks.spawn_local(async move {
            if let (Some(limiter), Some(keys)) = (limiter, NonZeroU32::new(paced_keys)) {
                // It fails only for more than the burst, which no batch is.
                let _ = limiter.until_n_ready(keys).await;
            }
            let outcome = async {
                if let Some((hook, deleted)) = before_delete {
                    for range in (hook.find)(&leadership.connection, &deleted).await? {
                        let delete =
                            if let KeyRange::Key(_) = range { Operation::Delete } else { Operation::DeletePrefix };
                        leadership.write([delete(range.start().into())]).await?;
                    }
                }
                leadership.write_if(claim.as_ref(), &conditions, operations).await
            };
            drop(sender.send(StoreEvent::Written(lane, outcome.await)).await);
        });
    }

    pub fn read_again(&self) {
        self.read_again.send_replace(());
    }

    /// Never comes without a session. Safe to cancel.
    pub async fn next(session: &mut Option<Self>) -> StoreEvent {
        let Some(session) = session else { return std::future::pending().await };
        loop {
            tokio::select! {
                Some(event) = session.events.recv() => return event,
                Some(ended) = session.tasks.join_next() => pass_on_panic(ended),
            }
        }
    }

    pub fn end(self, error: Error) {
        // The campaign may have noticed first.
        let _ = self.lead.give_up.send(error);
    }
}
