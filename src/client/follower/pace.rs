//! Schedules the follower's progress requests and probes. etcd does not order events across watchers, so the follower
//! must find out when all watchers have reached the same revision.

use std::time::Duration;

use crate::etcd::Route;

/// The follower probes this often. With 1 s to wait for progress and a request timeout of 3 s, it notices a replaced or
/// silent store within 15 s.
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// etcd catches up its watchers at this interval, and ignores progress requests until they have caught up.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_ASKS: Duration = Duration::from_secs(3);
/// Behind the proxy, the events of one revision are assumed to arrive within this time of each other.
const QUIET_PERIOD: Duration = Duration::from_millis(10);
const LONGEST_GATHERING: Duration = Duration::from_millis(100);
const QUIET_PERIOD_WHILE_CATCHING_UP: Duration = Duration::from_millis(250);
const LATE_AFTER: Duration = Duration::from_secs(1);
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub struct Pace {
    pub route: Route,
    next_probe: Duration,
    /// At this time, a progress request on a quiet stream counts as unanswered.
    answer_due: Option<Duration>,
    gathering: Option<Gathering>,
}

/// This exists while changes have arrived that are not yet known to form a consistent state.
struct Gathering {
    since: Duration,
    last_received: Duration,
    not_before: Duration,
    is_catching_up: bool,
}

pub enum Due {
    /// Ask etcd for the revision that all watchers have reached.
    Progress,
    /// The stream behind the proxy has gone quiet, so treat the collected changes as one state.
    Quiet,
    /// Test that the store is still the same.
    Probe,
    /// Start the watchers again.
    Restart,
    Nothing,
}

impl Pace {
    pub fn new(route: Route, now: Duration) -> Self {
        Self { route, next_probe: now + PROBE_EVERY, answer_due: None, gathering: None }
    }

    /// Records that the watchers start at old revisions and must catch up.
    pub fn catch_up(&mut self, now: Duration) {
        self.gathering = Some(Gathering { since: now, last_received: now, not_before: now, is_catching_up: true });
    }

    pub fn caught_up(&mut self, now: Duration) {
        if let Some(gathering) = &mut self.gathering {
            (gathering.is_catching_up, gathering.not_before) = (false, now);
        }
    }

    pub fn received_anything(&mut self) {
        self.answer_due = None;
    }

    pub fn is_catching_up(&self) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| gathering.is_catching_up)
    }

    pub fn received_changes(&mut self, now: Duration) {
        let new = Gathering { since: now, last_received: now, not_before: now, is_catching_up: false };
        self.gathering.get_or_insert(new).last_received = now;
    }

    pub fn settled(&mut self) {
        self.gathering = None;
    }

    /// Delays the next attempt to form a state, because more changes may be on their way.
    pub fn postpone(&mut self, now: Duration) {
        if let Some(gathering) = &mut self.gathering {
            // Behind the proxy, checking whether the watchers have caught up is more expensive for etcd.
            let is_costly = gathering.is_catching_up && self.route == Route::Proxy;
            // A slow etcd is probably busy, and frequent requests from thousands of readers would keep it busy.
            let wait = (now.saturating_sub(gathering.since) / 2).clamp(ASK_AGAIN_AFTER, LONGEST_BETWEEN_ASKS);
            gathering.not_before = now + if is_costly { wait.max(LATE_AFTER) } else { wait };
        }
    }

    pub fn is_late(&self, now: Duration) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| now > gathering.since + LATE_AFTER)
    }

    pub fn due(&mut self, now: Duration) -> Due {
        if let Some(gathering) = &self.gathering {
            if now >= gathering.last_received + STUCK_AFTER {
                return Due::Restart;
            }
            if now >= gathering.end(self.route) && now < self.next_probe {
                self.postpone(now);
                return if self.route == Route::Direct { Due::Progress } else { Due::Quiet };
            }
        }
        // HTTP/2 pings do not prove that etcd is alive, because a third-party proxy may answer them.
        if self.answer_due.take_if(|due| now >= *due).is_some() {
            return Due::Probe;
        }
        if now < self.next_probe {
            return Due::Nothing;
        }
        self.next_probe = now + PROBE_EVERY;
        // A direct connection breaks when the store is replaced, so only the proxy needs a probe. Otherwise a progress
        // request is enough, and it keeps an idle reader's cursors ahead of compaction.
        if self.route == Route::Proxy {
            return Due::Probe;
        }
        self.answer_due = Some(now + LATE_AFTER);
        Due::Progress
    }

    /// Returns the earliest time at which something may be due.
    pub fn wake_at(&self) -> Duration {
        let end = self.gathering.as_ref().map(|gathering| gathering.end(self.route));
        end.into_iter().chain(self.answer_due).fold(self.next_probe, Duration::min)
    }
}

impl Gathering {
    fn end(&self, route: Route) -> Duration {
        let end = match route {
            Route::Direct => self.since,
            Route::Proxy if self.is_catching_up => {
                (self.last_received + QUIET_PERIOD_WHILE_CATCHING_UP).min(self.since + LATE_AFTER)
            }
            Route::Proxy => (self.last_received + QUIET_PERIOD).min(self.since + LONGEST_GATHERING),
        };
        end.max(self.not_before)
    }
}
