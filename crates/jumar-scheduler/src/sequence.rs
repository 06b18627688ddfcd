//! One sequence's tokens, and the hashes of its blocks.

use std::ops::Range;
use std::time::Duration;

use jumar_graph::{BlockId, BlockTables, ByPool, TokenId};

use crate::blocks::BlockHash;
use crate::limits::Limits;
use crate::tiers::Stored;

/// Names a party whose requests together get an even share of the places and the blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantId(pub u64);

/// What a sequence starts as.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// At least one token.
    pub tokens: Vec<TokenId>,
    /// The longest answer. No chunk is planned beyond the one that promises its last token.
    pub max_tokens: Option<usize>,
    /// In order, and not overlapping.
    pub media: Vec<MediaSpan>,
    /// Whether cached blocks may stand in for computing it. Not if its own logits are wanted.
    pub reuse: bool,
    /// It shares cached blocks only with prompts that have the same salt.
    pub salt: Option<[u8; 32]>,
    /// Lowest first, under [`Order::Priority`](crate::Order).
    pub priority: u8,
    /// Whether it belongs to the same request as the one added before it.
    pub sibling: bool,
    /// Whose it is.
    pub tenant: TenantId,
}

/// A picture's placeholder tokens. Their ids are the same for every picture, so the block hashes
/// take in its digest too.
#[derive(Clone, Debug)]
pub struct MediaSpan {
    /// Which tokens.
    pub positions: Range<usize>,
    /// A hash of what the placeholders stand for.
    pub digest: [u8; 32],
}

/// A sequence, running or waiting.
#[derive(Default)]
pub struct Sequence {
    pub(crate) prompt: Prompt,
    /// The draft tokens that follow those known.
    pub(crate) draft: Vec<TokenId>,
    pub(crate) computed: usize,
    /// What `computed` will be when the steps in flight have returned.
    pub(crate) scheduled: usize,
    /// How many tokens those steps will choose.
    pub(crate) promised: usize,
    pub(crate) is_paused: bool,
    /// The group whose cache or swap space it is in, or would start in.
    pub(crate) group: usize,
    /// Its blocks. `state` is the slot with the state after the computed tokens, and `state_writes` are
    /// the slots that steps in flight will write.
    pub(crate) tables: BlockTables,
    /// The first block that it still holds in the window pool.
    pub(crate) window_start: usize,
    /// Where its prompt leaves a cached prefix that had no snapshot, in blocks; or 0.
    pub(crate) divergence_block: usize,
    /// The snapshot that it will withdraw when it has a later one.
    pub(crate) latest_snapshot: Option<BlockHash>,
    /// The hash of each complete block of known tokens, if the prefix cache is on.
    pub(crate) hashes: Vec<BlockHash>,
    pub(crate) cached: Option<usize>,
    /// How many of its blocks have been offered to the prefix cache.
    pub(crate) published: usize,
    /// Where its computed tokens are while it is swapped out.
    pub(crate) swap_blocks: ByPool<Vec<BlockId>>,
    pub(crate) stored: Stored,
    pub(crate) was_preempted: bool,
    pub(crate) arrived: Duration,
    pub(crate) started: Option<Duration>,
    /// The number of its request, in the order that they came.
    pub(crate) request: u64,
    pub(crate) prompt_length: usize,
}

impl Sequence {
    pub(crate) fn new(prompt: Prompt, arrived: Duration, request: u64) -> Self {
        Self { prompt_length: prompt.tokens.len(), prompt, arrived, request, ..Self::default() }
    }

    /// The tokens known: the prompt, then all that has been appended.
    pub fn tokens(&self) -> &[TokenId] {
        &self.prompt.tokens
    }

    /// The draft tokens that [`Scheduler::propose`](crate::Scheduler::propose) put after them.
    pub fn draft(&self) -> &[TokenId] {
        &self.draft
    }

    /// How many of the known tokens are in the cache, or in swap space.
    pub fn computed(&self) -> usize {
        self.computed
    }

    /// The blocks that it holds in each pool.
    pub fn blocks(&self) -> ByPool<&[BlockId]> {
        let BlockTables { full, window, state, .. } = &self.tables;
        ByPool { full, window: &window[self.window_start..], state: state.as_slice() }
    }

    /// How many tokens the prefix cache supplied when it first ran.
    pub fn cached(&self) -> usize {
        self.cached.unwrap_or(0)
    }

    /// When it first left the queue. Until then, when it arrived.
    pub fn started(&self) -> Duration {
        self.started.unwrap_or(self.arrived)
    }

    pub(crate) fn generated(&self) -> usize {
        self.tokens().len() - self.prompt_length
    }

    /// The hashes of the blocks that it could take from the prefix cache.
    pub(crate) fn reusable(&self, block_size: usize) -> &[BlockHash] {
        if self.prompt.reuse { self.skippable(block_size) } else { &[] }
    }

    /// The hashes of the blocks that it need not compute itself. The last token is always computed,
    /// for the sake of its logits.
    pub(crate) fn skippable(&self, block_size: usize) -> &[BlockHash] {
        &self.hashes[..self.hashes.len().min((self.tokens().len() - 1) / block_size)]
    }

    /// Whether it waits for the blocks of a [`Load`](crate::Load).
    pub fn is_loading(&self) -> bool {
        !self.stored.missing.is_empty()
    }

    /// How many tokens, known or promised, are to be computed. The last of an answer never is.
    pub(crate) fn length(&self) -> usize {
        let last = self.prompt.max_tokens.filter(|&most| self.generated() + self.promised >= most);
        self.tokens().len() + self.promised.saturating_sub(last.is_some().into())
    }

    /// How many of the [`length`](Self::length) tokens have not been scheduled yet.
    pub(crate) fn gap(&self) -> usize {
        self.length().saturating_sub(self.scheduled)
    }

    pub(crate) fn is_swapped(&self) -> bool {
        !self.swap_blocks.full.is_empty()
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        self.scheduled > self.computed
    }

    /// Goes on from `computed`, and counts on no step in flight.
    pub(crate) fn restart_at(&mut self, computed: usize) {
        (self.computed, self.scheduled, self.promised) = (computed, computed, 0);
    }

    /// The most positions that it can come to compute.
    pub(crate) fn most_positions(&self) -> usize {
        self.prompt.max_tokens.map_or(usize::MAX, |most| self.prompt_length + most.max(1) - 1)
    }

    /// Hashes each block for which all the tokens that it depends on have become known.
    pub(crate) fn extend_hashes(&mut self, limits: &Limits) {
        let (size, lookahead) = (limits.block_size, limits.lookahead.hashed);
        let Prompt { tokens, media, salt, .. } = &self.prompt;
        // A salt is hashed in a domain of its own, so that none can pose as the hash of a block.
        let seed = || salt.map_or([0; 32], |salt| blake3::derive_key("jumar cache salt", &salt));
        for index in self.hashes.len()..tokens.len().saturating_sub(lookahead) / size {
            let (start, end) = (index * size, (index + 1) * size + lookahead);
            let mut bytes = self.hashes.last().copied().unwrap_or_else(seed).to_vec();
            bytes.extend(tokens[start..end].iter().flat_map(|token| token.0.to_le_bytes()));
            let later = &media[media.partition_point(|span| span.positions.end <= start)..];
            for span in later.iter().take_while(|span| span.positions.start < end) {
                bytes.extend((span.positions.start as u64).to_le_bytes());
                bytes.extend(span.digest);
            }
            self.hashes.push(blake3::hash(&bytes).into());
        }
    }
}
