//! Latent attention, and the indexer that makes it sparse.
//!
//! Every row attends as a decode. One that has more keys than the indexer chooses gets those copied
//! to pages of its own, and attends to them there. Only the 910B has the kernel for that.

use std::ops::Range;

use jumar_graph::{CachePool, Indexer, SequenceRows};

use super::paging::{Bounds, Call};
use super::run::{Ran, Run};
use crate::device::{Attention, Operation, Operator, Region, Strided, Tensor, Type, part_bytes};
use crate::lower::CHOSEN_PAGE;
use crate::weights::Vector;

pub const GATHER: Operation = Operation::Gather { axis: 0 };
/// The most rows that choose their keys, or attend to them, at once.
pub const MOST_ROWS: usize = 32;
/// Fewer choose at once if their scores would be more numbers than this.
pub const MOST_SCORES: usize = 32 << 20;
/// Each position ranks so much lower than the one before, so that the earlier wins a tie. Ties are
/// common only at zero, where no head's score is positive.
const TIE_BREAK: f32 = 1e-30;

/// The scratch memory of attention over `chosen` entries of a `size`, both as they are padded.
pub fn attention_bytes(chosen: usize, size: usize, bounds: Bounds) -> usize {
    let keys = bounds.rows.min(MOST_ROWS) * chosen;
    part_bytes(2 * keys * size) + 2 * part_bytes(4 * keys / CHOSEN_PAGE)
}

/// The scratch memory of an indexer whose keys are padded to `size`.
pub fn indexer_bytes(Indexer { heads, keys, .. }: Indexer, size: usize, bounds: Bounds) -> usize {
    let (context, rows) =
        (bounds.context.next_multiple_of(CHOSEN_PAGE), bounds.rows.min(MOST_ROWS));
    let scores = (rows * heads * context).min(MOST_SCORES.max(heads * context));
    let for_sequence = context * (4 + 4 + 6 * size);
    let each_row =
        4 * (heads * (size + 1) + rows + CHOSEN_PAGE) + 12 * keys.next_multiple_of(CHOSEN_PAGE);
    for_sequence + 4 * (scores + 2 * scores / heads) + rows * each_row + 12 * 2 * part_bytes(0)
}

/// The rows of a sequence, counted from its first in the step, that have more than so many `keys`.
pub fn sparse_rows(sequence: &SequenceRows, keys: usize) -> Range<usize> {
    let Range { start, end } = sequence.positions;
    keys.clamp(start, end) - start..end - start
}

/// A sequence's entries in one store, up to a whole page.
#[derive(Clone, Copy)]
pub struct Entries {
    /// Where each is in the cache.
    pub slots: Tensor<'static>,
    /// In f32, as a batch of one.
    pub values: Tensor<'static>,
    /// What breaks ties between them.
    pub order: Tensor<'static>,
}

impl Run<'_> {
    /// `chosen` is an indexer's result, if the reach has one.
    pub fn latent_attention(
        &mut self,
        [store, reach]: [usize; 2],
        attention: Attention,
        [q, k, out]: [Tensor; 3],
        chosen: Option<Tensor>,
    ) -> Ran {
        self.write_cache(&[store], reach, &[k])?;
        let chosen = chosen.zip(self.routine.reaches[reach].0.chosen);
        if self.backend.chip.family.is_nz() {
            return self.latent_products(store, attention, [q, out], chosen);
        }
        let (cache, size) = (self.store(store), k.dim(1));
        let [q, out] = [q, out]
            .map(|it| it.shaped(&[it.dim(0), attention.heads, it.dim(1) / attention.heads]));
        let operation = Operation::LatentDecode { attention, rank: out.dim(2) };
        for call in &self.pagings[&reach].calls {
            let [q, out] = [q, out].map(|it| it.rows(call.rows.clone()));
            self.stream.launch(
                operation,
                &[q, cache, call.table, call.lengths.tensor()],
                &[out],
            )?;
        }

        // So far, a row with too many keys has seen only the first of them.
        let Some((chosen, keys)) = chosen else { return Ok(()) };
        let (entries, pages) =
            (cache.shaped(&[cache.dim(0) * cache.dim(1), size]), chosen.dim(1) / CHOSEN_PAGE);
        for group in self.sparse_groups(keys) {
            let (count, mut space) = (group.len(), self.scratch);
            let [q, chosen, out] = [q, chosen, out].map(|it| it.rows(group.clone()));
            let own = space.take(Type::Half(k.half()), &[count, chosen.dim(1), size]);
            self.stream.launch(GATHER, &[entries, chosen], &[own])?;
            let own = own.shaped(&[count * pages, CHOSEN_PAGE, 1, size]);
            let table = self.numbers(0..count * pages, &mut space)?.shaped(&[count, pages]);
            let (lengths, on_host) =
                (self.numbers(group.map(|_| keys), &mut space)?, vec![keys as i32; count]);
            self.stream.launch(operation, &[q, own, table, lengths.with_host(&on_host)], &[out])?;
        }
        Ok(())
    }

    /// Attends over int8 latents, which have been written already.
    pub fn int8_latents(
        &mut self,
        (stores, reach): ([usize; 2], usize),
        (attention, scales): (Attention, &[Vector; 2]),
        queries_and_out: [Tensor; 3],
    ) -> Ran {
        let ([latents, keys], heads) = (stores.map(|it| self.store(it)), attention.heads);
        let [of_scores, of_results] = scales.each_ref().map(|it| it.within(self.weights.memory));
        for Call { rows, table, lengths, .. } in &self.pagings[&reach].calls {
            let [q, q_rope, out] = queries_and_out
                .map(|it| it.rows(rows.clone()).shaped(&[rows.len(), heads, it.dim(1) / heads]));
            let inputs =
                [q, q_rope, latents, keys, *table, lengths.tensor(), of_scores, of_results];
            self.stream.launch(Operation::Int8LatentDecode(attention), &inputs, &[out])?;
        }
        Ok(())
    }

    /// The step's rows that have more than so many `keys`, in runs that attend at once.
    pub fn sparse_groups(&self, keys: usize) -> Vec<Range<usize>> {
        let sequences = self.sequences();
        let sparse = sequences
            .iter()
            .flat_map(|(first, it)| sparse_rows(it, keys).map(move |row| first + row));
        let sparse: Vec<_> = sparse.collect();
        let groups = sparse.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(MOST_ROWS));
        groups.map(|group| group[0]..group[0] + group.len()).collect()
    }

    /// Gathers the entries that a `sequence` has before position `end`. The last fills its page.
    pub fn entries(
        &mut self,
        store: usize,
        (sequence, end): (&SequenceRows, usize),
        space: &mut Region,
    ) -> Ran<Entries> {
        let (pages, blocks) = (self.cache, sequence.tables.blocks(CachePool::Full));
        let (cache, context) = (self.store(store), end.next_multiple_of(CHOSEN_PAGE));
        let slots =
            self.numbers((0..context).map(|at| pages.slot_of(blocks, at.min(end - 1))), space)?;
        let size = cache.dim(3);
        let stored = space.take(Type::Half(cache.half()), &[context, size]);
        let (values, order) =
            (space.take(Type::F32, &[1, context, size]), space.take(Type::F32, &[context]));
        let all = cache.shaped(&[cache.dim(0) * cache.dim(1), size]);
        self.stream.launch(GATHER, &[all, slots], &[stored])?;
        self.copy(stored, values)?;
        self.upload(&(0..context).map(|at| at as f32 * -TIE_BREAK).collect::<Vec<_>>(), order)?;
        Ok(Entries { slots, values, order })
    }

    /// Writes the slots of the keys that rank highest, best first, for the rows that must choose.
    pub fn index(
        &mut self,
        [store, reach]: [usize; 2],
        indexer: Indexer,
        [q, k, weights, out]: [Tensor; 4],
    ) -> Ran {
        self.write_cache(&[store], reach, &[k])?;
        let size = k.dim(1);
        for (first, sequence) in self.sequences() {
            let (sparse, end) = (sparse_rows(sequence, indexer.keys), sequence.positions.end);
            if sparse.is_empty() {
                continue;
            }
            let mut space = self.scratch;
            let Entries { slots, values: keys, order } =
                self.entries(store, (sequence, end), &mut space)?;
            let most = (MOST_SCORES / (indexer.heads * keys.dim(1))).clamp(1, MOST_ROWS);
            for start in sparse.clone().step_by(most) {
                let rows = first + start..first + sparse.end.min(start + most);
                let [q, weights, out] = [q, weights, out].map(|it| it.rows(rows.clone()));
                // The keys beyond these rows' page are left out.
                let position = sequence.positions.start + start;
                let (seen, mut space) =
                    ((position + rows.len()).next_multiple_of(CHOSEN_PAGE), space);
                let ranks = self.rank_keys(
                    indexer.heads,
                    [q, keys.shaped(&[1, seen, size]), weights],
                    &mut space,
                )?;
                let positions = position..position + rows.len();
                let terms = self.hide_later_keys(positions, order.rows(0..seen), &mut space)?;
                self.add(ranks, terms)?;
                let [values, indices] =
                    [Type::F32, Type::I64].map(|ty| space.take(ty, &[out.dim(0), out.dim(1)]));
                self.stream.launch_operator(Operator::Topk { x: ranks, values, indices })?;
                self.stream.launch(GATHER, &[slots, indices], &[out])?;
            }
        }
        Ok(())
    }

    /// The rank of each of the `keys` for each row.
    fn rank_keys(
        &mut self,
        heads: usize,
        [q, keys, weights]: [Tensor; 3],
        space: &mut Region,
    ) -> Ran<Tensor<'static>> {
        let (rows, context, size) = (q.dim(0), keys.dim(1), keys.dim(2));
        let [queries, factors, scores, ranks] = [
            [1, rows * heads, size],
            [rows, 1, heads],
            [1, rows * heads, context],
            [rows, 1, context],
        ]
        .map(|shape| space.take(Type::F32, &shape));
        self.copy(q.shaped(&[rows * heads, size]), queries)?;
        self.copy(Strided::from(weights).narrow(1, 0..heads).split(1, &[1, heads]), factors)?;
        self.matmul(queries, Strided::from(keys).transposed(), scores)?;
        self.stream.launch(Operation::Relu, &[scores], &[scores])?;
        self.matmul(factors, scores.shaped(&[rows, heads, context]), ranks)?;
        Ok(ranks.shaped(&[rows, context]))
    }

    /// What to add to the scores of rows at these `positions`: their keys' `order`, or for a later
    /// key, enough to sink it.
    pub fn hide_later_keys(
        &mut self,
        positions: Range<usize>,
        order: Tensor,
        space: &mut Region,
    ) -> Ran<Tensor<'static>> {
        let (position, rows, context) = (positions.start, positions.len(), order.dim(0));
        let (terms, near) = (space.take(Type::F32, &[rows, context]), position..context);
        let term = |row: usize, at: usize| {
            if at > position + row { f32::MIN / 2.0 } else { at as f32 * -TIE_BREAK }
        };
        let edge: Vec<_> =
            (0..rows).flat_map(|row| near.clone().map(move |at| term(row, at))).collect();
        let on_device = space.take(Type::F32, &[rows, near.len()]);
        self.upload(&edge, on_device)?;
        self.copy(order, terms)?;
        self.copy(on_device, Strided::from(terms).narrow(1, near))?;
        Ok(terms)
    }
}
