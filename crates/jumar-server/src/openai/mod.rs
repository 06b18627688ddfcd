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

use axum::body::Body;
use axum::response::Response;
use jumar_engine::Request;

use self::chat::Chat;
use self::completions::Completions;
use self::reply::{Format, Reply};
use crate::Dialect;
use crate::error::ApiError;
use crate::fields::{Delivery, read_options};
use crate::job::Call;
use crate::json::Json;
use crate::openapi::{Routes, about};

pub fn routes() -> Routes {
    Routes::new()
        .post("/v1/chat/completions", generate::<Chat>, Chat::describe())
        .post("/v1/completions", generate::<Completions>, Completions::describe())
        .get("/v1/models", models::list, about("The names that the model is served under"))
        .get("/v1/models/{*name}", models::retrieve, about("The model, by one of its names"))
        .merge(tokenize::routes())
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
    [one::<Chat>(body), one::<Completions>(body)]
}
