//! A few queries against one piece: their scores, the softmax, and the weighted sum of values.

use std::ops::Range;

use bytemuck::{cast_slice_mut, from_bytes};
use jumar_graph::BlockId;

use super::{BATCH, Bundle, Operands, PIECE, PIECE_TILES, STEP, TOP, TOTAL, partial_len};
use crate::kernels::kv::{MAX_HEAD, VALUE_PEAK};
use crate::kernels::tile::{self, Ahead, Inputs, Lines, Product, Sums};
use crate::simd::{LANES, Simd, enter, math};

/// The most that a query's 16-bit weights may add up to, before each is rounded, if their sum of
/// values is to fit in an `i32`.
const WEIGHTS_SUM: f32 = i32::MAX as f32 / VALUE_PEAK - PIECE as f32;

/// A number for each key of a piece.
type Row = [[f32; LANES]; PIECE_TILES];

/// The tiles of one piece.
pub struct Tiles<'a> {
    /// The position of the first one's first lane.
    pub first_key: usize,
    pub starts: [usize; PIECE_TILES],
    /// Those of each one's keys, and of its values.
    scales: [&'a [[f32; LANES]; 2]; PIECE_TILES],
}

impl<'a> Tiles<'a> {
    pub fn new<S: Simd>(s: S, bundle: &Bundle<'a>, blocks: &[BlockId], keys: Range<usize>) -> Self {
        let (Operands { layer, cache, .. }, first) = (bundle.operands, keys.start / LANES);
        let (mut starts, mut scales) = ([0; PIECE_TILES], [&[[0.0; LANES]; 2]; PIECE_TILES]);
        for (own, index) in (first..keys.end.div_ceil(LANES)).enumerate() {
            starts[own] = layer.locate(blocks, bundle.head, index);
            let tile = &cache[starts[own]..][..layer.tile.bytes()];
            scales[own] = from_bytes(&tile[layer.tile.scales_start()..]);
            scales[own].iter().for_each(|scales| s.prefetch(scales.as_ptr().cast()));
        }
        Self { first_key: first * LANES, starts, scales }
    }
}

pub struct Batch<'a> {
    pub bundle: &'a Bundle<'a>,
    /// The keys that each query sees, counted from the first tile. The last sees furthest. What lies
    /// past its end may be another request's.
    pub seen: &'a [Range<usize>],
    pub tiles: &'a Tiles<'a>,
    /// How far from these tiles those that are read next probably lie.
    pub next: isize,
}

impl Batch<'_> {
    pub fn run<S: Simd, P: Product<S>>(
        &self,
        s: S,
        q: &[f32],
        scores: &mut [f32],
        out: &mut [f32],
    ) {
        let (tile, bytes, rows) = (self.bundle.tile(), self.bundle.operands.cache, self.seen.len());
        let (depth, padded, len) = (tile.depth(), tile.padded(), partial_len(tile));
        let (steps, end) = (tile.heads.size.div_ceil(depth), self.seen[rows - 1].end);
        let tiles = &self.tiles.starts[..end.div_ceil(LANES)];

        // While the keys are read, the values beside them are prefetched.
        let (stride, ahead) = (size_of::<P::Line>(), Ahead::Shifted(tile.values_start() as isize));
        let keys = Lines::of(bytes, tiles, [steps, stride], ahead);
        let sums = Sums { values: scores, stride: PIECE, resume: false };
        tile::multiply::<S, P>(s, Inputs { words: q, rows, stride: len }, &keys, sums);

        if tile.multiplies_shorts::<S>() {
            enter!(s, self.softmax::<S, true>(s, q, scores, out));
        } else {
            enter!(s, self.softmax::<S, false>(s, q, scores, out));
        }

        // While the values are read, the keys that come next are.
        let panels: [_; MAX_HEAD / LANES] =
            std::array::from_fn(|i| tile.values_start() + i * tile.panel_bytes());
        let values = Lines {
            bytes,
            panels: &panels[..padded / LANES],
            runs: tiles,
            run_steps: LANES / depth,
            steps: end.div_ceil(depth),
            stride,
            ahead: Ahead::Shifted(self.next - tile.values_start() as isize),
        };
        let sums = Sums { values: out, stride: len, resume: false };
        tile::multiply::<S, P>(s, Inputs { words: scores, rows, stride: PIECE }, &values, sums);

        if tile.multiplies_shorts::<S>() {
            enter!(s, {
                for row in out.chunks_exact_mut(len).take(rows) {
                    let step = s.splat(row[padded + STEP]);
                    for sums in row[..padded].as_chunks_mut().0 {
                        *sums = s.lanes(s.mul(s.int_to_float(s.load(sums)), step));
                    }
                }
            });
        }
    }

    /// Turns products into the weights of the values, in the form that those multiply. Both are
    /// integers if `SHORTS`.
    #[inline(always)]
    fn softmax<S: Simd, const SHORTS: bool>(
        &self,
        s: S,
        q: &[f32],
        scores: &mut [f32],
        out: &mut [f32],
    ) {
        let (tile, rows) = (self.bundle.tile(), self.seen.len());
        let (scores, mut tops) =
            (&mut scores.as_chunks_mut().0.as_chunks_mut().0[..rows], [0.0; BATCH]);
        let at = |row: usize| row * partial_len(tile) + tile.padded();
        // Each pass ends in a slow reduction, which the next row's can overlap.
        for ((row, scores), top) in scores.iter_mut().enumerate().zip(&mut tops) {
            *top = self.score::<S, SHORTS>(s, row, q[at(row) + STEP], scores);
        }
        let mut inverses = [0.0; BATCH];
        for (((row, scores), top), inverse) in
            scores.iter_mut().enumerate().zip(tops).zip(&mut inverses)
        {
            let ([total, step], figures) =
                (self.weigh::<S, SHORTS>(s, row, top, scores), &mut out[at(row)..][..LANES]);
            (figures[TOP], figures[TOTAL], figures[STEP], *inverse) =
                (top, total, step, math::step(step).1);
        }
        let tiles = self.scales(rows - 1).len();
        for ((row, weights), inverse) in scores.iter_mut().enumerate().zip(inverses) {
            let seen = self.scales(row).len();
            if SHORTS {
                for index in 0..seen {
                    cast_slice_mut(weights)[index] =
                        math::round_to_shorts(s, s.load(&weights[index]), inverse);
                }
            }
            if seen < tiles {
                let words = if SHORTS { LANES / 2 } else { LANES };
                weights.as_flattened_mut()[seen * words..tiles * words].fill(0.0);
            }
        }
    }

    /// The scales of the tiles that row `row` sees any of.
    #[inline(always)]
    fn scales(&self, row: usize) -> &[&[[f32; LANES]; 2]] {
        &self.tiles.scales[..self.seen[row].end.div_ceil(LANES)]
    }

    /// Turns the products of a query whose step is `step` into scores, and returns the top one.
    #[inline(always)]
    fn score<S: Simd, const SHORTS: bool>(
        &self,
        s: S,
        row: usize,
        step: f32,
        scores: &mut Row,
    ) -> f32 {
        let (seen, scales) = (self.seen[row].clone(), self.scales(row));
        // It sees the tiles before `whole` whole, unless it has a window. Only the others need a mask.
        let whole = if seen.start == 0 { seen.end / LANES } else { 0 };
        let (mut top, mut tiles) = (s.splat(f32::NEG_INFINITY), scores.iter_mut().zip(scales));
        for (lanes, [scale, _]) in tiles.by_ref().take(whole) {
            let product = if SHORTS { s.int_to_float(s.load(lanes)) } else { s.load(lanes) };
            let score = s.mul(s.mul(product, s.load(scale)), s.splat(step));
            (top, *lanes) = (s.max(top, score), s.lanes(score));
        }
        for (index, (lanes, [scale, _])) in (whole..).zip(tiles) {
            let product = if SHORTS { s.int_to_float(s.load(lanes)) } else { s.load(lanes) };
            let score =
                mask(s, s.mul(s.mul(product, s.load(scale)), s.splat(step)), index * LANES, &seen);
            (top, *lanes) = (s.max(top, score), s.lanes(score));
        }
        s.greatest(top)
    }

    /// Turns scores into the weights of the values as they are stored. Returns the sum of the
    /// softmax, and a step at which the weights fit in 16 bits.
    #[inline(always)]
    fn weigh<S: Simd, const SHORTS: bool>(
        &self,
        s: S,
        row: usize,
        top: f32,
        scores: &mut Row,
    ) -> [f32; 2] {
        let [mut total, mut sum, mut peak] = [s.splat(0.0); 3];
        for (lanes, [_, scale]) in scores.iter_mut().zip(self.scales(row)) {
            let odds = math::odds(s, s.sub(s.load(lanes), s.splat(top)));
            // Rounding to 16 bits flushes them anyway.
            let weights = s.mul(if SHORTS { odds } else { math::flush(s, odds) }, s.load(scale));
            (total, sum, peak) = (s.add(total, odds), s.add(sum, weights), s.max(peak, weights));
            *lanes = s.lanes(weights);
        }
        let (by_sum, by_peak) =
            (s.total(sum) * (1.0 / WEIGHTS_SUM), s.greatest(peak) * (1.0 / math::SHORT_PEAK));
        [s.total(total), if by_sum > by_peak { by_sum } else { by_peak }]
    }
}

/// The scores of the keys from `first` on, with minus infinity for those that are not `seen`.
#[inline(always)]
fn mask<S: Simd>(s: S, scores: S::V, first: usize, seen: &Range<usize>) -> S::V {
    let (mut lanes, seen) = (s.lanes(scores), seen.start as u32..seen.end as u32);
    for (lane, key) in lanes.iter_mut().zip(first as u32..) {
        *lane = if seen.contains(&key) { *lane } else { f32::NEG_INFINITY };
    }
    s.load(&lanes)
}
