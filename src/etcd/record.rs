//! Defines a key as it was read, or a change to a key.

use etcd_client::{KeyValue, WatchResponse};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub key: Vec<u8>,
    /// The value is `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
    pub revision: i64,
    /// This is 0 for a key without a lease.
    pub lease: i64,
}

impl Record {
    /// Returns the changes that a watcher reports, without a copy of their keys and values.
    pub(super) fn of_events(reply: WatchResponse) -> impl Iterator<Item = Self> {
        reply.0.events.into_iter().filter_map(|event| Some(KeyValue(event.kv?).into()))
    }
}

impl From<KeyValue> for Record {
    fn from(kv: KeyValue) -> Self {
        let revision = kv.mod_revision();
        let lease = kv.lease();
        // A delete event has version 0.
        let exists = kv.version() > 0;
        let (key, value) = kv.into_key_value();
        Self { key, value: exists.then_some(value), revision, lease }
    }
}
