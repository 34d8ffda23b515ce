//! Implements the list-and-watch protocol of one input: list, watch from the list's version, resume where the watch
//! ended, and list again whenever a change may have been missed. The watcher only decides which request comes next, and
//! `feed.rs` sends the request.

use std::time::Duration;

use super::event::Event;
use super::failure::Failure;
use super::resource::Served;
use super::version::Version;
use crate::retry::Retry;

/// A watch that lasts this long was healthy, so the back-offs are reset.
const HEALTHY_WATCH: Duration = Duration::from_secs(5);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
pub const LONGEST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
const DISCOVERY_PERIOD: Duration = Duration::from_secs(2);
const IDLE_PERIOD: Duration = Duration::from_secs(60);

pub enum Request {
    /// Asks discovery how the resource is served.
    Resolve,
    List(Served),
    /// Watches from the version of a list that has just ended.
    Watch(Position),
    /// Resumes a watch, and checks that the server has not gone back to an earlier version.
    Resume(Position),
    Wait(Duration),
}

pub enum Response {
    Resolved(Served),
    Listed(Version),
    /// An open watch has ended, and every change up to `version` has been delivered.
    WatchEnded {
        version: Version,
        lasted: Duration,
        failure: Option<Failure>,
    },
    /// The engine wants a new list, so the watch was closed or never opened.
    RelistWanted,
    Failed(Failure),
    Waited,
}

/// Says where a watch can start.
#[derive(Clone)]
pub struct Position {
    pub served: Served,
    pub version: Version,
}

enum State {
    Resolving(Option<Position>),
    Listing(Served),
    Watching(Position, Start),
    Waiting(Option<Position>),
    /// Discovery has just failed to find the resource.
    Missing,
    /// The watcher is asking discovery again, because the previous attempt did not find the resource.
    Rechecking,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    List,
    Resumed,
}

/// A step is the event to send to the engine, and the request to make after that.
pub type Step = (Option<Event>, Request);

pub struct Watcher {
    state: State,
    /// If several inputs split a resource by namespace and the resource is cluster-scoped, the first input takes all
    /// its objects.
    is_first: bool,
    failures: Retry,
    refusals: Retry,
    /// A list is costly, so the back-off grows longer when lists keep being wasted by a watch that fails right after
    /// them.
    wasted_lists: Retry,
}

impl Watcher {
    /// The watcher's first request must be [`Request::Resolve`]. `seed` determines the jitter of its back-offs.
    pub fn new(is_first: bool, longest_wait_when_forbidden: Duration, seed: u64) -> Self {
        let retry = |longest| Retry::seeded(SHORTEST_WAIT, longest, seed);
        Self {
            state: State::Resolving(None),
            is_first,
            failures: retry(LONGEST_WAIT),
            refusals: retry(longest_wait_when_forbidden),
            wasted_lists: retry(Duration::from_secs(60)),
        }
    }

    pub fn step(&mut self, response: Response) -> Step {
        let (state, step) = match (std::mem::replace(&mut self.state, State::Missing), response) {
            (State::Waiting(resume), Response::Waited) => (State::Resolving(resume), (None, Request::Resolve)),
            (State::Missing, Response::Waited) => (State::Rechecking, (Some(Event::Listing), Request::Resolve)),

            (State::Resolving(resume), Response::Resolved(served)) => self.begin(served, resume),
            (State::Rechecking, Response::Resolved(served)) => self.begin(served, None),
            // The resource must be missing twice in a row before it is reported, because the report deletes keys.
            (State::Rechecking, Response::Failed(Failure::NotServed(_))) => self.miss(Some(Event::NotServed)),
            (_, Response::Failed(Failure::NotServed(_))) => self.miss(None),

            (State::Listing(served), Response::Listed(version)) => {
                let position = Position { served, version };
                (State::Watching(position.clone(), Start::List), (None, Request::Watch(position)))
            }
            (State::Watching(position, start), Response::WatchEnded { version, lasted, failure }) => {
                self.watch_ended(position, version, start, lasted, failure)
            }

            (State::Watching(position, start), Response::Failed(failure)) => {
                self.fail(can_resume_after_refusal(&failure).then_some(position), start, failure)
            }
            (State::Resolving(resume), Response::Failed(failure)) => {
                self.fail(resume.filter(|_| can_resume_after_refusal(&failure)), Start::Resumed, failure)
            }
            (_, Response::Failed(failure)) => self.fail(None, Start::Resumed, failure),

            // The engine wants a new list. Listing again is also safe after a response that does not fit the request.
            _ => (State::Resolving(None), (Some(Event::Paused), Request::Resolve)),
        };
        self.state = state;
        step
    }

    fn begin(&self, served: Served, resume: Option<Position>) -> (State, Step) {
        if !served.follows_namespaces() && !self.is_first {
            return (State::Waiting(None), (Some(Event::Idle), Request::Wait(IDLE_PERIOD)));
        }
        match resume.filter(|position| position.served == served) {
            Some(position) => (State::Watching(position.clone(), Start::Resumed), (None, Request::Resume(position))),
            None => (State::Listing(served.clone()), (Some(Event::Listing), Request::List(served))),
        }
    }

    fn miss(&mut self, event: Option<Event>) -> (State, Step) {
        self.failures.reset();
        (State::Missing, (event, Request::Wait(DISCOVERY_PERIOD)))
    }

    fn watch_ended(
        &mut self,
        from: Position,
        version: Version,
        start: Start,
        lasted: Duration,
        failure: Option<Failure>,
    ) -> (State, Step) {
        if lasted >= HEALTHY_WATCH {
            [&mut self.failures, &mut self.refusals, &mut self.wasted_lists].into_iter().for_each(Retry::reset);
        }
        // During a burst, a busy API server ends watches that fall behind. A back-off would put such a watch further
        // behind, so a watch that made progress resumes at once.
        let got_further = version != from.version;
        let at = Position { version, ..from };
        match failure {
            Some(failure) => self.fail(can_resume_after_break(&failure).then_some(at), start, failure),
            None if lasted >= HEALTHY_WATCH || got_further => {
                (State::Resolving(Some(at)), (Some(Event::Paused), Request::Resolve))
            }
            None => (State::Waiting(Some(at)), (Some(Event::Paused), Request::Wait(self.failures.next()))),
        }
    }

    fn fail(&mut self, resume: Option<Position>, start: Start, failure: Failure) -> (State, Step) {
        let retry = match failure {
            Failure::Forbidden { .. } => &mut self.refusals,
            _ if start == Start::List && resume.is_none() => &mut self.wasted_lists,
            _ => &mut self.failures,
        };
        let retry_after = if let Failure::Status { retry_after, .. } = failure { retry_after } else { None };
        let wait = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER) + retry.next();
        (State::Waiting(resume), (Some(Event::Failed(failure)), Request::Wait(wait)))
    }
}

/// Returns whether a watch can still resume after a request has failed. It cannot if the server was unreachable,
/// because the server may have been restored and then have passed the watch's version.
fn can_resume_after_refusal(failure: &Failure) -> bool {
    matches!(failure, Failure::Forbidden { .. } | Failure::Status { code: 429, .. })
}

fn can_resume_after_break(failure: &Failure) -> bool {
    matches!(failure, Failure::Unreachable { .. } | Failure::Status { code: 429 | 500 | 503, .. })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::tests::served_pods;

    #[test]
    fn a_watch_that_ends_early_goes_on_at_once_only_if_it_got_further() {
        let mut watcher = Watcher::new(true, LONGEST_WAIT, 0);
        watcher.step(Response::Resolved(served_pods()));
        watcher.step(Response::Listed(Version::Number(1)));
        let ended_at =
            |version| Response::WatchEnded { version: Version::Number(version), lasted: Duration::ZERO, failure: None };
        for version in 2..10 {
            assert!(matches!(watcher.step(ended_at(version)).1, Request::Resolve));
            let Request::Resume(position) = watcher.step(Response::Resolved(served_pods())).1 else {
                panic!("it lists")
            };
            assert_eq!(position.version, Version::Number(version));
        }
        assert!(matches!(watcher.step(ended_at(9)).1, Request::Wait(_)));
    }
}
