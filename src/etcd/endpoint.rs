//! Parses and prints the address of an etcd member.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub enum Endpoint {
    Tcp(TcpEndpoint),
    /// The member listens on a Unix socket, without TLS.
    Socket(PathBuf),
}

#[derive(Clone, Debug)]
pub struct TcpEndpoint {
    /// An IPv6 address keeps its brackets.
    pub(super) host: String,
    pub(super) port: u16,
    /// This is `None` if the endpoint has no scheme. In that case, TLS is used if any TLS setting is given.
    pub(super) secure: Option<bool>,
}

impl std::str::FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("unix://").filter(|path| path.starts_with('/')) {
            return Ok(Self::Socket(path.into()));
        }
        if text.contains('@') {
            return Err("an endpoint has a user name in it; set the etcd user and password on their own".to_owned());
        }
        let invalid = || {
            format!("{text:?} is not an endpoint; write host:port, http://host:port, https://host:port or unix:///path")
        };
        let (secure, address) = match text.split_once("://") {
            None => (None, text),
            Some((scheme, address)) if scheme.eq_ignore_ascii_case("http") => (Some(false), address),
            Some((scheme, address)) if scheme.eq_ignore_ascii_case("https") => (Some(true), address),
            Some(_) => return Err(invalid()),
        };
        let authority: http::uri::Authority = address.trim_end_matches('/').parse().map_err(|_| invalid())?;
        let host = authority.host();
        let port = if authority == host { Some(2379) } else { authority.port_u16() };
        match port {
            Some(port @ 1..) if !host.is_empty() && !host.contains([',', ';']) => {
                Ok(Self::Tcp(TcpEndpoint { host: host.to_owned(), port, secure }))
            }
            _ => Err(invalid()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(TcpEndpoint { host, port, .. }) => write!(out, "{host}:{port}"),
            Self::Socket(path) => write!(out, "unix://{}", path.display()),
        }
    }
}
