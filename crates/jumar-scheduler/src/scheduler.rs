//! The sequences, and a step from its planning to its return.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, Range};
use std::time::Duration;

use jumar_graph::{BlockCopy, BlockTables, ByPool, TokenId};

use crate::cache::CacheManager;
use crate::chunks::{Budget, add_draft};
use crate::policy::Stage;
use crate::{Limits, Load, Policy, Prompt, Sequence, TenantId};

/// Names a sequence. Older ones have lower numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(crate) u64);

/// One step's work.
#[derive(Debug, Default)]
pub struct Batch {
    /// At most one for each sequence.
    pub chunks: Vec<Chunk>,
    /// Sequences that lost their blocks. Unless they were swapped out, they are computed again.
    pub preempted: Vec<SequenceId>,
    /// The preempted sequences that were swapped out.
    pub swapped_out: Vec<SequenceId>,
    /// Sequences that were swapped back in.
    pub swapped_in: Vec<SequenceId>,
    /// Blocks to copy before anything is computed. Their order does not matter.
    pub copies: Vec<BlockCopy>,
    /// Sequences that have started, and sit out every step until their blocks have been loaded.
    pub loads: Vec<Load>,
    /// When the queue delay ends, if that is what holds the queue back.
    pub held_until: Option<Duration>,
}

/// Tokens of one sequence to compute.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The sequence that it belongs to.
    pub id: SequenceId,
    /// The positions to compute. They may go past the known tokens, into the draft or a
    /// promised token.
    pub positions: Range<usize>,
    /// Whether it follows a chunk that is still in flight. It must be skipped if that one fails, or
    /// does not choose the token that it promised.
    pub is_chained: bool,
    /// Where its sequence's past is, and which states it must save.
    pub tables: BlockTables,
}

/// Plans each step: which sequences run, how many tokens each computes, and which are preempted.
///
/// The running sequence that ranks first is never preempted to let another grow. No waiting sequence
/// starts in a group for which a higher-ranked one of its tenant is waiting, or takes the room that a
/// tenant with a smaller share is waiting for. So nobody starves.
///
/// Tenants share the places and the blocks evenly, and the requests of one tenant share its places.
/// Either may take them all while it is alone, but gives some up as soon as one that holds less
/// finds no room.
pub struct Scheduler {
    pub(crate) limits: Limits,
    pub(crate) policy: Policy,
    /// One for each group.
    pub(crate) caches: Vec<CacheManager>,
    pub(crate) sequences: BTreeMap<SequenceId, Sequence>,
    pub(crate) running: BTreeSet<SequenceId>,
    pub(crate) waiting: BTreeSet<SequenceId>,
    /// Counts arrivals and starts. A sequence's id is its value on arrival.
    pub(crate) clock: u64,
    /// When a sequence of each tenant last started, for as long as anybody waits.
    pub(crate) last_started: BTreeMap<TenantId, u64>,
    requests: u64,
    /// The cost of the places left empty since a sequence last started; see
    /// [`StageWeights`](crate::StageWeights).
    pub(crate) waste: u64,
    /// The tenant whose prompts came first in the last step that read any.
    pub(crate) last_leader: TenantId,
    /// See [`set_stages`](Self::set_stages).
    pub(crate) stages: usize,
}

impl Index<SequenceId> for Scheduler {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.sequences[&id]
    }
}

impl Scheduler {
    /// A scheduler with no sequences and an empty cache.
    pub fn new(limits: Limits, policy: Policy) -> Self {
        Self {
            limits,
            policy,
            caches: (0..limits.groups).map(|group| CacheManager::new(limits, group)).collect(),
            sequences: BTreeMap::new(),
            running: BTreeSet::new(),
            waiting: BTreeSet::new(),
            clock: 0,
            last_started: BTreeMap::new(),
            requests: 0,
            waste: 0,
            last_leader: TenantId::default(),
            stages: 1,
        }
    }

    /// Plans for so many steps that run at once, each in another stage of a pipeline. They share the
    /// decodes evenly. A step then begins before the one ahead of it is known to have gone well, so a
    /// sequence is in several only with tokens that are known, and only if it has no recurrent state.
    pub fn set_stages(&mut self, stages: usize) {
        self.stages = stages;
    }

    /// What it has to work with.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The sequences that hold blocks, oldest first.
    pub fn running(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.running.iter().copied()
    }

    /// The running sequences, in the order that their prompts are prefilled.
    pub fn prefill_order(&self) -> Vec<SequenceId> {
        self.ranked(Stage::Prefill, self.running().collect())
    }

    /// How many blocks the running sequences hold in each pool.
    pub fn used_blocks(&self) -> ByPool<usize> {
        self.caches.iter().fold(ByPool::default(), |sum, cache| sum + cache.used_blocks())
    }

    /// The sequences that wait in swap space.
    pub fn swapped(&self) -> impl Iterator<Item = SequenceId> {
        let any = self.used_swap_blocks().full > 0;
        let waiting = self.waiting.iter().copied().take_while(move |_| any);
        waiting.filter(|&id| self[id].is_swapped())
    }

    /// How many blocks of swap space are in use in each pool.
    pub fn used_swap_blocks(&self) -> ByPool<usize> {
        self.caches.iter().fold(ByPool::default(), |sum, cache| sum + cache.used_swap_blocks())
    }

    /// Puts a sequence at the back of the queue.
    pub fn add(&mut self, prompt: Prompt, arrived: Duration) -> SequenceId {
        let id = SequenceId(self.clock);
        self.clock += 1;
        self.requests += u64::from(!prompt.sibling);
        self.sequences.insert(id, Sequence::new(prompt, arrived, self.requests));
        self.waiting.insert(id);
        id
    }

    /// Plans a step. `ready(id, position)` gives the first position, from that one on, whose
    /// input is not yet at hand: a picture that the tower has still to encode.
    ///
    /// Steps must run in the order that they were planned. Nobody is preempted while a chunk of
    /// theirs is in flight: the batch is left without chunks, until that step has returned.
    pub fn schedule(&mut self, now: Duration, ready: impl Fn(SequenceId, usize) -> usize) -> Batch {
        let (mut batch, mut budget) = (Batch::default(), Budget::new(&self.limits));
        let Ok(holdings) = self.rebalance(&ready, &mut batch) else { return batch };
        let Ok(running) = self.grow(&mut batch) else { return batch };
        let (decodes, prefills): (Vec<_>, Vec<_>) =
            running.into_iter().partition(|&id| self[id].gap() == 1);

        // Decodes first: they are cheap, and somebody is watching each one.
        let share = decodes.len().div_ceil(self.stages);
        let chunks = decodes.iter().filter_map(|&id| self.next_chunk(id, &ready, &mut budget));
        batch.chunks.extend(chunks.take(share));
        budget.limit(self.tokens_beside_decodes());

        // Each group reads prompts with an even share of the step, and then with what others leave.
        let (first, even) = (batch.chunks.len(), budget.divided());
        self.read_prompts((prefills, holdings), now, &ready, even, &mut batch);
        self.lengthen(&mut batch.chunks[first..], &ready, &mut budget);
        for chunk in &mut batch.chunks {
            let sequence = self.sequences.get_mut(&chunk.id).expect("it is running");
            self.caches[sequence.group].save_snapshots(sequence, &chunk.positions);
            add_draft(&mut self.caches[sequence.group], sequence, chunk, &mut budget);
            self.caches[sequence.group].fill_lookahead(sequence, chunk.positions.end);
            chunk.tables = CacheManager::tables(sequence, chunk.positions.start);
            sequence.promised += usize::from(chunk.positions.end >= sequence.length());
            sequence.scheduled = chunk.positions.end;
        }
        batch
    }

    /// The most tokens that one group's prompts may have in the next step.
    pub fn prompt_tokens(&self) -> usize {
        self.limits.max_tokens.min(self.tokens_beside_decodes())
    }

    fn tokens_beside_decodes(&self) -> usize {
        let decoding = self.running().any(|id| self[id].gap() == 1);
        if decoding { self.limits.max_tokens_beside_decodes } else { usize::MAX }
    }

    /// Records that a chunk has been computed, and the tokens that were then `chosen`: one after
    /// the known tokens, and one more for each accepted token of the draft.
    ///
    /// If the chunk should have sampled a token and did not (its grammar mask was late), its last
    /// position is computed again. A recurrent model goes back to its last saved state instead.
    ///
    /// It is not called for a chunk that was skipped.
    pub fn advance(&mut self, chunk: &Chunk, chosen: &[TokenId]) {
        let Some(sequence) = self.sequences.get_mut(&chunk.id) else { return };
        let (known, end) = (sequence.tokens().len(), chunk.positions.end);
        sequence.prompt.tokens.extend(chosen);
        sequence.draft.clear();
        if self.limits.prefix_cache {
            sequence.extend_hashes(&self.limits);
        }
        self.caches[sequence.group].commit(sequence, end.min(known + chosen.len() - 1));
        if sequence.computed < end {
            self.caches[sequence.group].release_state_writes(sequence);
            sequence.restart_at(sequence.computed);
        } else if end >= known {
            sequence.promised -= 1;
        }
    }

    /// Records that a batch's copies could not be made. The sequences that they were for leave the
    /// batch, and will be computed again.
    pub fn abort_swaps(&mut self, batch: &mut Batch) {
        batch.copies.clear();
        batch.chunks.retain(|chunk| !batch.swapped_in.contains(&chunk.id));
        for id in batch.swapped_out.drain(..).chain(batch.swapped_in.drain(..)) {
            let sequence = self.sequences.get_mut(&id).expect("it has not ended");
            self.caches[sequence.group].release_swap(sequence);
            sequence.restart_at(0);
            self.requeue(id);
        }
    }

    /// Sets the draft tokens that follow those known, so that one step may compute them too. None of
    /// its chunks may be in flight.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<TokenId>) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.draft = draft;
        }
    }

    /// A paused sequence keeps its place and its blocks, and sits out every step.
    pub fn set_paused(&mut self, id: SequenceId, is_paused: bool) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.is_paused = is_paused;
        }
    }

    /// Ends a sequence. Its full blocks stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        if let Some(mut sequence) = self.sequences.remove(&id) {
            self.caches[sequence.group].release(&mut sequence);
            self.caches[sequence.group].release_swap(&mut sequence);
        }
    }

    /// Ends a sequence that went wrong. No later one will be given its blocks.
    pub fn discard(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get(&id) {
            self.caches[sequence.group].uncache(sequence);
        }
        self.remove(id);
    }

    /// Best first. Within a level, work that has begun goes first, and then the oldest.
    pub(crate) fn ranked(&self, stage: Stage, mut ids: Vec<SequenceId>) -> Vec<SequenceId> {
        ids.sort_by_cached_key(|&id| (self.level(stage, id), !self.running.contains(&id), id));
        ids
    }

    pub(crate) fn level(&self, stage: Stage, id: SequenceId) -> u64 {
        self.policy.level(stage, &self[id], self.requests - self[id].request)
    }

    /// Takes away a sequence's blocks, and has it wait.
    pub(crate) fn requeue(&mut self, id: SequenceId) {
        let sequence = self.sequences.get_mut(&id).expect("it has not ended");
        self.caches[sequence.group].release(sequence);
        self.running.remove(&id);
        self.waiting.insert(id);
    }
}
