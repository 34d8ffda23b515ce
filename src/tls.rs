//! Turns PEM files into TLS settings. They are read for each connection, so replacing them takes effect.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// Without it, the system's roots are trusted.
    pub ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
}

impl TlsFiles {
    pub fn is_set(&self) -> bool {
        self.ca.is_some() || self.identity.is_some() || self.skip_verify
    }

    pub fn load(&self) -> Result<ClientConfig, String> {
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        let builder = match &self.ca {
            _ if self.skip_verify => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(TrustAll(provider())))
            }
            Some(file) => builder.with_root_certificates(roots("ca-file", [file])?),
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                builder.with_root_certificates(roots)
            }
        };
        let mut config = match &self.identity {
            Some((cert, key)) => builder
                .with_client_auth_cert(certificates("cert-file", cert)?, private_key("key-file", key)?)
                .map_err(|error| mismatch(cert, key, &error))?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

// ring has no post-quantum key exchange, but is small and builds with a C compiler alone.
#[allow(deprecated)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

pub fn mismatch(cert: &Path, key: &Path, error: &rustls::Error) -> String {
    format!(
        "{} and {} are not a usable pair ({error}); give a certificate and its own key",
        cert.display(),
        key.display()
    )
}

pub fn roots<'a>(field: &str, files: impl IntoIterator<Item = &'a PathBuf>) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for file in files {
        if roots.add_parsable_certificates(certificates(field, file)?).0 == 0 {
            return Err(not_pem(field, file, "certificate"));
        }
    }
    Ok(roots)
}

pub fn certificates(field: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(field, file)?).collect();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| not_pem(field, file, "certificate"))
}

pub fn private_key(field: &str, file: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(&read(field, file)?).map_err(|_| not_pem(field, file, "private key"))
}

/// Without the byte-order mark that some editors add.
pub fn read(field: &str, file: &Path) -> Result<Vec<u8>, String> {
    crate::text::check_is_path(field, file)?;
    let bytes = std::fs::read(file).map_err(|error| {
        format!("{field}: cannot read {}: {error}; check the path and its permissions", file.display())
    })?;
    Ok(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec())
}

fn not_pem(field: &str, file: &Path, what: &str) -> String {
    format!("{field}: {} holds no usable {what}; give an unencrypted one in PEM form", file.display())
}

/// For `insecure-skip-tls-verify`.
#[derive(Debug)]
struct TrustAll(Arc<CryptoProvider>);

impl ServerCertVerifier for TrustAll {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.0.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
