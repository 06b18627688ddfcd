//! Latent attention, over all earlier positions or over those that an indexer chose.
//!
//! All heads share each entry, so queries are always many, and it is they that lie across the lanes.
//! The entries of a piece are gathered from wherever they are, and become the rows of the first
//! product. Its softmax then runs down the lanes, with no sum across them. The same entries, taken
//! two at a time, are the panels of the second product.

#![expect(unsafe_code, reason = "threads write different heads of the same rows")]

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{BlockId, LatentAttention, SequenceRows};

use super::pieces::{self, PIECE, Queries, STEP, TOP, TOTAL};
use crate::kernels::entries::{self, Entries, Latent};
use crate::kernels::tile::{self, Ahead, Inputs, Lines, Shorts, Sums, TILE_ROWS};
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

/// The panels that the inner loop takes at once: of queries, and later of a latent's channels.
const PANELS: usize = 4;
/// Queries that take a piece from the cache together.
const BUNDLE: usize = PANELS * LANES;
/// The entries that are widened at a time, on a CPU that multiplies floats.
const WIDENED: usize = 8 * TILE_ROWS;
/// From one query's weights to the next's. The spare vector keeps them in different cache sets.
const WEIGHTS_STRIDE: usize = PIECE + LANES;
/// How many entries ahead to prefetch.
const AHEAD: usize = 4;
const LINE_BYTES: usize = 4 * LANES;
/// The most that a query's 16-bit weights may add up to, before each is rounded, if their sum of
/// latents is to fit in an `i32`.
const WEIGHTS_SUM: f32 = i32::MAX as f32 / math::SHORT_PEAK - PIECE as f32;

/// For each key of a piece, a number for each query.
type Scores = [[[f32; LANES]; PANELS]];

/// What a call attends with and to.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub layout: Latent,
    /// The queries' latent parts, and their rotary parts.
    pub q: [&'a [f32]; 2],
    /// An indexer's rows, and their width.
    pub chosen: Option<(&'a [u32], usize)>,
    pub entries: Entries,
    pub cache: &'a [u8],
    /// Gets each query's weight, if its result is to be merged with those over other keys.
    pub weights: Option<&'a Disjoint<'a, f32>>,
}

/// Consecutive queries of one sequence, counted over all the heads of all rows.
struct Bundle<'a> {
    operands: &'a Operands<'a>,
    queries: Range<usize>,
    blocks: &'a [BlockId],
    keys: Keys<'a>,
}

#[derive(Clone, Copy)]
enum Keys<'a> {
    /// Row `row` is at `position`, and each row sees all positions up to its own.
    Causal { row: usize, position: usize },
    /// The queries are of one row, which sees these positions.
    Listed(&'a [u32]),
}

/// Floats of scratch space that a thread needs.
pub fn scratch(layout: Latent) -> usize {
    let piece = PIECE * (layout.elements() / 2 + 2 + 2 * BUNDLE) + BUNDLE * WEIGHTS_STRIDE;
    3 * slot(layout, BUNDLE) + piece + (WIDENED * layout.elements()).max(PIECE / 2 * BUNDLE)
}

fn slot(layout: Latent, queries: usize) -> usize {
    let loaded = queries.next_multiple_of(LANES) * (layout.elements() / 2 + 2);
    loaded.max(queries * (layout.padded()[0] + LANES))
}

/// Fills `out` with the results of the rows of `sequences`, whose entries are in the cache.
pub fn attend<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    operands: &Operands,
    sequences: &[SequenceRows],
    out: &mut [f32],
    shared: &mut [f32],
) {
    let (mut bundles, mut row) = (Vec::new(), 0);
    let (lists, most) = operands.chosen.unwrap_or((&[], usize::MAX));
    for SequenceRows { positions, tables } in sequences {
        let mut add = |rows, keys| bundles.extend(operands.bundles(rows, &tables.full, keys));
        // Rows that have no more positions than they may choose take them all, and so share them.
        let sparse = most.clamp(positions.start, positions.end)..positions.end;
        let dense = positions.len() - sparse.len();
        add(row..row + dense, Keys::Causal { row, position: positions.start });
        for (row, position) in (row + dense..).zip(sparse) {
            let list = &lists[row * most..][..most];
            let count = list.iter().take_while(|&&key| key as usize <= position).count();
            add(row..row + 1, Keys::Listed(&list[..count]));
        }
        row += positions.len();
    }
    pieces::attend(s, pool, &bundles, out, shared);
}

/// Like [`attend`], for `rows` that each see the entries at their list of places in their blocks.
pub fn attend_listed<'a, S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    operands: &'a Operands,
    rows: impl Iterator<Item = (&'a [u32], &'a [BlockId])>,
    out: &mut [f32],
    shared: &mut [f32],
) {
    let bundles = rows.enumerate().flat_map(|(row, (list, blocks))| {
        operands.bundles(row..row + 1, blocks, Keys::Listed(list))
    });
    pieces::attend(s, pool, &Vec::from_iter(bundles), out, shared);
}

impl<'a> Operands<'a> {
    fn bundles(
        &'a self,
        rows: Range<usize>,
        blocks: &'a [BlockId],
        keys: Keys<'a>,
    ) -> impl Iterator<Item = Bundle<'a>> {
        let heads = self.layout.attention.heads;
        (rows.start * heads..rows.end * heads).step_by(BUNDLE).map(move |first| {
            let queries = first..(first + BUNDLE).min(rows.end * heads);
            Bundle { operands: self, queries, blocks, keys }
        })
    }
}

impl Queries for Bundle<'_> {
    fn slot(&self) -> usize {
        slot(self.operands.layout, self.queries.len())
    }

    fn partial_len(&self) -> usize {
        self.operands.layout.padded()[0] + LANES
    }

    fn pieces(&self) -> Range<usize> {
        0..self.end(BUNDLE).div_ceil(PIECE).max(1)
    }

    fn seeing(&self, piece: usize) -> Range<usize> {
        let count = self.queries.len();
        (0..count).take_while(|&query| self.end(query) <= piece * PIECE).count()..count
    }

    /// A panel has sixteen queries: the lines of both their parts, and then a vector of steps for
    /// each part, which make its scores exponents of two.
    fn load_queries<S: Simd>(&self, s: S, out: &mut [f32]) {
        let Operands { layout, q: [latents, ropes], .. } = *self.operands;
        let LatentAttention { rank, rope, scale, .. } = layout.attention;
        let factor = LOG2_E * scale as f32 * Shorts::unit::<S>();
        let lines = &mut out.as_chunks_mut().0[..self.panels() * self.panel_lines()];
        lines[(self.panels() - 1) * self.panel_lines()..].fill([0.0; LANES]);
        enter!(s, {
            for (index, query) in self.queries.clone().enumerate() {
                let (panel, lane) =
                    (&mut lines[index / LANES * self.panel_lines()..], index % LANES);
                let (first, rest) = panel.split_at_mut(layout.padded()[0] / 2);
                let (second, steps) = rest.split_at_mut(layout.padded()[1] / 2);
                let (latent, rope) =
                    (&latents[query * rank..][..rank], &ropes[query * rope..][..rope]);
                steps[0][lane] = factor * entries::to_lane(s, latent, lane, first);
                steps[1][lane] = factor * entries::to_lane(s, rope, lane, second);
            }
        });
    }

    fn piece<S: Simd>(&self, s: S, piece: usize, q: &[f32], scratch: &mut [f32], out: &mut [f32]) {
        let keys = piece * PIECE..self.end(BUNDLE).min((piece + 1) * PIECE);
        let (gathered, rest) = scratch.split_at_mut(PIECE * self.operands.layout.elements() / 2);
        let (steps, rest) = rest.split_at_mut(2 * PIECE);
        let (scores, rest) = rest.split_at_mut(PIECE * BUNDLE);
        let (rope_scores, rest) = rest.split_at_mut(PIECE * BUNDLE);
        let (weights, spare) = rest.split_at_mut(BUNDLE * WEIGHTS_STRIDE);
        let steps = &mut steps.as_chunks_mut().0[..keys.len()];

        enter!(s, self.gather(s, keys.clone(), cast_slice_mut(gathered), steps));
        self.multiply_keys(s, q, gathered, keys.len(), [&mut *scores, &mut *rope_scores], spare);
        let piece = Piece { first: keys.start, steps, rope_scores: cast_slice(rope_scores) };
        enter!(s, {
            for panel in 0..self.panels() {
                let top = self.score(s, &piece, panel, q, cast_slice_mut(scores));
                let [total, step] = piece.weigh(s, panel, top, cast_slice_mut(scores));
                let rows = &mut weights[panel * LANES * WEIGHTS_STRIDE..];
                piece.stage(s, panel, step, cast_slice(scores), rows);

                let results = out.chunks_exact_mut(self.partial_len()).take(self.queries.len());
                for (lane, result) in results.skip(panel * LANES).take(LANES).enumerate() {
                    let figures = &mut result[self.partial_len() - LANES..];
                    figures[TOP] = s.lanes(top)[lane];
                    figures[TOTAL] = s.lanes(total)[lane];
                    figures[STEP] = s.lanes(step)[lane];
                }
            }
        });
        self.multiply_values(s, weights, cast_slice(gathered), keys.len(), out, spare);
    }

    fn finish<S: Simd>(&self, s: S, merged: &[f32], out: &Disjoint<f32>) {
        let (rank, len) = (self.operands.layout.attention.rank, self.partial_len());
        enter!(s, {
            for (query, sums) in self.queries.clone().zip(merged.chunks_exact(len)) {
                // SAFETY: each query is in exactly one bundle.
                let out = unsafe { out.part(query * rank, rank) };
                if let Some(weights) = self.operands.weights {
                    // SAFETY: the same holds for its weight.
                    let own = unsafe { weights.part(query, 1) };
                    own[0] = pieces::weight(&sums[len - LANES..]);
                }
                let inverse = s.splat(sums[len - LANES + TOTAL].recip());
                math::zip!(s, [sums], out, |[sum]| s.mul(sum, inverse));
            }
        });
    }
}

impl Bundle<'_> {
    #[inline(always)]
    fn panels(&self) -> usize {
        self.queries.len().div_ceil(LANES)
    }

    #[inline(always)]
    fn panel_lines(&self) -> usize {
        self.operands.layout.elements() / 2 + 2
    }

    /// How many keys its query number `query` sees. One beyond the last counts as the last.
    #[inline(always)]
    fn end(&self, query: usize) -> usize {
        let query = (self.queries.start + query).min(self.queries.end - 1);
        match self.keys {
            Keys::Causal { row, position } => {
                position + query / self.operands.layout.attention.heads - row + 1
            }
            Keys::Listed(positions) => positions.len(),
        }
    }

    #[inline(always)]
    fn entry(&self, key: usize) -> &[u8] {
        let Operands { entries, cache, .. } = *self.operands;
        let position = if let Keys::Listed(list) = self.keys { list[key] as usize } else { key };
        &cache[entries.locate(self.blocks, position)..][..entries.token_bytes]
    }

    /// Copies the entries of `keys` side by side. It is all that is read of the cache.
    #[inline(always)]
    fn gather<S: Simd>(&self, s: S, keys: Range<usize>, out: &mut [i16], steps: &mut [[f32; 2]]) {
        let (layout, end) = (self.operands.layout, self.end(BUNDLE));
        for ((key, out), steps) in keys.zip(out.chunks_exact_mut(layout.elements())).zip(steps) {
            for line in self.entry((key + AHEAD).min(end - 1)).chunks(LINE_BYTES) {
                s.prefetch(line.as_ptr());
            }
            *steps = layout.read(self.entry(key), out);
        }
    }

    /// Multiplies so many gathered entries by the queries, each part into its own `products`.
    fn multiply_keys<S: Simd>(
        &self,
        s: S,
        q: &[f32],
        gathered: &[f32],
        keys: usize,
        mut products: [&mut [f32]; 2],
        spare: &mut [f32],
    ) {
        let layout = self.operands.layout;
        let (pairs, [latent, rope]) = (layout.elements() / 2, layout.padded().map(|it| it / 2));
        let panels: [_; PANELS] = std::array::from_fn(|at| at * self.panel_lines() * LINE_BYTES);
        let (at_once, words) = if S::DOT_SHORTS { (PIECE, 1) } else { (WIDENED, 2) };
        for first in (0..keys).step_by(at_once) {
            let rows = at_once.min(keys - first);
            let mut inputs = &gathered[first * pairs..][..rows * pairs];
            if !S::DOT_SHORTS {
                enter!(s, {
                    for (wide, &short) in spare.iter_mut().zip(cast_slice::<f32, i16>(inputs)) {
                        *wide = short.into();
                    }
                });
                inputs = spare;
            }
            for ((start, steps), out) in
                [(0, latent), (latent, rope)].into_iter().zip(&mut products)
            {
                let lines = Lines {
                    bytes: cast_slice(q),
                    panels: &panels[..self.panels()],
                    runs: &[start * LINE_BYTES],
                    run_steps: steps,
                    steps,
                    stride: LINE_BYTES,
                    ahead: Ahead::NOTHING,
                };
                let inputs =
                    Inputs { words: &inputs[start * words..], rows, stride: pairs * words };
                let sums =
                    Sums { values: &mut out[first * BUNDLE..], stride: BUNDLE, resume: false };
                tile::multiply::<S, Shorts>(s, inputs, &lines, sums);
            }
        }
    }

    /// Turns a panel's products into scores, with minus infinity for the keys that a query does not
    /// see. Returns each query's top score.
    #[inline(always)]
    fn score<S: Simd>(
        &self,
        s: S,
        piece: &Piece,
        panel: usize,
        q: &[f32],
        scores: &mut Scores,
    ) -> S::V {
        let own = &q.as_chunks().0[(panel + 1) * self.panel_lines() - 2..];
        let (latent_steps, rope_steps) = (s.load(&own[0]), s.load(&own[1]));
        let mut ends = [0.0; LANES];
        for (query, end) in (panel * LANES..).zip(&mut ends) {
            *end = self.end(query).saturating_sub(piece.first) as f32;
        }
        let (ends, unseen) = (s.load(&ends), s.splat(f32::NEG_INFINITY));
        let mut top = unseen;
        for (key, &[latent_step, rope_step]) in piece.steps.iter().enumerate() {
            let latent = s.mul(Shorts::sums(s, &scores[key][panel]), s.splat(latent_step));
            let rope = s.mul(Shorts::sums(s, &piece.rope_scores[key][panel]), s.splat(rope_step));
            let score = s.mul_add(latent, latent_steps, s.mul(rope, rope_steps));
            let score = s.add(
                s.where_at_least(ends, s.splat(key as f32 + 1.0), score),
                s.where_at_least(s.splat(key as f32), ends, unseen),
            );
            (top, scores[key][panel]) = (s.max(top, score), s.lanes(score));
        }
        top
    }

    /// Multiplies the `weights` by so many gathered latents, a few panels of channels at a time.
    fn multiply_values<S: Simd>(
        &self,
        s: S,
        weights: &[f32],
        gathered: &[i16],
        keys: usize,
        out: &mut [f32],
        spare: &mut [f32],
    ) {
        let (layout, len) = (self.operands.layout, self.partial_len());
        let (steps, vectors) = (keys.div_ceil(2), layout.padded()[0] / LANES);
        let (gathered, entry) = (gathered.as_chunks::<LANES>().0, layout.elements() / LANES);
        let panels: [_; PANELS] = std::array::from_fn(|at| at * steps * LINE_BYTES);
        for first in (0..vectors).step_by(PANELS) {
            let count = PANELS.min(vectors - first);
            enter!(s, {
                let lines = cast_slice_mut::<f32, u32>(spare).as_chunks_mut::<LANES>().0;
                // An odd last key is paired with whatever lies after it, whose weight is zero.
                for (step, pair) in gathered.chunks_exact(2 * entry).take(steps).enumerate() {
                    for panel in 0..count {
                        let (even, odd) = (pair[first + panel], pair[entry + first + panel]);
                        for (lane, word) in lines[panel * steps + step].iter_mut().enumerate() {
                            let [low, high] =
                                [even[lane].cast_unsigned(), odd[lane].cast_unsigned()];
                            *word = u32::from(low) | u32::from(high) << 16;
                        }
                    }
                }
            });
            let (bytes, panels) = (cast_slice(spare), &panels[..count]);
            let lines = Lines::of(bytes, panels, [steps, LINE_BYTES], Ahead::NOTHING);
            let inputs =
                Inputs { words: weights, rows: self.queries.len(), stride: WEIGHTS_STRIDE };
            let sums = Sums { values: &mut out[first * LANES..], stride: len, resume: false };
            tile::multiply::<S, Shorts>(s, inputs, &lines, sums);
        }
        enter!(s, {
            for result in out.chunks_exact_mut(len).take(self.queries.len()) {
                let step = s.splat(result[len - LANES + STEP]);
                for sums in &mut result.as_chunks_mut().0[..vectors] {
                    *sums = s.lanes(s.mul(Shorts::sums(s, sums), step));
                }
            }
        });
    }
}

/// The gathered keys of a piece, between the two products.
struct Piece<'a> {
    /// The number of the first.
    first: usize,
    /// For each, the step of its latent and that of its rotary key.
    steps: &'a [[f32; 2]],
    rope_scores: &'a Scores,
}

impl Piece<'_> {
    /// Turns a panel's scores into the weights of the latents as they are stored. Returns each
    /// query's sum of the softmax, and what one unit of its staged weights is worth.
    #[inline(always)]
    fn weigh<S: Simd>(&self, s: S, panel: usize, top: S::V, scores: &mut Scores) -> [S::V; 2] {
        let [mut total, mut sum, mut peak] = [s.splat(0.0); 3];
        for (scores, &[step, _]) in scores.iter_mut().zip(self.steps) {
            let odds = math::odds(s, s.sub(s.load(&scores[panel]), top));
            // A fault shows in the scores of the queries that see it, and must spoil no others.
            let step = s.splat(if step.is_nan() { 0.0 } else { step });
            let weight = s.mul(if S::DOT_SHORTS { odds } else { math::flush(s, odds) }, step);
            (total, sum, peak) = (s.add(total, odds), s.add(sum, weight), s.max(peak, weight));
            scores[panel] = s.lanes(weight);
        }
        if self.steps.len() % 2 == 1 {
            scores[self.steps.len()][panel] = [0.0; LANES];
        }
        let by_sum = s.mul(sum, s.splat(1.0 / WEIGHTS_SUM));
        let step = s.max(by_sum, s.mul(peak, s.splat(1.0 / math::SHORT_PEAK)));
        [total, if S::DOT_SHORTS { step } else { s.splat(Shorts::unit::<S>()) }]
    }

    /// Gives each query of a panel a row of its weights, in the form that the latents multiply.
    #[inline(always)]
    fn stage<S: Simd>(&self, s: S, panel: usize, step: S::V, weights: &Scores, rows: &mut [f32]) {
        let inverse = s.where_at_least(step, s.splat(f32::MIN_POSITIVE), s.div(s.splat(1.0), step));
        let rows = &mut rows.as_chunks_mut::<WEIGHTS_STRIDE>().0[..LANES];
        let pairs = weights.as_chunks().0.iter().take(self.steps.len().div_ceil(2));
        for (index, [even, odd]) in pairs.enumerate() {
            if S::DOT_SHORTS {
                let even = s.mul_add(s.load(&even[panel]), inverse, s.splat(math::ROUNDER));
                let odd = s.mul_add(s.load(&odd[panel]), inverse, s.splat(math::ROUNDER));
                let words = s.lanes(s.add_int(s.and(even, 0xffff), s.shift_left(odd, 16)));
                for (row, word) in rows.iter_mut().zip(words) {
                    row[index] = word;
                }
            } else {
                for (lane, row) in rows.iter_mut().enumerate() {
                    (row[2 * index], row[2 * index + 1]) = (even[panel][lane], odd[panel][lane]);
                }
            }
        }
    }
}
