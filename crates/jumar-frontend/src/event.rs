//! The one stream of events that every protocol translates from.

use std::time::Instant;

use jumar_engine::{Logprobs, StepStats};
use jumar_text::CallDelta;

/// Something that happened to one choice. Its first event is `Prompt`, and its last is the one with a finish.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Which answer; see [`Request::prompts`](crate::Request::prompts).
    pub choice: usize,
    /// What happened.
    pub kind: EventKind,
    /// Why the answer ends here, if it does.
    pub finish: Option<Finish>,
    /// The step that it came from. This depends on the load, unlike the rest.
    pub step: StepStats,
}

/// What happened to a choice.
#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// The prompt has been read.
    Prompt {
        /// When the choice first left the queue.
        started: Instant,
        /// How many of its tokens came from the prefix cache.
        cached_tokens: usize,
        /// If they were asked for, those of each token after the first.
        logprobs: Vec<Logprobs>,
    },
    /// A token was generated.
    Token {
        /// Its id.
        id: u32,
        /// The text that can now be shown. It is empty while a character is incomplete or a stop
        /// string may be beginning.
        text: String,
        /// If the token is part of the thinking, what can now be shown of that. It is empty where
        /// the thinking is left in `text`.
        reasoning: Option<String>,
        /// What it adds to the answer's tool calls.
        calls: Box<[CallDelta]>,
        /// If they were asked for.
        logprobs: Option<Box<Logprobs>>,
    },
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// One of the model's own end tokens, or a point beyond which the request allows nothing.
    Eos,
    /// One of the request's stop tokens.
    StopToken(u32),
    /// One of the request's stop strings.
    StopString(String),
    /// `max_tokens`, or the end of the context.
    Length,
}
