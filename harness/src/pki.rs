//! Issues certificates for tests.

use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ECDSA_P256_SHA256};

/// This is a throwaway certificate authority.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Creates an authority, and writes its certificate to `file`.
    pub fn new(file: &Path) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("authority {}", fastrand::u32(..)));
        let issuer = CertifiedIssuer::self_signed(params, new_key()).unwrap();
        std::fs::write(file, issuer.pem()).unwrap();
        Self(issuer)
    }

    /// Writes `<name>.crt` and `<name>.key`, good for a client or for a server on loopback.
    pub fn issue(&self, folder: &Path, name: &str) {
        self.issue_for(folder, name, &["127.0.0.1", "localhost"]);
    }

    /// Works like [`Self::issue`], for a server that has these names and addresses.
    pub fn issue_for(&self, folder: &Path, name: &str, hosts: &[&str]) {
        let mut params = CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string))).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        let key = new_key();
        std::fs::write(folder.join(format!("{name}.crt")), params.signed_by(&key, &self.0).unwrap().pem()).unwrap();
        std::fs::write(folder.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

/// The chart makes keys of the same type. OpenSSL 3.0 is many times slower with larger curves.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap()
}
