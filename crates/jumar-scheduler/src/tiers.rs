//! The scheduler's side of the slower tiers behind the prefix cache, which it never touches itself.
//!
//! It is told how much of a prompt they hold. If that is more than the prefix cache has, the sequence
//! starts as if it had hit for all of it, with empty blocks in place of those that it lacks, and sits
//! out steps until they have been filled. So a load waits its turn, and is preempted, like a prefill.

use jumar_graph::{BlockId, ByPool, CachePool};

use crate::blocks::{BlockHash, Retention};
use crate::cache::{CacheManager, Start};
use crate::{Limits, Scheduler, Sequence, SequenceId};

/// Names the contents of a block, wherever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockKey {
    /// Its pool.
    pub pool: CachePool,
    /// The hash of its tokens and of all before them.
    pub hash: BlockHash,
    /// How many blocks of tokens come before it.
    pub index: usize,
}

/// The blocks that a sequence waits for. [`Scheduler::finish_load`] must follow, unless the sequence
/// is preempted or ends first.
#[derive(Debug)]
pub struct Load {
    /// The sequence.
    pub id: SequenceId,
    /// What it needs, and where each goes.
    pub blocks: Vec<(BlockKey, BlockId)>,
}

/// How a sequence stands with the slower tiers. All counts are of blocks.
#[derive(Default)]
pub(crate) struct Stored {
    /// Its leading blocks that they hold in the full pool, and those after which it could go on.
    matched: usize,
    usable: usize,
    pub missing: Vec<(BlockKey, BlockId)>,
    /// Those that [`Scheduler::worth_storing`] has named.
    named: usize,
}

impl Scheduler {
    /// Notes how much of a waiting sequence's prompt can be loaded, given what the tiers `have`.
    /// Returns how many of its whole blocks it would still have to compute.
    pub fn look_in_store(
        &mut self,
        id: SequenceId,
        have: impl Fn(CachePool, &BlockHash) -> bool,
    ) -> usize {
        let limits = *self.limits();
        let Some(sequence) = self.sequences.get_mut(&id) else { return 0 };
        sequence.extend_hashes(&limits);
        // It may start in any group.
        let starts = Vec::from_iter(self.caches.iter().map(|it| it.look_up(sequence)));
        let cached = starts.iter().map(|start| start.matched).min().unwrap_or(0);
        let computed = starts.iter().map(|start| start.computed).max().unwrap_or(0);
        let wanted = sequence.skippable(limits.block_size);
        let more = wanted[cached..].iter().take_while(|hash| have(CachePool::Full, hash));
        let matched = cached + more.count();
        // What only the prefix cache has may be evicted before the sequence starts.
        let last = wanted[..matched].iter().rposition(|hash| have(CachePool::Full, hash));
        let usable = limits.usable(&wanted[..last.map_or(0, |last| last + 1)], have);
        let left = wanted.len().saturating_sub(usable.max(computed / limits.block_size));
        (sequence.stored.matched, sequence.stored.usable) = (matched, usable);
        left
    }

    /// Ends a load of which the first so many blocks have `arrived`, and puts those in the prefix
    /// cache. If that is not all, the sequence waits again, and counts on nothing from the tiers.
    pub fn finish_load(&mut self, id: SequenceId, arrived: usize) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let missing = std::mem::take(&mut sequence.stored.missing);
        for &(key, block) in &missing[..arrived] {
            self.caches[sequence.group].pools[key.pool].publish(
                block,
                key.hash,
                Retention::Lasting,
            );
        }
        if arrived == missing.len() {
            sequence.cached.get_or_insert(sequence.computed);
        } else {
            (sequence.stored.matched, sequence.stored.usable) = (0, 0);
            sequence.restart_at(0);
            self.requeue(id);
        }
    }

    /// The blocks that a running sequence has completed since the last call, and that a later prompt
    /// is likely to hit. If it `is_ending`, they are all of them, and what a follow-up would read.
    pub fn worth_storing(&mut self, id: SequenceId, is_ending: bool) -> Vec<BlockKey> {
        let limits = *self.limits();
        let Some(sequence) = self.sequences.get_mut(&id) else { return Vec::new() };
        let (first, end) = (if is_ending { 0 } else { sequence.stored.named }, sequence.published);
        if first >= end {
            return Vec::new();
        }
        sequence.stored.named = end;
        let mut keys = Vec::from_iter((first..end).map(|at| sequence.key(CachePool::Full, at)));
        let likely =
            self.caches[sequence.group].likely_prefixes(sequence).map(|it| it / limits.block_size);
        for blocks in likely.into_iter().chain(is_ending.then_some(end)) {
            if (first + 1..=end).contains(&blocks) {
                keys.extend(sequence.keys_to_resume(blocks, &limits));
            }
        }
        keys.sort_by_key(|key| (key.index, key.pool as u8));
        keys.dedup();
        keys
    }

    /// Every block that a sequence may have written, in any pool.
    pub fn all_keys(&self, id: SequenceId) -> Vec<BlockKey> {
        let keys = |index| CachePool::ALL.map(|pool| self[id].key(pool, index));
        (0..self[id].hashes.len()).flat_map(keys).collect()
    }

    /// Where the prefix cache has a block. No step that has been planned so far will change it.
    pub fn find_block(&self, key: &BlockKey) -> Option<BlockId> {
        self.caches.iter().find_map(|cache| cache.pools[key.pool].find(&key.hash))
    }
}

impl CacheManager {
    /// The start that the slower tiers give a sequence, if it is later than this `start`.
    pub fn reach_into_store(&self, sequence: &Sequence, start: Start) -> Start {
        let (size, Stored { matched, usable, .. }) = (self.limits.block_size, &sequence.stored);
        if usable * size <= start.computed || sequence.is_swapped() {
            // The tiers may still know of a point where prompts diverge.
            return Start { matched: start.matched.max(*matched), ..start };
        }
        let wanted = sequence.reusable(size).iter().take(*usable);
        let hits = ByPool::only_full(wanted.map_while(|hash| self.pools.full.find(hash)).collect());
        Start { computed: usable * size, matched: start.matched.max(*matched), hits, is_load: true }
    }
}

impl Sequence {
    /// Lists the blocks that it has started without. Its first `hits` in the full pool are there.
    pub(crate) fn expect_load(&mut self, hits: usize, limits: &Limits) {
        let blocks = self.computed / limits.block_size;
        let full = (hits..blocks).map(|index| self.key(CachePool::Full, index));
        let with_place = |key: BlockKey| match key.pool {
            CachePool::State => (key, self.tables.state.expect("it was given a slot")),
            pool => (key, self.tables.blocks(pool)[key.index]),
        };
        self.stored.missing =
            full.chain(self.keys_to_resume(blocks, limits)).map(with_place).collect();
    }

    pub(crate) fn load(&self, id: SequenceId) -> Option<Load> {
        self.is_loading().then(|| Load { id, blocks: self.stored.missing.clone() })
    }

    /// The window blocks and the snapshot that the token after its first `blocks` blocks reads.
    fn keys_to_resume(&self, blocks: usize, limits: &Limits) -> impl Iterator<Item = BlockKey> {
        let first =
            limits.window.map_or(blocks, |_| limits.window_start(blocks * limits.block_size));
        let state = limits.has_state().then(|| self.key(CachePool::State, blocks - 1));
        (first..blocks).map(|index| self.key(CachePool::Window, index)).chain(state)
    }

    fn key(&self, pool: CachePool, index: usize) -> BlockKey {
        BlockKey { pool, hash: self.hashes[index], index }
    }
}
