//! Triton's protocol as MindIE speaks it: text by `generate`, and token ids by `infer`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use jumar_engine::{Prompt, Turn};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::parameters::Parameters;
use super::transcript::{FinishReason, Timing, Transcript};
use super::{Order, Protocol, prompt};
use crate::Dialect;
use crate::app::{App, PathName};
use crate::error::{ApiError, shorten};
use crate::fields::{Parts, refuse_unsupported_parameters};
use crate::job::Call;
use crate::json::Json;
use crate::openapi::{Routes, about};
use crate::respond::{self, Frame};

const DATATYPE: &str = "UINT32";

pub fn routes() -> Routes {
    Routes::new()
        .post(
            "/v2/models/{name}/generate",
            async |call, model, body| generate(call, model, body, false).await,
            about("Continue a text as Triton does").reads::<TextFields>(),
        )
        .post(
            "/v2/models/{name}/generate_stream",
            async |call, model, body| generate(call, model, body, true).await,
            about("Continue a text as Triton does, in a stream").reads::<TextFields>().streams(),
        )
        .post(
            "/v2/models/{name}/infer",
            infer,
            about("Continue a tensor of token ids").reads::<TensorFields>().answers::<Tensors>(),
        )
        .post(
            "/v2/models/{name}/stopInfer",
            stop,
            about("End a request in progress").reads::<Stop>().answers::<Stop>(),
        )
}

/// The id that a reply goes by: the one in the body, else the header's, else ours.
fn identify(call: &Call, id: Option<String>) -> Result<String, ApiError> {
    let record = &call.record;
    id.iter().try_for_each(|id| record.name("id", id.as_bytes()))?;
    Ok(id.unwrap_or_else(|| record.alias().unwrap_or(&record.id).into()))
}

#[derive(Deserialize, ToSchema)]
struct TextFields {
    /// It is repeated in the reply, and `stopInfer` knows the request by it.
    id: Option<String>,
    /// The prompt: text, or a list of text and pictures.
    text_input: Parts,
    parameters: Option<Parameters>,
}

struct Text {
    id: String,
    model: String,
    details: bool,
}

async fn generate(
    call: Call,
    model: PathName,
    body: Body,
    stream: bool,
) -> Result<Response, ApiError> {
    let dialect = call.app.settings.dialect;
    let read = move |json: &Json| {
        let TextFields { id, text_input, parameters } = json.read()?;
        refuse_unsupported_parameters(json, false)?;
        let prompt = prompt::read(text_input, "text_input")?;
        let parameters = parameters.unwrap_or_default();
        let details = parameters.details.unwrap_or(false);
        Ok((Order { stream, ..parameters.order(prompt, "text_input", dialect)? }, id, details))
    };
    let ((order, id, details), lease) = call.app.intake.read(body, read).await?;
    let model = call.app.model_in_path(model)?.to_owned();
    order.fulfil(Text { id: identify(&call, id)?, model, details }, call, lease).await
}

impl Protocol for Text {
    const FRAME: Frame = Frame::TIGHT_EVENT;

    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let answer = said.answer();
        let Turn { batch_size, queue_micros } =
            answer.new_token().map(|token| token.turn).unwrap_or_default();
        TextReply {
            timing: self.details.then(|| said.timing()),
            ..self.reply(said, said.piece(answer), [batch_size, queue_micros])
        }
    }

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let answer = said.answer();
        let turns = answer.tokens.iter().map(|token| token.turn);
        let sizes = turns.clone().map(|turn| turn.batch_size).collect::<Vec<_>>();
        self.reply(said, &answer.text, [sizes, turns.map(|turn| turn.queue_micros).collect()])
    }
}

impl Text {
    fn reply<'a, T>(&'a self, said: &Transcript, text: &'a str, turns: [T; 2]) -> TextReply<'a, T> {
        let [batch_size, queue_wait_time] = turns;
        let details = self.details.then_some(Details {
            finish_reason: said.answer().finish,
            generated_tokens: said.answer().tokens.len(),
            first_token_cost: (),
            decode_cost: (),
            batch_size,
            queue_wait_time,
        });
        let (id, model_name) = (&self.id, &self.model);
        TextReply { id, model_name, model_version: (), text_output: text, details, timing: None }
    }
}

/// The fields that are `()` are always null.
#[derive(Serialize)]
struct TextReply<'a, T> {
    id: &'a str,
    model_name: &'a str,
    model_version: (),
    text_output: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details<T>>,
    #[serde(flatten)]
    timing: Option<Timing>,
}

/// `T` is one token's figure in a stream, and a list of them in a whole reply.
#[derive(Serialize)]
struct Details<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<FinishReason>,
    generated_tokens: usize,
    first_token_cost: (),
    decode_cost: (),
    batch_size: T,
    queue_wait_time: T,
}

#[derive(Deserialize, ToSchema)]
struct TensorFields {
    /// It is repeated in the reply, and `stopInfer` knows the request by it.
    id: Option<String>,
    /// Exactly one.
    inputs: Vec<Input>,
    /// At most one, which names the reply's tensor.
    outputs: Option<Vec<Named>>,
    parameters: Option<Parameters>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a tensor")]
struct Input {
    /// `[n]` or `[1, n]`.
    shape: Vec<usize>,
    /// `UINT32`.
    datatype: String,
    data: Vec<u32>,
    /// MindIE looks for them here. They may stand here or at the top, but not in both places.
    parameters: Option<Box<Parameters>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with a name")]
struct Named {
    name: String,
}

struct Ids {
    id: String,
    output: String,
}

async fn infer(call: Call, model: PathName, body: Body) -> Result<Response, ApiError> {
    let dialect = call.app.settings.dialect;
    let read = move |json: &Json| read_tensors(json, dialect);
    let ((order, id, output), lease) = call.app.intake.read(body, read).await?;
    call.app.model_in_path(model)?;
    order.fulfil(Ids { id: identify(&call, id)?, output }, call, lease).await
}

/// The order, the request's id and the name of its output.
fn read_tensors(
    json: &Json,
    dialect: Dialect,
) -> Result<(Order, Option<String>, String), ApiError> {
    let fields: TensorFields = json.read()?;
    let Ok([input]) = <[Input; 1]>::try_from(fields.inputs) else {
        return Err(ApiError::invalid("inputs", "must have exactly one tensor"));
    };
    refuse_unsupported_parameters(json, true)?;
    if input.datatype != DATATYPE {
        return Err(ApiError::invalid("inputs[0].datatype", format_args!("must be {DATATYPE}")));
    }
    let length = input.data.len();
    if input.shape != [length] && input.shape != [1, length] {
        let problem = format!("must be [{length}] or [1, {length}], to match the data");
        return Err(ApiError::invalid("inputs[0].shape", problem));
    }
    let output = match fields.outputs.as_deref() {
        None | Some([]) => "output0".into(),
        Some([only]) => shorten(&only.name).into_owned(),
        Some(_) => return Err(ApiError::invalid("outputs", "may name only one tensor")),
    };
    let places = [input.parameters.map(|inner| *inner), fields.parameters].into_iter().flatten();
    let mut given = places.filter(|parameters| *parameters != Parameters::default());
    let parameters = given.next().unwrap_or_default();
    if given.any(|other| other != parameters) {
        return Err(ApiError::invalid("parameters", "differs from inputs[0].parameters; give one"));
    }
    let order = parameters.order(Prompt::Tokens(input.data), "inputs[0].data", dialect)?;
    Ok((order, fields.id, output))
}

impl Protocol for Ids {
    const FRAME: Frame = Frame::TIGHT_EVENT;

    /// No route streams tensors.
    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        self.whole(said)
    }

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let data = said.answer().ids();
        let output =
            Output { name: &self.output, shape: [1, data.len()], datatype: DATATYPE, data };
        Tensors { id: &self.id, outputs: vec![output] }
    }
}

#[derive(Serialize, ToSchema)]
struct Tensors<'a> {
    id: &'a str,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize, ToSchema)]
struct Output<'a> {
    name: &'a str,
    shape: [usize; 2],
    datatype: &'a str,
    data: Vec<u32>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Stop {
    /// The id that the request was sent with, or the one in its reply.
    id: String,
}

async fn stop(
    State(app): State<Arc<App>>,
    model: PathName,
    body: Body,
) -> Result<Response, ApiError> {
    let (stop, _lease) = app.intake.read(body, |json| json.read::<Stop>()).await?;
    app.model_in_path(model)?;
    app.roster.cancel(&stop.id)?;
    Ok(respond::json(respond::encode(&stop)?))
}
