//! `/v1/completions`.

use std::borrow::Cow;
use std::collections::HashMap;

use jumar_frontend::{MAX_LOGPROBS, Prompt, Request};
use jumar_text::Tokenizer;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::envelope::{self, ChoiceFormat};
use super::logprobs;
use super::prompts::Prompts;
use super::view::{StopReason, View};
use crate::answer::Answer;
use crate::dialect::Conventions;
use crate::error::ApiError;
use crate::json::Json;
use crate::openapi::{Operation, about};
use crate::respond::echo_bytes;

#[derive(Deserialize, ToSchema)]
struct Fields {
    /// A text, token ids, or a list of either.
    prompt: Prompts,
    /// Begin the answer with the prompt.
    echo: Option<bool>,
    /// How many alternatives to list for each token.
    logprobs: Option<usize>,
    add_special_tokens: Option<bool>,
}

pub struct Completions {
    echo: bool,
    /// The prompts to echo, if they came as text. Decoding their tokens could add a BOS.
    texts: Vec<String>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    /// For each choice, the `text_offset` of its next token.
    offsets: HashMap<usize, usize>,
}

impl ChoiceFormat for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn default_max_tokens(conventions: &Conventions) -> Option<u64> {
        conventions.completion_max_tokens
    }

    fn describe() -> Operation {
        envelope::describe::<Choice<(), ()>>(about("Continue a text").reads::<Fields>())
    }

    fn read(json: &Json, request: &mut Request) -> Result<Self, ApiError> {
        let Fields { prompt, echo, logprobs, add_special_tokens } = json.read()?;
        let echo = echo.unwrap_or(false);
        let texts = match &prompt {
            Prompts::Texts(texts) if echo => texts.clone(),
            _ => Vec::new(),
        };
        request.prompts = prompt.into_engine(add_special_tokens.unwrap_or(true));
        request.logprobs = logprobs;

        let prompt_logprobs = request.prompt_logprobs;
        if echo {
            // Capped so that the engine blames too high a count on the field that the client sent.
            let echoed = logprobs.map(|count| count.min(MAX_LOGPROBS));
            request.prompt_logprobs = prompt_logprobs.max(echoed);
        }
        Ok(Self { echo, texts, logprobs, prompt_logprobs, offsets: HashMap::new() })
    }

    /// An id is a few bytes in the request, but its text can be a hundred in each choice.
    fn echo_bytes(&self, request: &Request, tokenizer: &Tokenizer) -> u64 {
        if !self.echo && self.prompt_logprobs.is_none() {
            return 0;
        }
        let ids = request.prompts.iter().flat_map(|prompt| match prompt {
            Prompt::Tokens(ids) => ids.as_slice(),
            _ => &[],
        });
        let spelled = ids.map(|&id| echo_bytes(tokenizer.token_bytes(id), request.n));
        let texts = self.texts.iter().map(|text| echo_bytes(text, request.n));
        texts.chain(spelled).fold(0, u64::saturating_add)
    }

    fn opens_with(&self, answer: &Answer) -> bool {
        self.echo && answer.is_new()
    }

    fn choice<'a>(&mut self, view: View<'a>) -> impl Serialize + use<'a> {
        let View { index, answer, .. } = view;
        let echoes = self.opens_with(answer);
        // A chunk with the full text has the prompt every time.
        let text = if echoes || self.echo && view.has_full_text() {
            let decoded = || view.namer.tokenizer.decode(view.prompt, false);
            let prompt = self.texts.get(view.prompt_index).cloned().unwrap_or_else(decoded);
            Cow::Owned(prompt + &view.text())
        } else {
            view.text()
        };
        let logprobs = self.logprobs.map(|count| {
            logprobs::of_completion(view, count, echoes, self.offsets.entry(index).or_default())
        });
        Choice {
            index,
            text,
            logprobs,
            finish_reason: view.finish_reason(),
            stop_reason: view.stop_reason(),
            prompt_logprobs: self.prompt_logprobs.map(|count| logprobs::of_prompt(view, count)),
        }
    }

    fn outer_prompt_logprobs(&self) -> Option<usize> {
        None
    }
}

#[derive(Serialize, ToSchema)]
struct Choice<'a, L, P> {
    index: usize,
    #[schema(value_type = String)]
    text: Cow<'a, str>,
    #[schema(value_type = Option<Object>)]
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    prompt_logprobs: Option<P>,
}
