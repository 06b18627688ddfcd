//! What the operator decides.

use std::time::Duration;

use jumar_media::Access;

use crate::{Bytes, MAX_N, Policy};

/// The engine's settings. Fields that have a flag are named after it.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The longest sequence. By default it is the model's, halved until it fits.
    pub max_model_len: Option<usize>,
    /// The longest prompt, if that is less than the context allows.
    pub max_input_tokens: Option<usize>,
    /// What becomes of a longer one.
    pub truncation: Truncation,
    /// The longest answer. A request for more is capped, not refused.
    pub max_output_tokens: Option<usize>,
    /// The most answers to one prompt.
    pub max_n: usize,
    /// The most prompts that are tokenized at once, however short.
    pub tokenizers: usize,
    /// Starts the series from which requests without a seed are given theirs.
    pub seed: Option<u64>,
    /// Take sampling defaults from `generation_config.json`. Its end tokens count either way.
    pub use_generation_config: bool,
    /// Copies of the model. Each has the sequences, step, cache and swap space given below.
    pub replicas: usize,
    /// Who goes first.
    pub policy: Policy,
    /// Keep the blocks of preempted sequences, in place of computing them again.
    pub swap: Option<Swap>,
    /// Sequences that run at once.
    pub max_num_seqs: usize,
    /// Tokens in a step. A tower gets as much arithmetic again.
    pub max_num_batched_tokens: usize,
    /// The most tokens of prompts, at least 1, in a step in which any answer is being generated.
    /// It bounds the gap between a stream's tokens, and binds a tower too.
    pub prompt_tokens_beside_streams: Option<usize>,
    /// Requests that may wait beyond those that can run. By default 256, or four times
    /// their number if that is more.
    pub max_waiting_requests: Option<usize>,
    /// Room is planned for a request body of this size, however little memory there is.
    pub body_room: Bytes,
    /// Tokens in a cache block, rounded up to what the backend needs.
    pub block_size: usize,
    /// Reuse the blocks of equal prefixes.
    pub enable_prefix_caching: bool,
    /// What the process may hold.
    pub memory_limit: Bytes,
    /// How much of that goes to the KV cache.
    pub cache_size: CacheSize,
    /// A step that takes longer than this is taken to be stuck.
    pub step_timeout: Duration,
    /// Whether, and how, to guess tokens ahead.
    pub speculation: Option<Speculation>,
    /// Log where the time went, whenever the engine runs out of work.
    pub profile: bool,
    /// What requests may attach.
    pub media: MediaRules,
}

/// What becomes of a prompt that is too long. A cut through a picture is always refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Truncation {
    /// It is refused.
    #[default]
    Refuse,
    /// Its end is cut off, after the chat template has been applied.
    KeepFirst,
    /// Its start is cut off.
    KeepLast,
}

/// Host memory for the blocks of preempted sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Swap {
    /// How much.
    pub space: Bytes,
    /// How many of one step's victims may go there. The rest are computed again.
    pub max_preempt_count: usize,
}

/// How to size the KV cache. It must hold at least one sequence of the full context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    /// No more than the weights take, or 512 MiB for a small model.
    Modest,
    /// All that is left under the limit.
    Fill,
    /// This much, on each rank.
    Exactly(Bytes),
}

/// Prompt lookup: where a sequence's last tokens have stood before, what followed them is guessed.
#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    /// The most tokens in a guess.
    pub tokens: usize,
    /// The fewest last tokens that must match.
    pub shortest_match: usize,
    /// The most that are compared.
    pub longest_match: usize,
}

/// What requests may attach, and from where.
#[derive(Clone, Debug)]
pub struct MediaRules {
    /// The folder and the hosts that may be read.
    pub access: Access,
    /// Images in a prompt.
    pub images: usize,
    /// Videos in a prompt.
    pub videos: usize,
    /// Memory for pictures that are being fetched, being decoded or waiting. By default it follows
    /// the memory limit.
    pub memory: Option<Bytes>,
}

impl Settings {
    /// The defaults, under `memory_limit`.
    pub fn new(memory_limit: Bytes) -> Self {
        Self {
            max_model_len: None,
            max_input_tokens: None,
            truncation: Truncation::Refuse,
            max_output_tokens: None,
            max_n: MAX_N,
            tokenizers: 8,
            seed: None,
            use_generation_config: true,
            replicas: 1,
            policy: Policy::default(),
            swap: None,
            max_num_seqs: 32,
            max_num_batched_tokens: 512,
            prompt_tokens_beside_streams: None,
            max_waiting_requests: None,
            body_room: Bytes(0),
            block_size: 32,
            enable_prefix_caching: true,
            memory_limit,
            cache_size: CacheSize::Modest,
            step_timeout: Duration::from_secs(600),
            speculation: None,
            profile: false,
            media: MediaRules { access: Access::default(), images: 256, videos: 16, memory: None },
        }
    }

    pub(crate) fn queue(&self) -> usize {
        self.max_waiting_requests.unwrap_or(256.max(4 * self.slots()))
    }

    /// Sequences that run at once, in all replicas together.
    pub(crate) fn slots(&self) -> usize {
        self.max_num_seqs * self.replicas
    }
}
