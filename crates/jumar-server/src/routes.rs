//! Which routes a listener has, and those that belong to no protocol.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{from_fn, from_fn_with_state, map_response_with_state};
use axum::response::IntoResponse;

use crate::app::App;
use crate::error::{ApiError, shorten};
use crate::net::Plane;
use crate::openapi::{Routes, about};
use crate::{auth, dialect, metrics, openai, page, record};

pub fn router(app: &Arc<App>, planes: &[Plane]) -> Router {
    let (mut open, mut guarded) = (Routes::new(), Routes::new());
    if planes.contains(&Plane::Inference) {
        guarded = guarded.map(|router| router.merge(openai::routes()));
        guarded = guarded.merge(page::routes());
        open = open.map(page::assets);
    }
    if planes.contains(&Plane::Inference) || planes.contains(&Plane::Management) {
        open = open.get("/health", health, about("Whether the engine is running").empty());
    }
    if planes.contains(&Plane::Metrics) {
        open = open.get("/metrics", scrape, about("Metrics for Prometheus").text());
    }
    guarded
        .map(|router| {
            router.fallback(not_found).layer(from_fn_with_state(app.clone(), auth::guard))
        })
        .keyed()
        .merge(open)
        .finish()
        .method_not_allowed_fallback(wrong_method)
        .layer(map_response_with_state(app.settings.dialect.voice(), dialect::retell))
        .layer(from_fn(record::keep))
        .with_state(app.clone())
}

async fn health(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    Ok(app.engine.health()?)
}

async fn scrape(State(app): State<Arc<App>>) -> Result<impl IntoResponse, ApiError> {
    let text = app.metrics.scrape(&app.engine.stats()).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}

async fn not_found(uri: Uri) -> ApiError {
    let message = format!("{}: route not found on this port", shorten(uri.path()));
    ApiError::unread(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{}: method {method} is not allowed", shorten(uri.path()));
    ApiError::unread(StatusCode::METHOD_NOT_ALLOWED, message)
}
