//! Parses and prints the address of an etcd member.

use std::fmt;

#[derive(Clone, Debug)]
pub struct Endpoint {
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
        if text.contains('@') {
            return Err("an endpoint has a user name in it; set the etcd user and password on their own".to_owned());
        }
        let invalid = || format!("{text:?} is not an endpoint; write host:port, http://host:port or https://host:port");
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
            Some(port) if !host.is_empty() && !host.contains([',', ';']) => {
                Ok(Self { host: host.to_owned(), port, secure })
            }
            _ => Err(invalid()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}
