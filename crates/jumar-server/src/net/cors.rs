//! Which web pages a browser lets call the server.

use std::str::FromStr;
use std::time::Duration;

use axum::http::{HeaderName, HeaderValue, Method, Uri, header};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::SettingError;

/// How long a browser may remember the answer to a preflight request.
const MAX_AGE: Duration = Duration::from_secs(600);
/// Headers of a reply that a page may read, beyond the standard few.
const EXPOSED: [&str; 4] = ["retry-after", "x-should-retry", "x-request-id", "requestuuid"];

/// Cross-origin access, as vLLM's flags give it. In each list, `*` stands for any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cors {
    /// `--allowed-origins`, each such as `https://app.example:8443`.
    pub origins: Vec<String>,
    /// `--allowed-methods`.
    pub methods: Vec<String>,
    /// `--allowed-headers`.
    pub headers: Vec<String>,
    /// `--allow-credentials`: a page may have the browser send its cookies and client certificate.
    pub credentials: bool,
}

impl Cors {
    /// The origins as a browser spells them, or `None` for any.
    pub(super) fn allowed_origins(&self) -> Result<Option<Vec<HeaderValue>>, SettingError> {
        list("--allowed-origins", &self.origins, origin)
    }

    pub(super) fn layer(&self) -> Result<CorsLayer, SettingError> {
        let origins = match self.allowed_origins()? {
            Some(origins) => AllowOrigin::list(origins),
            None if self.credentials => {
                let problem = "with --allow-credentials, any site could act as its visitor; \
                               name the origins";
                return Err(SettingError::new("--allowed-origins", "*", problem));
            }
            None => AllowOrigin::any(),
        };
        let method = |text: &str| Method::from_str(&text.to_uppercase()).or(Err("not a method"));
        let name = |text: &str| HeaderName::from_str(text).or(Err("not the name of a header"));
        let methods = list("--allowed-methods", &self.methods, method)?;
        let mut headers = list("--allowed-headers", &self.headers, name)?;
        // No JSON can be sent without it, so vLLM always allows it too.
        headers.iter_mut().for_each(|names| names.push(header::CONTENT_TYPE));
        // To a browser, a literal `*` does not cover `Authorization`. So "any" repeats the request.
        Ok(CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(methods.map_or_else(AllowMethods::mirror_request, AllowMethods::list))
            .allow_headers(headers.map_or_else(AllowHeaders::mirror_request, AllowHeaders::list))
            .allow_credentials(self.credentials)
            .expose_headers(EXPOSED.map(HeaderName::from_static))
            .max_age(MAX_AGE))
    }
}

/// The items of a flag, or `None` for any.
fn list<T>(
    flag: &str,
    items: &[String],
    parse: impl Fn(&str) -> Result<T, &'static str>,
) -> Result<Option<Vec<T>>, SettingError> {
    if items.iter().any(|item| item == "*") {
        return Ok(None);
    }
    let parse = |item: &String| parse(item).map_err(|why| SettingError::new(flag, item, why));
    items.iter().map(parse).collect::<Result<_, _>>().map(Some)
}

/// Origins are compared as text, so this is spelt as a browser would send it.
fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    const WRONG: &str = "an origin is a scheme, a host and perhaps a port, as in \
                         http://localhost:3000, with no path and no wildcard";
    let uri = Uri::from_str(&text.to_lowercase()).or(Err(WRONG))?;
    let (Some(scheme), Some(host)) = (uri.scheme_str(), uri.host()) else { return Err(WRONG) };
    if text.contains(['*', '@', '?']) || uri.path() != "/" {
        return Err(WRONG);
    }
    let origin = match (scheme, uri.port_u16()) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    };
    HeaderValue::try_from(origin).or(Err(WRONG))
}
