//! Creates etcd's users and roles.

use std::collections::BTreeSet;

use etcd_client::{PermissionType, UserAddOptions};

use super::connection::Connection;
use super::error::Error;
use super::key_range::KeyRange;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    pub keys: KeyRange,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    ReadWrite,
}

impl Access {
    /// Returns the name that etcdctl uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::ReadWrite => "readwrite",
        }
    }
}

impl Permission {
    fn for_etcd(&self) -> etcd_client::Permission {
        let kind = if self.access == Access::Read { PermissionType::Read } else { PermissionType::Readwrite };
        let permission = etcd_client::Permission::new(kind, self.keys.start());
        match self.keys {
            KeyRange::Key(_) => permission,
            KeyRange::Prefix(_) => permission.with_range_end(self.keys.end()),
        }
    }
}

impl Connection {
    /// Creates the role if it is missing, and adds the permissions that it lacks. Returns the first key of each range in
    /// which the role allows more than was asked for.
    pub async fn grant_role(&self, role: &str, permissions: &BTreeSet<Permission>) -> Result<Vec<String>, Error> {
        let client = || self.client.auth_client();
        is_created(self.call(|| async { client().role_add(role).await }).await)?;
        let mut others = self.call(|| async { client().role_get(role).await }).await?.permissions();
        for permission in permissions {
            let mut wanted = permission.for_etcd();
            let has_same_keys =
                |old: &etcd_client::Permission| old.key() == wanted.key() && old.range_end() == wanted.range_end();
            if let Some(index) = others.iter().position(has_same_keys) {
                let old_type = others[index].get_type();
                if old_type == PermissionType::Read as i32 || permission.access == Access::ReadWrite {
                    others.remove(index);
                } else {
                    // etcd replaces the permission for the same keys, and a right to write must not be lost that way.
                    wanted = Permission { access: Access::ReadWrite, ..permission.clone() }.for_etcd();
                }
                // Each change to a role makes every client log in again.
                if old_type == wanted.get_type() {
                    continue;
                }
            }
            self.call(|| async { client().role_grant_permission(role, wanted.clone()).await }).await?;
        }
        Ok(others.iter().map(|other| String::from_utf8_lossy(other.key()).into_owned()).collect())
    }

    /// Creates the user unless it exists. Returns whether it was created. Without a password, the user is known only by
    /// the common name of a client certificate.
    pub async fn add_user(&self, user: &str, password: Option<&str>) -> Result<bool, Error> {
        let options = password.is_none().then(|| UserAddOptions::new().with_no_pwd());
        let add = || async { self.client.auth_client().user_add(user, password.unwrap_or(""), options.clone()).await };
        is_created(self.call(add).await)
    }

    /// Gives the user the role, and returns the user's other roles.
    pub async fn give_role(&self, user: &str, role: &str) -> Result<Vec<String>, Error> {
        let client = || self.client.auth_client();
        self.call(|| async { client().user_grant_role(user, role).await }).await?;
        let roles = self.call(|| async { client().user_get(user).await }).await?;
        Ok(roles.roles().iter().filter(|other| *other != role).cloned().collect())
    }

    /// Returns whether etcd ignores its roles. etcd 3.4 says so only in its answer to a login.
    pub async fn is_auth_off(&self) -> bool {
        let login = || async { self.client.auth_client().authenticate(String::new(), String::new()).await };
        self.call(login).await.is_err_and(|error| error.to_string().contains("authentication is not enabled"))
    }
}

fn is_created<T>(outcome: Result<T, Error>) -> Result<bool, Error> {
    match outcome {
        Err(Error::Unavailable(why)) if why.contains("already exists") => Ok(false),
        outcome => outcome.map(|_| true),
    }
}
