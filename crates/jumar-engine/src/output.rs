//! What the engine produces for a sequence, and the trait of whatever receives it.

use std::time::Instant;

use jumar_graph::{Sampled, TokenId};

use crate::fault::Fault;

/// Receives one sequence's tokens, decides whether it goes on, and may narrow its next token.
///
/// It is called on the engine's thread while the device runs the next step, so no call may block.
pub trait OutputProcessor: Send {
    /// The prompt has been read. This comes once, before any token.
    fn prompt(&mut self, output: PromptOutput);

    /// Takes a generated token. Returns false to end the sequence there, as for a stop string. A
    /// sequence also ends with any token that has an [`end`](TokenOutput::end).
    fn token(&mut self, output: TokenOutput) -> Result<bool, Fault>;

    /// Whether it may still narrow the choice of a token. Once false, it stays false.
    fn is_guided(&self) -> bool;

    /// The tokens that may come next. It is asked once for each token, while it is guided.
    fn next_mask(&mut self) -> NextMask;
}

/// The result of reading a prompt.
pub struct PromptOutput {
    /// When the sequence first left the queue.
    pub started: Instant,
    /// How many of its tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// If they were asked for, the logprobs of each token after the first.
    pub logprobs: Vec<Logprobs>,
    /// Whether the sequence ends here, because it was to have no tokens.
    pub is_last: bool,
    /// The step that finished the prompt.
    pub step: StepStats,
}

/// A generated token.
pub struct TokenOutput {
    /// Its id.
    pub id: TokenId,
    /// Its logprobs, if they were asked for.
    pub logprobs: Option<Box<Logprobs>>,
    /// Whether the sequence has its `min_tokens` with this one.
    pub may_stop: bool,
    /// Why the engine ends the sequence with it, if it does.
    pub end: Option<End>,
    /// The step that chose it.
    pub step: StepStats,
}

/// The engine's own reasons to end a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// One of the request's stop tokens.
    StopToken,
    /// One of the model's end tokens.
    Eos,
    /// `max_tokens`, or the end of the context.
    Length,
}

/// The model's logprobs at one position, before penalties, biases and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The logprob of the token that stands there.
    pub logprob: f32,
    /// Its rank; the likeliest token has rank 1.
    pub rank: u32,
    /// The likeliest tokens and their logprobs, best first.
    pub top: Vec<(u32, f32)>,
}

/// The load that a token met. Unlike the rest of an answer, it depends on other requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepStats {
    /// Sequences in its step.
    pub batch_size: u32,
    /// Microseconds that its sequence spent outside any step since its last token, or since it was
    /// queued.
    pub queue_micros: u32,
}

/// Which tokens may come next.
pub enum AllowedTokens {
    /// All of them.
    Any,
    /// Any but the model's end tokens.
    NotEnd,
    /// This one alone.
    Only(TokenId),
    /// Token `id` may come if bit `id % 32` of word `id / 32` is set.
    Within(Vec<u32>),
}

/// The allowed tokens, or the work of finding them.
pub enum NextMask {
    /// They are known.
    Ready(AllowedTokens),
    /// The engine runs this on a mask thread, while the device runs the body of the next step.
    Build(MaskWork),
}

/// Builds a mask. An error ends the request.
pub type MaskWork = Box<dyn FnOnce() -> Result<AllowedTokens, Fault> + Send>;

impl Logprobs {
    /// The most alternatives that can be listed.
    pub const MAX_TOP: usize = Sampled::MAX_TOP;

    pub(crate) fn of(row: &Sampled, alternatives: usize) -> Self {
        let top = row.top_tokens.iter().map(|token| token.0).zip(row.top_logprobs);
        Self { logprob: row.logprob, rank: row.rank, top: top.take(alternatives).collect() }
    }
}
