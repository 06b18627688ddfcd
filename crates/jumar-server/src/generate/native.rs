//! MindIE's own protocol: `/infer`, `/infer_token` and `/v1/tokenizer`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use jumar_engine::Prompt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::parameters::Parameters;
use super::transcript::{FinishReason, Timing, Transcript};
use super::{Order, Protocol, own_name, prompt};
use crate::app::App;
use crate::error::ApiError;
use crate::fields::{Parts, refuse_unsupported_parameters};
use crate::job::Call;
use crate::json::{Json, List};
use crate::openapi::{Routes, about};
use crate::respond::{self, Frame};
use crate::{Dialect, spelling};

pub fn routes() -> Routes {
    let described = |summary| about(summary).reads::<Fields>().answers::<Reply>().streams();
    Routes::new()
        .post("/infer", infer, described("Continue a text or token ids, in MindIE's own form"))
        .post("/infer_token", infer, described("The same as /infer"))
        .post("/v1/tokenizer", tokenize, about("Split a text into tokens").reads::<ToSplit>())
}

#[derive(Deserialize, ToSchema)]
struct Fields {
    /// The prompt: text, or a list of text and pictures.
    inputs: Option<Parts>,
    /// The prompt as token ids, in place of `inputs`.
    input_id: Option<Vec<u32>>,
    parameters: Option<Parameters>,
    stream: Option<bool>,
}

struct Native {
    details: bool,
}

async fn infer(call: Call, body: Body) -> Result<Response, ApiError> {
    let dialect = call.app.settings.dialect;
    let read = move |json: &Json| read(json, dialect);
    let ((order, native), lease) = call.app.intake.read(body, read).await?;
    order.fulfil(native, call, lease).await
}

fn read(json: &Json, dialect: Dialect) -> Result<(Order, Native), ApiError> {
    let fields: Fields = json.read()?;
    refuse_unsupported_parameters(json, false)?;
    let (prompt, field) = match (fields.inputs, fields.input_id) {
        (Some(parts), None) => (prompt::read(parts, "inputs")?, "inputs"),
        (None, Some(ids)) => (Prompt::Tokens(ids), "input_id"),
        _ => return Err(ApiError::invalid("inputs", "give either this or input_id")),
    };
    let (parameters, stream) = (fields.parameters.unwrap_or_default(), fields.stream == Some(true));
    let native = Native { details: parameters.details.unwrap_or(false) };
    Ok((Order { stream, ..parameters.order(prompt, field, dialect)? }, native))
}

impl Protocol for Native {
    const FRAME: Frame = Frame::EVENT;

    /// Clients know the last event by its token having no text, and take `generated_text` there.
    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let answer = said.answer();
        let text = answer.finish.is_none().then(|| said.piece(answer));
        let end = |_| End { generated_text: &answer.text, details: self.details(said) };
        Event {
            timing: said.timing(),
            end: answer.finish.map(end),
            token: Token { id: answer.new_ids(), text },
        }
    }

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let answer = said.answer();
        let with_ids = |details| Details { generated_token_ids: Some(answer.ids()), ..details };
        Reply { generated_text: &answer.text, details: self.details(said).map(with_ids) }
    }
}

impl Native {
    fn details(&self, said: &Transcript) -> Option<Details> {
        Some(Details {
            finish_reason: said.answer().finish.filter(|_| self.details)?,
            generated_tokens: said.answer().tokens.len(),
            generated_token_ids: None,
            seed: said.job.seed(),
        })
    }
}

#[derive(Serialize, ToSchema)]
struct Reply<'a> {
    generated_text: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    finish_reason: FinishReason,
    generated_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_token_ids: Option<Vec<u32>>,
    seed: u64,
}

#[derive(Serialize)]
struct Event<'a> {
    #[serde(flatten)]
    timing: Timing,
    #[serde(flatten)]
    end: Option<End<'a>>,
    token: Token<'a>,
}

#[derive(Serialize)]
struct End<'a> {
    generated_text: &'a str,
    details: Option<Details>,
}

#[derive(Serialize)]
struct Token<'a> {
    id: &'a [u32],
    text: Option<&'a str>,
}

#[derive(Deserialize, ToSchema)]
struct ToSplit {
    inputs: String,
    /// False gives only the number of tokens.
    do_decode: Option<bool>,
}

#[derive(Serialize)]
struct Split<T> {
    token_number: usize,
    tokens: T,
}

async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, ApiError> {
    let (fields, lease) = app.intake.read(body, |json| json.read::<ToSplit>()).await?;
    let prompt = Prompt::Text { text: fields.inputs, add_special_tokens: true };
    let (ids, lease) = app.engine.tokenize(prompt, lease).await.map_err(|refusal| {
        ApiError::from(refusal).renamed(|name| own_name(name, "inputs", false))
    })?;
    let token_number = ids.len();
    let listed = if fields.do_decode.unwrap_or(true) { ids } else { Vec::new() };
    let (listed, text) = spelling::measure(&app, listed).await?;
    let lease = spelling::reserve(&app.engine, lease, listed.len(), text).await?;
    spelling::reply(lease, move || {
        let bytes = listed.iter().map(|&id| app.engine.tokenizer().token_bytes(id));
        let tokens = List(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
        respond::encode(&Split { token_number, tokens })
    })
    .await
}
