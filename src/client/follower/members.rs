//! Finds an etcd member that is up to date, and finds another when that one stops answering.
//!
//! A slow answer may mean a lagging member, a dead connection, or an etcd that is busy with thousands of readers. So no
//! request is given up for being slow. A new connection competes with it, and the first answer wins.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::mailbox::Mailbox;
use super::mirror::Mirror;
use crate::client::staleness::Stale;
use crate::etcd::{Consistency, Error, Member, Store};
use crate::retry::Retry;

/// The member is probed when it has answered no read for this long, which is longer than the time between polls.
const PROBE_AFTER: Duration = Duration::from_secs(19);
/// The member has this long to answer the probe. Any read that takes less is prompt.
const HEAD_START: Duration = Duration::from_secs(2);
/// A slow member may mean that the whole etcd is busy, and a connection costs it far more than a poll. So unless the
/// member falls silent after a prompt answer, a search for another comes only this long after that answer, and after the
/// last search.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(60);
/// A connection that takes this long is reported, and soon has a second attempt beside it.
const SLOW_CONNECTION: Duration = Duration::from_secs(5);
/// A TLS handshake gets this much longer, because it is usually waiting in a crowd, which more attempts would enlarge.
const SLOW_HANDSHAKE: Duration = Duration::from_secs(15);
/// The back-off is reset after a connection has lasted this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

pub struct Members<'a, S> {
    /// The member has answered a linearizable read that was sent at this time.
    pub confirmed: watch::Sender<Instant>,
    store: &'a S,
    mailbox: &'a Mailbox,
    /// Every etcd role must cover these prefixes. The first one serves as the key for probes.
    prefixes: Vec<String>,
    connected: Instant,
    quick_retry: Retry,
    slow_retry: Retry,
    seed: u64,
}

impl<'a, S: Store> Members<'a, S> {
    pub fn new(store: &'a S, mirror: &Mirror, mailbox: &'a Mailbox, seed: u64) -> Self {
        let mut prefixes = Vec::from_iter(mirror.scopes.iter().map(|scope| scope.key_range.start().to_owned()));
        prefixes.extend(mirror.writers.iter().map(|writer| writer.status.clone()));
        prefixes.extend(mirror.scopes.iter().filter_map(|scope| Some(scope.links.as_ref()?.prefix.clone())));
        Self {
            confirmed: watch::Sender::new(Instant::now()),
            store,
            mailbox,
            prefixes,
            connected: Instant::now(),
            quick_retry: Retry::seeded(Duration::from_millis(50), Duration::from_secs(2), seed),
            slow_retry: Retry::seeded(Duration::from_secs(1), Duration::from_secs(20), seed),
            seed,
        }
    }

    pub async fn connect(&mut self) -> S::Member {
        loop {
            match self.dial(|| self.report_silence(SLOW_CONNECTION)).await {
                Ok(member) => {
                    self.connected = Instant::now();
                    return member;
                }
                Err(error) => self.back_off(error).await,
            }
        }
    }

    /// Connects again after an attempt has ended, which needs no report unless an error ended it.
    pub async fn reconnect(&mut self, member: S::Member, error: Option<Error>) -> S::Member {
        drop(member);
        self.mailbox.expect_state();
        if self.connected.elapsed() > HEALTHY_AFTER {
            self.quick_retry.reset();
            self.slow_retry.reset();
        }
        match error {
            None | Some(Error::Compacted) => sleep(self.quick_retry.next()).await,
            Some(error) => self.back_off(error).await,
        }
        self.connect().await
    }

    /// Returns a new connection once that answers sooner than `member` does.
    pub async fn replace_when_slow(&self, member: &S::Member) -> S::Member {
        let mut polls = self.confirmed.subscribe();
        let mut probed = Instant::now();
        let mut last_prompt = Instant::now();
        let mut next_search = Instant::now();
        loop {
            let confirmed = *polls.borrow_and_update();
            if confirmed.elapsed() < HEAD_START {
                last_prompt = confirmed;
                next_search = confirmed;
            }
            if timeout_at(probed.max(confirmed) + PROBE_AFTER, polls.changed()).await.is_ok() {
                continue;
            }
            probed = Instant::now();
            let search = async {
                if !self.is_silent_after_head_start(member).await && last_prompt.elapsed() < BETWEEN_SEARCHES {
                    return None;
                }
                sleep_until(next_search).await;
                next_search = Instant::now() + BETWEEN_SEARCHES;
                Some(self.find_another().await)
            };
            tokio::select! {
                biased;
                Ok(()) = member.probe(&self.prefixes[0], Consistency::Linearizable) => {
                    self.confirmed.send_replace(probed);
                }
                other = search => if let Some(other) = other {
                    return other;
                },
            }
        }
    }

    /// Returns whether the member has not answered a poll by then either, and reports why.
    async fn is_silent_after_head_start(&self, member: &S::Member) -> bool {
        let own_answer = timeout(HEAD_START, member.probe(&self.prefixes[0], Consistency::Serializable));
        match tokio::join!(own_answer, sleep(HEAD_START)).0 {
            _ if self.confirmed.borrow().elapsed() < PROBE_AFTER => return false,
            Ok(Ok(())) => self.mailbox.report(Stale::Behind.now()),
            _ => self.report_silence(HEAD_START),
        }
        true
    }

    async fn find_another(&self) -> S::Member {
        loop {
            match self.dial(|| ()).await {
                Ok(other) => return other,
                Err(_) => sleep(SLOW_CONNECTION).await,
            }
        }
    }

    /// Starts more attempts while the earlier ones are silent, because a new connection may lead to another member.
    async fn dial(&self, when_slow: impl Fn()) -> Result<S::Member, Error> {
        let mut waits = Retry::seeded(SLOW_CONNECTION, Duration::from_secs(60), self.seed);
        let is_open = AtomicBool::new(false);
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(self.store.connect(&self.prefixes[0], || is_open.store(true, Relaxed)));
            if let Ok(Some(outcome)) = timeout(waits.next(), attempts.next()).await {
                return outcome;
            }
            when_slow();
            if !is_open.load(Relaxed)
                && let Ok(Some(outcome)) = timeout(SLOW_HANDSHAKE, attempts.next()).await
            {
                return outcome;
            }
        }
    }

    async fn back_off(&mut self, error: Error) {
        let reason = match &error {
            Error::Denied => {
                format!("etcd denies access: the user's role must be able to read {}", self.prefixes.join(" and "))
            }
            _ => error.to_string(),
        };
        self.mailbox.report(Stale::Disconnected(reason).now());
        // Other errors need an operator, and each new connection may make etcd check a password, which is costly.
        sleep(if let Error::Unavailable(_) = error { self.quick_retry.next() } else { self.slow_retry.next() }).await;
    }

    fn report_silence(&self, waited: Duration) {
        self.mailbox.report(Stale::Disconnected(format!("etcd has given no answer in {waited:?}")).now());
    }
}
