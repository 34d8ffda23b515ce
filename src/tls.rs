//! Provides TLS for the connections to etcd and the API server, and for ksr's own ports. It uses OpenSSL, which accepts
//! the certificates that Go's tools accept: X.509 version 1, any usual curve, and a CA file that holds the server's own
//! certificate. Files are read for each connection, so replaced files take effect.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io};

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{
    AlpnError, Ssl, SslConnectorBuilder, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslRef,
    SslSessionCacheMode, SslVerifyMode, SslVersion, select_next_proto,
};
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509, X509VerifyResult};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

/// These are the application protocols to offer in ALPN. Each name follows a byte that holds its length.
pub const HTTP2: &[u8] = b"\x02h2";
pub const HTTP1: &[u8] = b"\x08http/1.1";
/// TLS 1.2 may use only ciphers with forward secrecy and authenticated encryption, which TLS 1.3 always has.
const CIPHERS: &str = "ECDHE+AESGCM:ECDHE+CHACHA20";

#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// Without a CA file, the system's roots are trusted.
    pub ca: Option<PathBuf>,
    /// The identity is a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
    pub last: LastConnector,
}

impl TlsFiles {
    pub fn is_set(&self) -> bool {
        self.ca.is_some() || self.identity.is_some() || self.skip_verify
    }

    pub fn load(&self) -> Result<Connector, String> {
        let ca = self.ca.as_ref().filter(|_| !self.skip_verify).map(|file| Pem::read("ca-file", file)).transpose()?;
        let identity = match &self.identity {
            Some((cert, key)) => Some((Pem::read("cert-file", cert)?, Pem::read("key-file", key)?)),
            None => None,
        };
        let contents = Contents { ca, identity };
        let mut last = self.last.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, connector)) = last.as_ref().filter(|(known, _)| *known == contents) {
            return Ok(connector.clone());
        }
        let trust = match &contents.ca {
            Some(ca) => Trust::Only(ca.certificates()?),
            None if self.skip_verify => Trust::Anyone,
            None => Trust::System,
        };
        let identity = contents.identity.as_ref().map(|(cert, key)| KeyPair::new(cert, key)).transpose()?;
        let connector = Connector::new(trust, identity)?;
        // The system's roots are not among the contents, so a change to them would go unnoticed.
        if contents.ca.is_some() {
            *last = Some((contents, connector.clone()));
        }
        Ok(connector)
    }
}

/// This is the connector for what the files held last. OpenSSL takes longer to parse them than to make a handshake.
#[derive(Clone, Default)]
pub struct LastConnector(Arc<Mutex<Option<(Contents, Connector)>>>);

#[derive(PartialEq)]
struct Contents {
    ca: Option<Pem>,
    identity: Option<(Pem, Pem)>,
}

impl fmt::Debug for LastConnector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

/// Holds PEM text, and the name by which errors refer to it.
#[derive(PartialEq)]
pub struct Pem {
    pub origin: String,
    pub bytes: Vec<u8>,
}

impl Pem {
    pub fn read(field: &str, file: &Path) -> Result<Self, String> {
        Ok(Self { origin: format!("{field}: {}", file.display()), bytes: read(field, file)? })
    }

    pub fn certificates(&self) -> Result<Vec<X509>, String> {
        let chain = X509::stack_from_pem(&self.bytes).ok().filter(|chain| !chain.is_empty());
        chain.ok_or_else(|| format!("{} holds no usable certificate; give one in PEM form", self.origin))
    }

    fn private_key(&self) -> Result<PKey<Private>, String> {
        // An empty passphrase is given, because with no passphrase OpenSSL would prompt for one on the terminal.
        PKey::private_key_from_pem_passphrase(&self.bytes, b"")
            .map_err(|_| format!("{} holds no usable private key; give an unencrypted one in PEM form", self.origin))
    }
}

/// Reads a file, and removes the byte-order mark that some editors add.
pub fn read(field: &str, file: &Path) -> Result<Vec<u8>, String> {
    crate::text::check_is_path(field, file)?;
    let bytes = std::fs::read(file).map_err(|error| {
        format!("{field}: cannot read {}: {error}; check the path and its permissions", file.display())
    })?;
    Ok(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec())
}

pub struct KeyPair {
    /// The key's own certificate comes first.
    chain: Vec<X509>,
    key: PKey<Private>,
}

impl KeyPair {
    pub fn new(cert: &Pem, key: &Pem) -> Result<Self, String> {
        let pair = Self { chain: cert.certificates()?, key: key.private_key()? };
        if !pair.chain[0].public_key().is_ok_and(|public| public.public_eq(&pair.key)) {
            let both = format!("{} and {}", cert.origin, key.origin);
            return Err(format!("{both} are not a pair; give a certificate and its own key"));
        }
        Ok(pair)
    }
}

/// Says which certificates to accept from a peer.
pub enum Trust {
    Anyone,
    System,
    /// Only these certificates, and the certificates that they have signed, are accepted.
    Only(Vec<X509>),
}

#[derive(Clone)]
pub struct Connector(SslContext);

impl Connector {
    pub fn new(trust: Trust, identity: Option<KeyPair>) -> Result<Self, String> {
        let context = context(SslMethod::tls_client(), trust, identity).map_err(|error| reasons(&error))?;
        Ok(Self(context.build()))
    }

    /// Uses the client certificate of `builder`, but replaces its authorities with `trust`.
    pub fn with_identity_of(mut builder: SslConnectorBuilder, trust: Trust) -> Result<Self, String> {
        builder.set_cert_store(X509StoreBuilder::new().map_err(|error| reasons(&error))?.build());
        configure(&mut builder, trust).map_err(|error| reasons(&error))?;
        Ok(Self(builder.build().into_context()))
    }

    /// Makes the TLS handshake. The server's certificate must be valid for `name`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &str,
        protocols: &[u8],
        stream: S,
    ) -> io::Result<SslStream<S>> {
        let mut ssl = Ssl::new(&self.0)?;
        ssl.set_alpn_protos(protocols)?;
        // Like Go, ksr matches a name only against the certificate's subject alternative names, and never against its
        // subject.
        ssl.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS | X509CheckFlags::NEVER_CHECK_SUBJECT);
        match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => ssl.param_mut().set_ip(address)?,
            // OpenSSL would skip the check for an empty name, and treat a leading dot as a wildcard.
            Err(_) if name.is_empty() || name.starts_with('.') || name.contains('\0') => {
                return Err(io::Error::other(format!("{name:?} is not a server's name")));
            }
            Err(_) => {
                let name = name.trim_end_matches('.');
                ssl.set_hostname(name)?;
                ssl.param_mut().set_host(name)?;
            }
        }
        let mut stream = SslStream::new(ssl, stream)?;
        match Pin::new(&mut stream).connect().await {
            Ok(()) => Ok(stream),
            Err(error) => Err(handshake_error(stream.ssl(), name, &error)),
        }
    }
}

fn handshake_error(ssl: &SslRef, peer: &str, error: &openssl::ssl::Error) -> io::Error {
    let verification = ssl.verify_result();
    let was_checked = ssl.verify_mode() != SslVerifyMode::NONE;
    io::Error::other(match error.ssl_error() {
        _ if was_checked && verification != X509VerifyResult::OK => {
            format!("invalid peer certificate for {peer}: {verification}")
        }
        Some(stack) => format!("the TLS handshake failed: {}", reasons(stack)),
        None => format!("the TLS handshake failed: {error}"),
    })
}

#[derive(Clone)]
pub struct Acceptor(SslContext);

impl Acceptor {
    /// If `client_cas` is empty, no client is asked for a certificate.
    pub fn new(identity: KeyPair, client_cas: Vec<X509>) -> Result<Self, String> {
        Ok(Self(Self::builder(identity, client_cas)?.build()))
    }

    /// Returns an acceptor for thousands of gRPC connections that last long and are mostly idle.
    pub fn for_grpc(identity: KeyPair, client_cas: Vec<X509>) -> Result<Self, String> {
        let mut context = Self::builder(identity, client_cas)?;
        context.set_alpn_select_callback(|_, offered| select_next_proto(HTTP2, offered).ok_or(AlpnError::NOACK));
        context.set_mode(SslMode::RELEASE_BUFFERS);
        // Such clients seldom resume a session, so keeping sessions would only cost time and memory.
        context.set_session_cache_mode(SslSessionCacheMode::OFF);
        context.set_num_tickets(0).map_err(|error| reasons(&error))?;
        Ok(Self(context.build()))
    }

    fn builder(identity: KeyPair, client_cas: Vec<X509>) -> Result<SslContextBuilder, String> {
        let trust = if client_cas.is_empty() { Trust::Anyone } else { Trust::Only(client_cas.clone()) };
        let mut context = context(SslMethod::tls_server(), trust, Some(identity)).map_err(|error| reasons(&error))?;
        // A client that has several certificates uses this list of authorities to choose among them.
        for authority in &client_cas {
            context.add_client_ca(authority).map_err(|error| reasons(&error))?;
        }
        Ok(context)
    }

    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<SslStream<S>> {
        let mut stream = SslStream::new(Ssl::new(&self.0)?, stream)?;
        match Pin::new(&mut stream).accept().await {
            Ok(()) => Ok(stream),
            Err(error) => Err(handshake_error(stream.ssl(), "the client", &error)),
        }
    }
}

fn context(method: SslMethod, trust: Trust, identity: Option<KeyPair>) -> Result<SslContextBuilder, ErrorStack> {
    let mut context = SslContextBuilder::new(method)?;
    configure(&mut context, trust)?;
    if let Some(KeyPair { chain, key }) = identity {
        context.set_certificate(&chain[0])?;
        chain.into_iter().skip(1).try_for_each(|issuer| context.add_extra_chain_cert(issuer))?;
        context.set_private_key(&key)?;
    }
    Ok(context)
}

fn configure(context: &mut SslContextBuilder, trust: Trust) -> Result<(), ErrorStack> {
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    context.set_cipher_list(CIPHERS)?;
    context.set_options(SslOptions::NO_COMPRESSION | SslOptions::NO_RENEGOTIATION);
    // Non-blocking writes need these modes.
    context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
    // ksr's own key may be as small as the peer allows. A peer's chain needs 112 bits of security, which RSA-2048 has.
    context.set_security_level(1);
    context.verify_param_mut().set_auth_level(2);
    context.set_read_ahead(true);
    context.set_session_id_context(b"ksr")?;
    context.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    // Like Go, ksr trusts every certificate in the CA file, whether or not it is self-signed.
    context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    match trust {
        Trust::Anyone => context.set_verify(SslVerifyMode::NONE),
        Trust::System => context.set_default_verify_paths()?,
        Trust::Only(roots) => roots.into_iter().try_for_each(|root| context.cert_store_mut().add_cert(root))?,
    }
    Ok(())
}

/// Returns the reasons for an error, without OpenSSL's codes and source lines.
fn reasons(stack: &ErrorStack) -> String {
    stack.errors().iter().filter_map(|error| error.reason()).collect::<Vec<_>>().join(": ")
}

/// Waits for the server to refuse the client certificate, and returns the reason. Under TLS 1.3, that refusal comes
/// only after the handshake.
pub async fn late_refusal<S: AsyncRead + AsyncWrite + Unpin>(mut stream: SslStream<S>) -> Option<String> {
    let error = Pin::new(&mut stream).peek(&mut [0]).await.err()?;
    Some(format!("it refuses the TLS connection ({}); check the client certificate", reasons(error.ssl_error()?)))
}
