//! Chooses a proxy from the environment as curl does.
//!
//! `ureq` speaks HTTP and SOCKS to the proxy. Its own choice ignores the scheme of the URL, goes
//! direct if a variable is malformed, and takes each entry of `no_proxy` literally.

use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

/// The proxy for `endpoint`, if there is one, or else the name of the variable that is malformed.
pub fn choose(
    endpoint: &str,
    env: impl Fn(&'static str) -> Option<String>,
) -> Result<Option<Proxy>, &'static str> {
    let endpoint: Uri = endpoint.parse().unwrap_or_default();
    let by_scheme = match endpoint.scheme_str() {
        Some("http") => ["http_proxy", "HTTP_PROXY"],
        _ => ["https_proxy", "HTTPS_PROXY"],
    };
    let mut variables = by_scheme.into_iter().chain(["all_proxy", "ALL_PROXY"]);
    let Some((name, url)) = variables.find_map(|name| Some((name, env(name)?))) else {
        return Ok(None);
    };
    let given = Proxy::new(&url).map_err(|_| name)?;
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(username) = given.username() {
        proxy = proxy.username(username).password(given.password().unwrap_or_default());
    }

    let host = endpoint.host().unwrap_or_default();
    let exempt = env("no_proxy").or_else(|| env("NO_PROXY")).unwrap_or_default();
    for entry in exempt.split([',', ' ', '\t']).filter(|entry| !entry.is_empty()) {
        // A domain stands for itself and for all that is under it.
        let domain = entry.trim_start_matches("*.").trim_matches('.');
        proxy = match is_in_network(host, entry) {
            Some(true) => proxy.no_proxy(host),
            _ => proxy.no_proxy(domain).no_proxy(&format!(".{domain}")),
        };
    }
    proxy.build().map(Some).map_err(|_| name)
}

/// Whether `host` is in a network such as `10.0.0.0/8` or `::1`, if both are addresses.
fn is_in_network(host: &str, network: &str) -> Option<bool> {
    let (address, length) = network.split_once('/').unwrap_or((network, "128"));
    let common = match (host.trim_matches(['[', ']']).parse().ok()?, address.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(common >= length.parse().ok()?)
}
