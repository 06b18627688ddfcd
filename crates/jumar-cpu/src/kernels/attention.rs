//! Attention over tiled keys and values, causal or within segments.
//!
//! Keys are taken in *pieces* that are cut at absolute positions. Each piece gets a softmax of
//! its own, and the pieces are merged in order. So the result does not depend on how a prompt was
//! chunked, nor on whether one thread took all the pieces or several shared them. No mask is
//! built, and memory does not grow with the number of keys.

#![expect(unsafe_code, reason = "threads write different heads of the same rows")]

use std::f32::consts::LOG2_E;
use std::ops::Range;

use jumar_graph::Heads;

use super::kv::{Layer, Tile};
use super::tile::{self, Inputs, Lines, Product, Sums, TILE_ROWS};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::simd::{LANES, Simd, enter, math};

/// Keys in a piece. Changing it changes the bits of every answer.
const PIECE: usize = 256;
const PIECE_TILES: usize = PIECE / LANES;
/// Queries that take a piece from the cache together: all heads of a group, for several rows.
const BUNDLE: usize = 8 * TILE_ROWS;
/// Queries whose scores are held at once.
const BATCH: usize = 2 * TILE_ROWS;
/// The largest head.
pub const MAX_HEAD: usize = 512;
/// Floats, for each thread, that hold the results of pieces shared among threads.
pub const SHARED_SCRATCH: usize = 1 << 16;

/// Floats of scratch space that a thread needs.
pub fn scratch(tile: Tile) -> usize {
    BATCH * PIECE + 3 * BUNDLE.max(tile.heads.group()) * partial_len(tile)
}

/// A query's result over some keys: its weighted sum of values, then one vector that begins with
/// the largest score and the sum of the weights.
fn partial_len(tile: Tile) -> usize {
    tile.padded() + LANES
}

/// Consecutive rows that attend to the same sequence or segment.
#[derive(Clone)]
pub struct Run<'a> {
    pub rows: Range<usize>,
    /// The keys that the first row sees.
    pub keys: Range<usize>,
    /// Whether each further row sees one key more.
    pub causal: bool,
    pub blocks: &'a [u32],
}

/// What a call attends with and to.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub q: &'a [f32],
    pub layer: Layer<'a>,
    pub cache: &'a [u8],
}

/// Fills the rows of `out` that `runs` cover, each of which must be in only one. `shared` is
/// scratch space for all threads.
pub fn attend<S: Simd>(
    s: S,
    pool: &mut Pool,
    operands: Operands,
    runs: &[Run],
    out: &mut [f32],
    shared: &mut [f32],
) {
    assert!(runs.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
    let (bundles, out) = (bundle(operands, runs), Disjoint::new(out));
    let most = bundles.iter().map(Bundle::queries).max().unwrap_or(0);
    let slot = most * partial_len(operands.layer.tile);
    let pieces: usize = bundles.iter().map(|bundle| bundle.pieces().len()).sum();

    // One long decode has too few heads to keep the threads busy, so they share out its pieces.
    let scarce = pool.threads() > 1 && bundles.len() < 8 * pool.threads();
    if !(scarce && pieces > bundles.len() && pieces * slot <= shared.len()) {
        return pool.run(bundles.len(), &|item, scratch| {
            let (bundle, (partial, rest)) = (&bundles[item], scratch.split_at_mut(slot));
            let (merged, rest) = rest.split_at_mut(slot);
            let (queries, scores) = rest.split_at_mut(slot);
            bundle.load_queries(s, queries);
            bundle.piece(s, bundle.pieces().start, queries, scores, merged);
            for piece in bundle.pieces().skip(1) {
                bundle.piece(s, piece, queries, scores, partial);
                bundle.merge(s, piece, partial, merged);
            }
            bundle.finish(s, merged, &out);
        });
    }

    let tasks: Vec<_> = bundles.iter().flat_map(|b| b.pieces().map(move |at| (b, at))).collect();
    pool.chunks(&mut shared[..pieces * slot], slot, |item, partial, scratch| {
        let ((bundle, piece), (queries, scores)) = (tasks[item], scratch.split_at_mut(slot));
        bundle.load_queries(s, queries);
        bundle.piece(s, piece, queries, scores, partial);
    });
    pool.run(bundles.len(), &|item, merged| {
        let first: usize = bundles[..item].iter().map(|bundle| bundle.pieces().len()).sum();
        merged[..slot].copy_from_slice(&shared[first * slot..][..slot]);
        for (piece, partial) in bundles[item].pieces().zip(shared.chunks(slot).skip(first)).skip(1)
        {
            bundles[item].merge(s, piece, partial, merged);
        }
        bundles[item].finish(s, merged, &out);
    });
}

/// A few rows of one run, with all the query heads that share one KV head.
struct Bundle<'a> {
    operands: Operands<'a>,
    run: Run<'a>,
    head: usize,
}

fn bundle<'a>(operands: Operands<'a>, runs: &[Run<'a>]) -> Vec<Bundle<'a>> {
    let heads = operands.layer.tile.heads;
    let rows = (BUNDLE / heads.group()).max(1);
    let mut bundles = Vec::new();
    for run in runs {
        for head in 0..heads.kv {
            bundles.extend(run.rows.clone().step_by(rows).map(|first| {
                let gained = if run.causal { first - run.rows.start } else { 0 };
                let keys = run.keys.start..run.keys.end + gained;
                let run = Run { rows: first..run.rows.end.min(first + rows), keys, ..*run };
                Bundle { operands, run, head }
            }));
        }
    }
    bundles
}

impl Bundle<'_> {
    fn tile(&self) -> Tile {
        self.operands.layer.tile
    }

    fn queries(&self) -> usize {
        self.run.rows.len() * self.tile().heads.group()
    }

    /// Where query number `query` is in `q`, and so where its result goes.
    #[inline(always)]
    fn place(&self, query: usize) -> usize {
        let heads = self.tile().heads;
        let (row, member) = (self.run.rows.start + query / heads.group(), query % heads.group());
        (row * heads.query + self.head * heads.group() + member) * heads.size
    }

    /// One past the last key that `query` sees.
    #[inline(always)]
    fn end(&self, query: usize) -> usize {
        self.run.keys.end + if self.run.causal { query / self.tile().heads.group() } else { 0 }
    }

    fn pieces(&self) -> Range<usize> {
        self.run.keys.start / PIECE..self.end(self.queries() - 1).div_ceil(PIECE)
    }

    /// The first query that sees any key of `piece`. All later ones do too.
    fn first_to_see(&self, piece: usize) -> usize {
        (piece * PIECE + 1).saturating_sub(self.run.keys.end) * self.tile().heads.group()
    }

    /// Copies the queries out, scaled so that their scores are exponents of two.
    fn load_queries<S: Simd>(&self, s: S, out: &mut [f32]) {
        let size = self.tile().heads.size;
        let scale = LOG2_E / (size as f32).sqrt();
        enter!(s, {
            for (query, out) in out.chunks_exact_mut(size).enumerate().take(self.queries()) {
                let (q, scale) = (&self.operands.q[self.place(query)..], s.splat(scale));
                match self.operands.layer.scales {
                    None => math::zip!(s, [q], out, |[q]| s.mul(q, scale)),
                    // The keys' offsets add the same to every score, which softmax ignores.
                    Some(scales) => {
                        let rows = [q, &scales.key_scale[self.head * size..]];
                        math::zip!(s, rows, out, |[q, k]| s.mul(s.mul(q, scale), k));
                    }
                }
            }
        });
    }

    /// Computes the partial result over `piece` of each query that sees some of it.
    fn piece<S: Simd>(&self, s: S, piece: usize, q: &[f32], scores: &mut [f32], out: &mut [f32]) {
        let (size, len) = (self.tile().heads.size, partial_len(self.tile()));
        let first_tile = self.run.keys.start.max(piece * PIECE) / LANES;
        let last_key = self.end(self.queries() - 1).min((piece + 1) * PIECE) - 1;
        let mut tiles = [0; PIECE_TILES];
        for (tile, index) in tiles.iter_mut().zip(first_tile..=last_key / LANES) {
            *tile = self.operands.layer.locate(self.run.blocks, self.head, index);
        }
        // A sequence's blocks are mostly evenly spaced, and its heads lie side by side in each.
        let (layer, blocks) = (self.operands.layer, self.run.blocks);
        let next = if piece + 1 < self.pieces().end {
            layer.locate(blocks, self.head, (piece + 1) * PIECE_TILES)
        } else {
            let head = (self.head + 1).min(self.tile().heads.kv - 1);
            layer.locate(blocks, head, self.run.keys.start / LANES)
        };
        let next = next as isize - tiles[0] as isize;
        for first in (self.first_to_see(piece)..self.queries()).step_by(BATCH) {
            let queries = first..self.queries().min(first + BATCH);
            let keys = first_tile * LANES..self.end(queries.end - 1).min(last_key + 1);
            let tiles = &tiles[..keys.len().div_ceil(LANES)];
            let batch = Batch { bundle: self, queries, keys, tiles, next };
            let (q, out) = (&q[first * size..], &mut out[first * len..]);
            if self.tile().int8 {
                batch.run::<S, tile::Bytes>(s, q, scores, out);
            } else {
                batch.run::<S, tile::F16>(s, q, scores, out);
            }
        }
    }

    /// Folds the results of `piece` into those of the pieces before it.
    fn merge<S: Simd>(&self, s: S, piece: usize, partial: &[f32], merged: &mut [f32]) {
        let (padded, len) = (self.tile().padded(), partial_len(self.tile()));
        let used = self.first_to_see(piece) * len..self.queries() * len;
        let (partial, merged) = (&partial[used.clone()], &mut merged[used]);

        enter!(s, {
            for (new, old) in partial.chunks_exact(len).zip(merged.chunks_exact_mut(len)) {
                let top = old[padded].max(new[padded]);
                let old_share = math::exp2(s, s.splat(old[padded] - top));
                let new_share = math::exp2(s, s.splat(new[padded] - top));
                // The sum of the weights is rescaled along with the values.
                for (new, old) in new.as_chunks().0.iter().zip(old.as_chunks_mut().0) {
                    let kept = s.mul(s.load(old), old_share);
                    *old = s.lanes(s.mul_add(s.load(new), new_share, kept));
                }
                old[padded] = top;
            }
        });
    }

    fn finish<S: Simd>(&self, s: S, merged: &[f32], out: &Disjoint<f32>) {
        let (Heads { size, .. }, padded) = (self.tile().heads, self.tile().padded());
        let results = merged.chunks_exact(partial_len(self.tile())).take(self.queries());
        enter!(s, {
            for (query, sums) in results.enumerate() {
                // SAFETY: runs do not share rows, so each query is in exactly one bundle.
                let out = unsafe { out.part(self.place(query), size) };
                let inverse = s.splat(sums[padded + 1].recip());
                match self.operands.layer.scales {
                    None => math::zip!(s, [sums], out, |[v]| s.mul(v, inverse)),
                    Some(scales) => {
                        let first = self.head * size;
                        let rows =
                            [sums, &scales.value_offset[first..], &scales.value_scale[first..]];
                        math::zip!(s, rows, out, |[v, offset, scale]| s
                            .mul(s.sub(s.mul(v, inverse), offset), scale));
                    }
                }
            }
        });
    }
}

/// A few queries against the keys of one piece that the last of them sees.
struct Batch<'a> {
    bundle: &'a Bundle<'a>,
    queries: Range<usize>,
    /// From the start of a tile. What lies past the end may be another request's.
    keys: Range<usize>,
    tiles: &'a [usize],
    /// How far from these tiles those of the next piece or head probably lie.
    next: isize,
}

impl Batch<'_> {
    fn run<S: Simd, P: Product<S>>(&self, s: S, q: &[f32], scores: &mut [f32], out: &mut [f32]) {
        let (tile, bytes, rows) =
            (self.bundle.tile(), self.bundle.operands.cache, self.queries.len());
        let (size, len, line) = (tile.heads.size, partial_len(tile), LANES * tile.element());

        // While the keys are read, the values beside them are prefetched.
        let keys = Lines {
            bytes,
            panels: self.tiles,
            runs: &[0],
            run_steps: size,
            steps: size,
            line_stride: line,
            ahead: tile.values_start() as isize,
        };
        let sums = Sums { values: scores, stride: PIECE, resume: false };
        tile::multiply::<S, P>(s, Inputs { words: q, rows, stride: size }, &keys, sums);

        enter!(s, {
            let rows = scores.chunks_exact_mut(PIECE).zip(out.chunks_exact_mut(len));
            for (query, (scores, out)) in self.queries.clone().zip(rows) {
                [out[tile.padded()], out[tile.padded() + 1]] = self.softmax(s, query, scores);
            }
        });

        // While the values are read, the keys that come next are.
        let panels: [_; MAX_HEAD / LANES] = std::array::from_fn(|i| tile.values_start() + i * line);
        let values = Lines {
            bytes,
            panels: &panels[..tile.padded() / LANES],
            runs: self.tiles,
            run_steps: LANES,
            steps: self.keys.len(),
            line_stride: tile.padded() * tile.element(),
            ahead: self.next - tile.values_start() as isize,
        };
        let sums = Sums { values: out, stride: len, resume: false };
        tile::multiply::<S, P>(s, Inputs { words: scores, rows, stride: PIECE }, &values, sums);
    }

    /// Turns scores into weights, zero for unseen keys. Returns the top score and their sum.
    #[inline(always)]
    fn softmax<S: Simd>(&self, s: S, query: usize, scores: &mut [f32]) -> [f32; 2] {
        let start = self.bundle.run.keys.start.saturating_sub(self.keys.start);
        let end = self.bundle.end(query).min(self.keys.end) - self.keys.start;
        let seen = &mut scores[..end.next_multiple_of(LANES)];
        self.rescale(s, self.bundle.tile().scales_start(), seen);
        fill(&mut seen[..start], f32::NEG_INFINITY);
        fill(&mut seen[end..], f32::NEG_INFINITY);

        let mut top = s.splat(f32::NEG_INFINITY);
        for lanes in seen.as_chunks().0 {
            top = s.max(top, s.load(lanes));
        }
        let (top, mut total) = (s.greatest(top), s.splat(0.0));
        for lanes in seen.as_chunks_mut().0 {
            let weights = math::exp2(s, s.sub(s.load(lanes), s.splat(top)));
            (total, *lanes) = (s.add(total, weights), s.lanes(weights));
        }
        self.rescale(s, self.bundle.tile().scales_start() + 4 * LANES, seen);
        fill(&mut scores[end..self.keys.len()], 0.0);
        [top, s.total(total)]
    }

    /// In an int8 cache, multiplies by the vector of scales that is at `offset` in each tile.
    #[inline(always)]
    fn rescale<S: Simd>(&self, s: S, offset: usize, scores: &mut [f32]) {
        if self.bundle.tile().int8 {
            for (lanes, start) in scores.as_chunks_mut().0.iter_mut().zip(self.tiles) {
                let scales = &self.bundle.operands.cache[start + offset..][..4 * LANES];
                *lanes = s.lanes(s.mul(s.load(lanes), bytemuck::pod_read_unaligned(scales)));
            }
        }
    }
}

/// Most of these are empty, and should not cost a call to `memset`.
#[inline(always)]
fn fill(scores: &mut [f32], value: f32) {
    if !scores.is_empty() {
        scores.fill(value);
    }
}
