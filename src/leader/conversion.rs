//! Converts a prefix that one reflector owned alone into a shared prefix, by writing a key claim for each of its keys.

use std::collections::HashSet;

use super::error::Error;
use super::fence::{Leadership, Operation};
use crate::etcd;
use crate::keyspace::split_owner_record;
use crate::reflector::Reflector;

/// Writes a key claim in `folder` for each key under the prefix, because the reflector has owned them all so far.
///
/// A stray key is claimed too, and is deleted later like any other stray key. The old owner records stay until the
/// exclusive claim is deleted, so it is safe to interrupt the conversion and run it again.
pub async fn claim_for_every_key(leadership: &Leadership, reflector: &Reflector, folder: &str) -> Result<(), Error> {
    let storage = &reflector.storage;
    let old_folder = storage.cluster_prefix.owners(&reflector.name);
    let mut claims = Vec::new();
    let mut recorded = HashSet::new();
    for kv in leadership.connection.read_all(&old_folder).await?.0 {
        if let Some((key, id)) = kv.key_str().ok().and_then(|record| split_owner_record(&record[old_folder.len()..])) {
            claims.push(storage.owner_record(key.as_bytes(), id));
            recorded.insert(key.to_owned());
        }
    }
    let mut pages = leadership.connection.pages(&storage.prefix, 0);
    while let Some(page) = pages.next().await? {
        for key in page.iter().filter_map(|kv| Some(&kv.key_str().ok()?[storage.prefix.len()..])) {
            if !recorded.contains(key) && key.split('/').all(|part| !part.is_empty()) {
                let id = storage.layout.object_ids(key).pop().unwrap_or_default();
                claims.push(storage.owner_record(key.as_bytes(), &id));
            }
        }
    }
    let mut rest = &claims[..];
    let mut batch_size = 128;
    while !rest.is_empty() {
        let (batch, remaining) = rest.split_at(batch_size.min(rest.len()));
        let puts = batch.iter().map(|claim| Operation::Put([folder, claim].concat().into(), Vec::new()));
        match leadership.write(puts).await {
            Err(Error::Etcd(etcd::Error::TooManyOperations)) if batch_size > 1 => batch_size /= 2,
            outcome => rest = outcome.map(|_| remaining)?,
        }
    }
    Ok(())
}
