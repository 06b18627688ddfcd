//! What has happened to one choice since the client last heard of it.
//!
//! A stream sends this after each token, and a plain reply sends it once. Both are written by the
//! same code, so the chunks of a stream add up to the plain reply.

use jumar_engine::{Event, Finish, Logprobs, News};
use serde::Serialize;

#[derive(Default)]
pub struct Answer {
    /// Nothing of this choice has been sent before.
    pub is_first: bool,
    pub has_tokens: bool,
    pub text: String,
    /// How much of `text` has been sent before, in a stream that repeats it.
    repeated: usize,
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
            News::Token { id, text, logprobs } => {
                self.has_tokens = true;
                self.text.push_str(&text);
                self.logprobs.extend(logprobs.map(|logprobs| (id, *logprobs)));
            }
        }
        self.finish = event.finish;
    }

    /// Forgets what has been sent, or all but its text.
    pub fn clear(&mut self, keep_text: bool) {
        let text = if keep_text { std::mem::take(&mut self.text) } else { String::new() };
        *self = Self { repeated: text.len(), text, ..Self::default() };
    }

    pub fn has_news(&self) -> bool {
        self.text.len() > self.repeated || !self.logprobs.is_empty() || self.finish.is_some()
    }

    /// How many tokens there are logprobs of. They are most of the work of writing a reply.
    pub fn scored_tokens(&self) -> usize {
        self.prompt_logprobs.len() + self.logprobs.len()
    }

    pub fn finish_reason(&self) -> Option<&'static str> {
        self.finish.as_ref().map(|finish| match finish {
            Finish::Eos | Finish::StopToken(_) | Finish::StopString(_) => "stop",
            Finish::Length => "length",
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
#[derive(Serialize)]
#[serde(untagged)]
pub enum StopReason<'a> {
    Token(u32),
    Text(&'a str),
}
