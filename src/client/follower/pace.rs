//! Watchers keep no order among themselves. This says when to find out that all have reached one revision.

use std::time::Duration;

use crate::etcd::Route;

/// With 1 s for progress and etcd's 3 s to answer, a replaced or silent store is noticed within 15 s.
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// etcd catches its watchers up this often, and ignores requests for progress until it has.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_ASKS: Duration = Duration::from_secs(3);
/// Behind the proxy, the changes of one revision are taken to come within this of each other.
const LULL: Duration = Duration::from_millis(10);
const LONGEST_GATHERING: Duration = Duration::from_millis(100);
const LULL_WHILE_CATCHING_UP: Duration = Duration::from_millis(250);
const LATE_AFTER: Duration = Duration::from_secs(1);
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub struct Pace {
    pub route: Route,
    next_probe: Duration,
    /// When a request for progress on a quiet stream counts as unanswered.
    answer_due: Option<Duration>,
    gathering: Option<Gathering>,
}

/// Changes have come that are not known to make one state yet.
struct Gathering {
    since: Duration,
    last_heard: Duration,
    not_before: Duration,
    is_catching_up: bool,
}

pub enum Due {
    /// Ask etcd for the revision that all watchers have reached.
    Progress,
    /// Take what has come for one state.
    Lull,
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

    /// The watchers start in the past.
    pub fn catch_up(&mut self, now: Duration) {
        self.gathering = Some(Gathering { since: now, last_heard: now, not_before: now, is_catching_up: true });
    }

    pub fn caught_up(&mut self, now: Duration) {
        if let Some(gathering) = &mut self.gathering {
            (gathering.is_catching_up, gathering.not_before) = (false, now);
        }
    }

    pub fn heard_anything(&mut self) {
        self.answer_due = None;
    }

    pub fn is_catching_up(&self) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| gathering.is_catching_up)
    }

    pub fn heard_changes(&mut self, now: Duration) {
        let new = Gathering { since: now, last_heard: now, not_before: now, is_catching_up: false };
        self.gathering.get_or_insert(new).last_heard = now;
    }

    pub fn settled(&mut self) {
        self.gathering = None;
    }

    /// More changes are on their way.
    pub fn postpone(&mut self, now: Duration) {
        if let Some(gathering) = &mut self.gathering {
            // To ask whether the watchers have caught up costs etcd more behind the proxy.
            let is_costly = gathering.is_catching_up && self.route == Route::Proxy;
            // An etcd that is slow to answer is busy, and thousands that keep asking would keep it so.
            let wait = (now.saturating_sub(gathering.since) / 2).clamp(ASK_AGAIN_AFTER, LONGEST_BETWEEN_ASKS);
            gathering.not_before = now + if is_costly { wait.max(LATE_AFTER) } else { wait };
        }
    }

    pub fn is_late(&self, now: Duration) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| now > gathering.since + LATE_AFTER)
    }

    pub fn due(&mut self, now: Duration) -> Due {
        if let Some(gathering) = &self.gathering {
            if now >= gathering.last_heard + STUCK_AFTER {
                return Due::Restart;
            }
            if now >= gathering.end(self.route) && now < self.next_probe {
                self.postpone(now);
                return if self.route == Route::Direct { Due::Progress } else { Due::Lull };
            }
        }
        // A proxy that is not etcd's own may answer the pings.
        if self.answer_due.take_if(|due| now >= *due).is_some() {
            return Due::Probe;
        }
        if now < self.next_probe {
            return Due::Nothing;
        }
        self.next_probe = now + PROBE_EVERY;
        // A direct connection breaks with its store, and progress keeps a quiet reader's place within etcd's history.
        if self.route == Route::Proxy {
            return Due::Probe;
        }
        self.answer_due = Some(now + LATE_AFTER);
        Due::Progress
    }

    /// When something may next be due.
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
                (self.last_heard + LULL_WHILE_CATCHING_UP).min(self.since + LATE_AFTER)
            }
            Route::Proxy => (self.last_heard + LULL).min(self.since + LONGEST_GATHERING),
        };
        end.max(self.not_before)
    }
}
