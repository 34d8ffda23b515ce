//! Logs in to etcd, and fetches a new token whenever etcd no longer accepts the current token.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use etcd_client::Client;
use tokio::sync::Mutex;

use super::error::Error;
use crate::tls;

#[derive(Clone)]
pub enum Password {
    Given(String),
    /// The file is read again for each login.
    File(std::path::PathBuf),
}

impl Password {
    pub fn reveal(&self) -> Result<String, String> {
        match self {
            Self::Given(password) => Ok(password.clone()),
            Self::File(file) => Ok(String::from_utf8_lossy(&tls::read("password-file", file)?)
                .trim_end_matches(['\r', '\n'])
                .to_owned()),
        }
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

pub struct Login {
    user: String,
    password: Password,
    /// The tokens are numbered, so that requests that fail with the same token fetch only one new token between them.
    tokens: AtomicU64,
    renewing: Mutex<()>,
    /// The last attempt found auth turned off, so there is no token.
    was_off: AtomicBool,
}

impl Login {
    pub fn new(user: String, password: Password) -> Self {
        Self { user, password, tokens: AtomicU64::new(0), renewing: Mutex::new(()), was_off: AtomicBool::new(false) }
    }

    pub fn was_off(&self) -> bool {
        self.was_off.load(Relaxed)
    }

    /// Returns the number of the token in use.
    pub fn token(&self) -> u64 {
        self.tokens.load(Relaxed)
    }

    /// Replaces the token whose number is `refused`, unless another request has already replaced it. All clones of
    /// `client` get the new token.
    pub async fn renew(&self, client: &Client, refused: u64) -> Result<(), Error> {
        let _renewing = self.renewing.lock().await;
        if self.token() == refused {
            let login = (self.user.clone(), self.password.reveal().map_err(Error::Files)?);
            let was_off = match client.clone().update_user(Some(login)).await {
                // Auth can be off during a rollout or after a wipe. If it is turned on later, etcd's errors will ask
                // for a token.
                Err(error) if error.to_string().contains("authentication is not enabled") => true,
                outcome => outcome.map(|()| false)?,
            };
            self.was_off.store(was_off, Relaxed);
            self.tokens.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}
