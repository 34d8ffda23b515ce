//! Turns a kubeconfig into a way to open connections and to sign requests. kube's own client would do
//! both, but speaks only HTTP/1.1.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Response, Uri};
use http_body_util::Empty;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::client::ConfigExt;
use kube::client::middleware::BaseUriLayer;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower::util::BoxCloneService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// ksr only reads, so no request has a body.
pub type Request = http::Request<Empty<Bytes>>;

type Dialer = BoxCloneService<Uri, Box<dyn Stream>, BoxError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Credentials {
    /// For people. It has no path and no login.
    pub address: String,
    url: Uri,
    dialer: Dialer,
    tls: Option<(ClientConfig, ServerName<'static>)>,
    /// kube's layers around a service that only hands the finished request back.
    signer: BoxCloneService<Request, Response<Request>, BoxError>,
}

impl Credentials {
    /// Runs credential plugins, and waits for them.
    pub fn new(config: &Config) -> Result<Self, BoxError> {
        let url = config.cluster_url.clone();
        let (scheme, host) = (url.scheme_str().unwrap_or("https"), url.host().unwrap_or_default());
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let address = format!("{scheme}://{host}{port}");
        // A login in the address is ignored, and HTTP/2 would not allow it.
        let base: Uri = format!("{address}{}", url.path()).parse()?;
        let hand_back = service_fn(async |request: Request| Ok::<_, BoxError>(Response::new(request)));
        let signer = ServiceBuilder::new()
            .layer(BaseUriLayer::new(base))
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service(hand_back);
        let mut tls = None;
        if scheme == "https" {
            let name = config.tls_server_name.as_deref().unwrap_or(host.trim_matches(['[', ']']));
            tls = Some((config.rustls_client_config()?, ServerName::try_from(name.to_owned())?));
        } else if scheme != "http" {
            return Err("its server must start with https:// or http://".into());
        }
        Ok(Self { address, dialer: dialer(config)?, tls, signer: BoxCloneService::new(signer), url })
    }

    /// Gives the protocol that the server chose, which is no later than `latest`.
    pub async fn connect(&self, latest: Protocol) -> Result<(Box<dyn Stream>, Protocol), BoxError> {
        let stream = self.dialer.clone().oneshot(self.url.clone()).await?;
        let Some((settings, name)) = &self.tls else { return Ok((stream, Protocol::Http1)) };
        let mut settings = settings.clone();
        settings.alpn_protocols = match latest {
            Protocol::Http1 => vec![b"http/1.1".to_vec()],
            Protocol::Http2 => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
        };
        let stream = TlsConnector::from(Arc::new(settings)).connect(name.clone(), stream).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), if is_http2 { Protocol::Http2 } else { Protocol::Http1 }))
    }

    /// Adds the server's address and the login.
    pub async fn sign(&self, request: Request) -> Result<Request, BoxError> {
        Ok(self.signer.clone().oneshot(request).await?.into_body())
    }
}

fn dialer(config: &Config) -> Result<Dialer, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = &config.proxy_url else { return Ok(boxed(tcp)) };
    match proxy.scheme_str() {
        Some("socks5" | "socks5h") => Ok(boxed(SocksV5::new(proxy.clone(), tcp))),
        Some("http") => Ok(boxed(tunnel(proxy, tcp)?)),
        Some("https") => Ok(boxed(tunnel(proxy, config.rustls_https_connector_with_connector(tcp)?)?)),
        _ => Err("its proxy must be http, https or socks5".into()),
    }
}

fn tunnel<C>(proxy: &Uri, connector: C) -> Result<Tunnel<C>, BoxError> {
    let tunnel = Tunnel::new(proxy.clone(), connector);
    let Some((login, _)) = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@')) else {
        return Ok(tunnel);
    };
    let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
    Ok(tunnel.with_auth(HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(login)))?))
}

fn boxed<C>(connector: C) -> Dialer
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + 'static,
    C::Response: hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
{
    let erase = |stream| Box::new(TokioIo::new(stream)) as Box<dyn Stream>;
    BoxCloneService::new(connector.map_response(erase).map_err(Into::into))
}
