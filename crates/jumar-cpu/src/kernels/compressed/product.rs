//! The product of a compressed block.
//!
//! A tile of rows restores the lines in registers as they stream in. Where that would slow its products,
//! only the first tile does, and leaves a copy for the others. All add the same products in the same order.

#![expect(unsafe_code, reason = "the bounds of inputs are checked once, outside the loop")]

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{Block, GROUP, Half, LINE, Line, PANELS};
use crate::kernels::tile::{self, Ahead, Bf16, Inputs, Lines, Product, Sums, TILE_ROWS};
use crate::simd::{LANES, Simd, enter};

/// The bytes of a group that is not plain, and of a round of those.
const PACKED: usize = (GROUP - 1) * LINE;
const ROUND: usize = PANELS * PACKED;
const WIDTH: usize = PANELS * LANES;
/// The most rounds that all tiles take before the next.
const CHUNK_ROUNDS: usize = 128;
/// The most for a few tiles, which gain more from a chunk that stays in the first-level cache than they
/// lose by more passes over their sums.
const CACHED_ROUNDS: usize = 24;

/// Floats of scratch space.
pub const fn scratch() -> usize {
    CHUNK_ROUNDS * GROUP * WIDTH
}

/// The most rows in a tile that restores, whose sums for a whole block the registers must hold.
const fn height<S: Simd>() -> usize {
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
    let panels = &(panels.start % PANELS..panels.start % PANELS + panels.len());
    let (all, words) = (block.plain.len(), GROUP * <Bf16 as Product<S>>::WORDS);
    let tiles @ 1.. = x.rows.div_ceil(height::<S>()) else { return };
    let most = match x.rows {
        _ if tiles == 1 => all,
        ..tile::MANY_ROWS => CACHED_ROUNDS,
        _ => CHUNK_ROUNDS,
    };
    for rounds in tile::chunks(0..all, most) {
        let x = Inputs { words: &x.words[rounds.start * words..], ..x };
        let sums = Sums { values: sums, stride: WIDTH, resume: rounds.start > 0 };
        let chunk = Chunk { block, panels, rounds: rounds.len(), x, sums };
        // Beside products of bf16, restoring takes only pipes that would be idle. And a copy does not
        // pay for a single further tile.
        block = if S::DOT_BF16 || tiles <= 2 {
            chunk.restore_for_each(s, tiles)
        } else {
            chunk.restore_once(s, scratch)
        };
    }
}

/// Some rows, and the next so many `rounds` of a block. Its methods return the rest of the block.
struct Chunk<'a, 'b> {
    block: Block<'b>,
    panels: &'a Range<usize>,
    rounds: usize,
    x: Inputs<'a>,
    sums: Sums<'a>,
}

impl<'b> Chunk<'_, 'b> {
    fn rows(&mut self, rows: Range<usize>) -> Chunk<'_, 'b> {
        let words = &self.x.words[rows.start * self.x.stride..];
        let values = &mut self.sums.values[rows.start * WIDTH..];
        let (x, sums) =
            (Inputs { words, rows: rows.len(), ..self.x }, Sums { values, ..self.sums });
        Chunk { x, sums, ..*self }
    }

    /// The `tiles` share the prefetching of the next chunk. A single one, or a few with only some of the
    /// panels, stay a few whole rounds ahead instead, and so prefetch only their own groups.
    fn restore_for_each<S: Simd>(mut self, s: S, tiles: usize) -> Block<'b> {
        let (rows, mut rest) = (self.x.rows, self.block);
        let is_partial = self.panels.len() < self.block.biases.len() && rows < tile::MANY_ROWS;
        let shares = if is_partial { 1 } else { tiles };
        let pace = PACKED.div_ceil(shares);
        for tile in 0..tiles {
            let mut ahead = match shares {
                1 => (PANELS * S::STREAM_AHEAD).next_multiple_of(ROUND),
                _ => self.rounds * (ROUND + tile * PANELS * pace),
            };
            rest = self.rows(tile * rows / tiles..(tile + 1) * rows / tiles).tile(
                s,
                #[inline(always)]
                move |half| {
                    let from = half.group.wrapping_add(ahead);
                    if half.is_first() {
                        s.prefetch(from);
                        s.prefetch(from.wrapping_add(LINE));
                    } else {
                        s.prefetch(from.wrapping_add(2 * LINE));
                        ahead -= PACKED - pace;
                    }
                },
            );
        }
        rest
    }

    /// The first tile prefetches a third of the next chunk, and the others the rest.
    fn restore_once<S: Simd>(mut self, s: S, scratch: &mut [f32]) -> Block<'b> {
        let (steps, next) = (GROUP * self.rounds, self.rounds * ROUND);
        let copy: &mut [Line] = cast_slice_mut(&mut scratch[..steps * WIDTH]);
        let (to, start) = (copy.as_mut_ptr(), self.block.lines.as_ptr().cast::<u8>());
        let mut ahead = start.wrapping_add(next);
        let rest = self.rows(0..height::<S>()).tile(
            s,
            #[inline(always)]
            move |half| {
                for (step, line) in (half.step..).zip(half.lines) {
                    // SAFETY: the copy has room for every step of every panel.
                    unsafe {
                        to.add(step * PANELS + half.panel).cast::<S::V>().write_unaligned(line)
                    };
                }
                if half.is_first() {
                    s.prefetch(ahead);
                    ahead = ahead.wrapping_add(LINE);
                }
            },
        );

        let panels: [_; PANELS] = std::array::from_fn(|panel| panel * LINE);
        let ahead = Ahead::Span(start.wrapping_add(next + next / 3), next * 2 / 3);
        let (panels, shape) = (&panels[self.panels.clone()], [steps, PANELS * LINE]);
        let Chunk { x, sums, .. } = self.rows(height::<S>()..self.x.rows);
        tile::multiply::<S, Bf16>(s, x, &Lines::of(cast_slice(copy), panels, shape, ahead), sums);
        rest
    }

    /// Multiplies rows that fit in one tile, and shows the weights to `also`.
    #[inline(always)]
    fn tile<S: Simd>(self, s: S, also: impl FnMut(&Half<S::V>)) -> Block<'b> {
        match self.x.rows {
            1 => enter!(s, self.run::<S, 1>(s, also)),
            _ if const { height::<S>() == 1 } => unreachable!("they do not fit in a tile"),
            2 => enter!(s, self.run::<S, 2>(s, also)),
            3 => enter!(s, self.run::<S, 3>(s, also)),
            4 => enter!(s, self.run::<S, 4>(s, also)),
            5 => enter!(s, self.run::<S, 5>(s, also)),
            _ => enter!(s, self.run::<S, TILE_ROWS>(s, also)),
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    fn run<S: Simd, const R: usize>(self, s: S, mut also: impl FnMut(&Half<S::V>)) -> Block<'b> {
        let Self { mut block, panels, rounds, x, sums: home } = self;
        let (words, inputs) = (<Bf16 as Product<S>>::WORDS, x.words.as_ptr());
        assert!(x.rows == R && (R - 1) * x.stride + rounds * GROUP * words <= x.words.len());
        let homes = &mut home.values.as_chunks_mut::<LANES>().0.as_chunks_mut::<PANELS>().0[..R];
        // A panel's sums are in its own place here, and `homes` has those of `panels` first.
        let (mut sums, turn) = ([[s.splat(0.0); PANELS]; R], PANELS - panels.start);
        if home.resume {
            for r in 0..R {
                for c in 0..PANELS {
                    sums[r][c] = s.load(&homes[r][(c + turn) % PANELS]);
                }
            }
        }
        block.read(
            s,
            (rounds, panels),
            #[inline(always)]
            |halves| {
                for half in halves {
                    also(half);
                }
                for line in 0..2 {
                    for word in 0..words {
                        let at = (halves[0].step + line) * words + word;
                        for r in 0..R {
                            // SAFETY: the assertion covers every round of every row.
                            let x = s.splat(unsafe { *inputs.add(r * x.stride + at) });
                            for Half { panel, lines, .. } in halves {
                                let weights = Bf16::weights(s, &cast(lines[line]), word);
                                let sum = &mut sums[r][*panel];
                                *sum = s.settle(Bf16::accumulate(s, weights, x, *sum));
                            }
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
        block
    }
}
