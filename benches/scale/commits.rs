//! Watches the target etcd, and records when each write of an object is committed.

use std::collections::HashMap;
use std::time::Instant;

use harness::etcd_client::WatchOptions;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::changes::Change;
use crate::outcome::{Outcome, text};
use crate::serial::serial_in;
use crate::target::{Target, objects_prefix};

#[derive(Default)]
struct Seen {
    serials: HashMap<u64, Instant>,
    writes: usize,
    last_write: Option<Instant>,
}

pub struct Commits {
    seen: watch::Receiver<Seen>,
    task: JoinHandle<()>,
}

impl Commits {
    pub async fn watch(target: &Target) -> Outcome<Self> {
        let mut client = target.store.0.watch_client().max_decoding_message_size(usize::MAX);
        let options = WatchOptions::new().with_prefix();
        let mut stream = client.watch(objects_prefix(), Some(options)).await.map_err(text)?;
        // The first reply says that the watch is in place.
        stream.message().await.map_err(text)?;
        let (sender, seen) = watch::channel(Seen::default());
        let task = tokio::spawn(async move {
            while let Ok(Some(reply)) = stream.message().await {
                let now = Instant::now();
                if reply.canceled() {
                    return;
                }
                sender.send_modify(|seen| {
                    for event in reply.events() {
                        seen.writes += 1;
                        seen.last_write = Some(now);
                        if let Some(serial) = event.kv().and_then(|kv| serial_in(kv.value())) {
                            seen.serials.entry(serial).or_insert(now);
                        }
                    }
                });
            }
        });
        Ok(Self { seen, task })
    }

    pub async fn of(&self, change: &Change) -> Outcome<Instant> {
        let mut seen = self.seen.clone();
        let seen = seen.wait_for(|seen| seen.serials.contains_key(&change.serial)).await;
        seen.map(|seen| seen.serials[&change.serial]).map_err(|_| "the watch of etcd ended".to_owned())
    }

    pub fn writes(&self) -> Outcome<usize> {
        if self.task.is_finished() { Err("the watch of etcd ended".to_owned()) } else { Ok(self.seen.borrow().writes) }
    }

    pub fn last_write(&self) -> Option<Instant> {
        self.seen.borrow().last_write
    }
}

impl Drop for Commits {
    fn drop(&mut self) {
        self.task.abort();
    }
}
