//! Checks the admin port's settings, and the files that they name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::file;
use crate::tls::{Acceptor, KeyPair, Pem};

// A value may come from ksr's file or from http.conf, so errors give the field's name in both files.
const LISTEN: &str = "listen (endpoint in http.conf)";
const CERT_FILE: &str = "cert-file (server-cert-file in http.conf)";
const KEY_FILE: &str = "key-file (server-key-file in http.conf)";
const CLIENT_CA_FILES: &str = "client-ca-files (client-cert-files in http.conf)";
const BASIC_AUTH: &str = "basic-auth (client-basic-auth in http.conf)";

#[derive(Clone)]
pub struct Http {
    /// An address with no host means all IPv4 and IPv6 addresses.
    pub listen: String,
    identity: Option<(PathBuf, PathBuf)>,
    client_cas: Vec<PathBuf>,
    /// Each entry has the form `user:password`.
    pub basic_auth: Vec<String>,
    pub debug_routes: bool,
    pub stall_timeout: Duration,
}

impl Http {
    pub(super) fn new(section: file::Http) -> Result<Self> {
        let listen = section.listen.as_deref().unwrap_or(":9191").trim().to_owned();
        let is_address = is_listen_address(&listen);
        ensure!(is_address, "http {LISTEN}: write host:port, such as 0.0.0.0:9191, or :9191 for all addresses");
        let has_both_or_neither = section.cert_file.is_some() == section.key_file.is_some();
        ensure!(has_both_or_neither, "http {CERT_FILE} and {KEY_FILE}: give both or neither");
        let http = Self {
            listen,
            identity: section.cert_file.zip(section.key_file),
            client_cas: section.client_ca_files.unwrap_or_default(),
            basic_auth: section.basic_auth.unwrap_or_default(),
            debug_routes: section.debug_routes.unwrap_or(false),
            stall_timeout: section.stall_timeout.map_or(Duration::from_secs(30), |period| period.0),
        };
        ensure!(http.stall_timeout >= Duration::from_secs(1), "http.stall-timeout: give 1s or more");
        let have_passwords = http.basic_auth.iter().all(|login| login.contains(':'));
        ensure!(have_passwords, "http {BASIC_AUTH}: write each entry as user:password");
        let lacks_tls = !http.client_cas.is_empty() && http.identity.is_none();
        ensure!(!lacks_tls, "http {CLIENT_CA_FILES}: they need TLS, so give the server's certificate and key too");
        http.tls().map_err(|why| anyhow!("http {why}"))?;
        Ok(http)
    }

    /// Reads the TLS files again on each call. Returns `None` if TLS is off.
    pub fn tls(&self) -> Result<Option<Acceptor>, String> {
        let Some((cert, key)) = &self.identity else { return Ok(None) };
        let mut client_cas = Vec::new();
        for file in &self.client_cas {
            client_cas.extend(Pem::read(CLIENT_CA_FILES, file)?.certificates()?);
        }
        Acceptor::new(KeyPair::new(&Pem::read(CERT_FILE, cert)?, &Pem::read(KEY_FILE, key)?)?, client_cas).map(Some)
    }
}

pub(super) fn is_listen_address(text: &str) -> bool {
    text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) && !text.contains(['/', '@'])
}
