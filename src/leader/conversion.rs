//! Turns the keys of a prefix that a reflector had to itself into bids, when it begins to share it.

use std::collections::HashSet;

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::etcd;
use crate::keyspace::split_owner_record;
use crate::reflector::Reflector;

/// Every key is its own, so each gets a bid, and a stray one is deleted later like any other. The old
/// records stay until the old claim goes, so this can be cut short and done again.
pub async fn claim_for_every_key(leadership: &Leadership, reflector: &Reflector, folder: &str) -> Result<(), Error> {
    let (old_folder, mut claims, mut recorded) =
        (reflector.storage.cluster_prefix.owners(&reflector.name), Vec::new(), HashSet::new());
    for kv in leadership.connection.read_all(&old_folder).await?.0 {
        if let Some((key, id)) = kv.key_str().ok().and_then(|record| split_owner_record(&record[old_folder.len()..])) {
            claims.push(reflector.storage.owner_record(key.as_bytes(), id));
            recorded.insert(key.to_owned());
        }
    }
    let mut pages = leadership.connection.pages(&reflector.storage.prefix, 0);
    while let Some(page) = pages.next().await? {
        for key in page.iter().filter_map(|kv| Some(&kv.key_str().ok()?[reflector.storage.prefix.len()..])) {
            if !recorded.contains(key) && key.split('/').all(|part| !part.is_empty()) {
                claims.push(
                    reflector.storage.owner_record(
                        key.as_bytes(),
                        &reflector.storage.layout.object_ids(key).pop().unwrap_or_default(),
                    ),
                );
            }
        }
    }
    let (mut rest, mut batch) = (&claims[..], 128);
    while !rest.is_empty() {
        let (now, later) = rest.split_at(batch.min(rest.len()));
        match leadership
            .write(now.iter().map(|claim| Operation::Put([folder, claim].concat().into(), Vec::new())))
            .await
        {
            Err(Error::Etcd(etcd::Error::TooManyOperations)) if batch > 1 => batch /= 2,
            outcome => rest = outcome.map(|_| later)?,
        }
    }
    Ok(())
}
