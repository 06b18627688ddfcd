//! Attention over tiled keys and values, causal or within segments.
//!
//! Keys are taken in *pieces* that are cut at absolute positions. Each piece gets a softmax of
//! its own, and the pieces are merged in order. So the result does not depend on how a prompt was
//! chunked, nor on whether one thread took all the pieces or several shared them. No mask is
//! built, and memory does not grow with the number of keys.

#![expect(unsafe_code, reason = "threads write different heads of the same rows")]

mod batch;
mod bundles;
pub mod latent;
mod pieces;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use jumar_graph::{BlockId, Heads};

use self::batch::{Batch, Tiles};
use self::bundles::Row;
pub use self::pieces::SHARED_SCRATCH;
use self::pieces::{PIECE, Queries, STEP, TOP, TOTAL};
use super::kv::{Layer, MAX_HEAD, Scaling, Tile};
use super::rows::HeadRows;
use super::tile::{self, TILE_ROWS};
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

const PIECE_TILES: usize = PIECE / LANES;
/// Queries that take a piece from the cache together: all heads of a group, for several rows.
const BUNDLE: usize = 8 * TILE_ROWS;
/// Queries whose scores are held at once.
const BATCH: usize = 2 * TILE_ROWS;

/// Floats of scratch space that a thread needs.
pub fn scratch(tile: Tile) -> usize {
    BATCH * PIECE + 3 * BUNDLE.max(tile.heads.group()) * partial_len(tile)
}

/// See [`Queries`]. Queries are staged at the same length, with only a step.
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
    /// The most keys that a row sees. Once it has so many, each further row loses the oldest.
    pub window: usize,
    pub blocks: &'a [BlockId],
}

/// What a call attends with and to.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub q: HeadRows<'a>,
    /// Multiplies each product of a query and a key.
    pub scale: f64,
    pub layer: Layer<'a>,
    pub cache: &'a [u8],
    /// Gets each query's weight, if its result is to be merged with those over other keys.
    pub weights: Option<&'a Disjoint<'a, f32>>,
}

/// Fills the rows of `out` that `runs` cover, each of which must be in only one. `shared` is
/// scratch space for all threads.
pub fn attend<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    operands: Operands,
    runs: &[Run],
    out: &mut [f32],
    shared: &mut [f32],
) {
    assert!(runs.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
    let rows = bundles::rows(runs, &operands.layer);
    pieces::attend(s, pool, &bundles::bundle(&operands, &rows), out, shared);
}

/// A few rows, with all the query heads that share one KV head. Each row sees at least as far as
/// the one before. Their windows all begin in the same piece, so each merges the same pieces as it
/// would alone.
struct Bundle<'a> {
    operands: &'a Operands<'a>,
    rows: &'a [Row<'a>],
    head: usize,
    /// The first tile of the next bundle, which the same thread will probably take.
    next: usize,
}

impl Bundle<'_> {
    fn tile(&self) -> Tile {
        self.operands.layer.tile
    }

    fn queries(&self) -> usize {
        self.rows.len() * self.tile().heads.group()
    }

    /// For each query, its row and where it is in `q`, which is also where its result goes.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (heads, head) = (self.tile().heads, self.head);
        let members = head * heads.group()..(head + 1) * heads.group();
        self.rows.iter().flat_map(move |&Row { number, .. }| {
            let starts = members.clone().map(move |it| (number * heads.query + it) * heads.size);
            starts.map(move |start| (number, start..start + heads.size))
        })
    }

    /// Shows `hint` a place in each cache line of its queries, which are too scattered for the CPU to
    /// foresee.
    #[inline(always)]
    fn each_line(&self, hint: impl Fn(usize)) {
        let heads = self.tile().heads;
        let width = heads.group() * heads.size;
        for row in self.rows {
            let start = (row.number * heads.kv + self.head) * width;
            (start..start + width).step_by(LANES).for_each(&hint);
        }
    }

    /// The first row that sees any key of `piece`.
    fn first_seeing(&self, piece: usize) -> usize {
        self.rows.partition_point(|row| row.keys.end <= piece * PIECE)
    }

    /// The tile with which `row` begins `piece`.
    fn first_tile(&self, row: &Row, piece: usize) -> usize {
        self.operands.layer.locate(row.blocks, self.head, row.within(piece).start / LANES)
    }

    /// The tile that is probably read after the rows before number `row` have taken `piece`.
    fn tile_after(&self, row: usize, piece: usize) -> usize {
        match (self.rows.get(row), self.rows.get(self.first_seeing(piece + 1))) {
            (Some(row), _) => self.first_tile(row, piece),
            (None, Some(row)) => self.first_tile(row, piece + 1),
            (None, None) => self.next,
        }
    }
}

impl Queries for Bundle<'_> {
    fn slot(&self) -> usize {
        self.queries() * self.partial_len()
    }

    fn partial_len(&self) -> usize {
        partial_len(self.tile())
    }

    fn pieces(&self) -> Range<usize> {
        self.rows[0].keys.start / PIECE..self.rows[self.rows.len() - 1].keys.end.div_ceil(PIECE)
    }

    fn seeing(&self, piece: usize) -> Range<usize> {
        self.first_seeing(piece) * self.tile().heads.group()..self.queries()
    }

    fn prefetch<S: Simd>(&self, s: S, out: &Disjoint<f32>) {
        self.each_line(|at| {
            s.prefetch(self.operands.q.x.as_ptr().wrapping_add(at).cast());
            s.claim(out.address(at).cast());
        });
    }

    /// They are as far apart as partial results. After each is the step that makes its scores
    /// exponents of two.
    fn load_queries<S: Simd>(&self, s: S, out: &mut [f32]) {
        let (tile, size) = (self.tile(), self.tile().heads.size);
        let (rows, mut room) = (out.chunks_exact_mut(partial_len(tile)), [0.0; 2 * MAX_HEAD]);
        enter!(s, {
            for (place, out) in self.places().zip(rows) {
                let q = self.operands.q.head(s, place, &mut room);
                let (words, figures) = out.split_at_mut(tile.padded());
                figures[STEP] = LOG2_E / self.operands.scale.recip() as f32;
                if tile.multiplies_shorts::<S>() {
                    let (own_step, inverse) = math::unit_step(s, q);
                    for (q, out) in q.chunks(LANES).zip(cast_slice_mut(words)) {
                        *out = math::round_to_shorts(s, s.load_part(q), inverse);
                    }
                    figures[STEP] *= own_step;
                } else if let Some(scales) = self.operands.layer.scales {
                    // The keys' offsets add the same to every score, which softmax ignores.
                    let rows = [q, &scales.keys()[self.head * size..]];
                    math::zip!(s, rows, &mut words[..size], |[q, k]| s.mul(q, k));
                } else {
                    for (q, out) in q.chunks(LANES).zip(words.as_chunks_mut().0) {
                        *out = s.lanes(s.load_part(q));
                    }
                }
            }
        });
    }

    fn piece<S: Simd>(&self, s: S, piece: usize, q: &[f32], scores: &mut [f32], out: &mut [f32]) {
        let (len, group) = (partial_len(self.tile()), self.tile().heads.group());
        let (layer, mut done) = (&self.operands.layer, self.first_seeing(piece));
        for rows in self.rows[done..].chunk_by(|a, b| a.leads_to(b, piece, layer)) {
            let (last, start) = (&rows[rows.len() - 1], rows[0].within(piece).start);
            let tiles = Tiles::new(s, self, last.blocks, start..last.within(piece).end);
            let (first, queries) = (done * group, rows.len() * group);
            done += rows.len();
            // A sequence's blocks are mostly evenly spaced, so one distance serves for all the tiles.
            let next = self.tile_after(done, piece) as isize - tiles.starts[0] as isize;
            for query in (0..queries).step_by(BATCH) {
                let (count, mut seen) = (BATCH.min(queries - query), [const { 0..0 }; BATCH]);
                for (seen, query) in seen[..count].iter_mut().zip(query..) {
                    let keys = rows[query / group].within(piece);
                    *seen = keys.start - tiles.first_key..keys.end - tiles.first_key;
                }
                let batch = Batch { bundle: self, seen: &seen[..count], tiles: &tiles, next };
                let (q, out) = (&q[(first + query) * len..], &mut out[(first + query) * len..]);
                if self.tile().int8 {
                    batch.run::<S, tile::Bytes>(s, q, scores, out);
                } else {
                    batch.run::<S, tile::Shorts>(s, q, scores, out);
                }
            }
        }
    }

    fn finish<S: Simd>(&self, s: S, merged: &[f32], out: &Disjoint<f32>) {
        let (Heads { size, .. }, padded) = (self.tile().heads, self.tile().padded());
        let results = merged.chunks_exact(partial_len(self.tile()));
        enter!(s, {
            for ((_, place), sums) in self.places().zip(results) {
                // SAFETY: runs do not share rows, so each query is in exactly one bundle.
                let out = unsafe { out.part(place.start, size) };
                if let Some(weights) = self.operands.weights {
                    // SAFETY: the same holds for its weight.
                    let own = unsafe { weights.part(place.start / size, 1) };
                    own[0] = pieces::weight(&sums[padded..]);
                }
                let inverse = s.splat(sums[padded + TOTAL].recip());
                match self.operands.layer.scales {
                    None | Some(Scaling::Balanced(_)) => {
                        math::zip!(s, [sums], out, |[v]| s.mul(v, inverse));
                    }
                    Some(Scaling::Calibrated(scales)) => {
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
