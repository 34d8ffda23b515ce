//! Chooses the proxy for connections to the API server, following Go's rules.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// A kubeconfig's `proxy_url` is always used. If there is none, the proxy comes from the environment, which `variable`
/// reads.
pub fn choose(
    server: &Uri,
    proxy_url: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, String> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|text| !text.trim().is_empty())
    };
    let is_secure = server.scheme_str() == Some("https");
    let (origin, url) = match proxy_url {
        Some(url) => ("its proxy-url", url.to_owned()),
        None => {
            let name = if is_secure { "HTTPS_PROXY" } else { "HTTP_PROXY" };
            let is_exempt = is_loopback(server) || variable("NO_PROXY").is_some_and(|list| is_listed(server, &list));
            let Some(url) = variable(name).filter(|_| !is_exempt) else { return Ok(None) };
            (name, url)
        }
    };
    // A password may contain an `@`, and the matcher would end the login at the first `@`.
    let url = url.trim().replacen('@', "%40", url.matches('@').count().saturating_sub(1));
    let proxy = Matcher::builder().all(url).build().intercept(server);
    // The error does not quote the URL, because the URL may hold a login.
    match proxy.filter(|proxy| !proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks4"))) {
        Some(proxy) => Ok(Some(proxy)),
        None => Err(format!("{origin} must be the URL of an http, https or socks5 proxy")),
    }
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn is_listed(server: &Uri, no_proxy: &str) -> bool {
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("https") { 443 } else { 80 });
    let mut hosts = Vec::new();
    for entry in no_proxy.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        // Unlike the matcher, Go accepts a port after a host, and `*.` before a domain.
        let host = match entry.parse::<http::uri::Authority>().ok().and_then(|both| both.port_u16()) {
            _ if entry == "*" => return true,
            Some(listed) if listed != port => continue,
            Some(_) => entry.rsplit_once(':').map_or(entry, |(host, _)| host),
            None => entry,
        };
        hosts.push(host.trim_start_matches('*').trim_matches(['[', ']']).to_lowercase());
    }
    Matcher::builder().all("proxy").no(hosts.join(",")).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(server: &str, proxy_url: Option<&str>, variables: &[(&str, &str)]) -> Option<String> {
        let variable =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).to_owned());
        choose(&server.parse().unwrap(), proxy_url, variable).unwrap().map(|proxy| proxy.uri().to_string())
    }

    #[test]
    fn the_scheme_picks_the_variable_and_the_kubeconfig_overrides_all() {
        let variables = [("HTTPS_PROXY", " "), ("https_proxy", " secure:1 "), ("HTTP_PROXY", "http://plain:2")];
        assert_eq!(proxy_for("https://api.example", None, &variables).unwrap(), "http://secure:1/");
        assert_eq!(proxy_for("http://api.example", None, &variables).unwrap(), "http://plain:2/");
        assert_eq!(proxy_for("https://127.0.0.1:6443", None, &variables), None);
        assert_eq!(
            proxy_for("https://[::1]", Some("socks5://own:3"), &[("NO_PROXY", "*")]).unwrap(),
            "socks5://own:3/"
        );
    }

    #[test]
    fn no_proxy_takes_what_go_takes() {
        for (server, list, is_direct) in [
            ("api.example.com:6443", "a,, API.example.com ,", true),
            ("api.example.com:6443", "*.example.com", true),
            ("api.example.com:6443", "example.com:6443", true),
            ("api.example.com:6443", "example.com:443,ample.com,,", false),
            ("192.0.2.7", "192.0.2.0/24", true),
            ("192.0.2.7", "*", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:6443", "2001:db8::1", true),
            ("[2001:db8::1]:6443", "2001:db8:1::/48", false),
        ] {
            let proxy = proxy_for(&format!("https://{server}"), None, &[("HTTPS_PROXY", "p:1"), ("NO_PROXY", list)]);
            assert_eq!(proxy.is_none(), is_direct, "{server} with {list}");
        }
    }
}
