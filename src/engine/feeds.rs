//! The watches, each shared by all the reflectors that want the same objects.

use std::rc::Rc;

use tokio::sync::{Notify, mpsc};
use tokio::task::{JoinError, JoinSet};

use super::{Journal, Reflection};
use crate::reflector::Reflector;
use crate::source::{Api, Event, Scope, Target, Watcher};

/// Decoded objects that may wait for the engine. Beyond it, the watches wait instead.
const BACKLOG: usize = 256;

pub struct Feeds {
    feeds: Vec<Feed>,
    tasks: JoinSet<()>,
    events: mpsc::Receiver<(usize, Event)>,
    received: Vec<(usize, Event)>,
}

struct Feed {
    target: Target,
    scope: Scope,
    /// Which of its readers' scopes it is.
    part: usize,
    readers: Vec<usize>,
    relist: Rc<Notify>,
}

impl Feeds {
    pub fn start(api: &Rc<Api>, reflectors: &[Reflector]) -> Self {
        let (sender, events) = mpsc::channel(BACKLOG);
        let (mut feeds, mut tasks) = (Vec::<Feed>::new(), JoinSet::new());
        for (reader, Reflector { target, scopes, .. }) in reflectors.iter().enumerate() {
            for (part, scope) in scopes.iter().enumerate() {
                match feeds.iter_mut().find(|feed| (&feed.target, &feed.scope, feed.part) == (target, scope, part)) {
                    Some(feed) => feed.readers.push(reader),
                    None => {
                        let (target, scope) = (target.clone(), scope.clone());
                        feeds.push(Feed { target, scope, part, readers: vec![reader], relist: Rc::default() });
                    }
                }
            }
        }
        for (tag, feed) in feeds.iter().enumerate() {
            let (target, scope, relist) = (feed.target.clone(), feed.scope.clone(), feed.relist.clone());
            let (api, events) = (api.clone(), sender.clone());
            tasks.spawn_local(Watcher { api, target, scope, is_first: feed.part == 0, relist, tag, events }.run());
        }
        Self { feeds, tasks, events, received: Vec::new() }
    }

    /// Until there is something to deliver. Safe to cancel.
    pub async fn wait(&mut self) {
        tokio::select! {
            Some(event) = self.events.recv() => self.received.push(event),
            Some(ended) = self.tasks.join_next() => pass_on_panic(ended),
            else => std::future::pending().await,
        }
    }

    pub fn deliver(&mut self, reflections: &mut [Reflection], journal: &mut Journal) {
        for (tag, event) in self.received.drain(..).chain(std::iter::from_fn(|| self.events.try_recv().ok())) {
            let feed = &self.feeds[tag];
            for reader in &feed.readers {
                reflections[*reader].take_in(feed.part, &event, journal);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn relist(&self, reader: usize, part: usize) {
        let feeds = self.feeds.iter().filter(|feed| feed.part == part && feed.readers.contains(&reader));
        feeds.for_each(|feed| feed.relist.notify_waiters());
    }

    pub fn relist_all(&self) {
        self.feeds.iter().for_each(|feed| feed.relist.notify_waiters());
    }

    pub fn stop(&mut self) {
        self.tasks.abort_all();
    }
}

/// tokio would keep a task's panic to itself, and ksr would go on looking healthy without it.
pub fn pass_on_panic(ended: Result<(), JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    #[should_panic(expected = "a watcher broke")]
    async fn a_panic_in_a_watcher_reaches_the_engine() {
        let (_sender, events) = mpsc::channel(1);
        let mut feeds = Feeds { feeds: Vec::new(), tasks: JoinSet::new(), events, received: Vec::new() };
        feeds.tasks.spawn(async { panic!("a watcher broke") });
        feeds.wait().await;
    }
}
