//! `/v1/models`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use crate::app::{App, PathName};
use crate::error::ApiError;
use crate::respond;

pub async fn list(State(app): State<Arc<App>>) -> Response {
    let cards: Vec<_> = app.settings.model_names.iter().map(|name| card(&app, name)).collect();
    respond::json(json!({"object": "list", "data": cards}).to_string())
}

pub async fn retrieve(State(app): State<Arc<App>>, name: PathName) -> Result<Response, ApiError> {
    Ok(respond::json(card(&app, app.model_in_path(name)?).to_string()))
}

fn card(app: &App, name: &str) -> Value {
    let mut card = json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": app.conventions.server_name,
        "max_model_len": app.engine.context(),
    });
    if app.conventions.model_lineage {
        // MindIE's clients tell the base model from adapters by this string.
        card["parent"] = "null".into();
        card["root"] = app.settings.deployment.weight_path.as_str().into();
    }
    card
}
