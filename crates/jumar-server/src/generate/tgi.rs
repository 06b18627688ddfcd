//! The protocol of Text Generation Inference: its own in the openai dialect, else MindIE's version.

use std::borrow::Cow;
use std::iter::once;

use axum::body::Body;
use axum::response::Response;
use jumar_engine::{Logprobs, Sampling};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::parameters::Parameters;
use super::transcript::{FinishReason, Transcript};
use super::vllm::{self, Vllm};
use super::{Order, Protocol, prompt};
use crate::app::App;
use crate::dialect::{Dialect, ErrorFormat};
use crate::error::ApiError;
use crate::fields::{Parts, describe_options, refuse_unsupported_parameters};
use crate::job::Call;
use crate::json::{Json, List};
use crate::openapi::{Routes, about};
use crate::respond::Frame;

pub fn routes() -> Routes {
    let either = about("Continue a text, in vLLM's form or TGI's").reads::<vllm::Fields>();
    Routes::new()
        .post("/generate", generate, describe_options(either).reads::<Fields>().streams())
        .post(
            "/generate_stream",
            async |call, body| serve(call, body, Route::Stream).await,
            about("Continue a text as TGI does, in a stream").reads::<Fields>().streams(),
        )
        .post(
            "/",
            async |call, body| serve(call, body, Route::Root).await,
            about("Continue a text as TGI does, whole or in a stream").reads::<Fields>().streams(),
        )
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Whole,
    Stream,
    /// It streams if asked to, and otherwise puts its reply in a list.
    Root,
}

#[derive(Deserialize, ToSchema)]
struct Fields {
    /// The prompt: text, or a list of text and pictures.
    inputs: Option<Parts>,
    parameters: Option<Parameters>,
    /// Only for `POST /`.
    stream: Option<bool>,
}

enum Form {
    Vllm(Vllm),
    Tgi(Tgi),
}

struct Tgi {
    route: Route,
    details: bool,
    prefill: bool,
    full_text: bool,
    alternatives: bool,
    tells_seed: bool,
}

async fn generate(call: Call, body: Body) -> Result<Response, ApiError> {
    let app = call.app.clone();
    let read = move |json: &Json| match vllm::read(json)? {
        Some((order, vllm)) => Ok((order, Form::Vllm(vllm))),
        None => read(json, Route::Whole, &app).map(|(order, tgi)| (order, Form::Tgi(tgi))),
    };
    let ((order, form), lease) = call.app.intake.read(body, read).await?;
    match form {
        Form::Vllm(vllm) => {
            call.app.model_name(vllm.model.as_deref())?;
            order.fulfil(vllm, call, lease).await
        }
        Form::Tgi(tgi) => order.fulfil(tgi, call, lease).await,
    }
}

async fn serve(call: Call, body: Body, route: Route) -> Result<Response, ApiError> {
    let app = call.app.clone();
    let read = move |json: &Json| read(json, route, &app);
    let ((order, tgi), lease) = call.app.intake.read(body, read).await?;
    order.fulfil(tgi, call, lease).await
}

fn read(json: &Json, route: Route, app: &App) -> Result<(Order, Tgi), ApiError> {
    let Fields { inputs, parameters, stream } = json.read()?;
    let mut inputs = inputs.ok_or_else(|| ApiError::invalid("inputs", "is required"))?;
    refuse_unsupported_parameters(json, false)?;
    let mut parameters = parameters.unwrap_or_default();
    let stream = route == Route::Stream || route == Route::Root && stream == Some(true);
    let prefill = parameters.decoder_input_details.take().unwrap_or(false);
    if stream && prefill {
        let field = "parameters.decoder_input_details";
        return Err(ApiError::invalid(field, "cannot be sent in a stream"));
    }
    let details = prefill || parameters.details.unwrap_or(false);
    let full_text = parameters.return_full_text.take().unwrap_or(false);
    let top = parameters.top_n_tokens.take().unwrap_or(0);
    let max_tokens = parameters.max_new_tokens;
    let keeps_stop = parameters.include_stop_str_in_output.unwrap_or(true);

    let echo = full_text.then(|| prompt::text(&inputs));
    if app.engine.has_vision() {
        inputs = prompt::with_linked_images(inputs, "inputs")?;
    }
    let (prompt, dialect) = (prompt::read(inputs, "inputs")?, app.settings.dialect);
    let mut order = Order { echo, stream, ..parameters.order(prompt, "inputs", dialect)? };
    let (request, follows_tgi) = (&mut order.request, dialect == Dialect::OpenAi);
    request.logprobs = (details || stream && (follows_tgi || top > 0)).then_some(top);
    request.prompt_logprobs = prefill.then_some(0);
    if follows_tgi {
        request.sampling.do_sample = Some(samples(&request.sampling));
        (request.stopping.max_tokens, request.stopping.include_stop) = (max_tokens, keeps_stop);
    }
    let tells_seed = !follows_tgi || request.sampling.do_sample == Some(true);
    Ok((order, Tgi { route, details, prefill, full_text, alternatives: top > 0, tells_seed }))
}

/// TGI's rule. Its clients always send `do_sample`, so false does not overrule a temperature.
fn samples(asked: &Sampling) -> bool {
    asked.do_sample == Some(true)
        || asked.temperature.is_some_and(|temperature| temperature != 1.0)
        || asked.top_k.is_some()
        || asked.top_p.is_some_and(|mass| mass < 1.0)
}

impl Protocol for Tgi {
    const FRAME: Frame = Frame::EVENT;

    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let (answer, follows_tgi) = (said.answer(), said.dialect() == Dialect::OpenAi);
        let new = answer.new_token();
        let scores = new.and_then(|token| token.logprobs.as_deref());
        let token = new.map(|token| describe(said, token.id, scores.map(|own| own.logprob)));
        // A token's own text may be half a character, so a stream has what can be shown so far.
        let (piece, special) = (said.piece(answer), token.as_ref().is_some_and(|it| it.special));
        let text = match token {
            Some(token) if follows_tgi && special && piece.is_empty() => token.text,
            _ => piece.into(),
        };
        let id =
            new.filter(|_| follows_tgi).map_or(Id::List(answer.new_ids()), |new| Id::One(new.id));
        Event {
            index: follows_tgi.then_some(answer.tokens.len()),
            token: Token { id, text, logprob: scores.map(|own| own.logprob), special },
            top_tokens: self.alternatives.then(|| likeliest(said, scores)),
            generated_text: answer.finish.map(|_| self.text(said)),
            details: self.details::<(), (), ()>(said),
        }
    }

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        let answer = said.answer();
        let scores = once(None).chain(answer.prompt_logprobs.iter().map(|own| Some(own.logprob)));
        let prompt = said.prompt().iter().zip(scores).filter(|_| self.prefill);
        let tokens = answer.tokens.iter().map(|token| (token.id, token.logprobs.as_deref()));
        let top = tokens.clone().map(|(_, scores)| likeliest(said, scores));
        let tokens = tokens.map(|(id, scores)| describe(said, id, scores.map(|own| own.logprob)));
        let details = self.details(said).map(|details| Details {
            prefill: Some(List(prompt.map(|(&id, logprob)| describe(said, id, logprob)))),
            tokens: Some(List(tokens)),
            top_tokens: self.alternatives.then_some(List(top)),
            ..details
        });
        let reply = Reply { generated_text: self.text(said), details };
        if self.route == Route::Root { Whole::Listed([reply]) } else { Whole::Bare(reply) }
    }

    fn error_format(dialect: Dialect) -> ErrorFormat {
        dialect.tgi_error_format()
    }
}

impl Tgi {
    fn text<'a>(&self, said: &'a Transcript) -> Cow<'a, str> {
        let answer = said.answer();
        if self.full_text { said.after_prompt(answer).into() } else { Cow::from(&answer.text) }
    }

    /// Without the lists of tokens. `None` until the end, and if they were not asked for.
    fn details<P, T, A>(&self, said: &Transcript) -> Option<Details<P, T, A>> {
        let (prompt, follows_tgi) = (said.prompt().len(), said.dialect() == Dialect::OpenAi);
        Some(Details {
            finish_reason: said.answer().finish.filter(|_| self.details)?,
            generated_tokens: said.answer().tokens.len(),
            seed: self.tells_seed.then(|| said.job.seed()),
            input_length: follows_tgi.then_some(prompt),
            prompt_tokens: (!follows_tgi).then_some(prompt),
            prefill: None,
            tokens: None,
            top_tokens: None,
        })
    }
}

fn describe(said: &Transcript, id: u32, logprob: Option<f32>) -> Token<'static> {
    let tokenizer = said.job.app.engine.tokenizer();
    let text = String::from_utf8_lossy(&tokenizer.token_bytes(id)).into_owned().into();
    Token { id: Id::One(id), text, logprob, special: tokenizer.is_special(id) }
}

fn likeliest(said: &Transcript, scores: Option<&Logprobs>) -> Vec<Token<'static>> {
    let top = scores.iter().flat_map(|scores| &scores.top);
    top.map(|&(id, logprob)| describe(said, id, Some(logprob))).collect()
}

#[derive(Serialize)]
struct Token<'a> {
    id: Id<'a>,
    text: Cow<'a, str>,
    logprob: Option<f32>,
    special: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Id<'a> {
    One(u32),
    List(&'a [u32]),
}

#[derive(Serialize)]
struct Event<'a, D> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    token: Token<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<Token<'a>>>,
    generated_text: Option<Cow<'a, str>>,
    details: Option<D>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Whole<R> {
    Bare(R),
    Listed([R; 1]),
}

#[derive(Serialize)]
struct Reply<'a, D> {
    generated_text: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<D>,
}

#[derive(Serialize)]
struct Details<P, T, A> {
    finish_reason: FinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_length: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill: Option<P>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<A>,
}
