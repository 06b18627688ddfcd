//! What the operator decides.

use std::time::Duration;

use jumar_media::Access;

use crate::Bytes;

/// The engine's settings. Fields that have a flag are named after it.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The longest sequence. By default it is the model's, halved until it fits.
    pub max_model_len: Option<usize>,
    /// Sequences that run at once.
    pub max_num_seqs: usize,
    /// Tokens in a step. A tower gets as much arithmetic again.
    pub max_num_batched_tokens: usize,
    /// Requests that may wait beyond those that can run. By default 256, or four times
    /// `max_num_seqs` if that is more.
    pub max_waiting_requests: Option<usize>,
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

/// How to size the KV cache. It must hold at least one sequence of the full context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    /// No more than the weights take, or 512 MiB for a small model.
    Modest,
    /// All that is left under the limit.
    Fill,
    /// This much.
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
    /// The folder and the private hosts that may be read.
    pub access: Access,
    /// Images in a prompt.
    pub images: usize,
    /// Videos in a prompt.
    pub videos: usize,
    /// Memory for pictures that are waiting, being fetched or being decoded.
    pub memory: Bytes,
}

impl Settings {
    /// The defaults, under `memory_limit`.
    pub fn new(memory_limit: Bytes) -> Self {
        Self {
            max_model_len: None,
            max_num_seqs: 32,
            max_num_batched_tokens: 512,
            max_waiting_requests: None,
            block_size: 32,
            enable_prefix_caching: true,
            memory_limit,
            cache_size: CacheSize::Modest,
            step_timeout: Duration::from_secs(600),
            speculation: None,
            profile: false,
            media: MediaRules {
                access: Access::default(),
                images: 256,
                videos: 16,
                memory: Bytes(1280 << 20),
            },
        }
    }

    /// Connections that the plan has room for: twice as many as there can be requests.
    pub(crate) fn connections(&self) -> usize {
        (2 * (self.max_num_seqs + self.queue())).max(1024)
    }

    pub(crate) fn queue(&self) -> usize {
        self.max_waiting_requests.unwrap_or(256.max(4 * self.max_num_seqs))
    }
}
