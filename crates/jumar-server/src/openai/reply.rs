//! Turns a job into a reply, whole or streamed.

use std::ops::Range;

use axum::body::{Body, Bytes};
use axum::response::Response;
use futures_util::{Stream, stream};
use jumar_engine::Request;
use jumar_text::Tokenizer;
use serde::Serialize;
use utoipa::ToSchema;

use super::answer::Answer;
use super::logprobs::{self, Speller};
use crate::Dialect;
use crate::app::unix_time;
use crate::error::ApiError;
use crate::fields::{Delivery, describe_options};
use crate::job::{Job, Tokens};
use crate::json::Json;
use crate::openapi::Operation;
use crate::respond::{self, LIGHT_BYTES, offload};

const DONE: &[u8] = b"data: [DONE]\n\n";

/// What differs between chat and completions.
pub trait Format: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// OpenAI's `max_tokens` for a request that gives none. MindIE has no such default.
    const DEFAULT_MAX_TOKENS: Option<u64> = None;
    /// Whether a choice's last chunk also has a `full_text`, in a stream of full texts.
    const ENDS_WITH_FULL_TEXT: bool = false;

    /// What the route does, its own fields and its reply.
    fn describe() -> Operation;

    /// Reads the route's own fields into `request`.
    fn read(json: &Json, request: &mut Request) -> Result<Self, ApiError>;

    /// The memory that the reply needs for repeating the prompts of `request`.
    fn echo_bytes(&self, _request: &Request, _tokenizer: &Tokenizer) -> u64 {
        0
    }

    /// Whether `answer` deserves a chunk now, though it has no text, logprobs or finish.
    fn opens_with(&self, answer: &Answer) -> bool;

    /// An item of `choices`.
    fn choice<'a>(&mut self, view: View<'a>) -> impl Serialize + use<'a, Self>;

    /// How many alternatives the reply's own `prompt_logprobs` lists, if it has that field.
    fn outer_prompt_logprobs(&self) -> Option<usize>;
}

/// Adds what both routes read, and a reply whose choices are `C`.
pub fn describe<C: ToSchema>(operation: Operation) -> Operation {
    describe_options(operation).answers::<Envelope<C, ()>>().streams()
}

/// The last bytes of a stream that has failed. Its status has been sent, so they are an event.
pub fn failure(error: &ApiError, dialect: Dialect) -> Result<Vec<u8>, ApiError> {
    Ok([&respond::event(&dialect.error_format().tell(error).1)?, DONE].concat())
}

/// An answer, and what it takes to write it down.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub index: usize,
    pub answer: &'a Answer,
    pub prompt_index: usize,
    pub prompt: &'a [u32],
    pub speller: Speller<'a>,
    pub is_chunk: bool,
    /// It is a chunk that repeats the text of those before it.
    pub has_full_text: bool,
    pub dialect: Dialect,
}

pub struct Reply<F> {
    format: F,
    source: Source,
}

struct Source {
    job: Job,
    answers: Vec<Answer>,
    delivery: Delivery,
    /// See [`Format::echo_bytes`].
    echo_bytes: usize,
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

impl<F: Format> Reply<F> {
    pub fn new(job: Job, format: F, model: String, delivery: Delivery, echo_bytes: usize) -> Self {
        let own_id = || format!("{}-{}", F::ID_PREFIX, job.record.id);
        let source = Source {
            answers: (0..job.choices()).map(|_| Answer::default()).collect(),
            id: job.record.alias().map_or_else(own_id, String::from),
            object: if delivery.stream { F::CHUNK_OBJECT } else { F::OBJECT },
            created: unix_time(),
            job,
            delivery,
            echo_bytes,
            model,
        };
        Self { format, source }
    }

    /// Waits for all the answers, and gives them as one JSON object.
    pub async fn whole(mut self) -> Result<Response, ApiError> {
        while let Some(event) = self.source.job.next().await? {
            self.source.answers[event.choice].add(event);
        }
        let Source { answers, echo_bytes, .. } = &self.source;
        let heavy = echo_bytes + answers.iter().map(Answer::bytes).sum::<usize>() > LIGHT_BYTES;
        let count = answers.len();
        if !heavy || count == 1 {
            return offload(heavy, move || self.last_piece(0..count).map(respond::json)).await;
        }

        // Each choice is written when the connection has room for it, so only one is held as JSON.
        let next = move |state: Option<(Self, usize)>| async move {
            let Some((mut reply, index)) = state else { return Ok(None) };
            let write = move || match index + 1 {
                end if end == count => Ok((reply.last_piece(index..end)?, None)),
                end => Ok((reply.piece(index..end)?.into(), Some((reply, end)))),
            };
            offload(true, write).await.map(Some)
        };
        Ok(respond::json(Body::from_stream(stream::try_unfold(Some((self, 0)), next))))
    }

    /// The part of a whole reply that ends with the last of `choices`.
    fn piece(&mut self, choices: Range<usize>) -> Result<Vec<u8>, ApiError> {
        let mut bytes = if choices.start == 0 { self.source.opening()? } else { Vec::new() };
        for index in choices {
            bytes.extend((index > 0).then_some(b','));
            let choice = self.format.choice(self.source.view(index));
            serde_json::to_writer(&mut bytes, &choice).map_err(ApiError::internal)?;
        }
        Ok(bytes)
    }

    /// The remaining `choices` of a whole reply, and all that follows them.
    fn last_piece(mut self, choices: Range<usize>) -> Result<Bytes, ApiError> {
        let mut bytes = self.piece(choices)?;
        let Self { format, source } = self;
        let top = format.outer_prompt_logprobs();
        let mut closing = respond::encode(&Envelope::<(), _> {
            prompt_logprobs: top.map(|top| logprobs::of_prompt(source.view(0), top)),
            ..source.envelope(&[], Some(source.usage()))
        })?;
        bytes.extend(closing.drain(source.opening()?.len()..));
        Ok(respond::holding(bytes, source.job))
    }

    /// The answers as server-sent events.
    pub fn events(self) -> impl Stream<Item = Result<Vec<u8>, ApiError>> {
        let next = async |reply: Option<Self>| match reply {
            Some(reply) => reply.next_events().await.map(Some),
            None => Ok(None),
        };
        stream::try_unfold(Some(self), next)
    }

    /// The next bytes of the stream, and the reply if there are more to come.
    async fn next_events(mut self) -> Result<(Vec<u8>, Option<Self>), ApiError> {
        loop {
            let event = match self.source.job.next().await {
                Ok(Some(event)) => event,
                Ok(None) => return Ok(([&self.source.final_usage()?, DONE].concat(), None)),
                Err(fault) => return Ok((failure(&fault, self.source.dialect())?, None)),
            };
            let index = event.choice;
            let answer = &mut self.source.answers[index];
            answer.add(event);
            if answer.has_news() || self.format.opens_with(answer) {
                let may_echo = answer.is_first || self.source.job.app.settings.full_text;
                let echo_bytes = if may_echo { self.source.echo_bytes } else { 0 };
                let heavy = echo_bytes + answer.bytes() > LIGHT_BYTES;
                return offload(heavy, move || Ok((self.chunk(index)?, Some(self)))).await;
            }
        }
    }

    fn chunk(&mut self, index: usize) -> Result<Vec<u8>, ApiError> {
        let Self { format, source } = self;
        let view = source.view(index);
        let View { answer, has_full_text, .. } = view;
        let ends_full = F::ENDS_WITH_FULL_TEXT && has_full_text && answer.finish.is_some();
        let event = respond::event(&Envelope::<_, ()> {
            full_text: ends_full.then_some(answer.text.as_str()),
            ..source.envelope(&[format.choice(view)], source.usage_in_chunk(index))
        });
        source.answers[index].clear(has_full_text);
        event
    }
}

impl Source {
    fn view(&self, index: usize) -> View<'_> {
        let (prompt_index, prompt) = self.job.prompt(index);
        let tokenizer = self.job.app.engine.tokenizer();
        let speller = Speller { tokenizer, as_ids: self.delivery.tokens_as_ids };
        let (answer, is_chunk) = (&self.answers[index], self.delivery.stream);
        let has_full_text = is_chunk && self.job.app.settings.full_text;
        let dialect = self.dialect();
        View { index, answer, prompt_index, prompt, speller, is_chunk, has_full_text, dialect }
    }

    fn dialect(&self) -> Dialect {
        self.job.app.settings.dialect
    }

    fn usage(&self) -> Usage {
        Usage::new(self.job.tokens(), self.answers.iter().map(|it| it.reasoning_tokens).sum())
    }

    /// MindIE's clients look for usage beside the finish, and expect a choice in every chunk.
    fn usage_in_chunk(&self, index: usize) -> Option<Usage> {
        if self.dialect() == Dialect::Mindie && self.answers[index].finish.is_some() {
            return Some(self.usage());
        }
        let own = || Usage::new(self.job.tokens_of(index), self.answers[index].reasoning_tokens);
        self.delivery.continuous_usage.then(own)
    }

    fn envelope<'a, C, P>(&'a self, choices: &'a [C], usage: Option<Usage>) -> Envelope<'a, C, P> {
        let Self { id, object, created, model, .. } = self;
        let (prompt_logprobs, full_text) = (None, None);
        Envelope {
            id,
            object,
            created: *created,
            model,
            choices,
            usage,
            prompt_logprobs,
            full_text,
        }
    }

    /// A whole reply up to the bracket that opens its `choices`.
    fn opening(&self) -> Result<Vec<u8>, ApiError> {
        let mut bytes = respond::encode(&self.envelope::<(), ()>(&[], None))?;
        bytes.truncate(bytes.len() - "]}".len());
        Ok(bytes)
    }

    fn final_usage(&self) -> Result<Vec<u8>, ApiError> {
        if !self.delivery.final_usage || self.dialect() == Dialect::Mindie {
            return Ok(Vec::new());
        }
        respond::event(&self.envelope::<(), ()>(&[], Some(self.usage())))
    }
}

#[derive(Serialize, ToSchema)]
struct Envelope<'a, C, P> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    #[schema(inline)]
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    prompt_logprobs: Option<P>,
    #[serde(skip_serializing_if = "Option::is_none")]
    full_text: Option<&'a str>,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionDetails>,
}

#[derive(Serialize, ToSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    fn new(tokens: Tokens, reasoning_tokens: usize) -> Self {
        Self {
            prompt_tokens: tokens.prompt,
            completion_tokens: tokens.generated,
            total_tokens: tokens.prompt + tokens.generated,
            prompt_tokens_details: PromptDetails { cached_tokens: tokens.cached },
            completion_tokens_details: (reasoning_tokens > 0)
                .then_some(CompletionDetails { reasoning_tokens }),
        }
    }
}
