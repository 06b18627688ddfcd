//! Attention over a cache whose positions are dealt among ranks.
//!
//! Merging the ranks' results takes the sum of each softmax, which the attention kernels do not give.
//! So a sequence's keys are gathered, and attended to by two batched products and a softmax.
//! A row that has more keys than an indexer chooses gathers its own.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::pod_collect_to_vec;
use jumar_graph::SequenceRows;

use super::latent::{GATHER, MOST_ROWS, MOST_SCORES, sparse_rows};
use super::paging::Bounds;
use super::run::{Ran, Run};
use crate::columns::Columns;
use crate::device::{Operator, Region, Strided, Tensor, Type, part_bytes};
use crate::lower::{CHOSEN_PAGE, FIGURES, Interleaved};

/// The scratch memory for keys of a `size`.
pub fn scratch_bytes(what: Interleaved, size: usize, bounds: Bounds) -> usize {
    let (ranks, rows) = (what.interleave.ranks, bounds.rows.min(MOST_ROWS));
    let (heads, held) =
        (ranks * what.heads, (bounds.context / ranks).next_multiple_of(CHOSEN_PAGE) + CHOSEN_PAGE);
    let (entries, scores) = match what.chosen.map(|it| held.min(it.next_multiple_of(CHOSEN_PAGE))) {
        Some(keys) => (rows * keys * (4 + 6 * size), rows * heads * keys),
        None => (held * (4 + 12 * size), (rows * heads * held).min(MOST_SCORES.max(heads * held))),
    };
    let each_row = 4 * (heads * (size + 1) + rows + CHOSEN_PAGE);
    entries + 4 * (2 * scores + 2 * scores / heads) + rows * each_row + 12 * 2 * part_bytes(0)
}

impl Run<'_> {
    /// `reads` are the queries, the new rows of each store, and any indexer's result.
    pub fn interleaved(
        &mut self,
        node: &str,
        what: Interleaved,
        reads: &[Tensor],
        [out, queries, partial]: [Tensor; 3],
    ) -> Ran {
        let (exchange, Interleaved { interleave, heads, scale, .. }) =
            (self.step.exchange(node)?, what);
        let (news, chosen) = reads[1..].split_at(reads.len() - 1 - what.chosen.iter().len());
        for (&store, &new) in what.stores.iter().zip(news) {
            self.write_held(what, store, new)?;
        }
        let mut q = self.on_host(reads[0], Columns::dense(reads[0].dim(1)))?;
        q.iter_mut().for_each(|x| *x *= scale);
        let mut all = vec![0.0; interleave.ranks * q.len()];
        exchange.gather_queries(&q, reads[0].dim(1), &mut all)?;
        self.upload(&all, queries)?;
        drop((q, all));

        let mut seen = Vec::new();
        for (first, sequence) in self.sequences() {
            let Range { start, end } = sequence.positions;
            let dense = sparse_rows(sequence, what.chosen.unwrap_or(usize::MAX)).start;
            let dense = SequenceRows { positions: start..start + dense, ..*sequence };
            self.attend_held(what, (first, &dense), [queries, partial])?;
            seen.extend((start..end).map(|position| interleave.before(position + 1)));
        }
        if let (Some(keys), &[chosen]) = (what.chosen, chosen) {
            for rows in self.sparse_groups(keys) {
                let own = [chosen, queries, partial].map(|it| it.rows(rows.clone()));
                self.attend_chosen(what, keys, own, &mut seen[rows])?;
            }
        }

        let (size, results) =
            (out.dim(1) / heads, pod_collect_to_vec::<u16, f32>(&self.download(&[partial])?));
        let (mut sums, mut weights) = (Vec::new(), Vec::new());
        for (row, seen) in results.chunks(partial.dim(1)).zip(seen) {
            for (sum, figures) in row.chunks(size + FIGURES).map(|it| it.split_at(size)) {
                // The largest term of a softmax is one over its sum, as counted from the top score.
                let weight = (figures[0] - figures[1].ln()) * LOG2_E;
                weights.push(if seen > 0 { weight } else { f32::NEG_INFINITY });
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
        if start == end {
            return Ok(());
        }
        if count == 0 {
            return Ok(self.stream.zero(partial.rows(first..first + end - start).region())?);
        }
        // The padding repeats the last key, since what lies beyond it may not be finite.
        let padded = count.next_multiple_of(CHOSEN_PAGE);
        let slots =
            Vec::from_iter((0..padded).map(|at| self.held_slot(what, sequence, at.min(count - 1))));
        let slots = self.numbers(slots.into_iter(), &mut space)?;
        let keys = self.gather_held(what.stores[0], slots, &mut space)?;
        let values = match what.stores {
            [first, second] if first == second => keys,
            [_, store] => self.gather_held(store, slots, &mut space)?,
        };

        let most = (MOST_SCORES / (heads * padded)).clamp(1, MOST_ROWS);
        for from in (start..end).step_by(most) {
            let seen = Vec::from_iter((from..end.min(from + most)).map(|at| own.before(at + 1)));
            let rows = first + from - start..first + from - start + seen.len();
            let [q, out] = [queries, partial].map(|it| it.rows(rows.clone()));
            self.attend_rows([1, heads], &seen, [q, keys, values, out], space)?;
        }
        Ok(())
    }

    /// Fills `partial` for rows that have each `chosen` so many `keys`, and notes how many of those
    /// each has `seen` here.
    fn attend_chosen(
        &mut self,
        what: Interleaved,
        keys: usize,
        [chosen, q, partial]: [Tensor; 3],
        seen: &mut [usize],
    ) -> Ran {
        // A block is whole rounds of the ranks, so its slots are dealt as its positions are.
        let (own, mut space) = (what.interleave, self.scratch);
        let held = |list: &[u32]| {
            let slots = list[..keys].iter().map(|&slot| slot as usize);
            Vec::from_iter(slots.filter(|&slot| own.holds(slot)).map(|slot| own.before(slot)))
        };
        let lists = pod_collect_to_vec::<u16, u32>(&self.download(&[chosen])?);
        let lists = Vec::from_iter(lists.chunks(chosen.dim(1)).map(held));
        seen.iter_mut().zip(&lists).for_each(|(seen, list)| *seen = list.len());

        // The padding repeats a row's own key, which is finite if its result is to be.
        let width = width(seen);
        let padded = lists.iter().flat_map(|list| {
            (0..width).map(move |at| list.get(at).or(list.last()).copied().unwrap_or(0))
        });
        let slots = self.numbers(padded, &mut space)?;
        let entries = self.gather_held(what.stores[0], slots, &mut space)?;
        self.attend_rows(
            [seen.len(), own.ranks * what.heads],
            seen,
            [q, entries, entries, partial],
            space,
        )
    }

    /// The entries at these `slots` of a store, in f32.
    fn gather_held(
        &mut self,
        store: usize,
        slots: Tensor,
        space: &mut Region,
    ) -> Ran<Tensor<'static>> {
        let held = self.held(store);
        let [stored, wide] = [Type::Half(held.half()), Type::F32]
            .map(|ty| space.take(ty, &[slots.dim(0), held.dim(1)]));
        self.stream.launch(GATHER, &[held, slots], &[stored])?;
        self.copy(stored, wide).map(|()| wide)
    }

    /// Each row of `q` has so many `heads`, and attends to as many keys as it has `seen`. There is a
    /// `batch` of keys for each row, or one for all.
    fn attend_rows(
        &mut self,
        [batch, heads]: [usize; 2],
        seen: &[usize],
        [q, keys, values, out]: [Tensor; 4],
        mut space: Region,
    ) -> Ran {
        let (rows, queries, size, width) =
            (seen.len(), seen.len() * heads, keys.dim(1), width(seen));
        let [keys, values] = [keys, values].map(|it| it.shaped(&[batch, width, size]));
        let [scores, odds, sums] =
            [width, width, size].map(|it| space.take(Type::F32, &[batch, queries / batch, it]));
        let q = q.shaped(&[batch, queries / batch, size]);
        self.matmul(q, Strided::from(keys).transposed(), scores)?;

        let near = seen.iter().copied().min().unwrap_or(0)..width;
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

/// The keys that are gathered for rows that have `seen` so many, with their padding.
fn width(seen: &[usize]) -> usize {
    seen.iter().copied().fold(1, usize::max).next_multiple_of(CHOSEN_PAGE)
}
