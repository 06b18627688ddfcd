//! What the operator decides about the engine, and what the machine gives it.

use std::ops::RangeInclusive;
use std::time::Duration;

use jumar_scheduler::Policy;

use crate::bytes::Bytes;

/// The settings that mean the same on any machine. Those that have a flag are named after it.
#[derive(Clone, Debug)]
pub struct EngineSettings {
    /// The longest sequence. By default it is the model's, halved until it fits.
    pub max_model_len: Option<usize>,
    /// The order of the queue.
    pub policy: Policy,
    /// Keep the blocks of preempted sequences, in place of computing them again.
    pub swap: Option<Swap>,
    /// Sequences that run at once, in each replica or group.
    pub max_num_seqs: usize,
    /// The operator gave that number. If not, the plan lowers it to what a model's states leave
    /// room for.
    pub is_max_num_seqs_given: bool,
    /// Tokens that each replica or group has in a step. Between steps, the vision encoder may spend
    /// the FLOPs of as many tokens.
    pub max_num_batched_tokens: usize,
    /// Tokens in a cache block, rounded up to what the backend needs.
    pub block_size: usize,
    /// Reuse the blocks of equal prefixes.
    pub enable_prefix_caching: bool,
    /// Where blocks are kept besides the device, and how they go to other servers.
    pub store: jumar_store::Settings,
    /// A step that takes longer than this is taken to be stuck.
    pub step_timeout: Duration,
    /// Whether, and how, to draft tokens ahead.
    pub speculation: Option<Speculation>,
    /// Log where the time went, whenever the engine runs out of work.
    pub profile: bool,
    /// No request will have a picture, so the vision tower need not be warmed up.
    pub text_only: bool,
}

/// What the engine may use of the machine that it runs on.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// What the process may hold.
    pub memory_limit: Bytes,
    /// How much of that goes to the KV cache.
    pub cache_size: CacheSize,
    /// Copies of the model. Each has its own sequences, step, cache and swap space.
    pub replicas: usize,
    /// The [groups of ranks](jumar_graph::Mesh::data) in a replica. Each has its own sequences, cache
    /// and swap space, but they take their steps together.
    pub groups: usize,
    /// While any answer is being generated, a step reads at most this many tokens of prompts, so
    /// that streams stay smooth. It is at least 1, and binds the vision tower too.
    pub prompt_tokens_beside_streams: Option<usize>,
    /// What the plan must leave for the models that run beside this one.
    pub other_models: OtherModels,
}

/// The memory of the other models of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtherModels {
    /// In the process itself.
    pub host: Bytes,
    /// On this model's first device, if that has memory of its own.
    pub device: Bytes,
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
    /// As large as the weights, or 512 MiB if that is more, but no more than the sequences can use.
    Auto,
    /// All that is left under the limit.
    Fill,
    /// This much, on each rank.
    Exactly(Bytes),
    /// That one sequence, and no more.
    Least,
    /// None at all, which is what an encoder gets whatever was asked for.
    Nothing,
}

/// Speculative decoding. Guesses come from prompt lookup, and from the
/// [drafter](jumar_models::Drafter) if the model was opened with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speculation {
    /// The most tokens in a draft.
    pub tokens: usize,
    /// The matches that prompt lookup goes by.
    pub lookup: Lookup,
    /// How many of those tokens are guessed.
    pub pace: Pace,
}

/// Prompt lookup: where a sequence's last tokens have stood before, what followed is the draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The fewest last tokens that must match.
    pub shortest_match: usize,
    /// The most that are compared.
    pub longest_match: usize,
}

/// What decides the number of guesses in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Every draft is as long as it can be, so nothing depends on timing. Beside a drafter, lookup
    /// is not used.
    Fixed,
    /// A guess is made if its measured odds are worth its measured cost.
    Adaptive,
    /// The same, in little memory: a recurrent model sets aside states for one whole draft in all.
    Frugal,
}

impl Speculation {
    /// What runs unless the operator says otherwise. A draft and the token before it fill the
    /// smallest step of the head.
    pub const AUTO: Self = Self { tokens: 7, lookup: Lookup::ANY, pace: Pace::Frugal };

    /// Drafts of up to so many `tokens`, by prompt lookup with matches of these lengths.
    pub const fn ngram(tokens: usize, matches: RangeInclusive<usize>) -> Self {
        let (shortest_match, longest_match) = (*matches.start(), *matches.end());
        let lookup = Lookup { shortest_match, longest_match };
        Self { tokens, lookup, pace: Pace::Adaptive }
    }

    /// Drafts of up to so many `tokens`, by the drafter or by lookup, whichever promises more.
    pub const fn drafting(tokens: usize) -> Self {
        Self { tokens, lookup: Lookup::ANY, pace: Pace::Adaptive }
    }

    /// The same, with every draft as long as it can be.
    pub const fn fixed(self) -> Self {
        Self { pace: Pace::Fixed, ..self }
    }

    /// The most guesses in a step of a recurrent model, which saves a state after each. Long drafts
    /// pay only in small batches, so an adaptive pace does not need one for all the `sequences`.
    pub(crate) fn state_slots(self, sequences: usize) -> usize {
        let each = match self.pace {
            Pace::Fixed => self.tokens,
            Pace::Adaptive => self.tokens.min(3),
            Pace::Frugal => 0,
        };
        self.tokens.max(sequences * each)
    }
}

impl Lookup {
    /// Matches of any length that says something about the odds.
    pub const ANY: Self = Self { shortest_match: 1, longest_match: 16 };
}

impl EngineSettings {
    /// Whether complete blocks are known by their hashes. They are between servers, even if no request
    /// may reuse another's.
    pub(crate) fn hashes_blocks(&self) -> bool {
        self.enable_prefix_caching || self.store.is_on()
    }
}

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            max_model_len: None,
            policy: Policy::default(),
            swap: None,
            max_num_seqs: 32,
            is_max_num_seqs_given: false,
            max_num_batched_tokens: 512,
            block_size: 32,
            enable_prefix_caching: true,
            store: jumar_store::Settings::default(),
            step_timeout: Duration::from_secs(600),
            speculation: None,
            profile: false,
            text_only: false,
        }
    }
}

impl Resources {
    /// One replica with a cache of the default size, under `memory_limit`.
    pub fn new(memory_limit: Bytes) -> Self {
        let (cache_size, other_models) = (CacheSize::Auto, OtherModels::default());
        Self {
            memory_limit,
            cache_size,
            replicas: 1,
            groups: 1,
            prompt_tokens_beside_streams: None,
            other_models,
        }
    }
}
