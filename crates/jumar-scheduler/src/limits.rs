//! What a scheduler has to work with.

use jumar_graph::{ByPool, CachePool};

use crate::blocks::BlockHash;

/// The sizes of the cache and of a step.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in a block.
    pub block_size: usize,
    /// Blocks in each pool of the cache. The full pool must have enough for the longest sequence,
    /// even if no layer uses it, and the window pool enough for that or for one
    /// [`window_span`](Self::window_span). A model with a state needs two slots for each sequence
    /// that may run, and any other has none.
    pub blocks: ByPool<u32>,
    /// The groups of ranks that each have a cache of that size, and swap space. A running sequence is
    /// in one. Each group's blocks are numbered after all those of the one before.
    pub groups: usize,
    /// The longest sliding window, if the model has any.
    pub window: Option<usize>,
    /// The pool whose size is reported as that of the KV cache: the full one, unless no layer uses it.
    pub kv_pool: CachePool,
    /// Sequences that run at once in a group.
    pub max_sequences: usize,
    /// A group's tokens in a step.
    pub max_tokens: usize,
    /// Those of all groups. If that is less than they could have, they share it evenly.
    pub max_step_tokens: usize,
    /// Tokens of prompts and drafts in a step in which any sequence decodes.
    pub max_tokens_beside_decodes: usize,
    /// Whether sequences share the blocks of equal prefixes.
    pub prefix_cache: bool,
    /// Blocks of swap space for each pool. They are numbered from `blocks` up.
    pub swap_blocks: ByPool<u32>,
    /// How many of one step's victims may be swapped out.
    pub max_swaps: usize,
    /// What a drafter needs, if one keeps its keys in the model's blocks.
    pub lookahead: Lookahead,
}

/// How far a drafter reaches beyond the tokens that the model has computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookahead {
    /// How many tokens after a block its entries depend on: 1 for a prediction layer, or else 0. The
    /// block's hash covers them, so a hit needs nothing computed again in a block that is shared.
    pub hashed: usize,
    /// The positions past a chunk's end that it writes while it guesses. They get blocks only if
    /// some are free.
    pub slots: usize,
}

impl Limits {
    /// The most blocks of the window pool that one sequence holds: those of its window, and of two
    /// steps of `max_tokens`, so that one can be planned while the other runs.
    pub fn window_span(window: usize, max_tokens: usize, block_size: usize) -> usize {
        (window + 2 * max_tokens).div_ceil(block_size) + 1
    }

    /// The sequences that run at once in all groups.
    pub fn places(&self) -> usize {
        self.groups * self.max_sequences
    }

    /// The blocks of all groups.
    pub fn in_all(&self, each: ByPool<u32>) -> ByPool<u32> {
        ByPool::from_fn(|pool| self.groups as u32 * each[pool])
    }

    pub(crate) fn has_state(&self) -> bool {
        self.blocks.state > 0
    }

    /// The most blocks of `pool` that a sequence of `tokens` needs to start.
    pub(crate) fn blocks_for(&self, pool: CachePool, tokens: usize) -> usize {
        match pool {
            CachePool::Full => tokens.div_ceil(self.block_size),
            CachePool::Window => self.window_end(0, tokens),
            CachePool::State => self.has_state().into(),
        }
    }

    /// The most of these `matched` blocks of the full pool after which a sequence can go on, given
    /// which window blocks and snapshots a cache `has`.
    pub(crate) fn usable(
        &self,
        matched: &[BlockHash],
        has: impl Fn(CachePool, &BlockHash) -> bool,
    ) -> usize {
        let (mut usable, mut window_from) = (0, 0);
        for (blocks, hash) in (1..).zip(matched) {
            if self.window.is_some() && !has(CachePool::Window, hash) {
                window_from = blocks;
            }
            if window_from <= self.window_start(blocks * self.block_size)
                && (!self.has_state() || has(CachePool::State, hash))
            {
                usable = blocks;
            }
        }
        usable
    }

    /// The first block of the window pool that the token at `position` reads.
    pub(crate) fn window_start(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX)) / self.block_size
    }

    /// How long a table in the window pool gets for `tokens`, if its first held block is `start`.
    pub(crate) fn window_end(&self, start: usize, tokens: usize) -> usize {
        let span = |window| Self::window_span(window, self.max_tokens, self.block_size);
        self.window.map_or(0, |window| tokens.div_ceil(self.block_size).min(start + span(window)))
    }
}
