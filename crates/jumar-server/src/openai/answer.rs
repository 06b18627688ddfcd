//! What has happened to one choice since the client last heard of it.
//!
//! A stream sends this after each token, and a plain reply sends it once. Both are written by the
//! same code, so the chunks of a stream add up to the plain reply.

use jumar_engine::{Event, Finish, Logprobs, News};
use serde::Serialize;
use utoipa::ToSchema;

use super::tools::Calls;

#[derive(Default)]
pub struct Answer {
    /// Nothing of this choice has been sent before.
    pub is_first: bool,
    pub has_tokens: bool,
    pub text: String,
    /// How much of `text` has been sent before, in a stream that repeats it.
    repeated: usize,
    pub reasoning: String,
    /// Since the choice began.
    pub reasoning_tokens: usize,
    pub calls: Calls,
    /// Those of the prompt, from its second token on.
    pub prompt_logprobs: Vec<Logprobs>,
    /// The generated tokens, if their logprobs were asked for.
    pub logprobs: Vec<(u32, Logprobs)>,
    pub finish: Option<Finish>,
}

impl Answer {
    pub fn add(&mut self, event: Event) {
        match event.news {
            News::Prompt { logprobs, .. } => {
                self.is_first = true;
                self.prompt_logprobs = logprobs;
            }
            News::Token { id, text, reasoning, calls, logprobs } => {
                self.has_tokens = true;
                self.text.push_str(&text);
                self.reasoning_tokens += usize::from(reasoning.is_some());
                self.reasoning.extend(reasoning);
                calls.into_iter().for_each(|delta| self.calls.add(delta));
                self.logprobs.extend(logprobs.map(|logprobs| (id, *logprobs)));
            }
        }
        self.finish = event.finish;
    }

    /// Forgets what has been sent, or all but its text.
    pub fn clear(&mut self, keep_text: bool) {
        let text = if keep_text { std::mem::take(&mut self.text) } else { String::new() };
        let (mut calls, reasoning_tokens) =
            (std::mem::take(&mut self.calls), self.reasoning_tokens);
        calls.unsent.clear();
        *self = Self { repeated: text.len(), text, reasoning_tokens, calls, ..Self::default() };
    }

    pub fn has_news(&self) -> bool {
        let has_text = self.text.len() > self.repeated;
        has_text || self.has_asides() || !self.logprobs.is_empty() || self.finish.is_some()
    }

    /// Whether there is thinking or a call to tell of.
    pub fn has_asides(&self) -> bool {
        !self.reasoning.is_empty() || !self.calls.unsent.is_empty()
    }

    /// About how much JSON it becomes.
    pub fn bytes(&self) -> usize {
        // The logprobs of a token, with some alternatives.
        const SCORED_BYTES: usize = 1 << 10;
        let scored = self.prompt_logprobs.len() + self.logprobs.len();
        self.text.len() + self.reasoning.len() + self.calls.unsent_bytes() + scored * SCORED_BYTES
    }

    pub fn finish_reason(&self) -> Option<&'static str> {
        self.finish.as_ref().map(|finish| match finish {
            Finish::Length => "length",
            _ if self.calls.are_ready() => "tool_calls",
            Finish::Eos | Finish::StopToken(_) | Finish::StopString(_) => "stop",
        })
    }

    pub fn stop_reason(&self) -> Option<StopReason<'_>> {
        match self.finish.as_ref()? {
            Finish::StopToken(id) => Some(StopReason::Token(*id)),
            Finish::StopString(text) => Some(StopReason::Text(text)),
            Finish::Eos | Finish::Length => None,
        }
    }
}

/// Which of the request's own stops was met.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum StopReason<'a> {
    Token(u32),
    Text(&'a str),
}
