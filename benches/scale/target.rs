//! Runs the etcd that is reflected into, and describes the keys that it should end up with.

use std::time::{Duration, Instant};

use harness::etcd_client::GetOptions;
use harness::{CONTIV, Etcd, Store};
use tokio::time::sleep;

use crate::objects::Shape;
use crate::outcome::{Outcome, text};

/// This is etcd's default limit on the operations in a transaction.
pub const FULL_TRANSACTION: usize = 128;
pub const IN_FLIGHT: usize = 8;
const POLL: Duration = Duration::from_millis(10);
const SAMPLES: usize = 16;

pub fn objects_prefix() -> String {
    format!("{CONTIV}k8s/")
}

pub struct Expected {
    /// These keys are spread over the largest prefix.
    pub samples: Vec<String>,
    /// This holds the number of keys under each prefix.
    pub counts: Vec<(String, usize)>,
}

impl Expected {
    pub fn contiv(shape: Shape) -> Self {
        let prefix = objects_prefix();
        let key = |pod| {
            let place = shape.place(pod);
            format!("{prefix}pod/{}/namespace/{}", place.name, place.namespace)
        };
        let counts = shape.kinds().map(|kind| (format!("{prefix}{}/", kind.contiv_folder), kind.count()));
        Self { samples: spread(shape.pods).map(key).collect(), counts: counts.into() }
    }
}

/// Returns a few indexes below `count`, from the last backwards.
pub fn spread(count: usize) -> impl Iterator<Item = usize> {
    (0..count).rev().step_by(count.div_ceil(SAMPLES))
}

pub struct Target {
    pub etcd: Etcd,
    pub store: Store,
}

impl Target {
    pub async fn empty() -> Self {
        let etcd = Etcd::started(&[]).await;
        Self { store: etcd.store().await, etcd }
    }

    /// Waits until etcd has every key. Counting walks etcd's index, so this first waits for the sample keys, which are
    /// cheap to read.
    pub async fn filled(&self, expected: &Expected) -> Outcome<()> {
        let started = Instant::now();
        for key in &expected.samples {
            while self.count(key, GetOptions::new()).await? == 0 {
                sleep(POLL.max(started.elapsed() / 200)).await;
            }
        }
        for (prefix, count) in &expected.counts {
            let mut asked = Instant::now();
            while self.count(prefix, GetOptions::new().with_prefix()).await? < *count {
                sleep(POLL.max(asked.elapsed())).await;
                asked = Instant::now();
            }
        }
        Ok(())
    }

    pub async fn verify(&self, expected: &Expected) -> Outcome<()> {
        for (prefix, count) in &expected.counts {
            let found = self.count(prefix, GetOptions::new().with_prefix()).await?;
            if found != *count {
                return Err(format!("{prefix} has {found} keys, not {count}"));
            }
        }
        Ok(())
    }

    async fn count(&self, key: &str, options: GetOptions) -> Outcome<usize> {
        let reply = self.store.0.kv_client().get(key, Some(options.with_count_only().with_serializable())).await;
        reply.map(|reply| reply.count() as usize).map_err(text)
    }
}
