//! Keeping web pages away from a server that has no API key.
//!
//! A loopback address keeps other machines out, but not a page in the operator's own browser. Any
//! page may send a POST anywhere, which its `Origin` header gives away. A page whose domain has been
//! pointed at 127.0.0.1 may read the reply too, and only its `Host` header gives that away.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::SettingError;
use crate::error::{ApiError, shorten};

/// Which `Host` and `Origin` headers a listener accepts. In each list, `None` stands for any.
pub struct HostCheck {
    /// Host names besides `localhost`. An IP address needs no entry, as nobody can redirect one.
    pub(super) hosts: Option<Vec<String>>,
    /// The hosts of proxies, which serve our page under their own name and may rewrite `Host`.
    pub(super) proxies: Vec<String>,
    /// The origins that CORS allows.
    pub(super) origins: Option<Vec<HeaderValue>>,
}

/// The names in `--allowed-hosts`, without their ports. `*` stays as it is.
pub fn parse(hosts: &[String]) -> Result<Vec<String>, SettingError> {
    let parse = |text: &String| match host_of(text) {
        Some(host) if host == "*" || !host.contains('*') => Ok(host),
        _ => {
            let problem = "a host is a name such as llm.example, with no scheme, path or wildcard";
            Err(SettingError::new("--allowed-hosts", text, problem))
        }
    };
    hosts.iter().map(parse).collect()
}

fn host_of(authority: &str) -> Option<String> {
    let parsed = Authority::from_str(authority).ok().filter(|_| !authority.contains('@'))?;
    Some(parsed.host().trim_end_matches('.').to_ascii_lowercase())
}

impl HostCheck {
    /// The layer that refuses all others.
    pub async fn guard(
        State(check): State<Arc<Self>>,
        request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        let [host, origin] = [header::HOST, header::ORIGIN].map(|name| {
            let value = request.headers().get(name);
            value.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let refusal = |header: &str, value: &str, flag: &str| {
            let message =
                format!("{header}: {:?} is not allowed; add it to {flag}", shorten(value));
            Err(ApiError::unread(StatusCode::FORBIDDEN, message))
        };
        match (host.as_deref(), origin.as_deref()) {
            (Some(host), _) if !check.allows_host(host) => refusal("Host", host, "--allowed-hosts"),
            (host, Some(origin)) if !check.allows_origin(origin, host) => {
                refusal("Origin", origin, "--allowed-origins")
            }
            _ => Ok(next.run(request).await),
        }
    }

    fn allows_host(&self, authority: &str) -> bool {
        let Some(hosts) = &self.hosts else { return true };
        host_of(authority).is_some_and(|host| {
            let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            is_address || host.rsplit('.').next() == Some("localhost") || hosts.contains(&host)
        })
    }

    fn allows_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let is_own = origin.split_once("://").is_some_and(|(_, authority)| {
            host.is_some_and(|host| host.eq_ignore_ascii_case(authority))
                || host_of(authority).is_some_and(|name| self.proxies.contains(&name))
        });
        is_own || self.origins.as_ref().is_none_or(|all| all.iter().any(|listed| listed == origin))
    }
}
