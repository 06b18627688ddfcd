//! The ops that carry a state along a sequence: the causal convolution and the gated delta rule.
//!
//! Both take their tokens one at a time, with the same arithmetic for the first of a step as for
//! any other, and a slot holds the state exactly as they do. So no cut between steps changes a bit.

#![expect(unsafe_code, reason = "threads write different slots, and different columns of a row")]

use std::ops::Range;

use jumar_graph::{Activation, BlockId, DeltaHeads, DeltaRule, SequenceRows};

use super::rows;
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

/// The columns of a head's state are independent, and a thread takes this many vectors of them.
/// Two give enough sums to hide the latency of a multiplication, and with keys of 128 such a *strip*
/// is 16 KiB, so it stays in the first-level cache for a whole chunk.
const VECTORS: usize = 2;
const STRIP: usize = VECTORS * LANES;
/// A decay below this is taken as zero, as its products would be subnormal and slow.
const LEAST_DECAY: f32 = 1e-18;

/// One row of a strip.
type Line = [[f32; LANES]; VECTORS];

/// One layer's part of each slot of the state pool, for a step that has passed
/// [`Step::check`](jumar_graph::Step::check). So no slot that it saves to is used in any other way.
pub struct States<'a> {
    pub slots: Disjoint<'a, f32>,
    pub slot_len: usize,
    /// Where the layer begins in a slot.
    pub start: usize,
    pub sequences: &'a [SequenceRows<'a>],
}

impl<'a> States<'a> {
    /// Each sequence with the number of its first row.
    fn with_first_rows(&self) -> Vec<(usize, &'a SequenceRows<'a>)> {
        let mut end = 0;
        let first_row = |sequence: &'a SequenceRows<'a>| {
            end += sequence.positions.len();
            (end - sequence.positions.len(), sequence)
        };
        self.sequences.iter().map(first_row).collect()
    }

    /// A part of the state that `sequence` goes on from, unless that is zeros.
    #[inline(always)]
    fn before(&self, sequence: &SequenceRows, part: Range<usize>) -> Option<&'a [f32]> {
        let start = self.locate(sequence.tables.state?) + part.start;
        // SAFETY: the step writes no slot that it reads.
        Some(unsafe { self.slots.shared_part(start, part.len()) })
    }

    #[inline(always)]
    fn locate(&self, slot: BlockId) -> usize {
        slot.index() * self.slot_len + self.start
    }
}

/// Convolves the rows `x`. The `kernel` has a row for each tap, and a state has the latest inputs,
/// the oldest first.
pub fn convolve<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    states: &States,
    (x, kernel): (&[f32], &[f32]),
    (out, width): (&mut [f32], usize),
) {
    let (sequences, kept) = (states.with_first_rows(), kernel.len() / width - 1);
    // A sequence's inputs, counted from the oldest in its state.
    let input = |&(first, sequence): &(usize, &SequenceRows), at: usize| match at.checked_sub(kept)
    {
        Some(row) => Some(&x[(first + row) * width..][..width]),
        None => states.before(sequence, at * width..(at + 1) * width),
    };
    rows::each(
        s,
        pool,
        (out, width),
        #[inline(always)]
        |row, out, _| {
            let own = &sequences[sequences.partition_point(|&(first, _)| first <= row) - 1];
            out.fill(0.0);
            for (at, weights) in (row - own.0..).zip(kernel.chunks_exact(width)) {
                for ((sum, x), weight) in
                    out.iter_mut().zip(input(own, at).unwrap_or(&[])).zip(weights)
                {
                    *sum += x * weight;
                }
            }
            for sums in out.chunks_mut(LANES) {
                s.store_part(math::activate(s, Activation::Silu, s.load_part(sums)), sums);
            }
        },
    );
    pool.run(sequences.len(), &|item, _| {
        let own @ (_, sequence) = &sequences[item];
        for save in &sequence.tables.state_writes {
            // SAFETY: each save has a slot to itself, and each item is taken once.
            let state = unsafe { states.slots.part(states.locate(save.slot), kept * width) };
            for (at, row) in (save.tokens - sequence.positions.start..).zip(state.chunks_mut(width))
            {
                match input(own, at) {
                    Some(input) => row.copy_from_slice(input),
                    None => row.fill(0.0),
                }
            }
        }
    });
}

/// The gated delta rule of one layer.
#[derive(Clone, Copy)]
pub struct Delta<'a> {
    pub heads: DeltaHeads,
    pub a_log: &'a [f32],
    pub dt_bias: &'a [f32],
}

/// The floats in a layer's state, whose heads are padded to whole strips.
pub fn state_len(heads: DeltaHeads) -> usize {
    heads.value * heads.key_size * heads.value_size.next_multiple_of(STRIP)
}

/// The floats in a prepared row: each key head's query and key, then each value head's decay and
/// strength.
pub fn prepared_len(heads: DeltaHeads) -> usize {
    2 * (heads.key * heads.key_size + heads.value)
}

/// The floats of scratch space that a thread needs.
pub fn scratch(heads: DeltaHeads) -> usize {
    heads.key_size * STRIP
}

/// What a strip needs of one token.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    decay: f32,
    strength: f32,
}

impl Delta<'_> {
    /// Fills the rows of `out`. `prepared` is working space, with a row for each of them.
    pub fn run<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        states: &States,
        [q, k, v, a, b]: [&[f32]; 5],
        [prepared, out]: [&mut [f32]; 2],
    ) {
        rows::each(
            s,
            pool,
            (&mut *prepared, prepared_len(self.heads)),
            #[inline(always)]
            |row, out, _| self.prepare(s, row, [q, k, a, b], out),
        );
        let DeltaHeads { value: heads, key_size, value_size, .. } = self.heads;
        let (sequences, strips) = (states.with_first_rows(), value_size.div_ceil(STRIP));
        let (prepared, out, len) = (&*prepared, Disjoint::new(out), key_size * STRIP);
        pool.run(sequences.len() * heads * strips, &|item, scratch| {
            let ((first, sequence), strip) =
                (sequences[item / (heads * strips)], item % (heads * strips));
            let (head, column) = (strip / strips, strip % strips * STRIP);
            let state = &mut scratch[..len];
            match states.before(sequence, strip * len..(strip + 1) * len) {
                Some(before) => state.copy_from_slice(before),
                None => state.fill(0.0),
            }
            let (rows, count) =
                (first..first + sequence.positions.len(), STRIP.min(value_size - column));
            let mut state_writes = sequence.tables.state_writes.iter().peekable();
            enter!(s, {
                let mut recalled = [s.splat(0.0); VECTORS];
                for (row, position) in rows.clone().zip(sequence.positions.clone()) {
                    let token = self.token(prepared, row, head);
                    let lines: &mut [Line] = bytemuck::cast_slice_mut(state);
                    if row == first {
                        recalled = recall(s, lines, token.k);
                    }
                    let at = (row * heads + head) * value_size + column;
                    let next_key = self.token(prepared, (row + 1).min(rows.end - 1), head).k;
                    s.prefetch(v.as_ptr().wrapping_add(at + heads * value_size).cast());
                    let y = update(s, lines, &token, &v[at..at + count], (&mut recalled, next_key));
                    // SAFETY: each item is taken once, and has these columns of its rows to itself.
                    let out = unsafe { out.part(at, count) };
                    for (y, out) in y.into_iter().zip(out.chunks_mut(LANES)) {
                        s.store_part(y, out);
                    }
                    if let Some(save) = state_writes.next_if(|save| save.tokens == position + 1) {
                        let start = states.locate(save.slot) + strip * len;
                        // SAFETY: each save has a slot to itself, and each item a strip of that.
                        unsafe { states.slots.part(start, len) }.copy_from_slice(state);
                    }
                }
            });
        });
    }

    #[inline(always)]
    fn prepare<S: Simd>(&self, s: S, row: usize, [q, k, a, b]: [&[f32]; 4], out: &mut [f32]) {
        let DeltaHeads { key, value, key_size, .. } = self.heads;
        let (vectors, gates) = out.split_at_mut(2 * key * key_size);
        for (index, out) in vectors.chunks_exact_mut(key_size).enumerate() {
            let (x, scale) = [(q, (key_size as f32).sqrt().recip()), (k, 1.0)][index % 2];
            let x = &x[(row * key + index / 2) * key_size..][..key_size];
            let length = (math::sum_of_squares(s, x) + DeltaRule::EPSILON).sqrt();
            // Squares that overflow would otherwise turn the head into plausible zeros.
            let factor = s.splat(if length.is_finite() { scale / length } else { f32::NAN });
            math::zip!(s, [x], out, |[x]| s.mul(x, factor));
        }
        for (head, gates) in gates.as_chunks_mut().0.iter_mut().enumerate() {
            let rate = a[row * value + head] + self.dt_bias[head];
            let softplus = rate.max(0.0) + (-rate.abs()).exp().ln_1p();
            let decay = (-self.a_log[head].exp() * softplus).exp();
            let strength = (1.0 + (-b[row * value + head]).exp()).recip();
            *gates = [if decay < LEAST_DECAY { 0.0 } else { decay }, strength];
        }
    }

    #[inline(always)]
    fn token<'a>(&self, prepared: &'a [f32], row: usize, head: usize) -> Token<'a> {
        let (row, size) = (&prepared[row * prepared_len(self.heads)..], self.heads.key_size);
        let (q, k) = row[head / self.heads.group() * 2 * size..][..2 * size].split_at(size);
        let gates = &row[2 * (self.heads.key * size + head)..];
        Token { q, k, decay: gates[0], strength: gates[1] }
    }
}

/// `Sᵀk`, added up exactly as [`update`] does for the next token.
#[inline(always)]
fn recall<S: Simd>(s: S, lines: &[Line], k: &[f32]) -> [S::V; VECTORS] {
    let mut sums = [s.splat(0.0); VECTORS];
    for (line, &k) in lines.iter().zip(k) {
        for (sum, lanes) in sums.iter_mut().zip(line) {
            *sum = s.mul_add(s.load(lanes), s.splat(k), *sum);
        }
    }
    sums
}

/// Takes a token into a strip and returns its result. The same pass replaces `recalled`, which was
/// [`recall`] of this token's key, by that of the next.
#[inline(always)]
fn update<S: Simd>(
    s: S,
    lines: &mut [Line],
    token: &Token,
    v: &[f32],
    (recalled, next_key): (&mut [S::V; VECTORS], &[f32]),
) -> [S::V; VECTORS] {
    let [mut corrections, mut y, mut next] = [[s.splat(0.0); VECTORS]; 3];
    let decay = s.splat(token.decay);
    for ((correction, recalled), v) in corrections.iter_mut().zip(&*recalled).zip(v.chunks(LANES)) {
        let error = s.sub(s.load_part(v), s.mul(*recalled, decay));
        *correction = s.mul(error, s.splat(token.strength));
    }
    for (((line, &k), &q), &next_key) in lines.iter_mut().zip(token.k).zip(token.q).zip(next_key) {
        for at in 0..VECTORS {
            let new = s.mul_add(corrections[at], s.splat(k), s.mul(s.load(&line[at]), decay));
            line[at] = s.lanes(new);
            y[at] = s.mul_add(new, s.splat(q), y[at]);
            next[at] = s.mul_add(new, s.splat(next_key), next[at]);
        }
    }
    *recalled = next;
    y
}
