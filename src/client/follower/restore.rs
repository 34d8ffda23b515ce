//! Fills a mirror from a saved state.
//!
//! That state has the mirror's revision and markers too. To the follower, a restart is therefore a long disconnect: it
//! resumes on the same store, and trusts another only after ksr has vouched for it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::markers::time_of;
use super::mirror::Mirror;
use crate::etcd::{KeyRange, Record, Route};
use crate::messages::saved::{KeyValue, State};

/// This says how old the state from a file is.
#[derive(Clone, Copy, Default)]
pub struct Restored {
    pub last_current: Option<SystemTime>,
    pub current_until: Option<SystemTime>,
}

/// A saved state fits a mirror only if both have the same result here.
pub fn describe_scope(mirror: &Mirror) -> Vec<String> {
    let key_ranges = mirror.scopes.iter().map(|scope| match &scope.key_range {
        KeyRange::Key(key) => key.clone(),
        KeyRange::Prefix(prefix) => format!("{prefix}*"),
    });
    let mut scope = Vec::from_iter(key_ranges.chain(mirror.writers.iter().map(|each| format!("{}*", each.status))));
    scope.sort();
    scope
}

pub fn restore(state: State, mirror: &mut Mirror) -> Restored {
    let records = BTreeMap::from_iter(state.keys.into_iter().map(|saved| (saved.key.clone(), from_saved(saved))));
    mirror.read_from(&records, mirror.key_ranges.iter().cloned().collect());
    mirror.markers.apply(state.markers.into_iter().map(from_saved));
    mirror.revision = state.revision;
    mirror.route = if state.via_proxy { Route::Proxy } else { Route::Direct };
    Restored {
        // The clock may have been set back since the save.
        last_current: time_of(state.last_current_unix_ms).map(|time| time.min(SystemTime::now())),
        current_until: time_of(state.current_until_unix_ms),
    }
}

pub fn to_saved(record: &Record) -> Option<KeyValue> {
    let value = record.value.clone()?;
    Some(KeyValue { key: record.key.clone(), value, mod_revision: record.revision, lease: record.lease })
}

fn from_saved(saved: KeyValue) -> Record {
    Record { key: saved.key, value: Some(saved.value), revision: saved.mod_revision, lease: saved.lease }
}
