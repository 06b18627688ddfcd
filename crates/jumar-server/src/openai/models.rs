//! `/v1/models`.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};

use crate::app::App;
use crate::error::ApiError;
use crate::respond;

pub async fn list(State(app): State<Arc<App>>) -> Response {
    let cards: Vec<_> = app.model_names.iter().map(|name| card(&app, name)).collect();
    respond::json(json!({"object": "list", "data": cards}).to_string())
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
    Ok(respond::json(card(&app, app.model_name(Some(&name))?).to_string()))
}

fn card(app: &App, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "jumar",
        "max_model_len": app.engine.context(),
    })
}
