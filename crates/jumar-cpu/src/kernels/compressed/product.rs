//! The product of a compressed block.
//!
//! The first tile of rows restores the lines in registers as they stream in. If there are more rows,
//! it also leaves a copy for their tiles. All add the same products in the same order.

#![expect(unsafe_code, reason = "the bounds of inputs are checked once, outside the loop")]

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{Block, GROUP, LINE, Line, PANELS};
use crate::kernels::tile::{self, Bf16, Inputs, Lines, Product, Sums, TILE_ROWS};
use crate::simd::{LANES, Simd, enter};

/// The most rounds that are copied at a time.
const CHUNK_ROUNDS: usize = 128;
/// The most for a few tiles of rows, which gain more from a copy that stays in the first-level cache
/// than they lose by more passes over their sums.
const CACHED_ROUNDS: usize = 24;

/// Floats of scratch space. The spare line keeps the panels of a copy out of the same cache sets.
pub const fn scratch() -> usize {
    PANELS * (CHUNK_ROUNDS * GROUP + 1) * LANES
}

/// The rows of the first tile, whose sums for a whole block the registers must hold.
const fn first_rows<S: Simd>() -> usize {
    if S::ACCUMULATORS >= PANELS * TILE_ROWS { TILE_ROWS } else { 1 }
}

/// Sets `sums`, which has four vectors for each row of `x`, to its product by `panels` of `block`.
pub fn multiply<S: Simd>(
    s: S,
    (mut block, panels): (Block, &Range<usize>),
    x: Inputs,
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    let panels = panels.start % PANELS..panels.start % PANELS + panels.len();
    let (rounds, words) = (block.plain.len(), GROUP * <Bf16 as Product<S>>::WORDS);
    assert!(x.rows * x.stride <= x.words.len() && rounds * words <= x.stride);
    let mut first = FirstTile { block: &mut block, panels, rounds, x, sums, resume: false };
    // SAFETY: the assertion covers every round of every row.
    unsafe {
        match x.rows {
            0 => {}
            1 => first.stream::<S, 1>(s),
            rows if rows > first_rows::<S>() => first.copy_and_multiply(s, scratch),
            2 => first.stream::<S, 2>(s),
            3 => first.stream::<S, 3>(s),
            4 => first.stream::<S, 4>(s),
            5 => first.stream::<S, 5>(s),
            _ => first.stream::<S, TILE_ROWS>(s),
        }
    }
}

/// The first rows of `x`, and the next so many `rounds` of a block.
struct FirstTile<'a, 'b> {
    block: &'a mut Block<'b>,
    panels: Range<usize>,
    rounds: usize,
    x: Inputs<'a>,
    sums: &'a mut [f32],
    resume: bool,
}

impl FirstTile<'_, '_> {
    /// # Safety
    ///
    /// `x` must have `R` rows, with the words of all the rounds.
    unsafe fn stream<S: Simd, const R: usize>(&mut self, s: S) {
        if const { R <= first_rows::<S>() } {
            // In whole rounds, so that an item of fewer panels prefetches its own.
            let ahead = (PANELS * S::STREAM_AHEAD).next_multiple_of(PANELS * (GROUP - 1) * LINE);
            // SAFETY: the caller's promise.
            enter!(s, unsafe {
                self.run::<S, R>(
                    s,
                    #[inline(always)]
                    |_, _, _, from| {
                        for line in 0..GROUP - 1 {
                            s.prefetch(from.wrapping_add(ahead + line * LINE));
                        }
                    },
                )
            });
        }
    }

    /// # Safety
    ///
    /// `x` must have more than [`first_rows`], with the words of all the rounds.
    unsafe fn copy_and_multiply<S: Simd>(&mut self, s: S, scratch: &mut [f32]) {
        let most = if self.x.rows < 8 * TILE_ROWS { CACHED_ROUNDS } else { CHUNK_ROUNDS };
        let (mut left, done) = (self.rounds, first_rows::<S>());
        while left > 0 {
            self.rounds = left.div_ceil(left.div_ceil(most));
            let (steps, start) = (GROUP * self.rounds, self.panels.start);
            let copy: &mut [Line] = cast_slice_mut(&mut scratch[..PANELS * (steps + 1) * LANES]);
            let (to, next) = (copy.as_mut_ptr(), self.rounds * PANELS * (GROUP - 1) * LINE);
            // This tile prefetches a third of the next chunk, and the others the rest.
            let mut ahead = self.block.lines.as_ptr().cast::<u8>().wrapping_add(next);
            let keep = |round: usize, panel: usize, lines: [S::V; GROUP], _| {
                let at = (panel - start) * (steps + 1) + GROUP * round;
                // SAFETY: the copy has room for every round of every panel.
                unsafe { to.add(at).cast::<[S::V; GROUP]>().write_unaligned(lines) };
                s.prefetch(ahead);
                ahead = ahead.wrapping_add(LINE);
            };
            // SAFETY: the caller's promise.
            enter!(s, unsafe {
                if const { first_rows::<S>() == TILE_ROWS } {
                    self.run::<S, TILE_ROWS>(s, keep)
                } else {
                    self.run::<S, 1>(s, keep)
                }
            });

            let panels: [_; PANELS] = std::array::from_fn(|panel| panel * (steps + 1) * LINE);
            let (bytes, panels) = (cast_slice(copy), &panels[..self.panels.len()]);
            let lines = Lines { bytes, panels, runs: &[0], run_steps: steps, steps, ahead: 0 };
            let (Inputs { words, rows, stride }, width) = (self.x, PANELS * LANES);
            let rest = Inputs { words: &words[done * stride..], rows: rows - done, stride };
            let values = &mut self.sums[done * width..];
            let sums = Sums { values, stride: width, resume: self.resume };
            tile::multiply_fetching::<S, Bf16>(s, rest, &lines, sums, (ahead, next * 2 / 3));
            self.x.words = &words[steps * <Bf16 as Product<S>>::WORDS..];
            (self.resume, left) = (true, left - self.rounds);
        }
    }

    /// Multiplies `R` rows, and shows each group to `also`.
    ///
    /// # Safety
    ///
    /// As for [`stream`](Self::stream).
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    unsafe fn run<S: Simd, const R: usize>(
        &mut self,
        s: S,
        mut also: impl FnMut(usize, usize, [S::V; GROUP], *const u8),
    ) {
        let words = <Bf16 as Product<S>>::WORDS;
        let (inputs, stride) = (self.x.words.as_ptr(), self.x.stride);
        let homes = &mut self.sums.as_chunks_mut::<LANES>().0.as_chunks_mut::<PANELS>().0[..R];
        // A panel's sums are in its own place here, and `sums` has those of `panels` first.
        let (mut sums, turn) = ([[s.splat(0.0); PANELS]; R], PANELS - self.panels.start);
        if self.resume {
            for r in 0..R {
                for c in 0..PANELS {
                    sums[r][c] = s.load(&homes[r][(c + turn) % PANELS]);
                }
            }
        }
        self.block.read(
            s,
            (self.rounds, &self.panels),
            #[inline(always)]
            |round, c, lines, from| {
                also(round, c, lines, from);
                for step in 0..GROUP {
                    for word in 0..words {
                        let weights = <Bf16 as Product<S>>::weights(s, &cast(lines[step]), word);
                        let at = (GROUP * round + step) * words + word;
                        for r in 0..R {
                            // SAFETY: the caller's promise.
                            let x = s.splat(unsafe { *inputs.add(r * stride + at) });
                            sums[r][c] = s.settle(Bf16::accumulate(s, weights, x, sums[r][c]));
                        }
                    }
                }
            },
        );
        for r in 0..R {
            for c in 0..PANELS {
                homes[r][(c + turn) % PANELS] = s.lanes(sums[r][c]);
            }
        }
    }
}
