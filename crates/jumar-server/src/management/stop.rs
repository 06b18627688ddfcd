//! `/stopService`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use tokio::time::timeout;

use crate::app::App;
use crate::call::log::RequestLog;
use crate::error::ApiError;
use crate::net::Peer;
use crate::openapi::{Routes, about};

/// What `?mode=Force` leaves to requests in progress.
const FORCED_DRAIN: Duration = Duration::from_secs(5);
/// What is left after the drain for the last words on each connection.
pub const PARTING_TIME: Duration = Duration::from_secs(2);

pub fn routes(is_loopback: bool) -> Routes {
    let summary = "Refuse new requests, finish the others and exit; ?mode=Force waits only 5 s";
    let stop = async move |app, head| stop(app, head, is_loopback).await;
    Routes::new().get("/stopService", stop, about(summary).empty())
}

async fn stop(State(app): State<Arc<App>>, head: Parts, is_loopback: bool) -> Result<(), ApiError> {
    let peer = head.extensions.get().copied().unwrap_or_default();
    let tenant = RequestLog::of(&head.extensions)?.tenant()?;
    if tenant.name.is_some() && !tenant.is_operator() {
        let message = "/stopService takes only a key from --api-key, and none from --api-key-file";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    check_caller(is_loopback, tenant.is_operator(), peer)?;
    // It is a GET, which a link checker could probe, and a page could load as an image.
    if head.method != Method::GET || is_from_a_browser(&head.headers) {
        let message = "/stopService takes only a GET, and none from a web browser; use curl";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let mut query = head.uri.query().unwrap_or_default().split('&');
    let forced = query.any(|pair| pair.eq_ignore_ascii_case("mode=force"));
    let limit = if forced { FORCED_DRAIN } else { app.settings.drain_timeout };
    if !app.active.close() {
        return Err(ApiError::internal("the server is stopping already"));
    }
    tracing::info!("stopping, as /stopService asked");
    // A task of its own goes on even if the caller does not wait for the answer.
    tokio::spawn(drain(app, limit)).await.map_err(ApiError::internal)
}

/// The caller's own address proves nothing, since a proxy on this machine would have the same.
fn check_caller(is_loopback: bool, is_operator: bool, peer: Peer) -> Result<(), ApiError> {
    if is_loopback || is_operator || peer.certificate.is_some() {
        return Ok(());
    }
    let message = "/stopService is off on a port that other machines can reach, unless callers show \
                   a key from --api-key or a TLS certificate; send the process SIGTERM instead";
    Err(ApiError::new(StatusCode::FORBIDDEN, message))
}

/// Over plain HTTP a page can keep back all of these but the browser's name.
fn is_from_a_browser(headers: &HeaderMap) -> bool {
    let agent = headers.get(header::USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
    let agent = String::from_utf8_lossy(agent);
    agent.starts_with("Mozilla/") && !agent.contains("PowerShell/")
        || ["origin", "referer", "sec-fetch-site"]
            .into_iter()
            .any(|name| headers.contains_key(name))
}

async fn drain(app: Arc<App>, limit: Duration) {
    if timeout(limit, app.active.emptied()).await.is_err() {
        let (left, seconds) = (app.active.abort(), limit.as_secs_f32());
        tracing::warn!("ending {left} requests that were still in progress after {seconds} s");
    }
    _ = app.stopped.set(());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_the_network_only_a_key_or_a_certificate_can_stop_the_service() {
        let (stranger, certified) =
            (Peer::default(), Peer { certificate: Some([7; 32]), reached: None });
        assert_eq!(check_caller(false, false, stranger).unwrap_err().status, StatusCode::FORBIDDEN);
        for (is_loopback, is_operator, peer) in
            [(true, false, stranger), (false, true, stranger), (false, false, certified)]
        {
            assert!(check_caller(is_loopback, is_operator, peer).is_ok());
        }
    }
}
