//! The one inner loop, which serves linear layers and both products of attention.
//!
//! Its right-hand side is made of *panels*: sixteen outputs across the lanes, one *line* for each
//! step along the inputs. A step broadcasts a word of each input row and adds its product with
//! the line to that row's accumulator. No sum crosses lanes, so a row gets the same bits whether
//! it is alone or one of five hundred.

#![expect(unsafe_code, reason = "bounds are checked once, outside the loop")]

mod fetch;
pub mod squares;
pub mod widened;

use std::ops::Range;

use bytemuck::{Pod, cast};
use jumar_graph::Encoding;

pub use self::fetch::Ahead;
use self::fetch::Fetch;
use crate::simd::{LANES, Simd, Square, enter};

/// The most rows in a tile. Six rows by four panels, their lines and a broadcast take 29 of
/// AVX-512's 32 registers, and one more without VNNI; six by one take 15 of AVX2's 16.
pub const TILE_ROWS: usize = 6;

/// From this many rows on, the first tile's wait for memory is a small part of a product.
pub const MANY_ROWS: usize = 8 * TILE_ROWS;

/// Cuts `steps` into even chunks of at most `most`.
#[inline(always)]
pub fn chunks(steps: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let (all, end) = (steps.len().max(1), steps.end);
    let each = if all <= most { all } else { all.div_ceil(all.div_ceil(most)) };
    steps.step_by(each).map(move |start| start..end.min(start + each))
}

/// How a line of weights multiplies the inputs.
pub trait Product<S: Simd> {
    /// The bytes of a line.
    type Line: Pod;
    /// The words of each input row that one line consumes.
    const WORDS: usize = 1;
    /// Whether it is an [`F32`] product of weights that must first be converted.
    const WIDENS: bool = false;
    /// The matrix instruction that gives the same bits, if the CPU has one.
    const SQUARE: Option<Square> = None;

    /// What multiplies word number `word`.
    fn weights(s: S, line: &Self::Line, word: usize) -> S::V;

    #[inline(always)]
    fn accumulate(s: S, weights: S::V, word: S::V, sum: S::V) -> S::V {
        s.mul_add(weights, word, sum)
    }
}

/// f32 weights by f32 inputs.
pub struct F32;
/// f16 weights by f32 inputs.
pub struct F16;
/// Int8 weights by f32 inputs.
pub struct Bytes;
/// FP8 weights, in units of [`Encoding::E4M3_UNIT`], by f32 inputs.
pub struct E4m3;
/// Pairs of bf16 weights by two f32 inputs, or by a pair of bf16 where the CPU can.
pub struct Bf16;
/// Pairs of `i16` by a pair of `i16` where the CPU can, with `i32` sums, or else by two f32 inputs.
pub struct Shorts;
/// Fours of int8 weights by four bytes, with `i32` sums.
pub struct Int8Fours;
/// Pairs of int8 weights by a pair of `i16`, with `i32` sums.
pub struct Int8Pairs;

impl<S: Simd> Product<S> for F32 {
    type Line = [u8; 4 * LANES];

    #[inline(always)]
    fn weights(_: S, line: &Self::Line, _: usize) -> S::V {
        cast(*line)
    }
}

impl<S: Simd> Product<S> for F16 {
    type Line = [u8; 2 * LANES];
    const WIDENS: bool = true;

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, _: usize) -> S::V {
        s.widen_f16(line)
    }
}

impl<S: Simd> Product<S> for Bytes {
    type Line = [u8; LANES];
    const WIDENS: bool = true;

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, _: usize) -> S::V {
        s.widen_i8(line)
    }
}

impl<S: Simd> Product<S> for E4m3 {
    type Line = [u8; LANES];
    const WIDENS: bool = true;

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, _: usize) -> S::V {
        let mut halves = [0; LANES];
        for (half, &byte) in halves.iter_mut().zip(line) {
            *half = Encoding::e4m3_as_f16(byte);
        }
        s.widen_f16(&cast(halves))
    }
}

impl<S: Simd> Product<S> for Bf16 {
    type Line = [u8; 4 * LANES];
    const WORDS: usize = if S::DOT_BF16 { 1 } else { 2 };
    const WIDENS: bool = !S::DOT_BF16;
    const SQUARE: Option<Square> =
        if S::SQUARES && S::DOT_BF16 { Some(Square::Bf16) } else { None };

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, word: usize) -> S::V {
        match (S::DOT_BF16, word) {
            (true, _) => cast(*line),
            (false, 0) => s.shift_left(cast(*line), 16),
            (false, _) => s.and(cast(*line), 0xffff_0000),
        }
    }

    #[inline(always)]
    fn accumulate(s: S, weights: S::V, word: S::V, sum: S::V) -> S::V {
        if S::DOT_BF16 { s.dot_bf16(weights, word, sum) } else { s.mul_add(weights, word, sum) }
    }
}

impl Shorts {
    /// What the sums must be multiplied by.
    pub fn unit<S: Simd>() -> f32 {
        if S::DOT_SHORTS { 1.0 } else { 1.0 / 65536.0 }
    }

    /// A vector of sums, as floats.
    #[inline(always)]
    pub fn sums<S: Simd>(s: S, sums: &[f32; LANES]) -> S::V {
        if S::DOT_SHORTS { s.int_to_float(s.load(sums)) } else { s.load(sums) }
    }
}

impl<S: Simd> Product<S> for Shorts {
    type Line = [u8; 4 * LANES];
    const WORDS: usize = if S::DOT_SHORTS { 1 } else { 2 };

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, word: usize) -> S::V {
        match (S::DOT_SHORTS, word) {
            (true, _) => cast(*line),
            (false, 0) => s.int_to_float(s.shift_left(cast(*line), 16)),
            (false, _) => s.int_to_float(s.and(cast(*line), 0xffff_0000)),
        }
    }

    #[inline(always)]
    fn accumulate(s: S, weights: S::V, word: S::V, sum: S::V) -> S::V {
        if S::DOT_SHORTS { s.dot_shorts(weights, word, sum) } else { s.mul_add(weights, word, sum) }
    }
}

impl<S: Simd> Product<S> for Int8Fours {
    type Line = [u8; 4 * LANES];
    const SQUARE: Option<Square> = if S::SQUARES { Some(Square::Bytes) } else { None };

    #[inline(always)]
    fn weights(_: S, line: &Self::Line, _: usize) -> S::V {
        cast(*line)
    }

    #[inline(always)]
    fn accumulate(s: S, weights: S::V, word: S::V, sum: S::V) -> S::V {
        s.dot_int(weights, word, sum)
    }
}

impl<S: Simd> Product<S> for Int8Pairs {
    type Line = [u8; 2 * LANES];

    #[inline(always)]
    fn weights(s: S, line: &Self::Line, _: usize) -> S::V {
        s.widen_pairs(line)
    }

    #[inline(always)]
    fn accumulate(s: S, weights: S::V, word: S::V, sum: S::V) -> S::V {
        s.dot_int(weights, word, sum)
    }
}

/// The left-hand side: `rows` rows of 32-bit words, `stride` apart.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub words: &'a [f32],
    pub rows: usize,
    pub stride: usize,
}

/// The right-hand side. Step `i` of panel `p` is the line at byte
/// `panels[p] + runs[i / run_steps] + i % run_steps * stride`.
///
/// Weights are one run. Cached values are a run for each tile of the cache, wherever it lies.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub bytes: &'a [u8],
    pub panels: &'a [usize],
    pub runs: &'a [usize],
    pub run_steps: usize,
    pub steps: usize,
    pub stride: usize,
    pub ahead: Ahead,
}

impl<'a> Lines<'a> {
    /// One run of so many `steps`, from the start of each panel.
    pub fn of(
        bytes: &'a [u8],
        panels: &'a [usize],
        [steps, stride]: [usize; 2],
        ahead: Ahead,
    ) -> Self {
        Self { bytes, panels, runs: &[0], run_steps: steps, steps, stride, ahead }
    }
}

/// The result: a vector for each panel, in rows `stride` apart.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
    /// Go on from the sums that are there, rather than from zero.
    pub resume: bool,
}

/// Multiplies `inputs` by `lines`.
pub fn multiply<S: Simd, P: Product<S>>(s: S, inputs: Inputs, lines: &Lines, sums: Sums) {
    let (Some(panel), Some(run)) = (lines.panels.iter().max(), lines.runs.iter().max()) else {
        return;
    };
    let Some(last_row) = inputs.rows.checked_sub(1) else { return };
    let last_line = lines.run_steps.min(lines.steps).saturating_sub(1) * lines.stride;
    assert!(panel + run + last_line + size_of::<P::Line>() <= lines.bytes.len());
    assert!(last_row * inputs.stride + lines.steps * P::WORDS <= inputs.words.len());
    assert!(last_row * sums.stride + lines.panels.len() * LANES <= sums.values.len());
    assert!(lines.steps <= lines.runs.len() * lines.run_steps);

    let tiles = inputs.rows.div_ceil(TILE_ROWS);
    let mut row = 0;
    for index in 0..tiles {
        // Even tiles: 16 rows run faster as 6, 5, 5 than as 6, 6, 4.
        let rows = (inputs.rows - row).div_ceil(tiles - index);
        let tile = Tile {
            lines,
            inputs: inputs.words[row * inputs.stride..].as_ptr(),
            input_stride: inputs.stride,
            sums: sums.values[row * sums.stride..].as_mut_ptr(),
            sum_stride: sums.stride,
            resume: sums.resume,
            place: [index, tiles],
        };
        // SAFETY: the assertions cover the last row, line and sum that any tile touches.
        unsafe {
            match rows {
                1 => tile.rows::<S, P, 1>(s),
                2 => tile.rows::<S, P, 2>(s),
                3 => tile.rows::<S, P, 3>(s),
                4 => tile.rows::<S, P, 4>(s),
                5 => tile.rows::<S, P, 5>(s),
                _ => tile.rows::<S, P, TILE_ROWS>(s),
            }
        }
        row += rows;
    }
}

struct Tile<'a> {
    lines: &'a Lines<'a>,
    inputs: *const f32,
    input_stride: usize,
    sums: *mut f32,
    sum_stride: usize,
    resume: bool,
    /// Its number, and how many there are.
    place: [usize; 2],
}

impl Tile<'_> {
    /// Runs `R` rows against all panels, as many at a time as the registers hold.
    ///
    /// # Safety
    ///
    /// `R` rows of inputs and of sums, and all the lines, must be in bounds.
    #[inline(always)]
    unsafe fn rows<S: Simd, P: Product<S>, const R: usize>(&self, s: S) {
        let mut done = 0;
        while let left @ 1.. = self.lines.panels.len() - done {
            let fetch = |count| Fetch::new(self.lines, self.place, [done, count]);
            // SAFETY: the caller's promise, and there are as many panels left as each arm takes.
            done += unsafe {
                if const { 4 * R <= S::ACCUMULATORS } && left >= 4 {
                    match fetch(4) {
                        // Lower tiles are rarely sparse, and are spared the second copy of the loop.
                        fetch if const { R >= 4 } && fetch.is_sparse => {
                            enter!(s, self.run::<S, P, R, 4, 1>(s, done, fetch))
                        }
                        fetch => enter!(s, self.run::<S, P, R, 4, 4>(s, done, fetch)),
                    }
                } else if const { 2 * R < S::ACCUMULATORS } && left >= 2 {
                    enter!(s, self.run::<S, P, R, 2, 2>(s, done, fetch(2)))
                } else {
                    enter!(s, self.run::<S, P, R, 1, 1>(s, done, fetch(1)))
                }
            };
        }
    }

    /// Runs `R` rows against the `C` panels from `first` on, and returns `C`. It prefetches `F`
    /// lines in a step.
    ///
    /// # Safety
    ///
    /// As for [`rows`](Self::rows).
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    unsafe fn run<S: Simd, P: Product<S>, const R: usize, const C: usize, const F: usize>(
        &self,
        s: S,
        first: usize,
        fetch: Fetch,
    ) -> usize {
        let lines = self.lines;
        let mut panels = [0; C];
        panels.copy_from_slice(&lines.panels[first..first + C]);
        let home = |r: usize, c: usize| {
            self.sums.wrapping_add(r * self.sum_stride + (first + c) * LANES).cast::<S::V>()
        };

        // SAFETY: the caller's promise. Lines are arrays of bytes, so any address suits them.
        unsafe {
            let mut sums = [[s.splat(0.0); C]; R];
            if self.resume {
                for r in 0..R {
                    for c in 0..C {
                        sums[r][c] = home(r, c).read_unaligned();
                    }
                }
            }
            let (mut inputs, mut left) = (self.inputs, lines.steps);
            for &run in lines.runs {
                let mut line = lines.bytes.as_ptr().add(run);
                let mut ahead = line.wrapping_offset(fetch.ahead);
                let steps = left.min(lines.run_steps);
                for _ in 0..steps {
                    for word in 0..P::WORDS {
                        let mut weights = [s.splat(0.0); C];
                        for r in 0..R {
                            let x = s.splat(*inputs.add(r * self.input_stride + word));
                            for c in 0..C {
                                // Loaded late, so that a single row holds only one at a time.
                                if r == 0 {
                                    weights[c] = P::weights(s, &*line.add(panels[c]).cast(), word);
                                }
                                sums[r][c] = s.settle(P::accumulate(s, weights[c], x, sums[r][c]));
                            }
                        }
                    }
                    for f in 0..F {
                        s.prefetch(ahead.wrapping_add(panels[f]));
                    }
                    inputs = inputs.add(P::WORDS);
                    line = line.wrapping_add(lines.stride);
                    ahead = ahead.wrapping_add(fetch.pace);
                }
                left -= steps;
            }
            for r in 0..R {
                for c in 0..C {
                    home(r, c).write_unaligned(sums[r][c]);
                }
            }
        }
        C
    }
}
