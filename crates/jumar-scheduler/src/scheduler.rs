//! Who runs, who waits, and who gives up blocks when there are too few.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, Range};

use crate::blocks::BlockPool;
use crate::{Prompt, Sequence};

/// Names a sequence. Older ones have lower numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// What the scheduler has to work with.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in a block.
    pub block_size: usize,
    /// Blocks in the cache. They must be enough for the longest sequence on its own.
    pub blocks: u32,
    /// Sequences that run at once.
    pub max_sequences: usize,
    /// Tokens in a step.
    pub max_tokens: usize,
    /// Whether sequences share the blocks of equal prefixes.
    pub prefix_cache: bool,
}

/// One step's work.
#[derive(Debug, Default)]
pub struct Batch {
    /// At most one for each sequence.
    pub chunks: Vec<Chunk>,
    /// Sequences that lost their blocks, and wait to be computed again.
    pub preempted: Vec<SequenceId>,
}

/// Tokens of one sequence to compute.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Whose.
    pub id: SequenceId,
    /// Which. It may run on past the known tokens, into the draft.
    pub positions: Range<usize>,
}

/// First come, first served. The oldest sequence is never preempted, so it always finishes, and
/// every other becomes the oldest in its turn.
pub struct Scheduler {
    limits: Limits,
    pool: BlockPool,
    sequences: BTreeMap<SequenceId, Sequence>,
    running: BTreeSet<SequenceId>,
    waiting: BTreeSet<SequenceId>,
    next_id: u64,
}

enum Admission {
    Admitted,
    /// It would only wait for what others are doing, so those behind it may go first.
    Deferred,
    NoRoom,
}

impl Index<SequenceId> for Scheduler {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.sequences[&id]
    }
}

impl Scheduler {
    /// A scheduler with no sequences and an empty cache.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            pool: BlockPool::new(limits.blocks),
            sequences: BTreeMap::new(),
            running: BTreeSet::new(),
            waiting: BTreeSet::new(),
            next_id: 0,
        }
    }

    /// The sequences that hold blocks, oldest first.
    pub fn running(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.running.iter().copied()
    }

    /// How many blocks they hold between them.
    pub fn used_blocks(&self) -> usize {
        self.limits.blocks as usize - self.pool.available()
    }

    /// Puts a sequence at the back of the queue.
    pub fn add(&mut self, prompt: Prompt) -> SequenceId {
        let id = SequenceId(self.next_id);
        self.next_id += 1;
        self.sequences.insert(id, Sequence::new(prompt));
        self.waiting.insert(id);
        id
    }

    /// Plans a step. `ready(id, position)` gives the first position, from that one on, whose
    /// input is not yet at hand: a picture that the tower has still to encode.
    pub fn schedule(&mut self, ready: impl Fn(SequenceId, usize) -> usize) -> Batch {
        let mut batch = Batch { preempted: self.grow(), ..Batch::default() };
        let mut budget = self.limits.max_tokens;
        let mut spend = |id, sequence: &Sequence, budget: &mut usize| {
            let start = sequence.computed;
            let end = ready(id, start).min(start + sequence.gap().min(*budget));
            if start < end {
                *budget -= end - start;
                batch.chunks.push(Chunk { id, positions: start..end });
            }
        };

        // Decodes first: they are cheap, and somebody is watching each one.
        for decodes in [true, false] {
            for &id in self.running.iter().filter(|&&id| (self[id].gap() == 1) == decodes) {
                spend(id, &self[id], &mut budget);
            }
        }
        let mut next = self.waiting.first().copied().filter(|_| batch.preempted.is_empty());
        while let Some(id) = next
            && budget > 0
            && self.running.len() < self.limits.max_sequences
        {
            match self.admit(id, &ready) {
                Admission::Admitted => spend(id, &self[id], &mut budget),
                Admission::Deferred => {}
                Admission::NoRoom => break,
            }
            next = self.waiting.range(SequenceId(id.0 + 1)..).next().copied();
        }
        // Guesses get only what is left, of tokens and of blocks.
        for chunk in &mut batch.chunks {
            let sequence = &self.sequences[&chunk.id];
            if chunk.positions.end == sequence.tokens().len() {
                let wanted = chunk.positions.end + sequence.draft.len().min(budget);
                let end = self.fill(chunk.id, wanted);
                budget -= end - chunk.positions.end;
                chunk.positions.end = end;
            }
        }
        batch
    }

    /// Records that a chunk has been computed, and the tokens that were then `chosen`: one after
    /// the known tokens, and one more for each token of the draft that proved right.
    pub fn advance(&mut self, chunk: &Chunk, chosen: &[u32]) {
        let Limits { block_size, prefix_cache, .. } = self.limits;
        let Some(sequence) = self.sequences.get_mut(&chunk.id) else { return };
        let sound = sequence.tokens().len() + chosen.len().saturating_sub(1);
        sequence.computed = chunk.positions.end.min(sound);
        sequence.prompt.tokens.extend(chosen);
        sequence.draft.clear();
        if prefix_cache {
            sequence.extend_hashes(block_size);
            for index in chunk.positions.start / block_size..sequence.computed / block_size {
                self.pool.publish(sequence.blocks[index], sequence.hashes[index]);
            }
        }
    }

    /// Guesses the tokens that follow those known, so that one step may compute them too.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<u32>) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.draft = draft;
        }
    }

    /// Ends a sequence. Its full blocks stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        if let Some(sequence) = self.sequences.remove(&id) {
            self.pool.release(&sequence.blocks);
        }
    }

    /// Ends a sequence that went wrong. No later one will be given its blocks.
    pub fn discard(&mut self, id: SequenceId) {
        for &block in self.sequences.get(&id).into_iter().flat_map(Sequence::blocks) {
            self.pool.forget(block);
        }
        self.remove(id);
    }

    /// Gives every running sequence room for its known tokens, preempting the newest as needed.
    fn grow(&mut self) -> Vec<SequenceId> {
        let mut preempted = Vec::new();
        for id in self.running.clone() {
            let known = self[id].tokens().len();
            while self.running.contains(&id) && self.fill(id, known) < known {
                let newest = self.running.pop_last().expect("this sequence is running");
                let sequence = self.sequences.get_mut(&newest).expect("it was running");
                self.pool.release(&std::mem::take(&mut sequence.blocks));
                sequence.computed = 0;
                self.waiting.insert(newest);
                preempted.push(newest);
            }
        }
        preempted
    }

    /// Takes blocks until `tokens` have a place. Returns how many of them do.
    fn fill(&mut self, id: SequenceId, tokens: usize) -> usize {
        let (blocks, size) = (
            &mut self.sequences.get_mut(&id).expect("it is running").blocks,
            self.limits.block_size,
        );
        while blocks.len() * size < tokens
            && let Some(block) = self.pool.take()
        {
            blocks.push(block);
        }
        tokens.min(blocks.len() * size)
    }

    /// Starts a sequence if all its known tokens fit, so that no prefill is abandoned halfway.
    fn admit(&mut self, id: SequenceId, ready: impl Fn(SequenceId, usize) -> usize) -> Admission {
        let Limits { block_size, prefix_cache, .. } = self.limits;
        let sequence = self.sequences.get_mut(&id).expect("it is waiting");
        if prefix_cache {
            sequence.extend_hashes(block_size);
        }
        let sequence = &self.sequences[&id];
        // The last token is always computed, for the sake of its logits.
        let whole = (sequence.tokens().len() - 1) / block_size;
        let wanted =
            &sequence.hashes[..if prefix_cache && sequence.prompt.reuse { whole } else { 0 }];
        let hits: Vec<u32> = wanted.iter().map_while(|hash| self.pool.find(hash)).collect();

        let on_its_way = |other: &Sequence| {
            other.computed < (hits.len() + 1) * block_size
                && other.hashes.get(hits.len()) == wanted.get(hits.len())
        };
        if hits.len() < wanted.len() && self.running().any(|other| on_its_way(&self[other])) {
            return Admission::Deferred;
        }
        // The tower serves one sequence at a time, so a queue for it must not take all the places.
        let stalls = |id, from| ready(id, from) < self[id].tokens().len();
        let stalled = || self.running().filter(|&id| stalls(id, self[id].computed)).count();
        let most_stalled = (self.limits.max_sequences / 2).clamp(1, 2);
        if stalls(id, hits.len() * block_size) && stalled() >= most_stalled {
            return Admission::Deferred;
        }
        // A spare block for each running sequence keeps the newcomer from being preempted at once.
        let shared = hits.iter().filter(|&&block| self.pool.is_held(block)).count();
        let needed = sequence.tokens().len().div_ceil(block_size) - shared + self.running.len();
        if needed > self.pool.available() {
            return Admission::NoRoom;
        }

        hits.iter().for_each(|&block| self.pool.share(block));
        let sequence = self.sequences.get_mut(&id).expect("it is waiting");
        sequence.computed = hits.len() * block_size;
        sequence.cached.get_or_insert(sequence.computed);
        sequence.blocks = hits;
        self.waiting.remove(&id);
        self.running.insert(id);
        self.fill(id, self[id].tokens().len());
        Admission::Admitted
    }
}
