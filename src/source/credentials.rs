//! Uses a kubeconfig to open connections and to authenticate requests. kube's own client would do both, but it speaks
//! only HTTP/1.1.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{Response, Uri};
use http_body_util::Empty;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::client::ConfigExt;
use kube::client::middleware::BaseUriLayer;
use openssl::x509::X509;
use secrecy::ExposeSecret;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::util::BoxCloneService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

use super::token::Token;
use crate::tls::{Connector, HTTP1, HTTP2, KeyPair, Pem, Trust};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// ksr only reads, so no request has a body.
pub type HttpRequest = http::Request<Empty<Bytes>>;

type Dialer = BoxCloneService<Uri, Box<dyn Stream>, BoxError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Credentials {
    /// This address is for messages, so it has no path and no login.
    pub address: String,
    /// The destination always includes its port, because a proxy needs the port.
    destination: Uri,
    dialer: Dialer,
    /// The string is the name that the server's certificate must have.
    tls: Option<(Connector, String)>,
    token: Option<Token>,
    /// The signer wraps kube's layers around a service that only returns the finished request.
    signer: BoxCloneService<HttpRequest, Response<HttpRequest>, BoxError>,
}

impl Credentials {
    /// Runs credential plugins, and waits for them.
    pub fn new(mut config: Config, proxy: Option<Intercept>) -> Result<Self, BoxError> {
        let url = config.cluster_url.clone();
        let (Some(scheme @ ("http" | "https")), Some(host)) =
            (url.scheme_str(), url.host().filter(|host| !host.is_empty()))
        else {
            return Err("its server must be written as https://host:port".into());
        };
        let address = format!("{scheme}://{host}{}", url.port().map(|port| format!(":{port}")).unwrap_or_default());

        let user = &mut config.auth_info;
        let given = user.token.take();
        let file = user.token_file.take().map(PathBuf::from);
        let token = Token::new(given.as_ref().map(|token| token.expose_secret()), file)?;
        if token.is_some()
            || user.username.is_some()
            || user.client_certificate.is_some()
            || user.client_certificate_data.is_some()
        {
            // As in kubectl, the credential plugin does not run if the user has any other login.
            user.exec = None;
        }
        let hand_back = service_fn(async |request: HttpRequest| Ok::<_, BoxError>(Response::new(request)));
        let signer = ServiceBuilder::new()
            // A login in the server's URL is ignored. HTTP/2 would not allow it anyway.
            .layer(BaseUriLayer::new(format!("{address}{}", url.path()).parse()?))
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service(hand_back);

        let name = config.tls_server_name.clone().unwrap_or_else(|| host.to_owned());
        let tls = (scheme == "https").then(|| connector(&config)).transpose()?.map(|connector| (connector, name));
        let dialer = dialer(proxy, &config)?;
        Ok(Self { destination: with_port(&url)?, address, dialer, tls, token, signer: BoxCloneService::new(signer) })
    }

    /// Opens a stream, and returns it with the protocol that the server chose, which is no newer than `latest`.
    pub async fn connect(&self, latest: Protocol) -> Result<(Box<dyn Stream>, Protocol), BoxError> {
        let stream = self.dialer.clone().oneshot(self.destination.clone()).await?;
        let Some((connector, name)) = &self.tls else { return Ok((stream, Protocol::Http1)) };
        let protocols = if latest == Protocol::Http2 { [HTTP2, HTTP1].concat() } else { HTTP1.to_vec() };
        let stream = connector.connect(name, &protocols, stream).await?;
        let is_http2 = stream.ssl().selected_alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), if is_http2 { Protocol::Http2 } else { Protocol::Http1 }))
    }

    /// Adds the server's address and the login to a request.
    pub async fn sign(&self, request: HttpRequest) -> Result<HttpRequest, BoxError> {
        let mut request = self.signer.clone().oneshot(request).await?.into_body();
        if let Some(token) = &self.token {
            request.headers_mut().entry(AUTHORIZATION).or_insert_with(|| token.header());
        }
        Ok(request)
    }
}

fn connector(config: &Config) -> Result<Connector, BoxError> {
    let trust = match &config.root_cert {
        _ if config.accept_invalid_certs => Trust::Anyone,
        Some(roots) if roots.is_empty() => {
            return Err("its certificate-authority holds no certificate in PEM form".into());
        }
        Some(roots) => Trust::Only(roots.iter().map(|root| X509::from_der(root)).collect::<Result<_, _>>()?),
        None => Trust::System,
    };
    if config.auth_info.exec.is_some() {
        // kube exposes a plugin's client certificate only through this builder.
        return Ok(Connector::with_identity_of(config.openssl_ssl_connector_builder()?, trust)?);
    }
    Ok(Connector::new(trust, client_certificate(config)?)?)
}

fn client_certificate(config: &Config) -> Result<Option<KeyPair>, BoxError> {
    let user = &config.auth_info;
    let cert = pem("client-certificate", user.client_certificate_data.as_deref(), &user.client_certificate)?;
    let key = pem("client-key", user.client_key_data.as_ref().map(|key| key.expose_secret()), &user.client_key)?;
    match (cert, key) {
        (Some(cert), Some(key)) => Ok(Some(KeyPair::new(&cert, &key)?)),
        (Some(_), None) => Err("its user has a client-certificate and no client-key".into()),
        (None, _) => Ok(None),
    }
}

fn pem(field: &str, data: Option<&str>, file: &Option<String>) -> Result<Option<Pem>, String> {
    let Some(data) = data else { return file.as_ref().map(|file| Pem::read(field, Path::new(file))).transpose() };
    let origin = format!("{field}-data");
    let bytes = BASE64_STANDARD.decode(data).map_err(|_| format!("{origin} is not base64"))?;
    Ok(Some(Pem { origin, bytes }))
}

fn dialer(proxy: Option<Intercept>, config: &Config) -> Result<Dialer, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = proxy else { return Ok(boxed(tcp)) };
    let url = with_port(proxy.uri())?;
    match (url.scheme_str(), proxy.raw_auth()) {
        (Some("http"), _) => Ok(boxed(tunnel(&proxy, url, tcp))),
        (Some("https"), _) => {
            // As in Go, the proxy's certificate is checked against the same authorities as the server's certificate.
            let connector = connector(config)?;
            let over_tls = service_fn(move |url: Uri| {
                let tcp = tcp.clone();
                let connector = connector.clone();
                async move {
                    let stream = tcp.oneshot(url.clone()).await?.into_inner();
                    let stream = connector.connect(url.host().unwrap_or_default(), HTTP1, stream).await?;
                    Ok::<_, BoxError>(TokioIo::new(stream))
                }
            });
            Ok(boxed(tunnel(&proxy, url, over_tls)))
        }
        (_, Some((user, password))) => {
            Ok(boxed(SocksV5::new(url, tcp).with_auth(user.to_owned(), password.to_owned())))
        }
        (_, None) => Ok(boxed(SocksV5::new(url, tcp))),
    }
}

fn tunnel<C>(proxy: &Intercept, url: Uri, connector: C) -> Tunnel<C> {
    proxy.basic_auth().into_iter().fold(Tunnel::new(url, connector), |tunnel, login| tunnel.with_auth(login.clone()))
}

fn with_port(url: &Uri) -> Result<Uri, BoxError> {
    let scheme = url.scheme_str().unwrap_or_default();
    let host = url.host().unwrap_or_default();
    let usual_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => 1080,
    };
    Ok(format!("{scheme}://{host}:{}", url.port_u16().unwrap_or(usual_port)).parse()?)
}

fn boxed<C>(connector: C) -> Dialer
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + 'static,
    C::Response: hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
{
    let erase = |stream| Box::new(TokioIo::new(stream)) as Box<dyn Stream>;
    BoxCloneService::new(connector.map_response(erase).map_err(Into::into))
}
