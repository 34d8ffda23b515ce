//! Checks the gateway's settings, and reads the files that they name.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail, ensure};
use openssl::asn1::Asn1Time;
use openssl::x509::X509;

use super::file;
use super::http::is_listen_address;
use crate::text::unix_millis;
use crate::tls::{Acceptor, KeyPair, Pem};

const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Clone)]
pub struct Gateway {
    pub listen: String,
    cert_file: PathBuf,
    key_file: PathBuf,
    client_ca_files: Vec<PathBuf>,
    writer_cert_file: Option<PathBuf>,
}

/// This is what the gateway's files held at one time.
pub struct GatewayFiles {
    pub acceptor: Acceptor,
    pub writer: Option<X509>,
    /// This pairs each file of certificates with the Unix time at which the first of them expires.
    pub expiries: Vec<(PathBuf, i64)>,
}

impl GatewayFiles {
    /// Returns a message that names a file with an expired certificate, if there is one.
    pub fn expired(&self) -> Option<String> {
        let (file, _) = self.expiries.iter().find(|(_, time)| *time <= unix_millis(SystemTime::now()) / 1000)?;
        Some(format!("a certificate in {} has expired; renew it", file.display()))
    }
}

impl Gateway {
    /// Returns `None` if the section is empty.
    pub(super) fn new(section: file::Gateway) -> Result<Option<Self>> {
        if section == file::Gateway::default() {
            return Ok(None);
        }
        let file::Gateway { listen, cert_file, key_file, client_ca_files, writer_cert_file } = section;
        let listen = listen.unwrap_or_default().trim().to_owned();
        ensure!(is_listen_address(&listen), "gateway.listen: write host:port, or :9192 for all addresses");
        let (Some(cert_file), Some(key_file), [_, ..]) = (cert_file, key_file, &client_ca_files[..]) else {
            bail!("gateway: it admits clients by their certificates; give cert-file, key-file and client-ca-files");
        };
        let gateway = Self { listen, cert_file, key_file, client_ca_files, writer_cert_file };
        gateway.read_files().map_err(|why| anyhow!(why))?;
        Ok(Some(gateway))
    }

    pub fn read_files(&self) -> Result<GatewayFiles, String> {
        let own = Pem::read("gateway.cert-file", &self.cert_file)?;
        let mut expiries = vec![(self.cert_file.clone(), first_expiry(&own.certificates()?))];
        let mut trusted = Vec::new();
        for file in &self.client_ca_files {
            let contents = Pem::read("gateway.client-ca-files", file)?.certificates()?;
            expiries.push((file.clone(), first_expiry(&contents)));
            trusted.extend(contents);
        }
        let writer = match &self.writer_cert_file {
            Some(file) => Pem::read("gateway.writer-cert-file", file)?.certificates()?.into_iter().next(),
            None => None,
        };
        let identity = KeyPair::new(&own, &Pem::read("gateway.key-file", &self.key_file)?)?;
        Ok(GatewayFiles { acceptor: Acceptor::for_grpc(identity, trusted)?, writer, expiries })
    }
}

fn first_expiry(certificates: &[X509]) -> i64 {
    let expiry = |certificate: &X509| {
        let since_epoch = Asn1Time::from_unix(0).ok()?.diff(certificate.not_after()).ok()?;
        Some(i64::from(since_epoch.days) * SECONDS_PER_DAY + i64::from(since_epoch.secs))
    };
    certificates.iter().filter_map(expiry).min().unwrap_or(0)
}
