//! Latent attention on the 310P and the first 910, whose attention kernels take no entry so wide.
//!
//! A sequence's entries are gathered from the cache, and its rows attend to them by two batched
//! products and a softmax. All heads share the entries, so a row's heads are rows of those products.

use jumar_graph::CachePool;

use super::latent::{Entries, GATHER, MOST_ROWS, MOST_SCORES, sparse_rows};
use super::paging::Bounds;
use super::run::{Ran, Run};
use crate::device::{Attention, Operator, Region, Strided, Tensor, Type, part_bytes};
use crate::lower::CHOSEN_PAGE;

/// The scratch memory for entries of a `size`, of which an indexer may have `chosen` some.
pub fn scratch_bytes(heads: usize, size: usize, chosen: Option<usize>, bounds: Bounds) -> usize {
    let (context, rows) =
        (bounds.context.next_multiple_of(CHOSEN_PAGE), bounds.rows.min(MOST_ROWS));
    let (entries, scores) = match chosen {
        Some(chosen) => (rows * chosen, rows * heads * chosen),
        None => (context, (rows * heads * context).min(MOST_SCORES.max(heads * context))),
    };
    let each_row = 4 * (2 * heads * size + rows + CHOSEN_PAGE);
    entries * (4 + 4 + 6 * size)
        + 4 * (2 * scores + scores / heads)
        + rows * each_row
        + 11 * 2 * part_bytes(0)
}

impl Run<'_> {
    /// Writes the step's `rows` to a store of entries, with a copy for each run of slots.
    pub fn copy_entries(&mut self, store: usize, rows: Tensor) -> Ran {
        let (cache, pages) = (self.store(store), self.cache);
        let cache = cache.shaped(&[cache.dim(0) * cache.dim(1), rows.dim(1)]);
        let slots = self.step.sequences.iter().flat_map(|it| {
            it.positions.clone().map(|at| pages.slot_of(it.tables.blocks(CachePool::Full), at))
        });
        let (slots, mut done) = (Vec::from_iter(slots), 0);
        for run in slots.chunk_by(|a, b| a + 1 == *b) {
            let (from, to) = (done..done + run.len(), run[0]..run[0] + run.len());
            self.stream.copy(rows.rows(from).region(), cache.rows(to).region())?;
            done += run.len();
        }
        Ok(())
    }

    /// `chosen` is an indexer's result, with the number of keys that it chooses.
    pub fn latent_products(
        &mut self,
        store: usize,
        attention: Attention,
        [q, out]: [Tensor; 2],
        chosen: Option<(Tensor, usize)>,
    ) -> Ran {
        let mut left = self.scratch;
        let scale = left.take(Type::F32, &[1]);
        self.upload(&[attention.scale], scale)?;
        let keys = chosen.map_or(usize::MAX, |(_, keys)| keys);
        for (first, sequence) in self.sequences() {
            let (dense, start) = (sparse_rows(sequence, keys).start, sequence.positions.start);
            if dense == 0 {
                continue;
            }
            let mut space = left;
            let Entries { values, order, .. } =
                self.entries(store, (sequence, start + dense), &mut space)?;
            let most = (MOST_SCORES / (attention.heads * values.dim(1))).clamp(1, MOST_ROWS);
            for rows in (0..dense).step_by(most).map(|row| row..dense.min(row + most)) {
                let [q, out] = [q, out].map(|it| it.rows(first + rows.start..first + rows.end));
                let (positions, mut space) = (start + rows.start..start + rows.end, space);
                let seen = positions.end.next_multiple_of(CHOSEN_PAGE);
                let mask = self.hide_later_keys(positions, order.rows(0..seen), &mut space)?;
                let entries = values.shaped(&[1, seen, values.dim(2)]);
                self.attend([q, entries, out], [scale, mask], space)?;
            }
        }

        let Some((chosen, keys)) = chosen else { return Ok(()) };
        let (cache, padded) = (self.store(store), chosen.dim(1));
        let all = cache.shaped(&[cache.dim(0) * cache.dim(1), cache.dim(3)]);
        let (mask, groups) = (left.take(Type::F32, &[1, padded]), self.sparse_groups(keys));
        if !groups.is_empty() {
            let term = |at| if at < keys { 0.0 } else { f32::MIN / 2.0 };
            self.upload(&Vec::from_iter((0..padded).map(term)), mask)?;
        }
        for group in groups {
            let (shape, mut space) = ([group.len(), padded, all.dim(1)], left);
            let [q, chosen, out] = [q, chosen, out].map(|it| it.rows(group.clone()));
            let [stored, entries] =
                [Type::Half(all.half()), Type::F32].map(|ty| space.take(ty, &shape));
            self.stream.launch(GATHER, &[all, chosen], &[stored])?;
            self.copy(stored, entries)?;
            self.attend([q, entries, out], [scale, mask], space)?;
        }
        Ok(())
    }

    /// There is a batch of `entries` and a row of the `mask` for each row of `q`, or one for all.
    fn attend(
        &mut self,
        [q, entries, out]: [Tensor; 3],
        [scale, mask]: [Tensor; 2],
        mut space: Region,
    ) -> Ran {
        let [batch, keys, size] = [0, 1, 2].map(|axis| entries.dim(axis));
        let (rows, heads) = (q.dim(0), q.dim(1) / size);
        let [queries, scores, weights, sums] = [size, keys, keys, size]
            .map(|width| space.take(Type::F32, &[batch, rows * heads / batch, width]));
        self.copy(q, queries.shaped(&[rows, heads * size]))?;
        self.matmul(queries, Strided::from(entries).transposed(), scores)?;
        self.multiply(scores, scale, scores)?;
        self.add(scores.shaped(&[rows, heads, keys]), mask.shaped(&[mask.dim(0), 1, keys]))?;
        self.stream.launch_operator(Operator::Softmax { x: scores, out: weights })?;
        // The rotary part is summed too, since leaving it out would cost a copy of the entries.
        self.matmul(weights, entries, sums)?;
        let rank = out.dim(1) / heads;
        let latents = Strided::new(sums, &[rows * heads, size]).narrow(1, 0..rank);
        self.copy(latents, out.shaped(&[rows * heads, rank]))
    }
}
