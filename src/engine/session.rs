//! Runs the tasks that talk to etcd during one leadership term: a read and watch of each folder, the claims, the writes
//! and the reports. Dropping the session stops them all, so no answer from an earlier term reaches the engine.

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
use crate::leader::{self, Claimant, Error, Leadership, Operation, TermHandle};
use crate::reflector::StatusReport;
use crate::status::Status;

pub struct Session {
    lead: TermHandle,
    limiter: Option<Rc<DefaultDirectRateLimiter>>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<StoreEvent>,
    events: mpsc::Receiver<StoreEvent>,
    read_again: watch::Sender<()>,
}

impl Session {
    pub fn new(lead: TermHandle, writes_per_second: Option<NonZeroU32>) -> Self {
        // The queue is short, because one event can hold a whole page of a read.
        let (sender, events) = mpsc::channel(2);
        let limiter = |rate| Rc::new(RateLimiter::direct(Quota::per_second(rate).allow_burst(burst(rate))));
        let limiter = writes_per_second.map(limiter);
        Self { lead, limiter, tasks: JoinSet::new(), sender, events, read_again: watch::Sender::new(()) }
    }

    /// Reads a folder, watches it, and reads it again each `period`.
    pub fn mirror(&mut self, id: FolderId, prefix: String, period: Duration) {
        let mut read_again = self.read_again.subscribe();
        self.spawn(async move |leadership, sender| {
            loop {
                let notify = async |observation| drop(sender.send(StoreEvent::Observed(id, observation)).await);
                let error = etcd::mirror(&leadership.connection, &prefix, period, &mut read_again, notify).await;
                drop(sender.send(StoreEvent::CannotRead(id, error)).await);
                sleep(RETRY_AFTER_REFUSAL).await;
            }
        });
    }

    pub fn claim(&mut self, reflector: ReflectorId, claimant: Rc<Claimant>) {
        self.spawn(async move |leadership, sender| {
            let notify = async |access| drop(sender.send(StoreEvent::PrefixAccess(reflector, access)).await);
            let Err(error) = claimant.keep(leadership, notify).await;
            StoreEvent::Failed(error)
        });
    }

    pub fn report(&mut self, reports: Vec<StatusReport>, status: watch::Receiver<(Status, Instant)>) {
        self.spawn(async move |leadership, _| {
            let Err(error) = leader::keep_reporting(leadership, &reports, || status.borrow().0.clone()).await;
            StoreEvent::Failed(error)
        });
    }

    pub fn mark_lag(&mut self, encoding: Encoding, status: watch::Receiver<(Status, Instant)>) {
        self.spawn(async move |leadership, _| {
            let Err(error) = leader::keep_lag_markers(leadership, encoding, status).await;
            StoreEvent::Failed(error)
        });
    }

    pub fn send_heartbeats(&mut self, encoding: Encoding, status: watch::Receiver<(Status, Instant)>) {
        self.spawn(async move |leadership, _| {
            let Err(error) = leader::keep_heartbeats(leadership, encoding, status).await;
            StoreEvent::Failed(error)
        });
    }

    pub fn write(&mut self, transaction: Transaction) {
        let limiter = self.limiter.clone();
        let Transaction { lane, claim, conditions, operations, paced_keys, before_delete } = transaction;
        self.spawn(async move |leadership, _| {
            if let (Some(limiter), Some(keys)) = (limiter, NonZeroU32::new(paced_keys)) {
                // This fails only for more keys than the burst, and no batch has that many.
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
            StoreEvent::Written(lane, outcome.await)
        });
    }

    /// Starts a task, and sends its result to the engine as an event.
    fn spawn(&mut self, task: impl AsyncFnOnce(&Leadership, &mpsc::Sender<StoreEvent>) -> StoreEvent + 'static) {
        let leadership = self.lead.leadership.clone();
        let sender = self.sender.clone();
        self.tasks.spawn_local(async move { drop(sender.send(task(&leadership, &sender).await).await) });
    }

    pub fn read_again(&self) {
        self.read_again.send_replace(());
    }

    /// Returns the next event. Without a session, it waits for ever. It is safe to cancel.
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
        // The send fails if the campaign has ended the term already.
        let _ = self.lead.end_term.send(error);
    }
}
