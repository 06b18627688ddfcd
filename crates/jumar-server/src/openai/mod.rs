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

use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use jumar_engine::Request;
use tokio::time::timeout;

use self::chat::Chat;
use self::completions::Completions;
use self::reply::{Format, Reply};
use crate::Dialect;
use crate::error::ApiError;
use crate::fields::{Delivery, read_options, refuse_unsupported};
use crate::job::Call;
use crate::json::Json;
use crate::openapi::{Routes, about};
use crate::respond::{self, KEEP_ALIVE, keep_alive};

pub fn routes() -> Routes {
    Routes::new()
        .post("/v1/chat/completions", generate::<Chat>, Chat::describe())
        .post("/v1/completions", generate::<Completions>, Completions::describe())
        .get("/v1/models", models::list, about("The names that the model is served under"))
        .get("/v1/models/{*name}", models::retrieve, about("The model, by one of its names"))
        .merge(tokenize::routes())
}

async fn generate<F: Format>(call: Call, body: Body) -> Result<Response, ApiError> {
    let app = call.app.clone();
    let engine = app.engine.clone();
    let read = move |json: &Json| {
        let (mut request, delivery, format) = parse::<F>(json)?;
        request.echo_bytes = format.echo_bytes(&request, engine.tokenizer());
        Ok((request, delivery, format))
    };
    let limit = app.engine.prompt_limit();
    let reword = move |error: ApiError| error.in_openai_words(limit);
    let ((mut request, delivery, format), lease) =
        app.intake.read(body, read).await.map_err(reword)?;
    let model = app.model_name(delivery.model.as_deref())?.to_owned();
    if app.settings.dialect == Dialect::OpenAi {
        request.stopping.max_tokens = request.stopping.max_tokens.or(F::DEFAULT_MAX_TOKENS);
    }

    let (is_streamed, record) = (delivery.stream, call.record.clone());
    let mut starting = Box::pin(async move {
        let echo_bytes = request.echo_bytes as usize;
        let job = call.start(request, lease).await.map_err(reword)?;
        Ok::<_, ApiError>(Reply::new(job, format, model, delivery, echo_bytes))
    });
    if !is_streamed {
        return starting.await?.whole().await;
    }
    let interval = app.settings.sse_keep_alive.unwrap_or(Duration::MAX);
    if let Ok(reply) = timeout(interval, &mut starting).await {
        return Ok(respond::events(keep_alive(reply?.events(), interval)));
    }

    // The request still waits for memory, a picture or a grammar. Its status cannot wait any longer,
    // so a refusal will have to be an event.
    let events = starting.map(move |started| match started {
        Ok(reply) => reply.events().left_stream(),
        Err(error) => {
            record.note_error(&error);
            stream::iter([reply::failure(&error, app.settings.dialect)]).right_stream()
        }
    });
    let first = stream::iter([Ok(KEEP_ALIVE.into())]);
    Ok(respond::events(first.chain(keep_alive(events.flatten_stream(), interval))))
}

fn parse<F: Format>(json: &Json) -> Result<(Request, Delivery, F), ApiError> {
    refuse_unsupported(json)?;
    let (mut request, delivery) = read_options(json)?;
    let format = F::read(json, &mut request)?;
    Ok((request, delivery, format))
}

/// For the fuzzer: `body` read as a chat and as a completion, or the status and text of a refusal.
pub fn parse_both_ways(body: &[u8]) -> [Result<Request, (u16, String)>; 2] {
    fn one<F: Format>(body: &[u8]) -> Result<Request, (u16, String)> {
        let parsed = Json::new(&mut body.to_vec(), 1 << 16).and_then(|json| parse::<F>(&json));
        parsed.map(|(request, ..)| request).map_err(|error| (error.status.into(), error.message))
    }
    [one::<Chat>(body), one::<Completions>(body)]
}
