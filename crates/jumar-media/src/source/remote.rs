//! Downloads, bounded in time, size and reach.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::Agent;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use super::address::{is_listed, may_connect};
use super::{Access, read_bounded};
use crate::Error;
use crate::error::brief;

const MAX_REDIRECTS: u32 = 5;

/// What a browser would escape in a pasted URL, besides everything outside ASCII.
const UNESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub(super) fn fetch(
    url: &str,
    max_bytes: u64,
    access: &Access,
    timeout: Duration,
) -> Result<Vec<u8>, Error> {
    let explain = |error| explain(error, timeout);
    let url = utf8_percent_encode(url, UNESCAPED).to_string();
    let response = agent(access, timeout).get(url).call().map_err(explain)?;
    let body = response.into_body();
    let declared = body.content_length();
    read_bounded(body.into_reader(), declared, max_bytes, |error| explain(error.into()))
}

fn agent(access: &Access, timeout: Duration) -> Agent {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is quick to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let config = Config::builder()
        // A proxy from the environment would look names up itself, out of the guard's sight.
        .proxy(None)
        .timeout_global(Some(timeout))
        .max_redirects(MAX_REDIRECTS)
        .user_agent(concat!("jumar/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls)
        .build();
    Agent::with_parts(config, DefaultConnector::new(), Guard(access.clone()))
}

/// The address rule, placed in the resolver. There it sees every redirect, and the addresses that
/// it passes are the ones dialled, with no second lookup that could answer differently.
#[derive(Debug)]
struct Guard(Access);

impl Resolver for Guard {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let (host, listed) = (uri.host().unwrap_or_default(), &self.0.domains);
        if !listed.is_empty() && !is_listed(host, listed) {
            return Err(ureq::Error::Other(Box::new(Error::UnlistedHost { host: brief(host) })));
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        if may_connect(host, addresses.iter().map(|address| address.ip()), listed) {
            Ok(addresses)
        } else {
            Err(ureq::Error::Other(Box::new(Error::PrivateHost { host: brief(host) })))
        }
    }
}

fn explain(error: ureq::Error, limit: Duration) -> Error {
    match error {
        ureq::Error::Timeout(_) => Error::TimedOut { doing: "fetching the URL", limit },
        ureq::Error::TooManyRedirects => Error::TooManyRedirects { limit: MAX_REDIRECTS },
        ureq::Error::StatusCode(status) => Error::unreachable(format!("HTTP status {status}")),
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
            Error::unreachable("it, or a redirect from it, is not a valid http(s) URL")
        }
        ureq::Error::Io(error) => Error::unreachable(error),
        ureq::Error::Other(error) => error.downcast().map_or_else(Error::unreachable, |ours| *ours),
        other => Error::unreachable(other),
    }
}
