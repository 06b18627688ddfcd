//! OpenAI's protocol, with vLLM's extensions.

mod chat;
mod completions;
mod conversation;
mod envelope;
mod logprobs;
mod models;
mod prompts;
mod token_names;
mod tokenize;
mod tools;
mod view;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use jumar_frontend::Request;

use self::chat::Chat;
use self::completions::Completions;
use self::envelope::{ChoiceFormat, OpenAi};
use super::fields::{ReplyOptions, read_options, refuse_unsupported};
use crate::app::App;
use crate::call::Call;
use crate::error::ApiError;
use crate::json::Json;
use crate::openapi::{Routes, about};
use crate::reply::{Submission, respond};

pub fn routes() -> Routes {
    Routes::new()
        .post("/v1/chat/completions", generate::<Chat>, Chat::describe())
        .post("/v1/completions", generate::<Completions>, Completions::describe())
        .get("/v1/models", models::list, about("The names that the model is served under"))
        .get("/v1/models/{*name}", models::retrieve, about("The model, by one of its names"))
        .merge(tokenize::routes())
}

async fn generate<F: ChoiceFormat>(
    State(app): State<Arc<App>>,
    call: Call,
    body: Body,
) -> Result<Response, ApiError> {
    let engine = app.engine.clone();
    let read = move |json: &Json| {
        let (mut request, options, format) = parse::<F>(json)?;
        request.echo_bytes = format.echo_bytes(&request, engine.tokenizer());
        Ok((request, options, format))
    };
    let limit = app.engine.prompt_limit();
    let reword = move |error: ApiError| error.in_openai_words(limit);
    let ((mut request, options, format), lease) =
        app.bodies.read(body, read).await.map_err(reword)?;
    let model = app.model_name(options.model.as_deref())?.to_owned();
    let max_tokens = &mut request.stopping.max_tokens;
    *max_tokens = max_tokens.or(F::default_max_tokens(app.conventions));

    let (stream, reword) = (options.stream, Box::new(reword));
    let protocol = OpenAi::new(format, options, model, &call.log);
    respond(app, call, Submission { request, protocol, stream, timeout: None, reword }, lease).await
}

fn parse<F: ChoiceFormat>(json: &Json) -> Result<(Request, ReplyOptions, F), ApiError> {
    refuse_unsupported(json)?;
    let (mut request, options) = read_options(json)?;
    let format = F::read(json, &mut request)?;
    Ok((request, options, format))
}

/// For the fuzzer: `body` read as a chat and as a completion, or the status and text of a refusal.
pub fn parse_both_ways(body: &[u8]) -> [Result<Request, (u16, String)>; 2] {
    fn one<F: ChoiceFormat>(body: &[u8]) -> Result<Request, (u16, String)> {
        let parsed = Json::new(&mut body.to_vec(), 1 << 16).and_then(|json| parse::<F>(&json));
        parsed.map(|(request, ..)| request).map_err(|error| (error.status.into(), error.message))
    }
    [one::<Chat>(body), one::<Completions>(body)]
}
