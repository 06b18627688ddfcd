//! Attention over a cache whose positions are dealt among ranks.
//!
//! Merging the ranks' results takes the sum of each softmax, which the attention kernels do not give.
//! So a sequence's keys are gathered, and attended to by two batched products and a softmax.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::pod_collect_to_vec;
use jumar_graph::SequenceRows;

use super::latent::{GATHER, MOST_ROWS, MOST_SCORES};
use super::paging::Bounds;
use super::run::{Ran, Run};
use crate::columns::Columns;
use crate::device::{Operator, Region, Strided, Tensor, Type, part_bytes};
use crate::lower::{CHOSEN_PAGE, FIGURES, Interleaved};

/// The scratch memory for keys of a `size`.
pub fn scratch_bytes(what: Interleaved, size: usize, bounds: Bounds) -> usize {
    let (ranks, rows) = (what.interleave.ranks, bounds.rows.min(MOST_ROWS));
    let (heads, keys) =
        (ranks * what.heads, (bounds.context / ranks).next_multiple_of(CHOSEN_PAGE) + CHOSEN_PAGE);
    let scores = (rows * heads * keys).min(MOST_SCORES.max(heads * keys));
    let each_row = 4 * (heads * (size + 1) + rows + CHOSEN_PAGE);
    keys * (4 + 12 * size)
        + 4 * (2 * scores + scores / heads)
        + rows * each_row
        + 12 * 2 * part_bytes(0)
}

impl Run<'_> {
    /// `reads` are the queries and the new rows of each store.
    pub fn interleaved(
        &mut self,
        node: &str,
        what: Interleaved,
        reads: &[Tensor],
        [out, queries, partial]: [Tensor; 3],
    ) -> Ran {
        let (exchange, Interleaved { interleave, heads, scale, .. }) =
            (self.step.exchange(node)?, what);
        for (&store, &new) in what.stores.iter().zip(&reads[1..]) {
            self.write_held(what, store, new)?;
        }
        let mut q = self.on_host(reads[0], Columns::dense(reads[0].dim(1)))?;
        q.iter_mut().for_each(|x| *x *= scale);
        let mut all = vec![0.0; interleave.ranks * q.len()];
        exchange.gather_queries(&q, reads[0].dim(1), &mut all)?;
        self.upload(&all, queries)?;
        drop((q, all));

        for (first, sequence) in self.sequences() {
            self.attend_held(what, (first, sequence), [queries, partial])?;
        }

        let (size, results) =
            (out.dim(1) / heads, pod_collect_to_vec::<u16, f32>(&self.download(&[partial])?));
        let positions = self.step.sequences.iter().flat_map(|it| it.positions.clone());
        let (mut sums, mut weights) = (Vec::new(), Vec::new());
        for (row, position) in results.chunks(partial.dim(1)).zip(positions) {
            for (sum, figures) in row.chunks(size + FIGURES).map(|it| it.split_at(size)) {
                // The largest term of a softmax is one over its sum, as counted from the top score.
                let weight = (figures[0] - figures[1].ln()) * LOG2_E;
                weights.push(if interleave.before(position + 1) > 0 {
                    weight
                } else {
                    f32::NEG_INFINITY
                });
                sums.extend(sum);
            }
        }
        let mut merged = vec![0.0; out.dim(0) * out.dim(1)];
        exchange.merge(heads, [&sums, &weights], &mut merged)?;
        self.send(&merged, Columns::dense(out.dim(1)), out)
    }

    /// Where in a store the rank keeps the position that is number `own` among those that it holds.
    fn held_slot(&self, what: Interleaved, sequence: &SequenceRows, own: usize) -> usize {
        let each = self.cache.size.block_size / what.interleave.ranks;
        sequence.tables.full[own / each].index() * each + own % each
    }

    /// A store, as a row for each position.
    fn held(&self, store: usize) -> Tensor<'static> {
        let pages = self.store(store);
        pages.shaped(&[pages.dim(0) * pages.dim(1), pages.dim(3)])
    }

    /// Writes the `new` rows that this rank holds, with a copy for each run of them.
    fn write_held(&mut self, what: Interleaved, store: usize, new: Tensor) -> Ran {
        let (own, mut pairs) = (what.interleave, Vec::new());
        for (first, sequence) in self.sequences() {
            let rows = (first..).zip(sequence.positions.clone()).filter(|&(_, at)| own.holds(at));
            pairs.extend(
                rows.map(|(row, at)| [row, self.held_slot(what, sequence, own.before(at))]),
            );
        }
        for run in pairs.chunk_by(|a, b| a.map(|it| it + 1) == *b) {
            let [from, to] = run[0].map(|start| start..start + run.len());
            self.stream.copy(new.rows(from).region(), self.held(store).rows(to).region())?;
        }
        Ok(())
    }

    /// Fills the rows of `partial` of a sequence that begins at row `first`, if it has any key here.
    fn attend_held(
        &mut self,
        what: Interleaved,
        (first, sequence): (usize, &SequenceRows),
        [queries, partial]: [Tensor; 2],
    ) -> Ran {
        let (own, Range { start, end }) = (what.interleave, sequence.positions.clone());
        let (count, heads, mut space) = (own.before(end), own.ranks * what.heads, self.scratch);
        if count == 0 {
            return Ok(self.stream.zero(partial.rows(first..first + end - start).region())?);
        }
        // The padding repeats the last key, since what lies beyond it may not be finite.
        let padded = count.next_multiple_of(CHOSEN_PAGE);
        let slots =
            Vec::from_iter((0..padded).map(|at| self.held_slot(what, sequence, at.min(count - 1))));
        let slots = self.numbers(slots.into_iter(), &mut space)?;
        let mut gather = |store: usize| -> Ran<Tensor<'static>> {
            let held = self.held(store);
            let [stored, wide] = [Type::Half(held.half()), Type::F32]
                .map(|ty| space.take(ty, &[padded, held.dim(1)]));
            self.stream.launch(GATHER, &[held, slots], &[stored])?;
            self.copy(stored, wide).map(|()| wide)
        };
        let keys = gather(what.stores[0])?;
        let values = if what.stores[0] == what.stores[1] { keys } else { gather(what.stores[1])? };

        let most = (MOST_SCORES / (heads * padded)).clamp(1, MOST_ROWS);
        for from in (start..end).step_by(most) {
            let seen = Vec::from_iter((from..end.min(from + most)).map(|at| own.before(at + 1)));
            let rows = first + from - start..first + from - start + seen.len();
            let [q, out] = [queries, partial].map(|it| it.rows(rows.clone()));
            self.attend_rows(heads, &seen, [q, keys, values, out], space)?;
        }
        Ok(())
    }

    /// Each row of `q` has so many `heads`, and attends to as many keys as it has `seen`.
    fn attend_rows(
        &mut self,
        heads: usize,
        seen: &[usize],
        [q, keys, values, out]: [Tensor; 4],
        mut space: Region,
    ) -> Ran {
        let (rows, queries, size) = (seen.len(), seen.len() * heads, keys.dim(1));
        let width = seen[rows - 1].max(1).next_multiple_of(CHOSEN_PAGE);
        let [keys, values] = [keys, values].map(|it| it.shaped(&[1, width, size]));
        let [scores, odds, sums] =
            [width, width, size].map(|it| space.take(Type::F32, &[1, queries, it]));
        self.matmul(q.shaped(&[1, queries, size]), Strided::from(keys).transposed(), scores)?;

        let near = seen[0]..width;
        if !near.is_empty() {
            let term = |seen: usize, at: usize| if at < seen { 0.0 } else { f32::MIN / 2.0 };
            let terms = seen.iter().flat_map(|&seen| near.clone().map(move |at| term(seen, at)));
            let [mask, edge] = [width, near.len()].map(|it| space.take(Type::F32, &[rows, it]));
            self.upload(&Vec::from_iter(terms), edge)?;
            self.stream.zero(mask.region())?;
            self.copy(edge, Strided::from(mask).narrow(1, near))?;
            self.add(scores.shaped(&[rows, heads, width]), mask.shaped(&[rows, 1, width]))?;
        }
        self.stream.launch_operator(Operator::Softmax { x: scores, out: odds })?;
        self.matmul(odds, values, sums)?;

        let (results, top) = (out.dim(1) / heads, space.take(Type::F32, &[queries, 1]));
        let (out, kept) = (Strided::new(out, &[queries, results]), results - FIGURES);
        self.copy(Strided::new(sums, &[queries, size]).narrow(1, 0..kept), out.narrow(1, 0..kept))?;
        for (column, x) in (kept..).zip([scores, odds]) {
            self.stream
                .launch_operator(Operator::RowMax { x: x.shaped(&[queries, width]), out: top })?;
            self.copy(top, out.narrow(1, column..column + 1))?;
        }
        Ok(())
    }
}
