//! Writes the `behind` markers, which show readers which reflectors have a backlog of changes.
//!
//! These writes bypass the write queue, because they report on the delay in that queue.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::SystemTime;

use tokio::sync::watch;
use tokio::time::Instant;

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::config::Encoding;
use crate::etcd;
use crate::messages::v1::Behind;
use crate::status::{ReflectorStatus, Status};
use crate::text::unix_millis;

pub async fn keep_lag_markers(
    leadership: &Leadership,
    encoding: Encoding,
    mut statuses: watch::Receiver<(Status, Instant)>,
) -> Result<Infallible, Error> {
    // A lease can outlive a term, and so can the markers that are attached to it. The first pass therefore puts or
    // deletes every marker.
    let mut marked = HashSet::new();
    let mut is_first = true;
    statuses.mark_unchanged();
    while statuses.changed().await.is_ok() {
        let markers: Vec<_> = {
            let reflectors = &statuses.borrow_and_update().0.reflectors;
            let marker = |each: &ReflectorStatus| {
                let freshness = each.freshness.as_ref()?;
                Some((each.cluster_prefix.behind(&freshness.folder), freshness.lag, each.summary.behind))
            };
            reflectors.iter().filter_map(marker).collect()
        };
        for (key, waited, is_behind) in markers {
            if is_behind == marked.contains(&key) && !is_first {
                continue;
            }
            let operation = if is_behind {
                let marker = Behind { since_unix_ms: unix_millis(SystemTime::now() - waited) };
                Operation::PutLeased(key.clone().into(), encoding.encode(&marker).unwrap_or_default())
            } else {
                Operation::Delete(key.clone().into())
            };
            match leadership.write([operation]).await {
                // A denied write is ignored, because the objects' keys do not depend on the marker.
                Ok(_) | Err(Error::Etcd(etcd::Error::Denied)) => {}
                Err(error) => return Err(error),
            }
            _ = if is_behind { marked.insert(key) } else { marked.remove(&key) };
        }
        is_first = false;
    }
    std::future::pending().await
}
