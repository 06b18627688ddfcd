//! The indexer: ranks every key that a row sees, and lists the best.
//!
//! Sixteen positions' keys are a panel of 16-bit integers, followed by a vector of their steps. A
//! row's heads are the rows of its product. Ranks stream past a running selection, so memory does not
//! grow with the context, and since they have a total order, threads can divide the keys in any way.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use jumar_graph::{BlockId, Indexer, SequenceRows};

use super::entries::{self, Entries};
use super::routing::ordered;
use super::tile::{self, Ahead, Inputs, Lines, Shorts, Sums};
use crate::simd::{LANES, Simd, enter};
use crate::thread_pool::ThreadPool;

/// The panels that are multiplied at a time, and their keys.
const PANELS: usize = 4;
const WIDTH: usize = PANELS * LANES;

/// What a call ranks with.
pub struct Operands<'a> {
    pub indexer: Indexer,
    pub q: &'a [f32],
    pub weights: &'a [f32],
    pub entries: Entries,
    pub cache: &'a [u8],
}

/// A key's rank and then its position, so that of two the greater is the one to choose.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Candidate(u64);

/// The best `keys` of the candidates so far, among some others.
struct Selection<'a> {
    keys: usize,
    room: &'a mut [Candidate],
    len: usize,
    /// There are enough that are at least this good.
    floor: Candidate,
}

/// Bytes for one position's key.
pub fn token_bytes(indexer: Indexer) -> usize {
    2 * indexer.size.next_multiple_of(LANES) + size_of::<f32>()
}

/// Floats of scratch space that a thread needs.
pub fn scratch(indexer: Indexer) -> usize {
    selection_len(indexer) + indexer.heads * (indexer.size.next_multiple_of(LANES) + WIDTH + 1)
}

/// Room for twice as many candidates as are kept, so that pruning costs each a constant time.
fn selection_len(indexer: Indexer) -> usize {
    (2 * indexer.keys * size_of::<Candidate>() / 4).next_multiple_of(LANES)
}

/// Puts new keys of `size` elements in the cache.
pub fn write<S: Simd>(
    s: S,
    (k, size): (&[f32], usize),
    sequences: &[SequenceRows],
    (entries, cache): (Entries, &mut [u8]),
) {
    enter!(s, {
        for ((position, blocks), k) in entries::places(sequences).zip(k.chunks(size)) {
            let lane = position % LANES;
            let panel = &mut cache[entries.locate(blocks, position - lane)..];
            let panel =
                cast_slice_mut::<u8, [f32; LANES]>(&mut panel[..LANES * entries.token_bytes]);
            let (steps, lines) = panel.split_last_mut().expect("a panel ends with its steps");
            steps[lane] = entries::to_lane(s, k, lane, lines);
        }
    });
}

/// Fills `out` with each row's list. `shared` is scratch space for all threads.
pub fn choose<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    operands: &Operands,
    sequences: &[SequenceRows],
    out: &mut [f32],
    shared: &mut [f32],
) {
    let (keys, rows) = (operands.indexer.keys, Vec::from_iter(entries::places(sequences)));
    let (room, part) = (selection_len(operands.indexer), keys * size_of::<Candidate>() / 4);

    let positions = Vec::from_iter(rows.iter().map(|&(position, _)| position));
    let parts = divide(&positions, keys, pool.threads().min(shared.len() / part));
    pool.chunks(&mut shared[..parts.len() * part], part, |item, out, scratch| {
        let ((row, own), (room, scratch)) = (parts[item].clone(), scratch.split_at_mut(room));
        let ((_, blocks), mut best) = (rows[row], Selection::new(keys, room));
        operands.rank(s, row, blocks, own, &mut best, scratch);
        let (best, out) = (best.finish(), cast_slice_mut(out));
        out.fill(Candidate::NONE);
        out[..best.len()].copy_from_slice(best);
    });

    let shared = &*shared;
    pool.chunks(out, keys, |row, out, scratch| {
        let ((position, blocks), out) = (rows[row], cast_slice_mut::<f32, u32>(out));
        if position < keys {
            out.fill(Indexer::NONE);
            return (0..).zip(&mut out[..=position]).for_each(|(key, out)| *out = key);
        }
        let (room, scratch) = scratch.split_at_mut(room);
        let mut best = Selection::new(keys, room);
        let [first, end] = [row, row + 1].map(|row| parts.partition_point(|part| part.0 < row));
        if first == end {
            operands.rank(s, row, blocks, 0..position + 1, &mut best, scratch);
        }
        let ranked = cast_slice(&shared[first * part..end * part]);
        ranked.iter().for_each(|&candidate| best.offer(candidate));
        match best.finish() {
            best if best.contains(&Candidate::SPOILT) => out.fill(Indexer::NONE),
            best => out.iter_mut().zip(best).for_each(|(out, key)| *out = key.position()),
        }
        out.sort_unstable();
    });
}

/// A few long decodes cannot keep the threads busy, so their keys are cut into parts. Gives the row
/// and the keys of each part, and no more parts than `threads`. A row with none is ranked whole.
fn divide(positions: &[usize], keys: usize, threads: usize) -> Vec<(usize, Range<usize>)> {
    // A row that can choose all that it sees ranks nothing.
    let total: usize = positions.iter().filter(|&&position| position >= keys).sum();
    let mut parts = Vec::new();
    for (row, &position) in positions.iter().enumerate() {
        let count = (position * threads / total.max(1)).min(position / keys);
        if count > 1 {
            let edge = |part: usize| (position + 1).div_ceil(WIDTH) * part / count * WIDTH;
            parts
                .extend((0..count).map(|part| (row, edge(part)..edge(part + 1).min(position + 1))));
        }
    }
    parts
}

impl Operands<'_> {
    /// Offers `best` the keys at `positions`, which begin a panel, as row `row` ranks them.
    fn rank<S: Simd>(
        &self,
        s: S,
        row: usize,
        blocks: &[BlockId],
        positions: Range<usize>,
        best: &mut Selection,
        scratch: &mut [f32],
    ) {
        let Indexer { heads, size, .. } = self.indexer;
        let stride = size.next_multiple_of(LANES);
        let (queries, rest) = scratch.split_at_mut(heads * stride);
        let (products, rest) = rest.split_at_mut(heads * WIDTH);
        let factors = &mut rest[..heads];
        enter!(s, self.load_queries(s, row, queries, factors));

        let locate = |position| self.entries.locate(blocks, position);
        for first in positions.clone().step_by(WIDTH) {
            let (own, mut panels) = (first..positions.end.min(first + WIDTH), [0; PANELS]);
            panels
                .iter_mut()
                .zip(own.clone().step_by(LANES))
                .for_each(|(at, key)| *at = locate(key));
            let panels = &panels[..own.len().div_ceil(LANES)];
            let next = if own.end < positions.end { locate(own.end) } else { panels[0] };
            let ahead = Ahead::Shifted(next as isize - panels[0] as isize);
            let lines = Lines::of(self.cache, panels, [stride / 2, size_of::<S::V>()], ahead);
            let sums = Sums { values: products, stride: WIDTH, resume: false };
            tile::multiply::<S, Shorts>(
                s,
                Inputs { words: queries, rows: heads, stride },
                &lines,
                sums,
            );

            enter!(s, {
                let mut sums = [s.splat(0.0); PANELS];
                let by_head = cast_slice::<f32, [[f32; LANES]; PANELS]>(products);
                for (products, &factor) in by_head.iter().zip(&*factors) {
                    for (sum, product) in sums.iter_mut().zip(products) {
                        let positive = s.max(s.splat(0.0), Shorts::sums(s, product));
                        *sum = s.mul_add(positive, s.splat(factor), *sum);
                    }
                }
                for ((&panel, sum), first) in panels.iter().zip(sums).zip(own.step_by(LANES)) {
                    let steps = &self.cache[panel + 2 * stride * LANES..][..size_of::<S::V>()];
                    // Adding zero turns -0 into +0, with which it must tie.
                    let ranks = s.mul_add(sum, bytemuck::pod_read_unaligned(steps), s.splat(0.0));
                    for (position, rank) in (first..positions.end).zip(s.lanes(ranks)) {
                        best.offer(Candidate::new(rank, position));
                    }
                }
            });
        }
    }

    /// Stages a row's heads, and gives each the factor of its products: its weight times its step.
    #[inline(always)]
    fn load_queries<S: Simd>(&self, s: S, row: usize, queries: &mut [f32], factors: &mut [f32]) {
        let Indexer { heads, size, .. } = self.indexer;
        let staged = queries.chunks_exact_mut(size.next_multiple_of(LANES));
        for (head, (out, factor)) in (row * heads..).zip(staged.zip(factors)) {
            let q = &self.q[head * size..][..size];
            let step = if S::DOT_SHORTS {
                let out = cast_slice_mut::<f32, [i16; LANES]>(out);
                entries::to_shorts(s, q, |index, shorts| out[index] = shorts)
            } else {
                out[size..].fill(0.0);
                out[..size].copy_from_slice(q);
                Shorts::unit::<S>()
            };
            *factor = self.weights[head] * step;
        }
    }
}

impl Candidate {
    /// Worse than any key.
    const NONE: Self = Self(0);
    /// Better than any, so that a rank which is not finite is sure to be found.
    const SPOILT: Self = Self(u64::MAX);

    #[inline(always)]
    fn new(rank: f32, position: usize) -> Self {
        let bits = u64::from(ordered(rank)) << 32 | u64::from(!(position as u32));
        if rank.is_finite() { Self(bits) } else { Self::SPOILT }
    }

    fn position(self) -> u32 {
        !(self.0 as u32)
    }
}

impl<'a> Selection<'a> {
    fn new(keys: usize, room: &'a mut [f32]) -> Self {
        Self { keys, room: cast_slice_mut(room), len: 0, floor: Candidate::NONE }
    }

    #[inline(always)]
    fn offer(&mut self, candidate: Candidate) {
        self.room[self.len] = candidate;
        self.len += usize::from(candidate > self.floor);
        if self.len == self.room.len() {
            self.prune();
        }
    }

    fn prune(&mut self) {
        if self.len > self.keys {
            let all = &mut self.room[..self.len];
            self.floor = *all.select_nth_unstable_by_key(self.keys - 1, |&it| Reverse(it)).1;
            self.len = self.keys;
        }
    }

    /// The best, in no order.
    fn finish(mut self) -> &'a [Candidate] {
        self.prune();
        &self.room[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_go_to_rows_by_their_lengths() {
        let rows = |positions: &[usize]| {
            Vec::from_iter(divide(positions, 2048, 16).into_iter().map(|(row, _)| row))
        };
        assert_eq!(rows(&[[100; 8].as_slice(), &[160_000]].concat()), [8; 16]);
        assert_eq!(rows(&[120_000, 40_000]), [[0; 12].as_slice(), &[1; 4]].concat());
        assert!(rows(&[160_000; 16]).is_empty());
    }
}
