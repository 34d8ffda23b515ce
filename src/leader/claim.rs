//! Makes sure that a custom prefix has one owner, or several owners that all agree to share it.
//!
//! Each reflector writes its claim and then looks for other claims. So if two reflectors start at the same time, at
//! least one sees the other. The earlier claim wins.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::claim_search::{PrefixClaim, overlapping};
use super::conversion::claim_for_every_key;
use super::election::any_change;
use super::error::Error;
use super::fence::{KeyRevision, Leadership, Operation};
use crate::etcd::{self, Connection};
use crate::keyspace::{marker, overlap};
use crate::reflector::{PrefixKind, Reflector, Storage};
use crate::retry::Retry;

/// States whether a reflector may write under its prefix.
#[derive(Clone, Default, PartialEq)]
pub enum PrefixAccess {
    #[default]
    Unknown,
    /// If there is a claim, each write must check that the claim's key is still at this revision.
    Granted(Option<KeyRevision>),
    Refused(String),
}

/// Claims a prefix on behalf of one custom reflector.
pub struct Claimant {
    reflector: Rc<Reflector>,
    adopt: bool,
    /// This is the revision that the claim had when the reflector was last confirmed as the prefix's owner.
    owned_at: Cell<Option<i64>>,
    /// This is true once the claim has been refused because of a running owner. If that owner disappears later, it may
    /// only be restarting, so the prefix stays refused.
    has_seen_live_owner: Cell<bool>,
}

enum Assessment {
    /// The reflector may take the prefix, after it has removed these claims, whose owners are gone.
    Free(Vec<PrefixClaim>),
    Refused(String),
}

impl Claimant {
    /// Returns `None` for a reflector whose prefix needs no claim.
    pub fn of(reflector: &Rc<Reflector>) -> Option<Self> {
        let PrefixKind::Custom { adopt } = reflector.storage.prefix_kind else { return None };
        Some(Self { reflector: reflector.clone(), adopt, owned_at: None.into(), has_seen_live_owner: false.into() })
    }

    /// Returns the reason why the reflector cannot safely use the prefix, if there is one. This method writes nothing.
    pub async fn refusal(&self, connection: &Connection) -> Result<Option<String>, etcd::Error> {
        let claimed_at = self.own_claim(connection).await?;
        if let Assessment::Refused(why) = self.assess(connection, claimed_at).await? {
            return Ok(Some(why));
        }
        let Storage { prefix, cluster_prefix, .. } = &self.reflector.storage;
        for other in overlapping(connection, cluster_prefix, prefix).await? {
            if other.cluster_prefix != *cluster_prefix
                && !self.shares_prefix_with(&other)
                && other.has_live_owner(connection).await?
            {
                return Ok(Some(format!(
                    "{} has claimed {} later, and does not give way; move it, or upgrade it and let its etcd role read {}",
                    describe(&other),
                    other.prefix,
                    cluster_prefix.siblings()
                )));
            }
        }
        Ok(None)
    }

    /// Claims the prefix, and tries again whenever the claim is refused or its key is changed.
    pub async fn keep(&self, leadership: &Leadership, notify: impl AsyncFn(PrefixAccess)) -> Result<Infallible, Error> {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(20));
        loop {
            let access = match self.claim(leadership).await {
                Err(Error::Etcd(error @ etcd::Error::Denied)) => {
                    PrefixAccess::Refused(format!("claiming {}: {error}", self.reflector.storage.prefix))
                }
                outcome => outcome?,
            };
            notify(access.clone()).await;
            if let PrefixAccess::Granted(Some(KeyRevision { key, .. })) = access {
                self.wait_until_claim_changes(&leadership.connection, key).await?;
                notify(PrefixAccess::Unknown).await;
            }
            sleep(retry.next()).await;
        }
    }

    async fn claim(&self, leadership: &Leadership) -> Result<PrefixAccess, Error> {
        let connection = &leadership.connection;
        let mut claimed_at = self.own_claim(connection).await?;
        while claimed_at.is_none() || claimed_at != self.owned_at.get() {
            let abandoned = match self.assess(connection, claimed_at).await? {
                Assessment::Free(abandoned) => abandoned,
                Assessment::Refused(why) => {
                    self.owned_at.set(None);
                    if claimed_at.is_some() {
                        // Withdraw the refused claim, or `ksr purge` would trust it and delete the real owner's keys.
                        let markers = self.reflector.storage.cluster_prefix.status(&self.reflector.name);
                        leadership.write([Operation::DeletePrefix(markers.into())]).await?;
                    }
                    return Ok(PrefixAccess::Refused(why));
                }
            };
            for claim in abandoned {
                let owner = describe(&claim);
                tracing::warn!(prefix = claim.prefix, owner, "taking a prefix from an owner that is gone");
                let markers = claim.cluster_prefix.status(&claim.reflector);
                let folders = [markers].into_iter().chain(claim.sharer.map(|sharer| sharer.folder));
                leadership.write(folders.map(|folder| Operation::DeletePrefix(folder.into()))).await?;
            }
            match claimed_at {
                Some(_) => self.owned_at.set(claimed_at),
                None => claimed_at = Some(self.write_claim(leadership).await?),
            }
        }
        Ok(PrefixAccess::Granted(claimed_at.map(|revision| KeyRevision { key: self.key(), revision })))
    }

    /// Writes the claim and returns its revision. A shared claim replaces the reflector's earlier exclusive claim.
    async fn write_claim(&self, leadership: &Leadership) -> Result<i64, Error> {
        let Reflector { name, storage: storage @ Storage { prefix, cluster_prefix, .. }, .. } = &*self.reflector;
        let sharer = storage.sharer();
        let mut operations = vec![Operation::Put(self.key().into(), prefix.clone().into())];
        let exclusive = cluster_prefix.status(name) + marker::CLAIM;
        if let Some(sharer) = sharer
            && let Some(former) = leadership.connection.get(exclusive.clone()).await?
        {
            if former.value() == prefix.as_bytes() {
                claim_for_every_key(leadership, &self.reflector, &sharer.folder).await?;
            }
            operations.push(Operation::Delete(exclusive.into()));
            operations.push(Operation::DeletePrefix(cluster_prefix.owners(name).into()));
        }
        leadership.write(operations).await
    }

    async fn assess(&self, connection: &Connection, claimed_at: Option<i64>) -> Result<Assessment, etcd::Error> {
        let Reflector { name, storage: storage @ Storage { prefix, cluster_prefix, .. }, .. } = &*self.reflector;
        let sharer = storage.sharer();
        if sharer.is_some()
            && let Some(former) = connection.get(self.key()).await?.filter(|kv| kv.value() != prefix.as_bytes())
        {
            return Ok(Assessment::Refused(format!(
                "{name} still has a share in {}; stop ksr and run `ksr purge {name} --yes` before changing its prefix",
                String::from_utf8_lossy(former.value())
            )));
        }
        let keys = connection.count(prefix).await?;
        let mut others = overlapping(connection, cluster_prefix, prefix).await?;
        // The reflector's own claim is an obstacle only if the reflector has stopped sharing the prefix, because keys
        // of the other sharers may still be there.
        let is_own = |other: &PrefixClaim| {
            (&other.cluster_prefix, &other.reflector) == (cluster_prefix, name)
                && (sharer.is_some() || other.sharer.is_none())
        };
        others.retain(|other| !is_own(other) && !self.shares_prefix_with(other));
        others.retain(|other| claimed_at.is_none_or(|ours| other.revision < ours));
        for other in &others {
            let mut taken = format!("{prefix} overlaps {}, which belongs to {}", other.prefix, describe(other));
            if sharer.is_some() || other.sharer.is_some() {
                taken += " (sharing takes `shared: true`, the same prefix and the same root on both sides)";
            }
            // Within one cluster prefix, the election has already decided who writes a prefix.
            let is_sibling =
                other.cluster_prefix == *cluster_prefix && overlap(&other.elected_prefix(), &storage.elected_prefix());
            if !is_sibling && other.has_live_owner(connection).await? {
                self.has_seen_live_owner.set(true);
                return Ok(Assessment::Refused(format!("{taken}, and that is running; choose another prefix")));
            }
            if !is_sibling && self.has_seen_live_owner.get() {
                return Ok(Assessment::Refused(format!(
                    "{taken}, and that was running a while ago; choose another prefix, or restart ksr if it is gone for good"
                )));
            }
            if !(self.adopt || claimed_at.is_some() || (is_sibling && keys == 0)) {
                return Ok(Assessment::Refused(format!(
                    "{taken}; choose another prefix. If that owner is gone for good, \
                     run `ksr purge {}` with its settings, or set `adopt: true`",
                    other.reflector
                )));
            }
        }
        let was_ours = claimed_at.or(self.owned_at.get()).is_some();
        if keys > 0 && !was_ours && !self.adopt && sharer.is_none() {
            return Ok(Assessment::Refused(format!(
                "{prefix} already holds {keys} keys that ksr has never owned; choose another prefix, \
                 or set `adopt: true` to let ksr overwrite and delete them"
            )));
        }
        Ok(Assessment::Free(others))
    }

    /// Returns true if this reflector and the owner of `other` have both agreed to share the same prefix.
    fn shares_prefix_with(&self, other: &PrefixClaim) -> bool {
        matches!((self.reflector.storage.sharer(), &other.sharer), (Some(ours), Some(theirs)) if ours.folder == theirs.folder)
    }

    /// Returns the revision at which this reflector's claim was written, or `None` if it has no claim on this prefix.
    async fn own_claim(&self, connection: &Connection) -> Result<Option<i64>, etcd::Error> {
        let record = connection.get(self.key()).await?;
        Ok(record.filter(|kv| kv.value() == self.reflector.storage.prefix.as_bytes()).map(|kv| kv.mod_revision()))
    }

    async fn wait_until_claim_changes(&self, connection: &Connection, key: String) -> Result<(), Error> {
        // The claim's revision may have been compacted, so the watch starts from the revision of a fresh read.
        loop {
            let (record, revision) = connection.get_with_revision(key.clone()).await?;
            if record.map(|kv| kv.mod_revision()) != self.owned_at.get() {
                return Ok(());
            }
            any_change(connection, std::slice::from_ref(&key), revision).await?;
        }
    }

    fn key(&self) -> String {
        let name = if self.reflector.storage.sharer().is_some() { marker::SHARED_CLAIM } else { marker::CLAIM };
        self.reflector.storage.cluster_prefix.status(&self.reflector.name) + name
    }
}

fn describe(claim: &PrefixClaim) -> String {
    format!("{} of {}", claim.reflector, claim.cluster_prefix.path())
}
