//! The inner loop of four-bit products.
//!
//! A few rows unpack each line as they stream it from memory. More share one unpacked copy of a
//! few runs, which stays in the first-level cache.

#![expect(unsafe_code, reason = "the bounds of inputs and sums are checked once, outside the loop")]

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use super::codebook::TABLE;
use super::{Blocks, DEPTH, EXCESS, LINE, PANELS, Runs, WIDTH, Walk};
use crate::kernels::tile::{Inputs, TILE_ROWS};
use crate::simd::{LANES, Simd, enter};

/// The most inputs whose weights are unpacked at a time. They then take 16 KiB.
const CHUNK: usize = 256;
/// The most rows that unpack weights as they go. With registers for their sums, a whole tile does.
const FEW_ROWS: usize = 3;
/// Floats of scratch space, for a chunk and the scales of its runs.
pub const SCRATCH: usize = CHUNK * WIDTH / 4 + CHUNK / 32 * WIDTH;

type Line = [u8; LINE];

/// In each byte, the number of its lane.
const OWN_LANE: [u32; LANES] = {
    let (mut lanes, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        lanes[lane] = 0x0101_0101 * lane as u32;
        lane += 1;
    }
    lanes
};

/// A way in which runs are stored.
trait Source {
    /// The lines of a step.
    type Step: Pod;

    /// What [`weights`](Self::weights) needs to know about a group of one panel.
    #[inline(always)]
    fn key<S: Simd>(s: S, _header: &[u8], _panel: usize) -> S::V {
        s.splat(0.0)
    }

    /// The first four weights of each output of a panel, or the second four.
    fn weights<S: Simd>(s: S, key: S::V, step: &Self::Step, panel: usize, half: usize) -> S::V;

    fn scale<S: Simd>(s: S, header: &[u8], panel: usize) -> S::V;
}

/// A checkpoint's nibbles.
struct Even;
/// Indices into the codebook.
struct Coded;
/// Either, unpacked.
struct Wide;

#[inline(always)]
fn nibbles<S: Simd>(s: S, line: &Line, half: usize) -> S::V {
    s.and(if half == 0 { cast(*line) } else { s.shift_right(cast(*line), 4) }, 0x0f0f_0f0f)
}

impl Source for Even {
    type Step = [Line; PANELS];

    /// What to add to a nibble, in each byte.
    #[inline(always)]
    fn key<S: Simd>(s: S, header: &[u8], panel: usize) -> S::V {
        match header.as_chunks().0.get(2 * PANELS + panel) {
            Some(lifts) => s.look_up(lifts, cast(OWN_LANE)),
            None => cast([EXCESS - 8; LINE]),
        }
    }

    #[inline(always)]
    fn weights<S: Simd>(s: S, lift: S::V, step: &Self::Step, panel: usize, half: usize) -> S::V {
        s.add_int(nibbles(s, &step[panel], half), lift)
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, header: &[u8], panel: usize) -> S::V {
        s.widen_f16(&header.as_chunks().0[panel])
    }
}

impl Source for Coded {
    type Step = [Line; PANELS];

    #[inline(always)]
    fn weights<S: Simd>(s: S, _: S::V, step: &Self::Step, panel: usize, half: usize) -> S::V {
        s.look_up(&TABLE, nibbles(s, &step[panel], half))
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, header: &[u8], panel: usize) -> S::V {
        s.widen_i8(&header.as_chunks().0[panel])
    }
}

impl Source for Wide {
    type Step = [[Line; 2]; PANELS];

    #[inline(always)]
    fn weights<S: Simd>(_: S, _: S::V, step: &Self::Step, panel: usize, half: usize) -> S::V {
        cast(step[panel][half])
    }

    #[inline(always)]
    fn scale<S: Simd>(_: S, header: &[u8], panel: usize) -> S::V {
        cast(header.as_chunks::<LINE>().0[panel])
    }
}

/// Sets `sums`, [`WIDTH`] for each row of `x`, to the product by block number `block` of the matrix
/// `bytes`, before the row's step and the block's [`bias_and_scale`](Blocks::bias_and_scale).
pub fn multiply<S: Simd>(
    s: S,
    (blocks, bytes, block): (Blocks, &[u8], usize),
    x: Inputs,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    let block = &bytes[block * blocks.block_bytes()..][..blocks.block_bytes()];
    assert!(blocks.runs.words() < x.stride && x.rows * x.stride <= x.words.len());
    assert!(sums.len() == x.rows * WIDTH);
    sums.fill(0.0);
    let whole = Tile {
        runs: blocks.runs,
        bytes: block,
        walk: blocks.walk(),
        inputs: x.words.as_ptr(),
        stride: x.stride,
        sums: sums.as_mut_ptr(),
        fetch: (block.as_ptr(), 0),
    };
    // SAFETY: the assertions cover every run of every row.
    unsafe {
        match blocks.is_coded {
            true => whole.add::<S, Coded>(s, x.rows, scratch),
            false => whole.add::<S, Even>(s, x.rows, scratch),
        }
    }
}

/// Whether the registers hold the integer sums of [`FEW_ROWS`] by a whole block, and their totals
/// too. Tiles are then no higher. Twice the rows, with totals in memory, spent as long on storing
/// those as on the products on Zen 5.
const fn holds_totals<S: Simd>() -> bool {
    2 * FEW_ROWS * PANELS <= S::ACCUMULATORS
}

impl Walk {
    #[inline(always)]
    fn of_a_copy(runs: Runs) -> Self {
        let (header_bytes, run_bytes) = (PANELS * LINE, runs.len * WIDTH);
        Self { header_bytes, run_bytes, per_group: 1, ..Self::default() }
    }
}

/// Some runs, and the first row that they multiply.
#[derive(Clone, Copy)]
struct Tile<'a> {
    runs: Runs,
    bytes: &'a [u8],
    walk: Walk,
    inputs: *const f32,
    stride: usize,
    sums: *mut f32,
    /// If `bytes` are a copy: where to begin prefetching, and how many lines for each run.
    fetch: (*const u8, usize),
}

impl Tile<'_> {
    /// Adds the products of so many rows to their sums.
    ///
    /// # Safety
    ///
    /// Their inputs and their sums must be in bounds.
    unsafe fn add<S: Simd, W: Source>(&self, s: S, rows: usize, scratch: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match rows {
                0 => {}
                1 => self.rows::<S, W, 1>(s),
                2 => self.rows::<S, W, 2>(s),
                FEW_ROWS => self.rows::<S, W, FEW_ROWS>(s),
                4 if const { holds_totals::<S>() } => self.rows::<S, W, 4>(s),
                5 if const { holds_totals::<S>() } => self.rows::<S, W, 5>(s),
                TILE_ROWS if const { holds_totals::<S>() } => self.rows::<S, W, TILE_ROWS>(s),
                _ => self.in_chunks::<S, W>(s, rows, scratch),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`add`](Self::add), and there are more than [`FEW_ROWS`].
    unsafe fn in_chunks<S: Simd, W: Source>(&self, s: S, rows: usize, scratch: &mut [f32]) {
        let tiles = rows.div_ceil(if holds_totals::<S>() { FEW_ROWS } else { TILE_ROWS });
        let (runs, mut walk) = (self.runs, self.walk);
        let each = runs.count.div_ceil(runs.slots().div_ceil(CHUNK));

        let wide: &mut [Line] = cast_slice_mut(&mut scratch[..SCRATCH]);
        for first in (0..runs.count).step_by(each) {
            let (count, start) = (each.min(runs.count - first), walk.at);
            enter!(s, self.unpack::<S, W>(s, (&mut walk, count), wide));
            // Each tile prefetches its share of as much again, a whole chunk further on.
            let ahead = self.bytes.as_ptr().wrapping_add(start + CHUNK * WIDTH * 5 / 8);
            let pace = ((walk.at - start) / LINE).div_ceil(tiles * count);
            let mut row = 0;
            for index in 0..tiles {
                let tile = Tile {
                    runs: Runs { count, ..runs },
                    bytes: cast_slice(wide),
                    walk: Walk::of_a_copy(runs),
                    inputs: self.inputs.wrapping_add(row * self.stride + first * runs.words_each()),
                    stride: self.stride,
                    sums: self.sums.wrapping_add(row * WIDTH),
                    fetch: (ahead.wrapping_add(index * count * pace * LINE), pace),
                };
                let height = (rows - row).div_ceil(tiles - index);
                // SAFETY: the caller's promise. Even tiles of so many rows have two or more each.
                unsafe {
                    match height {
                        2 => tile.rows::<S, Wide, 2>(s),
                        _ if height == FEW_ROWS || const { holds_totals::<S>() } => {
                            tile.rows::<S, Wide, FEW_ROWS>(s)
                        }
                        4 => tile.rows::<S, Wide, 4>(s),
                        5 => tile.rows::<S, Wide, 5>(s),
                        _ => tile.rows::<S, Wide, TILE_ROWS>(s),
                    }
                }
                row += height;
            }
        }
    }

    /// Copies the next `count` runs as [`Wide`] reads them.
    #[inline(always)]
    fn unpack<S: Simd, W: Source>(
        &self,
        s: S,
        (walk, count): (&mut Walk, usize),
        wide: &mut [Line],
    ) {
        let copies = wide.chunks_exact_mut(PANELS + 2 * PANELS * self.runs.len / DEPTH);
        for (copy, (header, lines)) in copies.take(count).zip(walk) {
            let header = &self.bytes[header..][..self.walk.header_bytes];
            let (steps, (scales, copy)) = (self.steps::<W>(lines), copy.split_at_mut(PANELS));
            let mut keys = [s.splat(0.0); PANELS];
            for (panel, (scale, key)) in scales.iter_mut().zip(&mut keys).enumerate() {
                (*scale, *key) = (cast(W::scale(s, header, panel)), W::key(s, header, panel));
            }
            for (step, copy) in steps.iter().zip(copy.as_chunks_mut::<{ 2 * PANELS }>().0) {
                for (at, line) in copy.iter_mut().enumerate() {
                    *line = cast(W::weights(s, keys[at / 2], step, at / 2, at % 2));
                }
            }
        }
    }

    #[inline(always)]
    fn steps<W: Source>(&self, start: usize) -> &[W::Step] {
        cast_slice(&self.bytes[start..][..self.runs.len / DEPTH * size_of::<W::Step>()])
    }

    /// # Safety
    ///
    /// `R` rows of inputs and of sums must be in bounds.
    #[inline(always)]
    unsafe fn rows<S: Simd, W: Source, const R: usize>(&self, s: S) {
        // SAFETY: the caller's promise.
        unsafe {
            match (const { PANELS * R <= S::ACCUMULATORS }, self.runs.per_token) {
                (true, true) => enter!(s, self.add_runs::<S, W, R, PANELS, true>(s)),
                (true, false) => enter!(s, self.add_runs::<S, W, R, PANELS, false>(s)),
                (false, true) => enter!(s, self.add_runs::<S, W, R, 1, true>(s)),
                (false, false) => enter!(s, self.add_runs::<S, W, R, 1, false>(s)),
            }
        }
    }

    /// Takes `R` rows through every run, `C` panels at a time.
    ///
    /// # Safety
    ///
    /// As for [`rows`](Self::rows).
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    unsafe fn add_runs<
        S: Simd,
        W: Source,
        const R: usize,
        const C: usize,
        const PER_TOKEN: bool,
    >(
        self,
        s: S,
    ) {
        let is_streamed = const { size_of::<W::Step>() == PANELS * LINE };
        let stream = |from: *const u8, line: usize| {
            s.prefetch(from.wrapping_add(line * LINE + PANELS * S::STREAM_AHEAD));
        };
        let (mut inputs, (mut ahead, pace)) = (self.inputs, self.fetch);
        let home = self.sums.cast::<[[S::V; PANELS]; R]>();
        // SAFETY: the caller's promise.
        let mut totals = unsafe { home.read_unaligned() };
        // Told that a copy's runs are all alike, the compiler keeps the whole loop in registers.
        let walk = if is_streamed { self.walk } else { Walk::of_a_copy(self.runs) };
        for (header, lines) in walk.take(self.runs.count) {
            let header = &self.bytes[header..][..walk.header_bytes];
            let steps = self.steps::<W>(lines);
            if is_streamed {
                (0..header.len() / LINE).for_each(|line| stream(header.as_ptr(), line));
            } else {
                for _ in 0..pace {
                    s.prefetch(ahead);
                    ahead = ahead.wrapping_add(LINE);
                }
            }
            // SAFETY: the caller's promise.
            let word = |r: usize, word: usize| unsafe { *inputs.add(r * self.stride + word) };
            for first in (0..PANELS / C).map(|pass| pass * C) {
                let (mut sums, mut keys) = ([[s.splat(0.0); C]; R], [s.splat(0.0); C]);
                for c in 0..C {
                    keys[c] = W::key(s, header, first + c);
                }
                for r in 0..R {
                    sums[r] = [s.splat(word(r, 0)); C];
                }
                for (index, step) in steps.iter().enumerate() {
                    for half in 0..2 {
                        let mut weights = [s.splat(0.0); C];
                        for r in 0..R {
                            let x = s.splat(word(r, 2 + 2 * index + half));
                            for c in 0..C {
                                if r == 0 {
                                    weights[c] = W::weights(s, keys[c], step, first + c, half);
                                }
                                sums[r][c] = s.settle(s.dot_small(weights[c], x, sums[r][c]));
                            }
                        }
                    }
                    if is_streamed {
                        (first..first + C).for_each(|line| stream((&raw const *step).cast(), line));
                    }
                }
                for c in 0..C {
                    let scale = W::scale(s, header, first + c);
                    for r in 0..R {
                        let scale =
                            if PER_TOKEN { scale } else { s.mul(scale, s.splat(word(r, 1))) };
                        let (sum, total) = (s.int_to_float(sums[r][c]), &mut totals[r][first + c]);
                        *total = s.settle(s.mul_add(sum, scale, *total));
                    }
                }
            }
            inputs = inputs.wrapping_add(self.runs.words_each());
        }
        // SAFETY: the caller's promise.
        unsafe { home.write_unaligned(totals) };
    }
}
