//! Prints the objects' keys as etcd reports them.

use std::convert::Infallible;

use harness::etcd_client::{Event, EventType, WatchOptions, WatchStream};
use harness::{Store, V1};

/// The demo hides ksr's bookkeeping keys, which would drown out the objects.
const HIDDEN: [&str; 4] = ["election/", "progress/", "reports/", "status/"];

pub struct Changes(WatchStream);

impl Changes {
    pub async fn watch(store: &Store) -> Self {
        let everything = WatchOptions::new().with_prefix().with_start_revision(1);
        Self(store.0.watch_client().watch(V1, Some(everything)).await.unwrap())
    }

    pub async fn show_keys_so_far(&mut self, store: &Store) {
        let mut left = store.all(V1).await.into_keys().filter(|key| is_object(key)).count();
        while left > 0 {
            for (line, _) in self.next().await {
                println!("{line}");
                left = left.saturating_sub(1);
            }
        }
    }

    pub async fn show_for_ever(&mut self) -> Infallible {
        loop {
            for (line, value) in self.next().await {
                println!("{line}");
                if !value.is_empty() {
                    println!("           {value}");
                }
            }
        }
    }

    async fn next(&mut self) -> Vec<(String, String)> {
        let Ok(Some(reply)) = self.0.message().await else {
            // Ctrl-C reaches etcd too, and the watch may end before the demo receives the signal.
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            panic!("etcd has stopped");
        };
        reply.events().iter().filter_map(describe).collect()
    }
}

fn is_object(key: &str) -> bool {
    !HIDDEN.iter().any(|folder| key[V1.len()..].starts_with(folder))
}

/// Returns a line that describes the key, and the key's value.
fn describe(event: &Event) -> Option<(String, String)> {
    let kv = event.kv()?;
    let key = kv.key_str().ok().filter(|key| is_object(key))?;
    let verb = match event.event_type() {
        EventType::Delete => "deleted",
        EventType::Put if kv.version() == 1 => "added",
        EventType::Put => "changed",
    };
    Some((format!("  {verb:<8} {key}"), String::from_utf8_lossy(kv.value()).into_owned()))
}
