//! vLLM's `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use jumar_engine::{Engine, Lease, Prompt};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::conversation::Conversation;
use super::logprobs::Speller;
use crate::app::App;
use crate::error::ApiError;
use crate::fields::refuse_unsupported;
use crate::json::{Json, List};
use crate::respond::{self, offload};

/// A token of three bytes in JSON can stand for a hundred of text, so the body's limit is not
/// enough to bound the reply.
const MAX_TEXT_BYTES: usize = 4 << 20;
/// A reply this small is part of what its connection costs.
const UNLEASED_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
struct TokenizeFields {
    model: Option<String>,
    prompt: Option<String>,
    messages: Option<IgnoredAny>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize)]
struct Tokenized<'a, S> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    token_strs: Option<S>,
}

pub async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let ((prompt, fields), lease) = app.intake.read(body, read_prompt).await?;
    app.model_name(fields.model.as_deref())?;
    let (tokens, lease) = app.engine.tokenize(prompt, lease).await?;
    let named = fields.return_token_strs.unwrap_or(false);
    let (tokens, text) = if named { measure(&app, tokens).await? } else { (tokens, 0) };
    let lease = reserve(&app.engine, lease, tokens.len(), text).await?;
    reply(lease, move || {
        let speller = Speller { tokenizer: app.engine.tokenizer(), as_ids: false };
        let names = List(tokens.iter().map(|&id| speller.name(id)));
        respond::encode(&Tokenized {
            count: tokens.len(),
            max_model_len: app.engine.context(),
            tokens: &tokens,
            token_strs: named.then_some(names),
        })
    })
    .await
}

fn read_prompt(json: &Json) -> Result<(Prompt, TokenizeFields), ApiError> {
    refuse_unsupported(json)?;
    let mut fields: TokenizeFields = json.read()?;
    let prompt = match (fields.prompt.take(), fields.messages) {
        (Some(text), None) => {
            Prompt::Text { text, add_special_tokens: fields.add_special_tokens.unwrap_or(true) }
        }
        (None, Some(_)) => json.read::<Conversation>()?.into_prompt()?.0,
        _ => return Err(ApiError::invalid("prompt", "give either this or messages")),
    };
    Ok((prompt, fields))
}

#[derive(Deserialize)]
struct DetokenizeFields {
    model: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

pub async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let (fields, lease) = app.intake.read(body, |json| json.read::<DetokenizeFields>()).await?;
    app.model_name(fields.model.as_deref())?;
    let (tokens, text) = measure(&app, fields.tokens).await?;
    let lease = reserve(&app.engine, Arc::new(lease), tokens.len(), text).await?;
    reply(lease, move || {
        respond::encode(&Detokenized { prompt: app.engine.tokenizer().decode(&tokens, false) })
    })
    .await
}

/// Gives `tokens` back, with the bytes of text that they stand for.
async fn measure(app: &Arc<App>, tokens: Vec<u32>) -> Result<(Vec<u32>, usize), ApiError> {
    let engine = app.engine.clone();
    offload(true, move || {
        let (vocabulary, mut bytes) = (engine.vocabulary(), 0);
        for &id in &tokens {
            if id as usize >= vocabulary {
                let problem = format!("{id} is outside the vocabulary of {vocabulary}");
                return Err(ApiError::invalid("tokens", problem));
            }
            bytes += engine.tokenizer().token_bytes(id).len();
            if bytes > MAX_TEXT_BYTES {
                let limit = MAX_TEXT_BYTES >> 20;
                let problem = format!("their text is over the limit of {limit} MiB");
                return Err(ApiError::invalid("tokens", problem));
            }
        }
        Ok((tokens, bytes))
    })
    .await
}

/// Exchanges the body's lease for the reply's, so that a slow reader keeps no other body out.
async fn reserve(
    engine: &Engine,
    body: Arc<Lease>,
    tokens: usize,
    text: usize,
) -> Result<Lease, ApiError> {
    // A byte of text may be escaped as six, in a buffer that grows by doubling.
    match 32 * tokens + 13 * text {
        bytes if bytes <= UNLEASED_BYTES => Ok(Lease::default()),
        bytes => Ok(engine.lease_reply(body, bytes as u64, "tokens").await?),
    }
}

async fn reply(
    mut lease: Lease,
    write: impl FnOnce() -> Result<Vec<u8>, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    offload(true, move || {
        let body = write()?;
        lease.shrink(body.capacity() as u64);
        Ok(respond::json(respond::holding(body, lease)))
    })
    .await
}
