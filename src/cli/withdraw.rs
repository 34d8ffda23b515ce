//! Removes one reflector's keys and key claims from a shared prefix, for `ksr purge`. It follows the rules that the
//! reflector itself would follow if all its objects were deleted.

use std::collections::BTreeSet;

use crate::etcd::{Condition, Connection, Error, KeyRange};
use crate::keyspace::{owner_record, split_owner_record};
use crate::sharing::Sharer;

/// etcd limits the size of a transaction, and each key takes up to two conditions and up to two deletes.
const KEYS_PER_TRANSACTION: usize = 60;

/// A `KeyWithdrawal` holds the conditions and the deletes that give up one key.
pub struct KeyWithdrawal {
    conditions: Vec<Condition>,
    key_ranges: Vec<KeyRange>,
    /// This is true if no other sharer owns the key or takes it over.
    pub deletes_key: bool,
}

pub async fn plan(connection: &Connection, sharer: &Sharer) -> Result<Vec<KeyWithdrawal>, Error> {
    let (all, _) = connection.read_all(&sharer.folder).await?;
    let records: BTreeSet<&[u8]> = all.iter().map(|kv| &kv.key()[sharer.folder.len()..]).collect();
    let claims = records.iter().filter_map(|record| Some((split_owner_record(str::from_utf8(record).ok()?)?, *record)));
    let mut own: Vec<_> = claims.filter(|((_, owner), _)| owner.starts_with(&sharer.signature)).collect();
    own.dedup_by_key(|((key, _), _)| *key);

    let mut steps = Vec::new();
    for ((key, _), record) in own {
        let start = owner_record(key, "");
        let claims =
            records.range(start.as_bytes()..).copied().take_while(|record| record.starts_with(start.as_bytes()));
        let mut key_ranges = vec![KeyRange::Prefix(format!("{}{}", sharer.folder, sharer.own_claims(key)))];
        let successor = sharer.rival(key, claims).filter(|rival| rival.is_successor(|record| records.contains(record)));
        let deletes_key = successor.is_none();
        let conditions = match successor {
            Some(successor) => sharer.has_successor(successor),
            None => vec![sharer.is_not_outranked(key), sharer.has_record(record)],
        };
        key_ranges.extend(deletes_key.then(|| KeyRange::Key(format!("{}{key}", sharer.prefix))));
        steps.push(KeyWithdrawal { conditions, key_ranges, deletes_key });
    }
    Ok(steps)
}

/// Withdraws all of the sharer's key claims. Returns false if the condition `is_stopped` no longer holds.
pub async fn withdraw(connection: &Connection, sharer: &Sharer, is_stopped: &Condition) -> Result<bool, Error> {
    let mut batch = KEYS_PER_TRANSACTION;
    // Another sharer's write can make a transaction fail. The next plan then includes that transaction's keys again.
    while connection.delete_if(std::slice::from_ref(is_stopped), &[]).await? {
        let steps = plan(connection, sharer).await?;
        if steps.is_empty() {
            return Ok(true);
        }
        for steps in steps.chunks(batch) {
            let conditions: Vec<_> =
                steps.iter().flat_map(|step| &step.conditions).chain([is_stopped]).cloned().collect();
            let key_ranges: Vec<_> = steps.iter().flat_map(|step| &step.key_ranges).cloned().collect();
            match connection.delete_if(&conditions, &key_ranges).await {
                Err(Error::TooManyOperations) if steps.len() > 1 => batch = steps.len() / 2,
                outcome => _ = outcome?,
            }
        }
    }
    Ok(false)
}
