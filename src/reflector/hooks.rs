//! Lets a schema add to what the leader writes, so that the engine needs to know nothing of that schema.

use futures_util::future::LocalBoxFuture;

use crate::etcd::{Connection, Error, KeyRange};
use crate::status::Status;

#[derive(Clone, Copy, Default)]
pub struct Hooks {
    pub before_delete: Option<BeforeDelete>,
    pub report: Option<StatusReport>,
}

/// Finds keys outside the reflector's prefix that must be deleted before some of the reflector's own keys are.
#[derive(Clone, Copy)]
pub struct BeforeDelete {
    /// Every key that `find` returns is under this prefix, so the etcd role needs access to the prefix.
    pub prefix: &'static str,
    pub find: for<'a> fn(&'a Connection, &'a [DeletedKey]) -> FoundKeys<'a>,
}

pub type FoundKeys<'a> = LocalBoxFuture<'a, Result<Vec<KeyRange>, Error>>;

pub struct DeletedKey {
    /// This is the whole key, with the reflector's prefix.
    pub key: String,
    /// This is false for a stray key, which was found in etcd and which no object was seen to produce.
    pub had_object: bool,
}

/// Describes a key that the leader keeps up to date from its status. The key has no lease, so it outlives the leader.
#[derive(Clone, Copy)]
pub struct StatusReport {
    pub key: &'static str,
    pub value: fn(&Status) -> Vec<u8>,
}
