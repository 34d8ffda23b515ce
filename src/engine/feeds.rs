//! Runs a task for each input, which lists and watches it, and collects their events for the engine.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::sleep;

use super::ids::InputId;
use super::router::Router;
use crate::source::{Event, Feed, Source};

/// This many events may wait for the engine. When the queue is full, the watches wait.
const BACKLOG: usize = 128;
/// A list's objects are gathered for this long, because an engine step for each would cost more than the object does.
const GATHER_LIST: Duration = Duration::from_millis(1);

pub struct Feeds {
    relists: Vec<watch::Sender<()>>,
    tasks: JoinSet<()>,
    events: mpsc::Receiver<(InputId, Event)>,
    received: Option<(InputId, Event)>,
}

impl Feeds {
    pub fn start(source: &Rc<Source>, router: &Router) -> Self {
        let (sender, events) = mpsc::channel(BACKLOG);
        let mut feeds = Self { relists: Vec::new(), tasks: JoinSet::new(), events, received: None };
        for (tag, selection) in router.inputs.ids().zip(router.inputs.selections.clone()) {
            let (ask, relist) = watch::channel(());
            feeds.relists.push(ask);
            let converter = router.converter(tag);
            let feed = Feed { source: source.clone(), selection, converter, relist, tag, events: sender.clone() };
            feeds.tasks.spawn_local(feed.run());
        }
        feeds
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
        if let Some((_, Event::InitApply(_))) = self.received {
            sleep(GATHER_LIST).await;
        }
    }

    /// Returns the events that have arrived, each with its input.
    pub fn drain(&mut self) -> impl Iterator<Item = (InputId, Event)> {
        std::iter::from_fn(|| self.received.take().or_else(|| self.events.try_recv().ok()))
    }

    pub fn is_empty(&self) -> bool {
        self.received.is_none() && self.events.is_empty()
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
        let mut feeds = Feeds { relists: Vec::new(), tasks: JoinSet::new(), events, received: None };
        let (namespace, name) = Default::default();
        let item = Item { namespace, name, created: 0, version: Version::Number(1), object: Err(String::new()).into() };
        sender.send((InputId(0), Event::InitApply(item))).await.unwrap();
        assert_eq!(feeds.wait().now_or_never(), None);
        assert!(!feeds.is_empty());
        sender.send((InputId(1), Event::InitDone)).await.unwrap();
        feeds.wait().await;
        assert_eq!(feeds.drain().map(|(input, _)| input.0).collect::<Vec<_>>(), [0, 1]);
    }

    #[tokio::test]
    #[should_panic(expected = "a watcher broke")]
    async fn a_panic_in_a_watcher_reaches_the_engine() {
        let (_sender, events) = mpsc::channel(1);
        let mut feeds = Feeds { relists: Vec::new(), tasks: JoinSet::new(), events, received: None };
        feeds.tasks.spawn(async { panic!("a watcher broke") });
        feeds.wait().await;
    }
}
