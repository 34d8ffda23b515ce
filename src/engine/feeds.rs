//! Runs a task for each input, which lists and watches it, and collects their events for the engine.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::sleep;

use super::ids::InputId;
use super::router::Router;
use crate::source::{Busy, BusyClock, Event, Feed, Source};

/// This many events may wait for the engine. When the queue is full, the watches wait.
const BACKLOG: usize = 128;
/// A list's objects are gathered for this long, because an engine step for each would cost more than the object does.
const GATHER_LIST: Duration = Duration::from_millis(1);

pub struct Feeds {
    relists: Vec<watch::Sender<()>>,
    clocks: Vec<Rc<BusyClock>>,
    tasks: JoinSet<()>,
    events: mpsc::Receiver<(InputId, Event, Busy)>,
    received: Option<(InputId, Event, Busy)>,
}

impl Feeds {
    pub fn start(source: &Rc<Source>, router: &Router) -> Self {
        let (sender, events) = mpsc::channel(BACKLOG);
        let mut feeds = Self::without_tasks(events);
        for (tag, selection) in router.inputs.ids().zip(router.inputs.selections.clone()) {
            let (ask, relist) = watch::channel(());
            feeds.relists.push(ask);
            let converter = router.converter(tag);
            let clock = Rc::<BusyClock>::default();
            feeds.clocks.push(clock.clone());
            let feed =
                Feed { source: source.clone(), selection, converter, relist, tag, events: sender.clone(), clock };
            feeds.tasks.spawn_local(feed.run());
        }
        feeds
    }

    fn without_tasks(events: mpsc::Receiver<(InputId, Event, Busy)>) -> Self {
        Self { relists: Vec::new(), clocks: Vec::new(), tasks: JoinSet::new(), events, received: None }
    }

    /// Waits until there may be events to drain. It is safe to cancel.
    pub async fn wait(&mut self) {
        if self.received.is_none() {
            tokio::select! {
                Some(event) = self.events.recv() => self.received = Some(event),
                Some(ended) = self.tasks.join_next() => pass_on_panic(ended),
                else => std::future::pending().await,
            }
        }
        if let Some((_, Event::InitApply(_), _)) = self.received {
            sleep(GATHER_LIST).await;
        }
    }

    /// Returns the events that have arrived, each with its input.
    pub fn drain(&mut self) -> impl Iterator<Item = (InputId, Event)> {
        let events = std::iter::from_fn(|| self.received.take().or_else(|| self.events.try_recv().ok()));
        events.map(|(input, event, _)| (input, event))
    }

    /// Returns the number of events that can be drained.
    pub fn queued(&self) -> usize {
        usize::from(self.received.is_some()) + self.events.len()
    }

    /// Returns each input that has changes which the engine has not handled, with the longest that one may have waited.
    pub fn backlogs(&self) -> Vec<(InputId, Duration)> {
        self.clocks.iter().enumerate().filter_map(|(input, clock)| Some((InputId(input), clock.elapsed()?))).collect()
    }

    pub fn relist(&self, input: InputId) {
        self.relists[input].send_replace(());
    }

    pub fn stop(&mut self) {
        self.tasks.abort_all();
    }
}

/// tokio catches a task's panic, and ksr would then look healthy with that task dead. So the panic is raised again.
pub fn pass_on_panic(ended: Result<(), JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::source::{Item, Version};

    #[tokio::test]
    async fn a_wait_that_is_cancelled_in_a_list_loses_no_event() {
        let (sender, events) = mpsc::channel(2);
        let mut feeds = Feeds::without_tasks(events);
        let (namespace, name) = Default::default();
        let item = Item { namespace, name, created: 0, version: Version::Number(1), object: Err(String::new()).into() };
        sender.send((InputId(0), Event::InitApply(item), BusyClock::default().hold())).await.unwrap();
        assert_eq!(feeds.wait().now_or_never(), None);
        assert_eq!(feeds.queued(), 1);
        sender.send((InputId(1), Event::InitDone, BusyClock::default().hold())).await.unwrap();
        feeds.wait().await;
        assert_eq!(feeds.drain().map(|(input, _)| input.0).collect::<Vec<_>>(), [0, 1]);
    }

    #[tokio::test]
    #[should_panic(expected = "a watcher broke")]
    async fn a_panic_in_a_watcher_reaches_the_engine() {
        let (_sender, events) = mpsc::channel(1);
        let mut feeds = Feeds::without_tasks(events);
        feeds.tasks.spawn(async { panic!("a watcher broke") });
        feeds.wait().await;
    }
}
