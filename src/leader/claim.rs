//! Gives a custom prefix one owner. Each reflector writes its claim and then looks for others, so of
//! two that start at once, at least one sees the other. The earlier claim wins.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::claim_search::{Claim, overlapping};
use super::election::any_change;
use super::error::Error;
use super::fence::{Condition, Leadership, Operation};
use crate::etcd::{self, Connection};
use crate::keyspace::{Home, marker};
use crate::reflector::{PrefixKind, Reflector};
use crate::retry::Retry;

/// Whether a reflector may write under its prefix.
#[derive(Clone, PartialEq)]
pub enum Ownership {
    Unknown,
    /// Each write must carry the condition, which is that the claim still stands.
    Ours(Option<Condition>),
    Refused(String),
}

/// A custom reflector that wants a prefix.
pub struct Claimant {
    home: Home,
    reflector: String,
    prefix: String,
    adopt: bool,
    /// The revision of its claim when the prefix was last found to be its own.
    owned_at: Cell<Option<i64>>,
    /// It has been refused by an owner that was running, whose restart must not count as its end.
    has_met_live_owner: Cell<bool>,
}

enum Assessment {
    /// It may have the prefix, once these claims of owners that are gone have been removed.
    Free(Vec<Claim>),
    Refused(String),
}

impl Claimant {
    /// `None` for a reflector whose prefix needs no claim.
    pub fn of(reflector: &Reflector) -> Option<Self> {
        let PrefixKind::Custom { adopt } = reflector.prefix_kind else { return None };
        let (home, prefix) = (reflector.home.clone(), reflector.prefix.clone());
        Some(Self {
            home,
            reflector: reflector.name.clone(),
            prefix,
            adopt,
            owned_at: None.into(),
            has_met_live_owner: false.into(),
        })
    }

    /// Why it cannot have the prefix to itself, if it cannot. Writes nothing.
    pub async fn objection(&self, connection: &Connection) -> Result<Option<String>, etcd::Error> {
        let claimed_at = self.own_claim(connection).await?;
        if let Assessment::Refused(why) = self.assess(connection, claimed_at).await? {
            return Ok(Some(why));
        }
        for other in overlapping(connection, &self.home, &self.prefix).await? {
            if other.home != self.home && other.has_live_owner(connection).await? {
                return Ok(Some(format!(
                    "{} has claimed {} later, and does not give way; move it, or upgrade it and let its etcd role read {}",
                    describe(&other),
                    other.prefix,
                    self.home.siblings()
                )));
            }
        }
        Ok(None)
    }

    /// Claims the prefix, and claims it again whenever that was refused or the claim is touched.
    pub async fn keep(&self, leadership: &Leadership, tell: impl AsyncFn(Ownership)) -> Result<Infallible, Error> {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(20));
        loop {
            let ownership = match self.claim(leadership).await {
                Err(Error::Etcd(error @ etcd::Error::Denied)) => {
                    Ownership::Refused(format!("claiming {}: {error}", self.prefix))
                }
                outcome => outcome?,
            };
            tell(ownership.clone()).await;
            if let Ownership::Ours(Some(Condition { key, .. })) = ownership {
                self.wait_until_touched(&leadership.connection, key).await?;
                tell(Ownership::Unknown).await;
            }
            sleep(retry.next()).await;
        }
    }

    async fn claim(&self, leadership: &Leadership) -> Result<Ownership, Error> {
        let connection = &leadership.connection;
        let mut claimed_at = self.own_claim(connection).await?;
        while claimed_at.is_none() || claimed_at != self.owned_at.get() {
            let abandoned = match self.assess(connection, claimed_at).await? {
                Assessment::Free(abandoned) => abandoned,
                Assessment::Refused(why) => {
                    self.owned_at.set(None);
                    if claimed_at.is_some() {
                        // Or `ksr purge` would take the claim's word, and delete the owner's keys.
                        leadership.write([Operation::DeletePrefix(self.home.status(&self.reflector).into())]).await?;
                    }
                    return Ok(Ownership::Refused(why));
                }
            };
            for claim in abandoned {
                tracing::warn!(
                    prefix = claim.prefix,
                    owner = describe(&claim),
                    "taking a prefix from an owner that is gone"
                );
                leadership.write([Operation::DeletePrefix(claim.home.status(&claim.reflector).into())]).await?;
            }
            match claimed_at {
                Some(_) => self.owned_at.set(claimed_at),
                None => {
                    let put = Operation::Put(self.key().into(), self.prefix.clone().into());
                    claimed_at = Some(leadership.write([put]).await?);
                }
            }
        }
        Ok(Ownership::Ours(claimed_at.map(|revision| Condition { key: self.key(), revision })))
    }

    async fn assess(&self, connection: &Connection, claimed_at: Option<i64>) -> Result<Assessment, etcd::Error> {
        let (prefix, keys) = (&self.prefix, connection.count(&self.prefix).await?);
        let mut others = overlapping(connection, &self.home, prefix).await?;
        others.retain(|other| (&other.home, &other.reflector) != (&self.home, &self.reflector));
        others.retain(|other| claimed_at.is_none_or(|ours| other.revision < ours));
        for other in &others {
            let taken = format!("{prefix} overlaps {}, which belongs to {}", other.prefix, describe(other));
            // Within one home, the election has already decided who writes a prefix.
            let is_sibling = other.home == self.home;
            if !is_sibling && other.has_live_owner(connection).await? {
                self.has_met_live_owner.set(true);
                return Ok(Assessment::Refused(format!("{taken}, and that is running; choose another prefix")));
            }
            if !is_sibling && self.has_met_live_owner.get() {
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
        if keys > 0 && !was_ours && !self.adopt {
            return Ok(Assessment::Refused(format!(
                "{prefix} already holds {keys} keys that ksr has never owned; choose another prefix, \
                 or set `adopt: true` to let ksr overwrite and delete them"
            )));
        }
        Ok(Assessment::Free(others))
    }

    /// The revision at which it was written.
    async fn own_claim(&self, connection: &Connection) -> Result<Option<i64>, etcd::Error> {
        let record = connection.get(self.key()).await?;
        Ok(record.filter(|kv| kv.value() == self.prefix.as_bytes()).map(|kv| kv.mod_revision()))
    }

    async fn wait_until_touched(&self, connection: &Connection, key: String) -> Result<(), Error> {
        // The claim may be older than etcd's history, so the watch starts from a read.
        loop {
            let (record, revision) = connection.get_with_revision(key.clone()).await?;
            if record.map(|kv| kv.mod_revision()) != self.owned_at.get() {
                return Ok(());
            }
            any_change(connection, std::slice::from_ref(&key), revision).await?;
        }
    }

    fn key(&self) -> String {
        self.home.status(&self.reflector) + marker::CLAIM
    }
}

fn describe(claim: &Claim) -> String {
    format!("{} of {}", claim.reflector, claim.home.path())
}
