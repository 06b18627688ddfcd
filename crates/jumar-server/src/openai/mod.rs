//! OpenAI's protocol, with vLLM's extensions.

mod answer;
mod chat;
mod completions;
mod content;
mod conversation;
mod logprobs;
mod models;
mod options;
mod prompts;
mod reply;
mod tokenize;
mod unsupported;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use jumar_engine::Request;

use self::options::{Delivery, Options};
use self::reply::{Format, Reply};
use crate::app::App;
use crate::error::ApiError;
use crate::job::Job;
use crate::json::Json;
use crate::record::Record;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::Chat>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
}

async fn generate<F: Format>(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    body: Body,
) -> Result<Response, ApiError> {
    let attempt = app.metrics.receive();
    let ((request, delivery, format), lease) = app.intake.read(body, parse::<F>).await?;
    let model = app.model_name(delivery.model.as_deref())?.to_owned();
    let job = Job::start(app, record, attempt, request, lease).await?;
    Reply::new(job, format, model, delivery).send().await
}

fn parse<F: Format>(json: &Json) -> Result<(Request, Delivery, F), ApiError> {
    unsupported::refuse(json)?;
    let (mut request, delivery) = json.read::<Options>()?.split()?;
    let format = F::read(json, &mut request)?;
    Ok((request, delivery, format))
}

/// For the fuzzer: `body` read as a chat and as a completion, or the status and text of a refusal.
pub fn parse_both_ways(body: &[u8]) -> [Result<Request, (u16, String)>; 2] {
    fn one<F: Format>(body: &[u8]) -> Result<Request, (u16, String)> {
        let parsed = Json::new(body).and_then(|json| parse::<F>(&json));
        parsed.map(|(request, ..)| request).map_err(|error| (error.status.into(), error.message))
    }
    [one::<chat::Chat>(body), one::<completions::Completions>(body)]
}
