//! `/v1/chat/completions`.

use jumar_engine::{Calling, MAX_LOGPROBS, Request, Thinking};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::answer::{Answer, StopReason};
use super::conversation::Conversation;
use super::logprobs;
use super::reply::{self, Format, View};
use super::tools::Call;
use crate::Dialect;
use crate::error::ApiError;
use crate::fields::unsupported;
use crate::json::Json;
use crate::openapi::{Operation, about};

#[derive(Deserialize, ToSchema)]
struct Fields {
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    echo: Option<bool>,
    /// With false, the reply ends with its first tool call.
    parallel_tool_calls: Option<bool>,
    /// The tokens that thinking may take. -1 sets no limit.
    thinking_token_budget: Option<i64>,
    /// Qwen's name for `thinking_token_budget`.
    thinking_budget: Option<i64>,
    /// With false, the model still thinks but the reply does not show it.
    include_reasoning: Option<bool>,
}

pub struct Chat {
    logprobs: bool,
    shows_reasoning: bool,
    prompt_logprobs: Option<usize>,
}

impl Format for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const ENDS_WITH_FULL_TEXT: bool = true;

    fn describe() -> Operation {
        let own = about("Answer a conversation").reads::<Conversation>().reads::<Fields>();
        reply::describe::<Choice<()>>(own)
    }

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
        let (name, budget) = match fields.thinking_token_budget {
            None => ("thinking_budget", fields.thinking_budget),
            given => ("thinking_token_budget", given),
        };
        let budget = budget.filter(|&budget| budget != -1).map(u64::try_from);
        let negative = |_| ApiError::invalid(name, "must be -1 or more");
        let hidden = fields.include_reasoning == Some(false);
        request.thinking =
            Thinking { split: true, hidden, budget: budget.transpose().map_err(negative)? };

        let (prompt, choice) = json.read::<Conversation>()?.into_prompt()?;
        request.prompts = vec![prompt];
        request.calling = Calling { choice, parallel: fields.parallel_tool_calls.unwrap_or(true) };
        Ok(Self {
            logprobs: request.logprobs.is_some(),
            shows_reasoning: !hidden,
            prompt_logprobs: request.prompt_logprobs,
        })
    }

    /// The role goes with the first token. Any earlier, and clients that time the first event would
    /// measure nothing.
    fn opens_with(&self, answer: &Answer) -> bool {
        answer.is_first && answer.has_tokens
    }

    fn choice<'a>(&mut self, view: View<'a>) -> impl Serialize + use<'a> {
        let View { index, answer, is_chunk, .. } = view;
        // MindIE always sends a role, content and a list of calls, so its clients read them without
        // looking first.
        let is_mindie = view.dialect == Dialect::Mindie;
        let (text, calls) = (answer.text.as_str(), answer.calls.unsent.as_slice());
        let reasoning =
            Some(&*answer.reasoning).filter(|it| self.shows_reasoning && !it.is_empty());
        // Clients take any content in a chunk, even none, for the end of the thinking.
        let is_aside =
            text.is_empty() && if is_chunk { answer.has_asides() } else { !calls.is_empty() };
        let said = Said {
            role: (answer.is_first || is_mindie).then_some("assistant"),
            content: (is_mindie || !is_aside).then_some(text),
            reasoning_content: reasoning,
            reasoning,
            tool_calls: (!calls.is_empty() || (is_mindie && !is_chunk)).then_some(calls),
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

#[derive(Serialize, ToSchema)]
struct Choice<'a, L> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Said<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Said<'a>>,
    #[schema(value_type = Option<Object>)]
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason<'a>>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
struct Said<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    // Clients read one name or the other.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<&'a [Call]>,
}
