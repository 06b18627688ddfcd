//! OpenAI's protocol, with vLLM's extensions.

mod answer;
mod chat;
mod completions;
mod conversation;
mod logprobs;
mod models;
mod prompts;
mod reply;
mod tokenize;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use axum::routing::{get, post};
use jumar_engine::Request;

use self::reply::{Format, Reply};
use crate::Dialect;
use crate::app::App;
use crate::error::ApiError;
use crate::fields::{Delivery, read_options};
use crate::job::Call;
use crate::json::Json;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::Chat>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
}

async fn generate<F: Format>(call: Call, body: Body) -> Result<Response, ApiError> {
    let app = &call.app;
    let ((mut request, delivery, format), lease) = app.intake.read(body, parse::<F>).await?;
    let model = app.model_name(delivery.model.as_deref())?.to_owned();
    if app.settings.dialect == Dialect::OpenAi {
        request.stopping.max_tokens = request.stopping.max_tokens.or(F::DEFAULT_MAX_TOKENS);
    }
    let job = call.start(request, lease).await?;
    Reply::new(job, format, model, delivery).send().await
}

fn parse<F: Format>(json: &Json) -> Result<(Request, Delivery, F), ApiError> {
    let (mut request, delivery) = read_options(json)?;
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
