//! The id of a request, and its one line in the log.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use super::usage::JobSummary;
use crate::error::{ApiError, Cause, shorten};

/// nginx's status for a client that left before its reply began.
const CLIENT_LEFT: u16 = 499;
const REQUEST_ID: &str = "x-request-id";
const LONGEST_ALIAS: usize = 256;

/// Shared by the route and its job. The line is written when the last of them lets go, which
/// happens however the request ends.
pub struct RequestLog {
    pub id: String,
    /// What the client calls it, in a `req-id` header and in the body.
    aliases: [OnceLock<String>; 2],
    /// The client's `X-Request-Id`, which follows a request through proxies and their logs.
    trace_id: Option<HeaderValue>,
    pub arrived: Instant,
    method: Method,
    path: String,
    status: OnceLock<StatusCode>,
    error: OnceLock<ApiError>,
    summary: OnceLock<JobSummary>,
}

/// The layer that gives each request its [`RequestLog`].
pub async fn attach(mut request: Request, next: Next) -> Response {
    let log = Arc::new(RequestLog {
        id: format!("{:032x}", rand::random::<u128>()),
        aliases: Default::default(),
        trace_id: request.headers().get(REQUEST_ID).filter(|id| !id.is_empty()).cloned(),
        arrived: Instant::now(),
        method: request.method().clone(),
        path: shorten(request.uri().path()).into_owned(),
        status: OnceLock::new(),
        error: OnceLock::new(),
        summary: OnceLock::new(),
    });
    request.extensions_mut().insert(log.clone());

    let mut response = next.run(request).await;
    log.status.get_or_init(|| response.status());
    if let Some(error) = response.extensions().get::<ApiError>() {
        log.note_error(error);
    }
    if let Ok(id) = HeaderValue::from_str(&log.id) {
        response.headers_mut().insert(REQUEST_ID, log.trace_id.as_ref().unwrap_or(&id).clone());
        response.headers_mut().insert("requestuuid", id);
    }
    response
}

impl RequestLog {
    /// Takes the client's own id for the request from `field`.
    pub fn add_alias(&self, field: &str, id: &[u8]) -> Result<(), ApiError> {
        if !(1..=LONGEST_ALIAS).contains(&id.len()) || !id.iter().all(u8::is_ascii_graphic) {
            let problem = format!("must be 1 to {LONGEST_ALIAS} ASCII characters, with no spaces");
            return Err(ApiError::invalid(field, problem));
        }
        let slot = &self.aliases[usize::from(self.alias().is_some())];
        slot.get_or_init(|| String::from_utf8_lossy(id).into_owned());
        Ok(())
    }

    /// The first id that the client gave.
    pub fn alias(&self) -> Option<&str> {
        self.aliases[0].get().map(String::as_str)
    }

    /// Whether `id` is one of the client's, or ours with any prefix that a protocol gave it.
    pub fn goes_by(&self, id: &str) -> bool {
        let is_ours = id.len() <= LONGEST_ALIAS && id.ends_with(&self.id);
        is_ours || self.aliases.iter().flat_map(OnceLock::get).any(|own| own == id)
    }

    pub fn note_error(&self, error: &ApiError) {
        self.error.get_or_init(|| error.clone());
    }

    pub fn note_summary(&self, summary: JobSummary) {
        self.summary.get_or_init(|| summary);
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let (status, error, summary) = (self.status.get(), self.error.get(), self.summary.get());
        // Probes and scrapes would drown the rest.
        if self.method == Method::GET && status.is_some_and(StatusCode::is_success) {
            return;
        }
        let fault = error.filter(|error| error.status.is_server_error());
        let outcome = match (fault, error) {
            (Some(_), _) => "failed",
            (_, Some(error)) if error.cause != Some(Cause::Cancelled) => "refused",
            _ if status.is_none() || summary.is_some_and(|summary| !summary.complete) => {
                "cancelled"
            }
            _ => "answered",
        };
        let millis = |time: Duration| time.as_millis() as u64;
        let trace_id = self.trace_id.as_ref().map(|id| String::from_utf8_lossy(id.as_bytes()));
        // Fields that are strings are written in quotes, with escapes. The message is not.
        tracing::info!(
            id = %self.id,
            client_id = self.alias(),
            request_id = trace_id.as_deref().map(shorten).as_deref(),
            status = status.map_or(CLIENT_LEFT, StatusCode::as_u16),
            %outcome,
            // The message of a refusal can quote the prompt, so only its field is logged.
            field = error.and_then(|error| error.param.as_deref()),
            fault = fault.map(|fault| fault.message.as_str()),
            prompt_tokens = summary.map(|summary| summary.tokens.prompt),
            cached_tokens = summary.map(|summary| summary.tokens.cached),
            generated_tokens = summary.map(|summary| summary.tokens.generated),
            first_token_ms = summary.and_then(|summary| summary.first_token).map(millis),
            total_ms = millis(self.arrived.elapsed()),
            "{} {}",
            self.method,
            self.path.escape_debug(),
        );
    }
}
