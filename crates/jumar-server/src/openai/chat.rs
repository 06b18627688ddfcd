//! `/v1/chat/completions`.

use jumar_engine::{MAX_LOGPROBS, Request};
use serde::{Deserialize, Serialize};

use super::answer::{Answer, StopReason};
use super::conversation::Conversation;
use super::logprobs;
use super::reply::{Format, View};
use crate::Dialect;
use crate::error::ApiError;
use crate::fields::unsupported;
use crate::json::Json;

#[derive(Deserialize)]
struct Fields {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    echo: Option<bool>,
}

pub struct Chat {
    logprobs: bool,
    prompt_logprobs: Option<usize>,
}

impl Format for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const ENDS_WITH_FULL_TEXT: bool = true;

    fn read(json: &Json, request: &mut Request) -> Result<Self, ApiError> {
        let fields: Fields = json.read()?;
        if fields.echo == Some(true) {
            return Err(unsupported("echo", "is supported only on /v1/completions"));
        }
        request.logprobs = match (fields.logprobs, fields.top_logprobs.unwrap_or(0)) {
            (_, top) if top > MAX_LOGPROBS => {
                let problem = format!("must be at most {MAX_LOGPROBS}, not {top}");
                return Err(ApiError::invalid("top_logprobs", problem));
            }
            (Some(false), 1..) => {
                return Err(ApiError::invalid("top_logprobs", "needs logprobs to be true"));
            }
            (None | Some(false), 0) => None,
            (_, top) => Some(top),
        };
        request.prompts = vec![json.read::<Conversation>()?.into_prompt()?];
        Ok(Self { logprobs: request.logprobs.is_some(), prompt_logprobs: request.prompt_logprobs })
    }

    /// The role goes with the first token. Any earlier, and clients that time the first event would
    /// measure nothing.
    fn opens_with(&self, answer: &Answer) -> bool {
        answer.is_first && answer.has_tokens
    }

    fn choice<'a>(&mut self, view: View<'a>) -> impl Serialize + use<'a> {
        let View { index, answer, is_chunk, .. } = view;
        // MindIE always sends these two, so its clients read them without looking first.
        let is_mindie = view.dialect == Dialect::Mindie;
        let said = Said {
            role: (answer.is_first || is_mindie).then_some("assistant"),
            content: &answer.text,
            tool_calls: (is_mindie && !is_chunk).then_some([]),
        };
        Choice {
            index,
            message: (!is_chunk).then_some(said),
            delta: is_chunk.then_some(said),
            logprobs: self.logprobs.then(|| logprobs::of_chat(view)),
            finish_reason: answer.finish_reason(),
            stop_reason: answer.stop_reason(),
        }
    }

    fn outer_prompt_logprobs(&self) -> Option<usize> {
        self.prompt_logprobs
    }
}

#[derive(Serialize)]
struct Choice<'a, L> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Said<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Said<'a>>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason<'a>>,
}

#[derive(Clone, Copy, Serialize)]
struct Said<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<[(); 0]>,
}
