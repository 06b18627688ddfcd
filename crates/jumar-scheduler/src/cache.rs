//! Gives each sequence its blocks in every pool, and finds its prefix among those that others left.
//!
//! - In the **full** pool a sequence holds a block for each `block_size` tokens.
//! - In the **window** pool it lets go of each block that its computed tokens have left behind.
//! - In the **state** pool it holds the state after its computed tokens, and a slot for each state
//!   that a step in flight will save. When the step returns, the sequence goes on from the last
//!   saved state that turned out right. So nothing ever has to be undone.
//!
//! A state that falls at the end of a block can stay in the prefix cache as a *snapshot*, under that
//! block's hash. A prefix is a hit only if every pool has what the next token will read.

use std::iter::successors;
use std::mem::take;
use std::ops::Range;

use jumar_graph::{BlockCopy, BlockId, BlockTables, ByPool, CachePool, StateWrite};

use crate::blocks::{BlockHash, BlockPool, Retention};
use crate::limits::Limits;
use crate::sequence::Sequence;
use crate::swap::SwapSpace;

/// A chat template ends a prompt with up to this many tokens, such as an opened thinking block, that
/// it writes differently once the turn is in the past.
const GENERATION_PROMPT: usize = 8;
/// A shorter prefix is not worth a snapshot that may never be hit.
const FIRST_WAYPOINT: usize = 128;

pub struct CacheManager {
    pub limits: Limits,
    pub pools: ByPool<BlockPool>,
    swap: ByPool<SwapSpace>,
}

/// Blocks of the full pool.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// A block with several holders counts for a part with each.
    pub blocks: usize,
    /// Those with no other holder, which preemption would free.
    pub private: usize,
}

/// How a waiting sequence would start.
#[derive(PartialEq)]
pub struct Start {
    /// The tokens that it need not compute.
    pub computed: usize,
    /// How many of its leading blocks hit in the full pool. `computed` covers fewer if the window
    /// blocks or the snapshot for that prefix are missing.
    pub matched: usize,
    /// What it takes from the prefix cache.
    pub hits: ByPool<Vec<BlockId>>,
    /// Whether the rest of the computed tokens' blocks are to be loaded from a slower tier.
    pub is_load: bool,
}

impl CacheManager {
    /// The cache of one `group`.
    pub fn new(limits: Limits, group: usize) -> Self {
        let Limits { blocks, swap_blocks, .. } = limits;
        let first = |pool| group as u32 * (blocks[pool] + swap_blocks[pool]);
        let pools = ByPool::from_fn(|pool| BlockPool::new(first(pool), blocks[pool]));
        let swap =
            ByPool::from_fn(|pool| SwapSpace::new(first(pool) + blocks[pool], swap_blocks[pool]));
        Self { limits, pools, swap }
    }

    pub fn used_blocks(&self) -> ByPool<usize> {
        ByPool::from_fn(|pool| self.limits.blocks[pool] as usize - self.pools[pool].available())
    }

    pub fn used_swap_blocks(&self) -> ByPool<usize> {
        ByPool::from_fn(|pool| self.swap[pool].used())
    }

    /// How much of the full pool a running sequence holds.
    pub fn usage(&self, sequence: &Sequence) -> Usage {
        let holders = sequence.tables.full.iter().map(|&block| self.pools.full.holders(block));
        // Only a prefix can be shared.
        let (shared, parts) =
            holders.take_while(|&holders| holders > 1).fold((0, 0.0), |(count, parts), holders| {
                (count + 1, parts + 1.0 / f64::from(holders))
            });
        let private = sequence.tables.full.len() - shared;
        Usage { blocks: private + parts.round() as usize, private }
    }

    /// Finds the longest prefix that every pool has, unless swap space has a longer one.
    pub fn look_up(&self, sequence: &Sequence) -> Start {
        let (limits, wanted) = (&self.limits, sequence.reusable(self.limits.block_size));
        let found = |pool: CachePool, hashes: &[BlockHash]| -> Vec<BlockId> {
            hashes.iter().map_while(|hash| self.pools[pool].find(hash)).collect()
        };
        let mut hits = ByPool::only_full(found(CachePool::Full, wanted));
        let matched = hits.full.len();
        let usable =
            limits.usable(&wanted[..matched], |pool, it| self.pools[pool].find(it).is_some());
        let computed = sequence.computed.max(usable * limits.block_size);
        hits.full.truncate(computed / limits.block_size);
        if computed > sequence.computed {
            hits.window = found(CachePool::Window, &wanted[limits.window_start(computed)..usable]);
            hits.state = found(CachePool::State, &wanted[usable - 1..usable]);
        }
        Start { computed, matched, hits, is_load: false }
    }

    /// Whether a sequence's known tokens fit beside the `running` sequences and the `reserved`
    /// blocks. A spare block for each running sequence keeps the newcomer from being preempted at once.
    pub fn has_room<'a>(
        &self,
        sequence: &Sequence,
        start: &Start,
        running: impl Iterator<Item = &'a Sequence> + Clone,
        reserved: ByPool<usize>,
    ) -> bool {
        let (tokens, spare) = (sequence.tokens().len(), running.clone().count());
        let own = |pool: CachePool, first: usize| {
            let shared = start.hits[pool].iter().filter(|&&block| self.pools[pool].is_held(block));
            tokens.div_ceil(self.limits.block_size) - first - shared.count()
        };
        if own(CachePool::Full, 0) + spare + reserved.full > self.pools.full.available() {
            return false;
        }
        self.limits.window.is_none() || {
            // A shared block that slides out of the window frees nothing, and one more is needed.
            let first = self.limits.window_start(start.computed);
            let most =
                own(CachePool::Window, first).min(self.limits.window_end(first, tokens) - first);
            let owed: usize = running.map(|other| self.window_blocks_owed(other)).sum();
            most + owed + spare + reserved.window <= self.pools.window.available()
        }
    }

    /// The window blocks that a prompt has yet to take in place of those that it shares.
    fn window_blocks_owed(&self, sequence: &Sequence) -> usize {
        let blocks = sequence.tokens().len().div_ceil(self.limits.block_size);
        let shared = sequence.blocks().window.iter().filter(|&&it| self.pools.window.is_shared(it));
        shared.take(blocks.saturating_sub(sequence.tables.window.len())).count()
    }

    /// Whether steps in flight hold every slot that is not a sequence's own.
    pub fn is_out_of_slots(&self) -> bool {
        self.limits.has_state() && self.pools.state.available() == 0
    }

    /// Gives a sequence its blocks, and returns the copies that bring it back from swap space.
    pub fn start(&mut self, sequence: &mut Sequence, start: Start) -> Vec<BlockCopy> {
        let Start { computed, matched, hits, is_load } = start;
        for pool in CachePool::ALL {
            for &block in &hits[pool] {
                self.pools[pool].share(block);
                self.pools[pool].keep(block);
            }
        }
        let from_swap = computed > 0 && computed == sequence.computed;
        let found = ByPool::from_fn(|pool| hits[pool].len());
        sequence.window_start = self.limits.window_start(computed);
        let mut window = vec![BlockId::default(); sequence.window_start];
        window.extend(hits.window);
        let state = if from_swap || is_load {
            self.pools.state.take()
        } else {
            hits.state.first().copied()
        };
        sequence.tables = BlockTables { full: hits.full, window, state, state_writes: Vec::new() };
        sequence.divergence_block =
            if matched * self.limits.block_size > computed { matched } else { 0 };
        sequence.published = 0;
        sequence.restart_at(computed);
        self.fill(sequence, sequence.tokens().len());
        match is_load {
            true => sequence.expect_load(found.full, &self.limits),
            false => _ = sequence.cached.get_or_insert(computed),
        }

        let mut copies = Vec::new();
        for pool in CachePool::ALL.into_iter().filter(|_| from_swap) {
            let pairs = sequence.swap_blocks[pool].iter().zip(sequence.blocks()[pool]);
            // What the prefix cache still had need not be copied.
            copies.extend(pairs.skip(found[pool]).map(|(&from, &to)| BlockCopy { pool, from, to }));
        }
        self.release_swap(sequence);
        copies
    }

    /// Takes blocks for `tokens`, or in the window pool for as many as a sequence may hold at once.
    /// False if there were too few.
    pub fn fill(&mut self, sequence: &mut Sequence, tokens: usize) -> bool {
        let fill = |pool: &mut BlockPool, table: &mut Vec<BlockId>, blocks: usize| {
            table.extend((table.len()..blocks).map_while(|_| pool.take()));
            table.len() >= blocks
        };
        let (tables, window) =
            (&mut sequence.tables, self.limits.window_end(sequence.window_start, tokens));
        fill(&mut self.pools.full, &mut tables.full, tokens.div_ceil(self.limits.block_size))
            && fill(&mut self.pools.window, &mut tables.window, window)
    }

    /// Takes any free blocks that a drafter needs to guess what follows a chunk that ends at `end`.
    pub fn fill_lookahead(&mut self, sequence: &mut Sequence, end: usize) {
        let slots = self.limits.lookahead.slots;
        if slots > 0 && end >= sequence.tokens().len() {
            self.fill(sequence, (end + slots).min(sequence.most_positions()));
        }
    }

    /// How many of a sequence's positions have a place for their keys and values.
    pub fn capacity(&self, sequence: &Sequence) -> usize {
        let BlockTables { full, window, .. } = &sequence.tables;
        let window = if self.limits.window.is_some() { window.len() } else { usize::MAX };
        full.len().min(window) * self.limits.block_size
    }

    /// Reserves a slot in which the step being planned will save the state after `tokens` tokens.
    /// False if no slot is free. Always true for a model without recurrent layers.
    pub fn save(&mut self, sequence: &mut Sequence, tokens: usize) -> bool {
        let state_writes = &sequence.tables.state_writes;
        let place = state_writes.binary_search_by_key(&tokens, |save| save.tokens);
        let (Err(place), true) = (place, self.limits.has_state()) else { return true };
        // Step n+1 runs only if step n succeeds, so it may overwrite the slot that step n read,
        // unless that is shared or cached. So two slots are enough for two steps in flight.
        let pool = &mut self.pools.state;
        let spent = sequence.tables.state.filter(|&slot| {
            // A transient snapshot is given up rather than have a lasting one evicted.
            let is_free = pool.is_private(slot) || pool.is_expendable(slot) && !pool.has_spare();
            sequence.is_in_flight() && is_free
        });
        if let Some(slot) = spent {
            pool.uncache(slot);
            pool.share(slot);
        }
        let Some(slot) = spent.or_else(|| pool.take()) else { return false };
        sequence.tables.state_writes.insert(place, StateWrite { tokens, slot });
        true
    }

    /// Reserves slots, if any are free, for the snapshots inside a planned chunk's `positions`.
    pub fn save_snapshots(&mut self, sequence: &mut Sequence, positions: &Range<usize>) {
        if !(self.limits.prefix_cache && self.limits.has_state()) {
            return;
        }
        let is_inside = |&tokens: &usize| positions.start < tokens && tokens < positions.end;
        for tokens in self.likely_prefixes(sequence).into_iter().filter(is_inside) {
            self.save(sequence, tokens);
        }
        for tokens in self.waypoints(sequence).filter(is_inside) {
            if self.pools.state.has_spare() {
                self.save(sequence, tokens);
            }
        }
    }

    /// The token counts at which a prompt leaves transient snapshots. Each is twice the one before,
    /// so a later prompt that leaves this one anywhere still hits for half of what they share.
    fn waypoints(&self, sequence: &Sequence) -> impl Iterator<Item = usize> + use<> {
        let first = FIRST_WAYPOINT.next_multiple_of(self.limits.block_size);
        let prompt = sequence.prompt_length;
        successors(Some(first), |tokens| Some(2 * tokens)).take_while(move |&it| it < prompt)
    }

    /// Whether a running sequence has still to compute its first `tokens` tokens, and will then
    /// leave that prefix in the cache of every pool.
    pub fn will_offer(&self, sequence: &Sequence, tokens: usize) -> bool {
        sequence.computed < tokens
            && (!self.limits.has_state() || self.likely_prefixes(sequence).contains(&tokens))
    }

    /// The token counts at which a sequence leaves a lasting snapshot or window: where it left a
    /// cached prefix (for a shared system prompt), before the generation prompt (for the next turn of
    /// a chat), and at the prompt's last whole block (for the same prompt again).
    pub fn likely_prefixes(&self, sequence: &Sequence) -> [usize; 3] {
        let (size, prompt) = (self.limits.block_size, sequence.prompt_length);
        let turn = prompt.saturating_sub(GENERATION_PROMPT + self.limits.lookahead.hashed) / size;
        [sequence.divergence_block, turn, (prompt - 1) / size].map(|blocks| blocks * size)
    }

    /// The tables of a chunk that begins at `start`, and that is the last to have been planned.
    pub fn tables(sequence: &Sequence, start: usize) -> BlockTables {
        let BlockTables { full, window, state, state_writes } = &sequence.tables;
        let (earlier, own) =
            state_writes.split_at(state_writes.partition_point(|save| save.tokens <= start));
        let state = earlier.last().map(|save| save.slot).or(*state);
        BlockTables {
            full: full.clone(),
            window: window.clone(),
            state,
            state_writes: own.to_vec(),
        }
    }

    /// Marks a sequence's first `accepted` tokens as computed or, in a recurrent model, as many as the
    /// last state saved by then covers. Complete blocks enter the prefix cache, and window blocks
    /// and states that it will not read again are released.
    pub fn commit(&mut self, sequence: &mut Sequence, accepted: usize) {
        if !self.limits.has_state() {
            sequence.computed = accepted;
        }
        while sequence.tables.state_writes.first().is_some_and(|save| save.tokens <= accepted) {
            let save = sequence.tables.state_writes.remove(0);
            self.pools.state.release(sequence.tables.state.replace(save.slot).as_slice());
            sequence.computed = save.tokens;
            self.publish_snapshot(sequence, save);
        }
        let whole = (sequence.computed / self.limits.block_size).min(sequence.hashes.len());
        for index in sequence.published..whole {
            let hash = sequence.hashes[index];
            self.pools.full.publish(sequence.tables.full[index], hash, Retention::Lasting);
            if self.limits.window.is_some() && index >= sequence.window_start {
                let reads = |end| {
                    (self.limits.window_start(end)..end / self.limits.block_size).contains(&index)
                };
                let retention = retention(self.likely_prefixes(sequence).into_iter().any(reads));
                self.pools.window.publish(sequence.tables.window[index], hash, retention);
            }
            sequence.published += 1;
        }
        let start = self.limits.window_start(sequence.computed);
        self.pools.window.release(&sequence.tables.window[sequence.window_start..start]);
        sequence.window_start = start;
    }

    fn publish_snapshot(
        &mut self,
        sequence: &mut Sequence,
        StateWrite { tokens, slot }: StateWrite,
    ) {
        let Limits { block_size, prefix_cache, .. } = self.limits;
        if !prefix_cache || !tokens.is_multiple_of(block_size) {
            return;
        }
        let (hash, is_lasting) = (
            sequence.hashes[tokens / block_size - 1],
            self.likely_prefixes(sequence).contains(&tokens),
        );
        let is_waypoint = self.waypoints(sequence).any(|waypoint| waypoint == tokens);
        let pool = &mut self.pools.state;
        pool.publish(slot, hash, retention(is_lasting));
        if !(is_lasting || is_waypoint)
            && pool.find(&hash) == Some(slot)
            && let Some(earlier) = sequence.latest_snapshot.replace(hash)
        {
            pool.uncache_hash(&earlier);
        }
    }

    /// Lets go of the states that steps in flight were to save.
    pub fn release_state_writes(&mut self, sequence: &mut Sequence) {
        sequence
            .tables
            .state_writes
            .drain(..)
            .for_each(|save| self.pools.state.release(&[save.slot]));
    }

    /// The copies that put a sequence's computed tokens in swap space, if there is room in it.
    pub fn swap_out(&mut self, sequence: &mut Sequence) -> Option<Vec<BlockCopy>> {
        let (blocks, written) =
            (sequence.blocks(), sequence.computed.div_ceil(self.limits.block_size));
        let window = &blocks.window[..blocks.window.len().min(written - sequence.window_start)];
        let blocks = ByPool { full: &blocks.full[..written], window, ..blocks };
        let fits = |pool: CachePool| blocks[pool].len() <= self.swap[pool].available();
        if written == 0 || sequence.is_loading() || !CachePool::ALL.into_iter().all(fits) {
            return None;
        }
        let stored = ByPool::from_fn(|pool| self.swap[pool].take(blocks[pool].len()));
        let copies = CachePool::ALL.into_iter().flat_map(|pool| {
            blocks[pool].iter().zip(&stored[pool]).map(move |(&from, &to)| BlockCopy {
                pool,
                from,
                to,
            })
        });
        let copies = copies.collect();
        sequence.swap_blocks = stored;
        Some(copies)
    }

    pub fn release_swap(&mut self, sequence: &mut Sequence) {
        let stored = take(&mut sequence.swap_blocks);
        CachePool::ALL.into_iter().for_each(|pool| self.swap[pool].release(&stored[pool]));
    }

    /// Lets go of all that a sequence holds in the cache. Its last window is what a follow-up reads.
    pub fn release(&mut self, sequence: &mut Sequence) {
        let last = sequence.hashes.iter().take(sequence.published);
        let first = self.limits.window_start(sequence.published * self.limits.block_size);
        for hash in last.skip(first).filter(|_| self.limits.window.is_some()) {
            self.pools.window.find(hash).inspect(|&block| self.pools.window.keep(block));
        }
        self.release_state_writes(sequence);
        CachePool::ALL
            .into_iter()
            .for_each(|pool| self.pools[pool].release(sequence.blocks()[pool]));
        (sequence.tables, sequence.window_start) = Default::default();
        sequence.latest_snapshot = None;
        sequence.stored.missing.clear();
    }

    /// Takes all that a sequence may have spoilt out of the prefix cache.
    pub fn uncache(&mut self, sequence: &Sequence) {
        sequence.tables.full.iter().for_each(|&block| self.pools.full.uncache(block));
        for hash in &sequence.hashes {
            self.pools.window.uncache_hash(hash);
            self.pools.state.uncache_hash(hash);
        }
    }
}

fn retention(is_lasting: bool) -> Retention {
    if is_lasting { Retention::Lasting } else { Retention::Transient }
}
