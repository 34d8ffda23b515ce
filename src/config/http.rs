//! Checks the admin port's settings, and the files that they name.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;

use super::file;
use crate::tls;

// Either of two files may have given a value, and they name the fields differently.
const LISTEN: &str = "listen (endpoint in http.conf)";
const CERT_FILE: &str = "cert-file (server-cert-file in http.conf)";
const KEY_FILE: &str = "key-file (server-key-file in http.conf)";
const CLIENT_CA_FILES: &str = "client-ca-files (client-cert-files in http.conf)";
const BASIC_AUTH: &str = "basic-auth (client-basic-auth in http.conf)";

#[derive(Clone)]
pub struct Http {
    pub listen: String,
    identity: Option<(PathBuf, PathBuf)>,
    client_cas: Vec<PathBuf>,
    /// Each is `user:password`.
    pub basic_auth: Vec<String>,
    pub debug_routes: bool,
    pub stall_timeout: Duration,
}

impl Http {
    pub(super) fn new(section: file::Http) -> Result<Self> {
        let listen = section.listen.unwrap_or_else(|| ":9191".to_owned());
        let port = listen.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        ensure!(port.is_some() && !listen.contains(['/', '@']), "http {LISTEN}: write host:port, such as 0.0.0.0:9191");
        ensure!(
            section.cert_file.is_some() == section.key_file.is_some(),
            "http {CERT_FILE} and {KEY_FILE}: give both or neither"
        );
        let http = Self {
            listen: if listen.starts_with(':') { format!("0.0.0.0{listen}") } else { listen },
            identity: section.cert_file.zip(section.key_file),
            client_cas: section.client_ca_files.unwrap_or_default(),
            basic_auth: section.basic_auth.unwrap_or_default(),
            debug_routes: section.debug_routes.unwrap_or(false),
            stall_timeout: section.stall_timeout.map_or(Duration::from_secs(30), |period| period.0),
        };
        ensure!(http.stall_timeout >= Duration::from_secs(1), "http.stall-timeout: give 1s or more");
        ensure!(
            http.basic_auth.iter().all(|login| login.contains(':')),
            "http {BASIC_AUTH}: write each entry as user:password"
        );
        ensure!(
            http.client_cas.is_empty() || http.identity.is_some(),
            "http {CLIENT_CA_FILES}: they need TLS, so give the server's certificate and key too"
        );
        http.tls().map_err(|why| anyhow!("http {why}"))?;
        Ok(http)
    }

    /// Reads the files anew.
    pub fn tls(&self) -> Result<Option<ServerConfig>, String> {
        let Some((cert, key)) = &self.identity else { return Ok(None) };
        let builder = ServerConfig::builder_with_provider(tls::provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        let builder = if self.client_cas.is_empty() {
            builder.with_no_client_auth()
        } else {
            let roots = Arc::new(tls::roots(CLIENT_CA_FILES, &self.client_cas)?);
            let verifier = WebPkiClientVerifier::builder_with_provider(roots, tls::provider()).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
        };
        let config = builder.with_single_cert(tls::certificates(CERT_FILE, cert)?, tls::private_key(KEY_FILE, key)?);
        config.map(Some).map_err(|error| tls::mismatch(cert, key, &error))
    }
}
