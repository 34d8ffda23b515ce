//! Checks the gateway's settings, and reads the files that they name.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use openssl::x509::X509;

use super::file;
use super::http::is_listen_address;
use crate::tls::{Acceptor, KeyPair, Pem};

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
    /// This pairs each file of certificates with its contents.
    pub certificates: Vec<(PathBuf, Vec<X509>)>,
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
        let mut certificates = vec![(self.cert_file.clone(), own.certificates()?)];
        let mut trusted = Vec::new();
        for file in &self.client_ca_files {
            let contents = Pem::read("gateway.client-ca-files", file)?.certificates()?;
            trusted.extend(contents.clone());
            certificates.push((file.clone(), contents));
        }
        let writer = match &self.writer_cert_file {
            Some(file) => Pem::read("gateway.writer-cert-file", file)?.certificates()?.into_iter().next(),
            None => None,
        };
        let identity = KeyPair::new(&own, &Pem::read("gateway.key-file", &self.key_file)?)?;
        Ok(GatewayFiles { acceptor: Acceptor::for_grpc(identity, trusted)?, writer, certificates })
    }
}
