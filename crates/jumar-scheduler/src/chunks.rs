//! How many tokens of a step each running sequence gets.

use jumar_graph::BlockTables;

use crate::cache::CacheManager;
use crate::{Chunk, Limits, Scheduler, Sequence, SequenceId};

/// The tokens that are left in a step, in all and for each group.
pub(crate) struct Budget {
    step: usize,
    groups: Vec<usize>,
}

impl Budget {
    pub fn new(limits: &Limits) -> Self {
        Self { step: limits.max_step_tokens, groups: vec![limits.max_tokens; limits.groups] }
    }

    pub fn of(&self, group: usize) -> usize {
        self.step.min(self.groups[group])
    }

    pub fn is_spent(&self) -> bool {
        (0..self.groups.len()).all(|group| self.of(group) == 0)
    }

    /// Leaves no more than so many `tokens` in all.
    pub fn limit(&mut self, tokens: usize) {
        self.step = self.step.min(tokens);
    }

    /// The same, with no more for a group than an even share.
    pub fn divided(&self) -> Self {
        let share = self.step.div_ceil(self.groups.len());
        Self { step: self.step, groups: self.groups.iter().map(|&own| own.min(share)).collect() }
    }

    /// Leaves nothing for a `group`.
    pub fn close(&mut self, group: usize) {
        self.groups[group] = 0;
    }

    fn spend(&mut self, group: usize, tokens: usize) {
        self.step -= tokens;
        self.groups[group] -= tokens;
    }
}

impl Scheduler {
    /// A running sequence's next chunk, as far as `budget` goes. `None` if it has no token to compute,
    /// or no slot to save the state in.
    pub(crate) fn next_chunk(
        &mut self,
        id: SequenceId,
        ready: impl Fn(SequenceId, usize) -> usize,
        budget: &mut Budget,
    ) -> Option<Chunk> {
        let sequence = Some(&self[id]).filter(|it| !it.is_paused && !it.is_loading())?;
        let (start, is_chained) = (sequence.scheduled, sequence.is_in_flight());
        if is_chained && self.stages > 1 && (sequence.promised > 0 || self.limits.has_state()) {
            return None;
        }
        let positions = start..self.furthest(id, ready).min(start + budget.of(sequence.group));
        let sequence = self.sequences.get_mut(&id)?;
        if positions.is_empty() || !self.caches[sequence.group].save(sequence, positions.end) {
            return None;
        }
        budget.spend(sequence.group, positions.len());
        Some(Chunk { id, positions, is_chained, tables: BlockTables::default() })
    }

    /// Charges the `chunks` of prompts to `budget`, and shares what is left among those that could be
    /// longer. A step waits for its busiest group, so they get equal parts.
    pub(crate) fn lengthen(
        &mut self,
        chunks: &mut [Chunk],
        ready: impl Fn(SequenceId, usize) -> usize,
        budget: &mut Budget,
    ) {
        chunks.iter().for_each(|it| budget.spend(self[it.id].group, it.positions.len()));
        let wanted = |chunk: &Chunk| {
            let more = self.furthest(chunk.id, &ready) - chunk.positions.end;
            more.min(budget.of(self[chunk.id].group))
        };
        let mut short = Vec::from_iter(chunks.iter_mut().map(|chunk| (wanted(chunk), chunk)));
        short.retain(|&(wanted, _)| wanted > 0);
        short.sort_by_key(|&(wanted, _)| wanted);
        for (takers, (wanted, chunk)) in (1..=short.len()).rev().zip(short) {
            let sequence = self.sequences.get_mut(&chunk.id).expect("it is running");
            let more = wanted.min(budget.step / takers).min(budget.of(sequence.group));
            budget.spend(sequence.group, more);
            chunk.positions.end += more;
            if let Some(at_the_end) = sequence.tables.state_writes.last_mut() {
                at_the_end.tokens += more;
            }
        }
    }

    /// Where a sequence's unscheduled tokens end, as far as they have their inputs and KV blocks.
    fn furthest(&self, id: SequenceId, ready: impl Fn(SequenceId, usize) -> usize) -> usize {
        let (sequence, start) = (&self[id], self[id].scheduled);
        let end = (start + sequence.gap()).min(self.caches[sequence.group].capacity(sequence));
        ready(id, start).min(end)
    }
}

/// Appends a sequence's draft tokens to its chunk, as far as spare budget, blocks and state slots
/// allow. The state is saved after each draft token, as any of them may be the last one accepted.
pub(crate) fn add_draft(
    cache: &mut CacheManager,
    sequence: &mut Sequence,
    chunk: &mut Chunk,
    budget: &mut Budget,
) {
    let end = &mut chunk.positions.end;
    if *end == sequence.tokens().len() {
        let wanted = *end + sequence.draft.len().min(budget.of(sequence.group));
        cache.fill(sequence, wanted);
        while *end < wanted.min(cache.capacity(sequence)) && cache.save(sequence, *end + 1) {
            *end += 1;
            budget.spend(sequence.group, 1);
        }
    }
}
