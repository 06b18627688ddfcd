//! A product of many rows by Arm's matrix instructions, which do twice a dot product's work.
//!
//! One of them multiplies two rows by two outputs, along two steps. Arm defines its result as that
//! of the two dot products in turn, so the bits are those of [`multiply`](super::multiply), which
//! still serves a few rows. It wants the two steps side by side, so each panel is first copied so.

use bytemuck::{cast, cast_slice_mut, pod_read_unaligned};

use super::{Ahead, Fetch, Inputs, Lines, Product, Sums, TILE_ROWS};
use crate::simd::{LANES, Simd, enter};

const LINE: usize = 4 * LANES;

/// Two steps of a panel, as two vectors of eight outputs whose words are side by side.
type Zipped = [[u8; LINE]; 2];
/// The sums of two rows for a panel, by pair of outputs and then by row.
type Squares = [[[f32; 2]; 2]; LANES / 2];

/// Multiplies more than [`TILE_ROWS`] rows of `inputs` by `lines`, which are one run. `scratch`
/// holds a copy of one panel.
pub fn multiply<S: Simd, P: Product<S>>(
    s: S,
    inputs: Inputs,
    lines: &Lines,
    sums: Sums,
    scratch: &mut [f32],
) {
    assert!(P::WORDS == 1 && size_of::<P::Line>() == LINE && lines.runs.len() == 1);
    let even = lines.steps / 2 * 2;
    let copy: &mut [Zipped] = cast_slice_mut(&mut scratch[..even * LANES]);
    let tiles = inputs.rows.div_ceil(TILE_ROWS);
    for (column, panel) in lines.panels.iter().enumerate() {
        let bytes = &lines.bytes[panel + lines.runs[0]..];
        let line = |step: usize| pod_read_unaligned(&bytes[step * lines.stride..][..LINE]);
        enter!(s, {
            for (pair, copy) in copy.iter_mut().enumerate() {
                *copy = cast(s.zip_words(line(2 * pair), line(2 * pair + 1)));
            }
        });
        for (index, row) in (0..inputs.rows).step_by(TILE_ROWS).enumerate() {
            let (words, rows) = (&inputs.words[row * inputs.stride..], inputs.rows - row);
            let values = &mut sums.values[row * sums.stride + column * LANES..];
            let Fetch { ahead, pace, .. } = Fetch::new(lines, [index, tiles], [column, 1]);
            let tile = Tile {
                inputs: Inputs { words, rows, ..inputs },
                copy,
                sums: Sums { values, ..sums },
                fetch: (bytes.as_ptr().wrapping_offset(ahead), 2 * pace),
            };
            match rows {
                1 | 2 => enter!(s, tile.run::<S, P, 1>(s)),
                3 | 4 => enter!(s, tile.run::<S, P, 2>(s)),
                _ => enter!(s, tile.run::<S, P, { TILE_ROWS / 2 }>(s)),
            }
        }
    }
    if even < lines.steps {
        let inputs = Inputs { words: &inputs.words[even..], ..inputs };
        let runs = &[lines.runs[0] + even * lines.stride];
        let last = Lines { runs, run_steps: 1, steps: 1, ahead: Ahead::NOTHING, ..*lines };
        super::multiply::<S, P>(s, inputs, &last, Sums { resume: true, ..sums });
    }
}

/// The first few of some rows, and one panel.
struct Tile<'a> {
    inputs: Inputs<'a>,
    copy: &'a [Zipped],
    sums: Sums<'a>,
    /// Where its share of the prefetching begins, and how far that moves in two steps.
    fetch: (*const u8, usize),
}

impl Tile<'_> {
    /// Runs `R` pairs of rows. A last row without a partner is paired with itself.
    #[inline(always)]
    fn run<S: Simd, P: Product<S>, const R: usize>(self, s: S) {
        let Self { inputs, copy, sums: home, fetch: (mut ahead, pace) } = self;
        let square = P::SQUARE.expect("only such products come here");
        let (mut rows, mut words) = ([[0; 2]; R], [[&[][..]; 2]; R]);
        let mut sums = [[s.splat(0.0); 2]; R];
        for r in 0..R {
            let mut squares = Squares::default();
            for i in 0..2 {
                let row = (2 * r + i).min(inputs.rows - 1);
                words[r][i] = &inputs.words[row * inputs.stride..].as_chunks().0[..copy.len()];
                rows[r][i] = row * home.stride;
                if home.resume {
                    let row = home.values[rows[r][i]..][..LANES].as_chunks().0;
                    for (square, pair) in squares.iter_mut().zip(row) {
                        square[i] = *pair;
                    }
                }
            }
            sums[r] = cast(squares);
        }
        for step in 0..copy.len() {
            let mut x = [[[0.0; 2]; 2]; R];
            for r in 0..R {
                x[r] = [words[r][0][step], words[r][1][step]];
            }
            for half in 0..2 {
                let weights = cast(copy[step][half]);
                for r in 0..R {
                    sums[r][half] = s.settle(s.add_squares(square, weights, x[r], sums[r][half]));
                }
            }
            s.prefetch(ahead);
            ahead = ahead.wrapping_add(pace);
        }
        for r in 0..R {
            let squares: Squares = cast(sums[r]);
            for i in 0..2 {
                let row = home.values[rows[r][i]..][..LANES].as_chunks_mut().0;
                for (pair, square) in row.iter_mut().zip(&squares) {
                    *pair = square[i];
                }
            }
        }
    }
}
