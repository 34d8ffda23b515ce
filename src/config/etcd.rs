//! Checks the etcd settings, and the files that they name.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::file;
use crate::etcd::{Endpoint, Etcd, Password};
use crate::tls::TlsFiles;

pub fn connection(section: file::Etcd) -> Result<Etcd> {
    let listed = section.endpoints.unwrap_or_else(|| vec!["127.0.0.1:2379".to_owned()]);
    let endpoints = listed.iter().filter(|text| !text.trim().is_empty()).map(|text| text.parse());
    let endpoints: Vec<Endpoint> =
        endpoints.collect::<Result<_, _>>().map_err(|why| anyhow!("etcd endpoints: {why}"))?;
    ensure!(!endpoints.is_empty(), "etcd endpoints: there are none; give at least one host:port");

    let mut etcd = Etcd::new(endpoints);
    etcd.dial_timeout = section.dial_timeout.map_or(etcd.dial_timeout, |period| period.0);
    etcd.operation_timeout = section.operation_timeout.map_or(etcd.operation_timeout, |period| period.0);

    let has_both_or_neither = section.cert_file.is_some() == section.key_file.is_some();
    ensure!(has_both_or_neither, "etcd cert-file and key-file: give both or neither");
    etcd.tls = TlsFiles {
        ca: section.ca_file,
        identity: section.cert_file.zip(section.key_file),
        skip_verify: section.insecure_skip_tls_verify.unwrap_or(false),
        ..TlsFiles::default()
    };
    etcd.check_tls().map_err(|why| anyhow!("etcd {why}"))?;

    let needs_password = section.user.is_some() && section.password_file.is_none();
    let password = section.password.filter(|password| !password.is_empty() || needs_password);
    let password = match (password, section.password_file) {
        (Some(_), Some(_)) => bail!("etcd password and password-file: give one, not both"),
        (password, file) => password.map(Password::Given).or(file.map(Password::File)),
    };
    if section.user.is_some() != password.is_some() {
        bail!("etcd user: give it together with a password, from password-file or KSR_ETCD_PASSWORD");
    }
    if let Some(password) = &password {
        password.reveal().map_err(|why| anyhow!("etcd {why}"))?;
    }
    etcd.login = section.user.zip(password);
    Ok(etcd)
}

pub fn lease(section: &file::Etcd) -> Result<Duration> {
    let lease = section.lease.map_or(Duration::from_secs(5), |period| period.0);
    ensure!(lease.subsec_nanos() == 0, "etcd lease: etcd counts it in whole seconds; write one such as 5s");
    Ok(lease)
}
